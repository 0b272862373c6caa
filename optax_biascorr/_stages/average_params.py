"""A moving average of the params for evaluation: the stage that updates it, and its reader."""

from collections import OrderedDict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import DTypeLike

from .._average import average, betas, storage
from .._average.betas import Beta, OneMinusBeta
from .._average.context import UpdateContext
from .._average.groups import GroupLayout, UpdateMask, apply_mask
from .._states import nodes, optax_states
from .._states.nodes import StateNode, broadcast_batch_axes
from .._states.schema import CONTEXT, PERSISTENT, Field, Granularity, Role, register_state
from .._trees import checks, placement
from .._trees.arrays import cast_array, get_compute_dtype
from .._trees.paths import (
    Leaf,
    Path,
    Tree,
    flatten_to_dict,
    format_paths,
    get_common_prefix_length,
    replace_leaves,
)
from .moments import expect_updates, resolve_ema_context, select_updated_params
from .round import RoundingState

# An element that reindex or transfer has added lacks the samples that the shared correction factor
# counts. It is marked by a value that no average reaches.
_NEW_ELEMENT_MARKER = -0.0


@register_state(
    required_fields=["averaged_updates", "average_weight"],
    averaged_updates=PERSISTENT,
    params_average=Field(Role.PERSISTENT, Granularity.ELEMENT, initial_value=_NEW_ELEMENT_MARKER),
    average_weight=PERSISTENT,
    observe=CONTEXT,
)
class AverageState(NamedTuple):
    """State of ``average_params``.

    Attributes:
        averaged_updates: The number of updates in the average.
        params_average: The raw average, as a tree like the params. -0.0 marks a new element.
        average_weight: The bias-correction factor and its rounding error, in shape ``(1, 2)``.
        observe: A wrapper's update context during a call, and ``None`` between calls.
    """

    averaged_updates: Array
    params_average: Tree
    average_weight: Leaf
    observe: UpdateContext | None = None


# These stages pass their updates on, or may apply to other leaves.
_ALLOWED_LATER_STATES = (
    *(AverageState, RoundingState, optax.SnapshotState, optax.MonitorState),
    *(optax.MaskedState, optax.PartitionState),
)


def average_params(
    decay: Beta, *, dtype: DTypeLike | None = None
) -> optax.GradientTransformationExtraArgs:
    """Passes the updates on, and keeps a moving average of the updated params.

        average <- decay average + (1 - decay) (param + update)      w <- decay w + (1 - decay)

    ``averaged_params`` returns ``average / w``, which is a weighted mean from the first update on.
    Chain this stage last, but inside ``guard`` and ``accumulate``, so that it ignores skipped
    updates and microbatches.

    Args:
        decay: In [0, 1): a number, a schedule of the update count, or a ``half_life``.
        dtype: Storage dtype of the average; by default at least float32. bfloat16 is rounded
            stochastically.

    Returns:
        A transformation whose ``update`` needs ``params``.
    """
    decay, dtype = betas.validate_beta("decay", decay), storage.validate_dtype("dtype", dtype)

    def init(params: Tree) -> AverageState:
        checks.check_inexact(params, "parameter")
        state = AverageState(
            averaged_updates=jnp.zeros((), jnp.int32),
            params_average=storage.create_zeros(params, dtype, zero=_NEW_ELEMENT_MARKER),
            average_weight=GroupLayout.create(params, None).create_zeros((1, 2)),
        )
        return placement.replicate_scalars(state, params)

    def update(
        updates: Tree, state: AverageState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, AverageState]:
        expect_updates(updates, "average_params")
        if params is None:
            raise ValueError("average_params got params=None. Call update(grads, state, params).")
        checks.check_matches_state(updates, state.params_average, "update")
        context = resolve_ema_context([decay], state.observe, extra_args)
        one_minus_decay = betas.compute_one_minus_beta(
            "decay", decay, state.averaged_updates, context.sample_weight
        )
        params = select_updated_params(updates, params)
        return updates, _update_average(updates, state, params, one_minus_decay, context)

    return optax.GradientTransformationExtraArgs(init, update)


def _update_average(
    updates: Tree,
    state: AverageState,
    params: Tree,
    one_minus_decay: OneMinusBeta,
    context: UpdateContext,
) -> AverageState:
    factor, step_size = (
        state.average_weight[0, 0],
        one_minus_decay.astype(state.average_weight.dtype),
    )
    # A sample of this scale gives a new element the average of a constant history.
    new_element_scale = 1 + factor * (1 - step_size) / jnp.where(step_size == 0, 1, step_size)
    samples = jax.tree.map(
        lambda *leaves: _compute_sample(*leaves, context.should_update, new_element_scale),
        params,
        updates,
        state.params_average,
    )
    averages, _ = average.update_ema(
        average.MovingAverages(
            {"params": state.params_average}, state.average_weight, state.averaged_updates
        ),
        samples,
        average.cast_sample,
        [one_minus_decay],
        context._replace(original_gradients=None),
    )
    return AverageState(averages.count, averages.values["params"], averages.factors, state.observe)


