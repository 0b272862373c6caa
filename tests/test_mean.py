"""``track_mean``, and the state tools on a state without a second moment."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    ReferenceAdam,
    assert_close,
    assert_same_bits,
    compute_updates,
    sample_normal,
    scan_updates,
)
from test_nodes import EARLIER, PARAMS, round_trip_msgpack

import optax_biascorr as bc
from optax_biascorr._checkpoints.cli import main

pytestmark = pytest.mark.lenient


@pytest.mark.parametrize("nesterov", [False, True])
def test_the_update_is_the_corrected_mean_under_a_changing_decay(nesterov):
    gradients, decays, adam, expected = (
        sample_normal(40, 8),
        np.float32([0.5, 0.99] * 20),
        ReferenceAdam(),
        [],
    )
    for g, b in zip(np.asarray(gradients), decays.astype(float), strict=True):
        adam(g, b)
        lookahead_steps = b * adam.m / (b * adam.w1 + 1 - b) + (1 - b) * g / adam.w1
        expected.append(lookahead_steps if nesterov else adam.m / adam.w1)
    tx = bc.track_mean(lambda count: jnp.asarray(decays)[count], nesterov=nesterov)
    assert_close(compute_updates(tx, gradients), np.stack(expected))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, "int8"])
def test_a_low_precision_mean_does_not_stall(dtype):
    gradients = jnp.ones((600, 4096), jnp.bfloat16).at[300:].set(1.25)
    candidate, baseline = (
        compute_updates(tx, gradients.astype(float))[-1].mean()
        for tx in (bc.track_mean(0.995, dtype=dtype), optax.ema(0.995))
    )
    assert_close(candidate, baseline, rtol=0.01)
    assert compute_updates(bc.track_mean(dtype=dtype), gradients[:1]).dtype == jnp.bfloat16


def test_lazy_rows_and_sample_weights_determine_the_update_mask():
    gradients, weight = (
        sample_normal(9, 2, 3).at[2:5, 1].set(0),
        jnp.array([1, 1, 1, 1, 1, 0, 1, 1, 1]),
    )
    tx = bc.track_mean(bc.half_life(1), lazy="row")
    means = scan_updates(tx, gradients[0], gradients, weight=weight)[0]
    seen = np.r_[:2, 6:9]
    assert not means[2:6, 1].any()
    assert_close(means[seen, 1], compute_updates(optax.ema(0.5), gradients[seen, 1]))


def test_the_state_tools_support_a_moment_state_without_nu(capsys):
    def get_first_moment(state):
        weights = {key: pairs[..., :1, :] for key, pairs in state[0].moment_weights.items()}
        return (
            bc.track_mean()
            .init(0.0)
            ._replace(count=state[0].count, mu=state[0].mu, mean_weights=weights)
        )

    tx = bc.scale_by_adam(lazy="row")
    adam = scan_updates(tx, PARAMS, EARLIER)[2]
    mean, rows = get_first_moment(adam), {"b": None, "w": [3, 0, -1]}
    assert_close(bc.diagnostics(mean), {"step": 12, "mu_weight": 1 - 0.9**12})
    for tool in (lambda s: bc.reset(s, {"b": False, "w": True}), lambda s: bc.reindex(s, rows)):
        assert_same_bits(tool(mean), get_first_moment(tool(adam)))
    with pytest.warns(UserWarning, match="nu was dropped"):
        assert_close(bc.transfer(adam, get_first_moment(tx.init(PARAMS))), mean)
    with pytest.warns(UserWarning, match="nu starts at zero"):
        back = bc.transfer(round_trip_msgpack(mean), tx.init(PARAMS))
    assert_close((get_first_moment(back), bc.diagnostics(back)["nu_weight"]), (mean, 0))
    bc.Checkpointer("run").save(1, mean)
    assert main(["inspect", "run"]) == 0
    assert capsys.readouterr().out.splitlines()[1].split()[:4] == ["1", "12", "0.71757", "-"]
    with pytest.raises(ValueError, match="not finite"):
        bc.Checkpointer("run").save(2, mean._replace(mu=optax.tree.scale(np.nan, mean.mu)))


def test_a_quantized_mean_preserves_any_scale_and_nan():
    scales = np.float32([0, 1e-30, 1, 1e30])[:, None]
    gradients, tx = sample_normal(3, 4, 4096) * scales, bc.track_mean(dtype="int8")
    means, _, state = scan_updates(tx, gradients[0], gradients)
    assert (abs(means - compute_updates(bc.track_mean(), gradients)) <= 0.05 * scales).all()
    swapped = bc.reindex(state, np.array([3, 2, 1, 0])).mu.as_floats()
    assert_close(swapped[::-1], state.mu.as_floats(), atol=0)
    for bad in (np.nan, np.inf):
        means, _, state = scan_updates(tx, gradients[0], gradients.at[0, 2, 0].set(bad))
        assert not np.isfinite(means[:, 2, 0]).any()
        with pytest.raises(ValueError, match="not finite"):
            bc.Checkpointer("run").save(1, state)
