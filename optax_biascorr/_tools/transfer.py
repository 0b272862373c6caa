"""Converting the state of a running job to another optimizer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._states import nodes, optax_states
from .._states.nodes import StateNode
from .._states.schema import Role
from .._trees.arrays import is_subdtype
from .._trees.paths import (
    Leaf,
    Path,
    Tree,
    flatten_to_dict,
    format_paths,
    get_common_prefix_length,
    replace_leaves,
)
from .layer_transfer import LayerCopies, get_stack_shapes
from .optax_adam import SourceHyperparams
from .param_moments import get_max_count, read_moments
from .write_moments import warn_about_paths, write_moments


def transfer(
    source: Tree,
    like: Tree,
    *,
    b1: Tree = None,
    b2: Tree = None,
    bias_correction_nu: bool | None = None,
) -> Tree:
    """Copies the moments and the step count into the state of another optimizer.

    Either side may be this package's or Optax's, under any wrappers. Moments are matched by their
    param's path, and new params start from zero moments. Schedules and wrappers in ``like``
    continue from the source's count. Other state, such as ``optax.ema``'s, is copied if both sides
    have it. A warning names any state that is dropped. Out of ``map_layers``, every layer continues
    from the largest count, with its bias-corrected moments unchanged.

    Args:
        source: The running job's optimizer state. It is not modified.
        like: ``new_tx.init(params)``. For this package's optimizers, its ``jax.eval_shape`` is
            enough, and saves the memory of a third state.
        b1: The b1 of the side that is Optax's, whose state does not record it; for Muon, its
            beta. If the groups of a partition differ, a tree of numbers like the params, or a
            prefix of it.
        b2: Likewise.
        bias_correction_nu: Whether AMSGrad's maximum is of corrected moments, for a side that does
            not record it: Optax's, for which the default is true, a custom chain, or a state that
            was serialized to dicts.

    Returns:
        A state with the structure, dtypes and shardings of ``like``.

    Raises:
        ValueError: If an accumulation window is partly filled, a shape differs, or the params need
            separate bias-correction factors and ``like`` was created without ``lazy``.

    Examples:
        >>> params = {"w": jnp.ones(2)}
        >>> old = optax.adamw(1e-3)
        >>> _, state = old.update(params, old.init(params), params)
        >>> state = bc.transfer(state, bc.adamw(1e-3).init(params), b1=0.9, b2=0.999)
        >>> print(bc.step_count(state))
        1
    """
    source = _unwrap_value_dicts(source, like)
    source_nodes, target_nodes = nodes.find_states(source), nodes.find_states(like)
    _check_transferable(source_nodes, target_nodes)
    hyperparams = SourceHyperparams(b1, b2, bias_correction_nu)
    moments = read_moments(source_nodes, target_nodes, hyperparams)
    source_side, target_side = _Side(source, source_nodes), _Side(like, target_nodes)
    if get_stack_shapes(source_nodes) != get_stack_shapes(target_nodes):
        source_side, target_side = (
            x._replace(merges_layers=True) for x in (source_side, target_side)
        )
    other_leaves, dropped_paths = _match_other_leaves(source_side, target_side)
    counts, dropped_counts = _match_counts(source_side, target_side, get_max_count(moments))

    state = write_moments(moments, like, hyperparams, other_leaves | counts)
    warn_about_paths(
        "State was dropped, since like has no counterpart of", dropped_paths + dropped_counts
    )
    return state


class _Side(NamedTuple):
    """The source or the target. ``merges_layers`` is set if the two have different stacks."""

    state: Tree
    nodes: list[StateNode]
    merges_layers: bool = False

    def group_copies(self, leaves: dict[Path, Leaf]) -> LayerCopies:
        return LayerCopies(leaves, self.nodes if self.merges_layers else [])

    def collect_other_leaves(self) -> dict[Path, Leaf]:
        """Returns the leaves that ``write_moments`` ignores."""
        roles = [Role.MOMENT, Role.COUNT, Role.WINDOW, Role.HYPERPARAM, Role.POSITION]
        compatible_nodes = [node for node in self.nodes if not node.incompatibility_reason]
        excluded_paths = set(nodes.collect_leaves(compatible_nodes, *roles))
        if self.merges_layers:  # The statistics of a layer's norm do not apply to another scope.
            excluded_paths.update(
                path
                for path in nodes.collect_leaves(self.nodes, Role.DIAGNOSTIC)
                if path[-1] != "total_skips"
            )
        return {
            path: x for path, x in flatten_to_dict(self.state).items() if path not in excluded_paths
        }


def _match_counts(source: _Side, target: _Side, step: Leaf) -> tuple[dict[Path, Leaf], list[Path]]:
    """Matches the counts of schedules by path. They differ from ``step`` after a restart."""
    nodes_without_moments = [node for node in source.nodes if not node.has_moments]
    counts, _ = source.group_copies(
        nodes.collect_leaves(nodes_without_moments, Role.COUNT)
    ).merge_copies()
    target_copies = target.group_copies(nodes.collect_leaves(target.nodes, Role.COUNT))
    target_paths = target_copies.get_templates().keys()
    matched_counts = {path: count for path, count in counts.items() if path in target_paths}
    dropped_paths = [
        path for path, count in counts.items() if path not in target_paths and np.any(count != step)
    ]
    return target_copies.expand_values(matched_counts), dropped_paths


def _check_transferable(source_nodes: list[StateNode], target_nodes: list[StateNode]) -> None:
    for path, position in nodes.collect_leaves(source_nodes, Role.POSITION).items():
        if microbatch_count := int(np.max(position)):
            raise ValueError(
                f"The accumulation window of source at {format_paths(path[:-1])} holds "
                f"{microbatch_count} microbatches, which would be lost. Transfer once it has ended."
            )
    source_shapes, target_shapes = (
        {node.batch_shape for node in side if node.has_moments}
        for side in (source_nodes, target_nodes)
    )
    if source_shapes and target_shapes and source_shapes != target_shapes:
        raise ValueError(
            f"source has the batch shape {max(source_shapes)}, and like has {max(target_shapes)}. "
            "Create like with jax.vmap(tx.init), or pass one batch element of source."
        )


def _match_other_leaves(source: _Side, target: _Side) -> tuple[dict[Path, Leaf], list[Path]]:
    """Returns the source's remaining leaves by their paths in ``like``, and the unmatched paths."""
    moment_states = (node for node in source.nodes + target.nodes if node.has_moments)
    param_paths = {path for node in moment_states for path in node.param_leaves}
    source_leaves, dropped_paths = source.group_copies(source.collect_other_leaves()).merge_copies()
    target_copies = target.group_copies(target.collect_other_leaves())
    target_groups = _group_by_field(target_copies.get_templates(), param_paths)
    diagnostic_leaves = source.group_copies(
        nodes.collect_leaves(source.nodes, Role.DIAGNOSTIC)
    ).get_templates()
    matched_leaves = {}
    for key, leaves in _group_by_field(source_leaves, param_paths).items():
        target_leaves, suffixes = target_groups.get(key, {}), _strip_common_prefix(leaves)
        target_paths = dict(zip(_strip_common_prefix(target_leaves), target_leaves, strict=True))
        has_same_suffixes = target_paths.keys() == set(suffixes)
        for suffix, (path, leaf) in zip(suffixes, leaves.items(), strict=True):
            if has_same_suffixes and _get_signature(leaf) == _get_signature(
                target_leaves[target_paths[suffix]]
            ):
                matched_leaves[target_paths[suffix]] = leaf
            elif path not in diagnostic_leaves:
                dropped_paths.append(path)
    return target_copies.expand_values(matched_leaves), dropped_paths


