"""The schemas of optimizer states, and the search for states in a pytree."""
