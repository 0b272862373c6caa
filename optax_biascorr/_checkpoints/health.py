"""Whether training can resume from a checkpoint, and therefore which checkpoints to keep."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._states import nodes
from .._states.nodes import StateNode
from .._states.schema import Role
from .._tools.diagnostics import compute_max_correction_factors
from .._trees.masks import is_masked
from .._trees.paths import Leaf, Path, Tree, flatten_to_dict, format_paths, get_suffixes
from . import formats
from .checksum import Digest
from .formats import Manifest

_NON_FINITE_NAMES = "nan", "inf", "-inf"  # In the order of a Digest's flags
# One consecutive skip is normal. In float16 so are more, while the loss scale halves from 2**16.
_MAX_NORMAL_SKIPS, _MAX_NORMAL_SKIPS_IN_FLOAT16 = 1, 16

type NonFiniteEntry = tuple[Path, str]  # A leaf's path, and one of _NON_FINITE_NAMES


def summarize_health(
    step: int,
    tree: Tree,
    digests: dict[Path, Digest],
    read_previous_manifest: Callable[[], Manifest | None],
) -> dict[str, Any]:
    """Returns the manifest's keys about the optimizer. Raises if the moments are not finite."""
    state_nodes = nodes.find_states(tree)
    moment_states = [node for node in state_nodes if node.has_moments]
    # One diverged batch element must not keep the others from being saved.
    moments = nodes.collect_leaves(
        [node for node in moment_states if not node.batch_shape], Role.MOMENT
    )
    if paths := [path for path in moments if path in digests and any(digests[path][1:])]:
        raise ValueError(
            f"Step {step} was not saved: the moments at {format_paths(*paths)} are not finite. "
            "Restore an earlier checkpoint, and use guard to skip non-finite gradients."
        )

    transient_leaves = nodes.collect_leaves(state_nodes, Role.WINDOW, Role.DIAGNOSTIC)
    non_finite_entries = [
        (path, name)
        for path, digest in digests.items()
        for name, is_present in zip(_NON_FINITE_NAMES, digest[1:], strict=True)
        if is_present and path not in transient_leaves
    ]
    undeclared_leaves = nodes.collect_undeclared_leaves(tree, state_nodes)
    previous_manifest = read_previous_manifest() if non_finite_entries else None
    # A dict that has only a count need not be an optimizer's state.
    has_optimizer = bool(undeclared_leaves) or any(
        not issubclass(node.state_type, Mapping) or len(node.values) > 1 for node in state_nodes
    )
    counts = nodes.collect_leaves(
        moment_states or state_nodes, Role.COUNT
    ) or nodes.collect_step_counters(state_nodes)
    factors = {
        name: _reduce_max([x]) for name, x in compute_max_correction_factors(state_nodes).items()
    }
    skip_counts = [
        node.get_scalar(name)
        for node in state_nodes
        for name, field in node.schema.fields.items()
        if field.counts_skips
    ]
    return {
        "has_optimizer": has_optimizer,
        "count": _reduce_max([*counts.values()]) if has_optimizer and counts else None,
        "weights": [factors.get(name) for name in formats.MOMENT_NAMES] if factors else None,
        "not_finite": non_finite_entries,
        "nan_at": _find_diverged_paths(
            non_finite_entries, tree, moment_states, undeclared_leaves, previous_manifest
        ),
        "skips": _reduce_max(skip_counts),
    }


def _find_diverged_paths(
    non_finite_entries: list[NonFiniteEntry],
    tree: Tree,
    moment_states: list[StateNode],
    undeclared_leaves: dict[Path, Leaf],
    previous_manifest: Manifest | None,
) -> list[Path]:
    """Returns the non-finite leaves that indicate divergence, as opposed to masks or metrics."""
    leaves = flatten_to_dict(tree)
    param_shapes = {
        path: np.shape(x) for node in moment_states for path, x in node.param_leaves.items()
    }
    all_param_paths = {
        path for node in moment_states for path in flatten_to_dict(node.param_tree, is_masked)
    }
    masked_param_paths = all_param_paths - param_shapes.keys()
    previous_entries, previously_diverged = None, set()
    if previous_manifest is not None:
        previously_diverged = set(map(tuple, previous_manifest["nan_at"]))
        if "not_finite" in previous_manifest:
            previous_entries = _get_non_finite_entries(previous_manifest)

    def has_diverged(path: Path, name: str) -> bool:
        shape = np.shape(leaves[path])
        # A metric or a mask may never have been finite, but an array that was has diverged.
        is_new = previous_entries is not None and (
            (path, name) not in previous_entries or path in previously_diverged
        )
        if shape and is_new:
            return True
        if name == "-inf":  # Attention masks contain it.
            return False
        if shape and (path in undeclared_leaves or not moment_states):  # The params are unknown.
            return True
        return any(
            param_shapes.get(x) == shape or x in masked_param_paths for x in get_suffixes(path)
        )

    return list(
        dict.fromkeys(path for path, name in non_finite_entries if has_diverged(path, name))
    )


def _get_non_finite_entries(manifest: Manifest) -> set[NonFiniteEntry]:
    """Earlier releases recorded only the diverged leaves."""
    entries = manifest.get("not_finite", [(path, "nan") for path in manifest["nan_at"]])
    return {(tuple(path), name) for path, name in entries}


def _reduce_max(arrays: list[Leaf]) -> float:
    return max((jnp.max(jnp.asarray(array)).item() for array in arrays), default=0)


def describe_problem(manifest: Manifest) -> str | None:
    """Returns why a checkpoint is unhealthy, or None if it is healthy."""
    if paths := manifest["nan_at"]:
        return f"not finite at {format_paths(*paths[:3])}{', and more' if paths[3:] else ''}"
    has_float16 = any(entry["dtype"] == "float16" for entry in manifest["leaves"])
    max_skips = _MAX_NORMAL_SKIPS_IN_FLOAT16 if has_float16 else _MAX_NORMAL_SKIPS
    return (
        f"skipped its last {manifest['skips']} gradients" if manifest["skips"] > max_skips else None
    )


def find_best_step(manifests: dict[int, Manifest]) -> int | None:
    """Returns the earliest step with the lowest score."""
    scores = [(x["score"], step) for step, x in manifests.items() if x["score"] is not None]
    return min(scores)[1] if scores else None


def select_steps_to_keep(manifests: dict[int, Manifest], keep: int) -> set[int | None]:
    """Returns the newest ``keep`` steps, the best one, and the last ones before a divergence."""
    if not (steps := sorted(manifests)):
        return set()

    def get_sort_key(step: int) -> tuple[int, bool, int]:
        return len(manifests[step]["nan_at"]), manifests[step]["skips"] > 0, -step

    kept_steps = {*steps[-keep:], find_best_step(manifests), min(steps, key=get_sort_key)}
    if manifests[steps[-1]]["skips"] > 0:
        # A checkpoint appears healthy until a gradient is skipped, so also keep one from whose
        # update count the run did advance.
        stalled_counts = {x["count"] for x in manifests.values() if x["skips"]}
        advanced_steps = [step for step in steps if manifests[step]["count"] not in stalled_counts]
        kept_steps.add(min(advanced_steps, key=get_sort_key, default=None))
    # For each leaf that is now non-finite, keep the last checkpoint in which it was finite.
    unresolved_entries = _get_non_finite_entries(manifests[steps[-1]])
    for step in reversed(steps):
        if not unresolved_entries <= (entries := _get_non_finite_entries(manifests[step])):
            kept_steps.add(step)
            unresolved_entries &= entries
    return kept_steps
