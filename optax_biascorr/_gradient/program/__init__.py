"""Evaluation of JAX's own gradient program, with a callback for each gradient.

Only this package knows about jaxprs. It changes when a gradient is consumed, never its value.
"""
