"""Leaves that are excluded from an update: those masked by Optax, and non-trainable ones."""

import jax
import jax.numpy as jnp
import optax

from .arrays import is_array, is_subdtype
from .paths import Tree


def is_masked(node: Tree) -> bool:
    return isinstance(node, optax.MaskedNode)


def is_none(node: Tree) -> bool:
    return node is None


def evaluate_mask(mask: Tree, params: Tree) -> Tree:
    """Returns ``mask(params)`` if ``mask`` is a function, and otherwise ``mask``."""
    # An Equinox module of booleans is callable too, but its leaves are not.
    return mask(params) if callable(mask) and all(map(callable, jax.tree.leaves(mask))) else mask


def filter_leaves(tree: Tree, reference: Tree, category: type = jnp.inexact) -> Tree:
    """Returns ``tree`` with None wherever ``reference`` has no array of the dtype ``category``.

    This removes non-trainable leaves, such as int8 params or Equinox's functions.
    """
    excluded_paths = {
        path
        for path, leaf in jax.tree.leaves_with_path(reference, is_none)
        if not is_subdtype(leaf, category)
    }
    if not excluded_paths:
        return tree
    return jax.tree.map_with_path(
        lambda path, leaf: None if path in excluded_paths else leaf,
        tree,
        is_leaf=lambda path, _: path in excluded_paths,
        is_leaf_takes_path=True,
    )


def combine_trees(tree: Tree, defaults: Tree) -> Tree:
    """Returns ``tree`` with each None replaced by the corresponding subtree of ``defaults``."""
    return jax.tree.map(
        lambda leaf, default: default if leaf is None else leaf, tree, defaults, is_leaf=is_none
    )


def filter_arrays(tree: Tree) -> Tree:
    """Returns ``tree`` with None for each leaf that is not an array."""
    return jax.tree.map(lambda leaf: leaf if is_array(leaf) else None, tree)
