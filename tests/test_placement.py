"""A step preserves shardings and memory kinds: ZeRO-1 and offloading."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, assert_same_bits, sample_normal
from jax.sharding import AxisType
from test_sharding import assert_same_shardings

import optax_biascorr as bc

pytestmark = pytest.mark.lenient
INT8 = {"mu_dtype": "int8", "nu_dtype": "int8"}
PARAMS = {"w": sample_normal(64, 128), "half": sample_normal(16, dtype=jnp.bfloat16)}
OPTIMIZERS = {
    "averaged": bc.guard(optax.chain(bc.adamw(0.1, lazy="row"), bc.average_params(0.9)), 1.0),
    "window": bc.accumulate(bc.guard(bc.adamw(0.1, **INT8)), 2),
    "Optax's": bc.accumulate(optax.adamw(0.1), 2),
}


def create_mesh(kind, devices=8):
    return jax.make_mesh((devices,), ("x",), (kind,), devices=jax.devices()[:devices])


def place_on_mesh(tree, mesh, is_split=False, memory="device"):
    def shard_leaf(leaf):
        spec = jax.P("x") if is_split and leaf.ndim and len(leaf) % 8 == 0 else jax.P()
        return jax.device_put(leaf, jax.NamedSharding(mesh, spec, memory_kind=memory))

    return jax.tree.map(shard_leaf, tree)


def take_step(tx, params, state):
    return bc.apply_gradients(tx, params, state, params)


def take_two_steps(step, start):
    return jax.block_until_ready(step(*jax.block_until_ready(step(*start))))


@functools.cache
def compute_expected(name):
    tx = OPTIMIZERS[name]
    return take_two_steps(jax.jit(functools.partial(take_step, tx)), (PARAMS, tx.init(PARAMS)))


def assert_placement_preserved(result, start):
    assert_same_shardings(result, start)
    kinds = (jax.tree.map(lambda x: x.sharding.memory_kind, tree) for tree in (result, start))
    assert next(kinds) == next(kinds)


@pytest.mark.parametrize("variant_name", ["explicit", "automatic", "no jit"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_zero_1_preserves_shardings(name, variant_name):
    tx, mesh = (
        OPTIMIZERS[name],
        create_mesh(AxisType.Explicit if variant_name == "explicit" else AxisType.Auto),
    )
    start = place_on_mesh(PARAMS, mesh), place_on_mesh(tx.init(PARAMS), mesh, is_split=True)
    step, leaf_shardings = (
        functools.partial(take_step, tx),
        jax.tree.map(lambda x: x.sharding, start),
    )
    step = {
        "explicit": jax.jit(step),
        "automatic": jax.jit(step, out_shardings=leaf_shardings),
    }.get(variant_name, step)
    with jax.set_mesh(mesh):
        result = take_two_steps(step, start)
    assert_placement_preserved(result, start)
    assert_close(result[0], compute_expected(name)[0], atol=2e-6)


def test_scales_and_row_factors_may_stay_replicated():
    tx, mesh = bc.guard(bc.radam(0.1, lazy="row", **INT8)), create_mesh(AxisType.Explicit)
    state = jax.tree.map(lambda x: place_on_mesh(x, mesh, x.shape == (64, 128)), tx.init(PARAMS))
    step, start = jax.jit(functools.partial(take_step, tx)), (place_on_mesh(PARAMS, mesh), state)
    result = take_two_steps(step, start)
    assert_placement_preserved(result, start)
    assert_close(result[0], take_two_steps(step, (PARAMS, tx.init(PARAMS)))[0])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_zero_1_follows_flaxs_optimizer_sharding(kind):
    from flax import nnx

    from optax_biascorr.flax import Optimizer

    with jax.set_mesh(create_mesh(kind)):
        names = {"out_sharding": (None, None), "optimizer_sharding": ("x", None)}
        model = nnx.Linear(64, 128, use_bias=False, kernel_metadata=names, rngs=nnx.Rngs(0))
        optimizer = Optimizer(
            model, bc.accumulate(bc.adamw(0.1, lazy="row", **INT8), 2), wrt=nnx.Param
        )
        start = jax.tree.map(jnp.copy, nnx.state((model, optimizer)))
        train = nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.state(model)))
        for _ in range(2):
            train(model, optimizer)
    assert_same_shardings(nnx.state((model, optimizer)), start)
    mu = optimizer.opt_state.inner_state[0].mu
    assert [x.addressable_shards[0].data.shape for x in jax.tree.leaves(mu)] == [(8, 128), (8, 2)]
    assert bc.step_count(optimizer) == 1


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("names", [("x", None), (None, "x")])
def test_eval_shape_and_init_agree_on_scales_and_row_factors(names, kind):
    from flax import nnx

    from optax_biascorr.flax import Optimizer

    def create_initial_job():
        metadata = {"out_sharding": names}
        model = nnx.Linear(64, 512, kernel_metadata=metadata, use_bias=False, rngs=nnx.Rngs(0))
        return Optimizer(model, bc.radam(0.1, lazy="row", **INT8), wrt=nnx.Param)

    with jax.set_mesh(create_mesh(kind)):
        states = [
            jax.tree.leaves(nnx.state(x).opt_state)
            for x in (create_initial_job(), nnx.eval_shape(create_initial_job))
        ]
    for real, abstract in zip(*states, strict=True):
        assert real.sharding.shard_shape(real.shape) == abstract.sharding.shard_shape(real.shape)
    assert sum(not x.sharding.is_fully_replicated for x in states[0]) == (6 if names[0] else 4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_partitioned_zero_1_job_is_restored_into_its_abstract_form(kind):
    from flax import nnx

    from optax_biascorr.flax import Optimizer

    def create_initial_job():
        names = {"out_sharding": (None, None), "optimizer_sharding": ("x", None)}
        model = nnx.Linear(64, 128, kernel_metadata=names, rngs=nnx.Rngs(0))
        groups = {"muon": bc.muon(0.1, mu_dtype="int8"), "adamw": bc.adamw(0.1)}
        tx = optax.partition(groups, lambda p: jax.tree.map(lambda x: [*groups][-x.ndim], p))
        return model, Optimizer(model, tx, wrt=nnx.Param)

    with jax.set_mesh(create_mesh(kind)):
        job = create_initial_job()
        nnx.jit(lambda model, optimizer: optimizer.update(model, model))(*job)
        bc.Checkpointer("run").save(1, job)
        restored = bc.Checkpointer("run").restore(nnx.eval_shape(create_initial_job)).tree
    assert_same_shardings(nnx.state(restored), nnx.state(job))
    assert_close(nnx.state(restored), nnx.state(job))


@pytest.mark.parametrize(("devices", "compile_"), [(1, jax.jit), (8, jax.jit), (1, lambda f: f)])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_offloaded_state_stays_in_host_memory(name, devices, compile_):
    tx, mesh = OPTIMIZERS[name], create_mesh(AxisType.Explicit, devices)
    start = place_on_mesh(PARAMS, mesh), place_on_mesh(tx.init(PARAMS), mesh, True, "pinned_host")
    result = take_two_steps(compile_(functools.partial(take_step, tx)), start)
    assert_placement_preserved(result, start)
    assert_close(result[0], compute_expected(name)[0], atol=2e-6)


@pytest.mark.parametrize("devices", [1, 8])
@pytest.mark.parametrize("name", ["averaged", "window"])
def test_the_state_tools_accept_offloaded_state(name, devices):
    mesh, (params, plain) = create_mesh(AxisType.Auto, devices), compute_expected(name)
    state = place_on_mesh(plain, mesh, True, "pinned_host")
    rows = {"w": np.arange(64)[::-1], "half": None}
    for tool in (bc.reset, lambda s: bc.transfer(s, s), lambda s: bc.reindex(s, rows)):
        assert_close(tool(state), tool(plain))
        assert_placement_preserved(tool(state), state)
    assert_close(bc.diagnostics(state), bc.diagnostics(plain))
    if name == "averaged":
        average = bc.averaged_params(state, place_on_mesh(params, mesh))
        assert_close(average, bc.averaged_params(plain, params))
        assert_placement_preserved(average, place_on_mesh(params, mesh))


@pytest.mark.parametrize("has_mesh", [False, True])
def test_offloaded_state_is_restored_into_host_memory_from_its_abstract_form(has_mesh):
    def create_state():
        params = jnp.ones((1024, 128), out_sharding=jax.P("x") if has_mesh else None)
        state = bc.adam(0.1, mu_dtype="int8").init(params)
        return params, jax.device_put(state, jax.memory.Space.Host)

    with jax.set_mesh(jax.make_mesh((8,), ("x",)) if has_mesh else None):
        expected = create_state()
        bc.Checkpointer("run").save(1, expected)
        actual = bc.Checkpointer("run").restore(jax.eval_shape(create_state)).tree
    assert_same_bits(actual, expected)
    assert actual[0].sharding.memory_kind == "device"
    assert {leaf.sharding.memory_kind for leaf in jax.tree.leaves(actual[1])} == {"pinned_host"}
    assert len(actual[1][0].nu.sharding.device_set) == (8 if has_mesh else 1)


@pytest.mark.parametrize("device_count", [1, 4])
def test_an_offloaded_state_is_donated_during_its_background_save(device_count):
    mesh = jax.sharding.Mesh(jax.devices()[:device_count], "x")
    host = jax.NamedSharding(mesh, jax.P("x"), memory_kind="pinned_host")
    expected = np.arange(2**20, dtype=np.float32)
    array = jax.device_put(expected.copy(), host, may_alias=False)
    negate = jax.jit(
        lambda x: -jax.device_put(x, jax.memory.Space.Device), donate_argnums=0, out_shardings=host
    )
    with bc.Checkpointer("run") as checkpoints:
        checkpoints.save(1, [array])
        result = negate(array)
    assert array.is_deleted()
    assert_same_bits(checkpoints.restore([result]).tree, [expected])


@pytest.mark.parametrize("lazy", [None, "row"])
def test_init_of_offloaded_params_offloads_quantized_moments(lazy):
    params, tx = (
        jnp.ones((64, 128), jnp.bfloat16),
        bc.adam(0.1, mu_dtype="int8", nu_dtype="int8", lazy=lazy),
    )
    state = tx.init(jax.device_put(params, params.sharding.with_memory_kind("pinned_host")))
    assert {x.sharding.memory_kind for x in jax.tree.leaves((state[0].mu, state[0].nu))} == {
        "pinned_host"
    }
    assert_same_bits(state, tx.init(params))


def test_the_outputs_of_a_compiled_init_are_a_template_for_restore():
    params, tx = jnp.ones(3), bc.adam(0.1)
    bc.Checkpointer("run").save(1, tx.init(params))
    like = jax.jit(tx.init).lower(params).compile().out_info
    assert_same_bits(bc.Checkpointer("run").restore(like).tree, tx.init(params))
