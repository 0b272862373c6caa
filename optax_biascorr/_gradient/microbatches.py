"""The scan over one device's microbatches, and the weighted mean of their gradients."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .._average import rounding, storage
from .._average.groups import apply_mask
from .._trees import placement, sharding
from .._trees.arrays import (
    cast_array,
    cast_like,
    divide_unless_zero,
    get_compute_dtype,
    get_dtype,
    get_scalar_dtype,
    is_low_precision,
    is_subdtype,
    is_typed_key,
    upcast_tree,
)
from .._trees.paths import Leaf, Path, Tree, flatten_to_dict, replace_leaves
from . import arguments
from .loss import LossInputs, PureLoss, advance_variable, find_changed_variables
from .program.gradient import GradientConsumer, GradientProgram

# Flax's collection of float8 scales, whose "gradients" are their next values.
_FLOAT8_COLLECTION = "_overwrite_with_gradient"


class BatchResult(NamedTuple):
    """The mean loss and gradients, the stacked ``aux``, and the changed variables by path."""

    value: Array
    aux: Tree
    gradients: Tree
    changed_variables: dict[Path, Array]


@dataclasses.dataclass(frozen=True)
class MicrobatchScan:
    """Computes a ``BatchResult``. With ``axes``, it must run in a ``shard_map`` over them.

    Attributes:
        loss: The loss of one microbatch.
        microbatch_count: The number of microbatches on each device.
        compute_weight: Maps a microbatch to its sample weight, or None for equal weights.
        dtype: The dtype of the mean gradient, or None for at least float32.
        axes: The data-parallel mesh axes.
    """

    loss: PureLoss
    microbatch_count: int
    compute_weight: Callable[[Tree], ArrayLike] | None
    dtype: np.dtype | None
    axes: tuple[str, ...]

    def accumulate_gradients(
        self, params: Tree, constants: Tree, variables: Tree, batch: Tree
    ) -> BatchResult:
        microbatch_getters = jax.tree.map(
            lambda leaf: sharding.split_batch(jnp.asarray(leaf), self.microbatch_count), batch
        )
        device_index = lax.axis_index(self.axes) if self.axes else 0
        if self.axes:
            variables = _fold_in_keys(
                variables, jax.tree.map(lambda _: False, variables), device_index
            )

        def get_microbatch(index: Leaf) -> Tree:
            return jax.tree.map(lambda get_leaf: get_leaf(index), microbatch_getters)

        example_inputs = LossInputs(constants, variables, get_microbatch(0))
        fractions = self._compute_weight_fractions(params, example_inputs, get_microbatch)
        cotangents, gradient_fractions = _factor_fractions(fractions, params)
        program = GradientProgram(
            self._compute_scaled_loss, params, (example_inputs, cotangents[0])
        )
        is_raw_key = program.find_raw_keys(arguments.has_raw_key_layout)[0].constants
        changed_paths = find_changed_variables(program.find_aux_sources()[1])

        weightings = _create_weightings(gradient_fractions, device_index * self.microbatch_count)
        if self.compute_weight is None:
            weightings = weightings._replace(has_weight=None)

        def add_microbatch(carry: Tree, index: Array) -> tuple[Tree, Tree]:
            means, changed_variables = carry
            weighting = jax.tree.map(lambda values: values[index], weightings)
            inputs = LossInputs(
                _fold_in_keys(constants, is_raw_key, weighting.microbatch_index),
                replace_leaves(variables, changed_variables),
                get_microbatch(index),
            )
            consumers = [
                GradientConsumer(mean, functools.partial(_select_update(path), weighting))
                for path, mean in flatten_to_dict(means).items()
            ]
            (_, (value, outputs)), means = program.evaluate_gradients(
                params, (inputs, cotangents[index]), consumers
            )
            changed_variables = {
                path: advance_variable(old_value, outputs.new_variables[path], weighting.has_weight)
                for path, old_value in changed_variables.items()
            }
            return (means, changed_variables), (value, outputs.aux)

        initial_variables = {
            path: x for path, x in flatten_to_dict(variables).items() if path in changed_paths
        }
        (means, changed_variables), (values, aux) = lax.scan(
            add_microbatch,
            (placement.create_zeros(params, self._select_mean_dtype), initial_variables),
            jnp.arange(self.microbatch_count, dtype=jnp.int32),
        )
        value = jnp.where(fractions == 0, 0, cast_array(values, fractions.dtype) * fractions).sum()
        result = BatchResult(value, aux, means, changed_variables)
        return _reduce_over_devices(result, fractions.sum(), self.axes) if self.axes else result

    def _compute_scaled_loss(self, params: Tree, inputs: Tree) -> tuple[Array, Tree]:
        loss_inputs, cotangent = inputs
        value, outputs = self.loss(params, loss_inputs)
        return value * cast_array(cotangent, get_dtype(value)), (value, outputs)

    def _select_mean_dtype(self, param: Array) -> np.dtype:
        return (
            get_compute_dtype(param)
            if self.dtype is None or jnp.iscomplexobj(param)
            else self.dtype
        )

    def _compute_weight_fractions(
        self, params: Tree, example_inputs: LossInputs, get_microbatch: Callable[[Array], Tree]
    ) -> Array:
        """Returns each microbatch's sample weight, divided by that of the whole batch."""
        weights = jnp.ones(self.microbatch_count, get_scalar_dtype(params))
        if (compute_weight := self.compute_weight) is not None:
            indices = jnp.arange(self.microbatch_count, dtype=jnp.int32)
            counts = jax.vmap(lambda index: jnp.asarray(compute_weight(get_microbatch(index))))(
                indices
            )
            if counts.ndim != 1:
                raise ValueError(
                    f"weight must return one number for a microbatch, got shape {counts.shape[1:]}."
                )
            weights = lax.stop_gradient(cast_array(counts, weights.dtype))
            # A traced weight cannot raise an error, so a negative one gives a NaN result.
            weights = jnp.where(weights < 0, jnp.nan, weights)
        if sharding.get_varying_axes(weights):
            # In the caller's shard_map, a loss that is reduced over devices has all their weight.
            value, _ = jax.eval_shape(self.loss, params, example_inputs)
            weights = sharding.psum_varying_axes(weights, value)
        total = lax.psum(weights.sum(), self.axes)
        return divide_unless_zero(weights, total)


