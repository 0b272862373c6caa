"""Pretrains on all devices, or 8 simulated ones, then runs a cooldown from a milestone."""

import argparse
import hashlib
import math
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from char_model import CONTEXT, VOCABULARY, compute_loss, count_tokens, read_rows
from flax import nnx
from optax.contrib import MuonDimensionNumbers
from tqdm import tqdm

import optax_biascorr as bc
from optax_biascorr.flax import Optimizer, value_and_grad

WIDTH, HEADS, LAYERS = 128, 4, 3
BATCH, MICROBATCHES, HELD_OUT = 32, 2, 128
RATE, WARMUP, SAVE_EVERY, MILESTONES = 1e-2, 20, 20, 80

# Each device accumulates its own gradients in bfloat16, followed by one all-reduce.
gradient = value_and_grad(
    compute_loss, MICROBATCHES, weight=count_tokens, dtype=jnp.bfloat16, axis="data"
)


class Decoder(nnx.Module):
    """Its layers are stacked, and run under ``scan`` and ``checkpoint``."""

    def __init__(self) -> None:
        rngs = nnx.Rngs(0)

        def create_param(*shape: int) -> nnx.Param:
            value = rngs.normal(shape, jnp.bfloat16) * 0.02
            # ZeRO-1: replicates the param, and shards its optimizer state by rows.
            replicated_spec = (None,) * len(shape)
            return nnx.Param(
                value,
                out_sharding=replicated_spec,
                optimizer_sharding=(*replicated_spec[2:], "data", None),
            )

        self.tokens, self.positions = create_param(VOCABULARY, WIDTH), create_param(CONTEXT, WIDTH)
        self.layers = nnx.Dict(
            mix=create_param(LAYERS, WIDTH, 3 * WIDTH),
            out=create_param(LAYERS, WIDTH, WIDTH),
            up=create_param(LAYERS, WIDTH, 4 * WIDTH),
            down=create_param(LAYERS, 4 * WIDTH, WIDTH),
        )
        self.head = create_param(WIDTH, VOCABULARY)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.tokens[tokens] + self.positions[None]
        x, _ = jax.lax.scan(jax.checkpoint(apply_layer), x, nnx.as_pure(nnx.state(self.layers)))
        return (jax.nn.standardize(x) @ self.head).astype(jnp.float32)


def apply_layer(x: jax.Array, layer: nnx.State) -> tuple[jax.Array, None]:
    mixed = (jax.nn.standardize(x) @ layer["mix"]).reshape(*x.shape[:2], 3, HEADS, -1)
    attended = jax.nn.dot_product_attention(*jnp.unstack(mixed, axis=2), is_causal=True)
    x += attended.reshape(x.shape) @ layer["out"]
    return x + jax.nn.gelu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"], None


def create_optimizer(rate: optax.Schedule) -> optax.GradientTransformation:
    """Muon for the layers and AdamW for the rest, at one learning rate and with 8-bit state."""
    stacked = MuonDimensionNumbers(reduction_axis=1, output_axis=2)
    groups = {
        "muon": bc.muon(
            rate, mu_dtype="int8", consistent_rms=0.2, weight_dimension_numbers=stacked
        ),
        "adamw": bc.adamw(rate, b2=0.95, mu_dtype="int8", nu_dtype="int8"),
    }

    def get_labels(params: optax.Params) -> optax.Params:
        return jax.tree.map_with_path(
            lambda path, _: "muon" if path[0].key == "layers" else "adamw", params
        )

    return bc.guard(optax.partition(groups, get_labels), max_norm=1.0)


def create_job(rate: optax.Schedule) -> dict:
    model = Decoder()
    return {"model": model, "optimizer": Optimizer(model, create_optimizer(rate), wrt=nnx.Param)}


@jax.jit(donate_argnums=0)
def train_step(job: dict, batch: jax.Array) -> tuple[dict, jax.Array]:
    value, grads = gradient(job["model"], batch)
    job["optimizer"].update(job["model"], grads)
    return job, value


