"""Operations on sharded arrays, under automatic and explicit sharding and in ``shard_map``."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .paths import Leaf, Tree

_MAX_UNROLLED_LENGTH = 32  # XLA's CPU backend unrolls a loop of up to this length.


def is_concrete(leaf: Leaf) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)


def block_if_multi_device(result: Tree) -> Tree:
    """Waits for ``result`` if it was computed eagerly on several devices.

    CPU devices deadlock when dozens of programs with collectives are in flight, one for each leaf.
    """
    leaves = jax.tree.leaves(result)
    is_multi_device = any(is_concrete(x) and len(x.sharding.device_set) > 1 for x in leaves)
    return jax.block_until_ready(result) if is_multi_device else result


def get_explicit_sharding(leaf: jax.Array) -> jax.NamedSharding | None:
    """Returns the sharding in the type of ``leaf``, or None if that type is replicated."""
    sharding = jax.typeof(leaf).sharding
    if not any(sharding.spec):
        return None
    return leaf.sharding if is_concrete(leaf) else sharding  # type: ignore[return-value]


def reshard_like(leaf: jax.Array, reference: jax.Array) -> jax.Array:
    """Gives ``leaf`` the explicit sharding of ``reference``, if that has one."""
    if (sharding := get_explicit_sharding(reference)) is None:
        return leaf
    return jax.reshard(
        leaf, sharding.with_memory_kind("device") if is_concrete(reference) else sharding
    )


def align_shardings(*leaves: Leaf) -> list[Leaf]:
    """Gives ``leaves`` of equal shape a common explicit sharding, as ``jnp.where`` requires."""
    references = {
        x.shape: x for x in leaves if isinstance(x, jax.Array) and get_explicit_sharding(x)
    }
    return [
        reshard_like(x, references[x.shape]) if np.shape(x) in references else x for x in leaves
    ]


def reshard_for_shard_map(leaf: Leaf, axes: tuple[str, ...], is_batch: bool) -> Leaf:
    """Replicates ``leaf`` along the explicit mesh ``axes``, or shards its batch axis along them."""
    explicit_axes = jax.sharding.get_abstract_mesh().explicit_axes
    if not explicit_axes:
        return leaf
    spec = [
        tuple(name for name in _get_axis_names(entry) if name not in axes)
        for entry in jax.typeof(leaf).sharding.spec
    ]
    if is_batch:
        spec[0] = tuple(name for name in axes if name in explicit_axes) + spec[0]
    return jax.reshard(leaf, jax.P(*spec))


def _get_axis_names(spec_entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (spec_entry,) if isinstance(spec_entry, str) else spec_entry or ()


def drop_indivisible_axes(
    mesh: Any, spec: Sequence[Any], shape: tuple[int, ...]
) -> tuple[Any, ...]:
    """Returns ``spec`` with None for each entry whose device count does not divide its axis."""
    return tuple(
        None if size % math.prod(mesh.shape[name] for name in _get_axis_names(entry)) else entry
        for entry, size in zip(spec, shape, strict=False)
    )


def split_batch(leaf: Array, microbatch_count: int) -> Callable[[Leaf], Array]:
    """Returns a function from an index to that microbatch, which is sharded as ``leaf`` is."""
    size, example_shape = len(leaf) // microbatch_count, leaf.shape[1:]
    shape, out_sharding = (microbatch_count, size, *example_shape), get_explicit_sharding(leaf)
    if out_sharding is not None:
        spec = drop_indivisible_axes(
            out_sharding.mesh, [None, *jax.typeof(leaf).sharding.spec], shape
        )
        out_sharding = out_sharding.update(spec=jax.P(*spec))
    elif jax.typeof(leaf).sharding.mesh.auto_axes and microbatch_count > 1:
        # After a reshape or a slice, XLA replicates the microbatch; a gather has no sharding yet.
        # Every n-th example has the right one, and a select that is never true propagates it.
        strided = leaf.reshape(size, microbatch_count, *example_shape)
        offsets = jnp.arange(size, dtype=jnp.int32)
        return lambda index: jnp.where(index < 0, strided[:, index], leaf[index * size + offsets])
    microbatches = leaf.reshape(shape, out_sharding=out_sharding)
    return lambda index: microbatches[index]


def gather_unaligned_axis(leaf: jax.Array, axis: int, block_size: int) -> jax.Array:
    """All-gathers ``axis`` if the size of its explicit shards is no multiple of ``block_size``."""
    sharding = get_explicit_sharding(leaf)
    if sharding is None or sharding.shard_shape(leaf.shape)[axis] % block_size == 0:
        return leaf
    spec = (None if index == axis else entry for index, entry in enumerate(sharding.spec))
    return jax.reshard(leaf, sharding.update(spec=jax.P(*spec)))


def get_varying_axes(leaf: Leaf, reference: Leaf = 0) -> tuple[str, ...]:
    """Returns the ``shard_map`` axes along which ``leaf`` varies and ``reference`` does not."""
    leaf_axes, reference_axes = (jax.typeof(x).manual_axis_type.varying for x in (leaf, reference))
    axes = leaf_axes - reference_axes
    return tuple(axis for axis in jax.sharding.get_abstract_mesh().axis_names if axis in axes)


def add_barrier[T](tree: T) -> T:
    """``lax.optimization_barrier`` that keeps the type of each leaf.

    One barrier would make all its operands vary along the same axes of a ``shard_map``.
    """
    leaves, structure = jax.tree.flatten(tree)
    groups: dict[Hashable, dict[int, Leaf]] = {}
    for index, leaf in enumerate(leaves):
        groups.setdefault((get_varying_axes(leaf), jax.typeof(leaf).memory_space), {})[index] = leaf
    results = {
        i: x for group in groups.values() for i, x in lax.optimization_barrier(group).items()
    }
    return jax.tree.unflatten(structure, [results[index] for index in range(len(leaves))])


def psum_varying_axes(partial_sum: jax.Array, reference: Leaf) -> jax.Array:
    """Sums ``partial_sum`` over the shards that have the same ``reference``."""
    axes = get_varying_axes(partial_sum, reference)
    return jax.lax.psum(partial_sum, axes) if axes else partial_sum


def compute_flat_indices(shape: tuple[int, ...]) -> jax.Array:
    """Returns each element's row-major index. Unlike a reshaped iota, it needs no collective."""
    indices = jnp.zeros((), jnp.uint32)
    for axis, size in enumerate(shape):
        iota_shape = tuple(size if other == axis else 1 for other in range(len(shape)))
        stride = np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        indices += jax.lax.broadcasted_iota(jnp.uint32, iota_shape, axis) * stride
    return indices


