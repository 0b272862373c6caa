"""``guard``: skipping and clipping."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    assert_close,
    assert_same_bits,
    compute_updates,
    create_small_tree,
    sample_normal,
    scan_updates,
)
from test_accumulate import PARAMS, any_inner

import optax_biascorr as bc


@pytest.mark.lenient
@any_inner
def test_a_skipped_update_leaves_the_inner_state_unchanged(inner):
    tx = bc.guard(inner)
    _, params, state = scan_updates(tx, PARAMS, create_small_tree(3))
    bad = create_small_tree(3, seed=1)
    bad["w"] = bad["w"].at[:, 1, 2].set(jnp.array([np.nan, np.inf, -np.inf]))
    _, after, skipped = scan_updates(tx, params, bad, state)
    assert_same_bits((after, skipped.inner_state), (params, state.inner_state))
    assert bc.diagnostics(skipped)["total_skips"] == 3


@pytest.mark.parametrize("scale", [0, 1e-3, 1, 1e3])
def test_clipping_matches_optax(scale):
    gradients = jax.tree.map(lambda g: scale * g, create_small_tree(3))
    candidate = compute_updates(bc.guard(optax.identity(), 2.0), gradients)
    assert_close(
        candidate, compute_updates(optax.clip_by_global_norm(2.0), gradients), rtol=1e-6, atol=0
    )


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1e20, "float32"),
        (1e30, "bfloat16"),
        (6e4, "float16"),
        (1, "bfloat16"),
        (1e25j, "complex64"),
    ],
)
def test_the_norm_neither_overflows_nor_underflows(value, dtype):
    tx, gradient = bc.guard(optax.identity(), 1.0), jnp.full((64, 64), value, dtype)
    updates, state = jax.jit(tx.update)(gradient, tx.init(gradient))
    assert_close(bc.diagnostics(state)["grad_norm"], 64 * abs(gradient[0, 0].item()))
    assert_close(jnp.abs(updates), 1 / 64)


def test_non_finite_gradients_are_always_skipped():
    updates, _, state = scan_updates(bc.guard(bc.adam(1.0)), jnp.zeros(()), jnp.full(1000, jnp.nan))
    assert not updates.any()
    assert bc.diagnostics(state)["consecutive_skips"] == 1000


def test_guard_around_accumulate_raises():
    tx = bc.guard(optax.chain(bc.accumulate(bc.adam(1.0), 2)))
    with pytest.raises(ValueError, match=r"accumulate\(guard\("):
        tx.init(sample_normal(2))
