"""Muon's stages: orthogonalization of each matrix, and weight decay of the updated slices."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike
from optax.contrib import MuonDimensionNumbers

from .._average import groups
from .._average.groups import GroupLayout, Lazy, apply_mask
from .._trees import checks, masks, sharding
from .._trees.arrays import cast_array
from .._trees.paths import Leaf, Path, Tree, flatten_to_dict, format_paths, get_prefix_entry
from .moments import create_stage
from .scale import create_weight_decay, get_params_for_decay

_MAX_MAGNITUDE = 2.0**40
_MIN_EPS = 1e-15  # Below this, a norm may have underflowed, and dividing by it would diverge.


class _MatrixAxes(NamedTuple):
    """The non-negative axes of a leaf that form its matrices. All other axes are batch axes."""

    input_axes: tuple[int, ...]
    output_axes: tuple[int, ...]


def orthogonalize_updates(
    coefficients: Any,
    step_count: int,
    eps: ArrayLike,
    consistent_rms: ArrayLike | None,
    dimension_numbers: Tree,
) -> optax.GradientTransformationExtraArgs:
    """Applies Optax's Newton-Schulz iteration, and scales each matrix according to its shape."""
    if isinstance(step_count, jax.Array):
        raise ValueError(
            f"ns_steps must be a Python integer, got the array {step_count}. Under "
            'optax.inject_hyperparams, pass static_args=("ns_steps",).'
        )
    step_count = checks.validate_integer("ns_steps", step_count, minimum=1)
    eps = checks.validate_non_negative("eps", eps)
    eps = jnp.maximum(eps, _MIN_EPS) if isinstance(eps, Array) else max(eps, _MIN_EPS)
    coefficients = _resolve_coefficients(coefficients, step_count)
    if consistent_rms is not None:
        consistent_rms = checks.validate_non_negative("consistent_rms", consistent_rms)

    def resolve_all_axes(tree: Tree) -> list[_MatrixAxes]:
        leaves = flatten_to_dict(tree)
        prefix_tree = masks.evaluate_mask(dimension_numbers, tree) if leaves else None
        entries = flatten_to_dict(prefix_tree, _is_dimension_entry)
        return [
            _resolve_axes(
                path, np.shape(leaf), get_prefix_entry(entries, path, "weight_dimension_numbers")
            )
            for path, leaf in leaves.items()
        ]

    def init(params: Tree) -> optax.EmptyState:
        resolve_all_axes(params)
        return optax.EmptyState()

    def update(updates: Tree, state: optax.OptState, params: Tree = None) -> tuple[Tree, Tree]:
        new_leaves = []
        leaves = flatten_to_dict(updates).items()
        for (path, leaf), axes in zip(leaves, resolve_all_axes(updates), strict=True):
            if varying_axes := sharding.get_varying_axes(leaf):
                raise ValueError(
                    f"The update at {format_paths(path)} varies along the shard_map axes "
                    f"{varying_axes}, and a shard of a matrix cannot be orthogonalized alone. Take "
                    "the step outside the shard_map."
                )
            fan_in, fan_out = (math.prod(leaf.shape[axis] for axis in side) for side in axes)
            scale: Leaf = math.sqrt(max(1, fan_out / max(fan_in, 1)))
            if consistent_rms is not None:
                scale = consistent_rms * math.sqrt(max(fan_in, fan_out))
            new_leaf = _orthogonalize_leaf(leaf, coefficients, eps, scale, axes, step_count)
            new_leaves.append(sharding.block_if_multi_device(new_leaf))
        return jax.tree.unflatten(jax.tree.structure(updates), new_leaves), state

    return create_stage(init, update)


def _resolve_coefficients(coefficients: Any, step_count: int) -> Any:
    """Validates ``ns_coeffs``, and looks up one of Optax's presets if it is a string."""
    if isinstance(coefficients, str):
        with jax.ensure_compile_time_eval():
            state = optax.contrib.muon(0.0, coefficients, step_count).init(
                np.zeros((1, 1), np.float32)
            )
        return np.asarray(optax.tree.get(state, "ns_coeffs"))
    shape = jnp.shape(jnp.asarray(coefficients))
    if shape != (3,) and not (shape[1:] == (3,) and shape[0] <= step_count):
        raise ValueError(
            f"ns_coeffs must be a preset's name, 3 numbers, or 3 numbers for each of at most "
            f"ns_steps={step_count} iterations, got shape {shape}."
        )
    return coefficients


def _is_dimension_entry(node: Tree) -> bool:
    return node is None or isinstance(node, MuonDimensionNumbers)


