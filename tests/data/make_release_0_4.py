"""Running jobs with the state that release 0.4.0 added, each with the params that followed.

The files in ``release_0_4`` were written by this script at that release, and must never be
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

DIRECTORY = Path(__file__).with_name("release_0_4")
SAVED_AT, STEPS = 8, 12
RATE = optax.linear_schedule(0.01, 0.001, 20)
STACKS = ["table", ("decoder", "layers")]
INT8 = bc.guard(bc.adamw(RATE, mu_dtype="int8", nu_dtype="int8"), 1.0)

# Each is an inner optimizer, and the shape and the dtype of the first stack.
JOBS = {
    "layers": (bc.guard(bc.adamw(RATE, lazy="row"), 1.0), (3, 4, 2), jnp.float32),
    "optax layers": (optax.apply_if_finite(optax.adam(RATE), 3), (3, 4, 2), jnp.float32),
    "int8 layers": (INT8, (2, 64, 64), jnp.bfloat16),
}


def create_job(name):
    inner, shape, dtype = JOBS[name]
    params = {
        "table": jnp.zeros(shape, dtype),
        "decoder": {"layers": jnp.ones((5, 2)), "head": jnp.ones(3)},
    }
    return params, bc.map_layers(inner, STACKS).init(params)


def sample_gradients(params, step):
    rng = np.random.default_rng(step)
    gradients = jax.tree.map(lambda x: rng.standard_normal(x.shape).astype(x.dtype), params)
    if step == 2:  # One layer's count then differs from the others'.
        gradients["table"][1] = np.nan
    return gradients


def run_steps(name, job, steps):
    tx = bc.map_layers(JOBS[name][0], STACKS)
    take_step = jax.jit(lambda job, grads: bc.apply_gradients(tx, grads, job[1], job[0]))
    for step in steps:
        job = take_step(job, sample_gradients(job[0], step))
    return job


if __name__ == "__main__":
    DIRECTORY.mkdir()
    jobs = jax.device_get(
        {name: run_steps(name, create_job(name), range(SAVED_AT)) for name in JOBS}
    )
    later = {name: run_steps(name, job, range(SAVED_AT, STEPS)) for name, job in jobs.items()}
    np.savez(
        DIRECTORY / "trajectories.npz",
        **{name: np.float32(job[0]["table"]) for name, job in later.items()},
    )
    bc.Checkpointer(DIRECTORY).save(SAVED_AT, jobs)
    (DIRECTORY / "jobs.pickle").write_bytes(pickle.dumps(jobs))
    (DIRECTORY / "jobs.msgpack").write_bytes(serialization.to_bytes(jobs))
    ocp.save(DIRECTORY / "orbax", jobs)
