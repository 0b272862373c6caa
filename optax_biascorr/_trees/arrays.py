"""Dtype queries, casts, and elementwise functions with custom derivatives."""

import functools
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from .paths import Leaf, Tree


def get_dtype(leaf: Leaf) -> np.dtype:
    """Returns the dtype that ``leaf`` has as a JAX array."""
    if isinstance(leaf, jax.Array) or getattr(leaf, "dtype", None) is jax.dtypes.float0:
        return leaf.dtype
    return jnp.result_type(leaf)


def format_dtype(leaf: object) -> str:
    """Returns the name of the dtype of ``leaf``, or of its type if it has no dtype."""
    return str(getattr(leaf, "dtype", type(leaf).__name__))


def is_subdtype(leaf: object, category: DTypeLike) -> bool:
    """Returns whether ``leaf`` is an array or number in a ``category`` like ``jnp.integer``."""
    if isinstance(leaf, int | float | complex):
        return jnp.issubdtype(type(leaf), category)
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, category)


def is_array(leaf: Leaf) -> bool:
    return isinstance(leaf, Array | np.ndarray)


def is_typed_key(leaf: Leaf) -> bool:
    return is_subdtype(leaf, jax.dtypes.prng_key)


def is_low_precision(leaf: Leaf) -> bool:
    """Returns whether ``leaf`` is floating-point with fewer than 32 bits."""
    return hasattr(leaf, "dtype") and is_subdtype(leaf, jnp.floating) and leaf.dtype.itemsize < 4


def has_low_precision_leaf(*trees: Tree) -> bool:
    return any(map(is_low_precision, jax.tree.leaves(trees)))


def get_compute_dtype(*leaves: Leaf) -> np.dtype:
    """Returns the common inexact dtype of ``leaves``, and at least float32."""
    dtypes = {
        get_dtype(leaf)
        for leaf in leaves
        if is_subdtype(leaf, jnp.inexact) and not is_low_precision(leaf)
    }
    return np.result_type(np.float32, *dtypes)


def get_scalar_dtype(tree: Tree) -> np.dtype:
    """Returns the real dtype, at least float32, that is as precise as every leaf of ``tree``."""
    return np.finfo(get_compute_dtype(*jax.tree.leaves(tree))).dtype


def upcast_tree(tree: Tree) -> Tree:
    """Casts the low-precision leaves of ``tree`` to float32."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32) if is_low_precision(x) else x, tree)


def cast_array(leaf: Leaf, dtype: DTypeLike) -> jax.Array:
    # Comparing first saves a traced operation for each leaf.
    return leaf if get_dtype(leaf) == dtype else jnp.asarray(leaf, dtype)


def cast_like(tree: Tree, like: Tree) -> Tree:
    """``optax.tree.cast_like`` that also accepts Python scalars and float0 gradients."""
    return jax.tree.map(lambda leaf, other: cast_array(leaf, get_dtype(other)), tree, like)


def divide_unless_zero(numerator: Array, denominator: Array) -> Array:
    """Returns ``numerator / denominator``, or ``numerator`` where ``denominator`` is 0."""
    return numerator / jnp.where(denominator == 0, 1, denominator)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def forbid_differentiation(tree: Tree, message: str) -> Tree:
    """Returns ``tree``. Differentiating it raises ``ValueError(message)``."""
    return tree


@forbid_differentiation.defjvp
def _raise_in_jvp(message: str, primals: Tree, tangents: Tree) -> NoReturn:
    raise ValueError(message)


@jax.custom_jvp
def keep_if_zero(old_value: Array, update: Array, new_value: Array) -> Array:
    """Returns ``new_value``, which must equal ``old_value`` wherever ``update`` is 0.

    If ``update`` is a constant 0, as for a frozen param, XLA then drops ``new_value`` altogether.
    """
    return jnp.where(update == 0, old_value, new_value)


@keep_if_zero.defjvp
def _differentiate_new_value(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> Tree:
    return keep_if_zero(*primals), tangents[2]


def square_magnitude(x: Array) -> Array:
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


@jax.custom_jvp
def compute_safe_sqrt(x: Array) -> Array:
    """Returns the square root of ``x``. Its derivative at 0 is 0 instead of infinity."""
    return jnp.sqrt(x)


@compute_safe_sqrt.defjvp
def _differentiate_safe_sqrt(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    result = compute_safe_sqrt(primals[0])
    return result, tangents[0] * jnp.where(result == 0, 0, 0.5 / jnp.where(result == 0, 1, result))