def _resolve_axes(
    path: Path, shape: tuple[int, ...], dimension_numbers: MuonDimensionNumbers | None
) -> _MatrixAxes:
    rank = len(shape)
    if dimension_numbers is None and rank != 2:
        raise ValueError(
            f"The parameter at {format_paths(path)} has shape {shape}, and is not a matrix. "
            "Specify its axes in weight_dimension_numbers, or assign it to adamw with "
            "optax.partition."
        )
    inputs, outputs = (np.ravel(x).tolist() for x in dimension_numbers or MuonDimensionNumbers())
    axes = [axis % rank for axis in inputs + outputs if -rank <= axis < rank]
    if not (inputs and outputs) or len(set(axes)) < len(inputs + outputs):
        raise ValueError(
            f"The parameter at {format_paths(path)} has shape {shape}, for which "
            f"{dimension_numbers} in weight_dimension_numbers does not name distinct axes."
        )
    return _MatrixAxes(tuple(axes[: len(inputs)]), tuple(axes[len(inputs) :]))


@jax.jit(static_argnums=(4, 5))
def _orthogonalize_leaf(
    leaf: Array, coefficients: Leaf, eps: Leaf, scale: Leaf, axes: _MatrixAxes, step_count: int
) -> Array:
    matrix_axes = axes.input_axes + axes.output_axes
    # With a momentum of 0, Optax's transformation is only the Newton-Schulz iteration.
    iteration = optax.contrib.scale_by_muon(
        coefficients,
        step_count,
        0,
        eps,
        nesterov=False,
        weight_dimension_numbers=MuonDimensionNumbers(*axes),
    )

    def orthogonalize_batch(matrices: Array) -> Array:
        # The result does not depend on a large matrix's scale, but its norm would overflow.
        magnitude = jnp.abs(lax.stop_gradient(matrices)).max(matrix_axes, keepdims=True, initial=0)
        matrices *= cast_array(_MAX_MAGNITUDE / jnp.maximum(magnitude, _MAX_MAGNITUDE), leaf.dtype)
        with jax.numpy_rank_promotion("allow"):
            result, _ = iteration.update(matrices, iteration.init(matrices))
            return result * cast_array(scale, leaf.dtype)

    def orthogonalize_by_layer(array: Array, axis: int) -> Array:
        # The iteration needs several copies of its input, so layers are processed in place, one by
        # one. In case they are sharded, each iteration takes one for each device.
        device_count = math.gcd(array.shape[axis], max(jax.typeof(array).sharding.mesh.size, 1))
        stack = array.reshape(*array.shape[:axis], device_count, -1, *array.shape[axis + 1 :])

        def update_layer(index: Array, stack: Array) -> Array:
            layer = lax.dynamic_index_in_dim(stack, index, axis + 1, keepdims=False)
            return lax.dynamic_update_index_in_dim(
                stack, orthogonalize_batch(layer), index, axis + 1
            )

        return lax.fori_loop(0, stack.shape[axis + 1], update_layer, stack).reshape(array.shape)

    def orthogonalize_array(array: Array) -> Array:
        batch_axis = next((axis for axis in range(array.ndim) if axis not in matrix_axes), None)
        if batch_axis is None or not array.size:
            return orthogonalize_batch(array)
        # The CPU backend needs the whole batch to use all its cores.
        return lax.platform_dependent(
            array, cpu=orthogonalize_batch, default=lambda x: orthogonalize_by_layer(x, batch_axis)
        )

    if (out_sharding := sharding.get_explicit_sharding(leaf)) is None:
        return orthogonalize_array(leaf)
    with jax.sharding.use_abstract_mesh(out_sharding.mesh):  # type: ignore[arg-type]
        return jax.sharding.auto_axes(orthogonalize_array, out_sharding=out_sharding)(leaf)


def decay_updated_params(
    weight_decay: optax.ScalarOrSchedule, mask: Tree, lazy: Lazy
) -> optax.GradientTransformationExtraArgs:
    """``optax.add_decayed_weights``, except for the groups to which ``lazy`` gave a zero update."""
    decay = create_weight_decay(weight_decay, mask)

    def update(updates: Tree, state: optax.OptState, params: Tree = None) -> tuple[Tree, Tree]:
        param_leaves, structure = jax.tree.flatten(get_params_for_decay(updates, params))
        layout = GroupLayout.create(updates, groups.validate_lazy(lazy))
        updates_by_key = dict(zip(layout.keys or (), layout.leaves, strict=False))
        update_masks = layout.compute_update_masks(updates_by_key, None)
        masked_params = jax.tree.unflatten(structure, map(apply_mask, update_masks, param_leaves))
        return decay.update(updates, state, masked_params)

    return create_stage(decay.init, update)
