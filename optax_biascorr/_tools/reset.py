"""Resetting moments to zero."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np

from .._average import storage
from .._average.groups import Axes, get_broadcast_shape
from .._states import nodes
from .._states.nodes import PerParamLeaf, StateNode
from .._states.schema import Granularity, Role
from .._trees import masks, placement
from .._trees.arrays import format_dtype
from .._trees.checks import is_broadcastable
from .._trees.masks import is_masked
from .._trees.paths import (
    Leaf,
    Path,
    Tree,
    flatten_to_dict,
    format_paths,
    get_prefix_entry,
    get_prefixes,
    replace_leaves,
)


def reset(state: Tree, where: Tree = None) -> Tree:
    """Zeroes moments and their bias-correction factors, so that they update as after ``init``.

    Everything else is kept: the count, the schedules, and a partly filled accumulation window.
    Optax's momentum, as in ``trace``, ``ema``, Lion or Muon, is zeroed too. Any other Optax state
    for a selected param raises an error. Works under ``jit``.

    Args:
        state: Any tree that contains this package's moments.
        where: What to reset; by default everything. A tree of booleans like the params (or a prefix
            of it), or a function from a tree like the params to one. Resetting only some leaves of
            an optimizer needs ``lazy="leaf"``. A leaf's entry can also be an array that broadcasts
            against the leaf, and varies only along its lazy axes. With ``lazy="row"``, it can be
            one boolean for each row, unless that could also mean columns. The layer axis of a
            stack under ``map_layers`` is always lazy.

    Returns:
        A tree like ``state``.

    Examples:
        >>> params = {"body": jnp.ones(2), "head": jnp.ones(2)}
        >>> tx = bc.adam(0.1, lazy="leaf")
        >>> _, state = tx.update(params, tx.init(params))
        >>> state = bc.reset(state, where={"body": False, "head": True})
        >>> print(state[0].mu["body"], state[0].mu["head"])
        [0.1 0.1] [0. 0.]
    """
    state_nodes = nodes.find_states(state)
    stages = [
        pair for pair in nodes.pair_with_moment_states(state_nodes) if pair[0].schema.is_registered
    ]
    moment_states = {moment_state.path: moment_state for _, moment_state in stages}
    if not moment_states:
        raise ValueError(
            f"state is a {type(state).__name__} with no state of track_moments to reset. "
            "To convert the state of Optax's Adam, use transfer."
        )
    # The masked nodes are the params of a partition's other groups.
    all_params = {
        path: leaf
        for moment_state in moment_states.values()
        for path, leaf in flatten_to_dict(moment_state.param_tree, is_masked).items()
    }
    optax_nodes = [
        node for node in state_nodes if not node.schema.is_registered and node.has_moments
    ]
    optax_leaves = nodes.find_per_param_leaves(
        nodes.collect_undeclared_leaves(state, state_nodes)
        | nodes.collect_leaves(optax_nodes, Role.MOMENT),
        all_params,
        (),
    )

    where_entries: dict[Path, Leaf] = {}
    masks_by_state = {}
    for path, moment_state in moment_states.items():
        entries = _flatten_where(True if where is None else where, moment_state, optax_leaves)
        masks_by_state[path] = _compute_reset_masks(moment_state, entries)
        where_entries |= entries
    if not callable(where):
        _check_entries_match_params(where_entries, [*all_params])

    all_masks = {
        path: mask for entries in masks_by_state.values() for path, mask in entries.items()
    }
    new_leaves = _reset_optax_leaves(optax_leaves, where_entries, all_masks)
    for node, moment_state in stages:
        new_leaves |= _reset_node(node, moment_state, masks_by_state[moment_state.path])
    return replace_leaves(state, new_leaves)


def _reset_node(
    node: StateNode, moment_state: StateNode, reset_masks: dict[Path, Leaf]
) -> dict[Path, Leaf]:
    """Returns the new moment leaves of a registered state, by path."""
    new_leaves = {}
    for name in node.get_field_names(Role.MOMENT, granularity=Granularity.ELEMENT):
        for path, param_path, array in storage.iterate_arrays(node.values[name]):
            new_leaves[(*node.path, name, *path)] = _reset_leaf(array, reset_masks[param_path])
    for name in node.get_field_names(Role.MOMENT, granularity=Granularity.GROUP):
        for param_path, group in node.get_groups(name, moment_state.param_leaves).items():
            mask = reset_masks[param_path]
            if np.ndim(mask):
                sizes = [mask.shape[axis] for axis in group.lazy_axes]
                mask = mask.reshape(*sizes, *[1] * (group.array.ndim - len(sizes)))
            if group.path not in new_leaves:
                new_leaves[group.path] = _reset_leaf(group.array, mask)
    return new_leaves


def _reset_leaf(leaf: jax.Array, mask: Leaf) -> jax.Array:
    return placement.restore_sharding(_zero_where(mask, placement.move_to_device(leaf)), leaf)


@jax.jit(keep_unused=True)  # An empty leaf still determines the device.
def _zero_where(mask: Leaf, leaf: jax.Array) -> jax.Array:
    return jnp.where(mask, jnp.zeros_like(leaf), leaf)


def _flatten_where(
    where: Tree, moment_state: StateNode, optax_leaves: dict[Path, PerParamLeaf]
) -> dict[Path, Leaf]:
    """Returns ``where`` by path. A function also sees masked params that Optax has state for."""
    other_params = {
        entry.param_path: entry.leaf
        for entry in optax_leaves.values()
        if entry.field.granularity is Granularity.ELEMENT
    }
    param_tree = replace_leaves(moment_state.param_tree, other_params, is_masked)
    return flatten_to_dict(masks.evaluate_mask(where, param_tree))


def _reset_optax_leaves(
    optax_leaves: dict[Path, PerParamLeaf],
    where_entries: dict[Path, Leaf],
    reset_masks: dict[Path, Leaf],
) -> dict[Path, Leaf]:
    """Returns the new leaves of Optax's states, by path."""
    new_leaves = {}
    for path, (field, param_path, leaf) in optax_leaves.items():
        prefixes = get_prefixes([param_path]) & where_entries.keys()
        mask = reset_masks.get(param_path, next((where_entries[x] for x in prefixes), False))
        if field.role is Role.PERSISTENT or not _may_be_true(mask):
            continue
        if field.role is not Role.MOMENT:
            raise ValueError(
                f"Cannot reset parameter {format_paths(param_path)}: the Optax state at "
                f"{format_paths(path)} has no known initial value. Exclude that parameter with "
                "where=, or call its optimizer's init again."
            )
        if param_path not in reset_masks:
            mask = _broadcast_to_groups(mask, leaf.shape, tuple(range(leaf.ndim)), param_path)
        new_leaves[path] = _reset_leaf(leaf, mask)
    return new_leaves


