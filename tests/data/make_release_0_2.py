"""Running jobs as release 0.2.0 saved them, each with the trajectory that followed.

The files in ``release_0_2`` were written by this script at commit c926a4c, and must never be
rewritten: by ``Checkpointer``, by pickle, by Flax's msgpack and by plain Orbax.
"""

import collections
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization
from orbax.checkpoint import v1 as ocp

import optax_biascorr as bc

DIRECTORY = Path(__file__).with_name("release_0_2")
SAVED_AT, STEPS = 46, 52
RATE = optax.linear_schedule(0.01, 0.001, 60)
BF16 = jnp.bfloat16
TOTAL = bc.stateful_stage(
    ["total"], lambda k, m: {"total": optax.tree.add(k["total"], m.mu)}, lambda k, m: m
)
Attention = collections.namedtuple("Attention", "query key value")

# Each is an optimizer, the params' dtype, and the shape of their matrix.
JOBS = {
    "int8": (bc.adamw(RATE, mu_dtype="int8", nu_dtype="int8"), jnp.float32, (128, 32)),
    "spike": (bc.accumulate(bc.guard(bc.adamw(RATE), 1.0, spike=6), 2), jnp.float32, (5, 3)),
    "averaged": (optax.chain(bc.adamw(RATE), bc.average_params(0.9)), BF16, (5, 3)),
    "bf16 window": (bc.accumulate(bc.guard(bc.adamw(RATE), 1.0), 4, dtype=BF16), BF16, (5, 3)),
    "Optax's bf16": (bc.guard(optax.adamw(RATE)), BF16, (5, 3)),
    "amsgrad": (bc.amsgrad(RATE), jnp.float32, (5, 3)),
    "raw amsgrad": (bc.amsgrad(RATE, bias_correction_nu=False), jnp.float32, (5, 3)),
    "lazy radam": (bc.radam(RATE, b2=bc.half_life(9), lazy="row"), jnp.float32, (5, 3)),
    "own stage": (
        optax.chain(bc.track_moments(), bc.correct_bias(), TOTAL, bc.scale_by_moments()),
        jnp.float32,
        (5, 3),
    ),
    "sam": (optax.contrib.sam(bc.guard(bc.adamw(RATE)), optax.sgd(0.01)), jnp.float32, (5, 3)),
}


def create_job(name):
    tx, dtype, shape = JOBS[name]
    params = {"table": jnp.ones(shape, dtype), "bias": jnp.ones(3, dtype)}
    return params, tx.init(params)


def run_steps(name, job, steps):
    """Returns the job after ``steps``, and its final params."""
    take_step = jax.jit(lambda job, grads: bc.apply_gradients(JOBS[name][0], grads, job[1], job[0]))
    for step in steps:
        rng = np.random.default_rng(step)
        grads = {k: rng.standard_normal(x.shape).astype(x.dtype) for k, x in sorted(job[0].items())}
        job = take_step(job, grads)
    return job, np.concatenate([np.float32(x).ravel() for x in jax.tree.leaves(job[0])])


def create_attention_job():
    """Params with a field named ``value``, which that release treated as a Flax variable."""
    params = {"attention": Attention(*(jnp.full((2, 2), n, jnp.float32) for n in (1, 2, 3)))}
    tx = bc.adam(0.1, lazy="row")
    return params, tx.update(params, tx.init(params))[1]


if __name__ == "__main__":
    jobs = {name: run_steps(name, create_job(name), range(SAVED_AT))[0] for name in JOBS}
    later = {name: run_steps(name, job, range(SAVED_AT, STEPS))[1] for name, job in jobs.items()}
    bc.Checkpointer(DIRECTORY).save(SAVED_AT, jobs | {"attention": create_attention_job()})
    bc.Checkpointer(DIRECTORY / "big_endian").save(1, [np.arange(3, dtype=">f4")])
    np.savez(DIRECTORY / "trajectories.npz", **later)
    plain = jax.device_get(jobs)
    (DIRECTORY / "jobs.pickle").write_bytes(pickle.dumps(plain))
    del plain["sam"]  # Flax cannot serialize its state.
    (DIRECTORY / "jobs.msgpack").write_bytes(serialization.to_bytes(plain))
    ocp.save(DIRECTORY / "orbax", plain)