def _factor_fractions(fractions: Array, params: Tree) -> tuple[Array, Array]:
    """Splits ``fractions`` into a cotangent and a factor that applies after the backward pass.

    The cotangent is 1, so that no gradient underflows, with one exception. In the caller's
    ``shard_map``, the backward pass sums a replicated param's gradient over devices, so it must
    include the devices' relative weights.
    """
    leaves = jax.tree.leaves(params)
    axes = sorted(
        {axis for param in leaves for axis in sharding.get_varying_axes(fractions, param)}
    )
    if not axes:
        return jnp.ones(fractions.shape, fractions.dtype), fractions
    mean_fractions = lax.pmean(fractions, tuple(axes))
    return divide_unless_zero(fractions, mean_fractions), mean_fractions


def _fold_in_keys(tree: Tree, is_raw_key: Tree, index: Leaf) -> Tree:
    """Applies ``jax.random.fold_in`` to the typed keys of ``tree``, and to its raw keys."""

    def fold_in_leaf(leaf: Array, is_raw_key: bool) -> Array:
        if not (is_raw_key or is_typed_key(leaf)):
            return leaf
        fold_in = jax.random.fold_in
        for _ in range(leaf.ndim - 1 if is_raw_key else leaf.ndim):
            fold_in = jax.vmap(fold_in, (0, None))
        return fold_in(leaf, index)

    return jax.tree.map(fold_in_leaf, tree, is_raw_key)


class _Weighting(NamedTuple):
    """How a microbatch enters the mean gradient.

    Attributes:
        fraction: Its part of the batch's sample weight; its factor in a full-precision sum.
        decay: The factor of the previous value in a low-precision running mean.
        rate: Its factor in that running mean.
        has_weight: Whether its sample weight is nonzero, or None if that is certain.
        microbatch_index: Its index among the microbatches of all devices.
    """

    fraction: Array
    decay: Array
    rate: Array
    has_weight: Array | None
    microbatch_index: Array


