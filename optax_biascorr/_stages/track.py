"""The first stage: from gradients to raw moments and their bias-correction factors."""

import dataclasses
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import DTypeLike

from .._average import average, betas, blocks, groups, storage
from .._average.betas import Beta, OneMinusBeta
from .._average.context import UpdateContext
from .._average.groups import GroupLayout, Lazy, PerGroup, UpdateMask, select_updated
from .._states.schema import CONTEXT, COUNT, MOMENT, Field, Granularity, Role, register_state
from .._trees import checks, placement
from .._trees.arrays import (
    cast_array,
    get_compute_dtype,
    get_dtype,
    get_scalar_dtype,
    square_magnitude,
    upcast_tree,
)
from .._trees.checks import Scalar
from .._trees.paths import Leaf, Tree
from .moments import Moments, expect_updates, resolve_ema_context


@register_state(
    required_fields=["count", "moment_weights"],
    count=COUNT,
    mu=MOMENT,
    nu=MOMENT,
    moment_weights=Field(Role.MOMENT, Granularity.GROUP, corrects=("mu", "nu")),
    observe=CONTEXT,
)
class MomentsState(NamedTuple):
    """State of ``track_moments``.

    Attributes:
        count: The number of updates. While it is 0, ``moment_weights`` is treated as 0.
        mu: The raw first moments, as a tree like the params or quantized.
        nu: The raw second moments, likewise.
        moment_weights: Shape ``(2, 2)``: for ``mu`` and for ``nu``, the bias-correction factor and
            its rounding error. With ``lazy``, a dict that has such an array under each leaf's name,
            with the leaf's lazy axes in front.
        observe: A wrapper's update context during a call, and ``None`` between calls.

    Examples:
        >>> state = bc.adam(1e-3).init({"w": jnp.ones(2)})
        >>> state[0].mu
        {'w': Array([0., 0.], dtype=float32)}
    """

    count: Array  # type: ignore[assignment]
    mu: storage.StoredTree
    nu: storage.StoredTree
    moment_weights: PerGroup
    observe: UpdateContext | None = None


