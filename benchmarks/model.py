"""Times whole steps of one decoder, and its optimizer alone, each beside its baselines.

The rows run one after another, so that each has the whole device.
"""

import dataclasses
import functools
import gc
import importlib.util
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from llama import Decoder
from step_memory import compile_step, count_peak_bytes
from whole_step import LOW_MEMORY, cast_params_first
from workloads import (
    BF16,
    CLIPPED,
    GUARDED_INT8,
    MICROBATCHES,
    WORKLOADS,
    StepConfig,
    configure_biascorr,
    configure_fused,
    scan_gradient,
)

# The default of each argument on an accelerator, for 1.1B parameters, and on a CPU
SIZES = {
    "width": (2048, 512),
    "layer_count": (16, 8),
    "hidden_width": (8192, 2048),
    "head_count": (16, 8),
    "key_head_count": (4, 2),
    "vocabulary_size": (32_000, 4096),
    "batch_size": (2, 2),
    "length": (1024, 256),
}


def add_size_arguments(parser):
    group = parser.add_argument_group("the sizes of the case model")
    for name, (default, cpu_default) in SIZES.items():
        help_text = f"default: {default}, or {cpu_default} on a CPU"
        group.add_argument(f"--{name.replace('_', '-')}", type=int, help=help_text)
    group.add_argument("--attention", choices=["xla", "cudnn"], default="xla")


def resolve_sizes(parser, args):
    """Returns the decoder, and the shape of one batch."""
    is_cpu = jax.default_backend() == "cpu"
    sizes = {
        name: x[is_cpu] if getattr(args, name) is None else getattr(args, name)
        for name, x in SIZES.items()
    }
    if (
        min(sizes.values()) < 1
        or sizes["width"] % (2 * sizes["head_count"])
        or sizes["head_count"] % sizes["key_head_count"]
    ):
        parser.error(
            "sizes must be positive, with --width a multiple of twice --head-count, and that a "
            f"multiple of --key-head-count, got {sizes}"
        )
    batch_shape = sizes.pop("batch_size"), sizes.pop("length") + 1
    options = {"compute_dtype": jnp.float32 if is_cpu else BF16, "attention": args.attention}
    return Decoder(
        **sizes, head_width=sizes["width"] // sizes["head_count"], **options
    ), batch_shape


def measure_milliseconds(take_step, synchronize, rounds):
    """Returns the median over the rounds after a warm-up. Each round takes at least 0.2 seconds."""

    def time_steps(count):
        start = time.perf_counter()
        for _ in range(count):
            take_step()
        synchronize()
        return (time.perf_counter() - start) / count

    time_steps(1)
    count = 1 + int(0.2 / time_steps(1))
    return 1e3 * np.median([time_steps(count) for _ in range(rounds)])


@jax.jit(static_argnums=(0, 1))
def sample_leaf(shape, dtype):
    return 0.02 * jax.random.normal(jax.random.key(0), shape, dtype)


def sample_params(shapes):
    return jax.tree.map(lambda leaf: sample_leaf(leaf.shape, leaf.dtype), shapes)


def measure_jax_step(config, dtype, decoder, batch, rounds):
    """Returns the time and the peak bytes. Without a ``batch``, the gradients are an argument."""

    def take_step(params, state, inputs):
        if batch is None:
            return *config.step(config.tx, inputs, state, params), None
        return config.take_step(decoder.compute_loss, params, state, inputs)

    shapes = decoder.get_shapes(dtype)
    compiled = compile_step(take_step, config.tx, shapes, shapes if batch is None else batch)
    peak_bytes = count_peak_bytes(compiled.memory_analysis())
    if peak_bytes > (jax.devices()[0].memory_stats() or {}).get("bytes_limit", np.inf):
        return None, peak_bytes
    inputs = sample_params(shapes) if batch is None else jnp.asarray(batch)
    job = [params := sample_params(shapes), config.tx.init(params)]

    def run_step():
        job[:] = compiled(*job, inputs)[:2]

    return measure_milliseconds(run_step, lambda: jax.block_until_ready(job), rounds), peak_bytes


