"""Migration of release 0.1.0's per-group fields, from tuples in leaf order to dicts by key."""

from collections.abc import Mapping

from .._average.groups import format_group_key
from .._trees.paths import Leaf, Path, format_paths, get_common_prefix_length
from .nodes import StateNode

_ENTRY_RANKS = {"moment_weights": 2, "nu_age": 1}  # The trailing axes of one group's entry


def _is_indexed_entry(path: Path) -> bool:
    return len(path) > 1 and path[-2] in _ENTRY_RANKS and path[-1].isdigit()


def _format_current_key(field_name: str, param_path: Path, rank: int) -> str:
    """Returns the group key for a param whose array in ``field_name`` has ``rank`` axes."""
    return format_group_key(param_path, (0,) if rank > _ENTRY_RANKS[field_name] else ())


def get_renamed_paths(shapes: Mapping[Path, tuple[int, ...]]) -> dict[Path, Path]:
    """Maps each indexed path to its current one. ``shapes`` has every leaf, in saved order."""
    params_by_state: dict[Path, list[Path]] = {
        path[:-2]: [] for path in shapes if path[-2:] == ("moment_weights", "0")
    }
    for path in shapes:
        for index, key in enumerate(path):
            if key == "mu" and path[:index] in params_by_state:
                params_by_state[path[:index]].append(path[index + 1 :])
    renamed_paths = {}
    for path in filter(_is_indexed_entry, shapes if params_by_state else []):
        state_path = max(params_by_state, key=lambda other: get_common_prefix_length(other, path))
        rank = len(shapes[path]) - len(shapes[(*state_path, "count")])
        param_path = params_by_state[state_path][int(path[-1])]
        renamed_paths[path] = (*path[:-1], _format_current_key(path[-2], param_path, rank))
    return renamed_paths


def upgrade_group_keys(
    node: StateNode, field_name: str, moment_state: StateNode, target_params: dict[Path, Leaf]
) -> StateNode:
    """Returns ``node`` with group keys in ``field_name``, if release 0.1.0 created it."""
    entries = {(field_name, *path): leaf for path, leaf in node.get_leaves(field_name).items()}
    if not any(map(_is_indexed_entry, entries)):
        return node
    param_paths = list(moment_state.param_leaves)
    if not isinstance(node.values[field_name], tuple):
        # Serialization has turned the containers into dicts, which lose the order of the leaves.
        if missing_paths := [path for path in param_paths if path not in target_params]:
            raise ValueError(
                "source has release 0.1.0's lazy correction factors, which are in the order of the "
                f"params, and like lacks {format_paths(*missing_paths)}. Transfer it to the same "
                "model first."
            )
        param_paths = list(filter(set(param_paths).__contains__, target_params))
    batch_rank = len(moment_state.batch_shape)
    entries_by_key = {
        _format_current_key(field_name, param_paths[int(index)], leaf.ndim - batch_rank): leaf
        for (_, index), leaf in entries.items()
    }
    return node._replace(values={field_name: entries_by_key})
