"""Finds the optimizer states in a pytree, by class or by field names.

Field names are needed because ``nnx.state`` and Flax's serialization turn classes into dicts.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._average import groups, storage
from .._average.groups import Axes
from .._trees.arrays import get_dtype, is_subdtype
from .._trees.paths import (
    Leaf,
    Path,
    Tree,
    flatten_to_dict,
    format_paths,
    get_common_prefix_length,
    get_prefixes,
    prefix_paths,
)
from .._trees.placement import move_to_device
from . import optax_states
from .schema import (
    FLAG_DTYPE,
    MOMENT,
    SCHEMAS,
    Field,
    Granularity,
    Role,
    StateSchema,
    is_registered,
)

_EMPTY_SCHEMA = StateSchema({}, is_registered=False)


class UpdateGroup(NamedTuple):
    """A param's entry in a per-group field: its full ``path``, its array, and its lazy axes."""

    path: Path
    array: Leaf
    lazy_axes: Axes


class StateNode(NamedTuple):
    """The state of one transformation within a pytree.

    Attributes:
        path: Its path in the pytree.
        state_type: Its class, or a mapping type after serialization.
        schema: The schema that it matches.
        values: Its fields, by name.
        has_layer_axis: Whether it stacks the states of the layers of a ``map_layers``. The layer
            axis follows the batch axes, and the tools treat it as a lazy axis of every param.
    """

    path: Path
    state_type: type
    schema: StateSchema
    values: Mapping[str, Tree]
    has_layer_axis: bool = False

    def get_field_names(self, *roles: Role, granularity: Granularity | None = None) -> list[str]:
        """Returns the fields in ``values`` that have one of ``roles`` and the ``granularity``."""
        return [
            name
            for name, field in self.schema.fields.items()
            if field.role in roles
            and granularity in (None, field.granularity)
            and name in self.values
        ]

    def get_field(self, name: str) -> Field:
        return self.schema.fields.get(name) or optax_states.get_field(name)

    def is_instance(self, state_type: type) -> bool:
        return self.schema is SCHEMAS[state_type]

    def get_scalar(self, name: str) -> Leaf:
        """Returns the single array of a field, in device memory and without a Flax wrapper."""
        (leaf,) = jax.tree.leaves(self.values[name])
        return move_to_device(leaf)

    def get_leaves(self, name: str) -> dict[Path, Leaf]:
        """Returns the leaves of a field, by their path within it."""
        return flatten_to_dict(self.values.get(name))

    def get_groups(self, name: str, params: Mapping[Path, Leaf]) -> dict[Path, UpdateGroup]:
        """Returns the entry of a per-group field for each of ``params``."""

        def convert_axes(lazy_axes: Axes) -> Axes:
            return (0, *(axis + 1 for axis in lazy_axes)) if self.has_layer_axis else lazy_axes

        leaves = self.get_leaves(name)
        if () in leaves:
            return dict.fromkeys(
                params, UpdateGroup((*self.path, name), leaves[()], convert_axes(()))
            )
        matches = groups.match_group_keys((key for (key,) in leaves), params)
        return {
            path: UpdateGroup((*self.path, name, key), leaves[key,], convert_axes(lazy_axes))
            for path, (key, lazy_axes) in matches.items()
        }

    def iterate_auxiliary_arrays(
        self, moment_state: "StateNode"
    ) -> Iterator[tuple[Path, Path, Axes]]:
        """Yields the path, param path and param axes of each array of scales or lazy factors."""
        params = moment_state.param_leaves
        for name in self.get_field_names(Role.MOMENT, granularity=Granularity.ELEMENT):
            for path, param_path, array in storage.iterate_arrays(self.values[name]):
                if array.shape != params[param_path].shape:
                    yield (*self.path, name, *path), param_path, tuple(range(array.ndim))
        for name in self.get_field_names(Role.MOMENT, granularity=Granularity.GROUP):
            for param_path, group in self.get_groups(name, params).items():
                if group.lazy_axes:
                    yield group.path, param_path, group.lazy_axes

    @property
    def factor_field(self) -> str:
        """The name of the field that determines its correction factors, or the empty string."""
        return next((name for name, field in self.schema.fields.items() if field.corrects), "")

    @property
    def moment_names(self) -> tuple[str, ...]:
        return self.get_field(self.factor_field).corrects

    @property
    def has_moments(self) -> bool:
        """Whether it is a moment state, of this package or of Optax."""
        return bool(self.factor_field)

    @property
    def incompatibility_reason(self) -> str | None:
        """Why it is not an Adam state, if it merely has the same fields as Optax's."""
        if self.schema.is_registered or len(self.moment_names) < 2:
            return None
        moments = map(self.get_leaves, self.moment_names)
        return optax_states.explain_incompatibility(self.state_type, *moments)

    @property
    def param_tree(self) -> Tree:
        """For a moment state, a tree of arrays with the structure and shapes of the params."""
        return storage.get_param_tree(self.values.get(self.moment_names[0]))

    @property
    def param_leaves(self) -> dict[Path, Leaf]:
        """For a moment state, the leaves of ``param_tree`` by path."""
        return flatten_to_dict(self.param_tree)

    @property
    def update_count(self) -> Leaf:
        """The value of its ``COUNT`` field."""
        return self.get_scalar(*self.get_field_names(Role.COUNT))

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """For a moment state, the leading axes that ``vmap`` or ``pmap`` has added."""
        shape = jnp.shape(self.update_count)
        return shape[:-1] if self.has_layer_axis else shape

    def reduce_layers(
        self, scalars: Leaf, reduce: Callable[[Leaf, Leaf], Leaf] = jnp.maximum
    ) -> Leaf:
        """Combines the layers' non-negative ``scalars``, if it has a layer axis."""
        if not self.has_layer_axis:
            return scalars
        return lax.reduce(scalars, np.zeros((), scalars.dtype), reduce, [scalars.ndim - 1])


