"""Flax integration: ``value_and_grad``, and a ``TrainState`` and ``Optimizer`` for this package."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import optax
from flax import nnx
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state
from jax.typing import ArrayLike, DTypeLike

from ._gradient.fuse_update import get_layer_mapper, take_fused_step
from ._gradient.loss import PureLoss
from ._gradient.value_and_grad import GradientOptions, compute_batch_result
from ._states import nodes
from ._step.apply import KEYWORDS, apply_gradients
from ._trees import checks, sharding
from ._trees.paths import Path, Tree, flatten_to_dict, format_paths, replace_leaves
from ._wrappers.layers import LayerMapper

__all__ = ["Optimizer", "TrainState", "value_and_grad"]


def value_and_grad(
    loss: Callable[..., Any],
    microbatches: int,
    *,
    wrt: nnx.filterlib.Filter = nnx.Param,
    weight: Callable[[Tree], ArrayLike] | None = None,
    has_aux: bool = False,
    dtype: DTypeLike | None = None,
    axis: str | tuple[str, ...] | None = None,
) -> Callable[..., tuple[Any, nnx.State]]:
    """``nnx.value_and_grad`` with gradient accumulation over ``microbatches``.

    Batch statistics, RNG streams and other variables advance from one microbatch to the next, and
    are written back to the model and to any other NNX argument. A floating-point variable keeps its
    value through a microbatch that has weight 0 or makes it non-finite. With ``axis``, each device
    has its own RNG streams, and floating-point variables are averaged over the devices.

    Args:
        loss: ``loss(model, batch, *rest)``, the mean over a microbatch.
        microbatches: As for ``bc.value_and_grad``, and so are the remaining arguments.
        wrt: The filter for the variables to differentiate, as passed to ``Optimizer``.

    Returns:
        A function of ``(model, batch, *rest)`` that returns ``(value, grads)``, or with ``has_aux``
        ``((value, aux), grads)``. ``grads`` has the structure of ``nnx.state(model, wrt)``.

    Examples:
        >>> from flax import nnx
        >>> from optax_biascorr.flax import value_and_grad
        >>> model = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
        >>> gradient = value_and_grad(lambda model, x: model(x).mean(), microbatches=2)
        >>> value, grads = gradient(model, jnp.ones((4, 1)))
        >>> print(grads["bias"][...], model.mean[...])
        [1.] [0.75]
    """
    options = GradientOptions.create(microbatches, weight, has_aux, dtype, axis)

    def compute_gradient(model: Any, batch: Tree, *args: Tree, **kwargs: Tree) -> tuple[Any, Tree]:
        call = _FunctionalCall(loss, model, wrt, args, kwargs)
        result = compute_batch_result(
            call.compute_loss, options, call.params, call.variables, batch, *call.plain_arguments
        )
        call.write_variables(result.changed_variables)
        return options.format_result(result)

    return compute_gradient


class _FunctionalCall:
    """A call of an NNX loss, split into a pure function and its pytree arguments.

    Attributes:
        params: The variables of the model that match ``wrt``.
        variables: All other state of the model and of the NNX objects among the arguments.
        plain_arguments: ``(args, kwargs)``, with None for each NNX object.
    """

    def __init__(
        self, loss: Callable[..., Any], model: Any, wrt: Any, args: tuple, kwargs: dict[str, Tree]
    ) -> None:
        self._loss = loss
        leaves, self._argument_structure = jax.tree.flatten((args, kwargs), _is_nnx_object)
        self._objects = {"model": model} | {
            str(index): leaf for index, leaf in enumerate(leaves) if _is_nnx_object(leaf)
        }
        self.plain_arguments = jax.tree.unflatten(
            self._argument_structure, [None if _is_nnx_object(x) else x for x in leaves]
        )
        self.params = nnx.state(model, wrt, graph=True)
        self._graphdef, _, self.variables = self._split_objects(self._objects, self.params)

    def compute_loss(
        self, params: Tree, variables: Tree, microbatch: Tree, /, *args: Tree, **kwargs: Tree
    ) -> tuple[Any, Tree]:
        """Returns the result of the loss, and the new ``variables``."""
        old_paths = flatten_to_dict(variables).keys()
        objects = nnx.merge(self._graphdef, nnx.State({"model": params}), nnx.clone(variables))
        leaves = self._argument_structure.flatten_up_to((args, kwargs))  # type: ignore[attr-defined]
        args, kwargs = jax.tree.unflatten(
            self._argument_structure, [objects.get(str(i), x) for i, x in enumerate(leaves)]
        )
        result = self._loss(objects["model"], microbatch, *args, **kwargs)
        *_, variables = self._split_objects(objects, params)
        if paths := flatten_to_dict(variables).keys() ^ old_paths:
            raise ValueError(
                f"loss adds or removes the variables at {format_paths(*sorted(paths))}, but all "
                "microbatches must see the same ones. Remove new ones with nnx.pop inside loss, "
                "and return them with has_aux=True."
            )
        return result, variables

    def write_variables(self, changed_variables: Mapping[Path, jax.Array]) -> None:
        if changed_variables:
            nnx.update(self._objects, replace_leaves(self.variables, changed_variables))

    @staticmethod
    def _split_objects(objects: dict[str, Any], params: nnx.State) -> tuple[Any, ...]:
        # wrt may match by path, and must not match in other arguments, so this matches by identity.
        param_ids = set(map(id, jax.tree.leaves(params, _is_variable)))
        return nnx.split(objects, lambda _, leaf: id(leaf) in param_ids, ..., graph=True)


def _is_nnx_object(node: Tree) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


class TrainState(train_state.TrainState):
    """A ``flax.training.train_state.TrainState`` that steps with ``bc.apply_gradients``.

    Examples:
        >>> from optax_biascorr.flax import TrainState
        >>> params = {"w": jnp.ones(2)}
        >>> tx = bc.accumulate(bc.adam(0.1), 8)
        >>> state = TrainState.create(apply_fn=None, params=params, tx=tx)
        >>> state = state.apply_gradients(grads=params, weight=512)
        >>> print(bc.diagnostics(state)["window_weight"])
        512.0
    """

    def apply_gradients(self, *, grads: optax.Updates, **kwargs: Any) -> Self:
        """Takes a step. As in Flax, ``step`` counts these calls, microbatches included.

        Args:
            grads: The gradients.
            **kwargs: One that names a field, such as a subclass's ``batch_stats``, replaces it.
                The others, such as ``weight``, go to ``bc.apply_gradients``. Any other keyword
                that the optimizer does not use raises an error.
        """
        field_names = [field.name for field in dataclasses.fields(self)]
        fields = {name: kwargs.pop(name) for name in field_names if name in kwargs}
        take_step = functools.partial(self._take_step, grads)
        checks.check_keywords(kwargs, [*field_names, *KEYWORDS], take_step, strict=True)
        params, state = take_step(**kwargs)
        return self.replace(step=self.step + 1, params=params, opt_state=state, **fields)

    def _take_step(self, grads: optax.Updates, /, **kwargs: Any) -> tuple[Tree, optax.OptState]:
        if not (isinstance(grads, Mapping) and OVERWRITE_WITH_GRADIENT in grads):
            return apply_gradients(self.tx, grads, self.opt_state, self.params, **kwargs)
        # Flax's float8 scales are replaced by their "gradients", and have no optimizer state.
        params, state = apply_gradients(
            self.tx, grads["params"], self.opt_state, self.params["params"], **kwargs
        )
        return {"params": params, OVERWRITE_WITH_GRADIENT: grads[OVERWRITE_WITH_GRADIENT]}, state


class Optimizer(nnx.Optimizer):
    """An ``nnx.Optimizer`` that steps with ``bc.apply_gradients``.

    Examples:
        >>> from flax import nnx
        >>> from optax_biascorr.flax import Optimizer
        >>> model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        >>> optimizer = Optimizer(model, bc.adam(0.1), wrt=nnx.Param)
        >>> optimizer.update(model, nnx.grad(lambda model: model(jnp.ones(2)).sum())(model))
        >>> print(model.bias[...].round(3))
        [-0.1 -0.1]
    """

    _aliased_paths: tuple[Path, ...] = ()

    def __init__(self, model: nnx.Module, tx: optax.GradientTransformation, **options: Any) -> None:
        is_offloaded = isinstance(tx.update, LayerMapper) and tx.update.offload
        super().__init__(model, _disable_eager_sharding(tx) if is_offloaded else tx, **options)
        self.tx = tx
        state = jax.tree.map(_replace_masked_variable, self.opt_state, is_leaf=_is_variable)
        with nnx.use_eager_sharding(nnx.using_eager_sharding() and not is_offloaded):
            self.opt_state = nnx.data(_annotate_auxiliary_arrays(state))
        self._aliased_paths = _find_aliased_paths(model, self.wrt)

    def update(self, model: nnx.Module, grads: optax.Updates, /, **kwargs: Any) -> None:
        """Takes a step in place. Unlike Flax's, it does not return the updates.

        Args:
            model: The model to update.
            grads: Its gradients.
            **kwargs: Passed to ``bc.apply_gradients``, such as ``weight``.
        """
        variables = self._get_variables(model)
        grads = nnx.state(grads, self.wrt, graph=self.graph)
        params, grads, state, extra_args = map(
            nnx.as_pure, (variables, grads, self.opt_state, kwargs)
        )
        self._write_step(
            model, variables, *apply_gradients(self.tx, grads, state, params, **extra_args)
        )

    def minimize(
        self,
        loss: Callable[..., Any],
        model: nnx.Module,
        batch: Tree,
        *rest: Tree,
        has_aux: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Takes a step of ``bc.fuse_update`` in place. The optimizer must be a ``map_layers``.

        Batch statistics, RNG streams and other variables are written back to the model and to any
        other NNX argument. A floating-point variable that becomes non-finite keeps its value.

        Args:
            loss: ``loss(model, batch, *rest)``.
            model: The model to update.
            batch: Passed to ``loss``, and so is ``rest``.
            has_aux: Whether ``loss`` returns ``(value, aux)``.
            **kwargs: As for ``update``.

        Returns:
            The result of ``loss``, before the update.
        """
        mapper, variables = get_layer_mapper(self.tx), self._get_variables(model)
        call = _FunctionalCall(loss, model, self.wrt, rest, {})
        pure_loss = PureLoss(call.compute_loss, has_aux, call.params, *call.plain_arguments)
        params, state, extra_args = nnx.as_pure((variables, self.opt_state, kwargs))
        result = take_fused_step(
            pure_loss, call.variables, batch, mapper, params, state, extra_args
        )
        call.write_variables(result.changed_variables)
        self._write_step(model, variables, result.params, result.state)
        return (result.value, result.aux) if has_aux else result.value

    def _get_variables(self, model: nnx.Module) -> nnx.State:
        variables = nnx.state(model, self.wrt, graph=self.graph)
        if untied_paths := flatten_to_dict(variables).keys() & set(self._aliased_paths):
            raise ValueError(
                f"The variable at {format_paths(*sorted(untied_paths))} was shared when the "
                "Optimizer was created, but is now a separate copy. jax.jit and jax.tree.map untie "
                "shared variables: use nnx.jit, and checkpoint nnx.state(model)."
            )
        return variables

    def _write_step(
        self, model: nnx.Module, variables: nnx.State, params: Tree, state: Tree
    ) -> None:
        nnx.update(
            model, jax.tree.map(_constrain_param_sharding, variables, params, is_leaf=_is_variable)
        )
        nnx.update(self.opt_state, nnx.state(state, graph=self.graph))
        self.step[...] += 1


