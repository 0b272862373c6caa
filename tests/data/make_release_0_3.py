"""Running jobs with the states that release 0.3.0 added, each with the params that followed.

The files in ``release_0_3`` were written by this script at that release, and must never be
rewritten: by ``Checkpointer``, by pickle, by Flax's msgpack and by plain Orbax.
"""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization
from orbax.checkpoint import v1 as ocp

import optax_biascorr as bc

DIRECTORY = Path(__file__).with_name("release_0_3")
SAVED_AT, STEPS = 25, 30
RATE = optax.linear_schedule(0.01, 0.001, 40)
MEAN = bc.track_mean(bc.half_life(9), dtype=jnp.bfloat16, lazy="row")

# Each is an optimizer, and the shape of its one matrix.
JOBS = {
    "muon": (bc.muon(RATE, weight_decay=0.1), (5, 3)),
    "int8 muon": (bc.muon(RATE, mu_dtype="int8"), (128, 32)),
    "lazy mean": (optax.chain(MEAN, optax.scale_by_learning_rate(RATE)), (5, 3)),
    "amsgrad": (bc.amsgrad(RATE), (5, 3)),
    "raw amsgrad": (bc.amsgrad(RATE, bias_correction_nu=False), (5, 3)),
    "spike": (bc.guard(bc.adamw(RATE), 1.0, spike=6), (5, 3)),
}


def create_job(name):
    tx, shape = JOBS[name]
    params = {"table": jnp.ones(shape)}
    return params, tx.init(params)


def run_steps(name, job, steps):
    tx, shape = JOBS[name]
    take_step = jax.jit(lambda job, grads: bc.apply_gradients(tx, grads, job[1], job[0]))
    for step in steps:
        gradient = np.random.default_rng(step).standard_normal(shape, np.float32)
        job = take_step(job, {"table": gradient * (1000 if step == SAVED_AT + 1 else 1)})
    return job


if __name__ == "__main__":
    jobs = jax.device_get(
        {name: run_steps(name, create_job(name), range(SAVED_AT)) for name in JOBS}
    )
    later = {name: run_steps(name, job, range(SAVED_AT, STEPS)) for name, job in jobs.items()}
    np.savez(
        DIRECTORY / "trajectories.npz", **{name: job[0]["table"] for name, job in later.items()}
    )
    bc.Checkpointer(DIRECTORY).save(SAVED_AT, jobs)
    (DIRECTORY / "jobs.pickle").write_bytes(pickle.dumps(jobs))
    (DIRECTORY / "jobs.msgpack").write_bytes(serialization.to_bytes(jobs))
    ocp.save(DIRECTORY / "orbax", jobs)
