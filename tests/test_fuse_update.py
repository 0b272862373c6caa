"""``fuse_update``, against ``jax.value_and_grad`` followed by ``apply_gradients``."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, assert_same_bits, get_types, sample_normal
from jax import lax
from jax.sharding import AxisType
from stacked_model import (
    LAYER_COUNT,
    WIDTH,
    apply_layer,
    compute_loss,
    create_params,
    sample_tokens,
    scan_stack,
)

import optax_biascorr as bc

pytestmark = pytest.mark.lenient
PARAMS, TOKENS = create_params(), sample_tokens()
# With a large eps, the step depends on the scale of the gradient, and not on its rounding errors.
INNER = bc.guard(bc.adamw(optax.linear_schedule(0.1, 0, 9), eps=1e-2, weight_decay=0.1), 0.05)
TX = bc.map_layers(INNER, "layers")
LOW_MEMORY = bc.guard(bc.adamw(1e-3, mu_dtype="int8", nu_dtype="int8"), 0.05)


def create_unfused_step(loss, tx, has_aux=False):
    gradient = jax.jit(jax.value_and_grad(loss, has_aux=has_aux, allow_int=True))
    apply_gradients = jax.jit(functools.partial(bc.apply_gradients, tx))

    def take_step(params, state, *args, **extra_args):
        result, gradients = gradient(params, *args)
        return *apply_gradients(gradients, state, params, **extra_args), result

    return take_step


def take_two_steps(step, params, state, *args, **extra_args):
    return step(*step(params, state, *args, **extra_args)[:2], *args, **extra_args)


def assert_matches_unfused(loss, tx, params, *args, has_aux=False, **extra_args):
    steps = (
        jax.jit(bc.fuse_update(loss, tx, has_aux=has_aux)),
        create_unfused_step(loss, tx, has_aux),
    )
    actual, expected = (
        take_two_steps(x, params, tx.init(params), *args, **extra_args) for x in steps
    )
    assert_close(actual, expected, rtol=1e-4)
    return actual


@jax.custom_vjp
def halve_gradient(x):
    return x


halve_gradient.defvjp(lambda x: (x, None), lambda _, g: (optax.tree.scale(0.5, g),))


def scan_with_outputs(x, layers):
    def apply_with_penalty(x, layer):
        return apply_layer(x, layer)[0], (layer["kernel"] ** 2).mean()

    x, penalties = lax.scan(apply_with_penalty, x, layers)
    return x * penalties.sum()


STACK_FUNCTIONS = {
    "scan": lambda x, layers: lax.scan(apply_layer, x, layers)[0],
    "checkpoint": scan_stack,
    "jit in the layer": lambda x, layers: lax.scan(jax.jit(apply_layer), x, layers)[0],
    "jit and checkpoint around the scan": jax.jit(jax.checkpoint(jax.jit(scan_stack))),
    "reverse and unroll": lambda x, y: lax.scan(apply_layer, x, y, reverse=True, unroll=2)[0],
    "outputs": scan_with_outputs,
    "custom_vjp": lambda x, layers: lax.scan(
        lambda x, y: apply_layer(x, halve_gradient(y)), x, layers
    )[0],
    "unused leaf": lambda x, y: scan_stack(x, y | {"bias": jnp.zeros((LAYER_COUNT, WIDTH))}),
    "stopped leaf": lambda x, y: scan_stack(x, y | {"kernel": lax.stop_gradient(y["kernel"])}),
    "stopped stack": lambda x, layers: scan_stack(x, lax.stop_gradient(layers)),
    "dead code": lambda x, layers: (optax.tree.norm(layers), scan_stack(x, layers))[1],
}


@pytest.mark.parametrize("name", STACK_FUNCTIONS)
def test_it_matches_the_unfused_step(name):
    loss = functools.partial(compute_loss, run_layers=STACK_FUNCTIONS[name])
    assert_matches_unfused(loss, TX, PARAMS, TOKENS)


def test_clipping_and_the_schedule_match_plain_optax():
    """The reference has no code of this package. Its updates are linear in the gradients."""
    inner = optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(optax.linear_schedule(4, 0, 4)))
    tx = bc.map_layers(inner, "layers")
    actual, *_ = take_two_steps(
        jax.jit(bc.fuse_update(compute_loss, tx)), PARAMS, tx.init(PARAMS), TOKENS
    )
    expected = jax.tree.map(np.array, PARAMS)
    for rate in (4, 3):
        gradients = jax.tree.map(np.array, jax.jit(jax.grad(compute_loss))(expected, TOKENS))
        expected["embedding"] -= (
            rate * 0.01 * gradients["embedding"] / np.linalg.norm(gradients["embedding"])
        )
        for index in range(LAYER_COUNT):
            norm = optax.tree.norm([x[index] for x in gradients["layers"].values()])
            assert norm > 0.01
            for name, leaf in expected["layers"].items():
                leaf[index] -= rate * 0.01 * gradients["layers"][name][index] / norm
    assert_close(actual, expected)


def test_aux_dropout_keys_and_sample_weights():
    def compute_noisy_loss(params, tokens, key):
        def apply_dropout(x, inputs):
            x, _ = apply_layer(x, inputs[0])
            return x * jax.random.bernoulli(inputs[1], 0.8, x.shape), x.std()

        def run_layers(x, layers):
            x, aux["deviations"] = lax.scan(
                apply_dropout, x, (layers, jax.random.split(key, LAYER_COUNT))
            )
            return x

        aux = {"count": tokens.size}
        return compute_loss(params, tokens, run_layers), aux

    tx = bc.map_layers(bc.adam(0.1, b2=bc.half_life(1e4), eps=1e-2), "layers")
    _, state, _ = assert_matches_unfused(
        compute_noisy_loss, tx, PARAMS, TOKENS, jax.random.key(0), has_aux=True, weight=2500
    )
    assert_close(bc.diagnostics(state)["nu_weight"], 1 - 0.5**0.5)


def test_muon_sees_each_layer_as_a_matrix():
    labels = {"embedding": "adam", "layers": {"bias": "adam", "kernel": "muon"}}
    inner = optax.partition({"muon": bc.muon(0.02, ns_steps=2), "adam": INNER}, labels)
    assert_matches_unfused(compute_loss, bc.map_layers(inner, "layers"), PARAMS, TOKENS)


def test_an_encoder_and_a_decoder_have_different_lengths():
    def compute_joint_loss(params, tokens):
        def run_layers(x, layers):
            memory = scan_stack(x, params["encoder"])
            return lax.scan(lambda x, layer: apply_layer(x + memory, layer), x, layers)[0]

        return compute_loss(params, tokens, run_layers)

    params = PARAMS | {"encoder": jax.tree.map(lambda x: x[:2] * 2, PARAMS["layers"])}
    assert_matches_unfused(
        compute_joint_loss, bc.map_layers(INNER, ["layers", "encoder"]), params, TOKENS
    )


@pytest.mark.parametrize("stacks", ["layers", [("layers", "base"), ("layers", "adapter")]])
def test_adapters_train_beside_frozen_and_integer_leaves(stacks):
    def run_layers(x, layers):
        def apply_adapted(x, layer):
            base, (down, up) = layer["base"], layer["adapter"]
            return apply_layer(x, base | {"kernel": base["kernel"] / 64 + down @ up})

        return lax.scan(jax.checkpoint(apply_adapted), x, layers)[0]

    base = PARAMS["layers"] | {"kernel": (64 * PARAMS["layers"]["kernel"]).astype(jnp.int8)}
    adapter = sample_normal(LAYER_COUNT, WIDTH, 2), jnp.zeros((LAYER_COUNT, 2, WIDTH))
    params = PARAMS | {"layers": {"base": base, "adapter": adapter}}
    labels = {"embedding": "freeze", "layers": {"base": "freeze", "adapter": "train"}}
    tx = bc.map_layers(
        optax.partition({"train": INNER, "freeze": optax.set_to_zero()}, labels), stacks
    )
    loss = functools.partial(compute_loss, run_layers=run_layers)
    layers = assert_matches_unfused(loss, tx, params, TOKENS)[0]["layers"]
    assert_same_bits(layers["base"], base)
    assert np.all(layers["adapter"][1] != 0)


@pytest.mark.parametrize("wrap", [lambda module: module, nn.remat])
def test_a_linen_scan(wrap):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + nn.Dropout(0.1, deterministic=False)(nn.Dense(4)(nn.LayerNorm()(x))), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            split_rngs = {"params": True, "dropout": True}
            scan = nn.scan(
                wrap(Block), variable_axes={"params": 0}, split_rngs=split_rngs, length=3
            )
            return nn.Dense(1)(scan(name="blocks")(x, None)[0])

    def compute_linen_loss(variables, x, key):
        return (Model().apply(variables, x, rngs={"dropout": key}) ** 2).mean()

    x, key = sample_normal(8, 4), jax.random.key(0)
    tx = bc.map_layers(INNER, ("params", "blocks"))
    assert_matches_unfused(compute_linen_loss, tx, jax.jit(Model().init)(key, x), x, key)


@pytest.mark.parametrize("offload", [False, True])
def test_low_precision_has_the_same_bits_also_after_resuming(offload):
    params, tx = (
        create_params(jnp.bfloat16, 64),
        bc.map_layers(LOW_MEMORY, "layers", offload=offload),
    )
    expected = take_two_steps(
        create_unfused_step(compute_loss, tx), params, tx.init(params), TOKENS
    )
    like = jax.eval_shape(lambda x: (x, tx.init(x)), params)
    step = jax.jit(bc.fuse_update(compute_loss, tx), donate_argnums=(0, 1))
    bc.Checkpointer("run").save(1, step(params, tx.init(params), TOKENS)[:2])
    actual = step(*bc.Checkpointer("run").restore(like).tree, TOKENS)
    assert_same_bits(actual, expected)
    assert get_types(actual[:2]) == get_types(like)


def test_a_nan_batch_is_skipped_without_jit():
    step = bc.fuse_update(lambda params, scale: scale * compute_loss(params, TOKENS), TX)
    params, state, value = step(PARAMS, TX.init(PARAMS), np.nan)
    assert_same_bits(params, PARAMS)
    assert (
        np.isnan(value) and bc.step_count(state) == 0 and bc.diagnostics(state)["total_skips"] == 1
    )


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("param_axis", [None, "data"])
def test_data_parallelism_and_fsdp(axis_type, param_axis):
    def gather_params(tree):
        return jax.reshard(tree, jax.P()) if axis_type is AxisType.Explicit else tree

    def compute_sharded_loss(params, tokens):
        def run_layers(x, layers):
            return lax.scan(
                jax.checkpoint(lambda x, y: apply_layer(x, gather_params(y))), x, layers
            )[0]

        return compute_loss(
            params | {"embedding": gather_params(params["embedding"])}, tokens, run_layers
        )

    expected = take_two_steps(
        create_unfused_step(compute_loss, TX), PARAMS, TX.init(PARAMS), TOKENS
    )
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (axis_type,))):
        params = jax.device_put(PARAMS, jax.P(None, param_axis))
        state, step = TX.init(params), jax.jit(bc.fuse_update(compute_sharded_loss, TX))
        actual = take_two_steps(step, params, state, jax.device_put(TOKENS, jax.P("data")))
    assert_close(actual, expected, rtol=1e-4)
    kernels = [x for x in jax.tree.leaves((state, actual)) if x.shape == (3, WIDTH, WIDTH)]
    shard_shapes = {x.sharding.shard_shape(x.shape) for x in kernels}
    assert len(kernels) == 5 and shard_shapes == {(3, WIDTH // 4 if param_axis else WIDTH, WIDTH)}


def test_a_sharded_inner_jit_and_constraints_on_the_stack():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    sharding = jax.NamedSharding(mesh, jax.P(None, "data"))

    @jax.jit(in_shardings=(None, sharding))
    def run_layers(x, layers):
        return scan_stack(x, lax.with_sharding_constraint(layers, sharding))

    loss = functools.partial(compute_loss, run_layers=run_layers)
    assert_matches_unfused(loss, TX, jax.device_put(PARAMS, sharding), TOKENS)


def test_shard_map_reduces_the_gradient_before_the_update_or_raises():
    def map_step(check_vma):
        step = bc.fuse_update(lambda *args: lax.pmean(compute_loss(*args), "data"), TX)
        specs = {"in_specs": (jax.P(), jax.P(), jax.P("data")), "out_specs": jax.P()}
        mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
        return jax.jit(jax.shard_map(step, mesh=mesh, check_vma=check_vma, **specs))

    arguments = PARAMS, TX.init(PARAMS), TOKENS
    assert_close(
        map_step(True)(*arguments), create_unfused_step(compute_loss, TX)(*arguments), rtol=1e-4
    )
    with pytest.raises(ValueError, match="before any all-reduce"):
        map_step(False)(*arguments)


@pytest.mark.parametrize(
    "name", ["scan", "checkpoint", "jit and checkpoint around the scan", "stopped stack"]
)
def test_temporaries_do_not_grow_with_the_layer_count(name):
    def compute_square(params, x):
        return (STACK_FUNCTIONS[name](x * params["scale"], params["layers"]) ** 2).sum()

    def count_temporary_bytes(layer_count):
        layers = {
            "bias": jnp.zeros((layer_count, 256)),
            "kernel": jnp.zeros((layer_count, 256, 256)),
        }
        params = {"layers": layers, "scale": jnp.ones(256)}
        step = jax.jit(bc.fuse_update(compute_square, TX), donate_argnums=(0, 1))
        compiled = step.lower(params, jax.eval_shape(TX.init, params), np.ones((2, 256))).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert count_temporary_bytes(40) - count_temporary_bytes(4) < 2 * 4 * 256**2


def scan_by_index(x, layers):
    def apply_indexed(x, index):
        return apply_layer(x, jax.tree.map(lambda leaf: leaf[index], layers))

    return lax.scan(apply_indexed, x, jnp.arange(LAYER_COUNT))[0]


INVALID_STACK_FUNCTIONS = {
    "read by integer_pow": lambda x, y: scan_stack(x, y) + (y["kernel"] ** 2).sum(),
    "read by reduce_max": lambda x, y: scan_stack(x, y) / lax.stop_gradient(y["kernel"]).max(),
    "read by convert_element_type": lambda x, y: scan_stack(x, optax.tree.cast(y, jnp.bfloat16)),
    "read by transpose": lambda x, y: scan_stack(x, y | {"kernel": y["kernel"].mT}),
    "read by slice": lambda x, y: apply_layer(x, jax.tree.map(lambda leaf: leaf[0], y))[0],
    "two scans read": lambda x, y: scan_stack(scan_stack(x, y), y),
    "that two scans": lambda x, y: scan_stack(x, y) - lax.stop_gradient(scan_stack(2 * x, y)),
    "read whole in every iteration": scan_by_index,
}


@pytest.mark.parametrize("cause", INVALID_STACK_FUNCTIONS)
def test_a_stack_that_is_used_outside_its_scan_raises(cause):
    loss = functools.partial(compute_loss, run_layers=INVALID_STACK_FUNCTIONS[cause])
    message = rf"update \['layers'\]\['\w+'\] .*{cause}.* at .*\.py:\d+.* inside the body"
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(bc.fuse_update(loss, TX), PARAMS, TX.init(PARAMS), TOKENS)


@pytest.mark.parametrize("tx", [bc.guard(TX, 1.0), bc.accumulate(TX, 2), optax.chain(TX), INNER])
def test_another_transformation_raises_and_shows_the_nesting(tx):
    with pytest.raises(ValueError, match=r"map_layers\(guard\(inner, max_norm\), stacks\)"):
        bc.fuse_update(compute_loss, tx)


def test_a_keyword_for_the_loss_and_swapped_arguments_raise():
    step = bc.fuse_update(lambda params, tokens, scale=1: scale * compute_loss(params, tokens), TX)
    with pytest.raises(TypeError, match="Unexpected keyword argument scale="):
        step(PARAMS, TX.init(PARAMS), TOKENS, scale=2)
    with pytest.raises(ValueError, match="not created by map_layers"):
        step(TX.init(PARAMS), PARAMS, TOKENS)


def test_a_gradient_that_is_the_carry_of_the_backward_scan():
    """That carry starts at zero, but the gradient is not the constant 0."""

    def compute_sum(params, x):
        return lax.scan(lambda x, bias: (2 * x + bias, x), x, params["layers"])[1].sum()

    params, tx = {"layers": jnp.zeros((3, 2))}, bc.map_layers(optax.sgd(1.0), "layers")
    params, *_ = bc.fuse_update(compute_sum, tx)(params, tx.init(params), jnp.ones(2))
    assert params["layers"][:, 0].tolist() == [-3, -1, 0]
