"""The wrappers that decide whether a call updates, and how they call their inner optimizer."""
