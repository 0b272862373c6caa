"""``average_params`` and ``averaged_params``."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    assert_close,
    assert_same_bits,
    create_small_tree,
    index_tree,
    sample_normal,
    scan_apply_gradients,
    scan_updates,
)

import optax_biascorr as bc

pytestmark = pytest.mark.lenient


def compute_weighted_mean(values, decays):
    """A value's coefficient is its ``1 - decay`` times the product of all later decays."""
    fractions = [(1 - d) * np.prod(decays[n + 1 :]) for n, d in enumerate(decays)]
    return np.average(np.asarray(values, float), 0, fractions)


@pytest.mark.parametrize("steps", [1, 2, 30])
@pytest.mark.parametrize(
    ("decay", "decays"),
    [
        (0.999, np.full(30, 0.999)),
        (lambda count: count / (count + 1), np.arange(30) / np.arange(1, 31)),
        (bc.half_life(50), 2 ** (-np.arange(1, 31) / 50)),
    ],
)
def test_the_average_is_the_weighted_mean_from_the_first_update(decay, decays, steps):
    tx = optax.chain(bc.adam(optax.linear_schedule(0, 1, 5)), bc.average_params(decay))
    start = jnp.array([0.0, -0.0, 5.0])
    updates, params, state = scan_updates(
        tx, start, sample_normal(steps, 3), weight=np.arange(1, steps + 1)
    )
    expected = compute_weighted_mean(start + np.cumsum(updates, 0), decays[:steps])
    assert_close(jax.jit(bc.averaged_params)(state, params), expected)
    assert_same_bits(bc.averaged_params(tx.init(start), start), start)


@pytest.mark.parametrize("take_steps", [scan_updates, scan_apply_gradients])
def test_the_average_counts_only_updates_and_keeps_frozen_leaves(take_steps):
    inner = optax.chain(bc.adam(0.1), bc.average_params(0.9))
    inner = optax.partition({0: inner, 1: optax.set_to_zero()}, {"w": 0, "b": 1})
    gradients = create_small_tree(6)
    microbatches = jax.tree.map(lambda g: g.repeat(3, axis=0).at[3].set(np.nan), gradients)
    params, state = take_steps(
        bc.accumulate(bc.guard(inner), 3), create_small_tree(), microbatches
    )[-2:]
    path = create_small_tree()["w"] + scan_updates(
        bc.adam(0.1), create_small_tree(), index_tree(gradients, np.r_[0, 2:6])
    )[0]["w"].cumsum(0)
    expected = {"w": compute_weighted_mean(path, [0.9] * 5), "b": create_small_tree()["b"]}
    assert_close(bc.averaged_params(state, params), expected)


@pytest.mark.parametrize("wrap", [bc.guard, lambda tx: bc.accumulate(tx, 2)])
def test_averaging_outside_a_wrapper_raises(wrap):
    tx = optax.chain(wrap(bc.adam(0.1)), bc.average_params(0.9))
    for use in (
        lambda s: bc.averaged_params(s, 0.0),
        lambda s: bc.apply_gradients(tx, 1.0, s, 0.0),
    ):
        with pytest.raises(ValueError, match="Put it inside"):
            use(tx.init(0.0))


AVERAGE, DESCEND = bc.average_params(0.9), optax.scale_by_learning_rate(1e-3)


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(bc.scale_by_adam(), AVERAGE, DESCEND),
        optax.chain(AVERAGE, bc.adam(0.1)),
        optax.chain(bc.guard(optax.chain(bc.adam(0.1), AVERAGE)), optax.ema(0.9)),
        bc.accumulate(optax.named_chain(("z", AVERAGE), ("a", optax.sgd(lambda _: 0.1))), 2),
    ],
)
def test_averaging_before_a_stage_that_changes_the_updates_raises(tx):
    state = jax.jit(tx.init)(0.0)
    for use in (
        lambda: bc.averaged_params(state, 0.0),
        lambda: scan_apply_gradients(tx, 0.0, sample_normal(1)),
    ):
        with pytest.raises(ValueError, match="Chain it last"):
            use()


def test_rounding_and_the_stages_of_other_leaves_may_follow():
    tx = optax.chain(
        optax.masked(optax.chain(optax.sgd(1.0), AVERAGE), {"w": True, "b": False}),
        optax.masked(DESCEND, {"w": False, "b": True}),
        optax.snapshot("norm", optax.tree.norm),
        bc.round_stochastically(),
    )
    params, state = scan_apply_gradients(tx, create_small_tree(), create_small_tree(1, seed=1))
    assert_close(bc.averaged_params((state, params), params), params)


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_the_average_tracks_bfloat16_params(dtype):
    tx = optax.chain(bc.adam(1e-3), bc.average_params(0.999, dtype=dtype))
    params, state = scan_apply_gradients(
        tx, jnp.ones(4096, jnp.bfloat16), jnp.ones((200, 4096), jnp.bfloat16)
    )
    assert state[1].params_average.dtype == (dtype or jnp.float32)
    assert bc.averaged_params(state, params).dtype == jnp.bfloat16
    expected = compute_weighted_mean(1 - 1e-3 * np.arange(1, 201), [0.999] * 200)
    assert_close(bc.averaged_params(state, params.astype(float)).mean(), expected, rtol=2e-3)


def test_the_average_survives_nnx_a_checkpoint_and_a_transfer_to_a_larger_model():
    from flax import nnx

    from optax_biascorr.flax import Optimizer

    tx = optax.chain(bc.adam(1.0, lazy="leaf"), bc.average_params(0.5))
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    optimizer = Optimizer(model, tx, wrt=nnx.Param)
    for _ in range(2):
        optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    assert_close(bc.averaged_params(nnx.state(optimizer), nnx.state(model))["bias"][...], -5 / 3)

    grown = nnx.to_pure_dict(nnx.state(model)) | {"new": jnp.full(2, 7.0)}
    bc.Checkpointer("run").save(2, bc.transfer(optimizer.opt_state, tx.init(grown)))
    state = bc.Checkpointer("run").restore(tx.init(grown)).tree
    assert_close(bc.averaged_params(state, grown)["new"], 7)
    params, state = scan_apply_gradients(
        tx, grown, jax.tree.map(lambda x: jnp.ones((1, *x.shape)), grown), state
    )
    means = bc.averaged_params(state, params)
    assert_close([means["new"], means["bias"]], [6, -17 / 7])


@pytest.mark.lenient
def test_averaged_batch_statistics_exclude_a_skipped_step():
    average = bc.average_params(0.9)
    take_step, retained = jax.jit(average.update), average.init(jnp.ones(()))
    for statistic, weight in [(1.0, 1.0), (np.nan, 0.0), (3.0, 1.0)]:
        _, retained = take_step(jnp.zeros(()), retained, statistic, weight=weight)
    assert_close(bc.averaged_params(retained, jnp.ones(())), np.float32((0.9 * 1 + 3) / 1.9))
