"""One of two processes that train together: ``python two_hosts.py ADDRESS INDEX``."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tensorstore
from etils import epath

import optax_biascorr as bc

TX = bc.accumulate(bc.guard(bc.adamw(0.1, nu_dtype=jnp.bfloat16, lazy="row"), 1.0), 2)


def create_job(sharding):
    params = jax.device_put({"w": np.linspace(-1, 1, 32, dtype=np.float32).reshape(8, 4)}, sharding)
    return params, TX.init(params)


@jax.jit
def take_step(params, state):
    updates, state = TX.update(jax.tree.map(jnp.sin, params), state, params)
    return optax.apply_updates(params, updates), state


def run_steps(current_state, steps):
    for _ in range(steps):
        current_state = jax.block_until_ready(take_step(*current_state))
    return current_state


if __name__ == "__main__":
    address, index = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    # On jax 0.12, cached programs with collectives across CPU processes hang, Optax's too.
    jax.config.update("jax_enable_compilation_cache", False)
    jax.distributed.initialize(
        address,
        2,
        int(index),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    mesh = jax.sharding.Mesh(jax.devices(), "x")
    current_state, local = create_job(jax.NamedSharding(mesh, jax.P("x"))), jnp.int32(7)
    with bc.Checkpointer("run", keep=1) as checkpoints:
        checkpoints.save(3, (run_steps(current_state, 3), local))
        for tree, extra in [(jax.random.key(int(index)), None), (local, {"position": index})]:
            with pytest.raises(ValueError, match=r"differ in (\['1'\]|extra),"):
                checkpoints.save(4, (current_state, tree), extra)
        with pytest.MonkeyPatch.context() as patch:
            if index == "1":  # Its directory listing is stale.
                patch.setattr(type(epath.Path(".")), "iterdir", lambda _: iter(()))
            assert checkpoints.steps() == [3]
        current_state, local = checkpoints.restore((current_state, local)).tree
        checkpoints.save(5, (run_steps(current_state, 2), local))

    def fail_to_write(*_, **__):
        raise OSError("No space left on device")

    if index == "1":
        tensorstore.open = fail_to_write
    large = jax.device_put(np.ones((4, 2**15), np.float32), current_state[0]["w"].sharding)
    with pytest.raises(OSError, match="checkpoint 1 failed"):
        bc.Checkpointer("failing", timeout=2).save(1, [large])
