"""Times each call around the step, and measures its peak memory, at two sizes ten times apart.

Each measurement has its own process. *Extra* is the peak beyond the call's arguments and result, as
a fraction of the low-memory state: on the device for a GPU, and of the process for a CPU.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import gc
import multiprocessing
import re
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import jax
import jax.numpy as jnp
import numpy as np
import optax
from workloads import BF16, INT8

import optax_biascorr as bc

LAYERS, WIDTH, LEAVES = 16, 1024, 8
TX = bc.guard(bc.adamw(1e-3, **INT8), 1.0)
BETAS = {"b1": 0.9, "b2": 0.999}


def create_params(param_count):
    shape = LAYERS, param_count // (LAYERS * WIDTH * LEAVES), WIDTH
    return {"layers": {f"w{index}": jnp.full(shape, 0.5, BF16) for index in range(LEAVES)}}


def create_state(tx, params):
    take_step = jax.jit(functools.partial(bc.apply_gradients, tx), donate_argnums=1)
    return jax.block_until_ready(take_step(params, tx.init(params), params))[1]


def prepare_transfer(source_tx, target_tx, params):
    source, like = create_state(source_tx, params), target_tx.init(params)
    return lambda: bc.transfer(source, like, **BETAS)


def prepare_from_torch(params):
    def create_entry(leaf):
        moments = {name: np.full(leaf.shape, 0.1, np.float32) for name in ("exp_avg", "exp_avg_sq")}
        return {"step": 1, **moments}

    group = {"params": list(params["layers"]), "betas": (0.9, 0.999)}
    entries = {name: create_entry(leaf) for name, leaf in params["layers"].items()}
    state_dict, like = {"state": entries, "param_groups": [group]}, TX.init(params)
    return lambda: bc.from_torch(state_dict, like, lambda arrays: {"layers": dict(arrays)})


def prepare_reindex(params):
    indices = np.arange(params["layers"]["w0"].shape[1])[::-1]
    return functools.partial(bc.reindex, create_state(TX, params), indices, 1)


def prepare_averaged_params(params):
    state = create_state(optax.chain(bc.adamw(1e-3, **INT8), bc.average_params(0.9)), params)
    return functools.partial(bc.averaged_params, state, params)


def prepare_save(params):
    job = params, create_state(TX, params)
    return lambda: bc.Checkpointer("run").save(1, job)


def prepare_restore(params):
    prepare_save(params)()
    like = jax.eval_shape(lambda: (params, TX.init(params)))
    return lambda: bc.Checkpointer("run").restore(like)


# Each maps the params to the call that is measured.
CALLS = {
    "init": lambda params: functools.partial(TX.init, params),
    "init, lazy": lambda params: functools.partial(bc.adamw(1e-3, lazy="row", **INT8).init, params),
    "init, map_layers": lambda params: functools.partial(bc.map_layers(TX, "layers").init, params),
    "reset": lambda params: functools.partial(bc.reset, create_state(TX, params)),
    "reindex": prepare_reindex,
    "transfer into map_layers": functools.partial(
        prepare_transfer, TX, bc.map_layers(TX, "layers")
    ),
    "transfer from Optax": functools.partial(prepare_transfer, optax.adamw(1e-3), TX),
    "transfer to Optax": functools.partial(prepare_transfer, TX, optax.adamw(1e-3)),
    "from_torch": prepare_from_torch,
    "averaged_params": prepare_averaged_params,
    "diagnostics": lambda params: functools.partial(bc.diagnostics, create_state(TX, params)),
    "save": prepare_save,
    "restore": prepare_restore,
}


def read_memory_bytes():
    """Returns the memory in use and its peak. For a CPU, that is the peak since the last call."""
    if statistics := jax.devices()[0].memory_stats():
        return statistics["bytes_in_use"], statistics["peak_bytes_in_use"]
    status = Path("/proc/self/status").read_text()
    Path("/proc/self/clear_refs").write_text("5")
    return [1024 * int(re.search(rf"{key}:\s+(\d+)", status)[1]) for key in ("VmRSS", "VmHWM")]


def measure_call(name, param_count):
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        call = CALLS[name](create_params(param_count))
        jax.block_until_ready(jax.live_arrays())
        gc.collect()
        time.sleep(1)  # The runtime frees buffers on other threads.
        (used_bytes, _), start = read_memory_bytes(), time.perf_counter()
        result = jax.block_until_ready(call())
        seconds, (_, peak_bytes) = time.perf_counter() - start, read_memory_bytes()
    result_bytes = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(result))
    return seconds, (peak_bytes - used_bytes - result_bytes) / (2.06 * param_count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", choices=CALLS, help="the calls to measure")
    parser.add_argument("--millions", type=int, default=500, help="parameters of the larger size")
    args = parser.parse_args()
    sizes = args.millions * 10**5, args.millions * 10**6
    headings = (f"{x}, {size / 1e6:g}M" for size in sizes for x in ("seconds", "extra"))
    print(f"| call | {' | '.join(headings)} |\n" + "| --- " * 5 + "|")
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for name in args.only or CALLS:
            results = (pool.submit(measure_call, name, size).result() for size in sizes)
            cells = (f"{seconds:.2f} | {extra:.0%}" for seconds, extra in results)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
