"""Stacks: subtrees of the params whose leaves have a leading axis for the layers."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from . import placement
from .arrays import cast_array, is_array
from .paths import (
    Leaf,
    Path,
    Tree,
    convert_subtree_name,
    flatten_to_dict,
    format_paths,
    get_common_prefix_length,
    replace_leaves,
)

type StackNames = Hashable | list[Hashable]


class Stack(NamedTuple):
    """A stack in a tree of params.

    Attributes:
        path: The path of its subtree.
        length: Its number of layers.
        first_index: The index of its first layer among the layers of all stacks, from 1.
    """

    path: Path
    length: int
    first_index: int


def validate_stack_names(stacks: StackNames) -> tuple[Path, ...]:
    """Returns the sorted paths of ``stacks``, which must not overlap."""
    paths = sorted(map(convert_subtree_name, stacks if isinstance(stacks, list) else [stacks]))
    if not paths:
        raise ValueError("stacks is an empty list. Name at least one subtree of the params.")
    for outer, inner in itertools.pairwise(paths):
        if _is_within(inner, outer):
            raise ValueError(f"stacks names {format_paths(outer, inner)}, which overlap.")
    return tuple(paths)


def find_stacks(params: Tree, stack_paths: Sequence[Path]) -> list[Stack]:
    """Returns the stacks at ``stack_paths``, after checking that each has one number of layers."""
    leaves = flatten_to_dict(params.fast if isinstance(params, optax.LookaheadParams) else params)
    stacks, first_index = [], 1
    for stack_path in stack_paths:
        shapes = {
            path: leaf.shape
            for path, leaf in leaves.items()
            if _is_within(path, stack_path) and is_array(leaf)
        }
        if not shapes:
            depth = max((get_common_prefix_length(x, stack_path) for x in leaves), default=0) + 1
            raise ValueError(
                f"stacks names {format_paths(stack_path)}, where the params have no array. They "
                f"have {format_paths(*dict.fromkeys(path[:depth] for path in leaves))}. A tuple is "
                "the path of one stack, and a list names several stacks. For abstract params, use "
                "jax.eval_shape."
            )
        first_path, first_shape = next(iter(shapes.items()))
        for path, shape in shapes.items():
            if shape[:1] != first_shape[:1] or shape[:1] in ((), (0,)):
                other = f" and {format_paths(first_path)} {first_shape}" * (path != first_path)
                raise ValueError(
                    f"The leading axis of every leaf in the stack {format_paths(stack_path)} must "
                    f"be its layers, but {format_paths(path)} has shape {shape}{other}. Name only "
                    "subtrees that the model scans over, each as its own entry of a list."
                )
            _check_layer_axis_is_local(path, leaves[path])
        stacks.append(Stack(stack_path, first_shape[0], first_index))
        first_index += first_shape[0]
    return stacks


def _check_layer_axis_is_local(path: Path, leaf: Array) -> None:
    if (spec := jax.typeof(leaf).sharding.spec)[0] is not None:
        raise ValueError(
            f"{format_paths(path)} has the sharding {spec}, which splits the layers of a stack, "
            "but every device iterates over all layers. Shard another axis."
        )


def check_length(stack: Stack, tree: Tree, tree_name: str) -> None:
    """Checks the layer axis of ``tree``, since a dynamic slice would clamp an index beyond it."""
    for path, leaf in flatten_to_dict(tree).items():
        if leaf.shape[:1] != (stack.length,):
            raise ValueError(
                f"The stack {format_paths(stack.path)} has {stack.length} layers, but its "
                f"{tree_name} has shape {leaf.shape} at {format_paths(path)}. Pass the params that "
                "the gradients and the state belong to."
            )
        _check_layer_axis_is_local(path, leaf)


def _is_within(path: Path, subtree_path: Path) -> bool:
    return path[: len(subtree_path)] == subtree_path


def select_stack(tree: Tree, stack: Stack) -> Tree:
    """Returns the param-shaped ``tree`` with None for each leaf that is no array of ``stack``."""
    return _select_leaves(tree, lambda path, leaf: _is_within(path, stack.path) and is_array(leaf))


def select_shared(tree: Tree, stacks: Iterable[Stack]) -> Tree:
    """Returns the param-shaped ``tree`` with None for each array in one of ``stacks``."""
    return _select_leaves(
        tree,
        lambda path, leaf: not (is_array(leaf) and any(_is_within(path, x.path) for x in stacks)),
    )


def _select_leaves(tree: Tree, is_selected: Callable[[Path, Leaf], bool]) -> Tree:
    if isinstance(tree, optax.LookaheadParams):
        return optax.LookaheadParams(*(_select_leaves(params, is_selected) for params in tree))
    excluded = (path for path, leaf in flatten_to_dict(tree).items() if not is_selected(path, leaf))
    return replace_leaves(tree, dict.fromkeys(excluded))


def read_layer(stacked: Tree, index: Array) -> Tree:
    """Returns the layer at ``index`` of each leaf, in device memory."""

    def read_leaf(leaf: Array) -> Array:
        layer = lax.dynamic_index_in_dim(leaf, index, allow_negative_indices=False)
        return lax.squeeze(placement.move_to_device(layer), [0])

    return jax.tree.map(read_leaf, stacked)


def write_layer(stacked: Tree, layer: Tree, index: Array) -> Tree:
    """Returns ``stacked`` with ``layer`` at ``index``, in the same dtypes and memory kinds.

    A None in ``layer`` keeps that leaf. XLA writes in place only if every read of ``stacked`` is
    ordered before the write, and otherwise copies the whole stack for each layer.
    """

    def write_leaf(leaf: Array, value: Leaf) -> Array:
        if value is None:
            return leaf
        value = jnp.expand_dims(cast_array(value, leaf.dtype), 0)
        value = placement.restore_sharding(value, leaf)
        return lax.dynamic_update_index_in_dim(leaf, value, index, 0, allow_negative_indices=False)

    return jax.tree.map(write_leaf, stacked, layer)


def scan_layers(
    function: Callable[[Tree, Array, Tree], tuple[Tree, Tree]],
    carry: Tree,
    inputs: Tree,
    length: int,
    **options: Leaf,
) -> tuple[Tree, Tree]:
    """``lax.scan`` of ``function(carry, layer_index, layer_inputs)``, for in-place updates."""

    def run_layer(carry: Tree, scanned: Tree) -> tuple[Tree, Tree]:
        index, layer_inputs = scanned
        # XLA fuses a slice's read with its write only if it cannot recompute the index in each.
        return function(carry, lax.optimization_barrier(index), layer_inputs)

    return lax.scan(run_layer, carry, (jnp.arange(length, dtype=jnp.int32), inputs), **options)
