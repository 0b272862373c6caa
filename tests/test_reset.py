"""``reset``: zeroing moments and their bias-correction factors."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    assert_close,
    assert_same_bits,
    compute_updates,
    create_small_tree,
    index_tree,
    sample_normal,
    scan_updates,
)

import optax_biascorr as bc

PARAMS, GRADIENTS = create_small_tree(), create_small_tree(6, seed=1)


def test_reset_reaches_through_wrappers_and_partitions_and_keeps_other_state():
    groups = {"x": bc.adam(optax.linear_schedule(1, 0, 9)), "y": bc.adam(0.1)}
    tx = bc.accumulate(bc.guard(optax.partition(groups, {"b": "x", "w": "y"})), 4)
    state = scan_updates(tx, PARAMS, GRADIENTS)[2]
    where = {"b": jnp.array(True), "w": False}
    after = jax.jit(lambda state: bc.reset(state, where))(state)
    changed = [
        jax.tree_util.keystr(path, simple=True, separator="/").partition("x/inner_state/0/")[2]
        for (path, a), b in zip(
            jax.tree.leaves_with_path(state), jax.tree.leaves(after), strict=True
        )
        if not np.array_equal(a, b) and not b.any()
    ]
    assert changed == ["mu/b", "nu/b", "moment_weights"]
    assert (
        sum(map(np.array_equal, *map(jax.tree.leaves, (state, after))))
        == len(jax.tree.leaves(state)) - 3
    )


def partition_with(baseline):
    return optax.partition(
        {"biascorr": bc.adam(0.1), "optax": baseline}, {"b": "biascorr", "w": "optax"}
    )


@pytest.mark.lenient
@pytest.mark.parametrize(
    "where", [{"b": False, "w": True}, lambda params: jax.tree.map(lambda x: x.ndim > 1, params)]
)
@pytest.mark.parametrize(
    "tx",
    [
        partition_with(optax.sgd(0.1, 0.9)),
        partition_with(optax.lion(0.1)),
        partition_with(optax.contrib.muon(0.1, nesterov=False)),
        optax.chain(bc.adam(0.1, lazy="leaf"), optax.trace(0.9)),
    ],
)
def test_reset_zeroes_optaxs_momentum_too(tx, where):
    state = scan_updates(tx, PARAMS, GRADIENTS)[2]
    after = compute_updates(tx, GRADIENTS, jax.jit(lambda state: bc.reset(state, where))(state))
    assert_close(after["w"], compute_updates(tx, GRADIENTS)["w"], atol=1e-5)
    assert_same_bits(after["b"], compute_updates(tx, GRADIENTS, state)["b"])


@pytest.mark.parametrize("baseline", [optax.adam, optax.adabelief, optax.adagrad, optax.adafactor])
def test_reset_raises_for_state_with_no_known_initial_value(baseline):
    state = partition_with(baseline(0.1)).init(PARAMS)
    for where in (None, {"b": False, "w": True}):
        with pytest.raises(ValueError, match=r"Cannot reset parameter \['w'\]"):
            bc.reset(state, where)
    assert_same_bits(bc.reset(state, {"b": True, "w": False}), state)


def test_reset_keeps_the_param_copy_of_schedule_free():
    state = optax.contrib.schedule_free(bc.adam(0.1), 0.1).init(PARAMS)
    assert_same_bits(bc.reset(state), state)


def test_reset_accepts_row_masks_and_a_function():
    tx = bc.radam(0.1, lazy="row")
    state = scan_updates(tx, PARAMS, GRADIENTS)[2]
    rows = np.array([True, False, False, True])
    after = bc.reset(state, lambda params: {"b": False, "w": rows})
    initial, continued = (compute_updates(tx, GRADIENTS, s)["w"] for s in (None, state))
    assert_same_bits(
        compute_updates(tx, GRADIENTS, after)["w"],
        jnp.where(rows[None, :, None], initial, continued),
    )


@pytest.mark.lenient
@pytest.mark.parametrize("as_nnx_state", [False, True])
def test_reset_accepts_nnx_state(as_nnx_state):
    from flax import nnx

    view = nnx.state if as_nnx_state else lambda optimizer: optimizer.opt_state
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, bc.guard(bc.adam(1.0, lazy="leaf")), wrt=nnx.Param)
    ones = jax.tree.map(jnp.ones_like, nnx.state(model))
    optimizer.update(model, ones)
    state = bc.reset(view(optimizer), {"bias": True, "kernel": False})
    nnx.update(optimizer if view is nnx.state else optimizer.opt_state, nnx.state(state))
    updates = optimizer.update(model, jax.tree.map(jnp.negative, ones))
    assert_close([updates["bias"], updates["kernel"]], [1, 1 / 19])


@pytest.mark.parametrize(
    ("lazy", "where", "message"),
    [
        (None, {"b": True, "w": False}, 'lazy="leaf"'),
        ("leaf", {"b": True, "w": np.ones(4, bool)}, 'lazy="row"'),
        ("leaf", {"b": True}, r"has no entry for .*\['w'\]"),
        ("leaf", {"b": False, "w": False, "v": True}, r"selects \['v'\]"),
        ("leaf", {"b": "yes", "w": False}, r"\['b'\].* needs a boolean"),
    ],
)
def test_an_invalid_where_raises(lazy, where, message):
    with pytest.raises(ValueError, match=message):
        bc.reset(bc.adam(1.0, lazy=lazy).init(PARAMS), where)


LAYER = {
    "kernel": sample_normal(20, 3, 3),
    "bias": sample_normal(20, 3, seed=1),
    "scale": sample_normal(20, seed=2),
}


@pytest.mark.parametrize("create_optimizer", [bc.adam, bc.amsgrad, bc.radam])
def test_a_reset_neuron_updates_as_after_init_and_others_are_unchanged(create_optimizer):
    tx, dormant = create_optimizer(1.0, b2=0.9, lazy=(-1,)), jnp.array([False, True, False])
    state = scan_updates(tx, index_tree(LAYER, 0), LAYER)[2]
    after = jax.jit(bc.reset)(state, {"kernel": dormant, "bias": dormant, "scale": False})
    initial, continued, actual = (compute_updates(tx, LAYER, s) for s in (None, state, after))
    for name in ("kernel", "bias"):
        assert_same_bits(
            actual[name], jnp.asarray(np.where(dormant, initial[name], continued[name]))
        )
    assert_same_bits(actual["scale"], continued["scale"])


@pytest.mark.parametrize(
    ("lazy", "shape", "message"),
    [
        ("row", (3,), r"first axis or the last.*\(3, 1\)"),
        ("row", (1, 3), r"lazy=\(0, 1\)"),
        ("leaf", (3,), r"lazy=\(1,\)"),
        ((-1,), (3, 3), r"axes \(0,\) share"),
        ((-1,), (2,), "does not broadcast"),
    ],
)
def test_a_mask_that_is_ambiguous_or_splits_an_update_group_raises(lazy, shape, message):
    with pytest.raises(ValueError, match=rf"\['w'\].*{message}"):
        bc.reset(bc.adam(1.0, lazy=lazy).init({"w": jnp.ones((3, 3))}), np.ones(shape, bool))
