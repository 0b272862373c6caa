"""Validation of arguments and pytrees. Every error is raised at trace time."""

import difflib
import math
import operator
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .arrays import format_dtype, is_low_precision, is_subdtype
from .paths import (
    Leaf,
    Tree,
    convert_key_path,
    flatten_to_dict,
    format_list,
    format_paths,
    has_same_structure,
)

type Scalar = float | jax.Array

_STRUCTURE_REMEDY = "Pass the same tree as to init, or convert the state with transfer."
_HYPERPARAM_REMEDY = "Under optax.inject_hyperparams, pass hyperparam_dtype=jnp.float32."
_OPTAX_KEYWORDS = {"value", "grad", "value_fn", "grad_fn", "obj_fn"}


def validate_scalar(
    name: str, value: object, requirement: str, is_valid: Callable[[float], bool]
) -> Scalar:
    """Returns ``value`` if it is a real scalar that is traced or satisfies ``is_valid``.

    A NumPy scalar is converted to a Python scalar, which does not promote other dtypes.
    """
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if isinstance(value, jax.Array) and jnp.iscomplexobj(value):
        raise ValueError(f"{name} must be real, got dtype {value.dtype}. {_HYPERPARAM_REMEDY}")
    if not isinstance(value, int | float | jax.Array) or jnp.ndim(value) != 0:
        raise ValueError(f"{name} must be a scalar, {requirement}, got {value!r}.")
    if not isinstance(value, jax.core.Tracer) and not is_valid(float(value)):
        raise ValueError(f"{name} must be {requirement}, got {value}.")
    return value


def validate_integer(name: str, value: Leaf, minimum: int) -> int:
    is_scalar = jax.tree_util.all_leaves([value]) and np.ndim(value) == 0
    if not is_scalar or np.asarray(value).dtype.kind not in "iu" or value < minimum:
        short_repr = reprlib.repr(value)  # It may be a whole tree, if the arguments are swapped.
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {short_repr}.")
    return operator.index(value)


def validate_non_negative(name: str, value: object) -> Scalar:
    return validate_scalar(name, value, "finite and at least 0", lambda x: 0 <= x < math.inf)


def validate_sample_weight(value: object) -> Scalar:
    return convert_to_float(validate_non_negative("weight", value))


def validate_factor(name: str, value: Leaf) -> Leaf:
    """Accepts a finite number, an array that broadcasts against the leaves, or a schedule."""
    if callable(value) or np.ndim(value) > 0:
        return value
    return validate_scalar(name, value, "finite", math.isfinite)


def require_full_precision(name: str, value: Leaf) -> Leaf:
    """Returns ``value``, or raises if it has a dtype in which 0.999 is 1 or 1e-8 is 0."""
    if is_low_precision(value):
        raise ValueError(
            f"{name} has dtype {value.dtype}, but must be a Python float or float32. "
            + _HYPERPARAM_REMEDY
        )
    return value


def convert_to_float(count: Scalar) -> Scalar:
    """Converts a Python integer to a float, since ``jit`` would limit it to the int32 range."""
    return count if isinstance(count, jax.Array) else float(count)


def check_state_type(transformation_name: str, state: Tree, is_expected_type: bool) -> None:
    if not is_expected_type:
        raise ValueError(
            f"state is a {type(state).__name__} that was not created by {transformation_name}, but "
            "by another optimizer. Call init, and copy the moments with transfer."
        )