def reduce_max(x: Array, axes: tuple[int, ...]) -> Array:
    """Returns the maximum over ``axes`` of booleans or non-negative numbers."""
    return lax.platform_dependent(
        cpu=lambda: _reduce_max_on_cpu(x, axes),
        default=lambda: _reduce_max_on_accelerator(x, axes),
    )


def _reduce_max_on_accelerator(x: Array, axes: tuple[int, ...]) -> Array:
    # A GPU thread reads only 4 elements of a short row. With 4 from each quarter, the addressing
    # and the exchanges between threads cost a third as many instructions.
    if axes == (x.ndim - 1,) and x.shape[-1] in range(32, 129, 16) and x.dtype == np.float32:
        x = functools.reduce(jnp.maximum, jnp.split(x, 4, axis=-1))
    return x.max(axes, initial=np.zeros((), x.dtype))


def _reduce_max_on_cpu(x: Array, axes: tuple[int, ...]) -> Array:
    if x.dtype == np.float32:  # Its bits have the same order, and need no check for NaN.
        bits = _reduce_max_on_cpu(lax.bitcast_convert_type(x, jnp.uint32), axes)
        return lax.bitcast_convert_type(bits, jnp.float32)
    # The CPU backend vectorizes a reduction over a leading axis only if it can unroll that axis.
    if x.size and x.ndim - 1 not in axes and get_explicit_sharding(x) is None:
        for axis in axes:
            chunk_size = max(
                n for n in range(1, _MAX_UNROLLED_LENGTH + 1) if x.shape[axis] % n == 0
            )
            if 16 <= chunk_size < x.shape[axis]:
                chunks = x.reshape(*x.shape[:axis], -1, chunk_size, *x.shape[axis + 1 :])
                return _reduce_max_on_cpu(_reduce_max_on_cpu(chunks, (axis + 1,)), axes)
    return _reduce_without_temporary(x, lax.max, axes)


def sum_integers(x: Array) -> Array:
    return lax.platform_dependent(
        cpu=lambda: _reduce_without_temporary(x, lax.add, tuple(range(x.ndim))),
        default=lambda: x.sum(dtype=x.dtype),
    )


def _reduce_without_temporary(
    x: Array, combine: Callable[[Array, Array], Array], axes: tuple[int, ...]
) -> Array:
    # The CPU backend fuses a two-operand reduction with its producer, but not one of one operand.
    zero = np.zeros((), x.dtype)
    result, zeros = lax.reduce(
        [x, jnp.zeros_like(x)], [zero, zero], lambda a, b: [combine(a[0], b[0]), a[1] | b[1]], axes
    )
    return result | zeros
