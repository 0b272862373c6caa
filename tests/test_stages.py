"""The stages combined with each other, and with Optax's less common wrappers."""

import functools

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
    get_types,
    index_tree,
    sample_normal,
    scan_updates,
)

import optax_biascorr as bc

pytestmark = pytest.mark.lenient
PARAMS, GRADIENTS = create_small_tree(), create_small_tree(12, seed=1)


@pytest.mark.parametrize("lazy", [None, "leaf", "row"])
def test_adamw_from_public_stages(lazy):
    rate, mask = optax.linear_schedule(0.1, 0.01, 9), {"b": False, "w": True}
    written = optax.chain(
        bc.track_moments(lazy=lazy),
        bc.correct_bias(),
        bc.scale_by_moments(hand_on=True),
        bc.decay_weights(rate, mask),
        optax.scale_by_learning_rate(rate),
        bc.round_stochastically(),
    )
    gradients = GRADIENTS | {"w": GRADIENTS["w"].at[4:, 1].set(0).at[7].set(0)}
    tx = bc.adamw(rate, weight_decay=rate, mask=mask, lazy=lazy)
    assert_close(
        scan_updates(written, PARAMS, gradients),
        scan_updates(tx, PARAMS, gradients),
        rtol=1e-6,
        atol=1e-8,
    )


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([bc.scale_by_moments(), bc.decay_weights(0.1)], "hand_on=True"),
        ([bc.decay_weights(0.1)], "hand_on=True"),
        ([bc.scale_by_rectified_moments(lazy="row")], "lazy='row'.*lazy=None"),
    ],
)
def test_mismatched_stages_raise(stages, message):
    with pytest.raises(ValueError, match=message):
        scan_updates(optax.chain(bc.track_moments(), bc.correct_bias(), *stages), PARAMS, GRADIENTS)


@pytest.mark.parametrize("lazy", [None, "row"])
@pytest.mark.parametrize("name", ["adam", "nadam", "radam"])
def test_zeroing_the_count_restarts_as_in_optax(name, lazy):
    tx = bc.guard(getattr(bc, name)(1.0, b2=0.9, lazy=lazy))
    zeros = optax.tree.zeros_like(PARAMS)
    state = optax.tree.set(
        scan_updates(tx, PARAMS, GRADIENTS)[2], mu=zeros, nu=zeros, count=jnp.int32(0)
    )
    gradients = GRADIENTS | {"w": GRADIENTS["w"].at[:3, 1].set(0)}
    assert bc.diagnostics(state)["nu_weight"] == 0
    for restarted in (state, bc.transfer(state, tx.init(PARAMS))):
        assert_same_bits(compute_updates(tx, gradients, restarted), compute_updates(tx, gradients))


@pytest.mark.parametrize("lazy", [None, "row"])
@pytest.mark.parametrize("betas", [["b1"], ["b2"], ["b1", "b2"]])
@pytest.mark.parametrize("create_optimizer", [bc.adam, bc.nadam, bc.amsgrad, bc.radam])
def test_a_beta_of_one_before_the_first_update(create_optimizer, betas, lazy):
    tx = create_optimizer(
        1.0, lazy=lazy, **dict.fromkeys(betas, lambda count: jnp.where(count < 2, 1, 0.9))
    )
    steps = -compute_updates(tx, jnp.ones((4, 2, 2)))
    assert not steps[:2].any()
    assert 0.99 < steps[2:].min() <= steps[2:].max() < 1.5


def test_params_cast_after_init_raise_with_the_cause():
    tx, half = bc.adam(1e-3), optax.tree.cast(PARAMS, jnp.bfloat16)
    state = tx.init(PARAMS)
    with pytest.raises(
        ValueError, match=r"\['w'\] are low-precision, but were not at init.*apply_gradients"
    ):
        tx.update(half, state, half)
    assert tx.update(half, bc.transfer(state, tx.init(half)), half)[0]["w"].any()


