"""The Llama decoder, as pure functions of params whose layers are stacked for ``scan``."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

VOCABULARY_BLOCK_COUNT = 16


class RopeScaling(NamedTuple):
    """Llama 3's extension of the context, which lowers the low rotary frequencies."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int

    def scale_frequencies(self, frequencies: Array) -> Array:
        turns = frequencies * self.original_max_position_embeddings / (2 * math.pi)
        low, high = self.low_freq_factor, self.high_freq_factor
        unscaled_fraction = jnp.clip((turns - low) / (high - low), 0, 1)
        return frequencies * (unscaled_fraction + (1 - unscaled_fraction) / self.factor)


@dataclasses.dataclass(frozen=True)
class Decoder:
    """A model's sizes and options. As in Flax, a layer's matrices have the shape (inputs, outputs).

    Attributes:
        is_tied: Whether the embedding is also the output layer.
        compute_dtype: The dtype of the activations. Each layer casts its own params to it.
        attention: The ``implementation`` of ``jax.nn.dot_product_attention``.
        splits_vocabulary: Whether the loss computes the logits in blocks, to save their memory.
        is_stacked: Whether the layers are stacked. Otherwise they are a list, for a Python loop.
    """

    width: int
    layer_count: int
    hidden_width: int
    head_count: int
    key_head_count: int
    head_width: int
    vocabulary_size: int
    is_tied: bool = False
    norm_epsilon: float = 1e-5
    rope_theta: float = 500_000
    rope_scaling: RopeScaling | None = None
    compute_dtype: type = jnp.bfloat16
    attention: str = "xla"
    splits_vocabulary: bool = True
    is_stacked: bool = True

    def get_shapes(self, dtype: type) -> dict:
        """Returns the abstract params."""
        width, hidden_width = self.width, self.hidden_width
        query_width = self.head_count * self.head_width
        key_width = self.key_head_count * self.head_width
        layer = {
            "attention_norm": (width,),
            "query": (width, query_width),
            "key": (width, key_width),
            "value": (width, key_width),
            "out": (query_width, width),
            "mlp_norm": (width,),
            "gate": (width, hidden_width),
            "up": (width, hidden_width),
            "down": (hidden_width, width),
        }
        stack = {name: (self.layer_count, *shape) for name, shape in layer.items()}
        shapes = {
            "embedding": (self.vocabulary_size, width),
            "layers": stack if self.is_stacked else [layer] * self.layer_count,
            "norm": (width,),
        }
        if not self.is_tied:
            shapes["head"] = shapes["embedding"]
        return jax.tree.map(
            lambda shape: jax.ShapeDtypeStruct(shape, dtype),
            shapes,
            is_leaf=lambda node: isinstance(node, tuple),
        )

    def compute_logits(self, params: dict, tokens: Array) -> Array:
        features = self._compute_features(params, tokens)
        return _project(features, self._get_head(params).T).astype(jnp.float32)

    def compute_loss(self, params: dict, rows: Array) -> Array:
        """Returns the mean next-token loss."""
        tokens, labels = rows[:, :-1], rows[:, 1:]
        if not self.splits_vocabulary:
            logits = self.compute_logits(params, tokens)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
        features = self._compute_features(params, tokens)
        return _compute_cross_entropy(features, self._get_head(params), labels).mean()

    def _get_head(self, params: dict) -> Array:
        return params["embedding" if self.is_tied else "head"]

    def _compute_features(self, params: dict, tokens: Array) -> Array:
        x = _embed_tokens(params["embedding"], tokens).astype(self.compute_dtype)
        apply_layer = jax.checkpoint(self._apply_layer)
        if self.is_stacked:
            x, _ = lax.scan(apply_layer, x, params["layers"])
        else:
            for layer in params["layers"]:
                x, _ = apply_layer(x, layer)
        return self._normalize(x, params["norm"])

    def _apply_layer(self, x: Array, layer: dict) -> tuple[Array, None]:
        y = self._normalize(x, layer["attention_norm"])
        query, key, value = (
            _project(y, layer[name]).reshape(*x.shape[:2], -1, self.head_width)
            for name in ("query", "key", "value")
        )
        attended = jax.nn.dot_product_attention(
            self._rotate(query),
            self._rotate(key),
            value,
            is_causal=True,
            implementation=self.attention,
        )
        x += _project(attended.reshape(*x.shape[:2], -1), layer["out"])
        y = self._normalize(x, layer["mlp_norm"])
        hidden = jax.nn.silu(_project(y, layer["gate"])) * _project(y, layer["up"])
        return x + _project(hidden, layer["down"]), None

    def _normalize(self, x: Array, scale: Array) -> Array:
        """RMSNorm. The product is float32, so that the gradient of ``scale`` is summed in it."""
        y = x.astype(jnp.float32)
        y *= lax.rsqrt((y**2).mean(-1, keepdims=True) + self.norm_epsilon)
        return (y * scale.astype(jnp.float32)).astype(x.dtype)

    def _rotate(self, x: Array) -> Array:
        """Applies the rotary position embedding, which pairs the two halves of each head."""
        frequencies = self.rope_theta ** (-jnp.arange(0, self.head_width, 2) / self.head_width)
        if self.rope_scaling is not None:
            frequencies = self.rope_scaling.scale_frequencies(frequencies)
        angles = jnp.arange(x.shape[1])[:, None, None] * frequencies
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        first, second = jnp.split(x, 2, axis=-1)
        rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
        return rotated.astype(x.dtype)


def _project(x: Array, matrix: Array) -> Array:
    return x @ matrix.astype(x.dtype)


def _embed_tokens(table: Array, tokens: Array) -> Array:
    """Returns ``table[tokens]`` in float32, without a float32 copy of ``table`` or its gradient.

    The gradient of a plain lookup would add the rows of a frequent token in the table's dtype.
    """
    unique_tokens, indices = jnp.unique(tokens, size=tokens.size, return_inverse=True)
    return table[unique_tokens].astype(jnp.float32)[indices]


def _compute_cross_entropy(features: Array, head: Array, labels: Array) -> Array:
    """Returns each token's loss. Only the logits of one block of the vocabulary exist at a time."""
    vocabulary_size, width = head.shape
    block_size = math.ceil(vocabulary_size / VOCABULARY_BLOCK_COUNT)
    if padding := -vocabulary_size % block_size:
        head = jnp.pad(head, [(0, padding), (0, 0)])
    # The scan sums the gradient of this array over the blocks, in its dtype.
    float32_features = features.astype(jnp.float32)

    @jax.checkpoint
    def reduce_block(inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        block, token_ids = inputs
        logits = _project(float32_features.astype(features.dtype), block.T).astype(jnp.float32)
        logits = jnp.where(token_ids < vocabulary_size, logits, -jnp.inf)
        return jax.nn.logsumexp(logits, -1), logits.sum(-1, where=token_ids == labels[..., None])

    blocks = head.reshape(-1, block_size, width), jnp.arange(len(head)).reshape(-1, block_size)
    log_sums, label_logits = lax.map(reduce_block, blocks)
    return jax.nn.logsumexp(log_sums, 0) - label_logits.sum(0)
