"""``value_and_grad``, against ``jax.value_and_grad`` of one big batch."""

import functools
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from helpers import assert_close, assert_same_bits, index_tree, sample_normal
from jax.sharding import AxisType

import optax_biascorr as bc

pytestmark = pytest.mark.lenient
BF16 = jnp.bfloat16
PARAMS = {"table": sample_normal(16, 8) / 3, "layers": sample_normal(2, 8, 8, seed=1) / 3}
RAGGED = np.random.default_rng(0).integers(1, 7, 32)
LENGTHS = {
    "ragged": RAGGED,
    "empty microbatches": RAGGED * np.repeat([0, 1, 1, 0], 8),
    "empty devices": RAGGED * (np.arange(32) % 16 > 9),
}


def create_batch(lengths):
    return {"x": sample_normal(32, 6, 16), "mask": np.arange(6) < lengths[:, None]}


def count_tokens(batch):
    return batch["mask"].sum()


def compute_model_loss(params, batch):
    """A loss with tied embeddings and scanned, checkpointed layers. It is NaN without tokens."""
    is_explicit = jax.sharding.get_abstract_mesh().explicit_axes
    sharding = jax.typeof(batch["x"]).sharding.spec if is_explicit else None
    times = functools.partial(jnp.matmul, out_sharding=sharding)
    layer = jax.checkpoint(lambda x, w: (jnp.tanh(times(x, w)), None))
    x = jax.lax.scan(layer, times(batch["x"], params["table"]), params["layers"])[0]
    errors = ((times(x, params["table"].T) - batch["x"]) ** 2).mean(-1)
    return (errors * batch["mask"]).sum() / count_tokens(batch)


def compute_loss_and_count(params, batch):
    return compute_model_loss(params, batch), count_tokens(batch)


@functools.cache
def compute_expected(name):
    return jax.jit(jax.value_and_grad(compute_model_loss))(PARAMS, create_batch(LENGTHS[name]))


@pytest.mark.parametrize("microbatches", [1, 4, np.int64(32)])
def test_the_result_equals_that_of_one_large_batch(microbatches):
    gradient = jax.jit(
        bc.value_and_grad(compute_loss_and_count, microbatches, weight=count_tokens, has_aux=True)
    )
    for name, lengths in LENGTHS.items():
        (value, counts), grads = gradient(PARAMS, create_batch(lengths))
        assert_close((value, grads), compute_expected(name), rtol=2e-6, atol=1e-7)
        assert counts.tolist() == lengths.reshape(microbatches, -1).sum(1).tolist()
    (value, _), grads = gradient(PARAMS, create_batch(0 * RAGGED))
    assert_same_bits((value, grads), (jnp.float32(0), optax.tree.zeros_like(PARAMS)))


def test_microbatches_have_equal_weight_by_default_also_outside_jit():
    batch = create_batch(np.full(32, 6))
    assert_close(
        bc.value_and_grad(compute_model_loss, 4)(PARAMS, batch),
        jax.value_and_grad(compute_model_loss)(PARAMS, batch),
    )


def test_a_nan_input_or_a_negative_weight_gives_nan():
    batch = create_batch(RAGGED)
    nan_inputs = batch | {"x": batch["x"].at[9, 0].set(np.nan)}
    for weight, rows in [(count_tokens, nan_inputs), (lambda b: count_tokens(b) - 30, batch)]:
        value, grads = bc.value_and_grad(compute_model_loss, 4, weight=weight)(PARAMS, rows)
        assert np.isnan(value) and np.isnan(grads["table"]).all()


def compute_linear_loss(params, rows):
    return (params * rows.astype(params.dtype)).sum(1, dtype=float).mean()


@pytest.mark.parametrize("dtype", [BF16, jnp.float16])
def test_low_precision_gradients_are_summed_in_float32(dtype):
    grads = bc.value_and_grad(compute_linear_loss, 512)(jnp.ones(4, dtype), jnp.ones((512, 4)))[1]
    assert_same_bits(grads, jnp.ones(4))


