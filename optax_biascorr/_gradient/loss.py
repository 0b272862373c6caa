"""The user's loss as a pure function of arrays, and the variables that it changes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._average.groups import select_updated
from .._trees import masks
from .._trees.arrays import cast_array, is_subdtype
from .._trees.paths import Path, Tree, flatten_to_dict
from . import arguments

# Maps (params, variables, microbatch, *args, **kwargs) to the user's result and the new variables.
type StatefulLoss = Callable[..., tuple[Any, Tree]]


class LossInputs(NamedTuple):
    """The arrays that a loss reads besides the trainable params.

    Attributes:
        constants: The non-trainable params and the further arguments.
        variables: State that advances from one microbatch to the next, or None.
        microbatch: One microbatch.
    """

    constants: Tree
    variables: Tree
    microbatch: Tree


class LossOutputs(NamedTuple):
    """What a loss returns besides its value.

    Attributes:
        aux: The user's auxiliary output, or None.
        old_variables: The leaves of ``LossInputs.variables`` by path, before the call.
        new_variables: The same after the call.
        replaced_arrays: For each array of another argument that the loss has replaced in place, the
            old and the new array, by path.
    """

    aux: Tree
    old_variables: dict[Path, Array]
    new_variables: dict[Path, Array]
    replaced_arrays: dict[Path, tuple[Array | None, Array]]


class PureLoss:
    """One call of ``loss``, as a function of the trainable params and ``LossInputs``.

    Attributes:
        trainable_params: The inexact arrays of the params, with None for every other leaf.
        constants: The value for ``LossInputs.constants``.
    """

    def __init__(
        self, loss: StatefulLoss, has_aux: bool, params: Tree, args: tuple, kwargs: dict[str, Tree]
    ) -> None:
        arguments.check_no_keys(params)
        # Python floats are differentiated as in JAX, but not beside other types, as in Equinox.
        if all(is_subdtype(leaf, jnp.inexact) for leaf in jax.tree.leaves(params)):
            params = jax.tree.map(jnp.asarray, params)
        self._loss, self._has_aux, self._all_arguments = loss, has_aux, (params, args, kwargs)
        param_arrays, *other_arrays = masks.filter_arrays(self._all_arguments)
        frozen_params = jax.tree.map(
            lambda x: None if is_subdtype(x, jnp.inexact) else x, param_arrays
        )
        self.trainable_params = masks.filter_leaves(param_arrays, param_arrays)
        self.constants = frozen_params, *other_arrays

    def __call__(self, trainable_params: Tree, inputs: LossInputs) -> tuple[Array, LossOutputs]:
        params, args, kwargs = masks.combine_trees(inputs.constants, self._all_arguments)
        params = masks.combine_trees(trainable_params, params)
        # The loss may change these in place.
        old_variables = flatten_to_dict(inputs.variables)
        old_arrays = arguments.collect_mutable_arrays(params, args, kwargs)
        result, variables = self._loss(params, inputs.variables, inputs.microbatch, *args, **kwargs)
        value, aux = arguments.split_loss_result(result, self._has_aux)

        returned_ids = set(map(id, jax.tree.leaves(aux)))
        new_arrays = arguments.collect_mutable_arrays(params, args, kwargs)
        replaced_arrays = {
            path: (old_arrays.get(path), array)
            for path, array in new_arrays.items()
            if array is not old_arrays.get(path) and id(array) not in returned_ids
        }
        return value, LossOutputs(aux, old_variables, flatten_to_dict(variables), replaced_arrays)


def ignore_variables(loss: Callable[..., Any]) -> StatefulLoss:
    """Converts ``loss(params, batch, *rest)`` to a ``StatefulLoss`` without variables."""
    return lambda params, _, /, *args, **kwargs: (loss(params, *args, **kwargs), None)


def find_changed_variables(sources: LossOutputs) -> set[Path]:
    """Returns the paths of the variables that the loss changes. Raises if it changes any other.

    ``sources`` is from ``GradientProgram.find_aux_sources``.
    """
    pairs = sources.replaced_arrays.items()
    arguments.check_not_mutated([path for path, (old, new) in pairs if old != new])
    return {
        path for path, new in sources.new_variables.items() if new != sources.old_variables[path]
    }


def advance_variable(old_value: Array, new_value: Array, has_weight: Array | None) -> Array:
    """Keeps ``old_value`` of a statistic if the microbatch is empty or makes it non-finite."""
    if not is_subdtype(old_value, jnp.inexact):
        return new_value
    stays_finite = (jnp.isfinite(new_value) | ~jnp.isfinite(old_value)).all()
    should_update = stays_finite if has_weight is None else stays_finite & has_weight
    return select_updated(should_update, cast_array(new_value, old_value.dtype), old_value)
