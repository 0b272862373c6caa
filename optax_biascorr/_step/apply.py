"""``apply_gradients``: the public entry point of a step, and the checks of its arguments."""

import functools
from typing import Any

import optax

from .._stages.average_params import AverageState, check_stage_order
from .._states import nodes, optax_states
from .._trees import checks
from .._trees.paths import Tree, has_same_structure
from .._wrappers.layers import LayerMapper
from .layers import apply_to_layers
from .update import StepOptions, take_step

KEYWORDS = "weight", "flush", "stochastic_rounding"


def apply_gradients(
    tx: optax.GradientTransformation,
    grads: optax.Updates,
    state: optax.OptState,
    params: optax.Params,
    *,
    stochastic_rounding: bool = True,
    **extra_args: Any,
) -> tuple[optax.Params, optax.OptState]:
    """Takes one step, as ``tx.update`` and ``optax.apply_updates`` would, for any Optax ``tx``.

    In float32 the results are the same. Unlike ``tx.update``, it also adds the updates to
    ``params``, so it can:

    - Compute in float32, and round low-precision params and state stochastically after the whole
      chain. Small updates then accumulate, with any optimizer and any last stage.
    - Preserve each leaf's sharding and memory kind, as ZeRO-1 and offloading require.
    - Skip the inner optimizer of ``accumulate(...)`` until a window ends. Under ``jit``, such a
      step is not differentiable: use ``tx.update`` for that.
    - Update the stacks of ``map_layers(...)`` in place, one layer at a time.

    Args:
        tx: Any Optax transformation.
        grads: The gradients. A param whose update is ``None`` is returned unchanged.
        state: The state of ``tx``.
        params: The params.
        stochastic_rounding: Whether to round after the chain. If not, only ``tx`` may round.
        **extra_args: Passed to ``tx.update``, such as ``weight=``.

    Returns:
        The new params and the new state.

    Examples:
        >>> tx = optax.chain(bc.scale_by_adam(), optax.scale(-1e-3))
        >>> params = grads = jnp.ones(4096, jnp.bfloat16)
        >>> state = tx.init(params)
        >>> for _ in range(100):
        ...     params, state = bc.apply_gradients(tx, grads, state, params)
        >>> print(f"{params.mean(dtype=jnp.float32):.2f}")
        0.90
    """
    check_step_arguments(grads, state, params)
    checks.check_keywords(extra_args, KEYWORDS, functools.partial(tx.update, grads, state, params))
    options = StepOptions.create(stochastic_rounding, **extra_args)
    if isinstance(tx.update, LayerMapper):
        return apply_to_layers(tx.update, grads, state, params, options)
    return take_step(tx, grads, state, params, options)


def check_step_arguments(grads: Tree, state: optax.OptState, params: Tree) -> None:
    if params is None or (has_same_structure(state, grads) and nodes.find_states(params)):
        problem = "params is None" if params is None else "state and params are swapped"
        raise ValueError(f"{problem}. The call is apply_gradients(tx, grads, state, params).")
    if optax_states.contains_state(state, AverageState):
        check_stage_order(state)
