"""The benchmarked param trees, and the losses of those used for whole steps."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from llama import Decoder
from workloads import MICROBATCHES


class Tree(NamedTuple):
    shapes: list[tuple[int, ...]]
    loss: Callable | None = None  # a function of a list of leaves and a batch
    batch: np.ndarray | None = None


def get_transformer_shapes(width, layers, vocabulary, context):
    """With GPT-2's layout."""
    dense = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    block = [*dense, *(shape[1:] for shape in dense), *[(width,)] * 4]
    return [(vocabulary, width), (context, width), *block * layers, (width,), (width,)]


def get_resnet50_shapes():
    kernels, channels = [(7, 7, 3, 64)], 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        kernels.append((1, 1, channels, 4 * width))
        for _ in range(blocks):
            kernels += [(1, 1, channels, width), (3, 3, width, width), (1, 1, width, 4 * width)]
            channels = 4 * width
    norms = [kernel[-1:] for kernel in kernels for _ in ("scale", "bias")]
    return [*kernels, *norms, (2048, 1000), (1000,)]


def get_small_shapes(count):
    return list(itertools.islice(itertools.cycle([(32, 32), (32,), (32, 64), (64,)]), count))


def count_params(shapes):
    return sum(int(np.prod(shape)) for shape in shapes)


def create_random_tree(shapes, dtype=jnp.float32, seed=0):
    rng = np.random.default_rng(seed)
    return [jnp.array(rng.standard_normal(shape, np.float32), dtype) for shape in shapes]


def compute_mlp_loss(leaves, x):
    for kernel, bias in zip(leaves[::2], leaves[1::2], strict=True):
        x = jnp.tanh(x @ kernel + bias)
    return (x**2).mean()


def create_decoder_tree(tokens):
    model = Decoder(
        384,
        6,
        1024,
        6,
        2,
        64,
        vocabulary_size=4096,
        compute_dtype=jnp.float32,
        splits_vocabulary=False,
    )
    leaves, structure = jax.tree.flatten(model.get_shapes(jnp.float32))
    rows = np.random.default_rng(0).integers(4096, size=(MICROBATCHES, tokens + 1))
    return Tree(
        [x.shape for x in leaves],
        lambda x, rows: model.compute_loss(structure.unflatten(x), rows),
        rows,
    )


MLP = [(784, 112), (112,), (112, 96), (96,), (96, 10), (10,)]
TREES = {
    "MLP, 32 rows": Tree(
        MLP, compute_mlp_loss, np.random.default_rng(0).random((32 * MICROBATCHES, 784))
    ),
    "decoder, 16 tokens": create_decoder_tree(16),
    "decoder, 128 tokens": create_decoder_tree(128),
    "MLP": Tree(MLP),
    "transformer": Tree(get_transformer_shapes(512, 8, 8192, 256)),
    "ResNet-50": Tree(get_resnet50_shapes()),
    "500 leaves": Tree(get_small_shapes(500)),
    "1,000 leaves": Tree(get_small_shapes(1000)),
    "output layer": Tree([(768, 50257)]),
    "small matrices": Tree([(96, 96), (96, 384), (384, 96)] * 4),
    "stacked layers": Tree([(8, 256, 256), (8, 256, 1024), (8, 1024, 256)]),
}
