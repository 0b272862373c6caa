"""Variable batch sizes: ``half_life`` and ``weight=``."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    ReferenceAdam,
    assert_close,
    assert_same_bits,
    compute_step_errors,
    sample_normal,
    scan_apply_gradients,
    scan_updates,
)

import optax_biascorr as bc

TOKENS = np.random.default_rng(0).choice([1, 512, 4096, 10**6], 60)


@pytest.mark.parametrize("n", [1e4, 1e7, 1e9])
def test_half_life_decays_by_sample_weight(n):
    gradients, adam = sample_normal(60, 256), ReferenceAdam()
    expected = [
        -adam(g, 2 ** (-t * 100 / n), 2 ** (-t / n)) for g, t in zip(gradients, TOKENS, strict=True)
    ]
    tx = bc.adam(1.0, bc.half_life(n / 100), bc.half_life(n))
    updates, _, state = scan_updates(tx, gradients[0], gradients, weight=TOKENS)
    assert compute_step_errors(updates, expected).max() < 2e-6
    assert_close(
        bc.diagnostics(state)["nu_weight"], -np.expm1(-np.log(2) * TOKENS.sum() / n), 3e-7, 0
    )


@pytest.mark.lenient
@pytest.mark.parametrize("take_steps", [scan_updates, scan_apply_gradients])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: bc.accumulate(bc.guard(tx), 4),
        lambda tx: bc.accumulate(bc.accumulate(tx, 2), 2),
        lambda tx: bc.accumulate(optax.apply_if_finite(optax.partition({0: tx}, 0), 1), 4),
    ],
)
def test_accumulate_passes_the_total_sample_weight_of_the_window(wrap, take_steps):
    tx, gradients = bc.adamw(0.1, b2=bc.half_life(2e6)), sample_normal(15, 8)
    expected = scan_updates(tx, gradients[0], gradients, weight=TOKENS.reshape(15, 4).sum(1))[1]
    actual = take_steps(wrap(tx), gradients[0], gradients.repeat(4, 0), weight=TOKENS)[-2]
    assert_close(actual, expected)


class WrapperState(NamedTuple):
    hidden: optax.OptState


def wrap_state(inner):
    """A user-defined wrapper."""

    def update(updates, state, params=None, **extra_args):
        updates, hidden = inner.update(updates, state.hidden, params, **extra_args)
        return updates, WrapperState(hidden)

    return optax.GradientTransformationExtraArgs(
        lambda params: WrapperState(inner.init(params)), update
    )


@pytest.mark.lenient
@pytest.mark.parametrize("take_steps", [scan_updates, scan_apply_gradients])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.contrib.schedule_free(tx, 0.1),
        lambda tx: bc.guard(optax.chain(optax.contrib.schedule_free(tx, 0.1))),
        lambda tx: optax.conditionally_transform(bc.guard(wrap_state(tx)), lambda _: True),
        lambda tx: wrap_state(bc.guard(tx)),
    ],
)
def test_the_sample_weight_passes_any_wrapper_that_forwards_keywords(wrap, take_steps):
    tx = bc.accumulate(wrap(bc.adamw(0.1, b2=bc.half_life(1e7))), 2)
    state = take_steps(tx, sample_normal(3), sample_normal(2, 3), weight=jnp.array([4e6, 6e6]))[-1]
    assert_close(bc.diagnostics(state)["nu_weight"], 0.5)


DECREASING = optax.linear_schedule(1, 0, 9)


@pytest.mark.lenient
@pytest.mark.parametrize("compile_", [jax.jit, lambda f: f])
@pytest.mark.parametrize(
    "tx",
    [
        bc.amsgrad(DECREASING, b2=bc.half_life(10)),
        bc.adamw(DECREASING, weight_decay=DECREASING, lazy="leaf"),
        optax.chain(bc.radam(DECREASING), bc.average_params(0.9)),
    ],
)
def test_weight_zero_skips_the_update(tx, compile_):
    _, params, state = scan_updates(
        tx, sample_normal(4, dtype=jnp.bfloat16), sample_normal(3, 4, dtype=jnp.bfloat16)
    )
    updates, after = compile_(tx.update)(params * np.nan, state, params, weight=0)
    assert not updates.any()
    assert_same_bits(after, state)


@pytest.mark.lenient
def test_under_guard_weight_zero_is_neither_an_update_nor_a_skip():
    tx, gradients = bc.guard(optax.adam(DECREASING)), jnp.array([1, np.nan, 5, 2])
    _, params, state = scan_updates(tx, 0.0, gradients, weight=jnp.array([1, 0, 0, 3]))
    assert_same_bits((params, state), scan_updates(tx, 0.0, jnp.array([1.0, 2.0]))[1:])
    assert not bc.diagnostics(tx.update(1.0, state, weight=0)[1])["updated"]


def test_an_invalid_half_life_or_weight_raises():
    with pytest.raises(ValueError, match=r"half_life .* 0"):
        bc.half_life(0)
    tx = bc.adam(1.0, b2=bc.half_life(10))
    with pytest.raises(ValueError, match=r"weight .* -1"):
        tx.update(1.0, tx.init(0.0), weight=-1)
    with pytest.raises(TypeError, match=r"weights=.*weight="):
        tx.update(1.0, tx.init(0.0), weights=2)
    assert jnp.isnan(jax.jit(tx.update)(1.0, tx.init(0.0), weight=-1)[0])
    assert_close(tx.update(1.0, tx.init(0.0), weight=5 * 10**9)[0], -1)


@pytest.mark.lenient
@pytest.mark.parametrize("take_steps", [scan_updates, scan_apply_gradients])
def test_a_misspelled_weight_raises_unless_a_stage_uses_it(take_steps):
    def compute_movement(inner):
        return take_steps(
            bc.accumulate(bc.guard(inner), 1), 0.0, jnp.ones(1), weights=jnp.array([3])
        )[-2]

    with pytest.raises(TypeError, match=r"weights=.*weight="):
        compute_movement(bc.adamw(1.0))
    keyword_consumer = optax.GradientTransformationExtraArgs(
        optax.init_empty_state, lambda g, state, params, weights=1, **_: (g * weights, state)
    )
    assert compute_movement(optax.chain(keyword_consumer)) == 3


@pytest.mark.parametrize("tx", [bc.accumulate(optax.sgd(1.0), 2), bc.adam(1.0, b2=bc.half_life(9))])
def test_any_keyword_similar_to_weight_raises(tx):
    state = tx.init(0.0)
    for name in ("wieght", "weigth", "Weight", "WEIGHT"):
        with pytest.raises(TypeError, match=f"{name}=.*mean weight="):
            tx.update(1.0, state, **{name: np.int32(3)})
    for others in ({"kl_weight": 3}, {"value": 3}, {"height": 3, "weight": 1}):
        assert_same_bits(tx.update(1.0, state, **others), tx.update(1.0, state))
