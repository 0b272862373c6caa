"""End-to-end runs of the examples."""

import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pretrain
import pytest
import train_text
from char_model import read_python_manual, read_rows
from flax import nnx
from helpers import assert_same_bits, run_example, run_python

import optax_biascorr as bc

pytestmark = [pytest.mark.lenient, pytest.mark.optimized]


def restore_newest(directory):
    return bc.Checkpointer(directory).restore(None)


def test_a_killed_run_resumes_bit_for_bit_and_params_alone_do_not():
    steps, text = 40, Path("my text.txt")
    text.write_bytes(read_python_manual()[:50_000])
    arguments = [train_text.__file__, text, "--steps", steps, "--save-every", 5]
    checkpoints = bc.Checkpointer("runs/my text/checkpoints")
    with subprocess.Popen([sys.executable, *map(str, arguments)]) as child:
        while checkpoints.latest_step() is None and child.poll() is None:
            time.sleep(0.05)
        child.kill()
    job = train_text.create_job(steps)
    killed_at, (model, _), _ = checkpoints.restore(job)
    assert killed_at < steps
    params_only = model, jax.tree.map(jnp.copy, job[1])

    assert f"Resuming at step {killed_at}." in run_python(*arguments)
    assert Path("runs/my text/loss.png").exists()
    _, resumed, extra = checkpoints.restore(job)

    rng, rows = np.random.default_rng(0), read_rows(text)
    for index in range(steps):
        batch = rng.choice(rows, train_text.BATCH)
        job, _ = train_text.train_step(job, batch)
        if index >= killed_at:
            params_only, _ = train_text.train_step(params_only, batch)
    assert_same_bits(nnx.state(resumed), nnx.state(job))
    assert not np.allclose(params_only[0].head.kernel[...], job[0].head.kernel[...], atol=1e-3)
    assert len(extra["losses"]) == steps
    assert np.mean(extra["losses"][-3:]) < 0.6 * extra["losses"][0]


def test_pretraining_resumes_and_decays_from_a_milestone(monkeypatch, capsys):
    monkeypatch.setattr(pretrain, "MILESTONES", 4)
    monkeypatch.setattr(pretrain, "WARMUP", 1)
    run_example(monkeypatch, pretrain, "--steps", 5, "--out", "my run")
    run_example(monkeypatch, pretrain, "--steps", 6, "--out", "my run")
    assert "Resuming at step 5." in capsys.readouterr().out
    assert bc.Checkpointer("my run/main").steps() == [4, 6]
    cooled = restore_newest("my run/cool-down-4")
    assert cooled.step == bc.step_count(cooled.tree) == 6

    with pytest.raises(SystemExit, match=r"steps that are kept: \[4, 6\]"):
        run_example(monkeypatch, pretrain, "--steps", 6, "--out", "unbroken", "--branch", 5)
    assert float(capsys.readouterr().out.split()[-1]) < 0.8 * np.log(256)
    assert_same_bits(restore_newest("my run/main").tree, restore_newest("unbroken/main").tree)


def test_pretraining_keeps_an_eighth_of_the_state_on_each_device():
    with jax.set_mesh(jax.make_mesh((8,), ("data",), (jax.sharding.AxisType.Auto,))):
        batch = jax.device_put(read_rows()[: pretrain.BATCH], jax.P("data"))
        job, _ = pretrain.train_step(pretrain.create_job(optax.constant_schedule(0.1)), batch)
    assert all(x.is_fully_replicated for x in jax.tree.leaves(job["model"]))
    shard_size = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(job["optimizer"]))
    assert shard_size < 1.2 * optax.tree.size(job["model"]) / 8
