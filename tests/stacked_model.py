"""A small language model whose layers are stacked, for the tests of ``map_layers``."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from helpers import sample_normal

LAYER_COUNT, WIDTH, VOCABULARY = 3, 16, 64


def create_params(dtype=jnp.float32, width=WIDTH, seed=0):
    params = {
        "embedding": sample_normal(VOCABULARY, width, seed=3 * seed),
        "layers": {
            "bias": sample_normal(LAYER_COUNT, width, seed=3 * seed + 1),
            "kernel": sample_normal(LAYER_COUNT, width, width, seed=3 * seed + 2),
        },
    }
    return jax.tree.map(lambda x: (x / width**0.5).astype(dtype), params)


def sample_tokens(seed=0, row_count=8, length=257):
    return np.minimum(np.random.default_rng(seed).zipf(1.3, (row_count, length)), VOCABULARY) - 1


def apply_layer(x, layer):
    return x + jnp.tanh(x @ layer["kernel"] + layer["bias"]), None


def scan_stack(x, layers):
    return jax.lax.scan(jax.checkpoint(apply_layer), x, layers)[0]


def compute_loss(params, tokens, run_layers=scan_stack):
    """The embedding is tied to the output layer."""
    inputs = jax.nn.one_hot(tokens[:, :-1], VOCABULARY, dtype=params["embedding"].dtype)
    x = run_layers(inputs @ params["embedding"], params["layers"])
    logits = (x @ params["embedding"].T).astype(jnp.float32)
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(tokens[:, 1:], VOCABULARY)).mean()
