"""``guard(..., spike=)``."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, compute_updates, sample_normal, scan_apply_gradients, scan_updates

import optax_biascorr as bc

PASS = bc.guard(optax.identity(), spike=6)


def find_skipped_steps(norms):
    norms = jnp.asarray(norms, float)
    return np.flatnonzero((compute_updates(PASS, norms) == 0) & (norms != 0)).tolist()


def test_a_spike_changes_neither_the_optimizer_nor_the_mean_norm():
    tx, gradients = bc.guard(bc.adam(1.0), 1.0, spike=6), jnp.full((300, 4), 1e-3)
    updates, _, state = scan_updates(
        tx, jnp.zeros(4), gradients.at[100].set(1e6).at[150].set(np.nan)
    )
    assert_close(np.delete(updates, [100, 150], 0), -1, rtol=2e-5)
    assert bc.diagnostics(state)["total_skips"] == 2
    assert_close(state.statistics.log_norm[0], (1 - 0.98**298) * np.log(2e-3))


@pytest.mark.parametrize(
    "norms",
    [
        abs(sample_normal(10_000)),
        jnp.linalg.norm(sample_normal(10_000, 3), axis=1),
        jnp.linalg.norm(sample_normal(10_000, 100), axis=1),
        jnp.exp(sample_normal(10_000)),
        [1] * 100 + [1.01, 1.5, 0.1, 1],
        [0] * 50 + [1] * 50,
        [1] * 10 + [100] + [1] * 5,
        1.03 ** np.arange(500),
    ],
)
def test_ordinary_norms_are_never_skipped(norms):
    assert find_skipped_steps(norms) == []


@pytest.mark.parametrize("outlier", [0, 1e-15, 1e15])
@pytest.mark.parametrize("when", [5, 50])
def test_an_earlier_outlier_does_not_disable_detection(outlier, when):
    norms = np.ones(150)
    norms[[when, 149]] = outlier, 100
    assert find_skipped_steps(norms)[-1] == 149


@pytest.mark.parametrize("level", [3, 1e10])
def test_a_persistent_new_level_becomes_the_mean(level):
    assert find_skipped_steps([1] * 50 + [level] * 15 + [10 * level, level]) == [*range(50, 60), 65]


STEPS = np.arange(1500)


def compute_skip_fraction(is_large, factor, spread):
    norms = np.exp(spread * np.asarray(sample_normal(len(STEPS)))) * np.where(is_large, factor, 1)
    matched = find_skipped_steps(norms)
    assert is_large[matched].all()
    return len(matched) / is_large.sum()


@pytest.mark.parametrize("spread", [0, 0.03, 0.1])
@pytest.mark.parametrize(("period", "factor"), [(2, 3), (2, 30), (7, 3), (25, 2.5), (25, 3)])
def test_a_recurring_task_is_accepted(period, factor, spread):
    assert compute_skip_fraction((STEPS >= 500) & (STEPS % period == 0), factor, spread) < 0.1


@pytest.mark.parametrize("spread", [0, 0.05])
@pytest.mark.parametrize(
    ("period", "length", "factor"), [(100, 1, 3), (50, 1, 10), (50, 1, 1e9), (100, 8, 3)]
)
def test_rare_spikes_and_short_bursts_are_all_skipped(period, length, factor, spread):
    assert compute_skip_fraction((STEPS >= 100) & (STEPS % period < length), factor, spread) == 1


@pytest.mark.parametrize("take_steps", [scan_updates, scan_apply_gradients])
@pytest.mark.parametrize("ending", ["flush", "padding", "few tokens"])
def test_a_window_of_low_weight_may_have_a_larger_norm(ending, take_steps):
    tx = bc.accumulate(bc.guard(optax.identity(), spike=6), 8)
    last = {"flush": [0] * 7 + [1], "padding": [1] + [0] * 7, "few tokens": [1 / 8] * 8}[ending]
    weight = np.float32([1] * 240 + last)
    retained = np.flatnonzero(weight) if ending == "flush" else np.arange(248)
    for tokens, factor, skips in [(1, 1, 0), (512, 1, 0), (512, 3, 1)]:
        gradients = np.array(sample_normal(248, 256))
        gradients[240:] *= factor * (8**0.5 if ending == "few tokens" else 1)
        extra = {"weight": weight[retained] * tokens, "flush": retained == 247}
        state = take_steps(tx, gradients[0], gradients[retained], **extra)[-1]
        assert (bc.step_count(state), bc.diagnostics(state)["total_skips"]) == (31 - skips, skips)


def test_spike_detection_applies_to_windows_and_survives_transfer():
    tx = bc.accumulate(bc.guard(bc.adam(1.0), spike=6), 2)
    state = scan_updates(tx, jnp.zeros(()), jnp.ones(60))[2]
    assert state.inner_state.statistics.norms_seen == 20
    assert not compute_updates(tx, jnp.array([1, 1e3]), bc.transfer(state, tx.init(0.0))).any()
    plain = bc.guard(bc.adam(1.0))
    assert bc.step_count(bc.transfer(state, plain.init(0.0))) == 30
    with pytest.raises(ValueError, match="spike=None"):
        plain.update(1.0, state.inner_state)


@pytest.mark.lenient
@pytest.mark.optimized
def test_a_corrupted_batch_does_not_change_a_real_models_loss():
    from char_model import CharModel, compute_loss, read_rows
    from flax import nnx

    graph, params = nnx.split(CharModel())
    batches = np.random.default_rng(0).choice(read_rows(), (62, 8))

    def train_with_guard(spike):
        return bc.guard(bc.adam(3e-3), 1.0, spike=spike)

    @jax.jit
    def take_step(params, state, batch, spike):
        value, grads = jax.value_and_grad(lambda p: compute_loss(nnx.merge(graph, p), batch))(
            params
        )
        return *bc.apply_gradients(train_with_guard(spike), grads, state, params), value

    state = train_with_guard(6).init(params)
    for batch in batches[:60]:
        params, state, _ = take_step(params, state, batch, 6.0)
    assert bc.diagnostics(state)["total_skips"] == 0

    def compute_losses(params):
        return [take_step(params, state, batch, 6.0)[2] for batch in (batches[61], corrupted)]

    corrupted = np.full_like(batches[60], 255)
    skipping, clipping = (take_step(params, state, corrupted, spike) for spike in (6.0, np.inf))
    assert compute_losses(skipping[0]) == compute_losses(params) and skipping[1].total_skips == 1
    assert (
        compute_losses(clipping[0])[1] < 0.99 * compute_losses(params)[1]
    )  # With clipping alone, the model trains on the corrupt batch.


@pytest.mark.parametrize("switch", [True, False, np.True_, jnp.array(True)])
def test_a_boolean_spike_raises(switch):
    with pytest.raises(ValueError, match="standard deviations, such as 6"):
        bc.guard(optax.identity(), spike=switch)
