"""The last stage: stochastic rounding of the updates for low-precision params."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from .._average import rounding
from .._states.schema import FLAG_DTYPE, Field, Role, register_state
from .._trees import checks, placement
from .._trees.arrays import get_dtype, has_low_precision_leaf, is_low_precision
from .._trees.paths import Tree, flatten_to_dict, format_paths
from . import call_stack
from .moments import create_stage, expect_updates, select_updated_params


@register_state(
    required_fields=["rounding_counter"],
    skips_own_update=False,
    rounding_counter=Field(Role.DIAGNOSTIC, is_step_counter=True, is_flag=True),
)
class RoundingState(NamedTuple):
    """State of ``round_stochastically``.

    Attributes:
        rounding_counter: A uint32 step counter, which starts from the seed and a checksum of the
            params. It is a constant int8 0 if no param was low-precision at ``init``.
    """

    rounding_counter: Array


def round_stochastically(seed: int | jax.Array = 0) -> optax.GradientTransformationExtraArgs:
    """Rounds each update so that a low-precision param moves by that update in expectation.

        update <- (param + update, rounded up or down at random) - param

    Rounding to nearest drops any update below half the spacing of the param's dtype: in bfloat16,
    1 - 0.001 is 1. Updates for params of float32 or wider are passed on unchanged.

    A later stage that changes the updates would undo the rounding, and raises an error. Under
    ``apply_gradients``, this stage only counts, and the rounding follows the whole chain. The noise
    depends on ``seed``, the params at ``init``, the step, and each element's index and update.

    Args:
        seed: Selects the noise. If a chain has several of these stages, give each its own seed.

    Returns:
        A transformation whose ``update`` needs ``params`` if any of them is low-precision.
    """
    valid_seed = checks.validate_scalar(
        "seed", seed, "an integer in [0, 2**32)", lambda x: x % 1 == 0 and 0 <= x < 2**32
    )

    def init(params: Tree) -> RoundingState:
        counter = jnp.zeros((), FLAG_DTYPE)
        if has_low_precision_leaf(params):
            # A program that calls init every round gets new noise, even for equal gradients.
            checksum = rounding.compute_params_checksum(params)
            counter = rounding.combine_counters(jnp.asarray(valid_seed, jnp.uint32), checksum)
        return placement.replicate_scalars(RoundingState(counter), params)

    def update(updates: Tree, state: RoundingState, params: Tree = None) -> tuple[Tree, Tree]:
        expect_updates(updates, "round_stochastically")
        has_counter = has_rounding_counter(state)
        if params is None and has_counter:
            raise ValueError(
                "params is None, but stochastic rounding needs the low-precision params. Call "
                "update(grads, state, params), or disable it with stochastic_rounding=False."
            )
        # apply_gradients passes upcast params, and derives its own noise from this counter.
        new_state = RoundingState(state.rounding_counter + 1) if has_counter else state
        if not has_low_precision_leaf(params):
            return updates, new_state
        params = select_updated_params(updates, params)
        if has_counter:
            call_stack.check_rounding_is_final(params)
            key = rounding.create_key(state.rounding_counter, "params")
            return rounding.round_updates_stochastically(updates, params, key), new_state
        if paths := [path for path, x in flatten_to_dict(params).items() if is_low_precision(x)]:
            raise ValueError(
                f"The params at {format_paths(*paths)} are low-precision, but were not at init, so "
                "the state has no rounding counter, and small updates would be lost. Cast the "
                "params before init, or take the step with apply_gradients."
            )
        return updates, state

    return create_stage(init, update)


def offset_rounding_counters(state: optax.OptState, layer_index: Array) -> optax.OptState:
    """Gives the rounding stages in ``state`` the noise of a layer. The negated index undoes it."""

    def offset_stage(node: Tree) -> Tree:
        if not has_rounding_counter(node):
            return node
        return RoundingState(rounding.combine_counters(layer_index, node.rounding_counter))

    return jax.tree.map(offset_stage, state, is_leaf=has_rounding_counter)


def has_rounding_counter(state: Tree) -> bool:
    """Returns whether ``state`` is a ``RoundingState`` that was created for low precision."""
    return isinstance(state, RoundingState) and get_dtype(state.rounding_counter) == np.uint32
