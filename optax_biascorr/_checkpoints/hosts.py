"""Collective operations for several JAX processes, all of which must make the same calls."""

import json
import zlib
from collections.abc import Callable

import jax
import numpy as np
from jax.experimental import multihost_utils

from .._trees.paths import format_list, format_paths
from .formats import Manifest


def all_reduce_max(value: int) -> int:
    """Returns the largest ``value`` of any process."""
    if jax.process_count() == 1:
        return value
    return int(multihost_utils.process_allgather(np.int32(value)).max())


def run_on_primary_process[T](function: Callable[[], T]) -> T:
    """Calls ``function`` in process 0, and broadcasts its JSON result or its error."""
    if jax.process_count() == 1:
        return function()
    multihost_utils.sync_global_devices("optax_biascorr")  # The others may still be reading.
    message, local_error = "", None
    if jax.process_index() == 0:
        try:
            message = json.dumps({"result": function()})
        except Exception as error:
            message, local_error = json.dumps({"failure": repr(error)}), error
    data = np.frombuffer(message.encode().ljust(all_reduce_max(len(message))), np.uint8)
    outcome = json.loads(multihost_utils.broadcast_one_to_all(data).astype(np.uint8).tobytes())
    if "failure" in outcome:
        raise local_error or OSError(f"Process 0 failed: {outcome['failure']}")
    return outcome["result"]


def check_processes_agree(manifest: Manifest) -> None:
    """Raises for values that differ between processes, since Orbax saves only process 0's."""
    if jax.process_count() == 1:
        return
    values = {format_paths(entry["path"]): entry for entry in manifest["leaves"]}
    values |= {name: manifest[name] for name in ("step", "extra", "score")}
    hashes = np.zeros(all_reduce_max(len(values)), np.uint32)
    hashes[: len(values)] = [
        zlib.crc32(json.dumps(x, sort_keys=True).encode()) for x in values.values()
    ]
    mismatches = (multihost_utils.process_allgather(hashes) != hashes).any(axis=0)
    if mismatches.any():
        names = format_list(
            name for name, differs in zip(values, mismatches, strict=False) if differs
        )
        raise ValueError(
            f"Step {manifest['step']} was not saved: the processes differ in {names}, and all "
            "would restore the value of process 0. Save every process's value, gathered with "
            "jax.experimental.multihost_utils.process_allgather, and let each select its own."
        )