@pytest.mark.parametrize("dtype", [None, jnp.float16])
def test_a_small_float16_gradient_does_not_underflow(dtype):
    rows = jnp.full((64, 4), 1e-6, jnp.float16)
    gradients = bc.value_and_grad(compute_linear_loss, 64, dtype=dtype)(
        jnp.ones(4, jnp.float16), rows
    )[1]
    assert_close(gradients, rows[0], rtol=1e-6, atol=0)


@pytest.mark.optimized
@pytest.mark.parametrize("microbatches", [3, 13, 64, 512])
def test_a_bfloat16_sum_is_unbiased_and_has_the_documented_error(microbatches):
    gradient = bc.value_and_grad(
        lambda p, b: compute_linear_loss(p, b[0]),
        microbatches,
        weight=lambda b: b[1].sum(),
        dtype=BF16,
    )
    for signal, noise_scale, first_weight in [(0, 1, 1), (1, 0.1, 1), (1, 1, 300), (1, 0, 300)]:
        terms = (
            signal * sample_normal(2**14) + noise_scale * sample_normal(microbatches, 2**14, seed=1)
        ).astype(BF16)
        weights = np.r_[first_weight, np.ones(microbatches - 1)]
        actual = jax.jit(gradient)(jnp.ones(2**14, BF16), (terms, weights))[1]
        assert actual.dtype == BF16
        expected = np.average(np.float64(terms), 0, weights)
        error = np.float64(actual) - expected
        bound = 0.0018 if first_weight == 1 else 0.0024
        assert np.linalg.norm(error) < bound * microbatches**0.5 * np.linalg.norm(expected)
        assert abs(error @ expected) < 1e-4 * microbatches**0.5 * (expected @ expected)


def sample_zipf_tokens(vocabulary_size, *shape):
    frequencies = 1 / np.arange(1, vocabulary_size + 1)
    return np.random.default_rng(0).choice(
        vocabulary_size, shape, p=frequencies / frequencies.sum()
    )


@pytest.mark.optimized
@pytest.mark.parametrize("is_tied", [False, True])
def test_the_bfloat16_gradient_of_an_embedding_on_zipf_tokens(is_tied):
    def compute_loss(params, tokens):
        head = params["table"].T if is_tied else params["head"]
        logits = (jnp.tanh(params["table"][tokens[:, :-1]]) @ head).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    params = {
        "table": sample_normal(512, 32, dtype=BF16) / 4,
        "head": sample_normal(32, 512, dtype=BF16) / 4,
    }
    tokens = sample_zipf_tokens(512, 32, 2049)
    compute_jax_gradient = jax.jit(jax.grad(compute_loss))
    expected = compute_jax_gradient(optax.tree.cast(params, jnp.float32), tokens)["table"]
    terms = [compute_jax_gradient(params, row[None])["table"] for row in tokens]
    actual = jax.jit(bc.value_and_grad(compute_loss, 32, dtype=BF16))(params, tokens)[1]["table"]
    actual_error, baseline_error = (
        np.linalg.norm(np.float32(gradient) - expected) / np.linalg.norm(expected)
        for gradient in (actual, np.float32(terms).mean(0))
    )
    assert actual_error < baseline_error + 0.012


@pytest.mark.parametrize("axis", [None, "data"])
def test_float8_scales_take_the_maximum_over_microbatches(axis):
    model = linen.Dense(4, dot_general_cls=linen.Fp8DirectDotGeneralOp)
    inputs = sample_normal(32, 4).at[13, 0].set(40)
    variables = model.init(jax.random.key(0), inputs)

    def compute_loss(variables, inputs):
        return model.apply(variables, inputs).mean()

    expected = jax.grad(compute_loss)(variables, inputs)
    with jax.set_mesh(make_mesh(AxisType.Auto)):
        actual = jax.jit(bc.value_and_grad(compute_loss, 4, axis=axis))(variables, inputs)[1]
    (actual_scales,), (expected_scales,) = (
        gradients["_overwrite_with_gradient"].values() for gradients in (actual, expected)
    )
    assert actual_scales["input_amax_history"].max() == 40
    # A microbatch has larger cotangents than the batch, and the amax history must cover them.
    expected_scales["output_grad_amax_history"] *= 16 if axis else 4
    assert_close(actual_scales, expected_scales)


