"""One interface to the storage formats of an average: full precision, bfloat16 and 8 bits."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from .._trees import placement, sharding
from .._trees.arrays import cast_array, get_compute_dtype, get_dtype, is_low_precision, upcast_tree
from .._trees.paths import Leaf, Path, Tree, flatten_to_dict
from . import blocks, rounding
from .blocks import Blocks, QuantizedArray
from .groups import Axes, UpdateMask, format_group_key, select_updated
from .rounding import RoundingKey

type StoredTree = Tree  # A tree like the params, or Blocks
type StoredLeaf = Leaf  # An array, or a QuantizedArray


def validate_dtype(
    name: str, dtype: DTypeLike | None, *, allow_int8: bool = False
) -> np.dtype | None:
    if dtype is None:
        return None
    if isinstance(dtype, jax.Array):
        raise ValueError(
            f"{name} must be a dtype, got the array {dtype}. optax.inject_hyperparams treats a "
            f'dtype as a schedule: pass it static_args=("{name}",).'
        )
    dtype = jax.dtypes.canonicalize_dtype(jnp.dtype(dtype))
    if allow_int8 and dtype == np.int8:
        return dtype
    if not jnp.issubdtype(dtype, jnp.inexact) or (dtype.itemsize < 4 and dtype != jnp.bfloat16):
        raise ValueError(
            f"{name} must be {'int8, ' if allow_int8 else ''}bfloat16, float32 or wider, got "
            f"{dtype}, whose range is too small for an average."
        )
    return dtype


def create_zeros(
    params: Tree,
    dtype: np.dtype | None = None,
    *,
    real: bool = False,
    zero: float = 0,
    lazy_axes: Iterable[Axes] = (),
    signed_format: blocks.QuantizationFormat = blocks.SIGNED,
) -> StoredTree:
    """Returns the initial value of an average.

    Args:
        params: The tree whose shapes and shardings it has.
        dtype: Its storage dtype; by default that of each param, but at least float32.
        real: Whether it is real and non-negative, also for complex params.
        zero: For floats, 0 or -0.0.
        lazy_axes: For int8, the lazy axes of each leaf.
        signed_format: For int8, the format unless ``real`` is set.
    """
    if dtype is not None and dtype == np.int8:
        format_ = blocks.UNSIGNED if real else signed_format

        def create_leaf(param: Leaf, axes: Axes) -> StoredLeaf:
            layout = blocks.choose_block_layout(param, axes)
            if layout is None or (np.iscomplexobj(param) and not real):
                return create_zeros(param, real=real)
            return blocks.create_quantized_zeros(param, format_, layout)

        return blocks.unflatten_blocks(
            params, list(map(create_leaf, jax.tree.leaves(params), lazy_axes))
        )

    def select_dtype(param: Leaf) -> np.dtype:
        leaf_dtype = get_compute_dtype(param) if dtype is None else dtype
        if real:
            return jnp.finfo(leaf_dtype).dtype
        if np.iscomplexobj(param):
            return get_compute_dtype(np.zeros((), leaf_dtype), np.complex64(0))
        return leaf_dtype

    return placement.create_zeros(params, select_dtype, zero)


def _get_blocks(stored: StoredTree) -> Blocks | None:
    """Returns ``stored`` as ``Blocks`` if it is quantized, also if it was serialized to a dict."""
    if isinstance(stored, Mapping) and "block_codes" in stored:
        return Blocks(stored["block_codes"], stored.get("block_tops"))
    return stored if isinstance(stored, Blocks) else None


def get_param_tree(stored: StoredTree) -> Tree:
    """Returns a tree of arrays with the structure and shapes of the params."""
    return stored if (quantized := _get_blocks(stored)) is None else quantized.block_codes


def flatten_stored(stored: StoredTree) -> list[StoredLeaf]:
    """Returns one entry for each param, in flattening order."""
    if (quantized := _get_blocks(stored)) is None:
        return jax.tree.leaves(stored)
    return blocks.flatten_blocks(quantized)


def flatten_by_param(stored: StoredTree) -> dict[Path, StoredLeaf]:
    return dict(zip(flatten_to_dict(get_param_tree(stored)), flatten_stored(stored), strict=True))


def unflatten_stored(stored: StoredTree, leaves: list[StoredLeaf]) -> StoredTree:
    """The inverse of ``flatten_stored``: returns ``stored`` with other ``leaves``."""
    if (quantized := _get_blocks(stored)) is None:
        return jax.tree.unflatten(jax.tree.structure(stored), leaves)
    return blocks.unflatten_blocks(quantized.block_codes, leaves) if leaves else stored


def create_key(stored: StoredTree, step_counter: Array, stream_name: str) -> RoundingKey | None:
    """Returns the key that ``store_leaf`` needs, or None if no leaf of ``stored`` is rounded."""
    is_rounded = any(get_dtype(leaf).itemsize < 4 for leaf in jax.tree.leaves(stored))
    return rounding.create_key(step_counter, stream_name) if is_rounded else None


def load_leaf(leaf: StoredLeaf) -> Array:
    """Converts ``leaf`` to an array of at least float32."""
    return blocks.dequantize_leaf(leaf) if isinstance(leaf, QuantizedArray) else upcast_tree(leaf)


def load_tree(stored: StoredTree) -> Tree:
    """Converts ``stored`` to a tree like the params, of at least float32."""
    return (
        upcast_tree(stored) if (quantized := _get_blocks(stored)) is None else quantized.as_floats()
    )


def store_leaf(
    value: Array, old: StoredLeaf, key: RoundingKey, gradient: Array, update_mask: UpdateMask
) -> StoredLeaf:
    """Converts ``value`` to the format of ``old``, and keeps ``old`` outside ``update_mask``.

    ``key`` and ``gradient`` determine the random bits for stochastic rounding.
    """
    if isinstance(old, QuantizedArray):
        random_bits = rounding.generate_random_bits(key, gradient)
        return blocks.requantize_leaf(value, old, random_bits, update_mask)
    if is_low_precision(old):
        # Rounding to nearest would lose every small change, and the average would stall.
        random_bits = rounding.generate_random_bits(key, gradient)
        value = rounding.round_to_dtype(cast_array(value, jnp.float32), random_bits, old.dtype)
    return select_updated(update_mask, cast_array(value, old.dtype), old)


def iterate_arrays(stored: StoredTree) -> Iterator[tuple[Path, Path, Array]]:
    """Yields each array's path, its param's path, and the array. All zeros encode the value 0."""
    for param_path, leaf in flatten_by_param(stored).items():
        for path, array in get_arrays_by_path(stored, param_path, leaf).items():
            yield path, param_path, array


class ScaledLeaf(NamedTuple):
    """A stored leaf times ``scale``. The product is not computed until it is stored again."""

    stored: StoredLeaf
    scale: Leaf = 1.0

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(
            self.stored.values if isinstance(self.stored, QuantizedArray) else self.stored
        )

    @property
    def is_complex(self) -> bool:
        return not isinstance(self.stored, QuantizedArray) and np.iscomplexobj(self.stored)


def convert_leaf(value: ScaledLeaf, like: StoredLeaf) -> StoredLeaf:
    """Returns a new leaf with ``value`` in the format of ``like``, rounded to nearest."""
    template = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, get_dtype(x)), like)
    return sharding.block_if_multi_device(_convert_leaf(placement.move_to_device(value), template))


@jax.jit(static_argnums=1)  # In one program, the float32 values are never stored.
def _convert_leaf(value: ScaledLeaf, like: StoredLeaf) -> StoredLeaf:
    values = load_leaf(value.stored)
    values = values * cast_array(value.scale, values.dtype)
    if isinstance(like, QuantizedArray):
        values = jnp.broadcast_to(values.real, like.values.shape)
        return blocks.quantize_leaf(values, blocks.get_format(like), blocks.get_block_layout(like))
    # Optax stores a complex nu, whose imaginary part is 0.
    return jnp.broadcast_to(values if np.iscomplexobj(like) else values.real, like.shape).astype(
        like.dtype
    )


def convert_resized_leaf(value: Array, old: StoredLeaf, lazy_axes: Axes) -> StoredLeaf:
    """Converts ``value`` to the format of ``old``, with a block layout for its own shape."""
    if not isinstance(old, QuantizedArray):
        return cast_array(value, old.dtype)
    single_block = blocks.get_block_layout(old)._replace(block_count=1)
    layout = blocks.choose_block_layout(value, lazy_axes) or single_block
    return sharding.block_if_multi_device(
        blocks.quantize_leaf(value, blocks.get_format(old), layout)
    )


def get_arrays_by_path(stored: StoredTree, param_path: Path, leaf: StoredLeaf) -> dict[Path, Leaf]:
    """Returns the arrays of one param's ``leaf``, by their paths within ``stored``."""
    if isinstance(leaf, QuantizedArray):
        return {
            ("block_codes", *param_path): leaf.values,
            ("block_tops", format_group_key(param_path)): leaf.scales,
        }
    return {param_path if _get_blocks(stored) is None else ("block_codes", *param_path): leaf}
