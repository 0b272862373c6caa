"""Compilation of an eager call whose arguments include leaves that are not arrays."""

from collections.abc import Callable, Hashable

import jax

from .arrays import is_array
from .paths import Leaf, Tree


class JitOutsideTrace:
    """Calls a function with ``jit``, unless its arguments are already traced.

    Without ``jit``, a function that has a ``scan`` would be compiled on every call. Inside a trace,
    a cached program would skip the checks that depend on the caller.
    """

    def __init__(self) -> None:
        # The cache belongs to the instance, so it is freed with the static leaves' owner.
        self._jitted = jax.jit(lambda *args: _call_with_leaves(*args), static_argnums=(0, 1, 2))

    def __call__(self, function: Callable[..., Tree], *args: Tree) -> Tree:
        """Returns ``function(*args)``, which must return only arrays and leaves of ``args``."""
        leaves, structure = jax.tree.flatten(args)
        static_leaves = tuple(None if _is_dynamic(leaf) else leaf for leaf in leaves)
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
        if is_traced or not all(isinstance(leaf, Hashable) for leaf in static_leaves):
            return function(*args)
        dynamic_leaves = [leaf if _is_dynamic(leaf) else None for leaf in leaves]
        return self._jitted(function, structure, static_leaves, dynamic_leaves)


def _is_dynamic(leaf: Leaf) -> bool:
    return is_array(leaf) or type(leaf) in (int, float, complex)


def _call_with_leaves(
    function: Callable[..., Tree], structure: Tree, static_leaves: tuple, dynamic_leaves: list
) -> Tree:
    pairs = zip(static_leaves, dynamic_leaves, strict=True)
    leaves = [dynamic if static is None else static for static, dynamic in pairs]
    return function(*jax.tree.unflatten(structure, leaves))
