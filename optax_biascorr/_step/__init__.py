"""The whole optimizer step, from gradients to new params."""
