"""Skipping of non-finite gradients, and clipping by global norm."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from .._average.context import UpdateContext, get_should_update, resolve_context
from .._average.groups import increment_if
from .._stages import call_stack
from .._states import optax_states
from .._states.schema import (
    CONTEXT,
    COUNT,
    DIAGNOSTIC,
    FLAG_DTYPE,
    INNER,
    Field,
    Role,
    register_state,
)
from .._trees import checks, masks, placement
from .._trees.arrays import cast_array, get_dtype, get_scalar_dtype, is_subdtype, upcast_tree
from .._trees.paths import Tree
from . import inner_update, spikes
from .global_norm import compute_global_norm

_FIELDS: dict[str, Any] = {
    "steps": COUNT,
    "grad_norm": Field(Role.DIAGNOSTIC, reduce=jnp.hypot),
    "total_skips": Field(Role.DIAGNOSTIC, reduce=jnp.maximum),
    "consecutive_skips": Field(Role.DIAGNOSTIC, reduce=jnp.maximum, counts_skips=True),
    "updated": inner_update.UPDATED,
    "inner_state": INNER,
    "observe": CONTEXT,
}


@register_state(required_fields=["steps", "total_skips"], **_FIELDS)
class GuardState(NamedTuple):
    """State of ``guard`` without ``spike``.

    Attributes:
        steps: The number of updates of the inner optimizer.
        grad_norm: The global norm of the latest gradients, before clipping.
        total_skips: The number of gradients that were skipped.
        consecutive_skips: The number of gradients that were skipped since the last update.
        updated: 1 if the last call updated the inner optimizer, and otherwise 0.
        inner_state: The state of the inner optimizer.
        observe: An outer wrapper's update context during a call, and ``None`` between calls.
    """

    steps: Array
    grad_norm: Array
    total_skips: Array
    consecutive_skips: Array
    updated: Array
    inner_state: optax.OptState
    observe: UpdateContext | None = None


@register_state(
    required_fields=["steps", "total_skips", "statistics"], statistics=DIAGNOSTIC, **_FIELDS
)
class SpikeGuardState(NamedTuple):
    """State of ``guard`` with ``spike``: the fields of ``GuardState``, and one more.

    Attributes:
        statistics: The running statistics of the gradient norm.
    """

    steps: Array
    grad_norm: Array
    total_skips: Array
    consecutive_skips: Array
    updated: Array
    inner_state: optax.OptState
    observe: UpdateContext | None
    statistics: spikes.Statistics


def guard(
    inner: optax.GradientTransformation,
    max_norm: ArrayLike | None = None,
    *,
    spike: ArrayLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Skips a non-finite gradient, and clips any other by its global norm.

        g <- g min(1, max_norm / |g|)

    A skipped call returns zeros, leaves ``inner``'s state unchanged, and is counted in
    ``diagnostics``. A non-finite gradient is always skipped, however many precede it. A call with
    ``weight=0`` does not update and is not counted as a skip, whatever its gradient.

    Args:
        inner: Any Optax transformation. It receives the extra arguments of ``update``.
        max_norm: The norm to clip to, above 0; ``None`` for no clipping.
        spike: Also skip a gradient whose log norm is more than this many standard deviations above
            its running average; 6 is a good value. The first 20 gradients are never spikes, and the
            eleventh consecutive spike becomes the new average. Spikes that recur regularly, as from
            a second task in the data, are soon accepted too.

    Examples:
        >>> tx = bc.guard(bc.adam(0.1), max_norm=1.0)
        >>> updates, state = tx.update(jnp.array([1.0, jnp.nan]), tx.init(jnp.ones(2)))
        >>> print(updates, bc.diagnostics(state)["total_skips"])
        [0. 0.] 1
    """
    inner = optax.with_extra_args_support(inner)
    if max_norm is not None:
        max_norm = checks.validate_scalar("max_norm", max_norm, "above 0", lambda x: x > 0)
    if is_subdtype(spike, jnp.bool_):  # As the number 1, True would skip many ordinary gradients.
        raise ValueError(f"spike must be a number of standard deviations, such as 6, got {spike}.")
    if spike is not None:
        spike = checks.validate_scalar("spike", spike, "above 0", lambda x: x > 0)

    def init(params: Tree) -> GuardState | SpikeGuardState:
        call_stack.check_not_in_unguarded_multi_steps()
        inner_state = inner.init(params)
        if inner_update.find_outermost_states(inner_state, Role.POSITION):
            raise ValueError(
                "guard's inner contains accumulate. That would clip single microbatches, and each "
                "skip would shift the windows. Write accumulate(guard(inner, max_norm), every)."
            )
        state: Any = GuardState(
            steps=jnp.zeros((), jnp.int32),
            grad_norm=jnp.zeros((), get_scalar_dtype(params)),
            total_skips=jnp.zeros((), jnp.int32),
            consecutive_skips=jnp.zeros((), jnp.int32),
            updated=jnp.zeros((), FLAG_DTYPE),
            inner_state=inner_state,
        )
        if spike is not None:
            statistics = spikes.init_statistics(get_scalar_dtype(params))
            state = SpikeGuardState(**state._asdict(), statistics=statistics)
        return placement.replicate_scalars(state, params)

    def update(
        updates: Tree, state: Any, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, GuardState | SpikeGuardState]:
        call_stack.check_not_in_unguarded_multi_steps()
        is_expected_type = hasattr(state, "total_skips") and hasattr(state, "statistics") == (
            spike is not None
        )
        checks.check_state_type(f"a guard with spike={spike}", state, is_expected_type)
        context = resolve_context(state.observe, extra_args)
        gradients = original_gradients = masks.filter_leaves(updates, updates)
        if context.original_gradients is not None:
            original_gradients = masks.filter_leaves(context.original_gradients, updates)

        norm = compute_global_norm(original_gradients, state.grad_norm, context.should_update)
        is_invalid = ~jnp.isfinite(norm)
        if spike is not None:
            is_spike, statistics = spikes.detect_spike(
                norm,
                state.grad_norm,
                UpdateContext(context.should_update, context.sample_weight),
                state.statistics,
                spike,
            )
            state, is_invalid = state._replace(statistics=statistics), is_invalid | is_spike
        is_active = get_should_update(context)
        should_update, is_skipped = is_active & ~is_invalid, is_active & is_invalid

        if inner_update.is_wrapper(state.inner_state):
            original_gradients = None  # An inner guard must measure the clipped gradients.
        new_updates, inner_state = inner_update.update_inner(
            inner,
            masks.combine_trees(_clip_by_norm(gradients, norm, max_norm), updates),
            state.inner_state,
            params,
            context._replace(should_update=should_update, original_gradients=original_gradients),
            extra_args,
            state.steps,
        )
        state = state._replace(
            grad_norm=norm,
            total_skips=increment_if(is_skipped, state.total_skips),
            consecutive_skips=jnp.where(
                should_update, 0, increment_if(is_skipped, state.consecutive_skips)
            ),
            inner_state=inner_state,
        )
        state = inner_update.record_update(state, should_update)
        return optax_states.cast_updates(new_updates, updates), state

    return optax.GradientTransformationExtraArgs(init, update)


def _clip_by_norm(gradients: Tree, norm: Array, max_norm: ArrayLike | None) -> Tree:
    """Upcasts ``gradients``, and scales them down if their ``norm`` exceeds ``max_norm``."""
    gradients = upcast_tree(gradients)
    if max_norm is None:
        return gradients
    limit = cast_array(max_norm, norm.dtype)
    exceeds_limit = norm > limit
    scale = jnp.where(exceeds_limit, limit, 1) / jnp.where(exceeds_limit, norm, 1)
    return jax.tree.map(lambda leaf: leaf * cast_array(scale, get_dtype(leaf)), gradients)
