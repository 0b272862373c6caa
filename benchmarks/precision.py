"""Trains the example's model with each storage dtype and three seeds, and compares the loss."""

import functools
import sys
from pathlib import Path

sys.path += [str(Path(__file__).parents[1] / name) for name in ("", "examples")]

import jax
import jax.numpy as jnp
import numpy as np
import optax
from char_model import LAYERS, CharModel, compute_loss, count_tokens, read_rows
from flax import nnx
from optax.contrib import MuonDimensionNumbers
from train_text import BATCH, create_schedule, select_matrices
from workloads import BF16, INT8, MICROBATCHES, StepConfig, add_clipping

import optax_biascorr as bc

UPDATES = 500
MUON_RATE, RATE = (optax.warmup_cosine_decay_schedule(0, x, 25, UPDATES) for x in (0.02, 3e-3))


def create_adamw(library, **options):
    return library.adamw(
        create_schedule(UPDATES), weight_decay=0.1, mask=select_matrices, **options
    )


def get_dimension_numbers(params):
    """Attention's kernels have an axis for the heads."""

    def get_for_leaf(path, leaf):
        sides = ((0, 1), 2) if "'out'" in jax.tree_util.keystr(path) else (0, (1, 2))
        return MuonDimensionNumbers(*sides) if leaf.ndim == 3 else MuonDimensionNumbers()

    return jax.tree.map_with_path(get_for_leaf, params)


def combine_muon_and_adamw(muon, adamw):
    def get_label(path, _):
        name = jax.tree_util.keystr(path)
        return "muon" if "blocks" in name and "kernel" in name else "adamw"

    groups = {"muon": muon, "adamw": adamw}
    return optax.partition(groups, lambda params: jax.tree.map_with_path(get_label, params))


def configure_gradient(dtype):
    return functools.partial(
        bc.value_and_grad, microbatches=MICROBATCHES, weight=count_tokens, dtype=dtype
    )


def configure_optax(tx, dtype=jnp.float32):
    return StepConfig(add_clipping(tx), gradient=configure_gradient(dtype)), dtype


def configure_biascorr(tx, sum_dtype=jnp.float32):
    return StepConfig(bc.guard(tx, 1.0), bc.apply_gradients, configure_gradient(sum_dtype)), BF16


def configure_fused(tx):
    guarded = bc.guard(tx, (LAYERS + 1) ** -0.5)
    return StepConfig(bc.map_layers(guarded, "blocks"), fuses=True), BF16


class ScannedBlocks(nnx.Module):
    def __init__(self, blocks):
        self.stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *blocks)

    def __call__(self, x):
        return jax.lax.scan(lambda x, block: (block(x), None), x, self.stack)[0]


def create_model(seed, is_stacked):
    model = CharModel(seed)  # It computes in float32, so only the storage differs.
    if is_stacked:
        model.blocks = nnx.List([ScannedBlocks(model.blocks)])
    return model


OPTAX_MUON = optax.contrib.muon(MUON_RATE, muon_weight_dimension_numbers=get_dimension_numbers)
BIASCORR_MUON = bc.muon(MUON_RATE, mu_dtype="int8", weight_dimension_numbers=get_dimension_numbers)
# The step, and the dtype of the params
GROUPS = {
    "AdamW": {
        "Optax, float32": configure_optax(create_adamw(optax)),
        "Optax, bfloat16": configure_optax(create_adamw(optax), BF16),
        "ours, bfloat16 params": configure_biascorr(create_adamw(bc)),
        "ours, bfloat16 params and moments": configure_biascorr(
            create_adamw(bc, mu_dtype=BF16, nu_dtype=BF16)
        ),
        "ours, low-memory": configure_biascorr(create_adamw(bc, **INT8), BF16),
        "ours, fused": configure_fused(create_adamw(bc, **INT8)),
    },
    "AdamW with b2 = 0.95": {
        "Optax, float32": configure_optax(create_adamw(optax, b2=0.95)),
        "ours, low-memory": configure_biascorr(create_adamw(bc, b2=0.95, **INT8), BF16),
        "ours, fused": configure_fused(create_adamw(bc, b2=0.95, **INT8)),
    },
    "Muon and AdamW": {
        "Optax, float32": configure_optax(combine_muon_and_adamw(OPTAX_MUON, optax.adamw(RATE))),
        "ours, low-memory": configure_biascorr(
            combine_muon_and_adamw(BIASCORR_MUON, bc.adamw(RATE, **INT8)), BF16
        ),
        "ours, fused": configure_fused(
            combine_muon_and_adamw(BIASCORR_MUON, bc.adamw(RATE, **INT8))
        ),
    },
}


def compute_held_out_losses(config, dtype, rows):
    held_out, rest = np.split(rows, [len(rows) // 10])
    graph = nnx.graphdef(create_model(0, config.fuses))

    def compute_params_loss(params, batch):
        return compute_loss(nnx.merge(graph, params), batch)

    @jax.jit(donate_argnums=(0, 1))
    def train_step(params, state, batch):
        return config.take_step(compute_params_loss, params, state, batch)[:2]

    for seed in range(3):
        params = optax.tree.cast(nnx.as_pure(nnx.state(create_model(seed, config.fuses))), dtype)
        rng = np.random.default_rng(seed)
        current_state = params, config.tx.init(params)
        for _ in range(UPDATES):
            current_state = train_step(*current_state, rng.choice(rest, BATCH))
        yield float(jax.jit(compute_params_loss)(current_state[0], held_out))


def main():
    # Deduplicate, so that no sequence is in both the training and the held-out set.
    rows = np.random.default_rng(0).permutation(np.unique(read_rows(), axis=0))
    print("| optimizer | run | loss | against float32 | each seed |\n" + "| --- " * 5 + "|")
    for group, runs in GROUPS.items():
        means = []
        for name, run in runs.items():
            means.append(np.mean(each := list(compute_held_out_losses(*run, rows))))
            cells = f"{means[-1]:.3f} | {means[-1] / means[0] - 1:+.1%} | {np.round(each, 3)}"
            print(f"| {group} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
