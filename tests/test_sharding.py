"""Eight devices, and two processes."""

import functools
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import two_hosts
from helpers import (
    BF16_MOMENTS,
    assert_close,
    assert_same_bits,
    run_python,
    sample_normal,
    take_optax_step,
)
from jax.sharding import AxisType

import optax_biascorr as bc
from optax_biascorr._checkpoints import checksum, snapshot

SPECS = {"rows": jax.P("x"), "both": jax.P("x", "y"), "half": jax.P("x"), "whole": jax.P()}
OPTIMIZERS = {
    "adamw": bc.adamw(optax.constant_schedule(0.1)),
    "bf16 moments": bc.nadam(0.1, mu_dtype=jnp.bfloat16),
    "amsgrad by leaf": bc.amsgrad(0.1, lazy="leaf"),
    "by column": bc.adamw(0.1, lazy=(-1,)),
    "radam by row": bc.radam(0.1, lazy="row"),
    "recipe": bc.accumulate(bc.guard(bc.adamw(0.1, lazy="row"), 1.0, spike=6), 2),
}


def make_mesh(kind=AxisType.Auto, shape=(4, 2)):
    devices = jax.devices("cpu")[: np.prod(shape)]
    return jax.make_mesh(shape, ("x", "y"), (kind, kind), devices=devices)


def create_tree(seed):
    leaves = {name: sample_normal(8, 4, seed=seed) for name in SPECS}
    return leaves | {"half": sample_normal(64, seed=seed, dtype=jnp.bfloat16)}


def create_gradient(seed):
    """Zero on only some shards, so that the shards must agree on the update mask."""
    rows, columns = np.indices((8, 4))
    both = np.where((rows < seed) & (columns >= 2), sample_normal(8, 4, seed=seed), 0)
    return create_tree(seed) | {"both": jax.device_put(both)}


def place_on_mesh(leaves, mesh, specs=SPECS):
    return {k: jax.device_put(x, jax.NamedSharding(mesh, specs[k])) for k, x in leaves.items()}


def assert_same_shardings(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim), (a.shape, a.sharding, b.sharding)


def take_whole_step(tx, params, state, gradient):
    return bc.apply_gradients(tx, gradient, state, params)


def run_training(take_step, params, state, shard_gradients=lambda x: x):
    for seed in range(1, 5):
        params, state = jax.block_until_ready(
            take_step(params, state, shard_gradients(create_gradient(seed)))
        )
    return params, state


@functools.cache
def train_on_one_device(name, step):
    tx = OPTIMIZERS[name]
    return run_training(
        jax.jit(functools.partial(step, tx)), create_tree(0), tx.init(create_tree(0))
    )


def train_in_shard_map(tx, mesh, state, step=take_optax_step):
    specs = jax.tree.map(lambda leaf: leaf.sharding.spec, state)
    return jax.shard_map(
        functools.partial(step, tx),
        mesh=mesh,
        in_specs=(SPECS, specs, SPECS),
        out_specs=(SPECS, specs),
    )


@pytest.mark.parametrize("mode", ["automatic", "explicit", "shard_map"])
@pytest.mark.parametrize(
    ("name", "step"), [*((n, take_optax_step) for n in OPTIMIZERS), ("recipe", take_whole_step)]
)
def test_state_is_sharded_like_params_and_results_equal_one_devices(name, step, mode):
    tx, mesh = (
        OPTIMIZERS[name],
        make_mesh(AxisType.Auto if mode == "automatic" else AxisType.Explicit),
    )
    expected = train_on_one_device(name, step)
    summary = bc.diagnostics(expected[1])
    params = place_on_mesh(create_tree(0), mesh)
    with jax.set_mesh(mesh if mode == "explicit" else None):
        state = tx.init(params)
        assert_same_shardings(
            [optax.tree.get(state, "mu"), optax.tree.get(state, "nu")], [params] * 2
        )
        assert_same_shardings(jax.jit(tx.init)(params), state)
        take_step = (
            train_in_shard_map(tx, mesh, state, step)
            if mode == "shard_map"
            else functools.partial(step, tx)
        )
        result = run_training(jax.jit(take_step), params, state, lambda g: place_on_mesh(g, mesh))
        assert_same_shardings(result, (params, state))
        assert_same_shardings(bc.reset(result[1]), state)
        assert_same_shardings(bc.transfer(expected[1], state), state)
        assert_close(bc.diagnostics(result[1]), summary)
    if mode == "shard_map" and name == "bf16 moments":
        # In shard_map, only a leaf split along its first axis has the noise of one device.
        assert_close(result[0]["both"], expected[0]["both"], atol=0.01)
        result, expected = ({**r[0], "both": 0} for r in (result, expected))
    assert_close(result, expected)


