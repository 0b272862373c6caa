"""State schemas, which describe each field of a state for the wrappers and the state tools."""

import enum
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from jax import Array

from .._trees.paths import Leaf

# The dtype of boolean fields. Optax's lookahead and sam select between two states by multiplying,
# which would turn a bool into an int32. Checkpoints of release 0.2.0 contain both of those.
FLAG_DTYPE = np.dtype(np.int8)


class Granularity(enum.Enum):
    """What a field has one value for."""

    ELEMENT = enum.auto()  # A tree like the params
    GROUP = enum.auto()  # A PerGroup of compensated sums, for the params of its chain
    STATE = enum.auto()


class Role(enum.Enum):
    """The purpose of a field, which determines how the state tools treat it."""

    MOMENT = enum.auto()  # reset zeroes it, and transfer copies it param by param.
    PERSISTENT = enum.auto()  # reset keeps it, and transfer copies it or warns.
    DIAGNOSTIC = enum.auto()  # Like PERSISTENT, but transfer may drop it without a warning.
    COUNT = enum.auto()  # An update count, which transfer sets to the source's.
    WINDOW = enum.auto()  # Part of an accumulation window. Once that is emitted, it may be NaN.
    POSITION = enum.auto()  # The number of microbatches in the current accumulation window
    HYPERPARAM = enum.auto()  # Part of the optimizer's definition, which transfer never copies
    INNER = enum.auto()  # The state of a wrapped transformation
    CONTEXT = enum.auto()  # An UpdateContext during a call, and None between calls
    MOMENT_DICT = enum.auto()  # A dict of per-element MOMENT fields
    UNKNOWN = enum.auto()  # It belongs to another library, and may contain further states.


class MaxSource(enum.Enum):
    """Whether AMSGrad takes the maximum of raw or of bias-corrected second moments."""

    RAW = "raw"
    CORRECTED = "corrected"
    UNRECORDED = "unrecorded"


class Field(NamedTuple):
    """The schema of one field.

    Attributes:
        role: Its purpose.
        granularity: What it has one value for.
        reduce: How ``diagnostics`` combines it over several states, or None to omit it.
        corrects: The moments whose bias-correction factors it holds, in order. A state with such a
            field is a moment state, and defines the params of its chain.
        counts_skips: Whether a value above 0 means that the latest gradients were skipped.
        is_step_counter: Whether it increases with each update, and so can seed rounding noise.
        is_flag: Whether it is stored in ``FLAG_DTYPE``.
        has_layer_axis: Whether every array in it has a leading axis for the layers of a stack.
        max_source: Set if it is a running maximum of second moments.
        initial_value: The value for a new element, or NaN if that is unknown.
        derive: For a transfer whose source lacks the field, computes it from a param's correction
            factors by name and the source's b2. Without this, it starts at 0 with a warning.
    """

    role: Role
    granularity: Granularity = Granularity.STATE
    reduce: Callable[[Array, Array], Array] | None = None
    corrects: tuple[str, ...] = ()
    counts_skips: bool = False
    is_step_counter: bool = False
    is_flag: bool = False
    has_layer_axis: bool = False
    max_source: MaxSource | None = None
    initial_value: float = 0.0
    derive: Callable[[dict[str, np.ndarray], np.ndarray | None], Leaf] | None = None


MOMENT = Field(Role.MOMENT, Granularity.ELEMENT)
MAXIMUM = MOMENT._replace(max_source=MaxSource.UNRECORDED, derive=lambda factors, b2: 0.0)
COUNT = Field(Role.COUNT, is_step_counter=True)
PERSISTENT = Field(Role.PERSISTENT)
DIAGNOSTIC = Field(Role.DIAGNOSTIC)
INNER = Field(Role.INNER)
CONTEXT = Field(Role.CONTEXT)


class StateSchema(NamedTuple):
    """The schema of one state class.

    Attributes:
        fields: The schema of each field, by name.
        required_fields: The fields that identify it after serialization has turned it into a dict.
        is_registered: Whether this package defines it, as opposed to Optax.
        skips_own_update: Whether its stage leaves it unchanged on a skipped update, by reading its
            ``CONTEXT`` field or ``Moments.observed``. Otherwise a wrapper restores it.
    """

    fields: dict[str, Field]
    required_fields: frozenset[str] = frozenset()
    is_registered: bool = True
    skips_own_update: bool = True


SCHEMAS: dict[type, StateSchema] = {}


def register_state[State: type](
    required_fields: Iterable[str], skips_own_update: bool = True, **fields: Field
) -> Callable[[State], State]:
    """Returns a decorator that registers a named tuple with the ``StateSchema`` of these values."""

    def register_class(state_type: State) -> State:
        SCHEMAS[state_type] = StateSchema(
            fields, frozenset(required_fields), True, skips_own_update
        )
        return state_type

    return register_class


def is_registered(state: object) -> bool:
    return type(state) in SCHEMAS


def skips_own_update(state: object) -> bool:
    return is_registered(state) and SCHEMAS[type(state)].skips_own_update


def get_field_names(state: object, role: Role) -> list[str]:
    """Returns the fields of ``state`` that have ``role``, or none if it is not registered."""
    fields = SCHEMAS[type(state)].fields if is_registered(state) else {}
    return [name for name, field in fields.items() if field.role is role]


def has_role(state: object, role: Role) -> bool:
    return bool(get_field_names(state, role))
