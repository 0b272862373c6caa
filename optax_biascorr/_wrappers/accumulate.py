"""Gradient accumulation across calls: one update for each window of microbatches."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import DTypeLike

from .._average import rounding, storage
from .._average.context import UpdateContext, get_context, get_should_update, resolve_context
from .._average.groups import apply_mask, increment_if
from .._states import optax_states
from .._states.schema import (
    CONTEXT,
    COUNT,
    FLAG_DTYPE,
    INNER,
    Field,
    Granularity,
    Role,
    register_state,
)
from .._trees import checks, masks, placement
from .._trees.arrays import cast_array, divide_unless_zero, format_dtype, get_scalar_dtype
from .._trees.paths import Leaf, Tree
from . import inner_update


@register_state(
    required_fields=["steps", "window_position"],
    steps=COUNT,
    window_position=Field(Role.POSITION, reduce=jnp.maximum),
    window_weight=Field(Role.WINDOW, reduce=jnp.maximum),
    window_mean=Field(Role.WINDOW, Granularity.ELEMENT),
    updated=inner_update.UPDATED,
    inner_state=INNER,
    observe=CONTEXT,
)
class AccumulateState(NamedTuple):
    """State of ``accumulate``.

    Attributes:
        steps: The number of updates of the inner optimizer.
        window_position: The number of microbatches in the current accumulation window.
        window_weight: Their total sample weight. At position 0, that of the previous window.
        window_mean: Their weighted mean gradient. At position 0, that of the previous window.
        updated: 1 if the last call updated the inner optimizer, and otherwise 0.
        inner_state: The state of the inner optimizer.
        observe: An outer wrapper's update context during a call, and ``None`` between calls.
    """

    steps: Array
    window_position: Array
    window_weight: Array
    window_mean: Tree
    updated: Array
    inner_state: optax.OptState
    observe: UpdateContext | None = None


def accumulate(
    inner: optax.GradientTransformation,
    every: int | Array | optax.Schedule | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Updates ``inner`` once for every ``every`` microbatches, with their weighted mean gradient.

        g = sum(weight_i g_i) / sum(weight_i)

    Pass each microbatch's number of tokens or examples as ``update(..., weight=n)``, and the
    result is that of one large batch. The default weight is 1. A microbatch of weight 0 adds
    nothing, even if its gradient is NaN, and a window of total weight 0 is skipped. Calls that do
    not end a window return zeros and leave ``inner``'s state unchanged. Under ``apply_gradients``,
    they read and write only the accumulator.

    ``update(..., flush=True)`` ends the window with this microbatch, as at the end of an epoch.
    With ``weight=0``, it adds nothing first, and an empty window is then skipped.

    Args:
        inner: Any Optax transformation. It receives the other keyword arguments of the call that
            ends the window, so ``value=`` is one microbatch's. ``value_and_grad`` gives the mean.
        every: The window length: an integer, or a schedule of the update count. With ``None``, only
            ``flush`` ends a window, and if that is a Python boolean, the program has no loop.
        dtype: Storage dtype of the accumulator; by default at least float32. bfloat16 halves its
            size, and is rounded stochastically.

    Examples:
        >>> tx = bc.accumulate(optax.sgd(1.0), every=2)
        >>> state = tx.init(jnp.zeros(()))
        >>> for gradient, tokens in [(1.0, 30), (5.0, 10)]:
        ...     update, state = tx.update(jnp.array(gradient), state, weight=tokens)
        ...     print(update)
        0.0
        -2.0
    """
    accumulator = Accumulator(
        optax.with_extra_args_support(inner), every, storage.validate_dtype("dtype", dtype)
    )
    if not callable(every):
        accumulator.get_window_length(0)
    return AccumulateTransformation(accumulator.init, accumulator)


class AccumulateTransformation(optax.GradientTransformationExtraArgs):
    """The result of ``accumulate``. Its ``update`` is an ``Accumulator``."""

    def _replace(self, **fields: Any) -> optax.GradientTransformationExtraArgs:
        # apply_gradients must not bypass a replaced update function.
        result_type = optax.GradientTransformationExtraArgs if "update" in fields else type(self)
        return result_type(**self._asdict() | fields)


class InnerCall(NamedTuple):
    """How to call the inner optimizer after a microbatch has been added.

    Attributes:
        should_emit: Whether the window has ended with a nonzero sample weight.
        extra_args: The keyword arguments for the inner optimizer.
        ends_window: Whether the window has ended, or None if that is unknown at trace time.
    """

    should_emit: Array
    extra_args: dict[str, Any]
    ends_window: bool | None


