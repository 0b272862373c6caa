"""Scalars that summarize an optimizer state."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from .._states import nodes
from .._states.nodes import StateNode
from .._states.schema import Role
from .._trees.paths import Tree
from .._trees.placement import move_to_device
from .._trees.sharding import block_if_multi_device


def step_count(state: Tree) -> jax.Array:
    """Returns the number of optimizer updates. Microbatches and skipped calls are not updates.

    Args:
        state: Any tree that contains optimizer state: under wrappers, in a ``TrainState``, or in an
            ``nnx.Optimizer``. For a partition or a ``map_layers``, the result is the largest
            count of its groups or layers.

    Examples:
        >>> tx = bc.accumulate(bc.adam(0.1), every=2)
        >>> state = tx.init(jnp.ones(3))
        >>> for _ in range(5):
        ...     _, state = tx.update(jnp.ones(3), state)
        >>> print(bc.step_count(state))
        2
    """
    return _get_step_count(nodes.find_states(state), state)


def _get_step_count(state_nodes: list[StateNode], state: Tree) -> jax.Array:
    counting_nodes = [node for node in state_nodes if node.has_moments] or _filter_outermost(
        [
            node
            for node in state_nodes
            if node.schema.is_registered and node.get_field_names(Role.COUNT)
        ]
    )
    if not counting_nodes:
        raise ValueError(
            f"state is a {type(state).__name__} with no Adam moments, guard or accumulate, so it "
            "has no step count. Pass the state that init or update returned."
        )
    counts = [node.reduce_layers(node.update_count) for node in counting_nodes]
    return jnp.array(
        functools.reduce(jnp.maximum, counts)
    )  # A copy survives donation of the state.


def diagnostics(state: Tree) -> dict[str, jax.Array]:
    """Returns scalars for a logger. Works under ``jit``, on any input of ``step_count``.

    A state that ``vmap`` or ``pmap`` has batched gives one value for each batch element.

    In parentheses below: the stage that provides a key, and how the values of several groups or
    layers are combined.

    - ``step``: as ``step_count``.
    - ``mu_weight``, ``nu_weight``: the bias-correction factors (``track_moments``; maximum).
    - ``grad_norm``: the latest norm, before clipping (``guard``; the joint norm).
    - ``total_skips``, ``consecutive_skips``: skipped gradients (``guard``; maximum).
    - ``window_position``: microbatches in the current window (``accumulate``; maximum).
    - ``window_weight``: their total sample weight or, at position 0, that of the previous window
      (``accumulate``; maximum).
    - ``updated``: whether the last call updated (either wrapper; any).

    Returns:
        A flat dict with those of these keys that the state has.

    Examples:
        >>> tx = bc.guard(bc.adam(0.1), max_norm=1.0)
        >>> _, state = tx.update(jnp.array([3.0, 4.0]), tx.init(jnp.ones(2)))
        >>> print(bc.diagnostics(state)["grad_norm"])
        5.0
    """
    state_nodes = nodes.find_states(state)
    nodes_by_field: dict[tuple[str, Callable], list[StateNode]] = {}
    for node in state_nodes:
        for name, field in node.schema.fields.items():
            if field.reduce:
                nodes_by_field.setdefault((name, field.reduce), []).append(node)
    factors = compute_max_correction_factors(state_nodes)
    values = {f"{name}_weight": factor for name, factor in factors.items()}
    for (name, reduce), field_nodes in nodes_by_field.items():
        dtype = bool if field_nodes[0].get_field(name).is_flag else None
        scalars = [
            node.reduce_layers(jnp.array(node.get_scalar(name), dtype), reduce)
            for node in _filter_outermost(field_nodes)
        ]
        values[name] = functools.reduce(reduce, scalars)
    return {"step": _get_step_count(state_nodes, state), **values}


def compute_max_correction_factors(state_nodes: list[StateNode]) -> dict[str, jax.Array]:
    """Returns each moment's largest correction factor over all registered states and groups."""
    factors: dict[str, list[jax.Array]] = {}
    for node in state_nodes:
        if not (node.has_moments and node.schema.is_registered):
            continue
        for array in move_to_device([*node.get_leaves(node.factor_field).values()]):
            maxima = block_if_multi_device(_reduce_max_over_groups(array, node.update_count))
            for name, maximum in zip(node.moment_names, maxima, strict=True):
                factors.setdefault(name, []).append(node.reduce_layers(maximum))
    return {name: functools.reduce(jnp.maximum, maxima) for name, maxima in factors.items()}


def _filter_outermost(state_nodes: list[StateNode]) -> list[StateNode]:
    paths = {node.path for node in state_nodes}
    return [
        node
        for node in state_nodes
        if not any(node.path[:end] in paths for end in range(len(node.path)))
    ]


@jax.jit
def _reduce_max_over_groups(factors: jax.Array, count: jax.Array) -> list[jax.Array]:
    """Returns each moment's largest factor, with the batch axes of ``count``."""
    maxima = factors[..., 0].max(range(count.ndim, factors.ndim - 2), initial=0)
    return [jnp.where(count == 0, 0, maxima[..., index]) for index in range(factors.shape[-2])]
