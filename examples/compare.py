"""Compares the loss of fine-tuning in float32 and in bfloat16, with both libraries."""

import argparse
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

import finetune
import jax
import jax.numpy as jnp
import numpy as np
import optax
from char_model import read_python_manual
from llama import Decoder
from matplotlib.figure import Figure
from pretrained import PretrainedModel
from tqdm import tqdm

import optax_biascorr as bc

F32, BF16 = jnp.float32, jnp.bfloat16
LENGTH, BATCH_SIZE, MICROBATCHES = 128, 16, 4

type Trainer = tuple[optax.GradientTransformation, Callable]  # The optimizer and the step


def create_optax_trainer(decoder: Decoder, learning_rate: float) -> Trainer:
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(learning_rate))

    def take_step(params: dict, state: optax.OptState, batch: jax.Array) -> tuple:
        updates, state = tx.update(jax.grad(decoder.compute_loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    return tx, take_step


def create_low_memory_trainer(decoder: Decoder, learning_rate: float) -> Trainer:
    tx = bc.guard(bc.adamw(learning_rate, mu_dtype="int8", nu_dtype="int8"), max_norm=1.0)
    gradient = bc.value_and_grad(decoder.compute_loss, MICROBATCHES, dtype=BF16)

    def take_step(params: dict, state: optax.OptState, batch: jax.Array) -> tuple:
        return bc.apply_gradients(tx, gradient(params, batch)[1], state, params)

    return tx, take_step


def create_fused_trainer(decoder: Decoder, learning_rate: float) -> Trainer:
    tx = finetune.create_optimizer(decoder, learning_rate)
    return tx, bc.fuse_update(decoder.compute_loss, tx)


# The trainer, and the dtype of the params
RUNS = {
    "Optax, float32": (create_optax_trainer, F32),
    "Optax, bfloat16": (create_optax_trainer, BF16),
    "ours, low-memory": (create_low_memory_trainer, BF16),
    "ours, fused": (create_fused_trainer, BF16),
}


def compute_loss_curves(
    name: str, model: PretrainedModel, text: tuple, args: argparse.Namespace
) -> np.ndarray:
    """Returns each seed's held-out loss, initially and after each half of the run."""
    (create_trainer, dtype), (rows, held_out) = RUNS[name], text
    # Every run computes in float32, so only the storage differs.
    decoder = dataclasses.replace(model.decoder, compute_dtype=F32)
    tx, take_step = create_trainer(decoder, args.learning_rate)
    take_step, curves = jax.jit(take_step, donate_argnums=(0, 1)), []
    evaluate_loss = functools.partial(finetune.evaluate_loss, decoder, rows=held_out)
    for seed in range(args.seeds):
        params = model.load_params(dtype)
        state = tx.init(params)
        curves.append(losses := [evaluate_loss(params)])
        for step in tqdm(range(1, args.steps + 1), f"{name}, seed {seed}"):
            batch = finetune.sample_batch(rows, BATCH_SIZE, seed, step)
            params, state, *_ = jax.block_until_ready(take_step(params, state, batch))
            if step in (args.steps // 2, args.steps):
                losses.append(evaluate_loss(params))
    return np.array(curves)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=finetune.MODEL)
    parser.add_argument("--out", type=Path, default="runs/compare")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    args = parser.parse_args()
    if args.steps < 2 or args.seeds < 1:
        parser.error("--steps must be at least 2, and --seeds at least 1")
    model = PretrainedModel(args.model)
    text = finetune.split_text(read_python_manual().decode(), model.load_tokenizer(), LENGTH)
    args.out.expanduser().mkdir(parents=True, exist_ok=True)

    figure, reductions = Figure(figsize=(6, 3.5), layout="constrained"), []
    axes = figure.subplots()
    print("| run | loss before | after | reduction |\n" + "| --- " * 4 + "|")
    for name in RUNS:
        losses = compute_loss_curves(name, model, text, args).mean(axis=0)
        reductions.append(losses[0] - losses[-1])
        cells = f"{losses[0]:.4f} | {losses[-1]:.4f} | {reductions[-1] / reductions[0]:.1%}"
        print(f"| {name} | {cells} |", flush=True)
        axes.plot([0, args.steps // 2, args.steps], losses, "o-", label=name)
    axes.set(xlabel="update", ylabel="held-out loss")
    axes.legend()
    figure.savefig(args.out.expanduser() / "finetune.png", dpi=100)


if __name__ == "__main__":
    main()
