"""Times this library against its baselines, and prints each row as it finishes.

The case "model" times one decoder of any size. It is the default on an accelerator. The other
cases are small enough for a CPU, and interleave the implementations.
"""

import argparse
import functools
import importlib.util
import itertools
import os
import platform
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

# PyTorch also needs GPU memory, and its idle threads must not spin while JAX is timed.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
sys.path += [str(Path(__file__).parents[1] / name) for name in ("", "examples")]

import jax
import numpy as np
from interfaces import create_bandwidth_benchmark, create_benchmark, create_torch_benchmark
from model import SIZES, add_size_arguments, report_model, resolve_sizes
from orbax.checkpoint import v1 as ocp
from trees import TREES, create_random_tree
from workloads import WORKLOADS

import optax_biascorr as bc

FLAX = ["jit", "TrainState", "NNX", "flat NNX"]
TREES_WITH_LOSS = [name for name, tree in TREES.items() if tree.loss]
# Each workload runs on each of these trees, and through each of these interfaces.
PLAN = [
    (["whole step", "low-memory step"], TREES_WITH_LOSS, FLAX),
    (["adamw"], ["MLP", "transformer", "500 leaves"], [*FLAX, "no jit"]),
    (["accumulate with flush", "track_mean"], ["MLP", "transformer"], FLAX),
    (["muon", "int8 muon"], ["small matrices", "stacked layers"], FLAX),
    (["guard", "accumulate", "bf16 throughout"], ["MLP", "transformer", "500 leaves"], ["jit"]),
    (
        ["int8 moments", "int8 with guard"],
        ["MLP", "transformer", "ResNet-50", "output layer"],
        ["jit"],
    ),
    (["lazy row", "averaged", "averaged bf16"], ["transformer"], ["jit"]),
]
CHECKPOINT_TREES = ["transformer", "1,000 leaves"]


def measure_medians(timers, rounds):
    """Interleaves the timers, so that drift in the machine's speed affects them equally."""
    times = [[timer() for timer in timers.values()] for _ in range(rounds)]
    return dict(zip(timers, 1e3 * np.median(times, axis=0), strict=True))


def time_steps(name, tree, interfaces, rounds):
    workload, tree = WORKLOADS[name], TREES[tree]
    baselines = {
        n: create_benchmark(config, "jit", tree, workload.baseline_dtype)
        for n, config in workload.baselines.items()
    }
    benchmarks = baselines | {
        n: create_benchmark(workload.candidate, n, tree, workload.dtype) for n in interfaces
    }
    if name == "adamw":
        benchmarks["Optax, no jit"] = create_benchmark(
            workload.baselines[name], "no jit", tree, workload.dtype
        )
        benchmarks["memory's limit"] = create_bandwidth_benchmark(tree.shapes)
        if importlib.util.find_spec("torch"):
            benchmarks["PyTorch, fused"] = create_torch_benchmark(tree.shapes)

    def create_timer(benchmark):
        benchmark.measure_seconds(1)
        return functools.partial(
            benchmark.measure_seconds, 1 + int(0.1 / benchmark.measure_seconds(1))
        )

    ms = measure_medians(
        {n: create_timer(benchmark) for n, benchmark in benchmarks.items()}, rounds
    )
    best_baseline = min(baselines, key=ms.get)
    others = ", ".join(f"{n} {ms[n]:.3g}" for n in benchmarks if n not in (best_baseline, "jit"))
    compiling = " / ".join(f"{benchmarks[n].compile_seconds:.1f}" for n in ("jit", best_baseline))
    return (
        f"{ms['jit']:.3g}",
        f"{best_baseline} {ms[best_baseline]:.3g}",
        f"{ms[best_baseline] / ms['jit']:.2f}x",
        compiling,
        others,
    )


def time_checkpoints(tree, rounds):
    params, tx = create_random_tree(TREES[tree].shapes), bc.adam(1e-3)
    job = jax.block_until_ready((params, tx.update(params, tx.init(params))[1]))

    def create_timer(save, restore):
        with tempfile.TemporaryDirectory() as directory:
            path, start = Path(directory, "run"), time.perf_counter()
            save(path)
            saved = time.perf_counter()
            jax.block_until_ready(restore(path))
            return saved - start, time.perf_counter() - saved

    timers = {
        "ours": lambda: create_timer(
            lambda p: bc.Checkpointer(p).save(1, job), lambda p: bc.Checkpointer(p).restore(job)
        ),
        "Orbax": lambda: create_timer(lambda p: ocp.save(p, job), lambda p: ocp.load(p, job)),
    }
    for action, candidate, baseline in zip(
        ("save", "restore"), *measure_medians(timers, rounds).values(), strict=True
    ):
        yield (
            action,
            tree,
            f"{candidate:.0f}",
            f"Orbax {baseline:.0f}",
            f"{baseline / candidate:.2f}x",
            "",
            "",
        )


def generate_rows(words, rounds):
    def is_chosen(*case):
        return all(word in " ".join(case) for word in words)

    for workloads, trees, interfaces in PLAN:
        for workload, tree in itertools.product(workloads, trees):
            if is_chosen(workload, tree):
                yield workload, tree, *time_steps(workload, tree, interfaces, rounds)
    for tree in CHECKPOINT_TREES:
        if is_chosen("checkpoint", tree):
            yield from time_checkpoints(tree, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the cases whose names have all these words")
    parser.add_argument("--rounds", type=int, default=7)
    add_size_arguments(parser)
    args = parser.parse_args()
    libraries = ", ".join(f"{name} {version(name)}" for name in ("jax", "optax", "flax"))
    machine = f"{platform.machine()}, {os.cpu_count()} cores"
    print(f"{jax.devices()[0].device_kind} ({machine}), {libraries}")
    if args.only in ([], ["model"]):
        report_model(*resolve_sizes(parser, args), args.rounds)
        has_sizes = any(getattr(args, name) is not None for name in SIZES)
        if args.only or has_sizes or jax.default_backend() != "cpu":
            return
    print("\nTimes are milliseconds per update. Compile times are seconds, ours / baseline.\n")
    print(
        "| workload | tree | ours | baseline | speedup | compile time | others |\n"
        + "| --- " * 7
        + "|"
    )
    row = None
    for row in generate_rows(args.only, args.rounds):
        print(f"| {' | '.join(row)} |", flush=True)
    if row is None:
        parser.error(
            f"no case matches. They are model, checkpoint, and {[case[:2] for case in PLAN]}"
        )


if __name__ == "__main__":
    main()