def _may_be_true(mask: Leaf) -> bool:
    return isinstance(mask, jax.core.Tracer) or bool(np.any(np.asarray(mask)))


def _compute_reset_masks(
    moment_state: StateNode, where_entries: dict[Path, Leaf]
) -> dict[Path, Leaf]:
    """Returns, for each param of ``moment_state``, booleans that broadcast against it."""
    params, batch_shape = moment_state.param_leaves, moment_state.batch_shape
    groups, reset_masks = moment_state.get_groups(moment_state.factor_field, params), {}
    for path, param in params.items():
        mask = get_prefix_entry(where_entries, path, "where")
        if batch_shape and np.ndim(mask):
            raise ValueError(
                f"where has shape {np.shape(mask)} at {format_paths(path)}, and state has the "
                f"batch shape {batch_shape}. Use jax.vmap(bc.reset) to specify the batch axes."
            )
        shape = param.shape[len(batch_shape) :]
        reset_masks[path] = _broadcast_to_groups(mask, shape, groups[path].lazy_axes, path)
    shares_factors = len({group.path for group in groups.values()}) < len(groups)
    keys = (_get_comparison_key(get_prefix_entry(where_entries, path, "where")) for path in params)
    if shares_factors and len(set(keys)) > 1:
        raise ValueError(
            f"where differs between the parameters at {format_paths(*reset_masks)}, which share "
            'their bias-correction factors. Give each its own with lazy="leaf".'
        )
    return reset_masks


def _broadcast_to_groups(mask: Leaf, shape: tuple[int, ...], lazy_axes: Axes, path: Path) -> Leaf:
    """Converts ``mask`` to one boolean for each update group of a param of ``shape``."""
    mask_shape = np.shape(mask)
    problem = (
        f"where has {format_dtype(mask)} of shape {mask_shape} at {format_paths(path)}, "
        f"of shape {shape}"
    )
    if format_dtype(mask) != "bool":
        raise ValueError(f"{problem}, but needs a boolean or an array of them.")
    if np.size(mask) == 1:
        return mask.reshape(()) if mask_shape else mask
    broadcasts = is_broadcastable(mask_shape, shape)
    has_row_count = len(shape) > 1 and mask_shape == shape[:1]
    row_mask_shape = get_broadcast_shape(shape, (0,))
    if has_row_count and 0 in lazy_axes and not broadcasts:
        return jnp.broadcast_to(mask.reshape(row_mask_shape), get_broadcast_shape(shape, lazy_axes))
    if has_row_count and lazy_axes == (0,):
        raise ValueError(
            f"{problem}, so it could mean the first axis or the last. For rows, give it the shape "
            f"{row_mask_shape}; for the last axis, create the optimizer with lazy=(-1,)."
        )
    if not broadcasts:
        hint = f' Rows need lazy="row" and the shape {row_mask_shape}.' if has_row_count else ""
        raise ValueError(f"{problem}, and does not broadcast against it.{hint}")
    padded_shape = (1,) * (len(shape) - len(mask_shape)) + mask_shape
    shared_axes = tuple(
        axis for axis, size in enumerate(padded_shape) if size != 1 and axis not in lazy_axes
    )
    if shared_axes:
        raise ValueError(
            f"{problem}, whose slices along the axes {shared_axes} share their bias-correction "
            "factors. Give those axes the size 1, or create the optimizer with "
            f"lazy={tuple(sorted(lazy_axes + shared_axes))}."
        )
    return jnp.broadcast_to(mask.reshape(padded_shape), get_broadcast_shape(shape, lazy_axes))


def _get_comparison_key(mask: Leaf) -> Hashable:
    """Returns a value that is equal for scalar or per-layer masks that are known to be equal."""
    if isinstance(mask, jax.core.Tracer):
        return id(mask)
    values = tuple(np.ravel(mask).tolist())
    return values if len(set(values)) > 1 else values[:1]


def _check_entries_match_params(where_entries: dict[Path, Leaf], param_paths: list[Path]) -> None:
    valid_paths = get_prefixes(param_paths)
    unknown_paths = [
        path
        for path, mask in where_entries.items()
        if path not in valid_paths and not isinstance(mask, jax.core.Tracer) and _may_be_true(mask)
    ]
    if unknown_paths:
        raise ValueError(
            f"where selects {format_paths(*unknown_paths)}, but the params are "
            f"{format_paths(*param_paths)}."
        )