def broadcast_batch_axes(values: Leaf, param: Leaf) -> Leaf:
    """Reshapes one value for each batch element, so that it broadcasts against ``param``."""
    return values.reshape(values.shape + (1,) * (param.ndim - values.ndim))


def _get_field_values(node: Tree) -> Mapping[str, Tree]:
    if isinstance(node, tuple) and hasattr(node, "_asdict"):
        return node._asdict()
    if dataclasses.is_dataclass(node):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return node if isinstance(node, Mapping) else {}


def _match_schema(node: Tree, is_inside_state: bool) -> StateSchema | None:
    if is_registered(node):
        return SCHEMAS[type(node)]
    values = _get_field_values(node)
    for schema in [*SCHEMAS.values(), *optax_states.SCHEMAS] if values else ():
        if schema.required_fields <= values.keys() <= schema.fields.keys():
            # A model may have params with these names, but they are not integers.
            counts = [values[name] for name in values if schema.fields[name].role is Role.COUNT]
            if all(is_subdtype(count, jnp.integer) for count in jax.tree.leaves(counts)):
                return schema
    is_record = is_inside_state and values and not isinstance(node, Mapping)
    return _EMPTY_SCHEMA if is_record or optax_states.is_state(node) else None


def find_states(
    tree: Tree, prefix: Path = (), *, is_inside_state: bool = False, has_layer_axis: bool = False
) -> list[StateNode]:
    """Returns every state in ``tree``, each before the states that it wraps.

    With ``is_inside_state``, any named tuple or dataclass counts as a state.
    """
    nodes = []
    subtrees = flatten_to_dict(tree, lambda node: bool(_match_schema(node, is_inside_state)))
    for path, subtree in subtrees.items():
        if not (schema := _match_schema(subtree, is_inside_state)):
            continue
        node = StateNode(
            (*prefix, *path), type(subtree), schema, _get_field_values(subtree), has_layer_axis
        )
        nodes.append(node)
        for name, value in node.values.items():
            field = node.get_field(name)
            if field.role in (Role.INNER, Role.UNKNOWN):
                is_stacked = has_layer_axis or field.has_layer_axis
                nodes += find_states(
                    value, (*node.path, name), is_inside_state=True, has_layer_axis=is_stacked
                )
            elif field.role is Role.MOMENT_DICT:
                schema = StateSchema(dict.fromkeys(value, MOMENT))
                nodes.append(
                    StateNode((*node.path, name), node.state_type, schema, value, has_layer_axis)
                )
    return nodes