def test_numpy_python_and_integer_leaves_are_accepted():
    def compute_mixed_loss(params, rows, scale, *, mode):
        assert mode == "train"
        return scale * abs(params["z"] * params["w"] * rows.mean() * params.get("n", 2)).sum()

    floats, rows = {"z": np.complex64([1 + 2j]), "w": 3.0}, np.arange(1.0, 5.0)
    whole = jax.value_and_grad(compute_mixed_loss)(floats, rows, 2, mode="train")
    assert_close(bc.value_and_grad(compute_mixed_loss, 2)(floats, rows, 2, mode="train"), whole)
    others = floats | {"w": jnp.array(3.0), "n": jnp.int8(2)}
    grads = bc.value_and_grad(compute_mixed_loss, 2)(others, rows, 2, mode="train")[1]
    assert_close(grads, whole[1] | {"n": None})


def test_the_gradient_supports_vmap_and_grad():
    batch_elements = jax.tree.map(lambda *x: jnp.stack(x), *map(create_batch, LENGTHS.values()))
    gradient = bc.value_and_grad(compute_model_loss, 4, weight=count_tokens)
    by_batch = jax.jit(jax.vmap(gradient, (None, 0)))(PARAMS, batch_elements)
    for n, name in enumerate(LENGTHS):
        assert_close(index_tree(by_batch, n), compute_expected(name))
    stacked = jax.tree.map(lambda x: jnp.stack([0 * x, x]), PARAMS)
    by_params = jax.jit(jax.vmap(gradient, (0, None)))(stacked, create_batch(RAGGED))
    assert_close(index_tree(by_params, 1), compute_expected("ragged"))

    def compute_curvature(take):
        return jax.jit(jax.grad(lambda p: optax.tree.norm(take(p, create_batch(RAGGED))[1])))(
            PARAMS
        )

    assert_close(
        compute_curvature(gradient), compute_curvature(jax.value_and_grad(compute_model_loss))
    )


def test_a_custom_vjp_runs_once_for_each_microbatch():
    seen = []

    @jax.custom_vjp
    def double_gradient(x):
        return x

    double_gradient.defvjp(
        lambda x: (x, None), lambda _, g: (jax.debug.callback(seen.append, 1) or 2 * g,)
    )
    gradient = bc.value_and_grad(
        lambda p, b: double_gradient(compute_model_loss(p, b)), 4, weight=count_tokens
    )
    grads = jax.jit(gradient)(PARAMS, create_batch(RAGGED))[1]
    assert_close(grads, optax.tree.scale(2, compute_expected("ragged")[1]))
    jax.effects_barrier()
    assert len(seen) == 4


SPECS = {
    "data parallel": {"table": jax.P(), "layers": jax.P()},
    "FSDP": {"table": jax.P("data"), "layers": jax.P(None, "data")},
    "tensor parallel": {"table": jax.P(None, "model"), "layers": jax.P(None, None, "model")},
}


def make_mesh(kind):
    return jax.make_mesh((4, 2), ("data", "model"), (kind, kind))


@pytest.mark.parametrize("axis", [None, "data"])
@pytest.mark.parametrize("layout", SPECS)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_result_is_the_same_on_a_mesh(kind, layout, axis):
    gradient = jax.jit(
        bc.value_and_grad(compute_loss_and_count, 2, weight=count_tokens, has_aux=True, axis=axis)
    )
    results = {name: compute_expected(name) for name in LENGTHS}
    with jax.set_mesh(make_mesh(kind)):
        params = jax.device_put(PARAMS, SPECS[layout])
        for name, lengths in LENGTHS.items():
            batch = jax.device_put(create_batch(lengths), jax.P("data"))
            (value, counts), grads = jax.block_until_ready(gradient(params, batch))
            assert_close((value, grads), results[name])
            assert counts.tolist() == lengths.reshape(8 if axis else 2, -1).sum(1).tolist()
    if kind is AxisType.Explicit or not axis:
        assert grads["layers"].sharding.is_equivalent_to(params["layers"].sharding, 3)


