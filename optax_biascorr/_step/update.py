"""One step of any Optax transformation, with rounding after the whole chain."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from .._average.context import UpdateContext
from .._stages.moments import expect_updates
from .._states import optax_states
from .._states.layers import fetch_unstacked_state
from .._trees import checks, masks, placement
from .._trees.arrays import (
    cast_like,
    forbid_differentiation,
    has_low_precision_leaf,
    keep_if_zero,
    upcast_tree,
)
from .._trees.paths import Tree, convert_key_path, format_paths
from .._wrappers import inner_update, low_precision
from .._wrappers.accumulate import AccumulateState, AccumulateTransformation, Accumulator


class StepOptions(NamedTuple):
    """The keyword arguments of ``apply_gradients``."""

    extra_args: dict[str, Any]
    stochastic_rounding: bool

    @classmethod
    def create(cls, stochastic_rounding: bool = True, **extra_args: Any) -> Self:
        return cls(extra_args, bool(stochastic_rounding))


def take_step(
    tx: optax.GradientTransformation,
    gradients: Tree,
    state: optax.OptState,
    params: Tree,
    options: StepOptions,
    layer_index: Array | None = None,
) -> tuple[Tree, optax.OptState]:
    """Returns the new params and state, each leaf in its old sharding and memory kind."""
    gradients = placement.move_to_device(gradients)
    # Other offloaded arrays are fetched where they are used, so a microbatch fetches no moments.
    step_state = jax.tree.map(lambda x: x if np.ndim(x) else placement.move_to_device(x), state)

    trainable_params = _filter_trainable(params, gradients)
    step_counter = None
    if options.stochastic_rounding:
        step_counter = low_precision.get_step_counter(gradients, step_state, trainable_params)
    rounds_params = step_counter is not None and has_low_precision_leaf(trainable_params)

    context = UpdateContext(layer_index=layer_index)
    result = _apply_update(
        tx, gradients, step_state, params, context, options.extra_args, step_counter, rounds_params
    )
    return placement.restore_sharding(result, (params, state))


def _filter_trainable(params: Tree, gradients: Tree) -> Tree:
    """Returns ``params`` with None for each leaf without a gradient, such as a function."""
    return masks.filter_leaves(params, gradients, jnp.number)


def _apply_update(
    tx: optax.GradientTransformation,
    gradients: Tree,
    state: optax.OptState,
    params: Tree,
    context: UpdateContext,
    extra_args: dict[str, Any],
    step_counter: Array | None,
    rounds_params: bool,
) -> tuple[Tree, optax.OptState]:
    """Applies one update from ``gradients``: the caller's gradients, or their accumulated mean."""
    # With ZeRO-1, each device then computes only its own shard.
    gradients = placement.shard_like_state(gradients, state)
    if isinstance(tx, AccumulateTransformation) and context.should_update is None:
        return _accumulate_and_step(
            tx.update, gradients, state, params, context, extra_args, step_counter, rounds_params
        )

    params, state = placement.move_to_device(params), fetch_unstacked_state(state)
    inner_params = params = placement.shard_like_state(params, state)
    if rounds_params:  # For upcast params, the rounding stages in tx pass their updates on.
        inner_params = masks.combine_trees(
            upcast_tree(masks.filter_leaves(params, gradients)), params
        )
    context = context._replace(original_gradients=gradients)
    updates, state = inner_update.update_inner(
        tx, gradients, state, inner_params, context, extra_args, step_counter
    )
    expect_updates(updates, "apply_gradients")

    updates = masks.filter_leaves(updates, params, jnp.number)  # A None param takes no update.
    updated_params, updates = (_filter_trainable(tree, updates) for tree in (params, updates))
    checks.check_same_structure(updated_params, updates, "parameter", "the updates")
    rounding_counter = None
    if rounds_params and step_counter is not None:
        seeded_counter = low_precision.seed_step_counter(step_counter, state, params)
        rounding_counter = context.offset_step_counter(seeded_counter)
    with jax.numpy_dtype_promotion("standard"):
        new_params = _add_updates(
            updated_params,
            updates,
            masks.filter_leaves(gradients, gradients),
            rounding_counter,
            may_be_frozen=optax_states.contains_state(state, optax.MaskedState),
        )
    return masks.combine_trees(new_params, params), state


