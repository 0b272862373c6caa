"""A step of ``map_layers`` that updates the params and the state in place, layer by layer."""

import dataclasses

import jax
import optax
from jax import Array

from .._average.context import resolve_context
from .._states.layers import LayersState
from .._trees import masks, placement, sharding, stacks
from .._trees.paths import Tree
from .._trees.stacks import Stack
from .._wrappers.layers import LayerMapper, get_stack_key
from .update import StepOptions, take_step

type StackValues = tuple[Tree, optax.OptState]  # A stack's params and its stacked state


@dataclasses.dataclass(frozen=True)
class LayersStep:
    """The operations of one step, which its caller applies as the gradients become available."""

    mapper: LayerMapper
    params: Tree
    state: LayersState
    options: StepOptions
    all_stacks: list[Stack]

    def get_stack_values(self, stack: Stack) -> StackValues:
        state = self.state.layer_states[get_stack_key(stack)]
        return stacks.select_stack(self.params, stack), state

    def read_params(self, values: StackValues, index: Array) -> Tree:
        """Returns a copy of one layer's params, so that nothing else reads their stack."""
        return sharding.add_barrier(stacks.read_layer(values[0], index))

    def update_layer(
        self, stack: Stack, values: StackValues, index: Array, params: Tree, gradients: Tree
    ) -> StackValues:
        """Applies ``gradients`` to the layer at ``index``. ``params`` is from ``read_params``."""
        stacked_params, stacked_state = values
        state, layer_index = stacks.read_layer(stacked_state, index), stack.first_index + index
        new_params, state = take_step(
            self.mapper.inner, gradients, state, params, self.options, layer_index
        )
        changed_params = jax.tree.map(
            lambda new, old: None if new is old else new, new_params, params
        )
        stacked_params = stacks.write_layer(stacked_params, changed_params, index)
        # The kernel that writes the params may read the old state.
        stacked_params, state = sharding.add_barrier((stacked_params, state))
        return stacked_params, stacks.write_layer(stacked_state, state, index)

    def update_stack(self, stack: Stack, values: StackValues, gradients: Tree) -> StackValues:
        """Applies the stacked ``gradients`` to each layer, or zeros if they are None."""

        def update_layer(values: StackValues, index: Array, _: None) -> tuple[StackValues, None]:
            params = self.read_params(values, index)
            layer_gradients = (
                create_zero_gradients(params)
                if gradients is None
                else stacks.read_layer(gradients, index)
            )
            return self.update_layer(stack, values, index, params, layer_gradients), None

        return stacks.scan_layers(update_layer, values, None, stack.length)[0]

    def finish_step(
        self, new_values: dict[Stack, StackValues], gradients: Tree
    ) -> tuple[Tree, LayersState]:
        """Updates the params outside the stacks, and returns all new params and the new state."""
        gradients, params = (
            stacks.select_shared(tree, self.all_stacks) for tree in (gradients, self.params)
        )
        params, shared_state = take_step(
            self.mapper.inner, gradients, self.state.shared_state, params, self.options
        )
        layer_states = {}
        for stack, (stack_params, stack_state) in new_values.items():
            params = masks.combine_trees(stack_params, params)
            layer_states[get_stack_key(stack)] = stack_state
        return params, LayersState(layer_states, shared_state)


def create_zero_gradients(params: Tree) -> Tree:
    return optax.tree.zeros_like(masks.filter_leaves(params, params))


def apply_to_layers(
    mapper: LayerMapper, gradients: Tree, state: LayersState, params: Tree, options: StepOptions
) -> tuple[Tree, LayersState]:
    """``take_step`` for a ``map_layers``."""
    resolve_context(None, options.extra_args)  # An invalid weight raises here, before it is traced.
    arrays, new_state = mapper.call_compiled(_step_all, mapper, gradients, state, params, options)
    return placement.restore_sharding(
        (masks.combine_trees(arrays, params), new_state), (params, state)
    )


def _step_all(
    mapper: LayerMapper, gradients: Tree, state: LayersState, params: Tree, options: StepOptions
) -> tuple[Tree, LayersState]:
    """Returns the new params, with None for each leaf that is no array, and the new state."""
    step = LayersStep(mapper, params, state, options, mapper.find_stacks(params, state, gradients))
    new_values = {
        stack: step.update_stack(
            stack, step.get_stack_values(stack), stacks.select_stack(gradients, stack)
        )
        for stack in step.all_stacks
    }
    params, state = step.finish_step(new_values, gradients)
    return masks.filter_arrays(params), state
