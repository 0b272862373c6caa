"""Checks for the arguments and the result of a loss that runs on microbatches."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._trees.arrays import is_array, is_subdtype, is_typed_key
from .._trees.paths import Leaf, Path, Tree, flatten_to_dict, format_list, format_paths

NNX_REMEDY = "For an NNX model, use optax_biascorr.flax.value_and_grad, or Optimizer.minimize."


def has_raw_key_layout(leaf: Leaf) -> bool:
    """Returns whether ``leaf`` has the dtype and last dimension of a ``jax.random.PRNGKey``."""
    if not is_subdtype(leaf, jnp.uint32):
        return False
    return leaf.shape[-1:] == jax.eval_shape(jax.random.PRNGKey, 0).shape


def count_devices(axes: tuple[str, ...]) -> int:
    """Returns the number of devices along ``axes`` of the current mesh."""
    mesh = jax.sharding.get_abstract_mesh()
    axis_sizes = {name: size for name, size in mesh.shape.items() if name not in mesh.manual_axes}
    if unknown_axes := [name for name in axes if name not in axis_sizes]:
        raise ValueError(
            f"axis={unknown_axes[0]!r} is not in the current mesh, whose axes outside shard_map "
            f"are {axis_sizes}. Call the gradient function under jax.set_mesh(mesh)."
        )
    return math.prod(axis_sizes[name] for name in axes)


def check_batch(batch: Tree, microbatch_count: int, device_count: int) -> int:
    """Returns the batch size, after checking that ``batch`` splits into equal microbatches."""
    shapes = {path: np.shape(leaf) for path, leaf in flatten_to_dict(batch).items()}
    leading_shapes = {shape[:1] for shape in shapes.values()}
    if len(leading_shapes) != 1 or () in leading_shapes:
        actual = format_list(
            f"{format_paths(path)} has shape {shape}" for path, shape in shapes.items()
        )
        raise ValueError(
            f"The leaves of batch must share their leading axis, but {actual or 'it has none'}. "
            "Pass arrays that must not be split as further arguments."
        )
    ((batch_size,),) = leading_shapes
    if not batch_size or batch_size % (microbatch_count * device_count):
        per_device = f" on each of {device_count} devices" if device_count > 1 else ""
        raise ValueError(
            f"batch has {batch_size} rows, which do not divide into {microbatch_count} "
            f"microbatches{per_device}. Pad it with rows of sample weight 0."
        )
    return batch_size


def check_no_batched_arguments(args: tuple, kwargs: dict[str, Tree], batch_size: int) -> None:
    """Raises for a bare array that has the batch's length, since it would broadcast unsplit."""
    arguments = {f"at position {index}": value for index, value in enumerate(args, 2)}
    for name, value in (arguments | {repr(key): value for key, value in kwargs.items()}).items():
        has_batch_size = is_array(value) and value.shape[:1] == (batch_size,)
        if has_batch_size and not (is_typed_key(value) or has_raw_key_layout(value)):
            raise ValueError(
                f"The argument {name} has shape {value.shape} and batch has {batch_size} rows, but "
                "only batch is split into microbatches. Pass per-example arrays together, as in "
                "gradient(params, (x, y)). To pass this array unsplit, wrap it in a tuple or dict."
            )


def check_no_keys(params: Tree) -> None:
    """Raises for a PRNG key in ``params``, which would repeat its dropout mask at every step."""
    if paths := [path for path, leaf in flatten_to_dict(params).items() if is_typed_key(leaf)]:
        raise ValueError(
            f"params has a PRNG key at {format_paths(*paths)}, which would be the same for every "
            "microbatch and step. Pass a new key at every step, as a further argument. "
            + NNX_REMEDY
        )


def split_loss_result(result: Tree, has_aux: bool) -> tuple[Array, Tree]:
    """Returns the ``(value, aux)`` of a loss, after checking that ``value`` is a real scalar."""
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"With has_aux=True, loss must return (value, aux), got {result!r:.80}.")
    value, aux = result if has_aux else (result, None)
    if not is_subdtype(value, jnp.floating) or np.ndim(value):
        raise TypeError(
            f"loss must return a real scalar unless has_aux=True, but returned {value!r:.80}."
        )
    return value, aux


def collect_mutable_arrays(params: Tree, args: tuple, kwargs: dict[str, Tree]) -> dict[Path, Array]:
    """Returns the arrays, by path, that a loss must not silently replace in place.

    A mapping among the further arguments is left out: ``nnx.merge`` changes an ``nnx.State`` in
    place, and its caller expects no write-back.
    """
    arguments = {f"argument {index}": value for index, value in enumerate(args, 2)} | kwargs
    objects = {name: value for name, value in arguments.items() if not isinstance(value, Mapping)}
    leaves = flatten_to_dict(objects) | flatten_to_dict({"params": params})
    return {path: leaf for path, leaf in leaves.items() if is_array(leaf)}


def check_not_mutated(mutated_paths: list[Path]) -> None:
    if mutated_paths:
        raise ValueError(
            f"loss changes {format_paths(*mutated_paths)} in place, and the change would be lost. "
            f"Return the new values with has_aux=True. {NNX_REMEDY}"
        )
