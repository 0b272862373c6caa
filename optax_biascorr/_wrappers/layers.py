"""``map_layers``: an independent optimizer for each layer of a stack."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from jax import Array

from .._average.context import get_context, resolve_context
from .._average.groups import format_group_key
from .._stages.round import offset_rounding_counters
from .._states import optax_states
from .._states.layers import LayersState
from .._trees import checks, masks, placement, sharding, stacks
from .._trees.arrays import get_dtype
from .._trees.jit import JitOutsideTrace
from .._trees.paths import Tree, format_paths
from .._trees.stacks import Stack, StackNames
from . import inner_update


def map_layers(
    inner: optax.GradientTransformation, stacks: StackNames, *, offload: bool = False
) -> optax.GradientTransformationExtraArgs:
    """Gives each layer of the stacked params its own state of ``inner``, for ``fuse_update``.

    All other params share one more state. ``inner`` sees one layer at a time, without the leading
    axis and under its usual paths, with ``None`` for all other params. So whatever it reduces over,
    such as the norm for clipping, is a layer's, and a layer can skip a step on its own.

    Args:
        inner: Any Optax transformation. It receives the extra arguments of ``update``.
        stacks: A key or a tuple of keys that names a subtree of the params, or a list of such
            names. The leading axis of every array in such a subtree is its layers.
        offload: Whether ``init`` creates the state in ``pinned_host`` memory, one layer at a time.
            A step fetches one layer at a time from any state in that memory.

    Examples:
        >>> tx = bc.map_layers(bc.guard(optax.sgd(1.0), max_norm=1.0), "layers")
        >>> grads = {"layers": jnp.array([[3.0, 4.0], [0.3, 0.4]]), "head": jnp.array(2.0)}
        >>> updates, state = tx.update(grads, tx.init(grads))
        >>> print(updates["layers"].tolist(), updates["head"])  # doctest: +ELLIPSIS
        [[-0.6..., -0.8...], [-0.3..., -0.4...]] -1.0
    """
    mapper = LayerMapper(inner, stacks, offload)
    return optax.GradientTransformationExtraArgs(mapper.init, mapper)


class LayerMapper:
    """The ``update`` of ``map_layers``. A step that updates params in place reads its fields."""

    def __init__(
        self, inner: optax.GradientTransformation, stack_names: StackNames, offload: bool
    ) -> None:
        self.inner = optax.with_extra_args_support(inner)
        self.call_compiled = JitOutsideTrace()
        self._stack_paths = stacks.validate_stack_names(stack_names)
        self.offload = offload

    def init(self, params: Tree) -> LayersState:
        if not jax.tree.leaves(params):  # optax.tree_map_params passes a placeholder.
            keys = map(format_group_key, self._stack_paths)
            return LayersState(
                {key: self.inner.init(params) for key in keys}, self.inner.init(params)
            )
        all_stacks = stacks.find_stacks(params, self._stack_paths)
        shared_state = self.inner.init(stacks.select_shared(params, all_stacks))
        if optax_states.contains_state(shared_state, LayersState):
            raise ValueError(
                "inner contains another map_layers. To name several stacks, pass a list: "
                'map_layers(inner, ["encoder", "decoder"]).'
            )
        shared_state = self._place_state(placement.replicate_scalars(shared_state, params))
        init_stack = jax.jit(self._init_stack, static_argnums=0, keep_unused=True)
        layer_states = {
            get_stack_key(stack): init_stack(stack, stacks.select_stack(params, stack))
            for stack in all_stacks
        }
        return LayersState(layer_states, shared_state)

    def _init_stack(self, stack: Stack, params: Tree) -> optax.OptState:
        def init_layer(_: None, index: Array, __: None) -> tuple[None, optax.OptState]:
            state = self.inner.init(stacks.read_layer(params, index))
            return None, self._place_state(state)

        return stacks.scan_layers(init_layer, None, None, stack.length)[1]

    def _place_state(self, state: optax.OptState) -> optax.OptState:
        return placement.move_to_host(state) if self.offload else state

    def __call__(
        self, updates: Tree, state: LayersState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, LayersState]:
        resolve_context(None, extra_args)  # An invalid weight raises here, before it is traced.
        return self.call_compiled(_update_all, self, updates, state, params, extra_args)

    def find_stacks(self, params: Tree, state: LayersState, gradients: Tree = None) -> list[Stack]:
        """Returns the stacks of ``params``, after checking the other arguments against them."""
        checks.check_state_type("map_layers", state, isinstance(state, LayersState))
        all_stacks = stacks.find_stacks(params, self._stack_paths)
        checks.check_state_type(
            f"a map_layers of {format_paths(*self._stack_paths)}",
            state,
            state.layer_states.keys() == set(map(get_stack_key, all_stacks)),
        )
        for stack in all_stacks:
            stacks.check_length(stack, state.layer_states[get_stack_key(stack)], "state")
            stacks.check_length(stack, stacks.select_stack(gradients, stack), "gradient")
        return all_stacks


def get_stack_key(stack: Stack) -> str:
    """Returns the key of ``stack`` in ``LayersState.layer_states``."""
    return format_group_key(stack.path)


def _update_all(
    mapper: LayerMapper, gradients: Tree, state: LayersState, params: Tree, extra_args: Tree
) -> tuple[Tree, LayersState]:
    # A gradient may be None for every leaf of a frozen stack.
    all_stacks = mapper.find_stacks(gradients if params is None else params, state, gradients)
    context = get_context(state.observe)._replace(original_gradients=None)

    def update_inner(gradients: Tree, state: Tree, params: Tree, layer_index: Array | None) -> Tree:
        layer_context = context._replace(layer_index=layer_index)
        return inner_update.update_inner(
            mapper.inner, gradients, state, params, layer_context, extra_args, None
        )

    shared_gradients, shared_params = (
        stacks.select_shared(x, all_stacks) for x in (gradients, params)
    )
    updates, shared_state = update_inner(
        shared_gradients, placement.move_to_device(state.shared_state), shared_params, None
    )
    layer_states = {}
    for stack in all_stacks:
        key = get_stack_key(stack)
        inputs = stacks.select_stack(gradients, stack), stacks.select_stack(params, stack)
        stack_updates, layer_states[key] = _update_stack(
            update_inner, stack, inputs, state.layer_states[key]
        )
        updates = masks.combine_trees(stack_updates, updates)
    shared_state = placement.restore_sharding(shared_state, state.shared_state)
    return updates, LayersState(layer_states, shared_state, state.observe)


def _update_stack(
    update_inner: Callable[..., Tree], stack: Stack, inputs: Tree, state: optax.OptState
) -> tuple[Tree, optax.OptState]:
    """Returns the stacked updates and the new state. ``inputs`` has the gradients and params."""

    def update_layer(state: Tree, index: Array, layer_inputs: Tree) -> tuple[Tree, Tree]:
        gradients, params = layer_inputs
        layer_index = stack.first_index + index
        layer_state = offset_rounding_counters(stacks.read_layer(state, index), layer_index)
        updates, layer_state = update_inner(gradients, layer_state, params, layer_index)
        layer_state = offset_rounding_counters(layer_state, -layer_index)
        # The kernel that computes the updates may read the old state.
        updates, layer_state = sharding.add_barrier((updates, layer_state))
        # Optax promotes a state to the dtype of the gradients, which a carry cannot follow.
        promoted_leaves = jax.tree.map(
            lambda new, old: (
                None if get_dtype(new) == old.dtype else placement.restore_memory_kind(new, old)
            ),
            layer_state,
            state,
        )
        return stacks.write_layer(state, layer_state, index), (updates, promoted_leaves)

    state, (updates, promoted_leaves) = stacks.scan_layers(
        update_layer, state, inputs, stack.length
    )
    return updates, masks.combine_trees(promoted_leaves, state)
