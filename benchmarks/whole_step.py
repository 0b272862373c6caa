"""Whole training steps of a decoder, with clipping and 8 microbatches, in each configuration."""

import dataclasses
import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import optax
from llama import Decoder
from workloads import (
    BF16,
    CLIPPED,
    GUARDED,
    GUARDED_INT8,
    INT8,
    MICROBATCHES,
    RATE,
    StepConfig,
    add_clipping,
    configure_biascorr,
    configure_fused,
    scan_gradient,
)

import optax_biascorr as bc

# Its few tokens have negligible logits.
SMALL = Decoder(
    1024,
    28,
    3072,
    head_count=16,
    key_head_count=8,
    head_width=64,
    vocabulary_size=32_000,
    splits_vocabulary=False,
)
LLAMA_3_8B = Decoder(
    4096, 32, 14_336, head_count=32, key_head_count=8, head_width=128, vocabulary_size=128_256
)


@dataclasses.dataclass
class Step:
    config: StepConfig
    dtype: type = jnp.float32
    model: Decoder = SMALL
    tokens: int = 16  # in a microbatch, on each device
    rows: int = MICROBATCHES
    devices: int = 1
    splits_state: bool = False  # ZeRO-1
    is_offloaded: bool = False

    def __call__(self, params, state, rows):
        return self.config.take_step(self.model.compute_loss, params, state, rows)


def configure_gradient(microbatches=MICROBATCHES, **options):
    return functools.partial(bc.value_and_grad, microbatches=microbatches, **options)


def cast_params_first(gradient):
    """Cast once, so that the microbatches read the params in bfloat16."""
    return lambda loss: lambda params, rows: gradient(loss)(optax.tree.cast(params, BF16), rows)


def scan_gradient_per_device(loss):
    """Uses a hand-written ``shard_map``, so that the gradients are all-reduced once."""

    @jax.shard_map(in_specs=(jax.P(), jax.P("data")), out_specs=jax.P(), check_vma=False)
    def compute_mean(params, rows):
        return jax.lax.pmean(cast_params_first(scan_gradient)(loss)(params, rows), "data")

    return compute_mean


def count_tokens(rows):
    return (rows > 0).sum()


def is_matrix(path, leaf):
    return path[0].key == "layers" and leaf.ndim == 3


def combine_muon_and_adamw(muon, adamw):
    def get_labels(params):
        return jax.tree.map_with_path(lambda *leaf: "muon" if is_matrix(*leaf) else "adamw", params)

    return optax.partition({"muon": muon, "adamw": adamw}, get_labels)


STACKED = optax.contrib.MuonDimensionNumbers(1, 2)
OPTAX_MUON = combine_muon_and_adamw(
    optax.contrib.muon(
        RATE, muon_weight_dimension_numbers=lambda p: jax.tree.map(lambda _: STACKED, p)
    ),
    optax.adamw(RATE),
)
BIASCORR_MUON = combine_muon_and_adamw(
    bc.muon(RATE, mu_dtype="int8", weight_dimension_numbers=STACKED),
    bc.adamw(RATE, **INT8),
)
OPTAX = StepConfig(CLIPPED, gradient=cast_params_first(scan_gradient))
LOW_MEMORY = configure_biascorr(
    GUARDED_INT8, gradient=configure_gradient(dtype=BF16, weight=count_tokens)
)
DATA_PARALLEL = configure_biascorr(
    GUARDED_INT8, gradient=configure_gradient(dtype=BF16, weight=count_tokens, axis="data")
)
FUSED, OFFLOADED = (configure_fused(SMALL.layer_count, offload) for offload in (False, True))
LLAMA = {"model": LLAMA_3_8B, "tokens": 1024}
STEPS = {
    "Optax": Step(OPTAX),
    "Optax in bf16": Step(
        StepConfig(CLIPPED, gradient=functools.partial(scan_gradient, dtype=BF16)), BF16
    ),
    "bc.adamw in the Optax step": Step(configure_biascorr(GUARDED, gradient=OPTAX.gradient)),
    "the same without guard": Step(configure_biascorr(bc.adamw(RATE), gradient=OPTAX.gradient)),
    "float32 params, cast once": Step(
        configure_biascorr(GUARDED, gradient=cast_params_first(configure_gradient()))
    ),
    "float32 params": Step(
        configure_biascorr(GUARDED, gradient=configure_gradient(weight=count_tokens))
    ),
    "bf16 params, 8-bit moments": Step(
        configure_biascorr(GUARDED_INT8, gradient=configure_gradient(weight=count_tokens)), BF16
    ),
    "low-memory": Step(LOW_MEMORY, BF16),
    "low-memory, 13 microbatches": Step(
        configure_biascorr(GUARDED_INT8, gradient=configure_gradient(13, dtype=BF16)), BF16, rows=13
    ),
    "low-memory, 128 microbatches": Step(
        configure_biascorr(GUARDED_INT8, gradient=configure_gradient(128, dtype=BF16)),
        BF16,
        rows=128,
    ),
    "low-memory, Python loop of layers": Step(LOW_MEMORY, BF16, replace(SMALL, is_stacked=False)),
    "Optax, 8B": Step(OPTAX, **LLAMA),
    "low-memory, 8B": Step(LOW_MEMORY, BF16, **LLAMA),
    "Optax, one batch": Step(StepConfig(CLIPPED, gradient=cast_params_first(jax.value_and_grad))),
    "unfused, one batch": Step(configure_biascorr(GUARDED_INT8), BF16),
    "fused": Step(FUSED, BF16),
    "unfused, 8B, 2 x 1,024 tokens": Step(configure_biascorr(GUARDED_INT8), BF16, **LLAMA, rows=2),
    "fused, 8B, 2 x 1,024 tokens": Step(FUSED, BF16, **LLAMA, rows=2),
    "offloaded, 8B, 2 x 1,024 tokens": Step(OFFLOADED, BF16, **LLAMA, rows=2, is_offloaded=True),
    "fused, 8B, 16 x 1,024 tokens": Step(FUSED, BF16, **LLAMA, rows=16),
    "offloaded": Step(OFFLOADED, BF16, is_offloaded=True),
    "offloaded, 10 times the layers": Step(
        OFFLOADED, BF16, replace(SMALL, layer_count=280), is_offloaded=True
    ),
    "Optax's Muon": Step(replace(OPTAX, tx=add_clipping(OPTAX_MUON))),
    "low-memory Muon": Step(replace(LOW_MEMORY, tx=bc.guard(BIASCORR_MUON, 1.0)), BF16),
    "Optax on 8": Step(OPTAX, devices=8),
    "Optax on 8, by hand": Step(replace(OPTAX, gradient=scan_gradient_per_device), devices=8),
    "low-memory on 8": Step(DATA_PARALLEL, BF16, devices=8),
    "low-memory on 8, ZeRO-1": Step(DATA_PARALLEL, BF16, devices=8, splits_state=True),
}
