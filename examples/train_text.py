"""Trains a character-level transformer. An interrupted run resumes bit for bit."""

import argparse
import hashlib
import sys
from pathlib import Path

import jax
import numpy as np
import optax
from char_model import CharModel, compute_loss, count_tokens, read_rows
from flax import nnx
from matplotlib.figure import Figure
from tqdm import tqdm

import optax_biascorr as bc
from optax_biascorr.flax import Optimizer, value_and_grad

BATCH, MICROBATCHES = 32, 4
SMOOTHING = 20  # steps

gradient = value_and_grad(compute_loss, MICROBATCHES, weight=count_tokens)


def create_schedule(steps: int) -> optax.Schedule:
    return optax.warmup_cosine_decay_schedule(0, 5e-3, steps // 10, steps + 1, 2e-4)


def select_matrices(params: optax.Params) -> optax.Params:
    return jax.tree.map(lambda param: param.ndim > 1, params)


def create_job(steps: int) -> tuple[CharModel, Optimizer]:
    tx = bc.guard(
        bc.adamw(create_schedule(steps), weight_decay=0.1, mask=select_matrices), max_norm=1.0
    )
    model = CharModel()
    return model, Optimizer(model, tx, wrt=nnx.Param)


@jax.jit(donate_argnums=0)
def train_step(job: tuple[CharModel, Optimizer], batch: jax.Array) -> tuple[tuple, jax.Array]:
    model, optimizer = job
    value, grads = gradient(model, batch)
    optimizer.update(model, grads)
    return job, value


def train_model(
    rows: np.ndarray, output_directory: Path, steps: int, save_every: int
) -> list[float]:
    job, rng, losses, completed_steps = create_job(steps), np.random.default_rng(0), [], 0
    fingerprint = hashlib.sha256(rows).hexdigest()

    with bc.Checkpointer(output_directory / "checkpoints") as checkpoints:
        if checkpoints.latest_step() is not None:
            completed_steps, job, extra = checkpoints.restore(job)
            if extra["text"] != fingerprint:
                sys.exit(f"{output_directory} was trained on a different text. Use another --out.")
            rng.bit_generator.state, losses = extra["rng"], extra["losses"]
            print(f"Resuming at step {completed_steps}.")

        progress = tqdm(
            range(completed_steps + 1, steps + 1),
            initial=completed_steps,
            total=max(completed_steps, steps),
        )
        for step in progress:
            job, value = train_step(job, rng.choice(rows, BATCH))
            losses.append(float(value))
            progress.set_postfix(loss=f"{np.mean(losses[-SMOOTHING:]):.3f}", refresh=False)
            if step % save_every == 0 or step == steps:
                extra = {"rng": rng.bit_generator.state, "losses": losses, "text": fingerprint}
                checkpoints.save(step, job, extra)
    return losses


def plot_losses(losses: list[float], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    steps = np.arange(1, len(losses) + 1)
    means = [np.mean(losses[max(0, n - SMOOTHING) : n]) for n in steps]
    axes.plot(steps, losses, color="lightsteelblue", linewidth=0.5, label="each step")
    axes.plot(steps, means, label=f"mean of {SMOOTHING}")
    axes.set(xlabel="step", ylabel="training loss (nats a byte)")
    axes.legend()
    figure.savefig(path)


def main() -> None:
    def parse_path(name: str) -> Path:
        return Path(name).expanduser()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "text", nargs="?", type=parse_path, help="a text file (default: Python's manual)"
    )
    parser.add_argument("--out", type=parse_path, help="output directory (default: runs/NAME)")
    parser.add_argument("--steps", type=int, default=750, help="total number of updates")
    parser.add_argument("--save-every", type=int, default=50, help="steps between checkpoints")
    args = parser.parse_args()
    if min(args.steps, args.save_every) < 1:
        parser.error("--steps and --save-every must be at least 1")
    try:
        rows = read_rows(args.text)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    output_directory = args.out or Path("runs", args.text.stem if args.text else "python-manual")
    losses = train_model(rows, output_directory, args.steps, args.save_every)
    plot_losses(losses, output_directory / "loss.png")
    latest = np.mean(losses[-SMOOTHING:])
    print(f"Loss {latest:.3f} at step {len(losses)}. Plot: {output_directory / 'loss.png'}")


if __name__ == "__main__":
    main()
