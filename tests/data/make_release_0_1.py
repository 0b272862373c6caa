"""Running jobs as release 0.1.0 saved them, each with the trajectory that followed.

The files in ``release_0_1`` were written by this script at commit 0a65ea0, and must never be
rewritten: by ``Checkpointer``, by pickle and by Flax's msgpack.
"""

import dataclasses
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization

import optax_biascorr as bc

DIRECTORY = Path(__file__).with_name("release_0_1")
SAVED_AT, STEPS = 14, 24
RATE = optax.linear_schedule(0.1, 0.01, 30)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Halves:
    """Its fields are not in alphabetical order."""

    late: jax.Array
    early: jax.Array


def create_table_params(dtype=jnp.float32):
    return {"table": jnp.ones((5, 3), dtype), "bias": jnp.ones(3, dtype)}


def create_layer_params():
    return {"layers": [{"w": jnp.ones(2)} for _ in range(12)]}


JOBS = {
    "row": (bc.adamw(RATE, lazy="row"), create_table_params),
    "leaf": (bc.adamw(RATE, lazy="leaf"), create_layer_params),
    "fields": (bc.adam(RATE, lazy="leaf"), lambda: Halves(jnp.ones(2), jnp.ones(2))),
    "radam": (bc.radam(RATE, b2=0.9), create_table_params),
    "lazy radam": (bc.radam(RATE, b2=0.9, lazy="row"), create_table_params),
    "amsgrad": (bc.amsgrad(RATE), create_table_params),
    "bf16": (
        bc.adamw(RATE, mu_dtype=jnp.bfloat16, nu_dtype=jnp.bfloat16),
        lambda: create_table_params(jnp.bfloat16),
    ),
    "window": (
        bc.accumulate(bc.guard(bc.nadamw(RATE, weight_decay=RATE), 1.0), 4),
        create_table_params,
    ),
}


def create_gradient(params, step):
    """Each leaf and each row skips different steps, so that their factors differ."""

    def create_leaf(path, param):
        rng = np.random.default_rng([step, *jax.tree_util.keystr(path, simple=True).encode()])
        used = rng.random((len(param), 1) if param.ndim > 1 else ()) < 0.6
        return jnp.asarray(rng.standard_normal(param.shape) * used, param.dtype)

    return jax.tree.map_with_path(create_leaf, params)


def create_job(name):
    from flax import nnx

    if name == "nnx":
        linears = [nnx.Linear(2, 2, rngs=nnx.Rngs(n)) for n in range(11)]
        model = nnx.Sequential(*linears)
        optimizer = nnx.Optimizer(model, bc.guard(bc.adamw(RATE, lazy="row")), wrt=nnx.Param)
        return nnx.split((model, optimizer))
    tx, make_params = JOBS[name]
    return tx, (make_params(), tx.init(make_params()))


def run_steps(name, job, steps):
    """Returns the job after ``steps``, and its params after each step."""
    from flax import nnx

    static = create_job(name)[0]

    @jax.jit
    def take_step(job, grads):
        if name == "nnx":
            model, optimizer = nnx.merge(static, job)
            optimizer.update(model, grads)
            return nnx.state((model, optimizer))
        updates, state = static.update(grads, job[1], job[0])
        return optax.apply_updates(job[0], updates), state

    trajectory = []
    for step in steps:
        job = take_step(job, create_gradient(job[0], step))
        trajectory.append(np.concatenate([np.float32(x).ravel() for x in jax.tree.leaves(job[0])]))
    return job, np.stack(trajectory)


if __name__ == "__main__":
    jobs = {
        name: run_steps(name, create_job(name)[1], range(SAVED_AT))[0] for name in [*JOBS, "nnx"]
    }
    later = {name: run_steps(name, job, range(SAVED_AT, STEPS))[1] for name, job in jobs.items()}
    np.savez(DIRECTORY / "trajectories.npz", **later)
    bc.Checkpointer(DIRECTORY).save(SAVED_AT, jobs)
    plain = {name: jax.device_get(jobs[name]) for name in JOBS if name != "fields"}
    (DIRECTORY / "jobs.pickle").write_bytes(pickle.dumps(plain))
    (DIRECTORY / "jobs.msgpack").write_bytes(serialization.to_bytes(plain))
