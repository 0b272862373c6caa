"""The global gradient norm, without overflow and without temporaries."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._trees import sharding
from .._trees.arrays import cast_array, compute_safe_sqrt, square_magnitude, upcast_tree
from .._trees.paths import Tree


@jax.jit  # Otherwise its cond would be compiled again on every eager call.
def compute_global_norm(
    gradients: Tree, previous_norm: Array, should_update: Array | None
) -> Array:
    """Returns the norm of ``gradients``, or ``previous_norm`` if ``should_update`` is false.

    The norm is finite if the gradients are, and it is in the range of ``previous_norm.dtype``.
    Gradients from 1e19 up overflow when squared, so they need a second, scaled sum. The CPU
    computes that only if it must. An accelerator computes both, since the host would wait for a
    branch.
    """
    leaves, dtype = jax.tree.leaves(gradients), previous_norm.dtype
    scale = jnp.asarray(2.0 ** -(jnp.finfo(dtype).maxexp * 2 // 3), dtype)

    def combine_sums(sums: list[Array]) -> Array:
        totals = [sharding.psum_varying_axes(cast_array(x, dtype), previous_norm) for x in sums]
        return compute_safe_sqrt(jnp.stack([jnp.zeros_like(previous_norm), *totals]).sum())

    def compute_scaled_norm() -> Array:
        return combine_sums([_sum_squares(lax.stop_gradient(x), scale) for x in leaves]) / scale

    def compute_norm_with_fallback() -> Array:
        norm = combine_sums([_sum_squares(leaf, None) for leaf in leaves])
        return lax.cond(jnp.isinf(norm), compute_scaled_norm, lambda: norm)

    def compute_norm_on_cpu() -> Array:
        if should_update is None:
            return compute_norm_with_fallback()
        return lax.cond(should_update, compute_norm_with_fallback, lambda: previous_norm)

    def compute_norm_on_accelerator() -> Array:
        complex_dtype = np.result_type(dtype, np.complex64)
        sums = [cast_array(_sum_plain_and_scaled_squares(x, scale), complex_dtype) for x in leaves]
        totals = (sharding.psum_varying_axes(x, previous_norm) for x in sums)
        total = sum(totals, jnp.zeros((), complex_dtype))
        norm, scaled_norm = compute_safe_sqrt(total.real), compute_safe_sqrt(total.imag)
        norm = jnp.where(jnp.isinf(norm), lax.stop_gradient(scaled_norm) / scale, norm)
        return norm if should_update is None else jnp.where(should_update, norm, previous_norm)

    return lax.platform_dependent(cpu=compute_norm_on_cpu, default=compute_norm_on_accelerator)


def _compute_squares(gradient: Array, scale: Array | None) -> Array:
    gradient = upcast_tree(gradient)
    return square_magnitude(
        gradient if scale is None else gradient * cast_array(scale, gradient.dtype)
    )


@jax.jit
def _sum_squares(gradient: Array, scale: Array | None) -> Array:
    # XLA fuses a sum only with producers that have no other user. The barrier keeps it from sharing
    # the upcast gradient or the broadcast scale, which would be a temporary of the leaf's size.
    return _compute_squares(*lax.optimization_barrier((gradient, scale))).sum()


@jax.jit
def _sum_plain_and_scaled_squares(gradient: Array, scale: Array) -> Array:
    # As one complex number, the two sums are one reduction in each kernel and one all-reduce.
    return lax.complex(_compute_squares(gradient, None), _compute_squares(gradient, scale)).sum()
