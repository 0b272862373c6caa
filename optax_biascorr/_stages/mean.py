"""A bias-corrected moving average of the gradients, as a stage of its own."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from .._average import average, betas, blocks, groups, storage
from .._average.betas import Beta
from .._average.context import UpdateContext
from .._average.groups import GroupLayout, Lazy, PerGroup, UpdateMask, apply_mask
from .._states.schema import CONTEXT, COUNT, MOMENT, Field, Granularity, Role, register_state
from .._trees import checks, placement
from .._trees.arrays import cast_array, get_scalar_dtype
from .._trees.paths import Leaf, Tree
from .moments import expect_updates, resolve_ema_context


@register_state(
    required_fields=["count", "mean_weights"],
    count=COUNT,
    mu=MOMENT,
    mean_weights=Field(Role.MOMENT, Granularity.GROUP, corrects=("mu",)),
    observe=CONTEXT,
)
class MeanState(NamedTuple):
    """State of ``track_mean``.

    Attributes:
        count: The number of updates.
        mu: The raw average, as a tree like the params or quantized.
        mean_weights: For each update group, the bias-correction factor and its rounding error, in
            shape ``(1, 2)``.
        observe: A wrapper's update context during a call, and ``None`` between calls.
    """

    count: Array  # type: ignore[assignment]
    mu: storage.StoredTree
    mean_weights: PerGroup
    observe: UpdateContext | None = None


def track_mean(
    b: Beta = 0.9, *, dtype: DTypeLike | None = None, nesterov: bool = False, lazy: Lazy = None
) -> optax.GradientTransformationExtraArgs:
    """Replaces the gradients by their bias-corrected moving average.

        mu <- b mu + (1 - b) g        w <- b w + (1 - b)        update = mu / w

    Args:
        b: The decay rate, in [0, 1): a number, a schedule of the update count, or a ``half_life``.
        dtype: Storage dtype of ``mu``: by default at least float32, or bfloat16, or ``"int8"``.
        nesterov: Whether to return Nesterov's ``b mu / next w + (1 - b) g / w`` instead.
        lazy: As for ``track_moments``. A skipped leaf or slice has a zero update.

    Examples:
        >>> tx = bc.track_mean(0.5)
        >>> _, state = tx.update(jnp.array(1.0), tx.init(0.0))
        >>> print(f"{tx.update(jnp.array(4.0), state)[0]:.1f}")
        3.0
    """
    b, lazy = betas.validate_beta("b", b), groups.validate_lazy(lazy)
    dtype = storage.validate_dtype("dtype", dtype, allow_int8=True)

    def init(params: Tree) -> MeanState:
        checks.check_inexact(params, "parameter")
        layout = GroupLayout.create(params, lazy)
        mu = storage.create_zeros(
            params, dtype, lazy_axes=layout.lazy_axes, signed_format=blocks.LINEAR
        )
        state = MeanState(jnp.zeros((), jnp.int32), mu, layout.create_zeros((1, 2)))
        # An invalid schedule raises here, before it is traced.
        betas.compute_one_minus_beta("b", b, state.count)
        return placement.replicate_scalars(state, params)

    def update(
        updates: Tree, state: MeanState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, MeanState]:
        expect_updates(updates, "track_mean")
        checks.check_state_type("track_mean", state, isinstance(state, MeanState))
        checks.check_matches_state(updates, storage.get_param_tree(state.mu))
        context = resolve_ema_context([b], state.observe, extra_args)
        one_minus_beta = betas.compute_one_minus_beta("b", b, state.count, context.sample_weight)
        averages, (layout, update_masks, correction_factors) = average.update_ema(
            average.MovingAverages({"mu": state.mu}, state.mean_weights, state.count),
            updates,
            average.cast_sample,
            [one_minus_beta],
            context,
            lazy,
        )
        state = state._replace(
            count=averages.count, mean_weights=averages.factors, **averages.values
        )

        nesterov_step_size = (
            one_minus_beta.astype(get_scalar_dtype(averages.factors)) if nesterov else None
        )
        leaf_arguments = zip(
            storage.flatten_stored(state.mu),
            layout.expand_to_leaves(correction_factors),
            layout.leaves,
            update_masks,
            strict=True,
        )
        means = (_compute_mean(*arguments, nesterov_step_size) for arguments in leaf_arguments)
        return jax.tree.unflatten(jax.tree.structure(updates), means), state

    return optax.GradientTransformationExtraArgs(init, update)


@jax.jit
def _compute_mean(
    stored: storage.StoredLeaf,
    factors: list[Array],
    gradient: Array,
    update_mask: UpdateMask,
    nesterov_step_size: Leaf,
) -> Array:
    mu, factor = storage.load_leaf(stored), average.get_safe_divisor(factors[0], update_mask)
    if nesterov_step_size is not None:
        mu = average.compute_nesterov_average(mu, factor, gradient, nesterov_step_size)
    mean = average.apply_bias_correction(mu, factor)
    return cast_array(apply_mask(update_mask, mean), gradient.dtype)
