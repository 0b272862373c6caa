"""``fuse_update``: a training step that updates each layer inside the backward pass."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax
from jax import Array, lax

from .._step.apply import KEYWORDS, check_step_arguments
from .._step.layers import LayersStep
from .._step.update import StepOptions
from .._trees import checks, masks, placement, sharding
from .._trees.paths import Path, Tree
from .._wrappers.layers import LayerMapper
from .loss import LossInputs, PureLoss, advance_variable, find_changed_variables, ignore_variables
from .program.fused import evaluate_fused_step
from .program.gradient import GradientProgram


def fuse_update(
    loss: Callable[..., Any], tx: optax.GradientTransformation, *, has_aux: bool = False
) -> Callable[..., tuple[optax.Params, optax.OptState, Any]]:
    """``jax.value_and_grad`` and ``apply_gradients``, without the memory for the whole gradient.

    Each layer is updated inside the backward scan, as soon as its gradient exists. The params
    outside the stacks are updated last. Use it in ``jit``, and donate the params and the state.

    Args:
        loss: ``loss(params, batch, *rest)``. It must use each stack only as the ``xs`` of one
            ``lax.scan``, ``nn.scan`` or ``nnx.scan``. Any other use raises an error.
        tx: The result of ``map_layers``.
        has_aux: Whether ``loss`` returns ``(value, aux)``.

    Returns:
        ``step(params, state, batch, *rest, **extra_args)``, which returns ``(params, state,
        value)``, or with ``has_aux`` ``(params, state, (value, aux))``. ``extra_args`` are those
        of ``apply_gradients``, such as ``weight=``.

    Examples:
        >>> def loss(params, x):
        ...     return jax.lax.scan(lambda x, w: (w * x, None), x, params["layers"])[0]
        >>> params = {"layers": jnp.array([2.0, 3.0])}
        >>> tx = bc.map_layers(optax.sgd(0.25), "layers")
        >>> params, state, value = jax.jit(bc.fuse_update(loss, tx))(params, tx.init(params), 1.0)
        >>> print(params["layers"], value)
        [1.25 2.5 ] 6.0
    """
    mapper = get_layer_mapper(tx)

    def take_step(
        params: Tree, state: Any, batch: Tree, *rest: Tree, **extra_args: Any
    ) -> tuple[optax.Params, optax.OptState, Any]:
        pure_loss = PureLoss(ignore_variables(loss), has_aux, params, rest, {})
        result = take_fused_step(pure_loss, None, batch, mapper, params, state, extra_args)
        return result.params, result.state, (result.value, result.aux) if has_aux else result.value

    return take_step


def get_layer_mapper(tx: optax.GradientTransformation) -> LayerMapper:
    if not isinstance(tx.update, LayerMapper):
        raise ValueError(
            "tx must be the result of map_layers itself. A transformation around it, such as "
            "guard, accumulate or optax.chain, would need the whole gradient. Put it inside: "
            "map_layers(guard(inner, max_norm), stacks). To accumulate microbatches, use "
            "value_and_grad and apply_gradients instead."
        )
    return tx.update


class StepResult(NamedTuple):
    """The new params and state, the loss's result, and the variables that it changed, by path."""

    params: Tree
    state: optax.OptState
    value: Array
    aux: Tree
    changed_variables: dict[Path, Array]


def take_fused_step(
    loss: PureLoss,
    variables: Tree,
    batch: Tree,
    mapper: LayerMapper,
    params: Tree,
    state: Any,
    extra_args: dict[str, Any],
) -> StepResult:
    """Takes one step. ``params`` has the same leaves and paths as the params of ``loss``."""
    _check_gradients_are_reduced()
    all_stacks = mapper.find_stacks(params, state)
    template = masks.filter_leaves(params, params)
    check_step_arguments(template, state, params)
    # A keyword that is meant for the loss must not be ignored.
    update = functools.partial(mapper, template, state, params)
    checks.check_keywords(extra_args, KEYWORDS, update, strict=True)
    step = LayersStep(mapper, params, state, StepOptions.create(**extra_args), all_stacks)

    inputs = LossInputs(loss.constants, variables, batch)
    with jax.disable_jit(False):  # Otherwise a scan would be traced as a Python loop.
        program = GradientProgram(loss, loss.trainable_params, inputs)
        changed_paths = find_changed_variables(program.find_aux_sources())
        (value, outputs), *results = evaluate_fused_step(
            program, loss.trainable_params, inputs, step
        )
    changed_variables = {
        path: advance_variable(outputs.old_variables[path], outputs.new_variables[path], None)
        for path in sorted(changed_paths)
    }
    params, state = placement.restore_sharding(tuple(results), (params, state))
    return StepResult(params, state, value, outputs.aux, changed_variables)


def _check_gradients_are_reduced() -> None:
    """Raises where JAX does not sum the gradients of replicated params over the devices."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    if axes and not sharding.get_varying_axes(lax.axis_index(axes)):
        raise ValueError(
            "fuse_update is inside pmap or a shard_map with check_vma=False, where each device "
            "would apply its own gradient, before any all-reduce. Use jit with a sharded batch, or "
            "a shard_map with check_vma=True and a loss that ends in lax.pmean."
        )
