"""Update groups: the subsets of a tree that are updated, or skipped, together.

Each group has its own bias-correction factors. Without ``lazy``, the whole tree is one group. With
it, each leaf is a group, or each slice along the leaf's lazy axes.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from .._trees import placement, sharding
from .._trees.arrays import cast_array, get_dtype, get_scalar_dtype
from .._trees.paths import Leaf, Path, Tree, flatten_to_dict, format_list

type Lazy = Literal["leaf", "row"] | tuple[int, ...] | None
type Axes = tuple[int, ...]

# One array for the whole tree, or one for each leaf under its group key, with the lazy axes first.
# It is not a tree like the params, because Flax would give that the params' sharding annotations.
type PerGroup = Array | dict[str, Array]

# Booleans that broadcast against a leaf, or None to update all of it without a traced select.
type UpdateMask = Leaf


def validate_lazy(lazy: Lazy) -> Lazy:
    if lazy is None or (isinstance(lazy, str) and lazy in ("leaf", "row")):
        return lazy
    if isinstance(lazy, tuple | list) and all(np.asarray(axis).dtype.kind == "i" for axis in lazy):
        return tuple(map(int, lazy))
    raise ValueError(f'lazy must be None, "leaf", "row" or a tuple of axes, got {lazy!r}.')


def _get_lazy_axes(rank: int, lazy: Lazy) -> Axes:
    if isinstance(lazy, tuple):
        return tuple(sorted({axis % rank for axis in lazy if -rank <= axis < rank}))
    return (0,) if lazy == "row" and rank > 1 else ()


def _get_other_axes(leaf: Leaf, axes: Axes) -> Axes:
    return tuple(axis for axis in range(np.ndim(leaf)) if axis not in axes)


def format_group_key(path: Path, lazy_axes: Axes = ()) -> str:
    """Returns a leaf's key, such as ``.layers.0.kernel@0``. Checkpoints store these keys."""
    while path[-1:] == ("value",):  # Serialization turns a Flax variable wrapper into a dict.
        path = path[:-1]
    escapes = {ord(character): f"%{ord(character):X}" for character in "%./@"}
    key = "." + ".".join(name.translate(escapes) for name in path)
    return f"{key}@{','.join(map(str, lazy_axes))}" if lazy_axes else key


def match_group_keys(keys: Iterable[str], paths: Iterable[Path]) -> dict[Path, tuple[str, Axes]]:
    """Returns, for each of ``paths``, its entry of ``keys`` and the lazy axes in that key."""
    entries = {}
    for key in keys:
        name, _, axes = key.partition("@")
        entries[name] = key, tuple(int(axis) for axis in axes.split(",") if axis)
    return {path: entries[format_group_key(path)] for path in paths}


def get_broadcast_shape(shape: tuple[int, ...], lazy_axes: Axes) -> tuple[int, ...]:
    """Returns the shape in which one value for each group broadcasts against ``shape``."""
    if not lazy_axes:
        return ()
    return tuple(size if axis in lazy_axes else 1 for axis, size in enumerate(shape))


def select_updated(update_mask: UpdateMask, new: Array, old: Leaf) -> Array:
    """Returns ``new`` where ``update_mask`` is true, and ``old`` elsewhere."""
    if update_mask is None or update_mask is np.True_:
        return new
    update_mask, new, old = sharding.align_shardings(update_mask, new, old)
    return jnp.where(update_mask, new, old)


def apply_mask(update_mask: UpdateMask, value: Array) -> Array:
    """Returns ``value`` where ``update_mask`` is true, and 0 elsewhere."""
    if update_mask is None or update_mask is np.True_:
        return value
    # XLA would share a constant 0 with a scan's initial zeros, and store it as an array on a GPU.
    return jnp.where(update_mask, value, cast_array(update_mask, get_dtype(value)))


@jax.jit(inline=True)
def increment_if(condition: UpdateMask, count: Array) -> Array:
    return select_updated(condition, optax.safe_increment(count), count)


