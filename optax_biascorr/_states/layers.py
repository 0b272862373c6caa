"""The state of ``map_layers``."""

from typing import NamedTuple

import jax
import optax

from .._average.context import UpdateContext
from .._trees import placement
from .._trees.paths import Tree
from .schema import CONTEXT, INNER, register_state


@register_state(
    # Serialization drops a field whose states have no arrays.
    required_fields=["layer_states"],
    layer_states=INNER._replace(has_layer_axis=True),
    shared_state=INNER,
    observe=CONTEXT,
)
class LayersState(NamedTuple):
    """State of ``map_layers``. In each inner state, the params of the others are ``None``.

    Attributes:
        layer_states: For each stack, under a key such as ``.decoder.layers``, the inner states of
            its layers. They are stacked, so every array has a leading axis for the layers.
        shared_state: The inner state of all params outside the stacks.
        observe: An outer wrapper's update context during a call, and ``None`` between calls.
    """

    layer_states: dict[str, optax.OptState]
    shared_state: optax.OptState
    observe: UpdateContext | None = None


def is_layers_state(node: Tree) -> bool:
    return isinstance(node, LayersState)


def fetch_unstacked_state(state: optax.OptState) -> optax.OptState:
    """``move_to_device``, except for a ``LayersState``, which is fetched one layer at a time."""
    return jax.tree.map(
        lambda node: node if is_layers_state(node) else placement.move_to_device(node),
        state,
        is_leaf=is_layers_state,
    )
