"""Gradients that are consumed where the backward pass produces them."""
