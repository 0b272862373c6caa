"""The storage formats of the manifest and the arrays. ``docs/checkpoint-format.md`` has every key.

Format 2 is the user's tree in lists and dicts, as plain Orbax would save it. Format 1 is read-only:
its arrays are in a flat dict under the index of their entry, and small ones share one array.
"""

import json
import zlib
from typing import Any

import jax
import numpy as np
from etils import epath
from orbax.checkpoint import v1 as ocp

from .._states import release_0_1
from .._trees.paths import Leaf, Path, Tree, format_paths, get_prefixes
from .errors import DamageError, NewerFormatError

VERSION = 2
MOMENT_NAMES = ("mu", "nu")  # The moments whose correction factors a manifest lists as "weights"
_KEY_ESCAPES = {ord(character): f"%{ord(character):X}" for character in "%./\\"}

type Manifest = dict[str, Any]


def encode_manifest(manifest: Manifest) -> dict[str, int | str]:
    text = json.dumps({"version": VERSION, **manifest})
    return {"crc32": zlib.crc32(text.encode()), "text": text}


def decode_manifest(data: bytes) -> Manifest:
    """Verifies and parses a manifest, and converts it to the current keys and paths."""
    try:
        envelope = json.loads(data)
        is_intact = zlib.crc32(envelope["text"].encode()) == envelope["crc32"]
    except (ValueError, LookupError, TypeError, AttributeError):
        is_intact = False
    if not is_intact:
        raise DamageError("the manifest fails its checksum")
    manifest = json.loads(envelope["text"])
    if manifest["version"] > VERSION:
        raise NewerFormatError(
            f"The checkpoint has format {manifest['version']}, and this release reads up to "
            f"format {VERSION}. Upgrade optax_biascorr."
        )
    for entry in manifest["leaves"]:
        entry["path"] = tuple(entry["path"])
        if entry["dtype"].startswith(">"):
            entry["dtype"] = np.dtype(entry["dtype"]).name
    # Earlier releases dropped every key "value" as a Flax wrapper's. A wrapper's has no siblings.
    parent_paths = get_prefixes(
        {entry["path"][:-1] for entry in manifest["leaves"] if entry["path"]}
    )
    for entry in manifest["leaves"]:
        if entry["path"] in parent_paths:
            entry["path"] += ("value",)
    return _upgrade_format_1(manifest) if manifest["version"] == 1 else manifest


def convert_to_json(value: Tree, path: Path = ()) -> Tree:
    """Converts ``extra`` to JSON's types, and raises for what JSON would silently change."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [convert_to_json(item, (*path, str(index))) for index, item in enumerate(value)]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: convert_to_json(item, (*path, key)) for key, item in value.items()}
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(
        f"extra must be JSON, with strings for keys, but at {format_paths(path)} it has "
        f"{value!r:.80}."
    )


def create_skeleton(tree: Tree, written_indices: set[int], keys_are_file_names: bool) -> Tree:
    """Returns ``tree`` in lists and dicts, with each written leaf's index, and None for others."""
    leaf_count = len(jax.tree.leaves(tree))
    # Orbax joins keys with dots, so the key "a.b" would collide with "b" inside "a".
    joined_keys = {
        jax.tree_util.keystr(path, simple=True, separator=".").rstrip("/")
        for path, _ in jax.tree.leaves_with_path(tree)
    }
    escapes = _KEY_ESCAPES if keys_are_file_names or len(joined_keys) < leaf_count else {}
    indices = iter(range(leaf_count))

    def convert_node(node: Tree) -> Tree:
        children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
        if children and children[0][1] is node:
            return index if (index := next(indices)) in written_indices else None
        if all(isinstance(key, jax.tree_util.SequenceKey) for (key,), _ in children):
            return [convert_node(child) for _, child in children] or None
        return {
            jax.tree_util.keystr(key_path, simple=True).translate(escapes): convert_node(child)
            for key_path, child in children
        }

    return convert_node(tree)


def create_checkpointables(manifest: Manifest, arrays: dict[int, Leaf]) -> dict[str, Tree]:
    """Returns the argument for Orbax's ``save_checkpointables``."""
    skeleton = manifest["skeleton"]
    state = {"state": jax.tree.map(arrays.get, skeleton)} if jax.tree.leaves(skeleton) else {}
    return state | {"manifest": encode_manifest(manifest)}


def load_arrays(
    path: epath.Path, manifest: Manifest, templates: dict[int, Leaf]
) -> dict[int, Leaf]:
    """Loads the arrays at the entry indices of ``templates``, each like its template."""
    load_format = _load_format_1 if manifest["version"] == 1 else _load_format_2
    return load_format(path, manifest, templates)


def _load_format_2(
    path: epath.Path, manifest: Manifest, templates: dict[int, Leaf]
) -> dict[int, Leaf]:
    request = jax.tree.map(
        lambda index: templates.get(index, ocp.PLACEHOLDER), manifest["skeleton"]
    )
    loaded = ocp.load_checkpointables(path, {"state": request})["state"]
    arrays: dict[int, Leaf] = {}
    jax.tree.map(arrays.__setitem__, manifest["skeleton"], loaded)
    # Release 0.2.0 computed a big-endian array's checksum before Orbax swapped its bytes.
    return {
        index: arrays[index] if template.dtype.isnative else arrays[index].astype(template.dtype)
        for index, template in templates.items()
    }


def _load_format_1(
    path: epath.Path, manifest: Manifest, templates: dict[int, Leaf]
) -> dict[int, Leaf]:
    request = {
        str(index): templates.get(index, ocp.PLACEHOLDER)
        for index, entry in enumerate(manifest["leaves"])
        if "stored" in entry and "offset" not in entry
    }
    loaded = ocp.load_checkpointables(path, {"arrays": request | {"small": np.ndarray}})["arrays"]

    def extract_array(index: int, template: Leaf) -> Leaf:
        if (start := manifest["leaves"][index].get("offset")) is None:
            return loaded[str(index)]
        data = loaded["small"][start : start + template.size * template.dtype.itemsize]
        return data.copy().view(template.dtype).reshape(template.shape)

    return {index: extract_array(index, template) for index, template in templates.items()}


def _upgrade_format_1(manifest: Manifest) -> Manifest:
    """Adds the keys of format 2. Format 1 saved only finite moments, and no other health data."""
    entries = manifest["leaves"]
    renamed_paths = release_0_1.get_renamed_paths({x["path"]: tuple(x["shape"]) for x in entries})
    for entry in entries:
        entry["path"] = renamed_paths.get(entry["path"], entry["path"])
    return manifest | {"has_optimizer": True, "score": None, "nan_at": [], "skips": 0}
