"""Adding, removing, copying and permuting the slices of an optimizer state."""

import contextlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._average import storage
from .._average.groups import Axes
from .._average.storage import StoredLeaf
from .._states import nodes
from .._states.nodes import PerParamLeaf, StateNode
from .._states.schema import Granularity, Role
from .._trees import masks, placement, sharding
from .._trees.arrays import format_dtype, is_subdtype
from .._trees.paths import (
    Leaf,
    Path,
    Tree,
    flatten_to_dict,
    format_paths,
    get_prefix_entry,
    get_prefixes,
    get_suffixes,
    prefix_paths,
    replace_leaves,
)


def reindex(state: Tree, indices: Tree, axis: Tree = 0) -> Tree:
    """Gathers slices of the state, as you gather those of the params. Works under ``jit``.

    Every slice keeps its own values, in every stage and in a partly filled accumulation window.
    Params within ``state``, as in a ``TrainState``, are not changed.

    Args:
        state: Any tree that contains optimizer state.
        indices: A tree like the params, or a prefix of it, with ``None`` for unchanged params. Each
            other entry is a vector of integers: new slice ``i`` is old slice ``indices[i]``. The
            index -1 creates a new slice, which needs ``lazy`` on that axis. A traced index cannot
            raise an error, so an invalid one gives NaN.
        axis: The axis to gather along, or a prefix tree of axes.

    Returns:
        A tree like ``state``, for the params' new shapes.

    Examples:
        >>> table = jnp.array([[1.0], [2.0]])
        >>> tx = bc.adam(0.1, lazy="row")
        >>> _, state = tx.update(table, tx.init(table))
        >>> print(bc.reindex(state, jnp.array([1, 0, -1]))[0].mu.ravel())
        [0.2 0.1 0. ]
    """
    all_nodes = nodes.find_states(state)
    state_nodes = [node for node in all_nodes if not node.incompatibility_reason]
    if batch_shapes := [
        node.batch_shape for node in state_nodes if node.has_moments and node.batch_shape
    ]:
        raise ValueError(
            f"state has the batch shape {batch_shapes[0]}. Use jax.vmap(bc.reindex, in_axes=(0, "
            "None))."
        )
    param_shapes = _get_param_shapes(state_nodes)
    arguments = _ReindexArguments(
        flatten_to_dict(indices, _is_index_entry), flatten_to_dict(axis), param_shapes
    )
    undeclared_leaves = nodes.collect_undeclared_leaves(state, all_nodes)
    per_param_leaves = arguments.find_per_param_leaves(state, undeclared_leaves)

    _check_layer_axis_is_unchanged(all_nodes, per_param_leaves, arguments)

    new_leaves: dict[Path, Leaf] = {}
    moment_states = {node.path: other for node, other in nodes.pair_with_moment_states(state_nodes)}
    for node in state_nodes:
        new_leaves |= _reindex_node(node, moment_states.get(node.path), arguments)
    for path, (field, param_path, leaf) in per_param_leaves.items():
        if gather := arguments.create_gather(param_path, leaf.shape):
            starts_at_zero = field.initial_value == 0
            if leaf.shape != param_shapes.get(param_path, leaf.shape if starts_at_zero else None):
                raise ValueError(
                    f"Cannot reindex {format_paths(param_path)}: the state at "
                    f"{format_paths(path)}, of shape {leaf.shape}, has an unknown layout. Give "
                    "that parameter its own optimizer, and call its init again."
                )
            if not starts_at_zero:
                gather.forbid_new_slices(
                    f"the state at {format_paths(path)} has no known initial value"
                )
            new_leaves[path] = gather.gather_slices(leaf, gather.axis, field.initial_value)
    return replace_leaves(state, new_leaves)


def _is_index_entry(node: Tree) -> bool:
    is_sequence = isinstance(node, list | tuple | range) and len(node) > 0
    return node is None or (
        is_sequence and all(is_subdtype(x, jnp.integer) and not np.ndim(x) for x in node)
    )


