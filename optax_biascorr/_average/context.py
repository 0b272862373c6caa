"""The data that a wrapper passes to its inner stages for one call."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._trees import checks
from .._trees.paths import Tree
from .rounding import combine_counters


class UpdateContext(NamedTuple):
    """The value of a state's ``observe`` field during a call. Between calls, that field is None.

    Attributes:
        should_update: Whether the call updates the state, or None if it always does.
        sample_weight: The call's ``weight=`` or, under ``accumulate``, the window's total.
        original_gradients: The gradients before upcasting and clipping. Stochastic rounding hashes
            them. ``guard`` takes their norm, which after an upcast needs a temporary on the CPU.
        layer_index: Under ``map_layers``, the index of the layer among those of all stacks.
    """

    should_update: Array | None = None
    sample_weight: checks.Scalar | None = None
    original_gradients: Tree = None
    layer_index: Array | None = None

    def offset_step_counter(self, step_counter: Array) -> Array:
        """Returns a ``step_counter`` for stochastic rounding that differs between layers."""
        if self.layer_index is None:
            return step_counter
        return combine_counters(self.layer_index, step_counter)


def get_context(context: UpdateContext | None) -> UpdateContext:
    """Returns ``context``, or the default if no wrapper has set one."""
    return UpdateContext() if context is None else context


def resolve_context(context: UpdateContext | None, extra_args: dict[str, Any]) -> UpdateContext:
    """Returns ``context``, with ``extra_args["weight"]`` if it has no ``sample_weight``.

    A sample weight of 0 skips the update.
    """
    context = get_context(context)
    if context.sample_weight is not None or "weight" not in extra_args:
        return context
    sample_weight = checks.validate_sample_weight(extra_args["weight"])
    if isinstance(sample_weight, Array) or sample_weight == 0:
        should_update = jnp.not_equal(sample_weight, 0) & get_should_update(context)
        context = context._replace(should_update=should_update)
    return context._replace(sample_weight=sample_weight)


def get_should_update(context: UpdateContext | None) -> Array:
    """Returns ``context.should_update`` as an array, which is true by default."""
    should_update = get_context(context).should_update
    return jnp.asarray(True) if should_update is None else should_update
