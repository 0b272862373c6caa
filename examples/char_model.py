"""A small transformer that predicts text a byte at a time, and its data."""

import re
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

CONTEXT, WIDTH, HEADS, LAYERS, VOCABULARY = 64, 96, 4, 2, 256
PADDING = -1


class Block(nnx.Module):
    def __init__(self, **options) -> None:
        self.attention_norm = nnx.LayerNorm(WIDTH, **options)
        self.attention = nnx.MultiHeadAttention(
            HEADS, WIDTH, decode=False, keep_rngs=False, **options
        )
        self.mlp_norm = nnx.LayerNorm(WIDTH, **options)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, **options)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, **options)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.attention_norm(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class CharModel(nnx.Module):
    def __init__(self, seed: int = 0) -> None:
        options = {"rngs": nnx.Rngs(seed), "dtype": jnp.float32}
        self.tokens = nnx.Embed(VOCABULARY, WIDTH, **options)
        self.positions = nnx.Embed(CONTEXT, WIDTH, **options)
        self.blocks = nnx.List([Block(**options) for _ in range(LAYERS)])
        self.norm = nnx.LayerNorm(WIDTH, **options)
        self.head = nnx.Linear(WIDTH, VOCABULARY, **options)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.tokens(tokens) + self.positions(jnp.arange(tokens.shape[1]))[None]
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def compute_loss(model: nnx.Module, batch: jax.Array) -> jax.Array:
    """Returns the mean loss over the unpadded tokens."""
    tokens = jnp.maximum(batch, 0)
    losses = optax.softmax_cross_entropy_with_integer_labels(model(tokens[:, :-1]), tokens[:, 1:])
    return losses.mean(where=batch[:, 1:] != PADDING)


def count_tokens(batch: jax.Array) -> jax.Array:
    return (batch[:, 1:] != PADDING).sum()


def read_python_manual() -> bytes:
    return "\n\n".join(topics.values()).encode()


def read_rows(path: Path | None = None) -> np.ndarray:
    """Returns the paragraphs of a file, or of Python's manual, as padded sequences."""
    text = path.read_bytes() if path else read_python_manual()
    chunks = [
        paragraph[start : start + CONTEXT + 1]
        for paragraph in re.split(rb"\n\s*\n", text.replace(b"\r\n", b"\n"))
        for start in range(0, len(paragraph) - 1, CONTEXT)
    ]
    if not chunks:
        raise ValueError(f"{path} has no text to train on")
    rows = np.full((len(chunks), CONTEXT + 1), PADDING, np.int16)
    for row, chunk in zip(rows, chunks, strict=True):
        row[: len(chunk)] = np.frombuffer(chunk, np.uint8)
    return rows