@pytest.mark.parametrize("name", ["adam", "adamw", "radam"])
def test_without_a_learning_rate_the_direction_is_not_rounded(name):
    params, gradients = jnp.full(64, 1000, jnp.bfloat16), sample_normal(1, 64)
    baseline = scan_updates(getattr(optax, name)(None), params.astype(float), gradients)[0]
    assert_close(scan_updates(getattr(bc, name)(None), params, gradients)[0], baseline, rtol=3e-5)


def test_a_single_boolean_mask_is_accepted_with_an_array_eps():
    for mask in (True, False):
        candidate, baseline = (m.adamw(0.1, eps=jnp.array(1e-3), mask=mask) for m in (bc, optax))
        assert_close(
            scan_updates(candidate, PARAMS, GRADIENTS)[1],
            scan_updates(baseline, PARAMS, GRADIENTS)[1],
            3e-5,
        )


@pytest.mark.parametrize(
    ("wrap", "params"),
    [
        (lambda tx: optax.lookahead(tx, 3, 0.5), optax.LookaheadParams.init_synced(PARAMS)),
        (lambda tx: optax.lookahead(tx, 3, 0.5, True), optax.LookaheadParams.init_synced(PARAMS)),
        (lambda tx: optax.contrib.sam(tx, tx), PARAMS),
        (lambda tx: optax.contrib.sam(tx, bc.guard(tx, spike=6)), PARAMS),
        (lambda tx: optax.contrib.sam(bc.guard(tx), tx, reset_state=False), PARAMS),
        (lambda tx: optax.contrib.schedule_free(tx, 0.1), PARAMS),
        (lambda tx: optax.conditionally_transform(tx, lambda step: step % 2 == 0), PARAMS),
    ],
)
def test_any_optax_wrapper_works_between_guard_and_adam(wrap, params):
    inner = wrap(bc.amsgrad(0.1))
    microbatches = jax.tree.map(lambda g: g.repeat(2, axis=0).at[4].set(jnp.nan), GRADIENTS)
    expected = scan_updates(inner, params, index_tree(GRADIENTS, np.arange(12) != 2))[1]
    assert_close(scan_updates(bc.accumulate(bc.guard(inner), 2), params, microbatches)[1], expected)


@pytest.mark.parametrize("gradient", [np.zeros(2, jax.dtypes.float0), jnp.zeros(2, jnp.int8), None])
@pytest.mark.parametrize("compile_", [jax.jit, lambda f: f])
def test_an_integer_leaf_masked_out_inside_the_wrappers(gradient, compile_):
    inner = optax.masked(bc.adamw(1.0, weight_decay=0), {"q": False, "w": True})
    tx, params = (
        bc.accumulate(bc.guard(inner, 1.0), 1),
        {"q": jnp.ones(2, jnp.int8), "w": jnp.ones(2)},
    )
    updates, state = compile_(tx.update)({"q": gradient, "w": jnp.ones(2)}, tx.init(params), params)
    assert_close(updates["w"], -1)
    assert state.window_mean["q"] is None
    with pytest.raises(ValueError, match=r"\['q'\] is int8"):
        bc.accumulate(bc.guard(bc.adam(1.0)), 2).init(params)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_state_dtypes_are_preserved_where_optax_selects_by_arithmetic(dtype):
    inner = optax.chain(bc.radam(0.1, mu_dtype="int8", lazy="row"), bc.average_params(0.9))
    inner, params = bc.accumulate(bc.guard(inner, spike=6), 2), jnp.ones((64, 64), dtype)
    for tx, start in [
        (optax.contrib.sam(inner, inner), params),
        (optax.lookahead(inner, 3, 0.5, True), optax.LookaheadParams.init_synced(params)),
    ]:
        state = tx.init(start)
        take_step = functools.partial(bc.apply_gradients, tx)
        assert get_types(jax.eval_shape(take_step, params, state, start)[1]) == get_types(state)
        if dtype == jnp.float32 or start is params:  # In bfloat16, lookahead's update is an error.
            assert get_types(jax.eval_shape(tx.update, params, state, start)[1]) == get_types(state)
