"""Blockwise 8-bit quantization.

Each block of about 64 elements stores its absmax as a scale, and each element a logarithmic offset
from it. A quantization level is a float32's exponent and its first four mantissa bits. All blocks
use the same levels, so a new scale does not round the elements again. Rounding is stochastic,
because a slow decay would otherwise be lost.

- ``SIGNED``, for ``mu``, has a range of 2**8. A smaller value is rounded to 0 or to the lowest
  level, also without bias, so that small gradients accumulate.
- ``UNSIGNED``, for ``nu``, has a range of 2**16. A smaller value is raised to the lowest level,
  which errs towards a smaller step.
- ``LINEAR`` has steps of 1/127 of a float32 scale, and less than half the noise. It suits a
  momentum that is not divided by a second moment, whose small elements need not be precise.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._trees import placement, sharding
from .._trees.arrays import cast_array, forbid_differentiation, upcast_tree
from .._trees.paths import Leaf, Tree, flatten_to_dict
from .groups import Axes, UpdateMask, format_group_key, select_updated

_BLOCK_SIZES = [64, 96, 80, 48, 112, *range(40, 129)]  # In order of preference
_LEVEL_SHIFT = 19  # The number of float32 mantissa bits that a level lacks
_MIDPOINT = np.uint32(2**31)  # The random bits that round to nearest
# A smaller leaf would save too little memory, and stays in float32.
_MIN_ELEMENT_COUNT, _MIN_AXIS_LENGTH = 4096, 8
_DERIVATIVE_ERROR = 'Moments with dtype "int8" have no derivative. Use bfloat16 or float32.'


class Blocks(NamedTuple):
    """A moment that is quantized to 8 bits.

    Attributes:
        block_codes: The quantized values, as a tree like the params. Small leaves stay floats.
        block_tops: For each quantized leaf, under its group key, the scale of each block.
    """

    block_codes: Tree
    block_tops: Tree

    def as_floats(self) -> Tree:
        """Returns the dequantized moment, as a tree like the params."""
        leaves = map(dequantize_leaf, flatten_blocks(self))
        return jax.tree.unflatten(jax.tree.structure(self.block_codes), leaves)


class QuantizedArray(NamedTuple):
    """One leaf of ``Blocks``: its 8-bit ``values``, and one entry of ``scales`` for each block."""

    values: Array
    scales: Array


class QuantizationFormat(NamedTuple):
    """The dtypes of a ``QuantizedArray``, which identify its encoding."""

    value_dtype: np.dtype
    scale_dtype: np.dtype


SIGNED = QuantizationFormat(np.dtype(np.int8), np.dtype(jnp.bfloat16))
UNSIGNED = QuantizationFormat(np.dtype(np.uint8), np.dtype(jnp.bfloat16))
LINEAR = QuantizationFormat(np.dtype(np.int8), np.dtype(np.float32))


def get_format(leaf: QuantizedArray) -> QuantizationFormat:
    return QuantizationFormat(leaf.values.dtype, leaf.scales.dtype)


class BlockLayout(NamedTuple):
    """A split of ``axis`` into ``block_count`` blocks of equal size. The last may be shorter."""

    axis: int
    block_count: int


def choose_block_layout(leaf: Leaf, lazy_axes: Axes) -> BlockLayout | None:
    """Returns a layout whose axis is not in ``lazy_axes``, or None if ``leaf`` is too small."""
    shape = np.shape(leaf)
    axes = [
        axis
        for axis in reversed(range(len(shape)))
        if axis not in lazy_axes and shape[axis] >= _MIN_AXIS_LENGTH
    ]
    if not axes or np.size(leaf) < _MIN_ELEMENT_COUNT:
        return None
    for axis in axes:  # An earlier axis or a short last block is several times slower on the CPU.
        for block_size in _BLOCK_SIZES:
            if shape[axis] % block_size == 0:
                return BlockLayout(axis, shape[axis] // block_size)
    axis = max(axes, key=shape.__getitem__)
    return BlockLayout(axis, math.ceil(shape[axis] / _BLOCK_SIZES[0]))


def get_block_layout(leaf: QuantizedArray) -> BlockLayout:
    sizes = enumerate(zip(leaf.values.shape, leaf.scales.shape, strict=True))
    axis = next((axis for axis, (size, block_count) in sizes if size != block_count), 0)
    return BlockLayout(axis, leaf.scales.shape[axis])


def flatten_blocks(moment: Blocks) -> list[Array | QuantizedArray]:
    """Returns one entry for each param, in flattening order."""
    scales = {key: x for path, x in flatten_to_dict(moment.block_tops).items() for key in path}
    return [
        QuantizedArray(values, scales[key]) if (key := format_group_key(path)) in scales else values
        for path, values in flatten_to_dict(moment.block_codes).items()
    ]


def unflatten_blocks(param_tree: Tree, leaves: list[Array | QuantizedArray]) -> Blocks:
    """The inverse of ``flatten_blocks``. ``param_tree`` has the structure of the params."""
    scales = {
        format_group_key(path): leaf.scales
        for path, leaf in zip(flatten_to_dict(param_tree), leaves, strict=True)
        if isinstance(leaf, QuantizedArray)
    }
    values = (leaf.values if isinstance(leaf, QuantizedArray) else leaf for leaf in leaves)
    # optax.tree_map_params passes a tree without leaves, and needs an array to skip this field.
    return Blocks(
        jax.tree.unflatten(jax.tree.structure(param_tree), values),
        scales if leaves else jnp.zeros(()),
    )


def create_quantized_zeros(
    param: Leaf, format_: QuantizationFormat, layout: BlockLayout
) -> QuantizedArray:
    values = placement.create_zeros(param, lambda _: format_.value_dtype)
    scales = placement.create_reduced_zeros(param, _compute_absmax, layout, format_.scale_dtype)
    return QuantizedArray(values, placement.restore_memory_kind(scales, values))


def _compute_absmax(array: Array, layout: BlockLayout, dtype: np.dtype) -> Array:
    return _split_into_blocks(jnp.abs(array), layout).max(layout.axis + 1).astype(dtype)


@jax.jit
def dequantize_leaf(leaf: Array | QuantizedArray) -> Array:
    if not isinstance(leaf, QuantizedArray):
        return upcast_tree(leaf)
    layout = get_block_layout(leaf)
    if get_format(leaf) == LINEAR:
        step_sizes = _broadcast_scales(leaf.scales / 127, leaf.values, layout)
        return leaf.values.astype(jnp.float32) * step_sizes
    values = leaf.values.astype(jnp.int32)
    base_bits = _compute_base_bits(leaf.scales, values, layout, leaf.values.dtype)
    bits = base_bits + (jnp.abs(values) << _LEVEL_SHIFT)
    if get_format(leaf) == UNSIGNED:
        return lax.bitcast_convert_type(jnp.where(values == 0, 0, bits), jnp.float32)
    # A comparison of the signed 8-bit values would cost one more instruction on a GPU.
    bits = jnp.where(bits > base_bits, bits, 0) | (values & np.int32(-(2**31)))
    return lax.bitcast_convert_type(bits, jnp.float32)


@jax.jit(static_argnums=(1, 2))
def quantize_leaf(
    array: Array, format_: QuantizationFormat, layout: BlockLayout, random_bits: Leaf = _MIDPOINT
) -> QuantizedArray:
    """Quantizes ``array``: stochastically with ``random_bits``, and otherwise to nearest."""
    array = forbid_differentiation(cast_array(array, jnp.float32), _DERIVATIVE_ERROR)
    magnitude, dtype = array if format_ == UNSIGNED else jnp.abs(array), format_.value_dtype
    absmax = sharding.reduce_max(_split_into_blocks(magnitude, layout), (layout.axis + 1,))
    noise = random_bits >> np.uint32(32 - _LEVEL_SHIFT)

    if format_ == LINEAR:
        scaled = array * _broadcast_scales(127 / jnp.maximum(absmax, 1e-36), array, layout)
        values = jnp.floor(scaled + cast_array(noise, jnp.float32) * 2.0**-_LEVEL_SHIFT)
        return QuantizedArray(jnp.clip(values, -127, 127).astype(dtype), absmax)

    scales = _round_up_to_level(absmax)
    base_bits = _compute_base_bits(scales, array, layout, dtype)
    levels = (lax.bitcast_convert_type(magnitude, jnp.uint32) + noise) >> _LEVEL_SHIFT
    values = levels.astype(jnp.int32) - (base_bits >> _LEVEL_SHIFT)
    values = jnp.clip(values, 1, np.iinfo(dtype).max)
    # With a select last, the CPU backend reads the values back instead of recomputing them.
    # -0.0 equals 0, but XLA does not share it with a scan's initial zeros.
    if format_ == UNSIGNED:
        return QuantizedArray(jnp.where(magnitude == -0.0, 0, values.astype(dtype)), scales)
    threshold = cast_array(random_bits, jnp.float32) * (_decode_lowest_level(base_bits) * 2.0**-32)
    values = jnp.where(magnitude <= threshold, 0, values)
    return QuantizedArray(
        jnp.where(array < -0.0, (-values).astype(dtype), values.astype(dtype)), scales
    )


def _round_up_to_level(absmax: Array) -> Array:
    """Returns the bfloat16 scales of blocks that have the float32 ``absmax``."""
    # Every NaN becomes the canonical one, which is a level.
    bits = jnp.minimum(lax.bitcast_convert_type(absmax, jnp.uint32), 0x7FC00000)
    levels = (bits + (2**_LEVEL_SHIFT - 1)) >> _LEVEL_SHIFT
    return lax.bitcast_convert_type(
        (levels << (_LEVEL_SHIFT - 16)).astype(jnp.uint16), jnp.bfloat16
    )


def requantize_leaf(
    array: Array, old: QuantizedArray, random_bits: Array, update_mask: UpdateMask
) -> QuantizedArray:
    """Quantizes ``array`` like ``old``, and keeps ``old`` where ``update_mask`` is false."""
    new = quantize_leaf(array, get_format(old), get_block_layout(old), random_bits)
    return QuantizedArray(
        select_updated(update_mask, new.values, old.values),
        select_updated(update_mask, new.scales, old.scales),
    )


def compute_smallest_magnitude(leaf: QuantizedArray) -> Array:
    """Returns, for each element, the smallest nonzero magnitude that its block can represent."""
    layout = get_block_layout(leaf)
    return _decode_lowest_level(
        _compute_base_bits(leaf.scales, leaf.values, layout, leaf.values.dtype)
    )


def _decode_lowest_level(base_bits: Array) -> Array:
    return lax.bitcast_convert_type(jnp.maximum(base_bits + 2**_LEVEL_SHIFT, 0), jnp.float32)


def _compute_base_bits(scales: Array, array: Array, layout: BlockLayout, dtype: np.dtype) -> Array:
    """Returns, for each element of ``array``, the bits of the level below its block's lowest."""
    scale_bits = lax.bitcast_convert_type(scales, jnp.uint16).astype(jnp.int32) << 16
    return _broadcast_scales(scale_bits - (np.iinfo(dtype).max << _LEVEL_SHIFT), array, layout)


def _broadcast_scales(scales: Array, array: Array, layout: BlockLayout) -> Array:
    """Repeats each block's entry of ``scales`` for the block's elements in ``array``."""
    axis, length = layout.axis, array.shape[layout.axis]
    block_size = math.ceil(length / layout.block_count)
    shape = *scales.shape[: axis + 1], block_size, *scales.shape[axis + 1 :]
    repeated = lax.collapse(
        jnp.broadcast_to(jnp.expand_dims(scales, axis + 1), shape), axis, axis + 2
    )
    return sharding.reshard_like(lax.slice_in_dim(repeated, 0, length, axis=axis), array)


def _split_into_blocks(array: Array, layout: BlockLayout) -> Array:
    """Splits ``layout.axis`` into an axis for the blocks and one for their elements."""
    axis, length = layout.axis, array.shape[layout.axis]
    block_size = math.ceil(length / layout.block_count)
    array = sharding.gather_unaligned_axis(array, axis, block_size)
    if padding := -length % block_size:
        array = jnp.pad(
            array, [(0, padding if other == axis else 0) for other in range(array.ndim)]
        )
    return array.reshape(*array.shape[:axis], -1, block_size, *array.shape[axis + 1 :])