def train_model(
    rows: np.ndarray,
    rate: optax.Schedule,
    final_step: int,
    checkpoints: bc.Checkpointer,
    branch_from: tuple[bc.Checkpointer, int] | None = None,
) -> Decoder:
    """Resumes from the newest checkpoint, or else from ``branch_from``, or else from step 0."""
    text = hashlib.sha256(rows).hexdigest()
    source, branch_step = (
        branch_from if branch_from and not checkpoints.steps() else (checkpoints, None)
    )
    if source.steps():
        completed_steps, job, extra = source.restore(
            nnx.eval_shape(lambda: create_job(rate)), branch_step
        )
        if extra["text"] != text:
            sys.exit("This run was trained on another text. Choose another --out.")
        print(f"Resuming at step {completed_steps}.")
    else:
        completed_steps, job = 0, create_job(rate)

    with checkpoints:
        progress = tqdm(
            range(completed_steps + 1, final_step + 1),
            initial=completed_steps,
            total=max(completed_steps, final_step),
        )
        for step in progress:
            batch = np.random.default_rng(step).choice(rows, BATCH)
            job, value = train_step(job, jax.device_put(batch, jax.P("data")))
            progress.set_postfix(loss=f"{value:.3f}", refresh=False)
            if step % SAVE_EVERY == 0 or step % MILESTONES == 0 or step == final_step:
                checkpoints.save(step, job, {"text": text})
    return job["model"]


def train_and_cool_down(rows: np.ndarray, output_directory: Path, steps: int, branch: int) -> None:
    """Warmup-stable-decay. The main run never decays, so it can be extended indefinitely."""
    held_out, rows = np.split(np.random.default_rng(0).permutation(rows), [HELD_OUT])
    stable = optax.warmup_constant_schedule(0, RATE, WARMUP)
    main_run = bc.Checkpointer(output_directory / "main", keep=1, keep_every=MILESTONES)
    model = train_model(rows, stable, steps, main_run)
    print(f"Held-out loss of the main run: {jax.jit(compute_loss)(model, held_out):.3f}")

    branch_run, end = (
        bc.Checkpointer(output_directory / f"cool-down-{branch}", keep=1),
        branch + branch // 4 + 1,
    )
    if branch not in main_run.steps() and not branch_run.steps():
        sys.exit(f"--branch must be one of the steps that are kept: {main_run.steps()}")
    decay = optax.linear_schedule(1, 0, end - branch, transition_begin=branch)
    model = train_model(rows, lambda n: stable(n) * decay(n), end, branch_run, (main_run, branch))
    print(f"Cooled down from step {branch} to {end}: {jax.jit(compute_loss)(model, held_out):.3f}")


def main() -> None:
    def parse_path(name: str) -> Path:
        return Path(name).expanduser()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "text", nargs="?", type=parse_path, help="a text file (default: Python's manual)"
    )
    parser.add_argument("--out", type=parse_path, default="runs/pretrain", help="output directory")
    parser.add_argument("--steps", type=int, default=200, help="updates of the main run")
    parser.add_argument("--branch", type=int, help="cooldown's start (default: last milestone)")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        rows = np.unique(read_rows(args.text), axis=0)  # so that no sequence is in both sets
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if len(rows) < 2 * HELD_OUT:
        parser.error(f"{args.text} has {len(rows)} distinct rows, and needs {2 * HELD_OUT}")

    branch = args.branch or args.steps // MILESTONES * MILESTONES or args.steps
    devices = math.gcd(jax.device_count(), BATCH // MICROBATCHES)
    with jax.set_mesh(jax.make_mesh((devices,), ("data",), (jax.sharding.AxisType.Auto,))):
        print(f"Training on {devices} devices of the kind {jax.devices()[0].device_kind}.")
        train_and_cool_down(rows, args.out, args.steps, branch)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    main()
