"""Compiles steps for an H100 without a GPU, and compares their cost with Optax baselines.

The figures are counts of the compiled program, not timings. The exit status is 1 if one exceeds its
limit.
"""

import argparse
import functools
import os
import sys
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"
sys.path += [str(Path(__file__).parents[1] / name) for name in ("", "examples")]

import jax
import optax
from hlo import Program
from jax.experimental import topologies
from jax.extend.backend import get_compile_options
from jaxlib import xla_client
from sass import count_instructions
from step_memory import count_peak_bytes
from trees import count_params, get_transformer_shapes
from whole_step import STEPS
from workloads import WORKLOADS

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000  l2_cache_size: 52428800  device_memory_size: 84929347584
}
"""
COMPILER_OPTIONS = {"xla_gpu_autotune_level": 0}  # Autotuning needs a device.
SHAPES = get_transformer_shapes(width=2048, layers=2, vocabulary=8192, context=1024)
LEAVES = len(SHAPES)

# Upper limits. Bytes and temporaries are per parameter. Kernels are per leaf, in addition to
# SCALAR_KERNELS.
SCALAR_KERNELS = 10
DEFAULTS = {"kernels": 1, "branches": 0, "collectives": 0, "temporaries": 0.01}
GUARD = {"bytes": 32.1, "kernels": 3, "collectives": 1}
LIMITS = {
    "adamw": {"bytes": 28.1},
    "bf16 moments": {"bytes": 20.1},
    "bf16 throughout": {"bytes": 14.1},
    "int8 moments": {"bytes": 24, "kernels": 4, "temporaries": 0.5},
    "guard": GUARD,
    "accumulate": {"bytes": 16.5, "kernels": 1.5, "collectives": 1, "branches": 1},
    "accumulate with flush": {"bytes": 16.5, "kernels": 1.5, "collectives": 1},
    "lazy leaf": GUARD | {"kernels": 3.5},
    "lazy row": GUARD | {"kernels": 3.5},
    "lazy column": {"bytes": 34, "kernels": 3, "collectives": 2, "temporaries": 0.5},
    "half_life": {"bytes": 28.1},
    "spike": GUARD,
    "bf16 accumulator": {"bytes": 12.1, "kernels": 1.5, "collectives": 1, "branches": 1},
    "averaged": {"bytes": 36.1, "kernels": 1.2},
    "averaged bf16": {"bytes": 30.1, "kernels": 1.2},
}

# The workload, and its limits for each element of MATRIX
MATRIX = 2048, 8192
INSTRUCTION_LIMITS = {
    "int8 instructions": ("int8 moments", {"instructions": 130, "bytes": 14.7}),
    "int8 instructions with guard": ("int8 with guard", {"instructions": 154, "bytes": 16.9}),
}

# Per-parameter limits for a whole step: a number, or the name of a baseline.
STEP_LIMITS = {
    "bc.adamw in the Optax step": {"peak": 20.0},  # XLA keeps one bfloat16 embedding longer.
    "the same without guard": {"peak": "Optax"},
    "float32 params, cast once": {"peak": "Optax", "moved": "Optax"},
    "float32 params": {"peak": 16.5},
    "bf16 params, 8-bit moments": {"peak": 8.4, "moved": "Optax"},
    "low-memory": {"peak": 6.3, "moved": "Optax"},
    "low-memory, 13 microbatches": {"peak": 6.3},
    "low-memory, 128 microbatches": {"peak": 6.3},
    "low-memory, Python loop of layers": {"peak": 6.3},
    "low-memory, 8B": {"GB": 55},
    "fused": {"peak": 4.43},
    "fused, 8B, 2 x 1,024 tokens": {"GB": 37},
    "offloaded, 8B, 2 x 1,024 tokens": {"GB": 24},
    "offloaded, 10 times the layers": {"temporary GB": "offloaded"},
    "low-memory Muon": {"peak": 6.5},
    "low-memory on 8": {"sent": 4.01},
    "low-memory on 8, ZeRO-1": {"sent": "low-memory on 8"},
}


def lower_update(config, dtype, devices, shapes=SHAPES, **keywords):
    mesh = jax.sharding.Mesh(devices, "x")

    def place_on_mesh(leaf):
        is_split = leaf.ndim and leaf.shape[0] >= 32
        sharding = jax.NamedSharding(mesh, jax.P("x") if is_split else jax.P())
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    params = [place_on_mesh(jax.ShapeDtypeStruct(shape, dtype)) for shape in shapes]
    state = jax.tree.map(place_on_mesh, jax.eval_shape(config.tx.init, params))
    leaf_shardings = jax.tree.map(lambda leaf: leaf.sharding, (params, state))
    jitted = jax.jit(
        lambda params, state, gradients: config.step(
            config.tx, gradients, state, params, **keywords
        ),
        donate_argnums=(0, 1),
        out_shardings=leaf_shardings,
    )
    return jitted.lower(params, state, params)


def measure_update(config, dtype, devices):
    """Per call. A window's last call takes the longest branch, and the others the shortest."""
    first, last = config.get_keywords()[0], config.get_keywords()[-1]
    executable, param_count = (
        lower_update(config, dtype, devices, **last).compile(),
        count_params(SHAPES) / len(devices),
    )
    idle = executable if first == last else lower_update(config, dtype, devices, **first).compile()
    minimum, maximum = (
        Program(idle.as_text()).compute_cost(min),
        Program(executable.as_text()).compute_cost(max),
    )
    return {
        "bytes": (maximum.bytes + (config.calls - 1) * minimum.bytes) / config.calls / param_count,
        "kernels": (maximum.kernels + (config.calls - 1) * minimum.kernels) / config.calls,
        "branches": maximum.waits,
        "collectives": maximum.collectives,
        "temporaries": executable.memory_analysis().temp_size_in_bytes / param_count,
    }


