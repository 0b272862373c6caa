"""Helpers for pytrees of arrays. Nothing here is specific to an optimizer."""