def _is_new_element(stored: Array) -> Array:
    return (stored == _NEW_ELEMENT_MARKER) & jnp.signbit(stored.real)


@jax.jit
def _compute_sample(
    param: Array, update: Array, stored: Array, should_update: UpdateMask, new_element_scale: Array
) -> Array:
    # This is the same sum as in the step, so XLA computes it once and needs no temporary.
    dtype = get_compute_dtype(param, update)
    new_param = cast_array(param, dtype) + cast_array(apply_mask(should_update, update), dtype)
    return new_param * jnp.where(_is_new_element(stored), cast_array(new_element_scale, dtype), 1)


@jax.jit
def _compute_corrected_average(stored: Array, factor: Array, param: Array) -> Array:
    """Returns one leaf's bias-corrected average, or ``param`` where there is no sample yet."""
    divisor = average.get_safe_divisor(factor, None)
    value = average.apply_bias_correction(storage.load_leaf(stored), divisor)
    return jnp.where(_is_new_element(stored) | (factor == 0), param, cast_array(value, param.dtype))


def averaged_params(state: Tree, params: Tree) -> Tree:
    """Returns the bias-corrected average from the state of ``average_params``. Works under ``jit``.

    Args:
        state: Any tree that contains that stage's state.
        params: The current params. The result has their structure and dtypes, and their values
            wherever there is no average, as for frozen leaves.

    Returns:
        A tree like ``params``.

    Examples:
        >>> tx = optax.chain(optax.sgd(1.0), bc.average_params(0.5))
        >>> params, state = jnp.array(0.0), tx.init(0.0)
        >>> for _ in range(2):
        ...     params, state = bc.apply_gradients(tx, jnp.array(-3.0), state, params)
        >>> print(params, f"{bc.averaged_params(state, params):.1f}")
        6.0 5.0
    """
    param_leaves = flatten_to_dict(params)
    if not (average_states := check_stage_order(state)):
        raise ValueError(f"state is a {type(state).__name__} with no state of average_params.")
    averages: dict[Path, Leaf] = {}
    for node in average_states:
        factor = node.get_scalar("average_weight")[..., 0, 0]
        for path, stored in node.get_leaves("params_average").items():
            if path in averages:
                raise ValueError(
                    f"state has two averages of {format_paths(path)}. Pass one stage's state."
                )
            param_shape = np.shape(param_leaves[path]) if path in param_leaves else "nothing"
            if param_shape != stored.shape:
                raise ValueError(
                    f"The average of {format_paths(path)} has shape {stored.shape}, and params has "
                    f"{param_shape} there. Pass the params that the optimizer trains."
                )
            stored, param = placement.move_to_device((stored, param_leaves[path]))
            value = _compute_corrected_average(stored, broadcast_batch_axes(factor, stored), param)
            averages[path] = placement.restore_sharding(value, param_leaves[path])
    return replace_leaves(params, averages)


def check_stage_order(state: Tree) -> list[StateNode]:
    """Returns each ``AverageState``, after checking that it is last and inside the wrappers."""
    _check_is_last_stage(state)
    state_nodes = nodes.find_states(state)
    average_states = [node for node in state_nodes if node.is_instance(AverageState)]
    for wrapper in state_nodes if average_states else ():
        fields = wrapper.schema.fields.values()
        if not any(field.counts_skips or field.role is Role.POSITION for field in fields):
            continue
        for node in average_states:
            common_path = node.path[: get_common_prefix_length(node.path, wrapper.path)]
            is_in_same_chain = common_path != wrapper.path and common_path == node.path[:-1]
            if is_in_same_chain:
                raise ValueError(
                    f"average_params at {format_paths(node.path)} is outside the wrapper at "
                    f"{format_paths(wrapper.path)}, so it would count microbatches and skipped "
                    "calls as updates. Put it inside: "
                    "accumulate(guard(optax.chain(adamw, average_params)), every)."
                )
    return average_states


def _is_chain_state(node: Tree) -> bool:
    return type(node) in (tuple, OrderedDict)


def _check_is_last_stage(tree: Tree) -> None:
    for chain_state in filter(_is_chain_state, jax.tree.leaves(tree, _is_chain_state)):
        follows_average = False
        for state in jax.tree.leaves(chain_state, lambda node: not _is_chain_state(node)):
            may_change_updates = optax_states.is_state(state) and not isinstance(
                state, _ALLOWED_LATER_STATES
            )
            if follows_average and may_change_updates:
                raise ValueError(
                    f"A stage with the state {type(state).__name__} follows average_params, which "
                    "would then average other params than the step produces. Chain it last, after "
                    "the learning rate. For several optimizers, pass one state at a time."
                )
            follows_average |= any(
                node.is_instance(AverageState) for node in nodes.find_states(state)
            )
            _check_is_last_stage(state)
