"""The Adam family, with Optax's signatures, and Muon. Each is a short chain of stages."""

import functools
from typing import Any

import jax
import optax
from jax.typing import ArrayLike, DTypeLike

from ._average import betas
from ._average.betas import Beta
from ._average.context import resolve_context
from ._average.groups import Lazy, apply_mask, select_updated
from ._stages.maximum import CorrectedMaxState, RawMaxState, create_maximum_stage
from ._stages.mean import track_mean
from ._stages.moments import create_stage
from ._stages.orthogonalize import decay_updated_params, orthogonalize_updates
from ._stages.rectify import scale_by_rectified_moments
from ._stages.round import round_stochastically
from ._stages.scale import correct_bias, decay_weights, scale_by_learning_rate, scale_by_moments
from ._stages.track import track_moments
from ._states.schema import skips_own_update
from ._trees import checks, placement
from ._trees.arrays import cast_like, upcast_tree
from ._trees.paths import Tree


def scale_by_adam(
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    nu_dtype: DTypeLike | None = None,
    lazy: Lazy = None,
) -> optax.GradientTransformationExtraArgs:
    """Adam's direction: ``track_moments``, ``correct_bias`` and ``scale_by_moments``.

        update = (mu / w1) / (sqrt(nu / w2 + eps_root) + eps)

    The arguments are those of ``adam``.
    """
    return _chain_stages(
        track_moments(b1, b2, mu_dtype=mu_dtype, nu_dtype=nu_dtype, nesterov=nesterov, lazy=lazy),
        correct_bias(),
        scale_by_moments(eps, eps_root),
    )


def adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    nu_dtype: DTypeLike | None = None,
    lazy: Lazy = None,
    stochastic_rounding: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """Adam (Kingma and Ba, 2015), in place of ``optax.adam``.

        update = -learning_rate (mu / w1) / (sqrt(nu / w2 + eps_root) + eps)

    Args:
        learning_rate: A number, or a schedule of the update count.
        b1: Decay rate of the first moment, in [0, 1): a number, a schedule or a ``half_life``.
        b2: Decay rate of the second moment, likewise.
        eps: Added to the square root.
        eps_root: Added inside the square root.
        mu_dtype: Storage dtype of the first moment: by default at least float32, or bfloat16, or
            ``"int8"``.
        nesterov: Whether to use Nesterov momentum, as in NAdam.
        nu_dtype: Storage dtype of the second moment, likewise.
        lazy: ``"leaf"``, ``"row"`` or a tuple of axes: skip each such leaf or slice whose
            gradient is all zero. See ``track_moments``.
        stochastic_rounding: Whether to end in ``round_stochastically``, for low-precision params.

    Examples:
        >>> params = jnp.array([1.0, 2.0])
        >>> tx = bc.adam(0.1)
        >>> updates, state = tx.update(jnp.array([3.0, -4.0]), tx.init(params), params)
        >>> print(optax.apply_updates(params, updates).round(4))
        [0.9 2.1]
    """
    return _chain_stages(
        track_moments(b1, b2, mu_dtype=mu_dtype, nu_dtype=nu_dtype, nesterov=nesterov, lazy=lazy),
        correct_bias(),
        scale_by_moments(eps, eps_root),
        *_create_final_stages(learning_rate, stochastic_rounding),
    )


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Tree = None,
    *,
    nesterov: bool = False,
    nu_dtype: DTypeLike | None = None,
    lazy: Lazy = None,
    stochastic_rounding: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """Adam with decoupled decay (Loshchilov and Hutter, 2019), in place of ``optax.adamw``.

        update = -learning_rate ((mu / w1) / (sqrt(nu / w2 + eps_root) + eps) + weight_decay param)

    ``weight_decay`` is a number or a schedule. ``mask`` is a tree of booleans like the params
    (or a prefix of it), or a function that returns one; only leaves for which it is true decay.
    Leaves and slices that ``lazy`` skips do not decay. The other arguments are those of ``adam``.
    """
    _check_mask_was_not_injected(mask, eps, eps_root, weight_decay)
    return _chain_stages(
        track_moments(b1, b2, mu_dtype=mu_dtype, nu_dtype=nu_dtype, nesterov=nesterov, lazy=lazy),
        correct_bias(),
        scale_by_moments(eps, eps_root, hand_on=True),
        decay_weights(weight_decay, mask),
        *_create_final_stages(learning_rate, stochastic_rounding),
    )


