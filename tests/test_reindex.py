"""Growing, pruning and permuting slices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from helpers import assert_close, assert_same_bits, index_tree, sample_normal, scan_updates
from jax.sharding import AxisType

import optax_biascorr as bc


def create_wrapped_optimizer(lazy="row"):
    total = bc.stateful_stage(
        ["sum"], lambda k, m: {"sum": optax.tree.add(k["sum"], m.mu)}, lambda k, m: m
    )
    stages = [bc.track_moments(b2=0.9, lazy=lazy), bc.correct_bias(), bc.track_max(), total]
    stages += [bc.scale_by_rectified_moments(lazy=lazy), optax.trace(0.5), bc.average_params(0.9)]
    return bc.accumulate(bc.guard(optax.chain(*stages)), 2)


TABLE = {
    "table": sample_normal(21, 4, 3).at[:8, 1].set(0).at[:14, 2].set(0),
    "bias": sample_normal(21, 3),
}


@pytest.mark.lenient
@pytest.mark.parametrize("compile_", [jax.jit, lambda f: f])
@pytest.mark.parametrize("rows", [[2, 0, 3, 1], [3, 1], [1, 1, 2, 0, 0], [2]], ids=str)
def test_reindexed_state_equals_that_of_a_run_on_those_rows(rows, compile_):
    tx, picked = create_wrapped_optimizer(), TABLE | {"table": TABLE["table"][:, np.array(rows)]}
    state = scan_updates(tx, index_tree(TABLE, -1), TABLE)[2]
    indices = {"table": jnp.array(rows) if compile_ is jax.jit else rows, "bias": None}
    moved, expected = (
        compile_(bc.reindex)(state, indices),
        scan_updates(tx, index_tree(picked, -1), picked)[2],
    )
    assert_close(*(optax.tree.set(s, grad_norm=0) for s in (moved, expected)))


@pytest.mark.lenient
@pytest.mark.parametrize("old_rows", [1, 4])
def test_new_rows_of_a_table_update_as_after_init(old_rows):
    tx = bc.accumulate(optax.chain(bc.adam(1.0, lazy="row"), bc.average_params(0.9)), 2)
    state = scan_updates(tx, jnp.zeros((old_rows, 3)), jnp.ones((201, old_rows, 3)))[2]
    grown = jnp.full((old_rows + 2, 3), 5.0)
    with pytest.raises(ValueError, match="reindex"):
        tx.update(grown, state, grown)
    state = bc.reindex(state, np.r_[:old_rows, -1, -1])
    updates, params, state = scan_updates(tx, grown, jnp.ones((1, old_rows + 2, 3)), state)
    assert_close(updates, -1)
    assert_close(bc.averaged_params(state, params)[old_rows:], 4)


@pytest.mark.lenient
def test_a_hidden_layer_is_pruned_along_an_axis_for_each_leaf_in_nnx():
    from flax import nnx

    def create_sized_job(width):
        model = nnx.Sequential(
            *(nnx.Linear(*s, rngs=nnx.Rngs(0)) for s in [(2, width), (width, 2)])
        )
        tx = optax.chain(bc.adam(1.0, lazy=(-1,)), optax.ema(0.5))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
        return nnx.state((model, optimizer))

    retained = np.array([0, 2])
    indices = {"layers": [retained, {"kernel": retained, "bias": None}]}
    moved = bc.reindex(create_sized_job(3), indices, axis={"layers": [-1, 0]})
    assert_same_bits(moved[1], create_sized_job(2)[1])
    assert_same_bits(moved[0], create_sized_job(3)[0])


def test_the_params_of_a_train_state_are_unchanged():
    state = TrainState.create(apply_fn=None, params={"w": sample_normal(3, 2)}, tx=bc.adam(1.0))
    assert_same_bits(bc.reindex(state, {"w": [2, 1, 0]}).params, state.params)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_shardings_are_preserved(kind):
    rows = jax.NamedSharding(jax.make_mesh((2,), ("x",), (kind,)), jax.P("x"))
    tx, tables = create_wrapped_optimizer(), [jnp.ones((n, 3), device=rows) for n in (4, 6)]
    moved = bc.reindex(tx.init(tables[0]), [3, 2, 1, 0, -1, -1])
    for a, b in zip(*map(jax.tree.leaves, (moved, tx.init(tables[1]))), strict=True):
        assert a.shape == b.shape and a.sharding.is_equivalent_to(b.sharding, a.ndim)


@pytest.mark.parametrize(
    ("tx", "indices", "message"),
    [
        (bc.adam(1.0), {"w": [0, 4]}, r"4 for \['w'\], which has 4 slices"),
        (bc.adam(1.0), {"w": [-2]}, r"-2 for \['w'\]"),
        (bc.adam(1.0), {"w": np.ones(4, bool)}, "flatnonzero"),
        (bc.adam(1.0), {"w": None, "v": [0]}, r"has \['v'\], but the params"),
        (bc.adam(1.0, lazy="leaf"), {"w": [0, -1]}, r"\['w'\].*lazy=\(0,\)"),
        (bc.adam(1.0, lazy=(1,)), {"w": [0, -1]}, r"lazy=\(0, 1\)"),
        (optax.adam(1.0), {"w": [0, -1]}, "share their bias-correction factors"),
        (optax.adafactor(1.0, 1), {"w": [0, 1]}, "unknown layout"),
    ],
)
def test_an_invalid_reindex_raises(tx, indices, message):
    with pytest.raises(ValueError, match=message):
        bc.reindex(tx.init({"w": jnp.ones((4, 3))}), indices)


def test_an_invalid_traced_index_gives_nan():
    state = jax.jit(bc.reindex)(bc.adam(1.0).init(jnp.ones((2, 1))), jnp.array([1, 2, -1, -2]))
    assert np.isnan(state[0].mu).ravel().tolist() == [False, True, True, True]


def test_an_empty_sharded_leaf_stays_on_its_devices():
    rows = jax.NamedSharding(jax.make_mesh((2,), ("x",), (AxisType.Explicit,)), jax.P("x"))
    state = bc.adam(1.0, lazy="row").init(jax.device_put(np.zeros((4, 0), np.float32), rows))
    bc.Checkpointer("run").save(1, state)
    restored = bc.Checkpointer("run").restore(state).tree
    for result in (state, bc.reset(state), bc.reindex(state, np.r_[:4, -1, -1]), restored):
        assert all(leaf.sharding.device_set == rows.device_set for leaf in jax.tree.leaves(result))
