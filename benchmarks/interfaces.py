"""A benchmark: one optimizer configuration, called through one user-facing interface."""

import dataclasses
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from trees import count_params, create_random_tree

from optax_biascorr.flax import Optimizer, TrainState


@dataclasses.dataclass
class Benchmark:
    """``take_step`` applies one update to a carry, and may donate it."""

    take_step: Callable
    carry: object
    compile_seconds: float = np.nan

    def measure_seconds(self, updates):
        start = time.perf_counter()
        for _ in range(updates):
            self.carry = self.take_step(self.carry)
        jax.block_until_ready(self.carry)
        return (time.perf_counter() - start) / updates


class Job(NamedTuple):
    start: object
    params: Callable  # extracts them from a carry
    step: Callable  # maps a carry, the gradients and any keyword arguments to the next carry


def create_plain_job(config, params):
    def apply_step(job, grads, **keywords):
        return config.step(config.tx, grads, job[1], job[0], **keywords)

    return Job((params, config.tx.init(params)), lambda job: job[0], apply_step)


def create_train_state_job(config, params):
    params = {"layers": params}

    def apply_step(job, grads, **keywords):
        return job.apply_gradients(grads=grads, **keywords)

    start = TrainState.create(apply_fn=None, params=params, tx=config.tx)
    return Job(start, lambda job: job.params, apply_step)


def create_nnx_job(config, params):
    model = nnx.List([nnx.Param(leaf) for leaf in params])

    def apply_step(job, grads, **keywords):
        job[1].update(job[0], grads, **keywords)
        return job

    return Job((model, Optimizer(model, config.tx, wrt=nnx.Param)), lambda job: job[0], apply_step)


def create_flat_nnx_job(config, params):
    """Passes only a list of arrays through ``jit``, so Python does not traverse the modules."""
    job = create_nnx_job(config, params)
    leaves, structure = jax.tree.flatten(job.start)

    def apply_step(leaves, grads, **keywords):
        return jax.tree.leaves(job.step(structure.unflatten(leaves), grads, **keywords))

    return Job(leaves, lambda leaves: job.params(structure.unflatten(leaves)), apply_step)


INTERFACES = {
    "jit": create_plain_job,
    "no jit": create_plain_job,
    "TrainState": create_train_state_job,
    "NNX": create_nnx_job,
    "flat NNX": create_flat_nnx_job,
}


def create_benchmark(config, interface, tree, dtype):
    """For a tree without a loss, the gradients are constant and only the optimizer is timed."""
    job = INTERFACES[interface](
        config, optax.tree.scale(0.03, create_random_tree(tree.shapes, dtype))
    )
    if tree.loss:
        inputs = jnp.asarray(tree.batch[: len(tree.batch) // config.calls])
    else:
        inputs = create_random_tree(tree.shapes, dtype, seed=1)

    def call_step(carry, inputs, **keywords):
        params = job.params(carry)
        if tree.loss:
            gradient = config.gradient(lambda params, x: tree.loss(jax.tree.leaves(params), x))
            return job.step(carry, gradient(params, inputs)[1], **keywords)
        return job.step(carry, jax.tree.structure(params).unflatten(inputs), **keywords)

    if interface != "no jit":
        call_step = jax.jit(call_step, donate_argnums=0, static_argnames="flush")

    def take_step(carry):
        for keywords in config.get_keywords():
            carry = call_step(carry, inputs, **keywords)
        return carry

    jax.clear_caches()
    result = Benchmark(take_step, jax.tree.map(jnp.asarray, job.start))
    first = result.measure_seconds(1)
    return dataclasses.replace(result, compile_seconds=first - result.measure_seconds(1))


def create_torch_benchmark(shapes):
    import torch

    on_gpu = jax.default_backend() == "gpu"
    device = "cuda" if on_gpu else "cpu"
    params = [torch.tensor(np.array(x), device=device) for x in create_random_tree(shapes)]
    for param in params:
        param.grad = param.clone()
    optimizer = torch.optim.AdamW(params, weight_decay=1e-4, fused=True)

    class Synchronizer:
        block_until_ready = staticmethod(torch.cuda.synchronize if on_gpu else lambda: None)

    return Benchmark(lambda carry: optimizer.step() or carry, Synchronizer())


def create_bandwidth_benchmark(shapes):
    """Adam's memory-bandwidth bound: 28 bytes a parameter, at the speed of ``x += y``."""
    x, y = create_random_tree([(count_params(shapes) * 28 // 12,)] * 2)
    add = jax.jit(jnp.add, donate_argnums=0)
    return Benchmark(lambda x: add(x, y), x)
