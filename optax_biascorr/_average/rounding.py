"""Stochastic rounding of moments, params and gradient sums, without a PRNG key.

An element's random bits are ``hash(index, gradient) * multiplier + increment``. The hash is
the same for every value that a step rounds, so XLA computes it once. The two scalars are derived
from a step counter and a stream name, which makes steps and streams pairwise independent.

Leaves differ only by their gradients, so two leaves with equal values and gradients stay equal. The
step counter includes a checksum of the params, so the bits do not repeat after another ``init``.
"""

import functools
import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._trees import placement, sharding
from .._trees.arrays import cast_array, is_low_precision, is_subdtype, keep_if_zero, upcast_tree
from .._trees.paths import Leaf, Tree, get_suffixes

# An odd constant near 2**32 / golden ratio. Multiplying by it maps nearby integers far apart.
GOLDEN_RATIO_MULTIPLIER = np.uint32(0x9E3779B1)


class RoundingKey(NamedTuple):
    """The uint32 scalars that select the random bits of one stream at one step."""

    multiplier: Array
    increment: Array


def _hash_uint32(value: Array) -> Array:
    """A bijection of uint32. Multiplying its result by an odd number mixes all upper bits."""
    value = value * GOLDEN_RATIO_MULTIPLIER
    value = (value ^ (value >> 15)) * np.uint32(0x85EBCA6B)
    return value ^ (value >> 13)


@jax.jit(static_argnames="stream_name")
def create_key(step_counter: Array, stream_name: str) -> RoundingKey:
    """Returns the key of the stream ``stream_name`` at the step ``step_counter``."""
    seed = _hash_uint32(step_counter.astype(jnp.uint32)) + np.uint32(
        zlib.crc32(stream_name.encode())
    )
    increment = _hash_uint32(_hash_uint32(seed))
    # Without the barrier, XLA would recompute the key for each element.
    return lax.optimization_barrier(RoundingKey(_hash_uint32(increment) | 1, increment))


def combine_counters(major: Leaf, minor: Leaf) -> Array:
    """Returns a uint32 step counter that differs for each pair of small integers."""
    major, minor = (jnp.asarray(counter).astype(jnp.uint32) for counter in (major, minor))
    return major * GOLDEN_RATIO_MULTIPLIER + minor


def _hash_elements(array: Array) -> Array:
    """Hashes the index and the upper 16 float32 bits of each element of ``array``.

    The lower bits depend on the order of operations, and so on the sharding and the compiler.
    """
    bits = lax.bitcast_convert_type(
        cast_array(lax.stop_gradient(array).real, jnp.float32), jnp.uint32
    )
    seed = bits if array.dtype == jnp.bfloat16 else (bits + 0x8000) & np.uint32(0xFFFF0000)
    if axes := sharding.get_varying_axes(array):  # A shard of the first axis continues the indices.
        seed += lax.axis_index(axes).astype(jnp.uint32) * np.uint32(max(array.shape[:1], default=1))
    # Horner's scheme makes every term depend on the data. XLA would store a term that does not,
    # outside a loop or for several leaves, and then merge those leaves' kernels and temporaries.
    for axis, size in enumerate(array.shape):
        seed = seed * np.uint32(size | 1) if axis else seed
        seed += lax.broadcasted_iota(jnp.uint32, array.shape, axis)
    seed *= GOLDEN_RATIO_MULTIPLIER
    seed ^= seed >> 15
    # The square removes the linear structure, in a third of the instructions of a second round.
    return seed * seed + seed


def generate_random_bits(key: RoundingKey, gradient: Array) -> Array:
    """Returns a uint32 for each element of ``gradient``. Use its upper bits."""
    return _hash_elements(gradient) * key.multiplier + key.increment


def compute_params_checksum(params: Tree) -> Array:
    """Returns a uint32 that depends on every low-precision element of ``params``."""
    total = jnp.zeros((), jnp.uint32)
    for param in jax.tree.leaves(params):
        if is_low_precision(param) and not isinstance(param, jax.ShapeDtypeStruct):
            checksum = _compute_checksum(placement.move_to_device(param))
            # Each queued checksum would keep its copy of an offloaded param on the device.
            total += jax.block_until_ready(checksum)
    return total


