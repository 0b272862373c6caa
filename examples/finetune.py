"""Fine-tunes a Llama-architecture model and exports it. A run resumes when it is restarted."""

import argparse
import dataclasses
import hashlib
import math
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from char_model import read_python_manual
from llama import Decoder
from matplotlib.figure import Figure
from pretrained import PretrainedModel
from step_memory import compile_step, count_peak_bytes
from tokenizers import CompiledTokenizer
from tqdm import tqdm

import optax_biascorr as bc

MODEL, LEARNING_RATE = "HuggingFaceTB/SmolLM2-135M", 5e-5
HELD_OUT_ROW_COUNT, SAMPLE_LENGTH = 8, 32


def create_optimizer(
    decoder: Decoder, learning_rate: float, offload: bool = False
) -> optax.GradientTransformation:
    adamw = bc.adamw(learning_rate, mu_dtype="int8", nu_dtype="int8")
    # With this limit for each layer and for the other params, the global norm is at most 1.
    max_norm = (decoder.layer_count + 1) ** -0.5
    return bc.map_layers(bc.guard(adamw, max_norm), "layers", offload=offload)


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8: {error}") from None


def split_text(
    text: str, tokenizer: CompiledTokenizer, length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the training and the held-out rows, each of ``length + 1`` tokens."""
    # Deduplicate, so that no paragraph is in both sets.
    paragraphs = dict.fromkeys(text.split("\n\n"))
    tokens = np.array(tokenizer.encode("\n\n".join(paragraphs)).ids, np.int32)
    rows = tokens[: len(tokens) // (length + 1) * (length + 1)].reshape(-1, length + 1)
    if len(rows) < 2 * HELD_OUT_ROW_COUNT:
        raise ValueError(
            f"The text has {len(tokens)} tokens, but --length {length} needs at least "
            f"{2 * HELD_OUT_ROW_COUNT * (length + 1)}."
        )
    rows = np.random.default_rng(0).permutation(rows)
    return rows[HELD_OUT_ROW_COUNT:], rows[:HELD_OUT_ROW_COUNT]


def sample_batch(rows: np.ndarray, batch_size: int, *seed: int) -> np.ndarray:
    """It depends on the seed alone, so that no data position need be saved."""
    return np.random.default_rng(seed).choice(rows, batch_size)


@jax.jit(static_argnums=0)
def evaluate_loss(decoder: Decoder, params: dict, rows: jax.Array) -> jax.Array:
    return jax.lax.map(lambda row: decoder.compute_loss(params, row[None]), rows).mean()


def compute_fingerprint(model: PretrainedModel, rows: np.ndarray) -> str:
    """Identifies a run by content, because different paths can name the same files."""
    digest = hashlib.sha256(
        f"{model.decoder.rope_theta} {model.decoder.rope_scaling} {rows.shape}".encode()
    )
    digest.update(rows)
    for path in model.weight_paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def train_model(
    model: PretrainedModel,
    decoder: Decoder,
    rows: np.ndarray,
    held_out: np.ndarray,
    args: argparse.Namespace,
) -> tuple[dict, list]:
    """Returns the last params, and the step and the held-out loss of each checkpoint."""
    tx = create_optimizer(decoder, args.learning_rate, args.offload)
    # An abstract job takes no memory, so a resumed run needs no more than a new one.
    shapes = decoder.get_shapes(jnp.bfloat16)
    like = {"params": shapes, "state": jax.eval_shape(tx.init, shapes)}
    step_function = bc.fuse_update(decoder.compute_loss, tx)
    train_step = compile_step(step_function, tx, shapes, sample_batch(rows, args.batch_size, 0))
    peak_bytes = count_peak_bytes(train_step.memory_analysis())
    print(f"A step needs {peak_bytes / 1e9:.2f} GB on the {jax.devices()[0].device_kind}.")

    checkpoints = bc.Checkpointer(args.out / "checkpoints", keep=1)
    fingerprint = compute_fingerprint(model, rows)
    if checkpoints.latest_step() is None:
        completed_steps, params = 0, model.load_params(jnp.bfloat16)
        state, losses = tx.init(params), [[0, float(evaluate_loss(decoder, params, held_out))]]
    else:
        completed_steps, params, state, losses = resume_run(
            checkpoints, like, fingerprint, args.out
        )

    steps = range(completed_steps + 1, args.steps + 1)
    progress = tqdm(steps, initial=completed_steps, total=max(completed_steps, args.steps))
    for step in progress:
        params, state, loss = train_step(
            params, state, sample_batch(rows, args.batch_size, 0, step)
        )
        progress.set_postfix(loss=f"{loss:.3f}", held_out=f"{losses[-1][1]:.3f}", refresh=False)
        if step % args.save_every == 0 or step == args.steps:
            losses.append([step, float(evaluate_loss(decoder, params, held_out))])
            extra = {"losses": losses, "fingerprint": fingerprint}
            checkpoints.save(step, {"params": params, "state": state}, extra)
    return params, losses


def resume_run(
    checkpoints: bc.Checkpointer, like: dict, fingerprint: str, output_directory: Path
) -> tuple:
    """Returns the step, the params, the state and the losses of the newest checkpoint."""
    problem = (
        f"The run in {output_directory} has another text, length or model. Choose another --out."
    )
    try:
        step, job, extra = checkpoints.restore(like)
    except ValueError as error:
        sys.exit(f"{error}\n{problem}")
    if extra["fingerprint"] != fingerprint:
        sys.exit(problem)
    print(f"Resuming at step {step}.")
    return step, job["params"], job["state"], extra["losses"]


def sample_tokens(decoder: Decoder, params: dict, prompt: list[int]) -> list[int]:
    @jax.jit
    def append_token(params: dict, tokens: jax.Array, position: int) -> jax.Array:
        logits = decoder.compute_logits(params, tokens[None])[0, position - 1]
        return tokens.at[position].set(
            jax.random.categorical(jax.random.key(position), logits / 0.7)
        )

    tokens = np.array(prompt + [0] * SAMPLE_LENGTH, np.int32)
    for position in range(len(prompt), len(tokens)):
        tokens = append_token(params, tokens, position)
    return tokens.tolist()


def plot_losses(losses: list, path: Path) -> None:
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(*np.transpose(losses), "o-")
    axes.set(xlabel="update", ylabel="held-out loss (nats a token)")
    figure.savefig(path)


def create_parser() -> argparse.ArgumentParser:
    def parse_path(name: str) -> Path:
        return Path(name).expanduser()

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add_argument = parser.add_argument
    add_argument("text", nargs="?", type=parse_path, help="a text file, or else Python's manual")
    add_argument("--model", default=MODEL, help="a directory or a Hugging Face name")
    add_argument("--out", type=parse_path, default="runs/finetune", help="the output directory")
    add_argument("--steps", type=int, default=24, help="the total number of updates")
    add_argument("--batch-size", type=int, default=4, help="the rows in an update")
    add_argument("--length", type=int, default=128, help="the tokens in a row")
    add_argument("--learning-rate", type=float, default=LEARNING_RATE, help="AdamW's")
    add_argument("--offload", action="store_true", help="keep the optimizer state on the host")
    add_argument("--attention", choices=["xla", "cudnn"], default="xla", help="cudnn needs a GPU")
    add_argument("--save-every", type=int, default=8, help="the updates between checkpoints")
    add_argument("--prompt", default="In Python, a class", help="the start of the sample")
    return parser


def main() -> None:
    parser = create_parser()
    args = parser.parse_args()
    for name in ("steps", "batch_size", "length", "learning_rate", "save_every"):
        if not 0 < getattr(args, name) < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be above 0, got {getattr(args, name)}")
    export_directory = args.out / "export"
    try:
        text = read_text(args.text) if args.text else read_python_manual().decode()
        model = PretrainedModel(args.model)
        if args.length > (context := model.config.get("max_position_embeddings", 2048)):
            parser.error(f"--length is {args.length}, but {args.model} reads {context} tokens.")
        if model.directory.resolve() == export_directory.resolve():
            parser.error(f"The export would overwrite {args.model}. Choose another --out.")
        tokenizer = model.load_tokenizer()
        if not 0 < len(prompt := list(tokenizer.encode(args.prompt).ids)) <= context:
            parser.error(f"--prompt must have from 1 to {context} tokens, got {len(prompt)}")
        rows, held_out = split_text(text, tokenizer, args.length)
        args.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    # A CPU emulates bfloat16 arithmetic, so float32 activations are faster there.
    compute_dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    decoder = dataclasses.replace(
        model.decoder, compute_dtype=compute_dtype, attention=args.attention
    )
    params, losses = train_model(model, decoder, rows, held_out, args)
    model.export_params(params, export_directory)
    plot_losses(losses, args.out / "loss.png")
    print(f"Held-out loss {losses[0][1]:.3f} -> {losses[-1][1]:.3f}. Export: {export_directory}")
    # cuDNN's attention does not accept every length.
    sampled = sample_tokens(dataclasses.replace(decoder, attention="xla"), params, prompt)
    print(sample := tokenizer.decode(sampled))
    (args.out / "sample.txt").write_text(sample, "utf-8")


if __name__ == "__main__":
    main()
