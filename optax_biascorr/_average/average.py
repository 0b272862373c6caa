"""The exponential moving average, stored with its bias-correction factor. An update computes:

    value  <- value  + (1 - b) (sample - value)
    factor <- factor + (1 - b) (1 - factor)

Both start at 0, so ``value / factor`` is a weighted mean of the samples. For a constant ``b``, the
factor is Adam's ``1 - b**t``. A skipped update changes neither.

A plain float32 factor has a relative error of 3e-5 at b = 0.999, and of 1e-2 for b near 1. So it is
a compensated sum, whose last axis holds the rounded value and its rounding error.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._trees.arrays import cast_array, get_scalar_dtype
from .._trees.paths import Leaf, Tree
from .._trees.sharding import block_if_multi_device
from . import rounding, storage
from .betas import OneMinusBeta
from .context import UpdateContext
from .groups import GroupLayout, Lazy, PerGroup, UpdateMask, increment_if, select_updated

# Maps an input leaf and the previous value of each average to the sample for each average.
type Sampler = Callable[..., Sequence[Array]]


class MovingAverages(NamedTuple):
    """Averages that are updated together, such as Adam's two moments.

    Attributes:
        values: The uncorrected averages by name, each a tree like the inputs.
        factors: For each update group, the compensated correction factor of each average.
        count: The number of updates.
    """

    values: dict[str, storage.StoredTree]
    factors: PerGroup
    count: Array  # type: ignore[assignment]


class EmaUpdateInfo(NamedTuple):
    """What ``update_ema`` has updated.

    Attributes:
        layout: The update groups of the inputs.
        update_masks: One mask for each leaf.
        correction_factors: For each group, each average's new factor, shaped like the mask.
    """

    layout: GroupLayout
    update_masks: list[UpdateMask]
    correction_factors: Tree


def update_ema(
    averages: MovingAverages,
    inputs: Tree,
    sampler: Sampler,
    one_minus_betas: Sequence[OneMinusBeta],
    context: UpdateContext,
    lazy: Lazy = None,
) -> tuple[MovingAverages, EmaUpdateInfo]:
    """Updates ``averages`` with the samples that ``sampler`` derives from ``inputs``."""
    layout, count = GroupLayout.create(inputs, lazy), averages.count
    layout.check_factors(averages.factors, lazy)
    update_masks = layout.compute_update_masks(averages.factors, context.should_update)
    step_sizes = [x.astype(get_scalar_dtype(averages.factors)) for x in one_minus_betas]
    # value + (sample - value) loses a much smaller sample, so for b = 0 the value is zeroed first.
    value_scales = [
        jnp.where(size == 1, 0.0, 1.0) if isinstance(size, Array) or size == 1 else None
        for size in step_sizes
    ]
    step_counter = context.offset_step_counter(count)
    keys = [storage.create_key(tree, step_counter, name) for name, tree in averages.values.items()]

    leaf_arguments = zip(
        layout.leaves,
        jax.tree.leaves(rounding.match_gradients(inputs, context.original_gradients)),
        update_masks,
        zip(*map(storage.flatten_stored, averages.values.values()), strict=True),
        strict=True,
    )
    new_leaves = [
        block_if_multi_device(_update_values(sampler, step_sizes, value_scales, keys, *arguments))
        for arguments in leaf_arguments
    ]
    values = {
        name: storage.unflatten_stored(tree, [leaves[index] for leaves in new_leaves])
        for index, (name, tree) in enumerate(averages.values.items())
    }

    factors, correction_factors = averages.factors, None
    if layout.leaves:
        results = layout.map_groups(
            lambda *group: _update_factors(*group, step_sizes, count), factors, update_masks
        )
        factors, correction_factors = (layout.select_result(results, index) for index in (0, 1))
    new_averages = MovingAverages(values, factors, increment_if(context.should_update, count))
    return new_averages, EmaUpdateInfo(layout, update_masks, correction_factors)


@jax.jit(static_argnums=0)  # It is traced once for each shape, instead of each leaf.
def _update_values(
    sampler: Sampler,
    step_sizes: list[Leaf],
    value_scales: list[Array | None],
    keys: list[Leaf],
    input_leaf: Leaf,
    original_gradient: Leaf,
    update_mask: UpdateMask,
    stored_leaves: list[storage.StoredLeaf],
) -> list[storage.StoredLeaf]:
    values = [storage.load_leaf(leaf) for leaf in stored_leaves]
    samples = sampler(input_leaf, *values)
    results = []
    for value, sample, step_size, scale, old_leaf, key in zip(
        values, samples, step_sizes, value_scales, stored_leaves, keys, strict=True
    ):
        value = cast_array(value, sample.dtype)
        if scale is not None:
            value *= cast_array(scale, value.dtype)
        value += cast_array(step_size, value.dtype) * (sample - value)
        results.append(storage.store_leaf(value, old_leaf, key, original_gradient, update_mask))
    return results


@jax.jit
def _update_factors(
    factors: Array, update_mask: UpdateMask, step_sizes: list[Leaf], count: Array
) -> tuple[Array, list[Array]]:
    """Returns one group's new compensated factors, and each one's value in the mask's shape."""
    mask = update_mask.reshape(factors.shape[:-2]) if np.ndim(update_mask) else update_mask
    factors = jnp.where(count == 0, 0, factors)  # Optax restarts an optimizer by zeroing its count.
    results = []
    for index, step_size in enumerate(step_sizes):
        value, error = old = factors[..., index, 0], factors[..., index, 1]
        new = add_compensated(value, error, step_size * ((1 - value) - error))
        results.append([select_updated(mask, *pair) for pair in zip(new, old, strict=True)])
    correction_factors = [value.reshape(np.shape(update_mask)) for value, _ in results]
    if update_mask is not None:  # XLA would select into a temporary, and copy that.
        results = lax.optimization_barrier(results)
    return jnp.stack(jax.tree.leaves(results), axis=-1).reshape(factors.shape), correction_factors