def compile_offloaded_step(step, device):
    """A compile-only device has no memory kinds, so the layouts state what is in host memory."""

    def get_layout(leaf):
        layout = ",".join(map(str, reversed(range(leaf.ndim))))
        layout += ":S(5)" if jax.typeof(leaf).memory_space is jax.memory.Space.Host else ""
        shape = xla_client.Shape.array_shape(leaf.dtype, leaf.shape)
        return xla_client.Shape(str(shape).partition("{")[0] + (layout and f"{{{layout}}}"))

    params = step.model.get_shapes(step.dtype)
    rows = jax.ShapeDtypeStruct((step.rows, step.tokens + 1), "int32")
    arguments = params, jax.eval_shape(step.config.tx.init, params), rows
    traced = jax.jit(step.__call__, donate_argnums=(0, 1), keep_unused=True).trace(*arguments)
    options = get_compile_options(1, 1, env_options_overrides=COMPILER_OPTIONS)
    options.argument_layouts = [*map(get_layout, jax.tree.leaves(arguments))]
    results = [*map(get_layout, jax.tree.leaves(traced.out_info))]
    options.executable_build_options.result_layout = xla_client.Shape.tuple_shape(results)
    module = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
    executable = device.client.compile(module, xla_client.DeviceList((device,)), options, [])
    return executable.hlo_modules()[0].to_string(), executable.get_compiled_memory_stats()


def compile_training_step(step, devices):
    """Returns the program's text and its memory statistics."""
    if step.is_offloaded:
        return compile_offloaded_step(step, devices[0])
    mesh = jax.sharding.Mesh(devices[: step.devices], "data")

    def place_on_mesh(leaf, *spec):
        sharding = jax.NamedSharding(mesh, jax.P(*spec))
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    def place_state_leaf(leaf):
        free = [a for a, size in enumerate(leaf.shape) if size % 8 == 0 and step.splits_state]
        return place_on_mesh(leaf, *[*[None] * free[0], "data"] if free else ())

    params = jax.tree.map(place_on_mesh, step.model.get_shapes(step.dtype))
    state = jax.tree.map(
        place_state_leaf, jax.eval_shape(step.config.tx.init, step.model.get_shapes(step.dtype))
    )
    rows = jax.ShapeDtypeStruct((step.rows * step.devices, step.tokens + 1), "int32")
    leaf_shardings = jax.tree.map(lambda leaf: leaf.sharding, (params, state))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        jitted = jax.jit(
            step.__call__, donate_argnums=(0, 1), out_shardings=(*leaf_shardings, None)
        )
        lowered = jitted.lower(params, state, place_on_mesh(rows, "data"))
    executable = lowered.compile(COMPILER_OPTIONS)
    return executable.as_text(), executable.memory_analysis()


