"""The stages, against the equations of Adam."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    ReferenceAdam,
    assert_close,
    compute_reference_updates,
    compute_step_errors,
    compute_updates,
    create_staged_adam,
    sample_normal,
    scan_updates,
)

import optax_biascorr as bc

RAW = [bc.track_moments()]
CORRECTED = [*RAW, bc.correct_bias()]
UNCORRECTED = [*RAW, bc.correct_bias(mu=False, nu=False), bc.scale_by_moments()]


def update_with_twos(stages, steps):
    tx = optax.chain(*stages)
    state = tx.init(jnp.zeros(()))
    for _ in range(steps):
        result, state = tx.update(jnp.array(2.0), state)
    return result


@pytest.mark.parametrize(
    ("stages", "steps", "field", "expected"),
    [
        (RAW, 1, "mu", 0.2),
        (RAW, 1, "nu", 0.004),
        (RAW, 1, "mu_weight", 0.1),
        (RAW, 1, "nu_weight", 0.001),
        (RAW, 2, "mu", 0.38),
        (RAW, 2, "nu", 0.007996),
        (RAW, 2, "mu_weight", 0.19),
        (RAW, 2, "nu_weight", 0.001999),
        (CORRECTED, 1, "mu", 2),
        (CORRECTED, 1, "nu", 4),
        (CORRECTED, 2, "mu", 2),
        (CORRECTED, 2, "nu", 4),
    ],
)
def test_moments_match_a_worked_example(stages, steps, field, expected):
    assert_close(getattr(update_with_twos(stages, steps), field), expected, rtol=2e-7, atol=0)


@pytest.mark.parametrize(
    ("stages", "steps", "expected"),
    [([bc.scale_by_adam()], 1, 1), ([bc.scale_by_adam()], 2, 1), (UNCORRECTED, 1, 10**0.5)],
)
def test_updates_match_a_worked_example(stages, steps, expected):
    assert_close(update_with_twos(stages, steps), expected, rtol=3e-7, atol=0)


@pytest.mark.parametrize(
    "create_optimizer", [create_staged_adam, lambda **options: bc.adam(1.0, **options)]
)
@pytest.mark.parametrize("b2", [0.999, 0.99999, 1 - 1e-8])
@pytest.mark.optimized
def test_float32_matches_float64(create_optimizer, b2):
    gradients = sample_normal(10_000, 256)
    errors = compute_step_errors(
        -compute_updates(create_optimizer(b2=b2), gradients),
        compute_reference_updates(gradients, b2=b2),
    )
    assert errors[:100].max() < 3e-7
    assert errors.max() < 2e-6


@pytest.mark.parametrize("b2", [0.999, 1 - 1e-6])
@pytest.mark.optimized
def test_correction_factors_do_not_drift(b2):
    state = scan_updates(bc.adam(1.0, b2=b2), jnp.zeros(()), jnp.ones(300_000))[2]
    assert_close(bc.diagnostics(state)["nu_weight"], 1 - b2**300_000, rtol=2e-7, atol=0)


@pytest.mark.parametrize("beta", ["b1", "b2"])
@pytest.mark.parametrize(("old", "new"), [(0.9, 0.999), (0.999, 0.5), (0.0, 0.99)])
class TestChangingABeta:
    twos = np.full((100, 1), 2, np.float32)

    def test_beta_changed_by_a_schedule(self, beta, old, new):
        tx = bc.adam(1.0, **{beta: lambda count: jnp.where(count < 50, old, new)})
        assert_close(compute_updates(tx, self.twos), -1)

    def test_beta_changed_by_inject_hyperparams(self, beta, old, new):
        tx = optax.inject_hyperparams(bc.adam)(1.0, **{beta: old})
        state = scan_updates(tx, jnp.zeros(1), self.twos)[2]
        state.hyperparams[beta] = jnp.float32(new)
        assert_close(compute_updates(tx, self.twos, state), -1)

    def test_beta_changed_after_a_restart(self, beta, old, new):
        state = scan_updates(bc.adam(1.0, **{beta: old}), jnp.zeros(1), self.twos)[2]
        assert_close(compute_updates(bc.adam(1.0, **{beta: new}), self.twos, state), -1)


def test_schedules_start_at_count_zero():
    gradients, betas = sample_normal(5, 8), np.array([0.1, 0.9, 0.5, 0.0, 0.99], np.float32)
    tx = create_staged_adam(
        b1=lambda t: jnp.asarray(betas)[t], b2=lambda t: jnp.asarray(betas)[4 - t]
    )
    adam = ReferenceAdam()
    expected = [adam(gradients[t], float(betas[t]), float(betas[4 - t])) for t in range(5)]
    assert_close(-compute_updates(tx, gradients), np.stack(expected))


@pytest.mark.optimized
def test_a_beta_of_zero_discards_a_large_previous_value():
    gradients = jnp.array([[1e10], [1e-3]])
    assert_close(compute_updates(bc.adam(1.0, b1=0, b2=0, eps=0), gradients), -1)


@pytest.mark.parametrize(
    "create_optimizer",
    [bc.adamw, bc.nadam, bc.amsgrad, bc.radam, lambda *a, **k: bc.guard(bc.adam(*a, **k), 1.0)],
)
@pytest.mark.parametrize("eps", [0.0, 1e-8])
@pytest.mark.parametrize("lazy", [None, "leaf"])
def test_derivatives_are_finite_at_a_zero_gradient(create_optimizer, eps, lazy):
    def compute_total(gradients, lr, b1, b2):
        return compute_updates(create_optimizer(lr, b1, b2, eps=eps, lazy=lazy), gradients).sum()

    gradients = jnp.array([[0.0, 0.0], [0.0, 1.0]])
    derivatives = jax.jit(jax.grad(compute_total, (0, 1, 2, 3)))(gradients, 0.1, 0.9, 0.999)
    assert all(np.isfinite(x).all() for x in derivatives)


def test_derivatives_match_finite_differences_of_the_reference(x64):
    gradients = sample_normal(6, 3, dtype=np.float64)

    def compute_actual(point):
        tx = bc.adam(point[0], point[1], point[2])
        return (compute_updates(tx, gradients + point[3]) ** 3).sum()

    def compute_expected(point):
        return (
            (-point[0] * compute_reference_updates(gradients + point[3], b1=point[1], b2=point[2]))
            ** 3
        ).sum()

    point = np.array([0.7, 0.8, 0.95, 0.1])
    expected = [
        (compute_expected(point + h) - compute_expected(point - h)) / 2e-6 for h in 1e-6 * np.eye(4)
    ]
    assert_close(jax.jit(jax.grad(compute_actual))(point), np.array(expected), rtol=1e-6)


@pytest.mark.parametrize("create_optimizer", [bc.adam, bc.nadam, bc.amsgrad])
@pytest.mark.parametrize("huge", [1e20, -3e38, 3e38 + 3e38j])
@pytest.mark.optimized
def test_updates_recover_after_a_huge_gradient(create_optimizer, huge):
    gradients = jnp.array([[huge]] + [[1.0]] * 5)
    updates, _, state = scan_updates(create_optimizer(1.0), jnp.zeros_like(gradients[0]), gradients)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state))
    assert 0.05 < np.abs(updates).min() <= np.abs(updates).max() < 2.2


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.optimized
def test_a_non_finite_gradient_gives_nan(bad):
    updates = compute_updates(bc.adam(1.0), jnp.array([[bad, 1.0], [1.0, 1.0]]))
    np.testing.assert_array_equal(np.isnan(updates), [[True, False]] * 2)


@pytest.mark.parametrize("zero", [0.0, 0j, 1e-30])
@pytest.mark.optimized
def test_zero_eps_and_a_zero_second_moment_give_a_zero_update(zero):
    assert not compute_updates(bc.adam(1.0, eps=0), jnp.full((2, 2), zero)).any()


def test_the_count_does_not_overflow():
    tx, limit = create_staged_adam(), 2**31 - 1
    state = optax.tree.set(tx.init(jnp.zeros(1)), count=jnp.int32(limit))
    updates, _, state = scan_updates(tx, jnp.zeros(1), jnp.ones((2, 1)), state)
    assert bc.step_count(state) == limit
    assert_close(updates, -1)


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(np.float32, 3e-7), (np.float64, 1e-14), (np.complex64, 5e-7), (np.complex128, 1e-14)],
)
@pytest.mark.parametrize("create_optimizer", [create_staged_adam, bc.adam])
@pytest.mark.optimized
def test_each_dtype_and_its_precision_are_preserved(x64, create_optimizer, dtype, tolerance):
    parts = np.random.default_rng(0).standard_normal((2, 20, 64))
    values = (parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).astype(dtype)
    updates, _, state = scan_updates(
        create_optimizer(1.0), jnp.zeros(64, dtype), jnp.asarray(values)
    )
    assert updates.dtype == state[0].mu.dtype == dtype
    assert state[0].nu.dtype == state[0].moment_weights.dtype == np.finfo(dtype).dtype
    assert compute_step_errors(-updates, compute_reference_updates(values)).max() < tolerance


def test_numpy_hyperparameters_do_not_promote(x64):
    gradients = sample_normal(5, 8)
    tx = bc.adamw(np.float64(1), np.array(0.9), np.float64(0.999), weight_decay=np.int64(0))
    updates = compute_updates(tx, gradients)
    assert updates.dtype == np.float32
    assert_close(-updates, compute_reference_updates(gradients))