@jax.jit(inline=True, static_argnames="may_be_frozen")
def _add_updates(
    params: Tree,
    updates: Tree,
    gradients: Tree,
    rounding_counter: Array | None,
    may_be_frozen: bool,
) -> Tree:
    """``optax.apply_updates``, with stochastic rounding if there is a ``rounding_counter``."""
    jax.tree.map_with_path(_check_update_shape, params, updates)
    if rounding_counter is None:
        return optax.apply_updates(params, updates)
    exact_params = optax.apply_updates(upcast_tree(params), updates)
    new_params = low_precision.downcast_tree(
        exact_params, params, rounding_counter, "step", gradients
    )
    return jax.tree.map(keep_if_zero, params, updates, new_params) if may_be_frozen else new_params


def _check_update_shape(key_path: jax.tree_util.KeyPath, param: Array, update: Array) -> None:
    """An update may broadcast against its param, but must not change the param's shape."""
    if not checks.is_broadcastable(update.shape, param.shape):
        raise ValueError(
            f"The parameter at {format_paths(convert_key_path(key_path))} has shape {param.shape}, "
            f"but its update has shape {update.shape}. Pass the params that the gradients and the "
            "state belong to."
        )


def _accumulate_and_step(
    accumulator: Accumulator,
    gradients: Tree,
    state: Any,
    params: Tree,
    context: UpdateContext,
    extra_args: dict[str, Any],
    step_counter: Array | None,
    rounds_params: bool,
) -> tuple[Tree, optax.OptState]:
    """Adds ``gradients`` to the window, and runs the inner optimizer only if the window ends."""
    checks.check_state_type("accumulate", state, isinstance(state, AccumulateState))
    state, call = accumulator.add_microbatch(
        gradients, state._replace(observe=context), params, extra_args
    )

    def step_inner(inputs: Tree, trainable_params: Tree, inner_state: Tree) -> Tree:
        mean_gradients, context, counter = inputs
        new_params, new_inner_state = _apply_update(
            accumulator.inner,
            masks.combine_trees(mean_gradients, gradients),
            inner_state,
            masks.combine_trees(trainable_params, params),
            context,
            call.extra_args,
            counter,
            rounds_params,
        )
        result = _filter_trainable(new_params, gradients), new_inner_state
        # The carry of a loop must keep its types.
        return placement.restore_sharding(result, (trainable_params, inner_state))

    # If the window is known to end, no loop is needed, and the context skips an empty window.
    condition = call.should_emit if call.ends_window is None else call.ends_window
    context = context._replace(
        should_update=call.should_emit if call.ends_window else None,
        sample_weight=state.window_weight,
    )
    inputs = state.window_mean, context, state.steps if step_counter is None else step_counter
    new_params, inner_state = _call_if(
        condition, step_inner, inputs, _filter_trainable(params, gradients), state.inner_state
    )
    state = accumulator.store_inner_state(state, inner_state, call.should_emit)
    return masks.combine_trees(new_params, params), state._replace(observe=None)


def _call_if(
    condition: Array | bool, function: Callable[..., Tree], inputs: Tree, *operands: Tree
) -> Tree:
    """Returns ``function(inputs, *operands)`` if ``condition`` is true, and else ``operands``."""
    if not isinstance(condition, jax.core.Tracer):
        return cast_like(function(inputs, *operands), operands) if condition else operands

    def run_once(carry: Tree) -> Tree:
        should_run, values = carry
        # The barriers keep XLA from hoisting the work on the inputs out of the loop. A single
        # barrier would make every input vary along every axis of a shard_map.
        loop_inputs = jax.tree.map(lambda x: lax.optimization_barrier((should_run, x))[1], inputs)
        return ~should_run, cast_like(function(loop_inputs, *values), operands)

    # XLA's GPU backend copies the operands of a cond, but updates a loop's carry in place.
    _, results = lax.while_loop(lambda carry: carry[0], run_once, (condition, operands))
    return forbid_differentiation(
        results,
        "apply_gradients cannot be differentiated when tx is accumulate(...), since it skips the "
        "update with a while loop. Take the step with tx.update and optax.apply_updates instead.",
    )
