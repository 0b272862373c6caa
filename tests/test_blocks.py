"""8-bit moments, against float32 moments."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from helpers import (
    assert_close,
    assert_same_bits,
    compute_final_state,
    compute_updates,
    index_tree,
    sample_normal,
    scan_apply_gradients,
    scan_updates,
)
from jax.sharding import AxisType
from trees import get_resnet50_shapes, get_transformer_shapes

import optax_biascorr as bc

INT8 = {"mu_dtype": "int8", "nu_dtype": "int8"}
EITHER = [INT8, {"mu_dtype": "int8"}, {"nu_dtype": jnp.int8}]


def compute_last_updates(gradients, count, **options):
    tx = bc.scale_by_adam(**options)
    state = compute_final_state(tx, gradients[0], gradients[:-count])[1]
    return np.asarray(compute_updates(tx, gradients[-count:], state))


def compute_error(actual, expected):
    return np.linalg.norm(np.ravel(actual - expected)) / np.linalg.norm(np.ravel(expected))


@pytest.mark.parametrize(
    "shapes",
    [
        get_transformer_shapes(512, 8, 8192, 256),
        get_resnet50_shapes(),
        get_transformer_shapes(768, 12, 50257, 1024),
    ],
)
def test_state_size_per_parameter(shapes):
    params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    state = jax.eval_shape(bc.adamw(1.0, **INT8).init, params)
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) < 2.13 * sum(
        x.size for x in params
    )


@pytest.mark.optimized
def test_updates_match_float32_at_any_scale():
    scales = np.float32([1e-9, 1, 1e9])[:, None]
    gradients = sample_normal(3000, 3, 2048) * scales[None]
    candidate, baseline = (
        compute_last_updates(gradients, 50, eps=1e-20, **options) for options in (INT8, {})
    )
    for n in range(3):
        assert compute_error(candidate[:, n], baseline[:, n]) < 0.09
        assert_close(abs(candidate[:, n]).mean(), abs(baseline[:, n]).mean(), rtol=0.012)


@pytest.mark.optimized
def test_a_shrinking_gradient_recovers_next_to_large_ones():
    gradients = sample_normal(7000, 4096).at[1000:, ::2].divide(5)
    candidate, baseline = (
        abs(compute_last_updates(gradients, 100, **o)[:, ::2]).mean() for o in (INT8, {})
    )
    assert_close(candidate, baseline, rtol=0.03)


@pytest.mark.parametrize("options", EITHER)
@pytest.mark.optimized
def test_sparse_gradients_of_any_magnitude_give_bounded_updates(options):
    rng = np.random.default_rng(0)
    gradients = sample_normal(500, 4096) * np.float32(
        10 ** rng.uniform(-5, 5, (1, 4096)) * (rng.random((500, 4096)) < 0.05)
    )
    candidate, baseline = (
        abs(compute_updates(bc.adam(1.0, b2=0.95, **o), gradients)).max() for o in (options, {})
    )
    assert candidate < 1.5 * baseline


def compute_relative_distance(gradients, where, **options):
    candidate, baseline = (
        np.asarray(compute_final_state(bc.adam(1.0, **o), 0 * gradients[0], gradients)[0])[where]
        for o in (options, {})
    )
    return np.vdot(candidate, baseline) / np.vdot(baseline, baseline)


@pytest.mark.optimized
@pytest.mark.parametrize(("options", "before"), [(EITHER[1], 0), (EITHER[1], -1), (INT8, -1)])
def test_a_constant_gradient_far_below_the_block_scale_updates_its_param(options, before):
    gradients = jnp.ones((1000, 4096)).at[:, ::2].set(0.01).at[:200, ::2].multiply(before)
    assert_close(compute_relative_distance(gradients, np.s_[::2], **options), 1, rtol=0.1)


@pytest.mark.optimized
@pytest.mark.parametrize("layer", ["table", "head"])
def test_rare_tokens_train_next_to_frequent_ones(layer):
    rng = np.random.default_rng(0)
    chances = rng.permutation(1 / np.arange(1, 513))
    counts = rng.multinomial(2048, chances / chances.sum(), 500).astype(np.float32)
    gradients = counts[..., None] * (
        sample_normal(1, 512, 32) + sample_normal(500, 512, 32, seed=1) / 3
    )
    rare, remedy = np.s_[chances < 1 / 256], {"nu_dtype": jnp.bfloat16, "mu_dtype": jnp.bfloat16}
    if layer == "head":  # A softmax gives every column a gradient.
        gradients = gradients.swapaxes(1, 2) + 1e-6
        rare, remedy = np.s_[:, chances < 1 / 256], INT8 | {"lazy": (-1,)}
    assert_close(compute_relative_distance(gradients, rare, **INT8), 1, rtol=0.1)
    assert_close(compute_relative_distance(gradients, rare, **remedy), 1, rtol=0.01)


SHAPES = [
    (),
    (0, 64),
    (4099,),
    (67, 131),
    (5000, 3),
    (50257, 1),
    (8, 8, 8, 8),
    (2,) * 13,
    (3, 128, 11),
]


@pytest.mark.lenient
def test_any_shape_is_quantized():
    gradients = [sample_normal(5, *shape) for shape in SHAPES] + [
        sample_normal(5, 4096) * 1j,
        sample_normal(5, 4096, dtype=jnp.bfloat16),
    ]
    candidate, _, state = scan_updates(
        bc.scale_by_adam(**INT8), index_tree(gradients, 0), gradients
    )
    for a, b in zip(candidate, compute_updates(bc.scale_by_adam(), gradients), strict=True):
        assert not a.size or compute_error(a.astype(complex), b.astype(complex)) < 0.09
    in_bytes = [x.dtype.itemsize == 1 for x in state[0].nu.block_codes]
    assert in_bytes == [False, False, True, True, True, True, True, False, True, True, True]


@pytest.mark.parametrize("lazy", ["row", (-1,)])
def test_skipped_elements_keep_their_bits(lazy):
    tx, gradients = bc.guard(bc.adam(1.0, lazy=lazy, **INT8)), sample_normal(6, 64, 128)
    state = scan_updates(tx, gradients[0], gradients[:3])[2]
    idle = np.s_[:7] if lazy == "row" else np.s_[:, :7]
    later = jax.vmap(lambda g: g.at[idle].set(0))(1e3 * gradients[3:]).at[1, -1, -1].set(np.nan)
    after = scan_updates(tx, gradients[0], later, state)[2]
    assert_same_bits(*(index_tree(s.inner_state[0][1:3], idle) for s in (after, state)))


@pytest.mark.parametrize("options", EITHER)
@pytest.mark.parametrize("bad", [np.nan, np.inf, np.array(0xFFFFFFFF, np.uint32).view(np.float32)])
def test_nan_and_zero_are_preserved(bad, options):
    gradients = jnp.zeros((3, 4096)).at[0, 0].set(bad).at[:, 64].set(-3e38)
    updates, params, state = scan_updates(bc.adam(1.0, **options), gradients[2], gradients)
    assert np.isnan(updates[:, 0]).all() and not updates[:, 65:].any()
    assert_close(updates[:, 64], 1, rtol=0.1)
    with pytest.raises(ValueError, match="not finite"):
        bc.Checkpointer("run").save(1, (params, state))


def test_differentiating_quantized_moments_raises():
    with pytest.raises(ValueError, match=r"int8. have no derivative"):
        jax.grad(lambda g: compute_updates(bc.adam(1.0, **INT8), g).sum())(sample_normal(1, 4096))


TABLE = {"table": sample_normal(12, 70, 128), "bias": sample_normal(12, 3)}
ROWS = bc.accumulate(bc.guard(bc.adamw(0.1, lazy="row", **INT8), 1.0), 2)


def dequantize_moments(state):
    return [optax.tree.get(state, name).as_floats()["table"] for name in ("mu", "nu")]


def test_reset_and_reindex_support_quantized_moments():
    state = scan_updates(ROWS, index_tree(TABLE, 0), TABLE)[2]
    assert_same_bits(
        bc.reset(state).inner_state.inner_state[0][1:],
        ROWS.init(index_tree(TABLE, 0)).inner_state.inner_state[0][1:],
    )
    rows = np.arange(70)[:, None] < 5
    after = bc.reset(state, {"table": rows, "bias": False})
    assert_same_bits(
        dequantize_moments(after), [jnp.where(rows, 0, x) for x in dequantize_moments(state)]
    )

    picked = np.array([*range(69, 9, -1), -1])
    moved = bc.reindex(state, {"table": picked, "bias": None})
    assert_same_bits(
        dequantize_moments(moved), [x[picked].at[-1].set(0) for x in dequantize_moments(state)]
    )
    columns = np.arange(100)[::-1]
    moved = jax.jit(bc.reindex, static_argnums=2)(state, {"table": columns, "bias": None}, 1)
    assert_close(
        dequantize_moments(moved)[1], dequantize_moments(state)[1][:, columns], rtol=0, atol=0
    )
    like = ROWS.init({"table": jnp.zeros((70, 100)), "bias": jnp.zeros(3)})
    assert jax.tree.map(jnp.shape, moved) == jax.tree.map(jnp.shape, like)


@pytest.mark.lenient
def test_transfer_and_from_torch_support_quantized_moments():
    params, tx = index_tree(TABLE, 0), bc.adam(0.1, **INT8)
    baseline = scan_updates(optax.adam(0.1), params, TABLE)[2]
    candidate = bc.transfer(baseline, tx.init(params), b1=0.9, b2=0.999)
    plain = serialization.msgpack_restore(serialization.to_bytes(candidate))
    back = bc.transfer(plain, optax.adam(0.1).init(params), b1=0.9, b2=0.999)
    for name in ("mu", "nu"):
        assert 0 < compute_error(*(getattr(s[0], name)["table"] for s in (back, baseline))) < 0.02
    entry = {
        "step": 12,
        "exp_avg": np.array(baseline[0].mu["table"]),
        "exp_avg_sq": np.array(baseline[0].nu["table"]),
    }
    state_dict = {
        "state": {"table": entry},
        "param_groups": [{"params": ["table"], "betas": (0.9, 0.999)}],
    }
    assert_close(
        dequantize_moments(bc.from_torch(state_dict, tx.init({"table": params["table"]}), dict)),
        dequantize_moments(candidate),
    )


def test_tree_map_params_finds_the_quantized_values():
    state = ROWS.init(index_tree(TABLE, 0))
    labels = {"table": "T", "bias": "B"}
    marked = optax.tree_map_params(
        ROWS, lambda _, x: x, state, labels, transform_non_params=lambda _: None
    )
    assert jax.tree.leaves(marked) == ["B", "T"] * 3


@pytest.mark.lenient
def test_an_nnx_job_resumes_bit_for_bit():
    from flax import nnx

    from optax_biascorr.flax import Optimizer

    def create_initial_job():
        model = nnx.Linear(64, 128, rngs=nnx.Rngs(0))
        return model, Optimizer(model, ROWS, wrt=nnx.Param)

    @nnx.jit
    def run_steps(model, optimizer):
        for _ in range(3):
            optimizer.update(model, nnx.state(model))
        return nnx.state((model, optimizer))

    job, resumed = create_initial_job(), create_initial_job()
    bc.Checkpointer("run").save(3, run_steps(*job))
    nnx.update(resumed, bc.Checkpointer("run").restore(nnx.state(resumed)).tree)
    assert_same_bits(run_steps(*resumed), run_steps(*job))
    assert not bc.reset(nnx.state(job[1]))["opt_state"]["inner_state"]["inner_state"][0]["nu"][
        "block_codes"
    ]["kernel"][...].any()


ADAMW = bc.adamw(0.1, **INT8)


@jax.jit
def take_step(params, state):
    return bc.apply_gradients(ADAMW, params, state, params)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("shape", "spec", "has_whole_blocks"),
    [
        ((64, 512), jax.P("x"), True),
        ((64, 512), jax.P(None, "x"), True),
        ((64, 128), jax.P(None, "x"), False),
        ((8, 1000), jax.P(None, "x"), False),
    ],
)
def test_sharding_is_preserved(shape, spec, has_whole_blocks, kind):
    tx, mesh = ADAMW, jax.make_mesh((8,), ("x",), (kind,))
    expected = take_step(*take_step(sample_normal(*shape), tx.init(sample_normal(*shape))))
    params = jax.device_put(sample_normal(*shape), jax.NamedSharding(mesh, spec))
    with jax.set_mesh(mesh if kind is AxisType.Explicit else None):
        state = tx.init(params)
        text = take_step.lower(params, state).compile().as_text()
        result = take_step(*take_step(params, state))
    assert state[0].mu.block_codes.sharding.is_equivalent_to(params.sharding, 2)
    assert not (has_whole_blocks and re.search("all-|collective-", text))
    assert_close(result[0], expected[0], rtol=0, atol=1e-6)
    bc.Checkpointer("run").save(2, result)
    assert_same_bits(bc.Checkpointer("run").restore(expected).tree, result)


def test_quantized_moments_work_in_shard_map():
    tx, mesh = bc.adam(0.1, **INT8), jax.make_mesh((8,), ("x",))
    params = jax.device_put(sample_normal(16, 512), jax.NamedSharding(mesh, jax.P("x")))
    specs = jax.tree.map(lambda x: x.sharding.spec, (params, tx.init(params)))
    mapped = jax.shard_map(
        lambda p, s: scan_apply_gradients(tx, p, p[None], s),
        mesh=mesh,
        in_specs=specs,
        out_specs=specs,
    )
    assert_close(
        jax.jit(mapped)(params, tx.init(params)),
        scan_apply_gradients(tx, sample_normal(16, 512), sample_normal(1, 16, 512)),
    )
