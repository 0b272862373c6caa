"""``transfer``: converting a running job's state to another optimizer."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    BF16_MOMENTS,
    assert_close,
    assert_same_bits,
    compute_updates,
    create_small_tree,
    get_types,
    sample_normal,
    scan_updates,
)

import optax_biascorr as bc

pytestmark = pytest.mark.lenient
PARAMS, EARLIER, LATER = (
    create_small_tree(),
    create_small_tree(12, seed=1),
    create_small_tree(100, seed=2),
)
RATE = optax.linear_schedule(0.1, 0.01, 60)
BETAS = {"b1": 0.9, "b2": 0.999}
LABELS = {"b": "x", "w": "y"}

PAIRS = {
    "recipe": (
        optax.MultiSteps(
            optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1), optax.adamw(RATE)), 3),
            3,
        ),
        bc.accumulate(bc.guard(bc.adamw(RATE), 1), 3),
    ),
    "window schedule": (
        optax.MultiSteps(optax.adam(RATE), lambda n: jnp.where(n < 3, 4, 2)),
        bc.accumulate(bc.adam(RATE), lambda n: jnp.where(n < 3, 4, 2)),
    ),
    "guard added": (bc.adamw(RATE), bc.guard(bc.adamw(RATE, lazy="row"))),
    "injected": (optax.inject_hyperparams(optax.adamw)(RATE), bc.adamw(RATE)),
    "decay schedule": (optax.adamw(0.1, weight_decay=RATE), bc.adamw(0.1, weight_decay=RATE)),
    "partition": (optax.partition({k: optax.adam(RATE) for k in "xy"}, LABELS), bc.adam(RATE)),
    "other state": (
        optax.chain(optax.adam(RATE), optax.ema(0.9)),
        bc.guard(optax.chain(optax.identity(), bc.adam(RATE), optax.ema(0.9))),
    ),
}


@pytest.mark.parametrize("direction", [1, -1], ids=["there", "back"])
@pytest.mark.parametrize("pair", PAIRS.values(), ids=PAIRS)
def test_the_next_hundred_steps_match_an_uninterrupted_run(pair, direction):
    old, new = pair[::direction]
    _, params, state = scan_updates(old, PARAMS, EARLIER)
    moved = bc.transfer(state, new.init(params), **BETAS)
    assert get_types(moved) == get_types(new.init(params))
    assert_close(
        scan_updates(new, params, LATER, moved)[0],
        scan_updates(old, params, LATER, state)[0],
        rtol=3e-5,
    )


def test_a_new_schedule_starts_at_the_running_count():
    state = scan_updates(bc.adam(0.5), PARAMS, EARLIER)[2]
    moved = bc.transfer(state, bc.adam(RATE).init(PARAMS))
    uninterrupted = scan_updates(bc.adam(RATE), PARAMS, EARLIER)[2]
    assert_close(
        compute_updates(bc.adam(RATE), LATER, moved),
        compute_updates(bc.adam(RATE), LATER, uninterrupted),
    )


def test_a_restarted_schedule_keeps_its_own_count_or_is_reported():
    tx = bc.adam(RATE)
    state = scan_updates(tx, PARAMS, EARLIER)[2]
    state = (*state[:3], state[3]._replace(count=jnp.int32(2)), state[4])
    assert bc.transfer(state, tx.init(PARAMS))[3].count == 2
    with pytest.warns(UserWarning, match=r"\['3'\]\['count'\]"):
        bc.transfer(state, bc.guard(tx).init(PARAMS))


def test_transfer_converts_dtypes_and_survives_donation_of_the_source():
    state = scan_updates(bc.adam(0.1), PARAMS, EARLIER)[2]
    expected = jax.tree.map(np.array, state[0])
    half = bc.transfer(state, bc.adam(0.1, **BF16_MOMENTS).init(PARAMS))
    full = bc.transfer(state, bc.adam(0.1).init(PARAMS))
    jax.tree.map(lambda x: x.delete(), state)
    assert half[0].nu["w"].dtype == jnp.bfloat16
    assert_close(half[0], expected, rtol=2**-8)
    assert_close(full[0], expected, rtol=0, atol=1e-12)


def test_new_parameters_start_from_zero_moments():
    state = scan_updates(bc.adam(1.0), PARAMS, EARLIER)[2]
    grown, later = PARAMS | {"a": jnp.zeros(2)}, LATER | {"a": sample_normal(100, 2)}
    with pytest.raises(ValueError, match='lazy="leaf"'):
        bc.transfer(state, bc.adam(1.0).init(grown))
    with pytest.warns(UserWarning, match=r"too large steps.*\['a'\]"):
        bc.transfer(state, optax.adam(1.0).init(grown), **BETAS)
    tx = bc.adam(1.0, lazy="leaf")
    expected = compute_updates(bc.adam(1.0), LATER, state) | {"a": compute_updates(tx, later["a"])}
    assert_close(compute_updates(tx, later, bc.transfer(state, tx.init(grown))), expected)


def test_moments_are_rescaled_for_optaxs_single_count():
    tx = bc.adam(1.0, b2=lambda count: jnp.where(count < 8, 0.5, 0.999), lazy="row")
    state = scan_updates(tx, jnp.zeros((2, 3)), jnp.full((12, 2, 3), 2.0).at[:9, 1].set(0))[2]
    moved = bc.transfer(state, optax.adam(1.0).init(jnp.zeros((2, 3))), **BETAS)
    assert_close(compute_updates(optax.adam(1.0), jnp.full((100, 2, 3), 2.0), moved), -1, rtol=3e-5)
    with pytest.raises(ValueError, match='lazy="row"'):
        bc.transfer(state, bc.adam(1.0, lazy="leaf").init(jnp.zeros((2, 3))))


def test_parameters_may_be_named_like_state():
    params = {"mu": sample_normal(2), "nu": sample_normal(2), "count": sample_normal(2)}
    tx = optax.chain(bc.adam(0.1), optax.ema(0.9))
    state = tx.update(params, tx.update(params, tx.init(params))[1])[1]
    assert_close(bc.transfer(state, tx.init(params)), state, atol=1e-12)
    assert bc.step_count((jax.tree.map(lambda x: x + 9, params), state)) == 2


def test_partition_groups_may_have_their_own_betas():
    def create_optimizer(module):
        return optax.partition(
            {"x": module.adam(1.0, b2=0.5), "y": module.adam(1.0, b2=0.9)}, LABELS
        )

    state = scan_updates(create_optimizer(optax), PARAMS, EARLIER)[2]
    moved = bc.transfer(state, create_optimizer(bc).init(PARAMS), b1=0.9, b2={"b": 0.5, "w": 0.9})
    assert_close(
        compute_updates(create_optimizer(bc), LATER, moved),
        compute_updates(create_optimizer(optax), LATER, state),
    )


@pytest.mark.parametrize("as_nnx_state", [False, True])
def test_transfer_accepts_an_nnx_optimizer(as_nnx_state):
    from flax import nnx

    view = nnx.state if as_nnx_state else lambda optimizer: optimizer.opt_state
    model = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
    old, new = (
        nnx.Optimizer(model, tx, wrt=nnx.Param)
        for tx in (optax.adam(RATE), bc.guard(bc.adam(RATE, lazy="leaf")))
    )
    for _ in range(3):
        old.update(model, nnx.state(model))
    moved = bc.transfer(view(old), view(new), **BETAS)
    nnx.update(new if view is nnx.state else new.opt_state, nnx.state(moved))
    gradients = nnx.clone(nnx.state(model))
    assert_close(new.update(model, gradients), old.update(model, gradients), rtol=3e-5)


@pytest.mark.parametrize(
    ("old", "new", "params", "message"),
    [
        (bc.accumulate(bc.adam(1.0), 5), bc.adam(1.0), PARAMS, "holds 2 microbatches"),
        (optax.MultiSteps(bc.adam(1.0), 5), bc.adam(1.0), PARAMS, "holds 2 microbatches"),
        (optax.adam(1.0), bc.adam(1.0), PARAMS, "b1=0.9, b2=0.999"),
        (bc.adam(1.0), optax.adam(1.0), PARAMS, "b1=0.9, b2=0.999"),
        (bc.adam(1.0), bc.radam(1.0), PARAMS, "b2="),
        (optax.sgd(1.0), bc.adam(1.0), PARAMS, "no parameter in common"),
        (bc.adam(1.0), bc.adam(1.0), {"params": PARAMS}, "no parameter in common"),
        (bc.adam(1.0), bc.adam(1.0), PARAMS | {"b": jnp.ones(4)}, r"\['b'\].* \(3,\).* \(4,\)"),
        (optax.chain(bc.adam(1.0), bc.adam(1.0)), bc.adam(1.0), PARAMS, "two sets"),
    ],
)
def test_an_invalid_transfer_raises(old, new, params, message):
    with pytest.raises(ValueError, match=message):
        bc.transfer(scan_updates(old, PARAMS, EARLIER)[2], new.init(params))


@pytest.mark.parametrize(
    ("old", "params", "message"),
    [
        (bc.adam(1.0), {"w": PARAMS["w"]}, r"Moments were dropped.*\['b'\]"),
        (bc.amsgrad(1.0), PARAMS, "maximum was dropped"),
        (optax.chain(bc.adam(1.0), optax.trace(0.9)), PARAMS, r"\['trace'\]\['w'\]"),
    ],
)
def test_dropped_state_is_reported(old, params, message):
    with pytest.warns(UserWarning, match=message):
        bc.transfer(scan_updates(old, PARAMS, EARLIER)[2], bc.adam(1.0).init(params))


def test_an_abstract_like_raises_unless_the_source_fills_it():
    source = bc.adam(1.0).update(PARAMS, bc.adam(1.0).init(PARAMS))[1]
    same = bc.transfer(source, jax.eval_shape(bc.adam(1.0).init, PARAMS))
    assert_close(same[0].mu, source[0].mu)
    with pytest.raises(ValueError, match=r"abstract at .*trace.*without eval_shape"):
        bc.transfer(
            source, jax.eval_shape(optax.chain(bc.adam(1.0), optax.trace(0.9)).init, PARAMS)
        )


def test_an_abstract_like_gives_the_initial_values_of_wrappers_and_averages():
    source = bc.adam(1.0).update(PARAMS, bc.adam(1.0).init(PARAMS))[1]
    tx = bc.accumulate(bc.guard(optax.chain(bc.adam(1.0), bc.average_params(0.9)), spike=6), 2)
    assert_same_bits(
        bc.transfer(source, jax.eval_shape(tx.init, PARAMS)), bc.transfer(source, tx.init(PARAMS))
    )
