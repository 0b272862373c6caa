"""The module path that pickles from release 0.1.0 refer to."""
