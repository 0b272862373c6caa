"""A checksum that is a sum over an array's words, and so is the same for any sharding."""

import os
from concurrent.futures import Executor, ThreadPoolExecutor
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._trees.paths import Leaf
from .._trees.placement import is_offloaded, move_to_device
from .._trees.sharding import block_if_multi_device, compute_flat_indices

_INDEX_MULTIPLIER = 0x9E3779B1
_CHUNK_SIZE = (
    2**19
)  # In words. Smaller chunks stay in the cache, but their threads wait for the GIL.
_MAX_SMALL_SIZE = 2**16  # In elements
_CHUNK_OFFSETS = np.arange(_CHUNK_SIZE, dtype=np.uint32) * np.uint32(_INDEX_MULTIPLIER)


class Digest(NamedTuple):
    """An array's checksum, and which non-finite values it contains."""

    checksum: int
    has_nan: bool
    has_infinity: bool
    has_minus_infinity: bool


def compute_digests(arrays: list[Leaf], *, finds_non_finite: bool = True) -> list[Digest]:
    """Reads each array where it is. For host memory it uses NumPy, which needs no compilation.

    Without ``finds_non_finite``, only the checksums are valid.
    """
    # Every process must launch the same programs in the same order, so threads do not launch any.
    device_results = [
        None if is_on_host(array) or is_small(array.size, array.sharding) else _start_digest(array)
        for array in arrays
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return [
            _compute_digest_on_host(np.asarray(array), pool, finds_non_finite)
            if result is None
            else Digest(int(result[0]), *map(bool, result[1:]))
            for array, result in zip(arrays, device_results, strict=True)
        ]


def _start_digest(array: jax.Array) -> list[jax.Array]:
    device_array = move_to_device(array)
    result = block_if_multi_device(_compute_digest_on_device(device_array))
    # Each queued digest would keep its copy of an offloaded array on the device.
    return result if device_array is array else jax.block_until_ready(result)


def is_on_host(array: Leaf) -> bool:
    """Returns whether all of ``array`` is in this process's host memory."""
    if is_offloaded(array):
        return array.is_fully_addressable
    return not isinstance(array, jax.Array) or [x.platform for x in array.devices()] == ["cpu"]


def is_small(size: int, sharding: jax.sharding.Sharding) -> bool:
    """Returns whether an array is faster to process whole on the host than shard by shard."""
    return size <= _MAX_SMALL_SIZE and sharding.is_fully_addressable


def _mix_bits(hashes: Leaf) -> Leaf:
    """A bijection of each word, so that every change to a single word changes the sum."""
    hashes ^= hashes >> 16
    hashes *= np.uint32(0x85EBCA6B)
    hashes ^= hashes >> 13
    return hashes


def _compute_digest_on_host(array: np.ndarray, pool: Executor, finds_non_finite: bool) -> Digest:
    values = array.ravel().view(array.real.dtype)  # Both parts of a complex number
    words_per_value = max(values.itemsize // 4, 1)

    def digest_chunk(start: int) -> list[int]:
        chunk = values[start // words_per_value : (start + _CHUNK_SIZE) // words_per_value]
        hashes = chunk.view(f"u{min(chunk.itemsize, 4)}").astype(np.uint32)
        hashes += _CHUNK_OFFSETS[: hashes.size]
        hashes += np.uint32(start * _INDEX_MULTIPLIER % 2**32)
        is_finite = not finds_non_finite or np.isfinite(chunk).all()
        flags = [False] * 3 if is_finite else _find_non_finite_values(chunk, np)
        return [_mix_bits(hashes).sum(dtype=np.uint32), *flags]

    starts = range(0, max(values.size * words_per_value, 1), _CHUNK_SIZE)
    # For one chunk, a thread costs more than it saves.
    results = [*pool.map(digest_chunk, starts)] if len(starts) > 1 else [digest_chunk(0)]
    total, *counts = np.sum(results, axis=0, dtype=np.uint64).tolist()
    return Digest(total % 2**32, *map(bool, counts))


@jax.jit
def _compute_digest_on_device(array: jax.Array) -> list[jax.Array]:
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag], axis=-1)
    if array.itemsize == 1:
        words = convert_to_bytes(array)
    else:
        words = jax.lax.bitcast_convert_type(array, np.dtype(f"u{min(array.itemsize, 4)}"))
    offsets = compute_flat_indices(words.shape) * np.uint32(_INDEX_MULTIPLIER)
    checksum = _mix_bits(words.astype(jnp.uint32) + offsets).sum(dtype=jnp.uint32)
    return [checksum, *_find_non_finite_values(array, jnp)]


def _find_non_finite_values(array: Leaf, numpy: ModuleType) -> list[Leaf]:
    """Returns the three flags of a ``Digest``, computed with NumPy or ``jax.numpy``."""
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        return [False] * 3
    array = array if array.itemsize >= 4 else array.astype(np.float32)
    return [predicate(array).any() for predicate in (numpy.isnan, numpy.isposinf, numpy.isneginf)]


def _get_unsigned_dtype(dtype: np.dtype) -> np.dtype:
    return jnp.dtype(f"uint{jax.dtypes.itemsize_bits(dtype)}")


def convert_to_bytes(array: Leaf) -> Leaf:
    """Returns each element's bits as one uint8, as NumPy stores dtypes of up to 8 bits."""
    if not isinstance(array, jax.Array):
        return np.asarray(array).view(np.uint8)
    if array.dtype != bool:
        array = jax.lax.bitcast_convert_type(array, _get_unsigned_dtype(array.dtype))
    return array.astype(jnp.uint8)


def convert_from_bytes(array: Leaf, dtype: np.dtype) -> Leaf:
    if not isinstance(array, jax.Array):
        return array.view(dtype)
    return jax.lax.bitcast_convert_type(array.astype(_get_unsigned_dtype(dtype)), dtype)
