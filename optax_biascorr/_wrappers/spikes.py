"""Outlier detection on the logarithm of the gradient norm."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from .._average import average
from .._average.context import UpdateContext, get_should_update
from .._trees.arrays import cast_array
from .._trees.checks import Scalar

_ONE_MINUS_DECAY = 0.02
_WARMUP_STEPS = 20  # No norm is a spike before this many.
_MAX_CONSECUTIVE_SPIKES = 10  # The next one becomes the new mean.
# Lower bounds on the standard deviation, so that after constant norms not every change is a spike
_MIN_DEVIATION, _MIN_WARMUP_DEVIATION = 0.1, 0.5
# Recurring spikes belong to the data, as when it mixes two tasks. So each run of spikes increases
# the variance: for up to 3 times the usual norm, by enough to accept a recurrence every 25 steps.
_MAX_RECURRING_LOG_DEVIATION, _RECURRING_DEVIATION_SCALE = math.log(3), 8.5
_MAX_LOG_DEVIATION = math.log(100)  # A larger spike counts as this, so it is never accepted.


class Statistics(NamedTuple):
    """The running statistics of ``guard(spike=...)``.

    Attributes:
        log_norm: Shape ``(2,)``: the raw averages of the log norm and of its squared deviation.
        log_norm_weights: Shape ``(1, 2)``: their bias-correction factor, and the raw average of the
            log sample weight.
        norms_seen: The number of accepted norms, up to the length of the warmup.
        spikes_in_a_row: The number of spikes since the last accepted norm.
    """

    log_norm: Array
    log_norm_weights: Array
    norms_seen: Array
    spikes_in_a_row: Array


def init_statistics(dtype: np.dtype) -> Statistics:
    counts = (jnp.zeros((), jnp.int32) for _ in range(2))
    return Statistics(jnp.zeros(2, dtype), jnp.zeros((1, 2), dtype), *counts)


@jax.jit
def detect_spike(
    norm: Array,
    previous_norm: Array,
    context: UpdateContext,
    statistics: Statistics,
    threshold: Scalar,
) -> tuple[Array, Statistics]:
    """Returns whether ``norm`` is ``threshold`` deviations above the mean, and new statistics."""
    sample_weight = jnp.asarray(
        1 if context.sample_weight is None else context.sample_weight, norm.dtype
    )
    is_valid = get_should_update(context) & jnp.isfinite(norm) & (norm > 0)
    is_valid &= jnp.isfinite(sample_weight) & (sample_weight > 0)
    log_norm, log_weight = jnp.log(
        jnp.where(is_valid, lax.stop_gradient(jnp.stack([norm, sample_weight])), 1)
    )
    raw_averages = jnp.append(statistics.log_norm, statistics.log_norm_weights)
    factor = statistics.log_norm_weights[0, 0]
    mean, variance, _, mean_log_weight = average.apply_bias_correction(
        raw_averages, average.get_safe_divisor(factor, None)
    )
    mean, is_warm = jnp.where(factor == 0, log_norm, mean), statistics.norms_seen >= _WARMUP_STEPS
    # Gradient noise grows as the batch shrinks, so a small batch is allowed a larger norm.
    log_norm -= jnp.clip(log_norm - mean, 0, jnp.maximum(mean_log_weight - log_weight, 0) / 2)

    min_deviation = jnp.where(is_warm, _MIN_DEVIATION, _MIN_WARMUP_DEVIATION)
    deviation = jnp.maximum(jnp.sqrt(variance), min_deviation)
    threshold = cast_array(threshold, norm.dtype)
    margin = threshold * deviation
    is_outlier = is_valid & is_warm & (log_norm > mean + margin)
    is_spike = is_outlier & (statistics.spikes_in_a_row < _MAX_CONSECUTIVE_SPIKES)
    resets_mean = is_outlier & ~is_spike
    mean = jnp.where(resets_mean, log_norm, mean)
    old_averages = jnp.where(resets_mean, raw_averages.at[0].set(mean * factor), raw_averages)

    # An accepted outlier, during warmup or below the mean, is clipped so that detection recovers.
    residual, is_accepted = jnp.clip(log_norm - mean, -margin, margin), is_valid & ~is_spike
    # A run of spikes enters the variance when it ends, so it cannot hide its own later spikes.
    run_has_ended = (statistics.spikes_in_a_row > 0) & ~is_outlier
    peak = jnp.where(run_has_ended, jnp.log(lax.stop_gradient(previous_norm)) - mean, residual)
    peak_deviation = jnp.maximum(
        jnp.fmin(peak, jnp.minimum(margin, _MAX_LOG_DEVIATION)),
        jnp.fmin(peak, _MAX_RECURRING_LOG_DEVIATION) * _RECURRING_DEVIATION_SCALE / threshold,
    )
    has_peak = run_has_ended | (is_warm & (residual > 3 * deviation))
    sample_deviation = jnp.maximum(abs(residual), jnp.where(has_peak, peak_deviation, 0))
    samples = jnp.array([mean + residual, sample_deviation**2, 1, log_weight])
    new_averages = jnp.where(
        is_accepted, optax.incremental_update(samples, old_averages, _ONE_MINUS_DECAY), raw_averages
    )
    return is_spike, Statistics(
        new_averages[:2],
        new_averages[None, 2:],
        jnp.minimum(statistics.norms_seen + is_accepted.astype(jnp.int32), _WARMUP_STEPS),
        jnp.where(is_accepted, 0, statistics.spikes_in_a_row + is_spike.astype(jnp.int32)),
    )
