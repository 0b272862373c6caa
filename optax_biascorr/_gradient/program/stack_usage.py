"""How a loss and its gradient use each stack: they must reach it through one scan alone."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, NoReturn

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, primitives

from ..._trees.paths import Path, Tree, flatten_to_dict, format_paths
from ..._trees.stacks import Stack
from . import analysis, equations
from .analysis import Atom

_REMEDY = (
    "Pass the stack unchanged as the xs of one lax.scan, nn.scan or nnx.scan along axis 0, and do "
    "everything else to one layer inside the body: cast it there, and return its penalty or "
    "statistic from there. For several forward passes, concatenate their batches. Otherwise use "
    "value_and_grad and apply_gradients, which hold the whole gradient."
)


def check_scanned_once(
    function: Callable[[Tree, Tree], Tree],
    params: Tree,
    inputs: Tree,
    stacks_by_path: Mapping[Path, Stack],
) -> None:
    """Raises if ``function`` reads a stacked param other than as the ``xs`` of one scan."""
    jaxpr = jax.make_jaxpr(function)(params, inputs)
    jaxpr = equations.inline_calls(jaxpr, jax.tree.leaves((params, inputs)))
    paths_by_id = {
        id(var): path
        for path, var in zip(flatten_to_dict(params), jaxpr.invars, strict=False)
        if path in stacks_by_path
    }
    uses = [
        (equation, position)
        for equation in analysis.select_live_equations(jaxpr, jaxpr.outvars)
        if not analysis.is_copy(equation)
        for position in range(len(equation.invars))
    ]
    sources = analysis.find_sources(jaxpr, (equation.invars[index] for equation, index in uses))
    scans: dict[Stack, JaxprEqn] = {}
    for (equation, position), source in zip(uses, sources, strict=True):
        if (path := paths_by_id.get(id(source))) is None:
            continue
        if equation.primitive is not primitives.scan_p:
            _raise_usage_error(path, f"is read by {equation.primitive.name}", equation)
        if (
            position
            not in equations.split_scan_operands(equation, range(len(equation.invars))).stacked
        ):
            _raise_usage_error(path, "is read whole in every iteration of the scan", equation)
        if scans.setdefault(stacks_by_path[path], equation) is not equation:
            _raise_usage_error(path, "is in a stack that two scans read, the second", equation)


class BackwardScan(NamedTuple):
    """A scan of the gradient program that produces the gradients of ``stacks``.

    Attributes:
        equation: The scan.
        stacks: The stacks whose gradients it produces.
        input_paths: For each of its ``xs`` that is a param of those stacks, by index, the path.
        output_indices: For each such param whose gradient is not the constant 0, the output.
    """

    equation: JaxprEqn
    stacks: list[Stack]
    input_paths: dict[int, Path]
    output_indices: dict[Path, int]


def find_backward_scans(
    jaxpr: Jaxpr, param_paths: Sequence[Path], stacks_by_path: Mapping[Path, Stack]
) -> list[BackwardScan]:
    """``jaxpr`` takes the params first, and returns their gradients last."""
    producers = {id(var): equation for equation in jaxpr.eqns for var in equation.outvars}
    gradients = analysis.find_sources(jaxpr, jaxpr.outvars[len(jaxpr.outvars) - len(param_paths) :])
    scans: dict[int, BackwardScan] = {}
    for path, gradient in zip(param_paths, gradients, strict=True):
        if path not in stacks_by_path or _is_constant_zero(gradient, producers):
            continue
        equation = producers[id(gradient)]
        if equation.primitive is not primitives.scan_p:
            _raise_usage_error(
                path, f"gets its whole gradient from {equation.primitive.name}", equation
            )
        scan = scans.setdefault(id(equation), BackwardScan(equation, [], {}, {}))
        scan.stacks.extend({stacks_by_path[path]} - set(scan.stacks))
        scan.output_indices[path] = list(map(id, equation.outvars)).index(id(gradient))

    paths_by_id = dict(zip(map(id, jaxpr.invars), param_paths, strict=False))
    for scan in scans.values():
        stacked = equations.split_scan_operands(scan.equation, scan.equation.invars).stacked
        for index, source in enumerate(analysis.find_sources(jaxpr, stacked)):
            if (
                id(source) in paths_by_id
                and stacks_by_path.get(paths_by_id[id(source)]) in scan.stacks
            ):
                scan.input_paths[index] = paths_by_id[id(source)]
    return list(scans.values())


def _is_constant_zero(atom: Atom, producers: Mapping[int, JaxprEqn]) -> bool:
    if isinstance(atom, Literal):
        return bool(atom.val == 0)
    equation = producers[id(atom)]
    is_broadcast = equation.primitive.name in ("broadcast_in_dim", "pvary")
    return is_broadcast and _is_constant_zero(equation.invars[0], producers)


def _raise_usage_error(path: Path, problem: str, equation: JaxprEqn) -> NoReturn:
    raise ValueError(
        f"fuse_update cannot update {format_paths(path)} inside the backward pass: it {problem} at "
        f"{source_info_util.summarize(equation.source_info)}. {_REMEDY}"
    )
