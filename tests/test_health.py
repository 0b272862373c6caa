"""A diverging run retains its last healthy checkpoint."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_same_bits, create_small_tree, scan_updates, take_optax_step

import optax_biascorr as bc
from optax_biascorr._checkpoints.cli import main

TX = bc.guard(bc.adam(0.1))


def list_checkpoint_names():
    return sorted(path.name.removeprefix("biascorr-000000") for path in Path("run").iterdir())


def create_training_state(count, params=0.0, skips=0):
    """A healthy job has an infinite mask and a NaN metric too."""
    values = optax.tree.full_like(create_small_tree(), count + params) | {
        "mask": jnp.full(2, -np.inf)
    }
    state = optax.tree.set(
        TX.init(values), count=jnp.int32(count), consecutive_skips=jnp.int32(skips)
    )
    return {
        "params": values,
        "state": state,
        "metrics": jnp.full(2, np.nan),
        "best": np.float32("inf"),
    }


@pytest.mark.parametrize("bad", [{"params": np.nan}, {"params": np.inf}, {"skips": 2}], ids=str)
def test_a_diverged_run_keeps_its_last_healthy_checkpoint(bad, capsys):
    for number in range(1, 6):
        bc.Checkpointer("run", keep=2).save(
            number, create_training_state(number, **(bad if number > 2 else {}))
        )
    checkpoints = bc.Checkpointer("run", keep=2)
    assert checkpoints.steps() == [2, 4, 5] and main(["inspect", "run"]) == 0
    statuses = [line.split()[6] for line in capsys.readouterr().out.splitlines()[1:]]
    assert statuses == ["ok", "UNHEALTHY:", "UNHEALTHY:"]
    assert_same_bits(
        checkpoints.restore(create_training_state(0), 2).tree, create_training_state(2)
    )
    checkpoints.save(3, create_training_state(3))
    assert list_checkpoint_names() == ["02", "03", "04.unhealthy-1", "05.unhealthy-1"]


def test_the_checkpoint_before_a_stalled_one_is_kept():
    checkpoints, current_state = (
        bc.Checkpointer("run", keep=2),
        (create_small_tree(), TX.init(create_small_tree())),
    )
    for number, value in enumerate([1, 1, np.nan, np.nan, np.nan]):
        current_state = take_optax_step(
            TX, *current_state, optax.tree.full_like(current_state[0], value)
        )
        checkpoints.save(number, current_state)
    assert checkpoints.steps() == [0, 1, 3, 4]


def test_diverged_params_are_detected_next_to_a_metric_that_is_always_nan():
    for number, value in enumerate([1, 2, np.nan, np.nan]):
        bc.Checkpointer("run", keep=1).save(number, [np.full(2, value), np.full(2, np.nan)])
    assert list_checkpoint_names() == ["01", "03"]


@pytest.mark.parametrize("bad", [complex(np.nan, 0), complex(0, np.nan), complex(0, np.inf)])
def test_either_part_of_a_complex_parameter_can_diverge(bad):
    for number, value in enumerate([1j, bad]):
        params = np.full(2, value, np.complex64)
        bc.Checkpointer("run", keep=1).save(number, {"w": params, "state": TX.init(params)})
    assert list_checkpoint_names() == ["00", "01"]


def create_job_with_statistics(bad):
    return create_training_state(1) | {"batch_stats": {"mean": jnp.zeros(2).at[0].set(bad)}}


def create_partitioned_job(bad):
    tx = optax.partition({0: bc.adam(0.1), 1: optax.sgd(0.1, 0.9)}, {"b": 0, "w": 1})
    params = create_small_tree()
    return take_optax_step(tx, params, tx.init(params), params | {"w": params["w"].at[0].set(bad)})


def create_params_only_job(bad):
    return {"w": jnp.ones(2).at[0].set(bad), "mask": jnp.full(2, -np.inf)}


def create_job_with_mask(bad):
    return create_training_state(1) | {
        "bias": jnp.array([-np.inf, -np.inf if bad == 0 else abs(bad)])
    }


@pytest.mark.lenient
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    "create_tree",
    [
        create_job_with_statistics,
        create_partitioned_job,
        create_params_only_job,
        create_job_with_mask,
    ],
)
def test_the_last_finite_checkpoint_is_kept_for_any_diverged_leaf(create_tree, bad, capsys):
    for number in range(1, 6):
        bc.Checkpointer("run", keep=2).save(number, create_tree(bad if number > 2 else 0))
    assert list_checkpoint_names() == ["02", "04", "05"] and main(["inspect", "run"]) == 0
    statuses = ["UNHEALTHY" in line for line in capsys.readouterr().out.splitlines()[1:]]
    assert statuses == [False, True, True]


def test_a_metric_that_diverges_first_does_not_hide_diverged_params():
    for number in range(1, 8):
        loss, scale = np.float32([np.nan if number > 1 else 1, np.inf if number > 4 else 1])
        bc.Checkpointer("run", keep=1).save(number, {"loss": loss, "scale": scale})
    assert list_checkpoint_names() == ["01", "04", "07"]


@pytest.mark.lenient
@pytest.mark.parametrize("create_tree", [create_partitioned_job, create_params_only_job])
def test_a_first_checkpoint_can_be_unhealthy(create_tree, caplog):
    bc.Checkpointer("run").save(1, create_tree(np.inf))
    assert "unhealthy: not finite at" in caplog.text


@pytest.mark.parametrize(
    ("dtype", "skips", "warns"),
    [("float32", 1, False), ("float32", 2, True), ("float16", 5, False), ("float16", 17, True)],
)
def test_normal_skips_from_loss_scaling_do_not_warn(dtype, skips, warns, caplog):
    params = create_small_tree(dtype=dtype)
    current_state = scan_updates(
        TX, params, optax.tree.full_like(create_small_tree(skips, dtype=dtype), np.inf)
    )[1:]
    bc.Checkpointer("run").save(1, current_state)
    bc.Checkpointer("run").restore(current_state)
    assert ("unhealthy" in caplog.text) == warns
