"""Checkpoints. Only this layer imports Orbax."""
