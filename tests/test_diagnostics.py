"""``diagnostics`` and ``step_count``."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from helpers import assert_close, scan_updates

import optax_biascorr as bc


def test_diagnostics_of_a_finite_and_a_nan_window():
    tx = bc.accumulate(bc.guard(bc.adam(1.0), 1.0), 2)
    state, rows = tx.init(0.0), []
    for gradient, weight in [(3, 1), (7, 3), (np.nan, 2), (1, 5)]:
        state = tx.update(jnp.float32(gradient), state, weight=weight)[1]
        rows.append(jax.jit(bc.diagnostics)(state))
    expected = {
        "step": [0, 1, 1, 1],
        "mu_weight": [0, 0.1, 0.1, 0.1],
        "nu_weight": [0, 0.001, 0.001, 0.001],
        "grad_norm": [0, 6, 6, np.nan],
        "total_skips": [0, 0, 0, 1],
        "consecutive_skips": [0, 0, 0, 1],
        "window_position": [1, 0, 1, 0],
        "window_weight": [1, 4, 2, 7],
        "updated": [False, True, False, False],
    }
    assert rows[0].keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_allclose([float(row[key]) for row in rows], values, 1e-6, err_msg=key)


def test_diagnostics_of_a_partition():
    groups = {"x": bc.guard(bc.adam(1.0, b1=0.5)), "y": bc.guard(bc.adam(1.0, lazy="row"))}
    gradients = {"b": jnp.array([[np.nan], [3]]), "w": jnp.full((2, 1, 1), 4.0)}
    tx = optax.partition(groups, {"b": "x", "w": "y"})
    matched = bc.diagnostics(
        scan_updates(tx, {"b": jnp.ones(1), "w": jnp.ones((1, 1))}, gradients)[2]
    )
    keys = ["step", "mu_weight", "grad_norm", "total_skips", "consecutive_skips"]
    assert_close([matched[key] for key in keys], [2, 0.5, 5, 1, 0])
