"""Low precision as storage: a step upcasts, computes in float32, and rounds back without bias.

This makes any Optax optimizer correct in 16 bits. This package's states round their own moments.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from .._average import rounding
from .._stages import call_stack
from .._stages.moments import select_updated_params
from .._stages.round import has_rounding_counter
from .._states import nodes, optax_states
from .._states.nodes import StateNode
from .._states.schema import Role, get_field_names, is_registered
from .._trees import masks, placement
from .._trees.arrays import (
    cast_array,
    cast_like,
    get_dtype,
    has_low_precision_leaf,
    is_low_precision,
    upcast_tree,
)
from .._trees.paths import Path, Tree, format_paths, get_suffixes


def update_in_full_precision(
    tx: optax.GradientTransformation,
    gradients: Tree,
    state: optax.OptState,
    params: Tree,
    extra_args: dict[str, Any],
    step_counter: Array | None,
) -> tuple[Tree, optax.OptState]:
    """Calls ``tx.update``, in at least float32 if there is a ``step_counter`` for the rounding."""
    if step_counter is None or not has_low_precision_leaf(gradients, state, params):
        return tx.update(gradients, state, params, **extra_args)
    upcast_state = _upcast_state(state)
    # This package's stages need the low-precision params, to round the updates. Optax's stages take
    # their state's dtype from the params, and lookahead undoes the rounding. Those get upcast
    # params, and the updates are rounded here instead.
    upcasts_params = any(jax.tree.leaves(_find_upcast_leaves(upcast_state, state)))
    upcasts_params |= optax_states.contains_state(state, optax.LookaheadState)
    if upcasts_params:
        _check_supported(nodes.find_states(state, is_inside_state=True), params)
    with jax.numpy_dtype_promotion("standard"):
        inner_params = upcast_tree(params) if upcasts_params else params
        updates, new_state = tx.update(
            upcast_tree(gradients), upcast_state, inner_params, **upcast_tree(extra_args)
        )
    if upcasts_params and has_low_precision_leaf(params):
        call_stack.check_rounding_is_final(params)
        float_updates = masks.filter_leaves(updates, updates)
        key = rounding.create_key(seed_step_counter(step_counter, state, params), "wrapper")
        rounded_updates = rounding.round_updates_stochastically(
            float_updates, select_updated_params(float_updates, params), key, gradients
        )
        updates = masks.combine_trees(rounded_updates, updates)
    return updates, downcast_tree(new_state, state, step_counter, "state")


def downcast_tree(
    tree: Tree, original: Tree, step_counter: Array, stream_name: str, gradients: Tree = None
) -> Tree:
    """Casts ``tree`` to the dtypes of ``original``, with stochastic rounding to low precision."""
    was_upcast = _find_upcast_leaves(tree, original)
    if not any(jax.tree.leaves(was_upcast)):
        return cast_like(tree, original)
    key = rounding.create_key(step_counter, stream_name)

    def downcast_leaf(value: Array, old_value: Array, was_upcast: bool, gradient: Array) -> Array:
        dtype = get_dtype(old_value)
        return _round_leaf(value, key, gradient, dtype) if was_upcast else cast_array(value, dtype)

    matched_gradients = rounding.match_gradients(tree, gradients)
    return jax.tree.map(downcast_leaf, tree, original, was_upcast, matched_gradients)


def _find_upcast_leaves(tree: Tree, original: Tree) -> Tree:
    return jax.tree.map(
        lambda new, old: is_low_precision(old) and not is_low_precision(new), tree, original
    )


@jax.jit(static_argnames="dtype")
def _round_leaf(value: Array, key: rounding.RoundingKey, gradient: Array, dtype: np.dtype) -> Array:
    random_bits = rounding.generate_random_bits(key, gradient)
    return rounding.round_to_dtype(cast_array(value, jnp.float32), random_bits, dtype)


def _upcast_state(state: optax.OptState) -> optax.OptState:
    """Upcasts the leaves of ``state`` that do not belong to a registered state."""

    def upcast_node(node: Tree) -> Tree:
        if is_registered(node):
            names = get_field_names(node, Role.INNER)
            return node._replace(**{name: _upcast_state(getattr(node, name)) for name in names})
        return upcast_tree(placement.move_to_device(node)) if is_low_precision(node) else node

    return jax.tree.map(upcast_node, state, is_leaf=is_registered)


def _check_supported(state_nodes: list[StateNode], params: Tree) -> None:
    """Raises for an Optax optimizer that is wrong in low precision with any rounding."""
    for node in state_nodes:
        if not node.state_type.__module__.startswith("optax."):
            continue
        type_name = node.state_type.__name__
        if type_name in optax_states.DISTANCE_BASED_STATES and has_low_precision_leaf(params):
            raise ValueError(
                f"The {type_name} at {format_paths(node.path)} derives its step size from how far "
                "the params have moved, which rounding to 16 bits changes. Keep the params in "
                "float32, and cast them inside the loss."
            )
        for name, value in node.values.items():
            if reason := optax_states.explain_insufficient_precision(name, value):
                raise ValueError(
                    f"The state at {format_paths((*node.path, name))} needs float32: {reason}. "
                    "Create it with tx.init(optax.tree.cast(params, jnp.float32))."
                )


def get_step_counter(gradients: Tree, state: optax.OptState, params: Tree) -> Array | None:
    """Returns a uint32 that changes with every update, or None if no leaf needs rounding."""
    if not has_low_precision_leaf(gradients, state, params):
        return None
    state_nodes = nodes.find_states(state, is_inside_state=True)
    _check_supported(state_nodes, params)
    counters = [x for x in nodes.collect_step_counters(state_nodes).values() if jnp.ndim(x) == 0]
    if not counters and has_low_precision_leaf(params):
        raise ValueError(
            f"state is a {type(state).__name__} with no update count, which the stochastic "
            "rounding of low-precision params needs. Add one with optax.chain(tx, "
            "bc.round_stochastically()), or pass stochastic_rounding=False."
        )
    if not counters:
        return None
    optax_nodes = [node for node in state_nodes if not node.schema.is_registered]
    return _sum_counters(counters, [*nodes.collect_leaves(optax_nodes, Role.POSITION).values()])


@jax.jit
def _sum_counters(counters: list[Array], window_positions: list[Array]) -> Array:
    position, count = (sum(x.astype(jnp.uint32) for x in xs) for xs in (window_positions, counters))
    return rounding.combine_counters(position, count)


def seed_step_counter(step_counter: Array, state: optax.OptState, params: Tree) -> Array:
    """Adds a checksum of the trained ``params`` to ``step_counter``, unless ``state`` has one.

    Without it, an element whose gradient repeats gets the same random bits after each ``init``.
    """
    is_seeded = any(map(has_rounding_counter, jax.tree.leaves(state, has_rounding_counter)))
    # lookahead and sam may call their inner init with upcast params, which have no checksum.
    may_reinitialize = optax_states.contains_state(
        state, (optax.LookaheadState, optax.contrib.SAMState)
    )
    if is_seeded and not may_reinitialize:
        return step_counter
    checksum = rounding.compute_params_checksum(_select_trained_params(params, state))
    return step_counter.astype(jnp.uint32) + checksum


def _select_trained_params(params: Tree, state: optax.OptState) -> list[Array]:
    """Returns the leaves of ``params``, except those that ``state`` masks and has no array for."""
    masked_paths: set[Path] = set()
    tracked_paths: set[Path] = set()
    for path, node in jax.tree.leaves_with_path(state, masks.is_masked):
        (masked_paths if masks.is_masked(node) else tracked_paths).update(get_suffixes(path))
    frozen_paths = masked_paths - tracked_paths
    return [param for path, param in jax.tree.leaves_with_path(params) if path not in frozen_paths]