def track_moments(
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    *,
    mu_dtype: DTypeLike | None = None,
    nu_dtype: DTypeLike | None = None,
    nesterov: bool = False,
    lazy: Lazy = None,
) -> optax.GradientTransformationExtraArgs:
    """Updates Adam's two moments, and their bias-correction factors ``w1`` and ``w2``.

        mu <- b1 mu + (1 - b1) g           w1 <- b1 w1 + (1 - b1)
        nu <- b2 nu + (1 - b2) |g|^2       w2 <- b2 w2 + (1 - b2)

    Args:
        b1: Decay rate of ``mu``, in [0, 1): a number, a traced scalar, a ``half_life``, or a
            schedule of the update count, which is 0 at the first update.
        b2: Decay rate of ``nu``, likewise.
        mu_dtype: Storage dtype of ``mu``; by default the params', but at least float32. bfloat16
            and ``"int8"`` are rounded stochastically. float16 raises an error.
        nu_dtype: Storage dtype of ``nu``, likewise.
        nesterov: Whether to return NAdam's ``b1 mu w1 / next w1 + (1 - b1) g`` as ``mu``.
        lazy: With ``"leaf"``, a leaf whose gradient is all zero is skipped: it keeps its moments
            and factors, and its update is zero. With ``"row"``, this applies to each slice along
            axis 0 of a leaf with two or more axes. With a tuple of axes, such as ``(0, 1)`` for
            ``[layer, expert, ...]``, it applies to each slice along those. An axis that a leaf
            lacks is ignored.

    Returns:
        A transformation from gradients to ``Moments``.
    """
    betas_by_name = {"b1": betas.validate_beta("b1", b1), "b2": betas.validate_beta("b2", b2)}
    mu_dtype = storage.validate_dtype("mu_dtype", mu_dtype, allow_int8=True)
    nu_dtype = storage.validate_dtype("nu_dtype", nu_dtype, allow_int8=True)
    lazy = groups.validate_lazy(lazy)
    b2_may_be_one = not isinstance(betas_by_name["b2"], int | float)

    def evaluate_betas(count: Array, sample_weight: Scalar | None = None) -> list[OneMinusBeta]:
        return [
            betas.compute_one_minus_beta(name, beta, count, sample_weight)
            for name, beta in betas_by_name.items()
        ]

    def init(params: Tree) -> MomentsState:
        checks.check_inexact(params, "parameter")
        layout = GroupLayout.create(params, lazy)
        state = MomentsState(
            count=jnp.zeros((), jnp.int32),
            mu=storage.create_zeros(params, mu_dtype, lazy_axes=layout.lazy_axes),
            nu=storage.create_zeros(params, nu_dtype, real=True, lazy_axes=layout.lazy_axes),
            moment_weights=layout.create_zeros((2, 2)),
        )
        evaluate_betas(state.count)  # An invalid schedule raises here, before it is traced.
        return placement.replicate_scalars(state, params)

    def update(
        updates: Tree, state: MomentsState, params: Tree = None, **extra_args: Any
    ) -> tuple[Moments, MomentsState]:
        expect_updates(updates, "track_moments")
        checks.check_state_type("track_moments", state, isinstance(state, MomentsState))
        checks.check_matches_state(updates, storage.get_param_tree(state.mu))
        context = resolve_ema_context(betas_by_name.values(), state.observe, extra_args)
        one_minus_betas = evaluate_betas(state.count, context.sample_weight)
        moments, state = _update_moments(
            updates, state, one_minus_betas, context, lazy, b2_may_be_one
        )
        if nesterov:
            one_minus_b1 = one_minus_betas[0].astype(get_scalar_dtype(state.moment_weights))
            trees = moments.mu, moments.nu, moments.mu_weight, updates
            mu = jax.tree.map(partial(_compute_nesterov_mu, one_minus_b1), *trees)
            moments = dataclasses.replace(moments, mu=mu)
        return moments, state

    return optax.GradientTransformationExtraArgs(init, update)


def _update_moments(
    gradients: Tree,
    state: MomentsState,
    one_minus_betas: list[OneMinusBeta],
    context: UpdateContext,
    lazy: Lazy,
    b2_may_be_one: bool,
) -> tuple[Moments, MomentsState]:
    (values, factors, count), (layout, update_masks, correction_factors) = average.update_ema(
        average.MovingAverages({"mu": state.mu, "nu": state.nu}, state.moment_weights, state.count),
        gradients,
        _compute_samples,
        one_minus_betas,
        context,
        lazy,
    )
    compute_divisors = partial(_compute_divisors, b2_may_be_one=b2_may_be_one)
    divisors = layout.expand_to_leaves(
        layout.map_groups(compute_divisors, correction_factors, update_masks)
    )
    step_sizes = [x.astype(get_scalar_dtype(factors)) for x in one_minus_betas]
    if isinstance(state.mu, blocks.Blocks) and not isinstance(state.nu, blocks.Blocks):
        mu_leaves, nu_leaves = map(storage.flatten_stored, values.values())
        clamp_nu = partial(_clamp_nu_from_below, step_sizes)
        nu_leaves = list(map(clamp_nu, mu_leaves, nu_leaves, divisors, update_masks))
        values["nu"] = storage.unflatten_stored(state.nu, nu_leaves)
    if b2_may_be_one:
        update_masks = [entry.update_mask for entry in divisors]

    def unflatten_leaves(leaves: Iterable[Leaf]) -> Tree:
        return jax.tree.unflatten(jax.tree.structure(gradients), leaves)

    moments = Moments(
        # These are the stored values. For any others, XLA would have to copy the old state.
        mu=storage.load_tree(values["mu"]),
        nu=storage.load_tree(values["nu"]),
        mu_weight=unflatten_leaves(entry.mu for entry in divisors),
        nu_weight=unflatten_leaves(entry.nu for entry in divisors),
        observed=unflatten_leaves(np.True_ if mask is None else mask for mask in update_masks),
        nu_rate=step_sizes[1],
        dtypes=tuple(map(get_dtype, layout.leaves)),
        gradient=upcast_tree(gradients),
        count=state.count,
        has_weight=None if context.sample_weight is None else context.should_update,
        lazy=lazy,
    )
    return moments, state._replace(count=count, moment_weights=factors, **values)