def _is_variable(node: Tree) -> bool:
    return isinstance(node, nnx.Variable)


def _disable_eager_sharding(tx: optax.GradientTransformation) -> optax.GradientTransformation:
    """Flax would move each annotated array of the initial state into device memory."""

    def convert_node(node: Tree) -> Tree:
        return node.replace(eager_sharding=False) if _is_variable(node) else node

    return tx._replace(
        init=lambda params: tx.init(jax.tree.map(convert_node, params, is_leaf=_is_variable))
    )


def _find_aliased_paths(model: nnx.Module, wrt: nnx.filterlib.Filter) -> tuple[Path, ...]:
    """Returns the second and later paths of each shared variable that matches ``wrt``."""
    untied_model = jax.tree.map(lambda leaf: leaf, model)
    all_paths, first_paths = (
        flatten_to_dict(nnx.state(x, wrt, graph=True)) for x in (untied_model, model)
    )
    return tuple(sorted(all_paths.keys() - first_paths.keys()))


class _Masked(nnx.OptVariable):
    """The variable for a param that another group of a partition or of ``map_layers`` has.

    Under a mesh, ``nnx.eval_shape`` fails on a variable that has neither a sharding nor a shape.
    """

    sharding = jax.P()


def _replace_masked_variable(node: Tree) -> Tree:
    is_masked = _is_variable(node) and not jax.tree.leaves(node)
    return _Masked(node.get_value()) if is_masked else node


