"""Conversion between a tree's leaves and the manifest entries and arrays of a checkpoint."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._states import nodes
from .._states.schema import SCHEMAS
from .._trees.arrays import format_dtype, is_typed_key
from .._trees.paths import (
    Leaf,
    Path,
    Tree,
    flatten_to_dict,
    format_list,
    format_paths,
    get_prefixes,
)
from .._trees.placement import get_sharding
from . import checksum

# A leaf's path, shape and dtype, and either its checksum or, for a Python scalar, its value
type Entry = dict[str, Any]

_PYTHON_SCALAR_DTYPES: dict[type, Any] = {
    bool: jnp.bool_,
    int: jnp.integer,
    float: jnp.floating,
    str: np.str_,
}
_DTYPES_STORED_AS_BYTES = {"uint2", "uint4", "float8_e4m3"}  # TensorStore lacks these dtypes.


def _is_supported_dtype(dtype: np.dtype) -> bool:
    # The characters are those of timedelta and of the real and complex long double.
    return dtype == np.bool_ or (jnp.issubdtype(dtype, jnp.number) and dtype.char not in "mgG")


def _create_entry(path: Path, leaf: Leaf) -> Entry:
    if type(leaf) in _PYTHON_SCALAR_DTYPES:
        return {"path": path, "shape": [], "dtype": type(leaf).__name__, "value": leaf}
    is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)
    is_array &= not isinstance(leaf, np.ma.MaskedArray)  # It would lose its mask.
    if not is_array or not (is_typed_key(leaf) or _is_supported_dtype(leaf.dtype)):
        raise TypeError(
            f"The leaf at {format_paths(path)} is {format_dtype(leaf)}. A checkpoint stores only "
            "numeric arrays of up to 64 bits, and Python's bool, int, float and str."
        )
    return {"path": path, "shape": list(leaf.shape), "dtype": leaf.dtype.name}


def serialize_leaves(tree: Tree) -> tuple[list[Entry], dict[int, Leaf]]:
    """Returns an entry for each leaf, and the arrays to write by the index of their entry."""
    entries, arrays = [], {}
    for index, (path, leaf) in enumerate(flatten_to_dict(tree).items()):
        entries.append(entry := _create_entry(path, leaf))
        if "value" in entry:
            continue
        if is_typed_key(leaf):
            entry["key_impl"] = str(jax.random.key_impl(leaf))
            leaf = jax.random.key_data(leaf)
        if isinstance(leaf, jax.Array) and leaf.weak_type and leaf.ndim == 0:
            entry["weak"] = True
        if not leaf.dtype.isnative:
            leaf = leaf.astype(leaf.dtype.name)
        if entry["dtype"] in _DTYPES_STORED_AS_BYTES:
            leaf = checksum.convert_to_bytes(leaf)
        entry["stored"] = {"shape": list(leaf.shape), "dtype": str(leaf.dtype)}
        arrays[index] = leaf
    return entries, arrays


def check_entries_match(
    saved_entries: dict[Path, Entry], like: Tree, step: int, *, cast: bool, is_subtree: bool
) -> None:
    """Raises unless ``like`` has the paths, shapes and dtypes of ``saved_entries``."""
    expected_entries = {
        path: _create_entry(path, leaf) for path, leaf in flatten_to_dict(like).items()
    }

    def format_entry(entry: Entry | None) -> str:
        return "nothing" if entry is None else f"{entry['dtype']}{entry['shape']}"

    def find_mismatches(cast: bool) -> list[Path]:
        common_paths = saved_entries.keys() & expected_entries.keys()
        matches = {
            x for x in common_paths if _is_compatible(saved_entries[x], expected_entries[x], cast)
        }
        return [path for path in saved_entries | expected_entries if path not in matches]

    if not (paths := find_mismatches(cast)):
        return
    lines = (
        f"{format_paths(path)}: {format_entry(saved_entries.get(path))} was saved, like has "
        + format_entry(expected_entries.get(path))
        for path in paths
    )
    remedy = "Give like the saved paths, shapes and dtypes. restore(None) shows them."
    if not find_mismatches(cast=True):
        remedy = "To give floating-point leaves the dtypes of like, pass cast=True."
    elif {node.path for node in nodes.find_states(like)} & get_prefixes(paths) or not is_subtree:
        remedy += " To change the optimizer, restore the old state and convert it with transfer."
    if not is_subtree and saved_entries.keys() - expected_entries.keys():
        remedy += " To read a subtree, such as the params, pass part=."
    raise ValueError(
        f"Checkpoint {step} does not match like:\n  " + format_list(lines, "\n  ") + f"\n{remedy}"
    )


def _is_flag_entry(entry: Entry, cast: bool) -> bool:
    """Returns whether ``entry`` is a flag of a registered state, in the dtype of any release."""
    names = {
        name
        for schema in SCHEMAS.values()
        for name, field in schema.fields.items()
        if field.is_flag
    }
    # For low-precision params, rounding_counter is a uint32 counter instead of a flag.
    dtypes = "bool", "int8", "int32", "uint32" if cast else None
    return entry["dtype"] in dtypes and bool(names & {*entry["path"][-1:]})


def _is_float_array(entry: Entry) -> bool:
    return "value" not in entry and entry["dtype"].startswith(("float", "bfloat"))


def _is_compatible(saved: Entry, expected: Entry, cast: bool) -> bool:
    if saved["shape"] != expected["shape"]:
        return False
    if saved["dtype"] != expected["dtype"]:
        is_float_cast = cast and _is_float_array(saved) and _is_float_array(expected)
        if is_float_cast or (_is_flag_entry(saved, cast) and _is_flag_entry(expected, cast)):
            return True
    if ("value" in saved) == ("value" in expected):
        return saved["dtype"] == expected["dtype"]
    # jit turns a Python scalar, such as the step of a new TrainState, into an array.
    scalar, array = (saved, expected) if "value" in saved else (expected, saved)
    category = _PYTHON_SCALAR_DTYPES[type(scalar["value"])]
    return not array["dtype"].startswith("key") and jnp.issubdtype(
        jnp.dtype(array["dtype"]), category
    )


def create_template(entry: Entry, like: Leaf = None) -> Leaf:
    """Returns the request for Orbax: an abstract array sharded like ``like``, or a NumPy array."""
    shape, dtype = tuple(entry["stored"]["shape"]), jnp.dtype(entry["stored"]["dtype"])
    sharding = get_sharding(like)
    if sharding is not None and len(sharding.device_set) > 1 and 0 not in shape:
        sharding.shard_shape(shape)  # It raises if the device count does not divide the shape.
        is_jax_dtype = dtype.isnative and dtype == jax.dtypes.canonicalize_dtype(dtype)
        if is_jax_dtype and not checksum.is_small(math.prod(shape), sharding):
            return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)
    return np.broadcast_to(np.zeros((), dtype), shape)


def check_not_truncated(entry: Entry, like: Leaf) -> None:
    """Raises for a 64-bit value that JAX would silently truncate to 32 bits."""
    if not isinstance(like, jax.Array | jax.ShapeDtypeStruct) or is_typed_key(like):
        return
    dtype = jax.dtypes.canonicalize_dtype(like.dtype)
    limits = jnp.iinfo(dtype) if type(entry.get("value")) is int else None
    if dtype != like.dtype or (limits and not limits.min <= entry["value"] <= limits.max):
        raise ValueError(
            f"{format_paths(entry['path'])} was saved as {entry['dtype']}, which JAX would "
            f"truncate to {dtype}. Enable jax_enable_x64, or give like a NumPy array or Python "
            "number there."
        )


def deserialize_leaf(entry: Entry, array: Leaf, like: Leaf) -> Leaf:
    """Returns a leaf of the type of ``like``, or NumPy's. ``array`` is None for a Python scalar."""
    if "value" in entry:
        if (
            like is None
            or type(like) in _PYTHON_SCALAR_DTYPES
            or isinstance(like, jax.ShapeDtypeStruct)
        ):
            return entry["value"]
        array = entry["value"]
    elif entry["dtype"] in _DTYPES_STORED_AS_BYTES:
        array = checksum.convert_from_bytes(array, jnp.dtype(entry["dtype"]))
    if like is None:
        return array
    if type(like) in _PYTHON_SCALAR_DTYPES:
        return array.item()
    if _is_float_array(entry) and array.dtype != like.dtype:
        array = _cast_without_overflow(entry, array, like.dtype)
    if isinstance(like, np.ndarray | np.generic):
        array = np.asarray(array, like.dtype)
        return array[()] if isinstance(like, np.generic) else array
    if "key_impl" in entry:
        key_data = jax.device_put(array, get_sharding(like))
        return jax.random.wrap_key_data(key_data, impl=entry["key_impl"])
    if entry.get("weak") and entry["dtype"] == like.dtype.name:
        # With a strong type, it would promote differently than in the saved run.
        array = np.asarray(array).item()
    else:
        array = array if isinstance(array, jax.Array) else np.asarray(array)
        array = array.astype(like.dtype, copy=False)
    # Each queued transfer would keep its host array alive.
    return jax.device_put(array, get_sharding(like)).block_until_ready()


def _cast_without_overflow(entry: Entry, array: Leaf, dtype: np.dtype) -> Leaf:
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(dtype)
    # bfloat16 has the range of float32, except for the largest values, which only masks use.
    if jnp.finfo(dtype).maxexp < jnp.finfo(array.dtype).maxexp:
        numpy = jnp if isinstance(array, jax.Array) else np
        if (numpy.isfinite(array) & ~numpy.isfinite(result)).any():
            raise OverflowError(
                f"{format_paths(entry['path'])} has values beyond the range of {dtype}. Give like "
                f"the dtype {entry['dtype']} there."
            )
    return result


def unflatten_to_dicts(leaves: dict[Path, Leaf]) -> Tree:
    """Returns nested dicts with each of ``leaves`` at its path."""
    root: Tree = {}
    for path, leaf in leaves.items():
        if not path:
            return leaf
        node = root
        for key in path[:-1]:
            node = node.setdefault(key, {})
        node[path[-1]] = leaf
    return root