def test_state_starts_on_the_one_device_of_its_params():
    params = jax.device_put(create_tree(0), jax.devices("cpu")[3])
    assert {leaf.device.id for leaf in jax.tree.leaves(OPTIMIZERS["recipe"].init(params))} == {3}


def test_init_inside_shard_map_varies_like_the_params():
    def init_in_shard_map(params):
        state = bc.adam(1.0).init(params)
        assert jax.typeof(state[0].nu) == jax.typeof(params)
        return take_optax_step(bc.adam(1.0), params, state, params)[0]

    mapped = jax.shard_map(
        init_in_shard_map, mesh=make_mesh(), in_specs=jax.P("x"), out_specs=jax.P("x")
    )
    assert_close(jax.jit(mapped)(np.full(8, 3.0)), 2)


@pytest.mark.parametrize("spec", [jax.P(), jax.P("x"), jax.P(None, "x"), jax.P("y", "x")])
def test_rounding_noise_is_the_same_for_any_sharding_and_on_every_replica(spec):
    tx, ones = bc.adam(1e-3, **BF16_MOMENTS), jnp.ones((16, 16), jnp.bfloat16)
    take_step = jax.jit(lambda params: take_optax_step(tx, params, tx.init(params), params)[0])
    expected = np.asarray(take_step(ones))
    for shard in take_step(
        jax.device_put(ones, jax.NamedSharding(make_mesh(), spec))
    ).addressable_shards:
        assert_same_bits(shard.data, expected[shard.index])


def test_a_nan_on_one_shard_makes_every_shard_skip():
    tx, mesh = bc.guard(bc.adam(0.1)), make_mesh()
    params = place_on_mesh(create_tree(0), mesh)
    bad = place_on_mesh(create_tree(1) | {"both": sample_normal(8, 4).at[7, 3].set(jnp.nan)}, mesh)
    state = tx.init(params)
    assert_same_bits(jax.jit(train_in_shard_map(tx, mesh, state))(params, state, bad)[0], params)


def test_replicas_in_pmap_agree_after_pmean():
    tx = bc.guard(bc.adam(0.1))

    @functools.partial(jax.pmap, axis_name="batch", backend="cpu")
    def step_replica(gradient):
        return tx.update(jax.lax.pmean(gradient, "batch"), tx.init(gradient))[1].total_skips

    np.testing.assert_array_equal(step_replica(np.float32([1] * 7 + [np.nan])), 1)


@pytest.mark.parametrize("guarded", [False, True])
def test_a_step_has_the_expected_collectives(guarded):
    tx = bc.guard(bc.adamw(0.1), 1.0) if guarded else bc.adamw(0.1)
    params = place_on_mesh(create_tree(0), make_mesh())
    text = (
        jax.jit(functools.partial(take_optax_step, tx))
        .lower(params, tx.init(params), params)
        .compile()
        .as_text()
    )
    results = re.findall(
        r"= (.*) (?:all-\w+|all-to-all|reduce-scatter|collective-\w+)(?:-start)?\(", text
    )
    assert bool(results) == guarded
    assert {shape for result in results for shape in re.findall(r"\[.*?\]", result)} <= {"[]"}