def _check_layer_axis_is_unchanged(
    state_nodes: list[StateNode],
    per_param_leaves: dict[Path, PerParamLeaf],
    arguments: "_ReindexArguments",
) -> None:
    stacked_nodes = [node for node in state_nodes if node.has_layer_axis]
    stacked_paths = {node.path for node in stacked_nodes}
    shapes = _get_param_shapes(stacked_nodes) | {
        entry.param_path: entry.leaf.shape
        for path, entry in per_param_leaves.items()
        if stacked_paths & get_prefixes([path])
    }
    for path, shape in shapes.items():
        if (gather := arguments.create_gather(path, shape)) and gather.axis == 0:
            raise ValueError(
                f"indices changes the layer axis of {format_paths(path)}, which is in a stack of "
                "map_layers. Transfer the state to the inner optimizer with lazy=(0,), reindex "
                "that, and transfer it back."
            )


def _get_param_shapes(state_nodes: list[StateNode]) -> dict[Path, tuple[int, ...]]:
    return {
        path: leaf.shape
        for node in state_nodes
        for name in node.get_field_names(*Role, granularity=Granularity.ELEMENT)
        for path, leaf in flatten_to_dict(storage.get_param_tree(node.values[name])).items()
    }


def _reindex_node(
    node: StateNode, moment_state: StateNode | None, arguments: "_ReindexArguments"
) -> dict[Path, Leaf]:
    """Returns the new leaves of ``node``. It has a ``moment_state`` if it has a moment field."""
    params = moment_state.param_leaves if moment_state else {}
    lazy_axes: dict[Path, Axes] = dict.fromkeys(arguments.param_shapes, ())
    if moment_state and moment_state.schema.is_registered:
        groups = moment_state.get_groups(moment_state.factor_field, params)
        lazy_axes |= {path: group.lazy_axes for path, group in groups.items()}

    new_leaves: dict[Path, Leaf] = {}
    for name in node.get_field_names(*Role, granularity=Granularity.ELEMENT):
        stored = node.values[name]
        for path, leaf in storage.flatten_by_param(stored).items():
            if gather := arguments.create_gather(path, arguments.param_shapes[path]):
                fill_value = node.schema.fields[name].initial_value
                if (
                    moment_state
                    and gather.axis not in lazy_axes[path]
                    and _needs_own_factors(moment_state)
                ):
                    axes = (
                        axis - moment_state.has_layer_axis
                        for axis in (*lazy_axes[path], gather.axis)
                    )
                    lazy, fill_value = tuple(sorted(axis for axis in axes if axis >= 0)), np.nan
                    gather.forbid_new_slices(
                        "its slices share their bias-correction factors. Create it with "
                        f"lazy={lazy}"
                    )
                new_leaf = gather.gather_stored(leaf, fill_value, lazy_axes[path])
                arrays = storage.get_arrays_by_path(stored, path, new_leaf)
                new_leaves |= prefix_paths((*node.path, name), arrays)
    for name in node.get_field_names(Role.MOMENT, granularity=Granularity.GROUP):
        for path, group in node.get_groups(name, params).items():
            gather = arguments.create_gather(path, params[path].shape)
            if gather and gather.axis in group.lazy_axes:
                new_leaves[group.path] = gather.gather_slices(
                    group.array, group.lazy_axes.index(gather.axis), 0.0
                )
    return new_leaves


def _needs_own_factors(moment_state: StateNode) -> bool:
    """Returns whether a new slice needs its own factors. Optax's momentum merely starts small."""
    return moment_state.schema.is_registered or len(moment_state.moment_names) > 1


class _SliceGather(NamedTuple):
    """The validated ``indices`` and ``axis`` for the param at ``param_path``."""

    param_path: Path
    indices: Leaf
    axis: int

    def forbid_new_slices(self, reason: str) -> None:
        if not isinstance(self.indices, jax.core.Tracer) and (self.indices == -1).any():
            raise ValueError(
                f"indices has -1 for a new slice of {format_paths(self.param_path)} on axis "
                f"{self.axis}, but {reason}."
            )

    def gather_stored(self, leaf: StoredLeaf, fill_value: float, lazy_axes: Axes) -> StoredLeaf:
        """Gathers a leaf of an average, in its storage format and memory kind."""
        values = self._gather_on_device(
            storage.load_leaf(placement.move_to_device(leaf)), self.axis, fill_value
        )
        new_leaf = storage.convert_resized_leaf(values, leaf, lazy_axes)
        # Each queued leaf would keep its float32 values on the device.
        return jax.block_until_ready(jax.tree.map(placement.restore_memory_kind, new_leaf, leaf))

    def gather_slices(self, leaf: Leaf, axis: int, fill_value: float) -> Array:
        result = self._gather_on_device(placement.move_to_device(leaf), axis, fill_value)
        return placement.restore_memory_kind(result, leaf)

    def _gather_on_device(self, leaf: Leaf, axis: int, fill_value: float) -> Array:
        leaf = jnp.asarray(leaf)
        out_sharding = sharding.get_explicit_sharding(leaf)
        result = _take_or_fill(
            leaf, self.indices, jnp.asarray(fill_value, leaf.dtype), axis, out_sharding
        )
        if sharding.is_concrete(sharding.block_if_multi_device(result)) and leaf.committed:
            with contextlib.suppress(ValueError):  # The device count may not divide the new size.
                return jax.device_put(result, leaf.sharding)
        return result


