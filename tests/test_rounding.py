"""Stochastic rounding of low-precision params and moments."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    BF16_MOMENTS,
    assert_close,
    assert_same_bits,
    compute_final_state,
    compute_reference_updates,
    compute_updates,
    get_types,
    sample_normal,
    scan_updates,
    take_optax_step,
)

import optax_biascorr as bc

BF16, F16 = jnp.bfloat16, jnp.float16
halves = pytest.mark.parametrize("dtype", [BF16, F16])


def compute_mean(x):
    return np.asarray(x, float).mean()


def round_updates(params, updates, seed=0):
    return scan_updates(bc.round_stochastically(seed), params, updates)


@pytest.mark.parametrize(("options", "rtol"), [({}, 1e-4), (BF16_MOMENTS, 0.02)])
@pytest.mark.optimized
def test_nu_does_not_stall(options, rtol):
    state = compute_final_state(
        bc.adam(0.0, **options), jnp.ones(256, BF16), jnp.ones((5000, 256), BF16)
    )[1]
    assert state[0].nu.dtype == options.get("nu_dtype", jnp.float32)
    assert_close(compute_mean(state[0].nu), 1 - 0.999**5000, rtol=rtol)


@pytest.mark.parametrize("options", [{}, BF16_MOMENTS])
@pytest.mark.optimized
def test_steps_recover_after_gradients_shrink(options):
    gradients = sample_normal(6000, 512).at[1000:].multiply(0.1).astype(BF16)
    tx = bc.scale_by_adam(**options)
    state = compute_final_state(tx, gradients[0], gradients[:-100])[1]
    candidate = np.asarray(compute_updates(tx, gradients[-100:], state), float)
    assert_close(
        np.linalg.norm(candidate),
        np.linalg.norm(compute_reference_updates(gradients)[-100:]),
        rtol=0.02,
    )


@halves
def test_small_updates_accumulate(dtype):
    ones = jnp.ones(4096, dtype)
    assert_close(
        compute_mean(round_updates(ones, jnp.full((100, 4096), -1e-3, dtype))[1]), 0.9, atol=1e-3
    )
    assert_close(
        compute_mean(scan_updates(bc.adam(1e-3), ones, jnp.ones((100, 4096), dtype))[1]),
        0.9,
        atol=1e-3,
    )


def test_small_updates_are_lost_without_rounding():
    tx = bc.adam(1e-3, stochastic_rounding=False)
    assert compute_mean(scan_updates(tx, jnp.ones(8, BF16), jnp.ones((100, 8), BF16))[1]) == 1


@halves
@pytest.mark.parametrize("start", [1, 2**-10])
def test_small_weight_decay_accumulates(dtype, start):
    tx = bc.adamw(1e-3, weight_decay=1e-2)
    params = compute_final_state(tx, jnp.full(8192, start, dtype), jnp.zeros((1000, 8192), dtype))[
        0
    ]
    assert_close(1 - compute_mean(params) / start, 1 - (1 - 1e-5) ** 1000, rtol=0.03)


def test_float16_with_the_default_eps():
    gradients = jnp.array([[0, 1e-3, 1]], F16)
    assert_close(
        compute_updates(bc.adam(1e-3), gradients), np.array([[0, -1e-3, -1e-3]]), rtol=1e-3
    )


@halves
@pytest.mark.lenient
@pytest.mark.optimized
def test_rounding_is_unbiased_between_neighbours_at_every_scale(dtype):
    start = np.array([0, 1, -1, 3e-6, -5e-5, 6.1e-5, 1000, 0.5]).astype(dtype).astype(np.float32)
    expected_values = np.array([1e-8, -1e-3, -1e-3, 1e-8, 2e-8, 7e-8, 0.1, 0.3001], np.float32)
    params = jnp.tile(start.astype(dtype), (2**15, 1))
    ends = np.asarray(round_updates(params, jnp.tile(expected_values, (1, 2**15, 1)))[1])
    low, high, exact = ends.min(0), ends.max(0), start + expected_values
    np.testing.assert_array_equal(np.nextafter(low, high), high)
    gap = high.astype(float) - low.astype(float)
    assert (gap > 0).all()
    assert (abs(ends.astype(float).mean(0) - exact) < 0.012 * gap).all()  # 4 standard errors


@halves
@pytest.mark.lenient
@pytest.mark.optimized
def test_special_values_pass_through(dtype):
    full_nan = np.array(0x7FFFFFFF, np.uint32).view(np.float32)
    updates = jnp.array([[full_nan, np.inf, -np.inf, 0, 1]], jnp.float32)
    params = round_updates(jnp.array([1, 1, 1, 0.3, -np.inf], dtype), updates)[1]
    expected = np.array([np.nan, np.inf, -np.inf, 0.3, -np.inf]).astype(dtype).astype(float)
    np.testing.assert_array_equal(np.asarray(params, float), expected)


@pytest.mark.optimized
def test_nan_reaches_bfloat16_moments():
    full_nan = np.full((1, 64), 0x7FFFFFFF, np.uint32).view(np.float32)
    state = scan_updates(bc.adam(1.0, **BF16_MOMENTS), jnp.ones(64), full_nan)[2]
    assert jnp.isnan(state[0].mu).all() and jnp.isnan(state[0].nu).all()


@pytest.mark.parametrize("chance", [0.5, 0.1])
@pytest.mark.lenient
@pytest.mark.parametrize(("steps", "size"), [(64, 2**12), (1, 2**20)])
@pytest.mark.optimized
def test_noise_is_uncorrelated(chance, steps, size):
    """Between elements at any distance, between steps, and between updates, params and seeds."""
    params = jnp.ones((size // 64, 64), BF16)
    updates = jnp.full((steps, size // 64, 64), chance / 128)
    streams = [
        round_updates(params, updates)[0],
        round_updates(params, updates, seed=1)[0],
        round_updates(1.25 * params, updates)[0],
        round_updates(1.75 * params, updates - 1 / 128)[0] + 1 / 128,
    ]
    flips = (np.reshape(streams, (4, steps, size)) * 128 - chance) / np.sqrt(chance * (1 - chance))
    spectra = np.fft.fft2(flips)
    for i, j in itertools.combinations_with_replacement(range(4), 2):
        correlations = np.fft.ifft2(spectra[i] * spectra[j].conj()).real / (steps * size)
        correlations[0, 0] *= i != j
        assert abs(correlations).max() < 7 / np.sqrt(steps * size)  # standard errors


def step_with_apply_gradients(tx, params, state, gradients):
    return bc.apply_gradients(tx, gradients, state, params)


STEP_FUNCTIONS = {
    "ours, update": (bc.adam(1e-4), take_optax_step),
    "ours, apply_gradients": (bc.adam(1e-4), step_with_apply_gradients),
    "ours, 8-bit": (
        bc.guard(bc.adam(1e-4, mu_dtype="int8", nu_dtype="int8"), 1.0),
        step_with_apply_gradients,
    ),
    "Optax's, apply_gradients": (optax.adam(1e-4), step_with_apply_gradients),
    "Optax's in guard, update": (bc.guard(optax.adam(1e-4)), take_optax_step),
}


@pytest.mark.lenient
@pytest.mark.optimized
@pytest.mark.parametrize(("steps_per_round", "noise_scale"), [(5, 1.0), (5, 0.0), (1, 1.0)])
@pytest.mark.parametrize(("tx", "take_step"), STEP_FUNCTIONS.values(), ids=STEP_FUNCTIONS)
def test_calling_init_every_round_does_not_repeat_the_noise(
    tx, take_step, steps_per_round, noise_scale
):
    def train_round(params, gradients):
        def body(carry, gradient):
            return take_step(tx, *carry, gradient.astype(params.dtype)), None

        return jax.lax.scan(body, (params, tx.init(params)), gradients)[0][0], None

    gradients = 2 + noise_scale * sample_normal(1000 // steps_per_round, steps_per_round, 4096)
    actual, expected = (
        1 - np.float32(jax.lax.scan(train_round, jnp.ones(4096, dtype), gradients)[0])
        for dtype in (BF16, jnp.float32)
    )
    assert_close(actual.mean(), expected.mean(), rtol=0.02)
    # About 25 roundings move each element, so independent noise has a deviation of a fifth.
    assert actual.min() > 0 and actual.std() < 0.22 * expected.mean()


@pytest.mark.lenient
@pytest.mark.parametrize(("tx", "take_step"), STEP_FUNCTIONS.values(), ids=STEP_FUNCTIONS)
def test_leaves_with_equal_values_and_gradients_stay_equal(tx, take_step):
    def body(carry, gradient):
        return take_step(tx, *carry, {"a": gradient, "b": -gradient, "c": gradient}), None

    params = dict.fromkeys("abc", sample_normal(64, 64, dtype=BF16))
    trained = jax.lax.scan(body, (params, tx.init(params)), sample_normal(50, 64, 64, dtype=BF16))[
        0
    ][0]
    assert_same_bits(trained["a"], trained["c"])
    assert (trained["a"] != params["a"]).mean() > 0.1


def test_a_second_rounding_is_independent_of_the_first():
    tx = optax.chain(bc.adam(1e-3), optax.scale(0.5), bc.round_stochastically())
    params = scan_updates(tx, jnp.ones(4096, BF16), jnp.ones((100, 4096), BF16))[1]
    assert_close(compute_mean(params), 0.95, atol=1e-3)


def test_a_skipped_step_changes_nothing():
    tx = bc.guard(bc.adamw(0.1, **BF16_MOMENTS))
    _, params, state = scan_updates(
        tx, sample_normal(512, dtype=BF16), sample_normal(3, 512, dtype=BF16)
    )
    _, after, skipped = scan_updates(tx, params, jnp.full((3, 512), jnp.nan, BF16), state)
    assert_same_bits((after, skipped.inner_state), (params, state.inner_state))


def test_float32_leaves_pass_through():
    params = {"half": jnp.ones(4, BF16), "full": jnp.ones(4)}
    updates = {"half": sample_normal(1, 4, dtype=BF16), "full": sample_normal(1, 4)}
    assert_same_bits(round_updates(params, updates)[0]["full"], updates["full"])
    tx = bc.round_stochastically()
    assert not jax.make_jaxpr(tx.update)(sample_normal(4), tx.init(sample_normal(4))).eqns


def test_the_derivative_is_straight_through():
    def compute_mean_update(rate):
        tx = bc.adam(rate, **BF16_MOMENTS)
        return (
            scan_updates(tx, jnp.ones(256, BF16), jnp.ones((1, 256), BF16))[0].astype(float).mean()
        )

    assert_close(jax.grad(compute_mean_update)(1e-3), -1, rtol=0.01)


def test_missing_params_name_both_remedies():
    tx = bc.adam(1.0)
    with pytest.raises(ValueError, match=r"state, params\).*stochastic_rounding=False"):
        tx.update(jnp.ones(2), tx.init(jnp.ones(2, BF16)))


@halves
def test_inject_hyperparams_needs_float32_hyperparams(dtype):
    inject, ones = optax.inject_hyperparams, jnp.ones(4096, dtype)
    with pytest.raises(ValueError, match=r"hyperparam_dtype=jnp\.float32"):
        inject(bc.adam)(1e-3).init(ones)
    with pytest.raises(ValueError, match=r'static_args=\("mu_dtype",\)'):
        inject(bc.adam, hyperparam_dtype=jnp.float32)(1e-3, mu_dtype=BF16).init(ones)
    tx = inject(bc.adam, "mu_dtype", jnp.float32)(1e-3, mu_dtype=BF16)
    assert_close(
        compute_mean(scan_updates(tx, ones, jnp.ones((100, 4096), dtype))[1]), 0.9, atol=1e-3
    )


@pytest.mark.parametrize("rate", [0.1, np.float64(0.1), BF16(0.1), lambda _: jnp.float32(0.1)])
def test_dtypes_are_preserved(x64, rate):
    dtypes = [F16, BF16, jnp.float32, jnp.float64]
    pairs = list(itertools.product(dtypes, dtypes))
    params, gradients = ([jnp.ones(2, pair[side]) for pair in pairs] for side in (0, 1))
    for tx in [bc.adamw(rate), bc.accumulate(bc.guard(bc.nadamw(rate, **BF16_MOMENTS), 1.0), 2)]:
        state = tx.init(params)
        assert get_types(jax.eval_shape(tx.update, gradients, state, params)) == get_types(
            (gradients, state)
        )


@pytest.mark.lenient
def test_bfloat16_params_with_float32_gradients_in_scan():
    assert_close(
        compute_mean(scan_updates(bc.adam(1e-3), jnp.ones(4096, BF16), jnp.ones((100, 4096)))[1]),
        0.9,
        2e-3,
    )
