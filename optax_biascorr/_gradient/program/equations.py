"""Evaluation of the equations of a jaxpr."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, primitives

from ..._trees import sharding
from ..._trees.paths import Leaf


class Environment(dict[Var, Leaf]):
    """The values of the variables of a jaxpr, starting with its constants and ``arguments``."""

    def __init__(self, jaxpr: Jaxpr, arguments: Sequence[Leaf]) -> None:
        variables, values = [*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *arguments]
        super().__init__(zip(variables, values, strict=True))

    def read_values(self, atoms: Sequence[Var | Literal]) -> list[Leaf]:
        return [atom.val if isinstance(atom, Literal) else self[atom] for atom in atoms]

    def write_outputs(self, equation: JaxprEqn, outputs: Sequence[Leaf]) -> None:
        self.update(zip(equation.outvars, outputs, strict=True))


def bind_equation(equation: JaxprEqn, operands: Sequence[Leaf]) -> list[Leaf]:
    """Returns the outputs of ``equation``. Errors and profiles refer to the user's source line."""
    primitive, source = equation.primitive, equation.source_info
    name_stack = source_info_util.current_name_stack() + source.name_stack
    with (
        source_info_util.user_context(source.traceback, name_stack=name_stack),
        equation.ctx.manager,
    ):
        result = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]


def specifies_shardings(jit_equation: JaxprEqn) -> bool:
    shardings = *jit_equation.params["in_shardings"], *jit_equation.params["out_shardings"]
    return any(isinstance(entry, jax.sharding.Sharding) for entry in shardings)


class ScanOperands(NamedTuple):
    """The operands of a scan, or the variables for them."""

    constants: Sequence[Any]
    carry: Sequence[Any]
    stacked: Sequence[Any]


def split_scan_operands(equation: JaxprEqn, operands: Sequence[Any]) -> ScanOperands:
    body = equation.params["jaxpr"]
    # The parameters that split the operands change between JAX releases, but the ranks do not.
    carry_end = _count_unstacked(equation.invars, body.invars)
    carry_start = carry_end - _count_unstacked(equation.outvars, body.outvars)
    return ScanOperands(
        operands[:carry_start], operands[carry_start:carry_end], operands[carry_end:]
    )


def _count_unstacked(outer_atoms: Sequence[Any], inner_atoms: Sequence[Any]) -> int:
    """Counts the operands or results of a scan that have the same rank as in its body."""
    pairs = zip(outer_atoms, inner_atoms, strict=True)
    return sum(outer.aval.ndim == inner.aval.ndim for outer, inner in pairs)


def evaluate_jaxpr(jaxpr: Jaxpr, arguments: Sequence[Leaf], inline: bool = False) -> list[Leaf]:
    """Returns the outputs of ``jaxpr``. With ``inline``, it expands ``jit`` and ``checkpoint``."""
    evaluate_equation = _evaluate_inline if inline else bind_equation
    values = Environment(jaxpr, arguments)
    for equation in jaxpr.eqns:
        values.write_outputs(
            equation, evaluate_equation(equation, values.read_values(equation.invars))
        )
    return values.read_values(jaxpr.outvars)


def _evaluate_inline(equation: JaxprEqn, operands: list[Leaf]) -> list[Leaf]:
    parameters = equation.params
    if equation.primitive is primitives.jit_p:
        operands = list(map(_constrain_sharding, operands, parameters["in_shardings"]))
        outputs = evaluate_jaxpr(parameters["jaxpr"], operands, inline=True)
        return list(map(_constrain_sharding, outputs, parameters["out_shardings"]))
    if equation.primitive is primitives.remat_p:
        if parameters["differentiated"]:  # Otherwise XLA would merge it with the forward pass.
            operands = sharding.add_barrier(operands)
        return evaluate_jaxpr(parameters["jaxpr"], operands, inline=True)
    return bind_equation(equation, operands)


def _constrain_sharding(array: Leaf, constraint: object) -> Leaf:
    if not isinstance(constraint, jax.NamedSharding):
        return array
    if constraint.mesh.explicit_axes:
        return jax.reshard(array, constraint)
    return lax.with_sharding_constraint(array, constraint)


def inline_calls(jaxpr: Jaxpr, arguments: Sequence[Leaf]) -> Jaxpr:
    """Returns ``jaxpr`` without calls of ``jit`` and ``checkpoint``, except within other bodies."""
    return jax.make_jaxpr(lambda *arguments: evaluate_jaxpr(jaxpr, arguments, inline=True))(
        *arguments
    )