@jax.jit
def _compute_checksum(param: Array) -> Array:
    bits = lax.bitcast_convert_type(lax.stop_gradient(param), f"uint{8 * param.dtype.itemsize}")
    # The shift keeps changes of +1 and -1 in different elements from cancelling.
    terms = bits.astype(jnp.uint32) << (sharding.compute_flat_indices(param.shape) & 15)
    return sharding.psum_varying_axes(sharding.sum_integers(terms), 0)


def match_gradients(tree: Tree, gradients: Tree) -> Tree:
    """Returns ``tree`` with each leaf replaced by its gradient, for ``generate_random_bits``.

    A leaf is kept if ``gradients`` has no array of its path and shape, or if that array differs
    between replicas that share the leaf.
    """
    gradients_by_path = dict(jax.tree.leaves_with_path(gradients))

    def find_gradient(path: jax.tree_util.KeyPath, leaf: Leaf) -> Leaf:
        for suffix in get_suffixes(path):
            gradient: Leaf = gradients_by_path.get(suffix)
            has_same_shape = is_subdtype(gradient, jnp.inexact) and np.shape(gradient) == np.shape(
                leaf
            )
            if has_same_shape and not sharding.get_varying_axes(gradient, leaf):
                return gradient
        return leaf

    return jax.tree.map_with_path(find_gradient, tree)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def round_to_dtype(value: Array, random_bits: Array, dtype: np.dtype) -> Array:
    """Rounds the float32 ``value`` to one of its two neighbours in ``dtype``, without bias.

    Random bits are added to the mantissa bits that ``dtype`` lacks, which are then truncated.
    """
    info = jnp.finfo(dtype)
    dropped_bit_count = 23 - info.nmant

    def add_noise_and_truncate(value: Array) -> Array:
        noise = random_bits >> (32 - dropped_bit_count)
        return (lax.bitcast_convert_type(value, jnp.uint32) + noise) >> dropped_bit_count

    if dtype == jnp.bfloat16:
        # bfloat16 is the upper half of float32, so no conversion is needed.
        rounded = lax.bitcast_convert_type(add_noise_and_truncate(value).astype(jnp.uint16), dtype)
        return jnp.where(jnp.isnan(value), jnp.nan, rounded)
    # Subnormals have the spacing of the smallest normal numbers, so they are shifted there.
    smallest_normal = float(info.tiny)
    shift = jnp.where(jnp.abs(value) < smallest_normal, jnp.copysign(smallest_normal, value), 0)
    bits = add_noise_and_truncate(value + shift) << dropped_bit_count
    rounded = lax.bitcast_convert_type(bits, jnp.float32) - shift
    return jnp.where(jnp.abs(value) <= float(info.max), rounded, value).astype(dtype)


@round_to_dtype.defjvp
def _pass_tangent_through(
    dtype: np.dtype, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return round_to_dtype(*primals, dtype), tangents[0].astype(dtype)


def round_updates_stochastically(
    updates: Tree, params: Tree, key: RoundingKey, gradients: Tree = None
) -> Tree:
    """Rounds ``updates`` without bias, so that ``param + update`` is exact in the param's dtype."""

    def round_leaf(update: Array, param: Array, gradient: Array) -> Array:
        return _round_update(update, param, key, gradient) if is_low_precision(param) else update

    return jax.tree.map(round_leaf, updates, params, match_gradients(updates, gradients))


@jax.jit
def _round_update(update: Array, param: Array, key: RoundingKey, gradient: Array) -> Array:
    old_value, exact_update = cast_array(param, jnp.float32), cast_array(update, jnp.float32)
    random_bits = generate_random_bits(key, gradient)
    new_value = round_to_dtype(old_value + exact_update, random_bits, param.dtype)
    rounded_update = upcast_tree(new_value) - old_value
    # An infinite param, such as an attention mask, gives inf - inf.
    rounded_update = jnp.where(jnp.isnan(rounded_update), exact_update, rounded_update)
    return keep_if_zero(update, update, cast_array(rounded_update, update.dtype))