def cast_sample(input_leaf: Array, value: Array) -> list[Array]:
    """The ``Sampler`` for a single average of the inputs themselves."""
    return [cast_array(input_leaf, value.dtype)]


@jax.jit
def get_safe_divisor(factor: Array, update_mask: UpdateMask) -> Array:
    """Returns ``factor``, with 1 where it is 0 or ``update_mask`` is false."""
    return select_updated(update_mask, jnp.where(factor == 0, 1, factor), 1)


@jax.jit
def apply_bias_correction(value: Array, factor: Array) -> Array:
    return value * cast_array(1 / factor, value.dtype)  # One division, not one for each element.


def compute_nesterov_average(
    value: Array, factor: Array, sample: Array, one_minus_beta: Array
) -> Array:
    """Returns Nesterov's average, scaled so that dividing by ``factor`` corrects both its terms."""
    next_factor = factor + one_minus_beta * (1 - factor)
    value_term = cast_array((1 - one_minus_beta) * factor / next_factor, value.dtype) * value
    return value_term + cast_array(one_minus_beta, value.dtype) * cast_array(sample, value.dtype)


def add_compensated(value: Array, error: Array, increment: Array) -> tuple[Array, Array]:
    """Performs one step of Kahan summation, and returns the new value and rounding error."""
    increment = increment + error
    info = jnp.finfo(value.dtype)
    # Without reduce_precision, XLA may simplify (value + increment) - value.
    new_value = lax.reduce_precision(value + increment, info.nexp, info.nmant)
    return new_value, increment - (new_value - value)


def split_compensated(exact_value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Converts a float64 array to a compensated sum in ``dtype``."""
    value = exact_value.astype(dtype)
    return np.stack([value, (exact_value - value).astype(dtype)], axis=-1)


def merge_compensated(compensated_sum: Leaf) -> np.ndarray:
    """Converts a compensated sum to a float64 array."""
    return np.asarray(compensated_sum, np.float64).sum(axis=-1)