def _create_weightings(fractions: Array, first_index: Leaf) -> _Weighting:
    """Returns the stacked weightings of one device's microbatches."""
    cumulative_fractions = jnp.cumsum(fractions)
    rates = divide_unless_zero(fractions, cumulative_fractions)
    return _Weighting(
        fraction=fractions,
        decay=1 - rates,
        rate=rates * cumulative_fractions[-1],  # This is below 1 if other devices have the rest.
        has_weight=fractions != 0,
        microbatch_index=first_index + jnp.arange(len(fractions), dtype=jnp.int32),
    )


def _select_update(path: Path) -> Callable[[_Weighting, Array, Array, Leaf], Array]:
    return _update_maximum if _FLOAT8_COLLECTION in path else _update_mean


@jax.jit
def _update_mean(weighting: _Weighting, mean: Array, gradient: Array, slice_index: Leaf) -> Array:
    # Each formula reads mean once. Otherwise XLA copies a layer's slice before it updates it.
    dtype = get_compute_dtype(mean)
    # The mask follows the cast, since LLVM aborts on some x86 broadcasts of a bfloat16 scalar.
    term = apply_mask(weighting.has_weight, cast_array(gradient, dtype))
    if not is_low_precision(mean):
        return mean + cast_array(weighting.fraction, dtype) * term
    # Unlike the partial sums, a running mean has the gradient's magnitude, so it cannot underflow.
    new_mean = (
        cast_array(weighting.decay, dtype) * upcast_tree(mean)
        + cast_array(weighting.rate, dtype) * term
    )
    step_counter = rounding.combine_counters(weighting.microbatch_index, slice_index)
    key = rounding.create_key(step_counter, "gradient")
    return storage.store_leaf(new_mean, mean, key, gradient, None)


def _update_maximum(weighting: _Weighting, maximum: Array, scale: Array, _: Leaf) -> Array:
    # Padding has a magnitude as in one large batch, but its NaN must not spread.
    is_valid = None if weighting.has_weight is None else weighting.has_weight | jnp.isfinite(scale)
    return jnp.maximum(maximum, apply_mask(is_valid, cast_array(scale, maximum.dtype)))


def _reduce_over_devices(
    result: BatchResult, fraction: Array, axes: tuple[str, ...]
) -> BatchResult:
    """Combines the devices' results. ``fraction`` is this device's part of the sample weight."""
    gradients = flatten_to_dict(result.gradients)
    maxima = {path: x for path, x in gradients.items() if _FLOAT8_COLLECTION in path}
    means = {path: x for path, x in gradients.items() if path not in maxima}
    reduced = _all_reduce_sum(means, axes) | lax.pmax(maxima, axes)

    def reduce_variable(value: Array) -> Array:
        first_value = lax.all_gather(value, axes)[0]
        if not is_subdtype(value, jnp.inexact):
            return first_value
        # Averaging the differences is exact if the devices agree, also for a batch of weight 0.
        difference = jnp.where(
            value == first_value, 0, upcast_tree(value) - upcast_tree(first_value)
        )
        mean_difference = lax.psum(difference * cast_array(fraction, difference.dtype), axes)
        return cast_array(upcast_tree(first_value) + mean_difference, value.dtype)

    return BatchResult(
        lax.psum(result.value, axes),
        result.aux,
        replace_leaves(result.gradients, reduced),
        jax.tree.map(reduce_variable, result.changed_variables),
    )


def _all_reduce_sum(tree: Tree, axes: tuple[str, ...]) -> Tree:
    def sum_in_float32() -> Tree:
        return cast_like(lax.psum(upcast_tree(tree), axes), tree)

    # XLA's CPU backend aborts on a bfloat16 all-reduce over only some of the mesh's axes.
    return lax.platform_dependent(cpu=sum_in_float32, default=lambda: lax.psum(tree, axes))
