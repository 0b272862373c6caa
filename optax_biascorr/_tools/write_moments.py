"""Writing ``ParamMoments`` into the state of any optimizer."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np

from .._average import storage
from .._average.average import split_compensated
from .._average.storage import ScaledLeaf
from .._states import nodes
from .._states.nodes import StateNode, UpdateGroup, broadcast_batch_axes
from .._states.schema import Field, Granularity, MaxSource, Role
from .._trees.paths import (
    Leaf,
    Path,
    Tree,
    flatten_to_dict,
    format_paths,
    prefix_paths,
    replace_leaves,
)
from .._trees.placement import get_sharding, move_to_device
from . import optax_adam
from .layer_transfer import equalize_layer_factors
from .optax_adam import SourceHyperparams
from .param_moments import ParamMoments, get_max_count


def warn_about_paths(problem: str, paths: list[Path]) -> None:
    if paths:
        warnings.warn(f"{problem}: {format_paths(*paths)}.", stacklevel=2)


def write_moments(
    moments: dict[Path, ParamMoments],
    like: Tree,
    hyperparams: SourceHyperparams,
    other_leaves: dict[Path, Leaf],
) -> Tree:
    """Returns ``like`` with ``moments`` and their update counts, and ``other_leaves`` by path."""
    state_nodes = nodes.find_states(like)
    stages = nodes.pair_with_moment_states(state_nodes)
    target_paths = {path for _, moment_state in stages for path in moment_state.param_leaves}
    if not target_paths & moments.keys():
        raise ValueError(
            "The two states have no parameter in common. The source has Adam moments for "
            f"{format_paths(*moments) or 'nothing'}; like has them for "
            f"{format_paths(*target_paths) or 'nothing'}."
        )
    count_paths, old_leaves = nodes.collect_leaves(state_nodes, Role.COUNT), flatten_to_dict(like)
    values = _get_initial_values(state_nodes) | dict.fromkeys(count_paths, get_max_count(moments))
    new_leaves = {
        path: _copy_like(x, old_leaves[path]) for path, x in (values | other_leaves).items()
    }
    written_fields: set[tuple[Path, str]] = set()
    for node, moment_state in stages:
        new_leaves |= _convert_stage(node, moment_state, moments, hyperparams)
        field_names = node.get_field_names(Role.MOMENT)
        written_fields.update(
            (path, name) for path in moment_state.param_leaves for name in field_names
        )
    _warn_about_dropped_moments(moments, target_paths, written_fields)

    state_leaves = nodes.collect_leaves(state_nodes, *Role)
    for path, leaf in (state_leaves | nodes.collect_undeclared_leaves(like, state_nodes)).items():
        if path not in new_leaves and isinstance(leaf, jax.ShapeDtypeStruct):
            raise ValueError(
                f"like is abstract at {format_paths(path)}, for which the source has no value. "
                "Pass tx.init(params) itself, without eval_shape."
            )
    return replace_leaves(like, new_leaves)


def _get_initial_values(state_nodes: list[StateNode]) -> dict[Path, float]:
    """Returns the value of each abstract leaf that a registered state starts from."""
    return {
        (*node.path, name, *path): node.get_field(name).initial_value
        for node in state_nodes
        if node.schema.is_registered
        for name in node.get_field_names(*set(Role) - {Role.INNER, Role.MOMENT, Role.MOMENT_DICT})
        for path, leaf in node.get_leaves(name).items()
        if isinstance(leaf, jax.ShapeDtypeStruct)
    }


def _convert_stage(
    node: StateNode,
    moment_state: StateNode,
    all_moments: dict[Path, ParamMoments],
    hyperparams: SourceHyperparams,
) -> dict[Path, Leaf]:
    """Returns the new ``MOMENT`` leaves of ``node`` and the count of ``moment_state``, by path."""
    params, is_optax = moment_state.param_leaves, not node.schema.is_registered
    moments = {path: all_moments[path] for path in params if path in all_moments}
    count = get_max_count(moments or all_moments)
    count_leaves = nodes.collect_leaves([moment_state], Role.COUNT)
    leaves = {path: _copy_like(count, leaf) for path, leaf in count_leaves.items()}
    _check_shapes(moments, params)
    _check_has_all_moments(moments, moment_state)
    if node is moment_state and not is_optax:
        moments = equalize_layer_factors(moments, moment_state)
    for name in node.get_field_names(Role.MOMENT):
        field = node.get_field(name)
        _check_max_source(moments, hyperparams.get_max_source(node, moment_state, name))
        values = dict.fromkeys(params, 0.0) | _collect_field_values(name, field, moments)
        if field.granularity is Granularity.GROUP:
            leaves |= _merge_into_groups(values, node.get_groups(name, params), moment_state)
            continue
        if is_optax and name in node.moment_names:
            for path in (path for path in moments if name in moments[path].per_group):
                beta = hyperparams.require_betas(path, node)[node.moment_names.index(name)]
                values[path] = _rescale_for_optax(moments[path], name, count, beta)
        leaves |= prefix_paths((*node.path, name), _store_values(values, node.values[name]))
    if is_optax:
        warn_about_paths(
            "Optax has one count for all parameters, so it will take too large steps for the new",
            [path for path in params if path not in moments],
        )
    return leaves


def _store_values(values: dict[Path, ScaledLeaf | float], stored: Tree) -> dict[Path, Leaf]:
    """Converts ``values``, by param path, to the arrays of ``stored``, by their paths within it."""
    arrays: dict[Path, Leaf] = {}
    for path, like in storage.flatten_by_param(stored).items():
        value = values[path]
        leaf = storage.convert_leaf(
            value if isinstance(value, ScaledLeaf) else ScaledLeaf(value), like
        )
        leaf = jax.tree.map(lambda new, old: jax.device_put(new, get_sharding(old)), leaf, like)
        # Each queued conversion would keep its operands and its result on the device.
        arrays |= storage.get_arrays_by_path(stored, path, jax.block_until_ready(leaf))
    return arrays


def _warn_about_dropped_moments(
    moments: dict[Path, ParamMoments],
    target_paths: set[Path],
    written_fields: set[tuple[Path, str]],
) -> None:
    dropped_paths = [path for path in moments if path not in target_paths]
    warn_about_paths("Moments were dropped, since like has none for", dropped_paths)
    for name in dict.fromkeys(name for entry in moments.values() for name in entry.per_element):
        dropped_paths = [
            path
            for path, entry in moments.items()
            if name in entry.per_element
            and path in target_paths
            and (path, name) not in written_fields
        ]
        description = "AMSGrad's maximum" if name == "nu_max" else name
        warn_about_paths(f"{description} was dropped, since like has none for", dropped_paths)


def _copy_like(value: Leaf, leaf: Leaf) -> jax.Array:
    """Copies ``value`` to the dtype and sharding of ``leaf``, so both states can be donated."""
    value = move_to_device(value)
    if np.iscomplexobj(value) and not np.iscomplexobj(leaf):
        value = value.real
    if np.shape(value) != np.shape(leaf):
        value = np.broadcast_to(value, np.shape(leaf))
    return jax.device_put(jnp.array(value, jnp.result_type(leaf), copy=True), get_sharding(leaf))


def _check_shapes(moments: dict[Path, ParamMoments], params: dict[Path, Leaf]) -> None:
    for path, entry in moments.items():
        param = params[path]
        for array in entry.per_element.values():
            if array.shape != param.shape or (array.is_complex and not np.iscomplexobj(param)):
                kind = "complex" if array.is_complex else "real"
                raise ValueError(
                    f"The moments of {format_paths(path)} are {kind} of shape {array.shape} "
                    f"in the source, but {param.dtype} of shape {param.shape} in like. Give them "
                    "one shape, as with reindex, or rename the parameter to start it from zero "
                    "moments."
                )


def _check_has_all_moments(moments: dict[Path, ParamMoments], moment_state: StateNode) -> None:
    for name in () if moment_state.schema.is_registered else moment_state.moment_names:
        if paths := [path for path, entry in moments.items() if name not in entry.per_element]:
            raise ValueError(
                f"The source has no {name} for {format_paths(*paths)}, and Optax's single count "
                "would treat zeros as a trained average. Create like with an optimizer from "
                "optax_biascorr."
            )


def _check_max_source(moments: dict[Path, ParamMoments], expected: MaxSource | None) -> None:
    """A maximum of corrected moments is up to ``1 / (1 - b2)`` times one of raw moments."""
    for path, entry in moments.items() if expected else ():
        if (actual := entry.max_source) is None:
            continue
        if MaxSource.UNRECORDED in (actual, expected):
            side = "like" if expected is MaxSource.UNRECORDED else "The source"
            raise ValueError(
                f"{side} does not record whether its AMSGrad maximum for {format_paths(path)} is "
                "of corrected moments. Pass bias_correction_nu=True or False to transfer. For "
                "PyTorch's, put track_max() right after track_moments()."
            )
        if actual is not expected:
            position = "before" if actual is MaxSource.RAW else "after"
            raise ValueError(
                f"The source's AMSGrad maximum for {format_paths(path)} is of {actual.value} "
                f"moments, and like's is not. Create like with track_max() {position} "
                "correct_bias(). If a side is Optax's with bias_correction_nu=False, pass that to "
                "transfer too."
            )


def _collect_field_values(
    name: str, field: Field, moments: dict[Path, ParamMoments]
) -> dict[Path, Leaf]:
    """Returns the value of the field ``name`` for each param, and warns where there is none."""
    values: dict[Path, Leaf] = {}
    for path, entry in moments.items():
        stored = entry.per_group if field.granularity is Granularity.GROUP else entry.per_element
        if field.corrects:  # A moment that starts at zero has the factor 0.
            factors = (
                entry.per_group.get(moment_name, np.zeros(1)) for moment_name in field.corrects
            )
            values[path] = np.concatenate(np.broadcast_arrays(*factors), axis=-1)
        elif name in stored:
            values[path] = stored[name]
        elif field.derive:
            values[path] = field.derive(entry.per_group, entry.b2)
    missing_paths = [path for path in moments if path not in values]
    warn_about_paths(f"{name} starts at zero, since the source has none for", missing_paths)
    return values


def _merge_into_groups(
    values: dict[Path, Leaf], groups: dict[Path, UpdateGroup], moment_state: StateNode
) -> dict[Path, Leaf]:
    """Returns one compensated sum for each update group, all of whose ``values`` must be equal."""
    params = moment_state.param_leaves
    first_entries: dict[Path, tuple[Path, np.ndarray]] = {}
    for path, group in groups.items():
        value = _reduce_to_lazy_axes(values[path], path, params[path].ndim, moment_state, group)
        first_path, first_value = first_entries.setdefault(group.path, (path, value))
        if not _is_close(value, first_value):
            raise ValueError(
                f"{format_paths(first_path)} and {format_paths(path)} have unequal bias-correction "
                f"factors, {first_value} and {value}, as when one is new or has had fewer updates. "
                'like has the same factors for all its parameters: create it with lazy="leaf".'
            )
    return {
        group_path: _copy_like(
            split_compensated(value, groups[path].array.dtype), groups[path].array
        )
        for group_path, (path, value) in first_entries.items()
    }


def _reduce_to_lazy_axes(
    value: Leaf, path: Path, rank: int, moment_state: StateNode, group: UpdateGroup
) -> np.ndarray:
    """Converts a ``per_group`` value for a param of ``rank`` to the axes of ``group.array``."""
    value, batch_rank = np.array(value, ndmin=rank + 1), len(moment_state.batch_shape)
    kept_axes = [
        axis for axis in range(rank) if axis < batch_rank or axis - batch_rank in group.lazy_axes
    ]
    for axis in (axis for axis in range(rank) if axis not in kept_axes):
        first_slice = value.take([0], axis) if value.shape[axis] else value.sum(axis, keepdims=True)
        if not _is_close(value, first_slice):
            param_axis = axis - batch_rank
            inner_axis = param_axis - moment_state.has_layer_axis
            lazy = '"row"' if inner_axis == 0 and axis < rank - 1 else (inner_axis,)
            raise ValueError(
                f"The slices of {format_paths(path)} along axis {param_axis} have unequal "
                "bias-correction factors, as when some are new or have had fewer updates. Create "
                f"like with lazy={lazy}."
            )
        value = first_slice
    entry_shape = group.array.shape[len(kept_axes) : -1]
    value = np.broadcast_to(value, (*value.shape[:-1], int(np.prod(entry_shape))))
    return value.reshape((*(value.shape[axis] for axis in kept_axes), *entry_shape))


def _is_close(first: np.ndarray, second: np.ndarray) -> bool:
    return np.allclose(first, second, rtol=1e-6, atol=0)


def _rescale_for_optax(entry: ParamMoments, name: str, count: np.ndarray, beta: float) -> Leaf:
    """Rescales a moment so that dividing by Optax's ``1 - beta**count`` corrects it."""
    counts = broadcast_batch_axes(count, entry.per_group[name][..., 0])
    factor = optax_adam.compute_correction_factors(counts, beta)
    return entry.rescale_moment(name, factor).per_element[name]
