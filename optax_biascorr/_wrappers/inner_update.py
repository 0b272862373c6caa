"""How a wrapper calls its inner optimizer, and skips an update without copying the moments.

For the duration of a call, the wrapper puts an ``UpdateContext`` into the ``CONTEXT`` field of this
package's states. Their stages then skip the update in place. For all other state, the wrapper
selects the old or the new value. The context is passed in the state because some Optax
transformations drop keyword arguments.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from .._average.context import UpdateContext, get_context
from .._average.groups import apply_mask, increment_if, select_updated
from .._states import optax_states
from .._states.layers import is_layers_state
from .._states.schema import Field, Role, has_role, is_registered, skips_own_update
from .._trees.arrays import cast_array, cast_like, is_subdtype, keep_if_zero
from .._trees.paths import Tree
from .._trees.placement import move_to_device
from . import low_precision

# The schema of a wrapper's record of whether its last call updated
UPDATED = Field(Role.DIAGNOSTIC, reduce=jnp.logical_or, is_flag=True)


def update_inner(
    tx: optax.GradientTransformation,
    gradients: Tree,
    state: optax.OptState,
    params: Tree,
    context: UpdateContext,
    extra_args: dict[str, Any],
    step_counter: Array | None,
) -> tuple[Tree, optax.OptState]:
    """Calls ``tx.update``. If ``context.should_update`` is false, returns zeros and ``state``.

    ``tx`` always runs, since a ``cond`` or ``where`` around all of it would copy the moments.
    """
    extra_args = _add_weight_keyword(extra_args, context, state)
    if step_counter is not None:
        step_counter = context.offset_step_counter(step_counter)
    updates, new_state = low_precision.update_in_full_precision(
        tx, gradients, _set_context(state, context), params, extra_args, step_counter
    )
    if context.should_update is None:
        return updates, _set_context(new_state, None)
    if not is_wrapper(state):  # A registered wrapper has masked its own updates.
        may_be_frozen = optax_states.contains_state(state, optax.MaskedState)
        updates = _mask_updates(updates, context.should_update, may_be_frozen)
    return updates, _select_state(context.should_update, new_state, state)


def record_update(state: Tree, has_updated: Array) -> Tree:
    """Sets ``steps`` and ``updated`` in a wrapper's state. A skip by all inner wrappers counts."""
    inner_wrappers = find_outermost_states(state.inner_state, Role.INNER)
    stages_with_context = find_outermost_states(state.inner_state, Role.CONTEXT)
    if inner_wrappers and len(inner_wrappers) == len(stages_with_context):
        flags = [jnp.any(move_to_device(inner.updated)) for inner in inner_wrappers]
        has_updated &= jnp.stack(flags).any()
    new_flag = cast_array(has_updated, state.updated.dtype)
    return state._replace(
        steps=increment_if(has_updated, state.steps),
        updated=select_updated(get_context(state.observe).should_update, new_flag, state.updated),
    )


def is_wrapper(state: Tree) -> bool:
    return has_role(state, Role.INNER)


def find_outermost_states(state: optax.OptState, role: Role) -> list[Tree]:
    """Returns the registered states with a field of ``role`` that no registered one encloses.

    A ``LayersState`` does not count, but the states of its layers do.
    """
    nodes = jax.tree.leaves(state, lambda x: is_registered(x) and not is_layers_state(x))
    return [node for node in nodes if has_role(node, role)]


def _is_opaque(node: Tree) -> bool:
    return not optax_states.is_transparent_wrapper(node)


def _set_context(state: optax.OptState, context: UpdateContext | None) -> optax.OptState:
    """Sets ``observe`` in each state that is reached through transparent wrappers only."""
    passes_through_cond = optax_states.contains_state(state, optax_states.BRANCHING_WRAPPERS)

    def set_in_stage(stage_state: Tree) -> Tree:
        if not has_role(stage_state, Role.CONTEXT):
            return stage_state
        # A cond would copy the original gradients, and a guard within a chain must measure its
        # own input.
        is_nested = stage_state is not state
        if context is not None and is_nested and (passes_through_cond or is_wrapper(stage_state)):
            return stage_state._replace(observe=context._replace(original_gradients=None))
        return stage_state._replace(observe=context)

    return jax.tree.map(set_in_stage, state, is_leaf=_is_opaque)


def _add_weight_keyword(
    extra_args: dict[str, Any], context: UpdateContext, state: optax.OptState
) -> dict[str, Any]:
    """Adds ``weight=`` if ``state`` has registered stages that ``_set_context`` does not reach."""
    if context.sample_weight is None:
        return extra_args
    opaque_states = [x for x in jax.tree.leaves(state, _is_opaque) if not is_registered(x)]
    has_hidden_stages = find_outermost_states(opaque_states, Role.CONTEXT)
    if has_hidden_stages and not optax_states.rejects_keywords(opaque_states):
        return extra_args | {"weight": context.sample_weight}
    return extra_args


def _mask_updates(updates: Tree, should_update: Array, may_be_frozen: bool) -> Tree:
    def mask_leaf(update: Array) -> Array:
        if not is_subdtype(update, jnp.number):
            return update
        masked_update = apply_mask(should_update, update)
        return keep_if_zero(update, update, masked_update) if may_be_frozen else masked_update

    return jax.tree.map(mask_leaf, updates)


def _select_state(should_update: Array, new_state: Tree, old_state: Tree) -> optax.OptState:
    """Restores ``observe`` and, on a skipped update, the stages that do not skip by themselves."""

    def select_stage(old: Tree, new: Tree) -> Tree:
        if has_role(old, Role.CONTEXT):
            return new._replace(observe=old.observe)
        if skips_own_update(old):
            return new
        return jax.tree.map(lambda a, b: jnp.where(should_update, a, b), cast_like(new, old), old)

    return jax.tree.map(select_stage, old_state, new_state, is_leaf=_is_opaque)
