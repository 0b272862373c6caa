"""The evaluation of JAX's gradient program, on generated losses, against ``jax.value_and_grad``."""

import contextlib
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, sample_normal
from jax import lax
from jax.sharding import AxisType

import optax_biascorr as bc

pytestmark = pytest.mark.lenient
WIDTH, VOCABULARY_SIZE, PADDING = 8, 65, -100
PARAMS = {
    "table": sample_normal(VOCABULARY_SIZE, WIDTH) / 2,
    "matrix": sample_normal(WIDTH, WIDTH, seed=1) / 3,
    "biases": [sample_normal(WIDTH, seed=2), sample_normal(WIDTH, seed=3)],
    "stack": {
        "kernel": sample_normal(3, WIDTH, WIDTH, seed=4) / 3,
        "bias": sample_normal(3, WIDTH, seed=5),
    },
    "groups": sample_normal(2, 3, WIDTH, WIDTH, seed=6) / 3,
    "empty": jnp.zeros((0, WIDTH, WIDTH)),
}


def apply_layer(x, layer):
    return jnp.tanh(x @ layer["kernel"] + layer["bias"]), None


def apply_kernel(x, kernel):
    return jnp.tanh(x @ kernel), None


def scan_stack(params, x, body=apply_layer, **options):
    return lax.scan(body, x, params["stack"], **options)[0]


@jax.custom_vjp
def multiply_with_custom_gradient(x, matrix):
    return x @ matrix


multiply_with_custom_gradient.defvjp(
    lambda x, matrix: (x @ matrix, (x, matrix)),
    lambda saved, g: (2 * g @ saved[1].T, 3 * jnp.tensordot(saved[0], g, ((0, 1), (0, 1)))),
)


def index_stack_in_body(params, x):
    def body(x, inputs):
        index, layer = inputs
        return apply_layer(x, layer)[0] @ params["stack"]["kernel"][2 - index], None

    return lax.scan(body, x, (jnp.arange(3), params["stack"]))[0]


def use_stacked_outputs(params, x):
    def body(x, layer):
        x = apply_layer(x, layer)[0]
        return x, (x, layer["bias"])

    _, (activations, biases) = lax.scan(body, x, params["stack"])
    return activations.mean(0) + biases[0]


def share_matrix_between_layers(params, x):
    return scan_stack(params, x, lambda x, layer: apply_layer(x @ params["matrix"], layer))


def carry_a_param(params, x):
    def body(carry, layer):
        return (apply_layer(carry[0] + carry[1], layer)[0], carry[1] / 2), None

    return lax.scan(body, (x, params["biases"][0]), params["stack"])[0][0]


BLOCKS = [
    scan_stack,
    index_stack_in_body,
    use_stacked_outputs,
    share_matrix_between_layers,
    carry_a_param,
    lambda p, x: scan_stack(p, x, jax.checkpoint(apply_layer), reverse=True),
    lambda p, x: scan_stack(p, x, jax.jit(apply_layer), unroll=2),
    lambda p, x: lax.scan(lambda x, group: lax.scan(apply_kernel, x, group), x, p["groups"])[0],
    lambda p, x: lax.scan(apply_kernel, x, p["groups"].reshape(6, WIDTH, WIDTH))[0],
    lambda p, x: lax.scan(apply_kernel, x, p["empty"])[0],
    lambda p, x: lax.cond(p["matrix"][0, 0] > 0, scan_stack, lambda p, x: -scan_stack(p, x), p, x),
    lambda p, x: lax.fori_loop(0, 2, lambda i, x: apply_kernel(x, p["groups"][i, 0])[0], x),
    lambda p, x: x @ lax.optimization_barrier(p["matrix"]),
    lambda p, x: multiply_with_custom_gradient(x, p["matrix"]),
    lambda p, x: x + (p["biases"][0] + p["biases"][1]),
    lambda p, x: x * lax.stop_gradient(p["biases"][1]),
    lambda p, x: jax.nn.softmax(x @ p["table"].T) @ p["table"],
    lambda p, x: x + (p["stack"]["kernel"] ** 2).mean(),
]
LOOKUPS = [
    lambda table, tokens: table[jnp.maximum(tokens, 0)],
    lambda table, tokens: jnp.take(table, tokens, axis=0, fill_value=0),
    lambda table, tokens: table.at[tokens].get(mode="clip"),
    lambda table, tokens: jax.nn.one_hot(tokens, VOCABULARY_SIZE) @ table,
]
TRANSFORMS = [lambda function: function] * 3 + [jax.jit, jax.checkpoint]


def count_tokens(tokens):
    return (tokens != PADDING).sum()


def generate_loss(seed):
    rng = random.Random(seed)
    blocks = [BLOCKS[seed % len(BLOCKS)], *rng.choices(BLOCKS, k=seed // len(BLOCKS))]
    blocks = [rng.choice(TRANSFORMS)(block) for block in blocks]

    def compute_loss(params, tokens):
        x = LOOKUPS[seed % len(LOOKUPS)](params["table"], tokens)
        for block in blocks:
            x = block(params, x)
        # Each position depends on its neighbour, so that padding has a gradient too.
        losses = jnp.sin(x + jnp.roll(x, 1, axis=1)).sum(-1)
        return losses.mean(where=tokens != PADDING)

    return rng.choice([lambda function: function, jax.jit])(compute_loss)


def generate_tokens(seed):
    rng = np.random.default_rng(seed)
    tokens = np.minimum(rng.zipf(1.3, (48, 64)), VOCABULARY_SIZE) - 1
    return np.where(np.arange(64) < rng.integers(1, 65, (48, 1)), tokens, PADDING)


@pytest.mark.parametrize("seed", range(3 * len(BLOCKS)))
def test_a_generated_loss_has_the_gradient_of_jax(seed):
    compute_loss, tokens = generate_loss(seed), generate_tokens(seed)
    expected = jax.jit(jax.value_and_grad(compute_loss))(PARAMS, tokens)
    # The mesh changes more slowly than the first block, so each block meets several meshes.
    mesh_type, axis = [
        (None, None),
        (AxisType.Auto, None),
        (None, None),
        (AxisType.Auto, "data"),
        (AxisType.Explicit, "data"),
    ][seed % 5]
    gradient = bc.value_and_grad(compute_loss, 2 + seed % 3, weight=count_tokens, axis=axis)
    with contextlib.ExitStack() as stack:
        if mesh_type is not None:
            stack.enter_context(
                jax.set_mesh(jax.make_mesh((4, 2), ("data", "model"), (mesh_type,) * 2))
            )
            tokens = jax.device_put(tokens, jax.P("data"))
        assert_close(jax.jit(gradient)(PARAMS, tokens), expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit])
def test_a_stacked_gradient_is_never_held_whole(transform):
    def compute_loss(stack, x):
        return lax.scan(jax.checkpoint(apply_kernel), x, stack)[0].mean()

    stack, x = jnp.zeros((64, 128, 128)), jnp.zeros((4, 128))
    compiled = jax.jit(bc.value_and_grad(transform(compute_loss), 4)).lower(stack, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < stack.nbytes / 8