def nadam(
    learning_rate: optax.ScalarOrSchedule,
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
    nu_dtype: DTypeLike | None = None,
    lazy: Lazy = None,
    stochastic_rounding: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """Adam with Nesterov momentum (Dozat, 2016), in place of ``optax.nadam``.

        mu_hat = b1 mu / next w1 + (1 - b1) g / w1

    The arguments are those of ``adam``.
    """
    return adam(**locals())


def nadamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Tree = None,
    *,
    nesterov: bool = True,
    nu_dtype: DTypeLike | None = None,
    lazy: Lazy = None,
    stochastic_rounding: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """``nadam`` with decoupled weight decay, in place of ``optax.nadamw``.

    The arguments are those of ``adamw``.
    """
    return adamw(**locals())


def amsgrad(
    learning_rate: optax.ScalarOrSchedule,
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
    *,
    nu_dtype: DTypeLike | None = None,
    lazy: Lazy = None,
    stochastic_rounding: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """Adam with the maximum second moment (Reddi et al., 2018), in place of ``optax.amsgrad``.

        nu_max <- max(nu_max, nu / w2)
        update = -learning_rate (mu / w1) / (sqrt(nu_max + eps_root) + eps)

    ``bias_correction_mu`` and ``bias_correction_nu`` are the arguments of ``correct_bias``.
    """
    return _chain_stages(
        track_moments(b1, b2, mu_dtype=mu_dtype, nu_dtype=nu_dtype, lazy=lazy),
        correct_bias(bias_correction_mu, bias_correction_nu),
        create_maximum_stage(CorrectedMaxState if bias_correction_nu else RawMaxState),
        scale_by_moments(eps, eps_root),
        *_create_final_stages(learning_rate, stochastic_rounding),
    )


def radam(
    learning_rate: optax.ScalarOrSchedule,
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    threshold: ArrayLike = 5.0,
    *,
    nesterov: bool = False,
    mu_dtype: DTypeLike | None = None,
    nu_dtype: DTypeLike | None = None,
    lazy: Lazy = None,
    stochastic_rounding: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """Rectified Adam (Liu et al., 2020), in place of ``optax.radam``.

        update = r (adam's update) if rho >= threshold, else -learning_rate mu / w1

    ``scale_by_rectified_moments`` defines ``r`` and ``rho``. The other arguments are ``adam``'s.
    """
    return _chain_stages(
        track_moments(b1, b2, mu_dtype=mu_dtype, nu_dtype=nu_dtype, nesterov=nesterov, lazy=lazy),
        correct_bias(),
        scale_by_rectified_moments(eps, eps_root, threshold, lazy),
        *_create_final_stages(learning_rate, stochastic_rounding),
    )


def muon(
    learning_rate: optax.ScalarOrSchedule,
    *,
    beta: Beta = 0.95,
    ns_steps: int = 5,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Tree = None,
    mu_dtype: DTypeLike | None = None,
    nesterov: bool = True,
    consistent_rms: ArrayLike | None = None,
    weight_dimension_numbers: Tree = None,
    ns_coeffs: Any = (3.4445, -4.775, 2.0315),
    eps: ArrayLike = 1e-8,
    lazy: Lazy = None,
    stochastic_rounding: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """Muon (Jordan et al., 2024), with the defaults and steps of ``optax.contrib.muon``.

        update = -learning_rate (scale orthogonal(mu / w) + weight_decay param)

    It applies to every leaf. Assign embeddings and vectors to ``adamw`` with
    ``optax.partition``. The arguments that are not listed here are those of ``adamw``.

    Args:
        learning_rate: A number, or a schedule of the update count.
        beta: Decay rate of the momentum, in [0, 1): a number, a schedule or a ``half_life``.
        ns_steps: The number of Newton-Schulz iterations.
        consistent_rms: Scale updates to this root mean square; 0.2 suits AdamW's learning rate.
            By default the scale is ``sqrt(max(1, outputs / inputs))``.
        weight_dimension_numbers: For leaves that are not matrices, the axes that form one: an
            ``optax.contrib.MuonDimensionNumbers``, a tree of them like the params (or a prefix of
            it) with ``None`` for matrices, or a function that returns one. Other axes are batched.
        ns_coeffs: The iteration's three coefficients, three for each step, or the name of one of
            Optax's presets, such as ``"dion"``.
        eps: Added to the norm that a matrix is first divided by.

    Examples:
        >>> params, tx = jnp.zeros((2, 2)), bc.muon(0.1)
        >>> updates, _ = tx.update(jnp.diag(jnp.array([3.0, -4.0])), tx.init(params), params)
        >>> print(updates.diagonal().round(1))
        [-0.1  0.1]
    """
    _check_mask_was_not_injected(mask, eps, weight_decay)
    return _chain_stages(
        track_mean(betas.validate_beta("beta", beta), dtype=mu_dtype, nesterov=nesterov, lazy=lazy),
        orthogonalize_updates(ns_coeffs, ns_steps, eps, consistent_rms, weight_dimension_numbers),
        decay_updated_params(weight_decay, mask, lazy),
        *_create_final_stages(learning_rate, stochastic_rounding),
    )


def _chain_stages(*stages: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """``optax.chain`` in at least float32. A call with ``weight=0`` does not advance schedules."""
    chain = optax.chain(*stages)

    def update(
        updates: Tree, state: optax.OptState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, optax.OptState]:
        checks.check_state_type("this chain", state, len(state) == len(stages))
        with jax.numpy_dtype_promotion("standard"):
            new_updates, new_state = chain.update(upcast_tree(updates), state, params, **extra_args)
        should_update = resolve_context(None, extra_args).should_update
        select_leaf = functools.partial(select_updated, should_update)
        new_state = tuple(
            new if skips_own_update(old) else jax.tree.map(select_leaf, new, old)
            for new, old in zip(new_state, state, strict=True)
        )
        new_updates = jax.tree.map(functools.partial(apply_mask, should_update), new_updates)
        return cast_like(new_updates, updates), new_state

    return optax.GradientTransformationExtraArgs(
        lambda params: placement.replicate_scalars(chain.init(params), params), update
    )


def _create_final_stages(
    learning_rate: optax.ScalarOrSchedule | None, stochastic_rounding: bool
) -> list[optax.GradientTransformation]:
    """Returns the learning rate and the rounding, which end every optimizer."""
    # With the default seed, a user's own later rounding would have the same noise, and be biased.
    rounding = round_stochastically(0x5EED)
    if learning_rate is None:
        # The result is a direction that is not added to the params, so it must not be rounded.
        return [create_stage(rounding.init, optax.identity().update)] if stochastic_rounding else []
    return [scale_by_learning_rate(learning_rate), *([rounding] if stochastic_rounding else [])]


def _check_mask_was_not_injected(mask: Tree, *hyperparams: object) -> None:
    # inject_hyperparams turns every number into an array, and calls a mask function on its count.
    if isinstance(mask, bool | jax.Array) and all(isinstance(x, jax.Array) for x in hyperparams):
        raise ValueError(
            f"mask is the single value {mask}. optax.inject_hyperparams treats a mask function as "
            'a schedule: pass it static_args=("mask",). To decay all params or none, use '
            "mask=None or weight_decay=0."
        )