@dataclasses.dataclass(frozen=True, eq=False)
class Accumulator:
    """The ``update`` of ``accumulate``, whose two phases ``apply_gradients`` calls separately."""

    inner: optax.GradientTransformationExtraArgs
    every: int | Array | optax.Schedule | None
    dtype: np.dtype | None

    def get_window_length(self, update_count: int | Array) -> checks.Scalar:
        if self.every is None:
            return math.inf
        length = self.every(update_count) if callable(self.every) else self.every
        length = checks.validate_scalar(
            "every", length, "an integer of at least 1", lambda x: x >= 1 and x.is_integer()
        )
        return checks.convert_to_float(length)

    def init(self, params: Tree) -> AccumulateState:
        inner_state = self.inner.init(params)
        template = optax_states.get_gradient_template(params, inner_state)
        state = AccumulateState(
            steps=jnp.zeros((), jnp.int32),
            window_position=jnp.zeros((), jnp.int32),
            window_weight=jnp.zeros((), get_scalar_dtype(params)),
            window_mean=storage.create_zeros(masks.filter_leaves(template, template), self.dtype),
            updated=jnp.zeros((), FLAG_DTYPE),
            inner_state=inner_state,
        )
        self.get_window_length(state.steps)  # An invalid schedule raises here, before it is traced.
        return placement.replicate_scalars(state, params)

    def __call__(
        self, updates: Tree, state: AccumulateState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, AccumulateState]:
        state, call = self.add_microbatch(updates, state, params, extra_args)
        new_updates, inner_state = inner_update.update_inner(
            self.inner,
            masks.combine_trees(state.window_mean, updates),
            state.inner_state,
            params,
            get_context(state.observe)._replace(
                should_update=call.should_emit,
                sample_weight=state.window_weight,
                original_gradients=state.window_mean,
            ),
            call.extra_args,
            state.steps,
        )
        state = self.store_inner_state(state, inner_state, call.should_emit)
        return optax_states.cast_updates(new_updates, updates), state

    def add_microbatch(
        self, gradients: Tree, state: AccumulateState, params: Tree, extra_args: dict[str, Any]
    ) -> tuple[AccumulateState, InnerCall]:
        """The first phase: adds ``gradients`` to the window."""
        checks.check_state_type("accumulate", state, hasattr(state, "window_mean"))
        float_gradients = masks.filter_leaves(gradients, state.window_mean)
        checks.check_matches_state(float_gradients, state.window_mean)
        call_inner = functools.partial(self.inner.update, gradients, state.inner_state, params)
        checks.check_keywords(extra_args, ["weight", "flush"], call_inner)
        sample_weight = resolve_context(state.observe, extra_args).sample_weight
        flush = extra_args.get("flush", False)
        if format_dtype(flush) != "bool" or np.ndim(flush):
            raise ValueError(f"flush must be one boolean, got {flush!r}.")

        window, should_emit = _update_window(
            float_gradients,
            placement.move_to_device(state._replace(inner_state=None)),
            1.0 if sample_weight is None else sample_weight,
            self.get_window_length(state.steps),
            flush,
        )

        inner_args = {name: x for name, x in extra_args.items() if name not in ("weight", "flush")}
        if inner_update.find_outermost_states(state.inner_state, Role.POSITION):
            inner_args |= {"weight": window.window_weight, "flush": flush}
        if isinstance(state.inner_state, AccumulateState):
            # The inner window may have microbatches to flush, even if this one is empty.
            should_emit |= get_should_update(state.observe) & flush
        is_static = not isinstance(flush, jax.core.Tracer) and (self.every is None or bool(flush))
        call = InnerCall(should_emit, inner_args, bool(flush) if is_static else None)
        return window._replace(inner_state=state.inner_state, observe=state.observe), call

    def store_inner_state(
        self, state: AccumulateState, inner_state: optax.OptState, should_emit: Array
    ) -> AccumulateState:
        """The second phase: stores the inner optimizer's new state, and counts the update."""
        return inner_update.record_update(state._replace(inner_state=inner_state), should_emit)


@jax.jit
def _update_window(
    gradients: Tree,
    state: AccumulateState,
    sample_weight: checks.Scalar,
    window_length: checks.Scalar,
    flush: Array,
) -> tuple[AccumulateState, Array]:
    """Returns the state with one more microbatch, and whether that ends a non-empty window."""
    should_update = get_should_update(state.observe)
    weight = jnp.asarray(sample_weight, state.window_weight.dtype)
    # A traced weight cannot raise an error, so a negative one makes the window NaN for guard.
    weight = jnp.where(should_update, jnp.where(weight < 0, jnp.nan, weight), 0)

    previous_weight = jnp.where(state.window_position == 0, 0, state.window_weight)
    total_weight = previous_weight + weight
    weight_fraction = divide_unless_zero(weight, total_weight)
    step_counter = rounding.combine_counters(state.steps, state.window_position)
    step_counter = get_context(state.observe).offset_step_counter(step_counter)
    key = storage.create_key(state.window_mean, step_counter, "window")
    pairs = zip(storage.flatten_stored(state.window_mean), jax.tree.leaves(gradients), strict=True)
    means = [_update_mean(*pair, key, weight_fraction, previous_weight == 0) for pair in pairs]

    position = increment_if(should_update, state.window_position)
    is_full = cast_array(position, jnp.float32) >= cast_array(window_length, jnp.float32)
    ends_window = should_update & (flush | is_full)
    state = state._replace(
        window_position=jnp.where(ends_window, 0, position),
        window_weight=jnp.where(should_update, total_weight, state.window_weight),
        window_mean=storage.unflatten_stored(state.window_mean, means),
    )
    return state, ends_window & (total_weight != 0)


@jax.jit
def _update_mean(
    stored: Array, gradient: Array, key: Leaf, weight_fraction: Array, is_first: Array
) -> Array:
    """Updates a running mean. Its first sample overwrites it, since zeroing would cost a pass."""
    mean = apply_mask(~is_first, storage.load_leaf(stored))
    mean += cast_array(weight_fraction, mean.dtype) * (cast_array(gradient, mean.dtype) - mean)
    return storage.store_leaf(mean, stored, key, gradient, weight_fraction != 0)