@pytest.mark.parametrize("microbatches", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_each_device_computes_an_eighth_of_each_microbatch(kind, microbatches):
    gradient = jax.jit(bc.value_and_grad(compute_model_loss, microbatches, weight=count_tokens))
    batch = {"x": sample_normal(384, 6, 16), "mask": np.ones((384, 6), bool)}
    single_device_flops = gradient.lower(PARAMS, batch).compile().cost_analysis()["flops"]
    with jax.set_mesh(jax.make_mesh((8,), ("data",), (kind,))):
        arguments = jax.device_put((PARAMS, batch), (jax.P(), jax.P("data")))
        flops = gradient.lower(*arguments).compile().cost_analysis()["flops"]
    assert flops < 1.3 * single_device_flops / 8


@pytest.mark.parametrize("dtype", [jnp.float32, BF16])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_with_axis_the_gradients_are_all_reduced_outside_the_loop(kind, dtype):
    expected_gradients = compute_expected("ragged")[1]
    gradient = jax.jit(
        bc.value_and_grad(compute_model_loss, 4, weight=count_tokens, axis="data", dtype=dtype)
    )
    with jax.set_mesh(make_mesh(kind)):
        arguments = jax.device_put((PARAMS, create_batch(RAGGED)), (jax.P(), jax.P("data")))
        compiled = gradient.lower(*arguments).compile()
        assert_close(compiled(*arguments)[1], expected_gradients, rtol=0.01, atol=1e-3)
    collectives = re.findall(r" all-reduce(?:-start)?\(.*", compiled.as_text())
    assert collectives and not any("while" in line for line in collectives)


@pytest.mark.parametrize("reduction", ["pmean", "global mean", "none"])
def test_weight_inside_the_callers_shard_map_with_replicated_params(reduction):
    def compute_loss(params, batch):
        value = compute_model_loss(params, batch)
        if reduction == "global mean":
            return jax.lax.psum(value * count_tokens(batch), "data") / jax.lax.psum(
                count_tokens(batch), "data"
            )
        return jax.lax.pmean(value, "data") if reduction == "pmean" else value

    def compute_gradients(gradient):
        mapped = jax.shard_map(
            lambda params, batch: gradient(params, batch)[1],
            mesh=make_mesh(AxisType.Auto),
            in_specs=(jax.P(), jax.P("data")),
            out_specs=jax.P(),
        )
        # A mean over devices of means over tokens splits exactly only if the devices' counts agree.
        lengths = np.tile(RAGGED[:8], 4) if reduction == "pmean" else RAGGED
        return jax.jit(mapped)(PARAMS, create_batch(lengths))

    assert_close(
        compute_gradients(bc.value_and_grad(compute_loss, 2, weight=count_tokens)),
        compute_gradients(jax.value_and_grad(compute_loss)),
    )


def test_varying_params_inside_the_callers_shard_map():
    gradient = bc.value_and_grad(compute_model_loss, 2, weight=count_tokens)

    @jax.shard_map(
        mesh=make_mesh(AxisType.Auto), in_specs=(jax.P(), jax.P("data")), out_specs=jax.P()
    )
    def compute_mean(params, batch):
        fraction = count_tokens(batch) / jax.lax.psum(count_tokens(batch), "data")
        local_gradients = gradient(jax.lax.pcast(params, "data", to="varying"), batch)
        return jax.lax.psum(optax.tree.scale(fraction, local_gradients), "data")

    assert_close(jax.jit(compute_mean)(PARAMS, create_batch(RAGGED)), compute_expected("ragged"))


@pytest.mark.parametrize("axis", [None, "data", ("data", "model")])
def test_each_microbatch_and_device_has_its_own_keys(axis):
    def draw_uniform(w, rows, keys):
        return w * rows.sum(), jax.vmap(jax.random.uniform)(jnp.append(keys["layers"], keys["one"]))

    keys = {"one": jax.random.key(0), "layers": jax.random.split(jax.random.key(0))}
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        gradient = jax.jit(bc.value_and_grad(draw_uniform, 2, has_aux=True, axis=axis))
        drawn = np.asarray(gradient(1.0, jnp.ones(16), keys)[0][1])
    assert len(np.unique(drawn)) == drawn.size == 3 * {None: 2, "data": 8}.get(axis, 16)


def test_a_raw_key_is_folded_like_a_typed_key_and_other_integers_are_not():
    def draw_samples(w, rows, key, options):
        def draw_for_layer(_, key):
            return None, jax.jit(jax.random.uniform)(key)

        samples = jax.lax.scan(draw_for_layer, None, options["keys"])[1]
        key = jax.random.fold_in(key, options["bounds"][0])
        return w * rows.sum(), (jax.random.uniform(key), samples, options["bounds"])

    bounds = jnp.array([3, 7], jnp.uint32)
    raw, typed = (
        bc.value_and_grad(draw_samples, 2, has_aux=True)(
            1.0, jnp.ones(2), key, {"keys": jax.random.split(key, 3), "bounds": bounds}
        )[0][1]
        for key in (jax.random.PRNGKey(0), jax.random.key(0))
    )
    assert_same_bits(raw, typed)
    assert len(np.unique(raw[1])) == 6 and raw[2].tolist() == [[3, 7], [3, 7]]


def test_a_bare_array_with_the_batchs_length_is_an_error():
    def compute_loss(w, x, y):
        return ((w * x - jax.tree.leaves(y)[0]) ** 2).mean()

    x, gradient = jnp.arange(8.0), bc.value_and_grad(compute_loss, 8)
    with pytest.raises(ValueError, match=r"position 2 has shape \(8,\).*\(x, y\)"):
        gradient(1.0, x, x)
    with pytest.raises(ValueError, match=r"argument 'y' has shape \(8,\)"):
        gradient(1.0, x, y=np.asarray(x))
    assert gradient(0.0, x, (x,))[0] == (x**2).mean()
    assert bc.value_and_grad(compute_loss, 1)(1.0, x, x)[0] == 0


def test_linen_and_equinox_step_with_any_optimizer():
    rows, dense = (
        sample_normal(8, 4),
        linen.Dense(2, kernel_init=linen.with_partitioning(linen.initializers.ones, (None, None))),
    )
    variables = dense.init(jax.random.key(0), rows)

    def compute_linen_loss(variables, rows):
        return (dense.apply(variables, rows) ** 2).mean()

    candidate = bc.value_and_grad(compute_linen_loss, 2)(variables, rows)
    assert_close(candidate, jax.value_and_grad(compute_linen_loss)(variables, rows))

    def compute_equinox_loss(model, rows):
        return (jax.vmap(model[0])(model[1](rows)) ** 2).mean()

    model = eqx.nn.MLP(4, 2, 5, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.5, inference=True)
    candidate = eqx.filter_jit(bc.value_and_grad(compute_equinox_loss, 2))(model, rows)
    assert_close(candidate, eqx.filter_value_and_grad(compute_equinox_loss)(model, rows))
    tx = optax.lion(0.1, weight_decay=0)
    new = bc.apply_gradients(tx, candidate[1], tx.init(eqx.filter(model, eqx.is_array)), model)[0]
    assert_close(abs(new[0].layers[1].bias - model[0].layers[1].bias), 0.1)


@pytest.mark.parametrize(
    ("options", "batch", "message"),
    [
        ({"microbatches": 3}, jnp.ones(8), "8 rows.* 3 microbatches"),
        ({"microbatches": 4, "axis": "data"}, jnp.ones(8), "8 rows.* 4 microbatches.* 4 devices"),
        ({}, jnp.ones(0), "0 rows"),
        ({}, {"x": jnp.ones(8), "y": jnp.ones((6, 8))}, r"\['x'\].* \(8,\).*\['y'\].* \(6, 8\)"),
        ({}, {"x": jnp.ones(8), "y": 1.0}, r"\['y'\] has shape \(\)"),
        ({"axis": "batch"}, jnp.ones(8), "'batch'.*'data': 4, 'model': 2"),
        ({"microbatches": 0}, None, "microbatches .* 0"),
        ({"microbatches": 2.0}, None, "microbatches .* 2.0"),
        ({"dtype": "int8"}, None, "dtype .* int8"),
        ({"weight": lambda rows: rows}, jnp.ones(8), r"one number.* \(4,\)"),
        ({"has_aux": True}, jnp.ones(8), r"\(value, aux\)"),
    ],
)
def test_invalid_input_is_named_with_its_sizes(options, batch, message):
    with (
        jax.set_mesh(make_mesh(AxisType.Auto)),
        pytest.raises((ValueError, TypeError), match=message),
    ):
        bc.value_and_grad(lambda w, _: w, **{"microbatches": 2} | options)(1.0, batch)