def _compute_samples(gradient: Array, mu: Array, nu: Array) -> tuple[Array, Array]:
    """Returns ``g`` and ``|g|**2``, clipped so that bias correction cannot overflow."""
    gradient = cast_array(gradient, get_compute_dtype(gradient, mu, nu))
    max_exponent = min(jnp.finfo(mu.dtype).maxexp, jnp.finfo(nu.dtype).maxexp)
    limit = 2.0 ** (max_exponent // 2 - 1)  # 2**63 in float32
    clipped = _clip_gradient(gradient, limit)
    squared = square_magnitude(clipped)
    return clipped, jnp.minimum(squared, limit**2) if jnp.iscomplexobj(gradient) else squared


def _clip_gradient(gradient: Array, limit: float) -> Array:
    if jnp.iscomplexobj(gradient):
        return jax.lax.complex(
            _clip_gradient(gradient.real, limit), _clip_gradient(gradient.imag, limit)
        )
    bound = np.array(limit, gradient.dtype)
    # The last term turns infinity into NaN, so that clipping does not hide an overflow. Written as
    # 0 * gradient, it would cost memory: see apply_mask.
    return jax.lax.clamp(-bound, gradient, bound) + (gradient - gradient)


class _Divisors(NamedTuple):
    """One group's nonzero correction factors, and its update mask if ``b2`` may be 1."""

    mu: Array
    nu: Array
    update_mask: UpdateMask


@jax.jit(static_argnames="b2_may_be_one")
def _compute_divisors(
    factors: list[Array], update_mask: UpdateMask, b2_may_be_one: bool
) -> _Divisors:
    mu_factor, nu_factor = factors
    if b2_may_be_one:
        # If b2 has always been 1, nu has no estimate of the gradient's size, so the update is zero.
        update_mask = select_updated(update_mask, nu_factor != 0, False)
    return _Divisors(
        average.get_safe_divisor(mu_factor, update_mask),
        average.get_safe_divisor(nu_factor, update_mask),
        update_mask if b2_may_be_one else None,
    )


@jax.jit
def _clamp_nu_from_below(
    one_minus_betas: list[Leaf],
    mu: storage.StoredLeaf,
    nu: Array,
    divisors: _Divisors,
    update_mask: UpdateMask,
) -> Array:
    """Raises ``nu`` so that a tiny quantized ``mu`` that was rounded up takes no huge step.

    The step is then at most 1, or that of a single gradient. A quantized ``nu`` has its own
    minimum.
    """
    if not isinstance(mu, blocks.QuantizedArray):
        return nu
    one_minus_b1, one_minus_b2 = one_minus_betas
    ratio = jnp.fmin(divisors.nu / divisors.mu**2, one_minus_b2 / one_minus_b1**2)
    smallest_mu = cast_array(blocks.compute_smallest_magnitude(mu), ratio.dtype)
    minimum = jnp.where(mu.values == 0, 0, smallest_mu**2 * ratio)
    return select_updated(update_mask, jnp.maximum(nu, cast_array(minimum, nu.dtype)), nu)


@jax.jit
def _compute_nesterov_mu(
    one_minus_b1: Array, mu: Array, nu: Array, factor: Array, gradient: Array
) -> Array:
    sample, _ = _compute_samples(gradient, mu, nu)
    return average.compute_nesterov_average(mu, factor, sample, one_minus_b1)
