"""The stages: each is an Optax transformation, defined next to its state and its schema."""
