"""The gradient program, evaluated with each layer's update inside its backward scan."""

from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._step.layers import LayersStep, StackValues, create_zero_gradients
from ..._trees import sharding, stacks
from ..._trees.arrays import is_low_precision
from ..._trees.paths import Leaf, Tree, flatten_to_dict, replace_leaves
from ..._trees.stacks import Stack
from . import analysis, equations, stack_usage
from .gradient import GradientProgram
from .stack_usage import BackwardScan


def evaluate_fused_step(
    program: GradientProgram, params: Tree, inputs: Tree, step: LayersStep
) -> tuple[tuple[Array, Tree], Tree, Tree]:
    """Returns ``(value, aux)``, and the new params and state of ``step``.

    ``params`` are the trainable params of ``step``, with the same paths.
    """
    arguments, param_paths = jax.tree.leaves((params, inputs)), list(flatten_to_dict(params))
    stacks_by_path = {
        path: stack
        for stack in step.all_stacks
        for path in flatten_to_dict(stacks.select_stack(params, stack))
    }
    stack_usage.check_scanned_once(program.function, params, inputs, stacks_by_path)
    jaxpr = equations.inline_calls(program.jaxpr, arguments)
    scans = stack_usage.find_backward_scans(jaxpr, param_paths, stacks_by_path)

    result_count = len(jaxpr.outvars) - len(param_paths)
    gradient_atoms = dict(zip(param_paths, jaxpr.outvars[result_count:], strict=True))
    shared_atoms = {path: x for path, x in gradient_atoms.items() if path not in stacks_by_path}
    outputs = [*jaxpr.outvars[:result_count], *shared_atoms.values()]
    scan_outputs = [var for scan in scans for var in scan.equation.outvars]
    live_equations = analysis.select_live_equations(jaxpr, [*outputs, *scan_outputs])
    read_ids = set(map(id, [*outputs, *(x for eqn in live_equations for x in eqn.invars)]))

    values = equations.Environment(jaxpr, arguments)
    new_values: dict[Stack, StackValues] = {}
    for equation in live_equations:
        operands = values.read_values(equation.invars)
        if scan := next((scan for scan in scans if scan.equation is equation), None):
            results, stack_values = _evaluate_backward_scan(scan, operands, read_ids, step)
            new_values |= stack_values
        else:
            results = equations.bind_equation(equation, operands)
        values.write_outputs(equation, results)

    output_values = values.read_values(outputs)
    for stack in step.all_stacks:
        if stack not in new_values:  # It has no gradient, but decay and momentum still apply.
            # The barrier orders the update after every read of the stack.
            old_values, new_values, output_values = sharding.add_barrier(
                (step.get_stack_values(stack), new_values, output_values)
            )
            new_values[stack] = step.update_stack(stack, old_values, None)

    gradients = dict.fromkeys(flatten_to_dict(step.params))
    gradients.update(
        zip(shared_atoms, map(_drop_excess_precision, output_values[result_count:]), strict=True)
    )
    new_params, new_state = step.finish_step(new_values, replace_leaves(step.params, gradients))
    leaves = output_values[:result_count] + [None] * len(param_paths)
    result, _ = jax.tree.unflatten(program.output_structure, leaves)
    return result, new_params, new_state


def _evaluate_backward_scan(
    scan: BackwardScan, operands: list[Leaf], read_ids: Collection[int], step: LayersStep
) -> tuple[list[Leaf], dict[Stack, StackValues]]:
    """Returns the outputs of ``scan``, with None for those outside ``read_ids``, and its stacks."""
    equation = scan.equation
    constants, initial_carry, stacked = equations.split_scan_operands(equation, operands)
    carry_count = len(initial_carry)

    def evaluate_layer(state: Tree, index: Array, slices: list[Leaf]) -> tuple[Tree, Tree]:
        carry, stack_values = state
        # The body must read the params from the carry, or XLA would copy the stack.
        layers = {stack: step.read_params(values, index) for stack, values in stack_values.items()}
        params = {
            path: x for layer in layers.values() for path, x in flatten_to_dict(layer).items()
        }
        slices = [
            params[scan.input_paths[i]] if i in scan.input_paths else x
            for i, x in enumerate(slices)
        ]
        outputs = equations.evaluate_jaxpr(equation.params["jaxpr"], [*constants, *carry, *slices])

        gradients = {path: outputs[i] for path, i in scan.output_indices.items()}
        new_values = {}
        for stack, layer in layers.items():
            layer_gradients = replace_leaves(create_zero_gradients(layer), gradients)
            new_values[stack] = step.update_layer(
                stack, stack_values[stack], index, layer, layer_gradients
            )
        pairs = zip(equation.outvars[carry_count:], outputs[carry_count:], strict=True)
        stacked_outputs = [output if id(var) in read_ids else None for var, output in pairs]
        return (outputs[:carry_count], new_values), stacked_outputs

    (carry, new_values), stacked_outputs = stacks.scan_layers(
        evaluate_layer,
        (initial_carry, {stack: step.get_stack_values(stack) for stack in scan.stacks}),
        [None if i in scan.input_paths else x for i, x in enumerate(stacked)],
        equation.params["length"],
        reverse=equation.params["reverse"],
        unroll=equation.params["unroll"],
    )
    return [*carry, *stacked_outputs], new_values


def _drop_excess_precision(gradient: Array) -> Array:
    """XLA may not round a gradient that it does not store, and the step would then differ."""
    if not is_low_precision(gradient):
        return gradient
    info = jnp.finfo(gradient.dtype)
    return lax.reduce_precision(gradient, info.nexp, info.nmant)