@jax.jit(static_argnums=(3, 4), keep_unused=True)  # An empty leaf still determines the device.
def _take_or_fill(
    leaf: Array,
    indices: Array,
    fill_value: Array,
    axis: int,
    out_sharding: jax.NamedSharding | None,
) -> Array:
    index = (slice(None),) * axis + (indices,)
    slices = leaf.at[index].get(mode="fill", wrap_negative_indices=False, out_sharding=out_sharding)
    return jnp.where((indices == -1).reshape(-1, *[1] * (leaf.ndim - axis - 1)), fill_value, slices)


class _ReindexArguments(NamedTuple):
    """The flattened ``indices`` and ``axis``, and the shapes of the params in declared fields."""

    index_entries: dict[Path, Tree]
    axis_entries: dict[Path, int]
    param_shapes: dict[Path, tuple[int, ...]]

    def create_gather(self, path: Path, shape: tuple[int, ...]) -> _SliceGather | None:
        """Validates the entries for the param at ``path``. Returns None if it is unchanged."""
        if (indices := get_prefix_entry(self.index_entries, path, "indices")) is None:
            return None
        indices = indices if isinstance(indices, jax.core.Tracer) else np.asarray(indices)
        axis = get_prefix_entry(self.axis_entries, path, "axis")
        if not is_subdtype(indices, jnp.integer) or indices.ndim != 1:
            raise ValueError(
                f"indices has {format_dtype(indices)} of shape {indices.shape} for "
                f"{format_paths(path)}, but needs a vector of integers, or None. For a mask, use "
                "np.flatnonzero."
            )
        if not -len(shape) <= axis < len(shape):
            raise ValueError(
                f"{format_paths(path)} has shape {shape}, and so no axis {axis}. Pass None for it "
                "in indices."
            )
        if not isinstance(indices, np.ndarray):
            return _SliceGather(path, jnp.asarray(indices, int), axis % len(shape))
        indices = indices.astype(np.int64)
        if (invalid := indices[(indices < -1) | (indices >= shape[axis])]).size:
            raise ValueError(
                f"indices has {invalid[0]} for {format_paths(path)}, which has {shape[axis]} "
                f"slices along axis {axis}. Use 0 to {shape[axis] - 1}, or -1 for a new slice."
            )
        return _SliceGather(path, indices, axis % len(shape))

    def find_per_param_leaves(
        self, state: Tree, undeclared_leaves: dict[Path, Leaf]
    ) -> dict[Path, PerParamLeaf]:
        """Returns other optimizers' per-param arrays. Raises for an entry that matches no param."""
        changed_paths = [path for path, entry in self.index_entries.items() if entry is not None]
        leaves = nodes.find_per_param_leaves(undeclared_leaves, self.param_shapes, changed_paths)
        param_paths = [*self.param_shapes, *(leaf.param_path for leaf in leaves.values())]
        # A frozen param appears only as a masked node, at the end of a longer path.
        state_paths = flatten_to_dict(state, masks.is_masked)
        valid_paths = get_prefixes(param_paths) | {
            x for path in state_paths for x in get_suffixes(path)[:-1]
        }
        if unknown_paths := [path for path in changed_paths if path not in valid_paths]:
            raise ValueError(
                f"indices has {format_paths(*unknown_paths)}, but the params are "
                f"{format_paths(*param_paths)}."
            )
        return leaves
