"""Data-flow queries on a jaxpr."""

from collections.abc import Iterable, Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params, primitives

from .equations import split_scan_operands

type Atom = Var | Literal  # A literal is not hashable, so dicts and sets hold the id of an atom.

# Each of these returns its operands unchanged.
_IDENTITY_PRIMITIVES = frozenset(
    {"copy", "name", "optimization_barrier", "sharding_constraint", "stop_gradient"}
)
# NNX's transforms pass each variable through these and back, also if it is unchanged.
_LAYOUT_PRIMITIVES = frozenset({"transpose", "reshard"})


def is_copy(equation: JaxprEqn, ignore_layout: bool = False) -> bool:
    """Returns whether each output of ``equation`` is the operand at the same position."""
    name = equation.primitive.name
    if name == "reshard" and equation.invars[0].aval == equation.outvars[0].aval:
        return True
    return name in _IDENTITY_PRIMITIVES or (ignore_layout and name in _LAYOUT_PRIMITIVES)


def find_sources(jaxpr: Jaxpr, atoms: Iterable[Atom], ignore_layout: bool = False) -> list[Atom]:
    """Returns the earliest atom of ``jaxpr`` that each of ``atoms`` is an unchanged copy of."""
    sources: dict[int, Atom] = {}
    for equation in jaxpr.eqns:
        operands = [sources.get(id(atom), atom) for atom in equation.invars]
        if is_copy(equation, ignore_layout):
            sources.update(zip(map(id, equation.outvars), operands, strict=True))
        elif equation.primitive in (primitives.jit_p, primitives.scan_p):
            body = equation.params["jaxpr"]
            input_indices = {id(var): index for index, var in enumerate(body.invars)}
            for output_index, source in enumerate(find_sources(body, body.outvars, ignore_layout)):
                input_index = input_indices.get(id(source))
                if input_index is not None and _forwards_operand(
                    equation, input_index, output_index
                ):
                    sources[id(equation.outvars[output_index])] = operands[input_index]
    return [sources.get(id(atom), atom) for atom in atoms]


def _forwards_operand(equation: JaxprEqn, input_index: int, output_index: int) -> bool:
    """Returns whether an output is an operand, given that the body returns that input there."""
    if equation.primitive is not primitives.scan_p:
        return True
    # A carry that is returned anywhere else has the value of another iteration.
    _, carry, stacked = split_scan_operands(equation, range(len(equation.invars)))
    return (
        input_index == carry[output_index] if output_index < len(carry) else input_index in stacked
    )


def select_live_equations(jaxpr: Jaxpr, roots: Sequence[Atom]) -> list[JaxprEqn]:
    """Returns the equations of ``jaxpr`` that have effects, or that one of ``roots`` depends on."""
    live_ids, equations = set(map(id, roots)), []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not live_ids.isdisjoint(map(id, equation.outvars)):
            live_ids.update(map(id, equation.invars))
            equations.append(equation)
    return equations[::-1]


def is_used_as_key(jaxpr: Jaxpr, var: Var) -> bool:
    """Returns whether ``var``, or a slice or copy of it, is wrapped as a PRNG key in ``jaxpr``."""
    derived_ids = {id(var)}
    for equation in jaxpr.eqns:
        if derived_ids.isdisjoint(map(id, equation.invars)):
            continue
        if equation.primitive.name == "random_wrap":
            return True
        for body in jaxprs_in_params(equation.params):
            # Operands that a body lacks, such as the index of a cond, come first.
            for outer, inner in zip(equation.invars[::-1], body.invars[::-1], strict=False):
                if id(outer) in derived_ids and is_used_as_key(body, inner):
                    return True
        derived_ids.update(id(out) for out in equation.outvars if _has_same_layout(out, var))
    return False


def _has_same_layout(first: Any, second: Any) -> bool:
    """Returns whether two variables have the same dtype and the same last dimension."""
    return (first.aval.dtype, first.aval.shape[-1:]) == (second.aval.dtype, second.aval.shape[-1:])
