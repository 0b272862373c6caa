"""Creating state with its params' sharding, and preserving shardings and memory kinds."""

from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .arrays import get_dtype, is_array, is_subdtype
from .paths import (
    Leaf,
    Path,
    Tree,
    flatten_to_dict,
    get_suffixes,
    has_same_structure,
    replace_leaves,
)
from .sharding import block_if_multi_device, get_explicit_sharding, is_concrete, reshard_like


def create_zeros(params: Tree, select_dtype: Callable[[Leaf], np.dtype], zero: float = 0) -> Tree:
    """Returns ``zero``, 0 or -0.0, in the shapes and shardings of ``params``, also in ``jit``."""

    def create_leaf(param: Leaf) -> jax.Array:
        dtype = select_dtype(param)
        if isinstance(param, jax.core.Tracer):
            param = move_to_device(param)
            first, second = (jnp.full_like(param, zero, dtype) for _ in range(2))
            # Automatic sharding follows data dependencies, so the zeros must depend on the param.
            return jnp.where(jnp.isnan(param), first, second)
        if is_offloaded(param):
            return jax.device_put(
                np.broadcast_to(np.array(zero, dtype), param.shape), param.sharding
            )
        return jnp.full_like(param, zero, dtype)

    return jax.tree.map(create_leaf, params)


def create_reduced_zeros(
    param: Leaf, reduce: Callable[..., jax.Array], *options: Hashable
) -> jax.Array:
    """Returns zeros of the type and sharding of ``reduce(param, *options)``, without running it."""
    param = param if is_array(param) else jnp.zeros_like(param)
    return block_if_multi_device(_create_reduced_zeros(param, reduce, options))


@jax.jit(static_argnums=(1, 2), keep_unused=True)  # The param determines the device.
def _create_reduced_zeros(
    param: jax.Array, reduce: Callable[..., jax.Array], options: tuple
) -> jax.Array:
    return create_zeros(reduce(lax.stop_gradient(move_to_device(param)), *options), get_dtype)


def replicate_scalars(state: Tree, params: Tree) -> Tree:
    """Replicates the uncommitted arrays of ``state`` over the devices of ``params``."""
    shardings = (get_sharding(leaf) for leaf in jax.tree.leaves(params) if is_concrete(leaf))
    sharding = next(filter(None, shardings), None)
    if isinstance(sharding, jax.NamedSharding):
        sharding = jax.NamedSharding(sharding.mesh, jax.P())
    elif sharding is None or len(sharding.device_set) > 1:
        return state
    return jax.tree.map(
        lambda x: jax.device_put(x, sharding) if is_concrete(x) and not x.committed else x, state
    )


def get_sharding(leaf: Leaf) -> jax.sharding.Sharding | None:
    """Returns the sharding that a concrete or abstract ``leaf`` is committed to, if any."""
    if isinstance(leaf, jax.Array):
        return leaf.sharding if leaf.committed else None
    sharding = getattr(leaf, "sharding", None)
    if isinstance(sharding, jax.NamedSharding) and isinstance(
        sharding.mesh, jax.sharding.AbstractMesh
    ):
        # jax.eval_shape keeps the axes of the current mesh, but not its devices.
        mesh = jax.sharding.get_mesh()
        sharding = None if mesh.empty else jax.NamedSharding(mesh, sharding.spec)
    if isinstance(leaf, jax.ShapeDtypeStruct) and _has_host_type(leaf.update(dtype=bool)):
        # jax.eval_shape records the memory kind in the type, and not in the sharding.
        return (sharding or _get_default_sharding()).with_memory_kind("pinned_host")
    return sharding


def _get_default_sharding() -> jax.sharding.Sharding:
    """Returns the sharding of a new array: replicated on the current mesh, or on one device."""
    return jnp.zeros(()).sharding


def _has_host_type(leaf: Leaf) -> bool:
    return jax.typeof(leaf).memory_space is jax.memory.Space.Host


def is_offloaded(leaf: Leaf) -> bool:
    return isinstance(leaf, jax.Array) and _has_host_type(leaf)


def move_to_device(tree: Tree) -> Tree:
    """Copies the offloaded arrays of ``tree`` from host memory to device memory."""
    device = jax.memory.Space.Device
    return jax.tree.map(lambda x: jax.device_put(x, device) if is_offloaded(x) else x, tree)


def move_to_host(tree: Tree) -> Tree:
    return jax.device_put(tree, jax.memory.Space.Host)


def restore_memory_kind(leaf: Leaf, original: Leaf) -> Leaf:
    """Offloads ``leaf`` to host memory if ``original`` is offloaded."""
    return move_to_host(leaf) if is_offloaded(original) and not is_offloaded(leaf) else leaf


def restore_sharding(tree: Tree, original: Tree) -> Tree:
    """Gives each array of ``tree`` the sharding and memory kind that it has in ``original``.

    Under ``jit``, an automatic sharding is unknown, and is left to the compiler.
    """

    def restore_leaf(new: Leaf, old: Leaf) -> Leaf:
        if new is old or not isinstance(old, jax.Array):
            return new
        if is_concrete(old) and is_concrete(new):
            has_moved = old.committed and new.sharding != old.sharding
            return block_if_multi_device(jax.device_put(new, old.sharding)) if has_moved else new
        if get_explicit_sharding(new) or get_explicit_sharding(old):
            old_spec = jax.typeof(old).sharding.spec
            new = jax.reshard(new, jax.typeof(new).sharding.update(spec=old_spec))
        return restore_memory_kind(new, old)

    return (
        jax.tree.map(restore_leaf, tree, original) if has_same_structure(tree, original) else tree
    )


def shard_like_state(tree: Tree, state: Tree) -> Tree:
    """Shards each leaf of the param-shaped ``tree`` like the first array for it in ``state``."""
    state_arrays = (leaf for leaf in jax.tree.leaves(state) if isinstance(leaf, jax.Array))
    if not any(get_explicit_sharding(array) or _has_auto_sharding(array) for array in state_arrays):
        return tree
    leaves = flatten_to_dict(tree)
    references: dict[Path, Leaf] = {}
    for state_path, array in flatten_to_dict(state).items():
        path = next((suffix for suffix in get_suffixes(state_path) if suffix in leaves), None)
        if path is None or not is_subdtype(leaves[path], jnp.inexact):
            continue
        if is_subdtype(array, jnp.number) and np.shape(leaves[path]) == np.shape(array):
            references.setdefault(path, array)
    return replace_leaves(
        tree, {path: _shard_like(leaves[path], reference) for path, reference in references.items()}
    )


def _has_auto_sharding(leaf: jax.Array) -> bool:
    return isinstance(leaf, jax.core.Tracer) and bool(jax.typeof(leaf).sharding.mesh.auto_axes)


def _shard_like(leaf: Leaf, reference: jax.Array) -> jax.Array:
    leaf = reshard_like(leaf, reference)
    if not _has_auto_sharding(reference) or is_offloaded(reference):
        return leaf
    # Automatic sharding follows data dependencies. The constraint keeps the compiler from folding
    # this select until it has partitioned the program.
    replicated = jax.NamedSharding(jax.typeof(reference).sharding.mesh, jax.P())
    always_false = lax.with_sharding_constraint(jnp.array(False), replicated)
    return jnp.where(always_false, lax.stop_gradient(reference.real).astype(get_dtype(leaf)), leaf)