def check_keywords(
    keywords: dict[str, Any],
    known_names: Sequence[str],
    update: Callable[..., Tree] | None = None,
    *,
    strict: bool = False,
) -> None:
    """Raises for a misspelled keyword argument, which Optax would ignore.

    Args:
        keywords: The keyword arguments of a call.
        known_names: The names that this package accepts. A scalar with a similar name is an error.
        update: A function of ``**keywords``. Keywords that it uses are allowed.
        strict: Whether every other keyword that is not one of Optax's is an error too.
    """
    unused_names = {name.lower(): name for name in known_names if name not in keywords}
    for name in sorted(keywords.keys() - {*known_names, *_OPTAX_KEYWORDS}):
        # A name with more words, such as kl_weight, is not a misspelling.
        candidates = (known for known in unused_names if known.count("_") >= name.count("_"))
        matches = difflib.get_close_matches(name.lower(), candidates, n=1, cutoff=0.75)
        value = keywords[name]
        is_numeric = is_subdtype(value, jnp.number) or is_subdtype(value, jnp.bool_)
        is_suspect = strict or (matches and is_numeric and not np.ndim(value))
        if is_suspect and not (update and _uses_keyword(update, name, keywords)):
            suggestion = f" Did you mean {unused_names[matches[0]]}=?" if matches else ""
            raise TypeError(
                f"Unexpected keyword argument {name}=; expected one of {format_list(known_names)}."
                + suggestion
            )


class _UnusableSentinel:
    """An object on which every operation raises."""

    __bool__ = __eq__ = __hash__ = None  # type: ignore[assignment]


def _uses_keyword(update: Callable[..., Tree], name: str, keywords: dict[str, Any]) -> bool:
    try:
        jax.eval_shape(lambda: update(**keywords | {name: _UnusableSentinel()}))
    except Exception:  # If the sentinel was not the cause, the real call raises the error again.
        return True
    return False


def is_broadcastable(shape: tuple[int, ...], target_shape: tuple[int, ...]) -> bool:
    """Returns whether ``shape`` broadcasts to ``target_shape`` without changing it."""
    sizes = zip(shape[::-1], target_shape[::-1], strict=False)
    return len(shape) <= len(target_shape) and all(size in (1, target) for size, target in sizes)


def check_inexact(tree: Tree, leaf_name: str) -> None:
    for key_path, leaf in jax.tree.leaves_with_path(tree):
        if not is_subdtype(leaf, jnp.inexact):
            raise ValueError(
                f"The {leaf_name} at {format_paths(convert_key_path(key_path))} is "
                f"{format_dtype(leaf)}, but must be floating-point or complex. Cast it, or exclude "
                "it with None or optax.masked."
            )


def check_same_structure(tree: Tree, expected: Tree, leaf_name: str, expected_name: str) -> None:
    if has_same_structure(tree, expected):
        return
    actual_paths, expected_paths = flatten_to_dict(tree).keys(), flatten_to_dict(expected).keys()
    if actual_paths == expected_paths:
        difference = f"{jax.tree.structure(tree)} against {jax.tree.structure(expected)}"
    else:
        missing = format_paths(*(path for path in expected_paths if path not in actual_paths))
        extra = format_paths(*(path for path in actual_paths if path not in expected_paths))
        difference = f"it lacks {missing or 'nothing'} and adds {extra or 'nothing'}"
    raise ValueError(
        f"The {leaf_name} tree has another structure than {expected_name}: {difference}. "
        + _STRUCTURE_REMEDY
    )


def check_matches_state(tree: Tree, state_tree: Tree, leaf_name: str = "gradient") -> None:
    """Checks that ``tree`` is inexact, and has the structure and shapes of ``state_tree``."""
    check_inexact(tree, leaf_name)
    check_same_structure(tree, state_tree, leaf_name, "the state")
    pairs = zip(jax.tree.leaves_with_path(tree), jax.tree.leaves(state_tree), strict=True)
    for (key_path, leaf), state_leaf in pairs:
        if np.shape(leaf) != np.shape(state_leaf):
            raise ValueError(
                f"The {leaf_name} at {format_paths(convert_key_path(key_path))} has shape "
                f"{np.shape(leaf)}, but the state has shape {np.shape(state_leaf)}. If you have "
                "added, removed or reordered slices, apply the same change with reindex."
            )
        if leaf_name == "gradient" and np.iscomplexobj(leaf) and not np.iscomplexobj(state_leaf):
            raise ValueError(
                f"The gradient at {format_paths(convert_key_path(key_path))} is "
                f"{format_dtype(leaf)}, but the state is {format_dtype(state_leaf)}. "
                + _STRUCTURE_REMEDY
            )
