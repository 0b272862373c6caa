"""Compiles a training step from abstract params, to get its memory before any is allocated."""

from collections.abc import Callable
from typing import Any

import jax
import optax


def compile_step(
    take_step: Callable, tx: optax.GradientTransformation, shapes: Any, batch: Any
) -> jax.stages.Compiled:
    """Compiles ``take_step(params, state, batch) -> (params, state, value)``, with donation."""
    # An abstract state has no shardings, and the default ones are not in host memory.
    shardings = None, jax.jit(tx.init).lower(shapes).compile().output_shardings, None
    jitted = jax.jit(
        take_step, donate_argnums=(0, 1), in_shardings=shardings, out_shardings=shardings
    )
    return jitted.lower(shapes, jax.eval_shape(tx.init, shapes), batch).compile()


def count_peak_bytes(memory: Any) -> int:
    """Returns the device memory of a call, from the ``memory_analysis()`` of its program."""
    retained_bytes = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes + retained_bytes
