"""A layout-independent form of each param's moments, and reading it from a state."""

import dataclasses
import functools
from typing import Self

import numpy as np

from .._average import storage
from .._average.average import merge_compensated
from .._average.groups import get_broadcast_shape
from .._average.storage import ScaledLeaf
from .._states import nodes, release_0_1
from .._states.nodes import StateNode, broadcast_batch_axes
from .._states.schema import Granularity, MaxSource, Role
from .._trees.paths import Leaf, Path, format_paths
from . import optax_adam
from .optax_adam import SourceHyperparams


@dataclasses.dataclass
class ParamMoments:
    """Everything that an optimizer state stores for one param.

    Attributes:
        count: The optimizer's update count; one for each batch element of a batched state.
        per_element: The per-element fields, by name.
        per_group: The per-group fields by name, and each moment's correction factor under that
            moment's name. Each is float64, and without its last axis broadcasts against the param.
        b2: The constant b2 of the run, if it is known.
        max_source: Which moments its AMSGrad maximum is taken of, if it has one.
        is_from_layers: Whether it is from a ``map_layers``, whose layers skip steps independently.
    """

    count: np.ndarray
    per_element: dict[str, ScaledLeaf] = dataclasses.field(default_factory=dict)
    per_group: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    b2: Leaf = None
    max_source: MaxSource | None = None
    is_from_layers: bool = False

    def rescale_moment(self, name: str, new_factor: np.ndarray) -> Self:
        """Returns a copy whose moment ``name`` has ``new_factor``, and the same corrected value."""
        moment, factor = self.per_element[name], self.per_group[name]
        scale = new_factor / np.where(factor > 0, factor, np.inf)
        return dataclasses.replace(
            self,
            per_element=self.per_element
            | {name: ScaledLeaf(moment.stored, moment.scale * scale[..., 0])},
            per_group=self.per_group | {name: new_factor},
        )


def get_max_count(moments: dict[Path, ParamMoments]) -> np.ndarray:
    counts = (entry.count for entry in moments.values())
    return functools.reduce(np.maximum, counts, np.zeros((), int))


def split_last_axis(names: tuple[str, ...], values: np.ndarray) -> dict[str, np.ndarray]:
    """Splits the last axis of ``values`` into entries for ``ParamMoments.per_group``."""
    return dict(zip(names, np.split(values, len(names), axis=-1), strict=True))


def read_moments(
    source_nodes: list[StateNode], target_nodes: list[StateNode], hyperparams: SourceHyperparams
) -> dict[Path, ParamMoments]:
    """Returns the moments of each param in ``source_nodes``, for writing to ``target_nodes``."""
    target_params = {
        path: leaf
        for _, moment_state in nodes.pair_with_moment_states(target_nodes)
        for path, leaf in moment_state.param_leaves.items()
    }
    for node in source_nodes:
        if (
            reason := node.incompatibility_reason
        ) and target_params.keys() & node.param_leaves.keys():
            raise ValueError(
                f"The state of source at {format_paths(node.path)} is not Adam's: {reason}. Its "
                "moments have another meaning and cannot be transferred, so use a new state."
            )
    optax_momentum_paths = {
        path
        for node in target_nodes
        if not node.schema.is_registered and len(node.moment_names) == 1
        for path in node.param_leaves
    }

    has_layers = any(node.has_layer_axis for node in source_nodes)
    moments: dict[Path, ParamMoments] = {}
    for node, moment_state in nodes.pair_with_moment_states(source_nodes):
        count = np.asarray(moment_state.update_count)
        per_element = {
            name: storage.flatten_by_param(node.values[name])
            for name in node.get_field_names(Role.MOMENT, granularity=Granularity.ELEMENT)
        }
        per_group = {
            name: _read_group_field(node, name, moment_state, target_params)
            for name in node.get_field_names(Role.MOMENT, granularity=Granularity.GROUP)
        }
        max_sources = [hyperparams.get_max_source(node, moment_state, name) for name in per_element]
        optax_moments = (
            [] if node.schema.is_registered else [*map(node.get_leaves, node.moment_names)]
        )
        for path, param in moment_state.param_leaves.items():
            entry = moments.setdefault(
                path,
                ParamMoments(
                    count.max(-1) if moment_state.has_layer_axis else count,
                    b2=hyperparams.get_beta("b2", path),
                    is_from_layers=has_layers,
                ),
            )
            if (
                entry.per_element.keys() & per_element.keys()
                or entry.per_group.keys() & per_group.keys()
            ):
                raise ValueError(
                    f"source has two sets of moments for {format_paths(path)}. "
                    "Transfer one optimizer's state at a time."
                )
            entry.per_element |= {
                name: ScaledLeaf(leaves[path]) for name, leaves in per_element.items()
            }
            entry.max_source = next(filter(None, max_sources), entry.max_source)
            for name, leaves in per_group.items():
                entry.per_group |= split_last_axis(
                    node.get_field(name).corrects or (name,), leaves[path]
                )
            # Between two Optax momentum states, the unrecorded correction factor is not needed.
            is_adam = len(optax_moments) > 1
            if is_adam or (optax_moments and path not in optax_momentum_paths):
                counts, betas = (
                    broadcast_batch_axes(count, param),
                    hyperparams.require_betas(path, node),
                )
                if is_adam:
                    optax_adam.check_adam_moments(
                        path, param, optax_moments[1][path], counts, betas
                    )
                factors = optax_adam.compute_correction_factors(counts, betas)
                entry.per_group |= split_last_axis(node.moment_names, factors)
    return moments


def _read_group_field(
    node: StateNode, name: str, moment_state: StateNode, target_params: dict[Path, Leaf]
) -> dict[Path, np.ndarray]:
    """Returns the per-group field ``name`` by param path, in the form of ``per_group``."""
    node = release_0_1.upgrade_group_keys(node, name, moment_state, target_params)
    count, params, values = np.asarray(moment_state.update_count), moment_state.param_leaves, {}
    batch_shape = moment_state.batch_shape
    exact_values = {path: merge_compensated(leaf) for path, leaf in node.get_leaves(name).items()}
    for path, group in node.get_groups(name, params).items():
        value = exact_values[group.path[len(node.path) + 1 :]]
        value = np.where(broadcast_batch_axes(count, value) == 0, 0, value)
        param_shape = params[path].shape[len(batch_shape) :]
        shape = get_broadcast_shape(param_shape, group.lazy_axes) or (1,) * len(param_shape)
        entry_size = int(np.prod(value.shape[len(batch_shape) + len(group.lazy_axes) :]))
        values[path] = value.reshape(*batch_shape, *shape, entry_size)
    return values