class GroupLayout(NamedTuple):
    """The update groups of one tree.

    Attributes:
        leaves: The leaves of the tree.
        lazy_axes: The lazy axes of each leaf.
        keys: The group key of each leaf, or None if the tree is one group.
    """

    leaves: list[Leaf]
    lazy_axes: list[Axes]
    keys: list[str] | None

    @classmethod
    def create(cls, tree: Tree, lazy: Lazy) -> Self:
        leaves = jax.tree.leaves(tree)
        lazy_axes = [_get_lazy_axes(np.ndim(leaf), lazy) for leaf in leaves]
        # optax.tree_map_params passes a tree without leaves, and needs an array to skip a field.
        if lazy is None or not leaves:
            return cls(leaves, lazy_axes, None)
        return cls(leaves, lazy_axes, list(map(format_group_key, flatten_to_dict(tree), lazy_axes)))

    def create_zeros(self, shape: tuple[int, ...]) -> PerGroup:
        """Returns zeros of ``shape`` for each group."""
        dtype = get_scalar_dtype(self.leaves)

        def create_for_leaf(leaf: Leaf, axes: Axes) -> Array:
            if not axes:
                return jnp.zeros(shape, dtype)
            other_axes = _get_other_axes(leaf, axes)
            return placement.create_reduced_zeros(leaf, _reduce_to_groups, other_axes, shape, dtype)

        if self.keys is None:
            return jnp.zeros(shape, dtype)
        return dict(zip(self.keys, map(create_for_leaf, self.leaves, self.lazy_axes), strict=True))

    def check_factors(self, factors: PerGroup, lazy: Lazy) -> None:
        """Checks that ``factors`` has one entry, of two trailing axes, for each group."""
        if self.keys is None:
            is_matching = not isinstance(factors, Mapping | tuple)
        else:
            expected_shapes = {
                key: tuple(np.shape(leaf)[axis] for axis in axes)
                for key, leaf, axes in zip(self.keys, self.leaves, self.lazy_axes, strict=True)
            }
            is_matching = isinstance(factors, Mapping) and expected_shapes == {
                key: array.shape[:-2] for key, array in factors.items()
            }
        if not is_matching:
            actual = (
                f" They have the keys {format_list(factors)}."
                if isinstance(factors, Mapping)
                else ""
            )
            raise ValueError(
                f"The state's bias-correction factors do not match lazy={lazy!r}.{actual} If it "
                "was created with another lazy or by release 0.1.0, convert it with transfer. In "
                "shard_map, shard the factors like their slices."
            )

    def expand_to_leaves(self, per_group: Tree) -> list[Tree]:
        """Returns each leaf's entry of ``per_group``."""
        if self.keys is None:
            return [per_group] * len(self.leaves)
        return [per_group[key] for key in self.keys]

    def select_result(self, results: Tree, index: int) -> Tree:
        """Returns element ``index`` of each tuple that ``map_groups`` has returned."""
        if self.keys is None:
            return results[index]
        return {key: results[key][index] for key in self.keys}

    def map_groups(
        self, function: Callable[..., Tree], per_group: Tree, *per_leaf: list[Tree]
    ) -> Tree:
        """Calls ``function`` for each entry of ``per_group``, with its leaf's ``per_leaf`` values.

        If the tree is one group, all leaves must have equal ``per_leaf`` values.
        """
        if self.keys is None:
            return function(per_group, *(x[0] for x in per_leaf)) if self.leaves else per_group
        argument_tuples = zip(self.expand_to_leaves(per_group), *per_leaf, strict=True)
        arguments = dict(zip(self.keys, argument_tuples, strict=True))
        # Leaves without lazy axes are batched by type, since each call costs kernels.
        batches: dict[Hashable, list[str]] = {}
        for key, axes in zip(self.keys, self.lazy_axes, strict=True):
            types = tuple(map(jax.typeof, jax.tree.leaves(arguments[key])))
            batches.setdefault(key if axes else types, []).append(key)
        results: dict[str, Tree] = {}
        for keys in batches.values():
            batch_results = _call_batched(function, [arguments[key] for key in keys])
            results.update(zip(keys, batch_results, strict=True))
        return results

    def compute_update_masks(
        self, factors: PerGroup, should_update: Array | None
    ) -> list[UpdateMask]:
        """Returns each leaf's mask: ``should_update``, and with ``lazy`` a nonzero gradient."""
        if self.keys is None:
            return [should_update] * len(self.leaves)
        arguments = zip(self.leaves, self.lazy_axes, self.expand_to_leaves(factors), strict=True)
        return [
            sharding.block_if_multi_device(_find_nonzero_groups(*leaf_arguments, should_update))
            for leaf_arguments in arguments
        ]


def _reduce_to_groups(
    leaf: Array, other_axes: Axes, shape: tuple[int, ...], dtype: np.dtype
) -> Array:
    """Sums ``leaf`` over ``other_axes``, and appends axes of ``shape``."""
    sums = leaf.real.sum(other_axes, dtype)
    entry = jnp.zeros((1,) * sums.ndim + shape, dtype)
    return sums.reshape(sums.shape + (1,) * len(shape)) + entry


def _call_batched(function: Callable[..., Tree], arguments: list[tuple[Tree, ...]]) -> list[Tree]:
    if len(arguments) == 1:
        return [function(*arguments[0])]

    def call_with_vmap() -> list[Tree]:
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *arguments)
        leaves, structure = jax.tree.flatten(jax.vmap(function)(*stacked))
        rows = zip(*map(jnp.unstack, leaves), strict=True)
        return [jax.tree.unflatten(structure, row) for row in rows]

    # For slices at different offsets, the CPU backend would compile a kernel for each leaf.
    return jax.lax.platform_dependent(
        cpu=lambda: [function(*row) for row in arguments], default=call_with_vmap
    )


@jax.jit(static_argnums=1)
def _find_nonzero_groups(
    gradient: Array, lazy_axes: Axes, factors: Array, should_update: Array | None
) -> Array:
    # -0.0 equals 0, but XLA does not share it with a scan's initial zeros.
    is_nonzero = sharding.reduce_max(gradient != -0.0, _get_other_axes(gradient, lazy_axes))
    mask = sharding.psum_varying_axes(is_nonzero.astype(jnp.int32), factors) != 0
    mask = mask if should_update is None else mask & should_update
    return mask.reshape(get_broadcast_shape(gradient.shape, lazy_axes))
