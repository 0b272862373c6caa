"""RAdam's variance rectification, which replaces ``scale_by_moments``."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from .._average import groups
from .._average.average import add_compensated
from .._average.groups import GroupLayout, Lazy, PerGroup, select_updated
from .._states.schema import Field, Granularity, Role, register_state
from .._trees import checks, placement
from .._trees.arrays import cast_array
from .._trees.checks import Scalar
from .._trees.paths import Leaf, Tree
from .moments import create_stage, expect_moments
from .scale import compute_adam_ratio, validate_epsilons


def _derive_age_sum(factors: dict[str, Leaf], b2: Leaf) -> np.ndarray:
    """Returns ``S`` for a run with the constant ``b2`` that has reached the factor of ``nu``."""
    if b2 is None:
        raise ValueError("A transfer to radam needs the source's b2, but b2 is None: pass b2=.")
    factor = factors.get("nu", np.zeros(1))
    b2_power = 1 - factor
    step_count = np.log(np.maximum(b2_power, 1e-300)) / np.log(np.maximum(b2, 1e-300))
    return b2 * factor / (1 - b2) - step_count * b2_power


@register_state(
    required_fields=["nu_age"], nu_age=Field(Role.MOMENT, Granularity.GROUP, derive=_derive_age_sum)
)
class RectifyState(NamedTuple):
    """State of ``scale_by_rectified_moments``.

    Attributes:
        nu_age: For each update group, the sum ``S`` and its rounding error.
    """

    nu_age: PerGroup


def scale_by_rectified_moments(
    eps: ArrayLike = 1e-8, eps_root: ArrayLike = 0.0, threshold: ArrayLike = 5.0, lazy: Lazy = None
) -> optax.GradientTransformationExtraArgs:
    """Adam's update, scaled down while ``nu`` averages few gradients (Liu et al., 2020).

        S <- b2 (S + old w2)      rho = 1 + 2 S / w2      limit = 2 / (1 - b2) - 1
        r = sqrt(c(rho) / c(limit)),  with c(x) = (x - 4) (x - 2) / x
        update = r mu_hat / (sqrt(nu_hat + eps_root) + eps) if rho >= threshold, else mu_hat

    ``S`` is the sum of each gradient's age times its coefficient in ``nu``. Unlike the usual
    formula in ``b2**t``, it needs no step counter.

    Args:
        eps: Added to the square root.
        eps_root: Added inside the square root.
        threshold: The smallest ``rho`` at which the update is adaptive; at least 4.
        lazy: The same value as for ``track_moments``.

    Returns:
        A transformation from bias-corrected ``Moments`` to updates.
    """
    threshold = checks.validate_scalar("threshold", threshold, "at least 4", lambda x: x >= 4)
    lazy = groups.validate_lazy(lazy)
    epsilons = validate_epsilons(eps, eps_root)

    def init(params: Tree) -> RectifyState:
        state = RectifyState(GroupLayout.create(params, lazy).create_zeros((2,)))
        return placement.replicate_scalars(state, params)

    def update(updates: Tree, state: RectifyState, params: Tree = None) -> tuple[Tree, Tree]:
        moments = expect_moments(updates, "scale_by_rectified_moments", corrected=True)
        if lazy != moments.lazy:
            raise ValueError(
                f"scale_by_rectified_moments has lazy={lazy!r}, and track_moments has "
                f"lazy={moments.lazy!r}. Pass the same value to both."
            )
        layout, one_minus_b2 = GroupLayout.create(moments.nu, lazy), moments.nu_rate
        factors, structure = jax.tree.flatten(moments.nu_weight)
        age_sums = layout.map_groups(
            lambda *group: _update_age_sum(*group, one_minus_b2, moments.count),
            state.nu_age,
            factors,
            jax.tree.leaves(moments.observed),
        )
        rectifiers = layout.map_groups(
            lambda *group: _compute_rectifier(*group, one_minus_b2, threshold), age_sums, factors
        )
        new_updates = moments.to_updates(
            lambda *leaves: _compute_update(*leaves, *epsilons),
            jax.tree.unflatten(structure, layout.expand_to_leaves(rectifiers)),
        )
        return new_updates, RectifyState(age_sums)

    return create_stage(init, update)


@jax.jit
def _update_age_sum(
    age_sum: Array, factor: Array, update_mask: Array, one_minus_b2: Array, count: Array
) -> Array:
    """Computes ``S <- b2 (S + old w2)``, using ``b2 old w2 = w2 - (1 - b2)``."""
    age_sum = jnp.where(count == 0, 0, age_sum)
    value, error = old = age_sum[..., 0], age_sum[..., 1]
    increment = (factor.reshape(value.shape) - one_minus_b2) - one_minus_b2 * value
    new, mask = add_compensated(value, error, increment), update_mask.reshape(value.shape)
    return jnp.stack([select_updated(mask, *pair) for pair in zip(new, old, strict=True)], axis=-1)


@jax.jit
def _compute_rectifier(
    age_sum: Array, factor: Array, one_minus_b2: Array, threshold: Scalar
) -> list[Array]:
    """Returns whether ``rho`` has reached ``threshold``, and the term ``r`` for that case."""
    rho = 1 + 2 * age_sum[..., 0].reshape(factor.shape) / factor
    is_adaptive = rho >= cast_array(threshold, rho.dtype)
    rho = jnp.where(is_adaptive, rho, 5)
    # After b2 decreases, rho is above its new limit for a while. This keeps r at most 1.
    limit = jnp.maximum(2 / jnp.maximum(one_minus_b2, 1e-18) - 1, rho)
    numerator, denominator = ((x - 4) * (1 - 2 / x) for x in (rho, limit))
    return [is_adaptive, jnp.sqrt(numerator / denominator)]


@jax.jit
def _compute_update(
    mu: Array, nu: Array, rectifier: list[Array], eps: Scalar, eps_root: Scalar
) -> Array:
    is_adaptive, scale = rectifier
    ratio = compute_adam_ratio(mu, nu, eps, eps_root)
    return jnp.where(
        is_adaptive, cast_array(scale, ratio.dtype) * ratio, cast_array(mu, ratio.dtype)
    )
