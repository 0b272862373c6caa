"""Functions that read and modify an optimizer state, based on its schema."""
