"""The stages from raw moments to updates: bias correction, scaling, decay and learning rate."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from .._average.average import apply_bias_correction
from .._trees import checks, masks
from .._trees.arrays import (
    cast_array,
    compute_safe_sqrt,
    get_compute_dtype,
    get_scalar_dtype,
    upcast_tree,
)
from .._trees.checks import Scalar
from .._trees.paths import Tree, convert_key_path, format_paths
from .moments import Moments, create_stage, expect_moments, select_updated_params


def correct_bias(mu: bool = True, nu: bool = True) -> optax.GradientTransformationExtraArgs:
    """Divides each moment by its bias-correction factor.

        mu_hat = mu / w1        nu_hat = nu / w2

    It has no betas and no step counter, so it is always consistent with ``track_moments``.

    Args:
        mu: Whether to correct the first moment.
        nu: Whether to correct the second moment. Disable both for uncorrected Adam.

    Returns:
        A stateless transformation from raw ``Moments`` to bias-corrected ones.
    """

    def update(updates: Tree, state: optax.OptState, params: Tree = None) -> tuple[Moments, Tree]:
        raw = expect_moments(updates, "correct_bias", corrected=False)
        return dataclasses.replace(
            raw,
            mu=jax.tree.map(apply_bias_correction, raw.mu, raw.mu_weight) if mu else raw.mu,
            nu=jax.tree.map(apply_bias_correction, raw.nu, raw.nu_weight) if nu else raw.nu,
            corrected=True,
        ), state

    return create_stage(optax.init_empty_state, update)


def scale_by_moments(
    eps: ArrayLike = 1e-8, eps_root: ArrayLike = 0.0, *, hand_on: bool = False
) -> optax.GradientTransformationExtraArgs:
    """Converts bias-corrected moments to updates.

        update = mu_hat / (sqrt(nu_hat + eps_root) + eps)

    The update is 0 where the denominator is 0, and its derivative is finite where ``nu_hat`` is 0.

    Args:
        eps: Added to the square root; at least 0.
        eps_root: Added inside the square root; at least 0.
        hand_on: Whether to return the ``Moments``, with the result as their ``direction``.
            ``decay_weights`` needs this, to read the update masks.

    Returns:
        A stateless transformation from bias-corrected ``Moments`` to updates in the gradients'
        dtype.
    """
    epsilons = validate_epsilons(eps, eps_root)

    def compute_direction(mu: Array, nu: Array) -> Array:
        return compute_adam_ratio(mu, nu, *epsilons)

    def update(updates: Tree, state: optax.OptState, params: Tree = None) -> tuple[Tree, Tree]:
        moments = expect_moments(updates, "scale_by_moments", corrected=True)
        if not hand_on:
            return moments.to_updates(compute_direction), state
        direction = jax.tree.map(compute_direction, moments.mu, moments.nu)
        return dataclasses.replace(moments, direction=direction), state

    return create_stage(optax.init_empty_state, update)


def validate_epsilons(eps: ArrayLike, eps_root: ArrayLike) -> tuple[Scalar, Scalar]:
    return (
        checks.validate_non_negative("eps", checks.require_full_precision("eps", eps)),
        checks.validate_non_negative(
            "eps_root", checks.require_full_precision("eps_root", eps_root)
        ),
    )


def compute_adam_ratio(mu: Array, nu: Array, eps: Scalar, eps_root: Scalar) -> Array:
    eps_may_be_zero = not (isinstance(eps, float) and eps > 1e-37)
    return _divide_moments(mu, nu, eps, eps_root, eps_may_be_zero)


@jax.jit(static_argnums=4)
def _divide_moments(
    mu: Array, nu: Array, eps: Scalar, eps_root: Scalar, eps_may_be_zero: bool
) -> Array:
    denominator = compute_safe_sqrt(nu + cast_array(eps_root, nu.dtype)) + cast_array(eps, nu.dtype)
    if eps_may_be_zero:
        denominator = jnp.where(denominator == -0.0, jnp.inf, denominator)
    dtype = get_compute_dtype(mu, nu)
    return cast_array(mu, dtype) / cast_array(denominator, dtype)


def decay_weights(
    weight_decay: optax.ScalarOrSchedule, mask: Tree = None
) -> optax.GradientTransformationExtraArgs:
    """Adds decoupled weight decay (Loshchilov and Hutter, 2019) to the params that are updated.

        update = direction + weight_decay param

    It follows ``scale_by_moments(hand_on=True)``. Unlike ``optax.add_decayed_weights``, it does not
    decay the leaves and slices that ``lazy`` skips.

    Args:
        weight_decay: A number, or a schedule of the update count.
        mask: A tree of booleans like the params (or a prefix of it), or a function that returns
            one. Only the leaves for which it is true decay.

    Returns:
        A transformation from ``Moments`` with a direction to updates. It needs ``params``.
    """
    decay = create_weight_decay(weight_decay, mask)

    def update(moments: Tree, state: optax.OptState, params: Tree = None) -> tuple[Tree, Tree]:
        if not isinstance(moments, Moments) or moments.direction is None:
            raise ValueError(
                f"decay_weights got a {type(moments).__name__} without a direction. It must come "
                "right after scale_by_moments(hand_on=True)."
            )
        direction, state = decay.update(
            moments.direction, state, get_params_for_decay(moments, params)
        )
        return moments.to_updates(lambda mu, nu, update: update, direction), state

    return create_stage(decay.init, update)


def create_weight_decay(
    weight_decay: optax.ScalarOrSchedule, mask: Tree
) -> optax.GradientTransformation:
    """Returns ``optax.add_decayed_weights``, with validation of both arguments."""

    def evaluate_decay_mask(params: Tree) -> Tree:
        entries = masks.evaluate_mask(mask, params)
        for key_path, entry in jax.tree.leaves_with_path(entries):
            if np.size(entry) != 1:
                path = convert_key_path(key_path)
                raise ValueError(
                    f"mask has shape {np.shape(entry)} at {format_paths(path)}, "
                    "but needs one boolean for each leaf. To decay only some layers of a stacked "
                    "leaf, give that leaf its own optimizer with optax.partition, and a "
                    "weight_decay array that broadcasts against it."
                )
        return entries

    weight_decay = checks.validate_factor("weight_decay", weight_decay)
    return optax.add_decayed_weights(weight_decay, None if mask is None else evaluate_decay_mask)


def get_params_for_decay(updates: Tree, params: Tree) -> Tree:
    """Returns the params that have ``updates``, in at least float32."""
    if params is None:
        raise ValueError("Weight decay got params=None. Call update(grads, state, params).")
    return upcast_tree(select_updated_params(updates, params))


def scale_by_learning_rate(
    learning_rate: optax.ScalarOrSchedule,
) -> optax.GradientTransformationExtraArgs:
    """Optax's transformation, evaluated on one scalar: outside ``jit`` it is slow for each leaf."""
    scale = optax.scale_by_learning_rate(checks.validate_factor("learning_rate", learning_rate))

    def update(updates: Tree, state: optax.OptState, params: Tree = None) -> tuple[Tree, Tree]:
        factor, state = scale.update(get_scalar_dtype(updates).type(1), state)
        return _scale_tree(updates, factor), state

    return create_stage(scale.init, update)


@jax.jit(inline=True)
def _scale_tree(updates: Tree, factor: Array) -> Tree:
    return jax.tree.map(lambda leaf: cast_array(factor, leaf.dtype) * leaf, updates)