def collect_leaves(nodes: list[StateNode], *roles: Role) -> dict[Path, Leaf]:
    """Returns the leaves of the fields that have one of ``roles``, by their full path."""
    leaves = {}
    for node in nodes:
        for name in node.get_field_names(*roles):
            leaves.update(prefix_paths((*node.path, name), node.get_leaves(name)))
    return leaves


def collect_undeclared_leaves(tree: Tree, nodes: list[StateNode]) -> dict[Path, Leaf]:
    """Returns the leaves of optimizer states in ``tree`` that no schema describes."""
    state_paths = {node.path for node in nodes}
    compatible_nodes = [node for node in nodes if not node.incompatibility_reason]
    declared_leaves = collect_leaves(compatible_nodes, *set(Role) - {Role.INNER})
    return {
        path: leaf
        for path, leaf in flatten_to_dict(tree).items()
        if path not in declared_leaves
        and (optax_states.OPT_STATE_FIELD in path or state_paths & get_prefixes([path]))
    }


class PerParamLeaf(NamedTuple):
    """An undeclared ``leaf`` of ``field``, whose path ends in ``param_path``."""

    field: Field
    param_path: Path
    leaf: Leaf


def find_per_param_leaves(
    undeclared_leaves: dict[Path, Leaf],
    param_paths: Collection[Path],
    subtree_paths: Collection[Path],
) -> dict[Path, PerParamLeaf]:
    """Returns the leaves that belong to one of ``param_paths``, or lie below a subtree path."""
    matches, subtree_paths = {}, set(subtree_paths) - {()}
    for path, leaf in undeclared_leaves.items():
        for start in range(1, len(path) + 1):
            field, suffix = optax_states.get_field(path[start - 1]), path[start:]
            is_param = suffix in param_paths or subtree_paths & get_prefixes([suffix])
            if is_param and (np.ndim(leaf) or field.role is Role.MOMENT):
                matches[path] = PerParamLeaf(field, suffix, leaf)
                break
    return matches


def collect_step_counters(nodes: list[StateNode]) -> dict[Path, Leaf]:
    """Returns the integer leaves that increase with each update, by their full path."""
    return {
        (*node.path, name, *path): leaf
        for node in nodes
        for name in node.values
        if node.get_field(name).is_step_counter
        for path, leaf in node.get_leaves(name).items()
        if is_subdtype(leaf, jnp.integer) and get_dtype(leaf) != FLAG_DTYPE
    }


def pair_with_moment_states(nodes: list[StateNode]) -> list[tuple[StateNode, StateNode]]:
    """Pairs each node that has a ``MOMENT`` field with the moment state of its innermost chain."""
    nodes = [node for node in nodes if not node.incompatibility_reason]
    moment_states = [node for node in nodes if node.has_moments]
    pairs = []
    for node in nodes:
        if not (node.get_field_names(Role.MOMENT) and moment_states):
            continue
        depths = [get_common_prefix_length(node.path, state.path) for state in moment_states]
        nearest, *others = (
            state
            for state, depth in zip(moment_states, depths, strict=True)
            if depth == max(depths)
        )
        if any(other.param_leaves.keys() != nearest.param_leaves.keys() for other in others):
            raise ValueError(
                f"The stage at {format_paths(node.path)} could belong to the moments at "
                f"{format_paths(nearest.path, *(other.path for other in others))}. Put it into one "
                "optax.chain with its own track_moments."
            )
        pairs.append((node, nearest))
    return pairs
