"""The gradient program, evaluated with a consumer for each gradient."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, primitives

from ..._trees import sharding, stacks
from ..._trees.arrays import is_subdtype
from ..._trees.paths import Leaf, Tree
from . import analysis, equations


class GradientConsumer(NamedTuple):
    """Folds one param's gradient into a buffer of the same shape.

    Attributes:
        buffer: The value before the gradient is folded in.
        update: Maps ``(buffer, gradient, slice_index)`` to the new buffer. If a scan produces the
            gradient, it is called inside that scan, with one layer's slice of both arrays.
        slice_index: Which slice of the whole leaf ``buffer`` is; 0 for the whole leaf.
    """

    buffer: Array
    update: Callable[[Array, Array, Leaf], Array]
    slice_index: Leaf = 0

    def consume_gradient(self, gradient: Array) -> Array:
        # A slice keeps its leading axes of size 1, or XLA would not update it in place.
        gradient = jnp.expand_dims(gradient, range(self.buffer.ndim - gradient.ndim))
        return self.update(self.buffer, gradient, self.slice_index)


class GradientProgram:
    """The traced ``jax.value_and_grad`` of ``function(params, inputs) -> (value, aux)``.

    Attributes:
        function: The function that is differentiated.
        jaxpr: Maps the leaves of ``(params, inputs)`` to those of ``((value, aux), gradients)``.
        output_structure: The tree structure of that result.
    """

    def __init__(
        self, function: Callable[[Tree, Tree], tuple[Array, Tree]], params: Tree, inputs: Tree
    ) -> None:
        trace = jax.make_jaxpr(jax.value_and_grad(function, has_aux=True), return_shape=True)
        self.jaxpr, output_shapes = trace(params, inputs)
        self.function = function
        self._input_structure = jax.tree.structure((params, inputs))
        self.output_structure = jax.tree.structure(output_shapes)

    def evaluate_gradients(
        self, params: Tree, inputs: Tree, consumers: Sequence[GradientConsumer]
    ) -> tuple[tuple[Array, Tree], Tree]:
        """Returns ``((value, aux), buffers)``, given one consumer for each leaf of ``params``."""
        first_gradient_index = len(self.jaxpr.outvars) - len(consumers)
        outputs = _evaluate_jaxpr(
            self.jaxpr,
            jax.tree.leaves((params, inputs)),
            dict(enumerate(consumers, first_gradient_index)),
            is_in_scan=False,
        )
        return jax.tree.unflatten(self.output_structure, outputs)

    def find_aux_sources(self) -> Tree:
        """Returns a tree like ``aux`` whose leaves are equal where one array is returned twice."""
        sources = map(id, analysis.find_sources(self.jaxpr, self.jaxpr.outvars, ignore_layout=True))
        (_, aux_sources), _ = jax.tree.unflatten(self.output_structure, sources)
        return aux_sources

    def find_raw_keys(self, is_candidate: Callable[[Any], bool]) -> Tree:
        """Returns a tree like ``inputs``: whether a candidate leaf is used as a raw PRNG key."""
        variables = self.jaxpr.invars
        flags = [
            is_candidate(var.aval) and analysis.is_used_as_key(self.jaxpr, var) for var in variables
        ]
        return jax.tree.unflatten(self._input_structure, flags)[1]


def _evaluate_jaxpr(
    jaxpr: Jaxpr,
    arguments: Sequence[Leaf],
    consumers: Mapping[int, GradientConsumer],
    is_in_scan: bool,
) -> list[Leaf]:
    """Returns the outputs of ``jaxpr``, with a new buffer at each index in ``consumers``."""
    values = equations.Environment(jaxpr, arguments)
    # A gradient that something else reads must exist whole, so it is consumed last.
    atoms = [*(atom for equation in jaxpr.eqns for atom in equation.invars), *jaxpr.outvars]
    use_counts = collections.Counter(map(id, atoms))
    output_indices = {
        id(atom): index for index in consumers if use_counts[id(atom := jaxpr.outvars[index])] == 1
    }
    buffers: dict[int, Array] = {}
    unordered_indices: list[int] = []

    for equation in jaxpr.eqns:
        if unordered_indices and not is_in_scan:
            _order_after_buffers(equation, values, buffers, unordered_indices)
        indices = {
            position: output_indices[id(var)]
            for position, var in enumerate(equation.outvars)
            if id(var) in output_indices
        }
        outputs = _evaluate_equation(
            equation,
            values.read_values(equation.invars),
            {position: consumers[index] for position, index in indices.items()},
            is_in_scan,
        )
        values.write_outputs(equation, outputs)
        buffers.update({index: outputs[position] for position, index in indices.items()})
        unordered_indices += indices.values()

    outputs = values.read_values(jaxpr.outvars)
    for index in consumers.keys() - buffers.keys():
        buffers[index] = consumers[index].consume_gradient(outputs[index])
    return [buffers.get(index, output) for index, output in enumerate(outputs)]


def _order_after_buffers(
    equation: JaxprEqn, values: dict[Var, Leaf], buffers: dict[int, Array], indices: list[int]
) -> None:
    """Makes an operand of ``equation`` depend on the buffers at ``indices``, and clears those.

    Otherwise XLA may schedule the consumers after the backward pass, and hold every gradient.
    """
    for var in equation.invars:
        if isinstance(var, Literal) or not is_subdtype(operand := values[var], jnp.inexact):
            continue
        pending = [buffers[index] for index in indices]
        # In shard_map, a barrier makes all its operands vary along the same axes.
        if len({sharding.get_varying_axes(array) for array in [operand, *pending]}) == 1:
            values[var], pending = lax.optimization_barrier((operand, pending))
            buffers.update(zip(indices, pending, strict=True))
            indices.clear()
            return


def _evaluate_equation(
    equation: JaxprEqn,
    operands: list[Leaf],
    consumers: Mapping[int, GradientConsumer],
    is_in_scan: bool,
) -> list[Leaf]:
    """Returns the outputs of ``equation``, with a new buffer at each index in ``consumers``."""
    primitive, parameters = equation.primitive, equation.params
    if consumers and primitive is primitives.jit_p and not equations.specifies_shardings(equation):
        return _evaluate_jaxpr(parameters["jaxpr"], operands, consumers, is_in_scan)
    if consumers and primitive is primitives.scan_p and parameters["length"] > 0:
        return _evaluate_scan(equation, operands, consumers)

    return _consume_outputs(equations.bind_equation(equation, operands), consumers)


def _consume_outputs(
    outputs: Sequence[Leaf], consumers: Mapping[int, GradientConsumer]
) -> list[Leaf]:
    return [
        consumers[index].consume_gradient(output) if index in consumers else output
        for index, output in enumerate(outputs)
    ]


def _evaluate_scan(
    equation: JaxprEqn, operands: list[Leaf], consumers: Mapping[int, GradientConsumer]
) -> list[Leaf]:
    """Evaluates a scan that carries the buffers of its stacked gradients, and updates slices."""
    body, length = equation.params["jaxpr"], equation.params["length"]
    constants, initial_carry, stacked = equations.split_scan_operands(equation, operands)
    carry_count = len(initial_carry)
    stacked_consumers = {i: consumer for i, consumer in consumers.items() if i >= carry_count}
    layer_axes = {
        index: consumer.buffer.ndim - body.outvars[index].aval.ndim - 1
        for index, consumer in stacked_consumers.items()
    }

    def evaluate_layer(state: Tree, layer_index: Array, slices: Tree) -> tuple[Tree, Tree]:
        carry, buffers = state
        slice_consumers = {
            index: GradientConsumer(
                lax.dynamic_index_in_dim(
                    buffers[index], layer_index, layer_axes[index], allow_negative_indices=False
                ),
                consumer.update,
                consumer.slice_index * length + layer_index,
            )
            for index, consumer in stacked_consumers.items()
        }
        arguments = [*constants, *carry, *slices]
        outputs = _evaluate_jaxpr(body, arguments, slice_consumers, is_in_scan=True)
        buffers = {
            index: lax.dynamic_update_index_in_dim(
                buffer, outputs[index], layer_index, layer_axes[index], allow_negative_indices=False
            )
            for index, buffer in buffers.items()
        }
        other_outputs = {
            index: outputs[index]
            for index in range(carry_count, len(outputs))
            if index not in buffers
        }
        return (outputs[:carry_count], buffers), other_outputs

    initial_buffers = {index: consumer.buffer for index, consumer in stacked_consumers.items()}
    (carry, buffers), other_outputs = stacks.scan_layers(
        evaluate_layer,
        (initial_carry, initial_buffers),
        stacked,
        length,
        reverse=equation.params["reverse"],
        unroll=equation.params["unroll"],
    )
    stacked_outputs = buffers | other_outputs
    return _consume_outputs(carry, consumers) + [
        stacked_outputs[i] for i in sorted(stacked_outputs)
    ]