def _group_by_field(
    leaves: dict[Path, Leaf], param_paths: set[Path]
) -> dict[tuple[Path, Path], dict[Path, Leaf]]:
    """Groups ``leaves`` by field and param, ignoring wrappers."""
    groups: dict[tuple[Path, Path], dict[Path, Leaf]] = {}
    for path, leaf in leaves.items():
        # A number in a param's path is part of its name. Any other is an index in a chain.
        start = next((i for i in range(len(path)) if path[i:] in param_paths), len(path))
        field_path = tuple(
            key
            for key in path[:start]
            if not key.isdigit() and key not in optax_states.WRAPPER_FIELDS
        )
        groups.setdefault((field_path, path[start:]), {})[path] = leaf
    return groups


def _strip_common_prefix(leaves: dict[Path, Leaf]) -> list[Path]:
    start = get_common_prefix_length(*leaves) if leaves else 0
    return [path[start:] for path in leaves]


def _get_signature(leaf: Leaf) -> tuple[tuple[int, ...], str]:
    """Returns the shape and the dtype of ``leaf``, with all floating-point dtypes as one."""
    return jnp.shape(leaf), "float" if is_subdtype(leaf, jnp.floating) else str(
        jax.typeof(leaf).dtype
    )


def _unwrap_value_dicts(source: Tree, like: Tree) -> Tree:
    """Replaces each ``{"value": leaf}`` that is a serialized Flax variable wrapper by its leaf."""
    target_suffixes = {path[-2:] for path in flatten_to_dict(like)}

    def is_value_dict(node: Tree) -> bool:
        return (
            isinstance(node, dict) and list(node) == ["value"] and hasattr(node["value"], "shape")
        )

    unwrapped_leaves = {
        path: node["value"]
        for path, node in flatten_to_dict(source, is_value_dict).items()
        if is_value_dict(node) and (*path[-1:], "value") not in target_suffixes
    }
    return replace_leaves(source, unwrapped_leaves, is_value_dict)