def measure_training_step(step, devices):
    text, memory = compile_training_step(step, devices)
    cost, peak = Program(text).compute_cost(max), count_peak_bytes(memory)
    param_count = optax.tree.size(step.model.get_shapes(step.dtype))
    counted = {
        "peak": peak / param_count,
        "moved": cost.bytes / param_count,
        "sent": cost.sent / param_count,
    }
    return {
        "GB": peak / 1e9,
        "temporary GB": memory.temp_size_in_bytes / 1e9,
        **counted,
        "waits": cost.waits,
    }


def find_exceeded_limits(name, matched, limits):
    past = ((key, limit) for key, limit in limits.items() if matched[key] > limit)
    return [f"{name}: {key} is {matched[key]:.4g}, and its limit is {x:.4g}" for key, x in past]


def report_updates(names, all_devices):
    print(
        f"Ours / Optax, jax {jax.__version__}, {LEAVES} leaves, {count_params(SHAPES):,} params\n"
    )
    print(
        "| workload | baseline | devices | bytes | kernels | branches | collectives | temporaries |"
    )
    print("| --- " * 8 + "|")
    for name in names:
        workload = WORKLOADS[name]
        for devices in (all_devices[:1], all_devices):
            candidate = measure_update(workload.candidate, workload.dtype, devices)
            baselines = {
                n: measure_update(config, workload.baseline_dtype, devices)
                for n, config in workload.baselines.items()
            }
            best_baseline, best = min(
                baselines.items(), key=lambda p: (round(p[1]["bytes"], 1), p[1]["kernels"])
            )
            cells = [
                " / ".join(f"{round(c[k], 1):g}" for c in (candidate, best)) for k in candidate
            ]
            print(
                f"| {name} | {best_baseline} | {len(devices)} | {' | '.join(cells)} |", flush=True
            )
            limits = DEFAULTS | LIMITS[name]
            limits["kernels"] = limits["kernels"] * LEAVES + SCALAR_KERNELS
            if name == "guard":
                limits["kernels"] = best["kernels"]
            yield from find_exceeded_limits(f"{name} on {len(devices)}", candidate, limits)


def report_instructions(names, all_devices):
    print("\n| update of bfloat16 params | instructions | bytes |\n" + "| --- " * 3 + "|")
    for name in names:
        workload, limits = INSTRUCTION_LIMITS[name]
        lowered = lower_update(WORKLOADS[workload].candidate, "bfloat16", all_devices[:1], [MATRIX])
        moved = Program(lowered.compile().as_text()).compute_cost(max).bytes
        totals = {"instructions": count_instructions(lowered), "bytes": moved}
        counts = {key: total / count_params([MATRIX]) for key, total in totals.items()}
        print(f"| {name} | {' | '.join(f'{x:.1f}' for x in counts.values())} |", flush=True)
        yield from find_exceeded_limits(name, counts, limits)


def report_training_steps(names, all_devices):
    print("\n| whole step | peak in GB | temporaries in GB | peak | moved | sent | host waits |")
    print("| --- " * 7 + "|")

    @functools.cache
    def measure_once(name):
        matched = measure_training_step(STEPS[name], all_devices)
        print(
            f"| {name} | {' | '.join(f'{round(x, 2):g}' for x in matched.values())} |", flush=True
        )
        return matched

    for name in names:
        limits = ({"waits": 0} | STEP_LIMITS.get(name, {})).items()
        # The scalars and the alignment of buffers may differ.
        limits = {k: measure_once(x)[k] + 0.01 if isinstance(x, str) else x for k, x in limits}
        yield from find_exceeded_limits(name, measure_once(name), limits)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    all_names = [*LIMITS, *INSTRUCTION_LIMITS, *STEPS]
    parser.add_argument("only", nargs="*", choices=all_names, help="the cases to run")
    names = parser.parse_args().only or all_names
    all_devices = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x8")
    failures = [
        *report_updates([name for name in names if name in LIMITS], all_devices.devices),
        *report_instructions([x for x in names if x in INSTRUCTION_LIMITS], all_devices.devices),
        *report_training_steps([name for name in names if name in STEPS], all_devices.devices),
    ]
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
