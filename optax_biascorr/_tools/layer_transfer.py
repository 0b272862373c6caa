"""What ``transfer`` does for ``map_layers``, whose scalars have one copy for each layer."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np

from .._states.layers import LayersState
from .._states.nodes import StateNode
from .._trees.arrays import is_subdtype
from .._trees.paths import Leaf, Path, flatten_to_dict, get_prefixes
from .param_moments import ParamMoments


def get_stack_shapes(state_nodes: list[StateNode]) -> set[tuple[str, tuple[int, ...]]]:
    """Returns the key and the layer count of each stack that has a state."""
    return {
        (path[0], np.shape(leaf)[:1])
        for node in state_nodes
        if node.is_instance(LayersState)
        for path, leaf in flatten_to_dict(node.values["layer_states"]).items()
    }


class LayerCopies:
    """``leaves``, grouped by the paths that they would have without ``map_layers``.

    A per-param leaf is a group of its own. A scalar of the inner optimizer is a group of the shared
    state's leaf and one stacked leaf for each stack.
    """

    def __init__(self, leaves: Mapping[Path, Leaf], state_nodes: list[StateNode]) -> None:
        prefixes = {node.path for node in state_nodes if node.is_instance(LayersState)}
        self._groups: dict[Path, dict[Path, Leaf]] = {}
        for path, leaf in leaves.items():
            plain_path = path
            for prefix in prefixes & get_prefixes([path]):
                key_count = 2 if path[len(prefix)] == "layer_states" else 1
                plain_path = prefix + path[len(prefix) + key_count :]
            self._groups.setdefault(plain_path, {})[path] = leaf

    def get_templates(self) -> dict[Path, Leaf]:
        """Returns each group's leaf that has no layer axis, or else its only leaf."""
        return {path: min(group.values(), key=np.ndim) for path, group in self._groups.items()}

    def merge_copies(self) -> tuple[dict[Path, Leaf], list[Path]]:
        """Returns one value for each group, and the paths of the groups that have none.

        The copies of a count give their maximum. Other copies must be equal. If they are not, no
        field of that state has a value, since its per-param arrays depend on them.
        """
        values, conflicting_states = self.get_templates(), set()
        for path, group in self._groups.items():
            if len(group) == 1:
                continue
            if not is_subdtype(template := values[path], jnp.number):
                conflicting_states.add(path[:-1])
                continue
            copies = np.concatenate([np.reshape(x, (-1, *template.shape)) for x in group.values()])
            if is_subdtype(template, jnp.integer):
                values[path] = copies.max(axis=0)
            elif not np.allclose(copies, copies[0], rtol=1e-6, atol=1e-7):
                conflicting_states.add(path[:-1])
        conflicts = [path for path in values if conflicting_states & get_prefixes([path])]
        return {path: x for path, x in values.items() if path not in conflicts}, conflicts

    def expand_values(self, values: Mapping[Path, Leaf]) -> dict[Path, Leaf]:
        """Returns each group's entry of ``values`` under the original paths of its leaves."""
        return {path: x for plain_path, x in values.items() for path in self._groups[plain_path]}


def equalize_layer_factors(
    moments: dict[Path, ParamMoments], moment_state: StateNode
) -> dict[Path, ParamMoments]:
    """Gives the layers that share an update group of ``moment_state`` their largest factors.

    Their factors differ if they have skipped different steps. Each moment is rescaled with its
    factor, so that its bias-corrected value is unchanged.
    """
    params, batch_rank = moment_state.param_leaves, len(moment_state.batch_shape)
    groups, moments = moment_state.get_groups(moment_state.factor_field, params), dict(moments)
    for name in moment_state.moment_names:
        factors = {
            path: entry.per_group[name]
            for path, entry in moments.items()
            if entry.is_from_layers and name in entry.per_group
        }
        shared_axes = {
            path: tuple(
                axis
                for axis in range(batch_rank, factor.ndim)
                if axis - batch_rank not in groups[path].lazy_axes
            )
            for path, factor in factors.items()
        }
        maxima: dict[Path, Leaf] = {}
        for path, factor in factors.items():
            maximum = factor.max(shared_axes[path], initial=0)
            maxima[groups[path].path] = np.maximum(maximum, maxima.get(groups[path].path, 0))
        for path, factor in factors.items():
            maximum = np.expand_dims(maxima[groups[path].path], shared_axes[path])
            moments[path] = moments[path].rescale_moment(name, np.where(factor > 0, maximum, 0))
    return moments