def measure_torch_update(create_optimizer, dtype_name, decoder, rounds):
    """Returns the time and the peak bytes of a clipped update, with one tensor for each matrix."""
    import torch

    is_gpu = jax.default_backend() == "gpu"
    options = {"dtype": getattr(torch, dtype_name), "device": "cuda" if is_gpu else "cpu"}
    if is_gpu:
        torch.cuda.reset_peak_memory_stats()
    shapes = jax.tree.leaves(dataclasses.replace(decoder, is_stacked=False).get_shapes(BF16))
    params = [torch.randn(x.shape, **options).mul_(0.02).requires_grad_() for x in shapes]
    for param in params:
        param.grad = param.detach().clone()
    optimizer = create_optimizer(params)

    def take_step():
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()

    milliseconds = measure_milliseconds(
        take_step, torch.cuda.synchronize if is_gpu else lambda: None, rounds
    )
    return milliseconds, torch.cuda.max_memory_allocated() if is_gpu else None


def generate_torch_cases(decoder):
    if not importlib.util.find_spec("torch"):
        return
    import torch

    is_gpu, fused_adamw = (
        jax.default_backend() == "gpu",
        functools.partial(torch.optim.AdamW, fused=True),
    )
    if is_gpu and not torch.cuda.is_available():
        return
    cases = {f"PyTorch, fused, {name}": (fused_adamw, name) for name in ("float32", "bfloat16")}
    if is_gpu and importlib.util.find_spec("flashoptim"):
        cases["FlashOptim, 8-bit"] = importlib.import_module("flashoptim").FlashAdamW, "bfloat16"
    if importlib.util.find_spec("bitsandbytes"):
        cases["bitsandbytes, 8-bit"] = (
            importlib.import_module("bitsandbytes").optim.AdamW8bit,
            "bfloat16",
        )
    for name, case in cases.items():
        yield "optimizer", name, functools.partial(measure_torch_update, *case, decoder)
        torch.cuda.empty_cache()


def generate_cases(decoder, batch_shape):
    """Yields the work, the implementation, and a function from the round count to the result."""
    yield from generate_torch_cases(decoder)  # They are first, since JAX keeps the memory it frees.
    shape = MICROBATCHES * batch_shape[0], batch_shape[1]
    tokens = np.int32(np.random.default_rng(0).zipf(1.1, shape) % decoder.vocabulary_size)
    cast = cast_params_first if decoder.compute_dtype == BF16 else lambda gradient: gradient
    configs = {
        "optimizer": {
            "Optax, float32": (StepConfig(CLIPPED), jnp.float32),
            "ours, 8-bit": (configure_biascorr(GUARDED_INT8), BF16),
            "ours, 8-bit, no guard": (WORKLOADS["int8 moments"].candidate, BF16),
        },
        "one batch": {
            "Optax, float32": (StepConfig(CLIPPED, gradient=cast(jax.value_and_grad)), jnp.float32),
            "ours, unfused": (configure_biascorr(GUARDED_INT8), BF16),
            "ours, fused": (configure_fused(decoder.layer_count), BF16),
            "ours, offloaded": (configure_fused(decoder.layer_count, offload=True), BF16),
        },
        f"{MICROBATCHES} microbatches": {
            "Optax, float32": (StepConfig(CLIPPED, gradient=cast(scan_gradient)), jnp.float32),
            "ours, low-memory": (LOW_MEMORY, BF16),
        },
    }
    for (work, cases), batch in zip(
        configs.items(), [None, tokens[: batch_shape[0]], tokens], strict=True
    ):
        for name, case in cases.items():
            yield work, name, functools.partial(measure_jax_step, *case, decoder, batch)


def report_model(decoder, batch_shape, rounds):
    param_count, (row_count, length) = optax.tree.size(decoder.get_shapes(BF16)), batch_shape
    print(f"\n{param_count:,} parameters. A (micro)batch has {row_count} x {length - 1} tokens.\n")
    print("| device | work | implementation | ms | peak GB |\n" + "| --- " * 5 + "|")
    for work, name, measure in generate_cases(decoder, batch_shape):
        try:
            milliseconds, peak_bytes = measure(rounds)
        except RuntimeError as error:
            if "out of memory" not in str(error).lower():
                raise
            milliseconds = peak_bytes = None
        gc.collect()
        time_cell = "does not fit" if milliseconds is None else f"{milliseconds:.1f}"
        memory_cell = "" if peak_bytes is None else f"{peak_bytes / 1e9:.2f}"
        cells = jax.devices()[0].device_kind, work, name, time_cell, memory_cell
        print(f"| {' | '.join(cells)} |", flush=True)