def _get_partition_spec(variable: nnx.Variable) -> jax.P:
    return nnx.get_partition_spec(variable).get_value()


def _constrain_param_sharding(variable: nnx.Variable, value: Tree) -> Tree:
    """Under automatic sharding, an updated param would otherwise be sharded like its moments."""
    if "optimizer_sharding" not in variable.get_metadata():
        return value
    mesh = jax.typeof(value).sharding.mesh
    if not mesh.auto_axes:
        return value
    return jax.lax.with_sharding_constraint(
        value, jax.NamedSharding(mesh, _get_partition_spec(variable))
    )


def _annotate_auxiliary_arrays(state: optax.OptState) -> optax.OptState:
    """Gives block scales and lazy correction factors the sharding annotations of their moments.

    Flax annotates only the trees that are structured like the params, and replicates the rest.
    """
    mesh, variables = jax.sharding.get_abstract_mesh(), flatten_to_dict(state, _is_variable)
    stages = [] if mesh.empty else nodes.pair_with_moment_states(nodes.find_states(state))
    new_variables = {}
    for node, moment_state in stages:
        moments = flatten_to_dict(moment_state.param_tree, _is_variable)
        for path, param_path, param_axes in node.iterate_auxiliary_arrays(moment_state):
            if "out_sharding" in moments[param_path].get_metadata():
                value = variables[path].get_value()
                moment_spec = dict(enumerate(_get_partition_spec(moments[param_path])))
                spec = [moment_spec.get(axis) for axis in param_axes]
                out_sharding = sharding.drop_indivisible_axes(mesh, spec, value.shape)
                new_variables[path] = nnx.OptVariable(value, out_sharding=out_sharding)
    return replace_leaves(state, new_variables, _is_variable)
