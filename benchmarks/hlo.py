"""Counting the kernels and the memory traffic in the text of a compiled program."""

import math
import re
from typing import NamedTuple

_INSTRUCTION = re.compile(r"\s*(?:ROOT )?(%\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_COLLECTIVE = re.compile(r"all-\w+|reduce-scatter|collective-")
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}


_SLICING = {"slice", "dynamic-slice", "gather"}
_UPDATING = {"dynamic-update-slice": 1, "scatter": 2}  # the operand that is updated in place


class Cost(NamedTuple):
    bytes: int = 0
    kernels: int = 0
    collectives: int = 0
    sent: int = 0  # An all-reduce sends its array twice: in a reduce-scatter and an all-gather.
    waits: int = 0  # host synchronizations, for a branch or a loop with an unknown trip count


class Instruction(NamedTuple):
    shape: str
    operation: str
    operands: list
    attributes: str


def _count_bytes(shapes):
    arrays = _ARRAY.findall(shapes)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, dims.split(","))))
        for bits, dims in arrays
    )


class Program:
    """Assumes that a kernel reads each operand and writes each result, or its slice, once."""

    def __init__(self, text):
        self.computations = {}
        for line in text.splitlines():
            if header := re.match(r"(ENTRY )?(%\S+) \(.*\{$", line):
                current = self.computations["ENTRY" if header[1] else header[2]] = {}
            elif self.computations and (matched := _INSTRUCTION.match(line)):
                name, shape, operation, operands, attributes = matched.groups("")
                operands = re.findall(r"%[\w.-]+|^\d+$", operands)
                if operation == "fusion-start":  # Its shape is ((operands), result, context).
                    operation, shape = "fusion", shape.partition("), ")[2].rpartition(", ")[0]
                current[name] = Instruction(shape, operation, operands, attributes)

    def compute_cost(self, choose, name="ENTRY"):
        """Returns the cost. ``choose`` is ``min`` or ``max``, and selects among branches."""
        instructions, costs = self.computations[name], [Cost()]
        for step in instructions.values():
            if step.operation in ("conditional", "while", "call", "async-start"):
                called = [self.compute_cost(choose, name) for name in self._get_callees(step)]
            if step.operation == "conditional":
                costs += [choose(called), Cost(waits=1)]
            elif step.operation == "while":
                if trips := re.search(r'known_trip_count":\{"n":"(\d+)', step.attributes):
                    costs += [called[1]] * int(trips[1])
                else:  # It runs at most once.
                    costs += [called[0], choose(called[1], Cost()), Cost(waits=1)]
            elif step.operation in ("call", "async-start"):
                costs += called
            elif step.operation not in _FREE and not step.operation.endswith("-done"):
                read = sum(_count_bytes(instructions[x].shape) for x in set(step.operands))
                moved = (
                    read
                    + _count_bytes(step.shape)
                    - self._count_untouched_bytes(step, instructions)
                )
                is_collective = bool(_COLLECTIVE.match(step.operation))
                # An asynchronous result also contains the operands.
                sent = 2 * read if "all-reduce" in step.operation else max(read, moved - 2 * read)
                costs.append(Cost(moved, 1, is_collective, sent * is_collective))
        return Cost(*map(sum, zip(*costs, strict=True)))

    def _get_callees(self, step):
        names = re.findall(r"%[\w.-]+", step.attributes.partition("metadata=")[0])
        return [name for name in names if name in self.computations]

    def _count_untouched_bytes(self, step, outside):
        """Returns the bytes of operands and results outside the slices that a kernel accesses."""
        if step.operation == "fusion":
            inside = self.computations[self._get_callees(step)[0]]
            arrays = [name for name, x in inside.items() if x.operation == "parameter"]
        else:
            inside, arrays = {x: outside[x] for x in step.operands} | {"": step}, step.operands[:1]
        untouched = 0
        for array in arrays:
            users, whole = list(_find_users(array, inside)), _count_bytes(inside[array].shape)
            if users and all(x and x.operation in {*_SLICING, *_UPDATING} for x in users):
                read = sum(_count_bytes(x.shape) for x in users if x.operation in _SLICING)
                untouched += max(whole - read, 0)
                for update in (x for x in users if x.operation in _UPDATING):
                    written = inside[update.operands[_UPDATING[update.operation]]]
                    untouched += whole - _count_bytes(written.shape)
        return untouched


def _find_users(name, instructions):
    """Returns the users of an array as first operand, and ``None`` for each other use."""
    for user, step in instructions.items():
        if name in step.operands and step.operation == "bitcast":
            yield from _find_users(user, instructions)
        elif name in step.operands:
            yield step if step.operands[0] == name else None