@pytest.mark.parametrize("size", [4, 2**14], ids=["whole", "by shards"])
def test_a_checkpoint_restores_onto_other_devices(size):
    def create_sharded_job(seed, mesh=None, spec=None):
        sharding = mesh and jax.NamedSharding(mesh, spec)
        params = jax.device_put(sample_normal(8, size, seed=seed), sharding)
        keys = jax.random.split(jax.random.key(seed), (8, size))
        return params, OPTIMIZERS["recipe"].init(params), jax.device_put(keys, sharding)

    saved = create_sharded_job(1, make_mesh(AxisType.Explicit), jax.P("x", "y"))
    bc.Checkpointer("run").save(1, saved)
    for like in (
        create_sharded_job(2, make_mesh(shape=(2, 1)), jax.P(None, "x")),
        create_sharded_job(2),
    ):
        restored = bc.Checkpointer("run").restore(like).tree
        assert_same_bits(restored, saved)
        assert_same_shardings(restored, like)
    assert_same_bits(
        bc.Checkpointer("run").restore(jax.eval_shape(lambda: create_sharded_job(2))).tree, saved
    )


def test_a_like_from_eval_shape_uses_the_current_mesh():
    def create_sharded_job():
        params = jnp.ones((8, 2**12), out_sharding=jax.P("x"))
        return params, OPTIMIZERS["adamw"].init(params)

    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        bc.Checkpointer("run").save(1, create_sharded_job())
        restored = bc.Checkpointer("run").restore(jax.eval_shape(create_sharded_job)).tree
        assert_same_bits(restored, create_sharded_job())
        assert_same_shardings([restored[0], restored[1][0].mu], [create_sharded_job()[0]] * 2)


def test_an_invalid_sharding_is_not_reported_as_corrupt():
    state = bc.adam(1.0).init(jnp.ones(2**15 + 1))
    bc.Checkpointer("run").save(1, state)
    uneven = jax.ShapeDtypeStruct(
        (2**15 + 1,), jnp.float32, sharding=jax.NamedSharding(make_mesh(), jax.P("x"))
    )
    with pytest.raises(ValueError, match="is intact, but"):
        bc.Checkpointer("run").restore((state[0]._replace(mu=uneven), *state[1:]))


def test_one_process_resumes_what_two_have_trained():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda index: run_python(two_hosts.__file__, address, index), range(2)))
    initial = two_hosts.create_job(None)
    count, (current_state, local), _ = bc.Checkpointer("run").restore((initial, jnp.int32(0)))
    assert (count, local) == (5, 7)
    assert_close(two_hosts.run_steps(current_state, 5), two_hosts.run_steps(initial, 10))


MANY_LEAVES = """
import jax, numpy as np, optax_biascorr as bc
columns = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P(None, "x"))
shapes = [(8, 8)] * 100 + [(16, 4160)] * 60
params = [jax.device_put(np.full(s, n, np.float32), columns) for n, s in enumerate(shapes)]
states = [bc.scale_by_adam(lazy=lazy).init(params) for lazy in ("row", (1,))]
tree = params, states[1][0].moment_weights
for step in range(3):
    bc.Checkpointer("run").save(step, tree)
    tree = bc.Checkpointer("run").restore(tree).tree
    print(bc.diagnostics(states[1])["step"], np.asarray(tree[0][-1]).mean())
"""


def test_many_sharded_leaves_do_not_deadlock():
    assert run_python("-c", MANY_LEAVES).split() == ["0", "159.0"] * 3


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("on_an_accelerator", [False, True])
def test_leaves_outside_the_current_mesh_are_saved_and_restored(
    kind, on_an_accelerator, monkeypatch
):
    if on_an_accelerator:
        for module in (checksum, snapshot):
            monkeypatch.setattr(module, "is_on_host", lambda x: not isinstance(x, jax.Array))
        monkeypatch.setattr(checksum, "_MAX_SMALL_SIZE", 0)
    alone = [
        sample_normal(8),
        jax.random.key(1),
        jnp.ones(4, "uint4"),
        OPTIMIZERS["adamw"].init(sample_normal(8)),
    ]
    job = jax.device_put(alone, jax.devices()[3]), place_on_mesh(create_tree(0), make_mesh(kind))
    with jax.set_mesh(make_mesh(kind)), bc.Checkpointer("run") as checkpoints:
        checkpoints.save(1, job)
        restored = checkpoints.restore(job).tree
    assert_same_bits(restored, job)
    assert_same_shardings(restored, job)
