"""Prepares a tree for Orbax: its manifest, and arrays that the caller cannot modify."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from .._trees import checks
from .._trees.paths import Leaf, Tree
from .._trees.placement import is_offloaded
from . import formats, health, hosts, leaves
from .checksum import compute_digests, is_on_host, is_small
from .formats import Manifest


def take_snapshot(
    step: int,
    tree: Tree,
    extra: Tree,
    score: Leaf,
    *,
    is_milestone: bool,
    read_previous_manifest: Callable[[], Manifest | None],
    copy: bool,
    keys_are_file_names: bool,
) -> tuple[Manifest, dict[str, Tree]]:
    """Returns the manifest and Orbax's checkpointables. Raises if ``tree`` must not be saved."""
    if score is not None:
        score = float(checks.validate_scalar("score", score, "a number", lambda _: True))
    manifest = {"step": step, "is_milestone": is_milestone, "extra": formats.convert_to_json(extra)}
    manifest["score"] = None if score is None or math.isnan(score) else score
    entries, arrays = leaves.serialize_leaves(tree)
    if not entries:
        raise ValueError(
            f"There is nothing to save: tree is a {type(tree).__name__} with no leaves."
        )
    arrays = {index: _prepare_array(array, copy) for index, array in arrays.items()}
    digests = dict(zip(arrays, compute_digests([*arrays.values()]), strict=True))
    for index, digest in digests.items():
        entries[index]["checksum"] = digest.checksum
    manifest["leaves"] = entries
    hosts.check_processes_agree(manifest)
    digests_by_path = {entries[index]["path"]: digest for index, digest in digests.items()}
    manifest |= health.summarize_health(step, tree, digests_by_path, read_previous_manifest)

    # Orbax cannot save empty arrays or huge integers. Those, and all scalars, are read from
    # entries.
    written_leaves = {index: array for index, array in arrays.items() if array.size} | {
        index: value
        for index, entry in enumerate(entries)
        if isinstance(value := entry.get("value"), str | float)
        or (isinstance(value, int) and abs(value) < 2**63)
    }
    manifest["skeleton"] = formats.create_skeleton(tree, set(written_leaves), keys_are_file_names)
    return manifest, formats.create_checkpointables(manifest, written_leaves)


def _prepare_array(array: Leaf, copy: bool) -> Leaf:
    """With ``copy``, copies an array in host memory, of which Orbax would keep only a view.

    That view could change with a NumPy array, and would keep the next step from donating its array.
    """
    # With several processes, Orbax accepts a process-local array only as a NumPy array.
    is_process_local = jax.process_count() > 1 and getattr(array, "is_fully_addressable", True)
    if is_on_host(array) or is_small(array.size, array.sharding) or is_process_local:
        return np.array(array, copy=copy or None)
    is_on_cpu = next(iter(array.devices())).platform == "cpu"
    if copy and is_offloaded(array):
        return jax.device_put(array, array.sharding, may_alias=False)
    return jnp.copy(array) if copy and is_on_cpu else array
