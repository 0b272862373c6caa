"""Leaf paths that are independent of the container types, and their formatting in messages."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax

type Tree = Any  # Any pytree
type Leaf = Any  # A JAX or NumPy array, a Python number, or an abstract array
type Path = tuple[str, ...]

_WRAPPED_VALUE_KEY = jax.tree_util.GetAttrKey("value")


def convert_key_path(key_path: jax.tree_util.KeyPath) -> Path:
    """Converts a JAX key path to strings, so that a dict and a dataclass have the same paths."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in key_path)


@functools.cache
def _is_variable_wrapper(node_type: type) -> bool:
    """Returns whether ``node_type`` derives from Flax's ``Variable`` or ``AxisMetadata``."""
    bases = (base for base in node_type.__mro__ if base.__module__.startswith("flax."))
    return any(base.__name__ in ("Variable", "AxisMetadata") for base in bases)


def flatten_to_dict(tree: Tree, is_leaf: Callable[[Tree], bool] | None = None) -> dict[Path, Leaf]:
    """Returns the leaves by path, in flattening order. A Flax variable wrapper adds no key."""
    leaves, wrapped_key_paths = {}, set()

    def visit_node(key_path: jax.tree_util.KeyPath, node: Tree) -> bool:
        if _is_variable_wrapper(type(node)):  # type: ignore[arg-type]
            wrapped_key_paths.add((*key_path, _WRAPPED_VALUE_KEY))
        return is_leaf is not None and is_leaf(node)

    for key_path, leaf in jax.tree.leaves_with_path(tree, visit_node, is_leaf_takes_path=True):
        is_wrapped = wrapped_key_paths and key_path in wrapped_key_paths
        if (path := convert_key_path(key_path[:-1] if is_wrapped else key_path)) in leaves:
            raise ValueError(
                f"Two leaves have the path {format_paths(path)}, as the keys 1 and '1' would. "
                "Leaves are matched by name, so give one of them another key."
            )
        leaves[path] = leaf
    return leaves


def replace_leaves(
    tree: Tree, new_leaves: Mapping[Path, Leaf], is_leaf: Callable[[Tree], bool] | None = None
) -> Tree:
    """Returns ``tree`` with the leaves at the paths of ``new_leaves`` replaced."""
    leaves = [new_leaves.get(path, leaf) for path, leaf in flatten_to_dict(tree, is_leaf).items()]
    return jax.tree.unflatten(jax.tree.structure(tree, is_leaf), leaves)


def has_same_structure(tree: Tree, other: Tree) -> bool:
    return jax.tree.structure(tree) == jax.tree.structure(other)  # type: ignore[operator]


def prefix_paths(prefix: Path, leaves: Mapping[Path, Leaf]) -> dict[Path, Leaf]:
    return {(*prefix, *path): leaf for path, leaf in leaves.items()}


def get_prefixes(paths: Iterable[Path]) -> set[Path]:
    return {path[:length] for path in paths for length in range(len(path) + 1)}


def get_suffixes(path: Path) -> list[Path]:
    """Returns the suffixes of ``path``, longest first. A moment's path ends in its param's path."""
    return [path[start:] for start in range(len(path) + 1)]


def get_common_prefix_length(*paths: Path) -> int:
    columns = enumerate(zip(*paths, strict=False))
    mismatches = (index for index, keys in columns if len(set(keys)) > 1)
    return next(mismatches, min(map(len, paths)))


def get_prefix_entry(entries: Mapping[Path, Leaf], path: Path, argument_name: str) -> Leaf:
    """Returns the entry of a flattened prefix tree that applies to the param at ``path``."""
    for length in range(len(path), -1, -1):
        if path[:length] in entries:
            return entries[path[:length]]
    raise ValueError(
        f"{argument_name} has no entry for the parameter at {format_paths(path)}: it has "
        f"{format_paths(*entries)}. Pass a tree like the params, or a prefix of it."
    )


def format_paths(*paths: Path) -> str:
    return format_list("".join(f"[{key!r}]" for key in path) or "the root" for path in paths)


def format_list(items: Iterable[str], separator: str = ", ", max_count: int = 20) -> str:
    items = list(items)
    remainder = [f"and {len(items) - max_count} more"] if len(items) > max_count else []
    return separator.join(items[:max_count] + remainder)


def convert_subtree_name(name: Hashable | Sequence[Hashable]) -> Path:
    """Converts a key, or a sequence of keys, to a path."""
    return tuple(map(str, name if isinstance(name, tuple | list) else (name,)))
