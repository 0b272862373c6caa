"""``value_and_grad``: the gradient of a batch, accumulated over its microbatches in one step."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from .._trees import checks, sharding
from .._trees.paths import Tree
from . import arguments
from .loss import PureLoss, StatefulLoss, ignore_variables
from .microbatches import BatchResult, MicrobatchScan


def value_and_grad(
    loss: Callable[..., Any],
    microbatches: int,
    *,
    weight: Callable[[Tree], ArrayLike] | None = None,
    has_aux: bool = False,
    dtype: DTypeLike | None = None,
    axis: str | tuple[str, ...] | None = None,
) -> Callable[..., tuple[Any, Tree]]:
    """``jax.value_and_grad`` with gradient accumulation over ``microbatches``.

        value = sum(weight_i loss_i) / sum(weight_i)

    The result is that of the whole batch, in the memory of one microbatch. A microbatch of weight 0
    adds nothing, even if its loss is NaN, and a batch of weight 0 gives zeros. Use it in ``jit``.

    Args:
        loss: ``loss(params, batch, *rest)``, the mean over a microbatch. Only ``batch`` is split.
            Each microbatch and device gets its own derivative of every PRNG key in ``rest``.
        microbatches: The number of equal, consecutive slices of the leading axis of ``batch``.
        weight: Maps a microbatch to its sample weight, such as its number of tokens. By default
            all microbatches have equal weight.
        has_aux: Whether ``loss`` returns ``(value, aux)``. Each microbatch's ``aux`` is stacked, in
            batch order. With ``axis``, there are ``microbatches`` entries for each device.
        dtype: The dtype of the accumulated gradient; by default the params', but at least float32.
            A 16-bit dtype is rounded stochastically.
        axis: The data-parallel axis of the current mesh. Each device then accumulates its own
            examples, and the gradients are all-reduced once.

    Returns:
        A function of ``(params, batch, *rest)`` that returns ``(value, grads)``, or
        ``((value, aux), grads)`` with ``has_aux``. A non-float leaf has the gradient ``None``.

    Examples:
        >>> def loss(w, batch):
        ...     return (w * batch["x"]).mean(where=batch["mask"])
        >>> gradient = bc.value_and_grad(loss, 2, weight=lambda batch: batch["mask"].sum())
        >>> batch = {"x": jnp.array([1.0, 2.0, 6.0, 9.0]), "mask": jnp.arange(4) < 3}
        >>> print(*gradient(2.0, batch))
        6.0 3.0
    """
    options = GradientOptions.create(microbatches, weight, has_aux, dtype, axis)

    def compute_gradient(
        params: Tree, batch: Tree, *args: Tree, **kwargs: Tree
    ) -> tuple[Any, Tree]:
        result = compute_batch_result(
            ignore_variables(loss), options, params, None, batch, args, kwargs
        )
        return options.format_result(result)

    return compute_gradient


@dataclasses.dataclass(frozen=True)
class GradientOptions:
    """The validated arguments of ``value_and_grad``."""

    microbatch_count: int
    compute_weight: Callable[[Tree], ArrayLike] | None
    has_aux: bool
    dtype: np.dtype | None
    axes: tuple[str, ...]

    @classmethod
    def create(
        cls,
        microbatches: int,
        weight: Callable[[Tree], ArrayLike] | None,
        has_aux: bool,
        dtype: DTypeLike | None,
        axis: str | tuple[str, ...] | None,
    ) -> Self:
        microbatch_count = checks.validate_integer("microbatches", microbatches, minimum=1)
        dtype = None if dtype is None else jax.dtypes.canonicalize_dtype(dtype)
        if dtype is not None and not (jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1):
            raise ValueError(f"dtype must be floating-point, of at least 16 bits, got {dtype}.")
        axes = (axis,) if isinstance(axis, str) else tuple(axis or ())
        return cls(microbatch_count, weight, has_aux, dtype, axes)

    def format_result(self, result: BatchResult) -> tuple[Any, Tree]:
        """Returns ``result`` in the form of ``jax.value_and_grad``."""
        return ((result.value, result.aux) if self.has_aux else result.value), result.gradients


def compute_batch_result(
    loss: StatefulLoss,
    options: GradientOptions,
    params: Tree,
    variables: Tree,
    batch: Tree,
    args: tuple,
    kwargs: dict[str, Tree],
) -> BatchResult:
    """Differentiates ``loss``, and threads the arrays of ``variables`` through the microbatches."""
    device_count = arguments.count_devices(options.axes)
    batch_size = arguments.check_batch(batch, options.microbatch_count, device_count)
    if options.microbatch_count * device_count > 1:
        arguments.check_no_batched_arguments(args, kwargs, batch_size)

    pure_loss = PureLoss(loss, options.has_aux, params, args, kwargs)
    scan = MicrobatchScan(
        pure_loss, options.microbatch_count, options.compute_weight, options.dtype, options.axes
    )
    return _run_on_each_device(
        scan, pure_loss.trainable_params, pure_loss.constants, variables, batch
    )


def _run_on_each_device(
    scan: MicrobatchScan, params: Tree, constants: Tree, variables: Tree, batch: Tree
) -> BatchResult:
    """Runs ``scan`` in a ``shard_map``, since XLA would not move the all-reduce out of its loop."""
    replicated_inputs: tuple[Tree, Tree, Tree] = jax.tree.map(
        lambda leaf: sharding.reshard_for_shard_map(leaf, scan.axes, False),
        (params, constants, variables),
    )
    if not scan.axes:
        return scan.accumulate_gradients(*replicated_inputs, batch)
    replicated, batch_spec = jax.P(), jax.P(scan.axes)
    run_sharded = jax.shard_map(
        scan.accumulate_gradients,
        in_specs=(replicated, replicated, replicated, batch_spec),
        out_specs=BatchResult(replicated, batch_spec, replicated, replicated),  # type: ignore[arg-type]
        axis_names=set(scan.axes),
        check_vma=False,  # The loss was not written for shard_map.
    )
    batch = jax.tree.map(lambda leaf: sharding.reshard_for_shard_map(leaf, scan.axes, True), batch)
    result = jax.jit(run_sharded)(*replicated_inputs, batch)
    return result._replace(gradients=jax.tree.map(sharding.reshard_like, result.gradients, params))
