"""The state tools match by name and schema, in any container, and raise on ambiguity."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, serialization, struct
from flax.training.train_state import TrainState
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

pytestmark = pytest.mark.lenient
PARAMS, EARLIER, LATER = (
    create_small_tree(),
    create_small_tree(12, seed=1),
    create_small_tree(8, seed=2),
)
BETAS = {"b1": 0.9, "b2": 0.999}


def round_trip_msgpack(tree):
    return serialization.msgpack_restore(serialization.to_bytes(jax.device_get(tree)))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: {"layers": x},
        lambda x: x,
        lambda x: [{"w": linen.Partitioned(w, ("a",))} for w in x],
    ],
    ids=["in a dict", "at the root", "boxed"],
)
def test_twelve_layers_match_after_msgpack_sorts_them_as_text(wrap):
    tx = optax.chain(bc.radam(0.1, lazy="leaf"), optax.ema(0.9))
    gradients = wrap([sample_normal(12, 2, seed=n).at[:n].set(0) for n in range(12)])
    _, params, state = scan_updates(tx, index_tree(gradients, -1), gradients)
    statistics = [{"mean": sample_normal(2, seed=n)} for n in range(12)]
    job = TrainState(step=12, apply_fn=None, params=params, tx=tx, opt_state=state), statistics
    like = jax.tree.map(jnp.zeros_like, job)
    assert_close(bc.transfer(round_trip_msgpack(job), like), job, atol=1e-9)


def test_other_state_matches_its_parameter_in_a_longer_list():
    tx, params = optax.chain(bc.adam(0.1, lazy="leaf"), optax.trace(0.5)), [sample_normal(2)]
    state = tx.update(params, tx.init(params))[1]
    moved = bc.transfer(state, bc.guard(tx).init([*params, sample_normal(2)]))
    assert_same_bits(moved.inner_state[1].trace, [state[1].trace[0], jnp.zeros(2)])


def test_two_stages_of_one_type_are_not_confused():
    stages = [bc.adam(0.1), optax.trace(0.5), optax.trace(0.9)]
    state = scan_updates(optax.chain(*stages), PARAMS, EARLIER)[2]
    assert_close(bc.transfer(state, bc.guard(optax.chain(*stages)).init(PARAMS)).inner_state, state)
    with pytest.warns(UserWarning, match="trace"):
        bc.transfer(state, optax.chain(optax.identity(), *stages).init(PARAMS))


@pytest.mark.parametrize("loader", ["checkpoint", "transfer"])
@pytest.mark.parametrize("create_optimizer", [bc.adam, functools.partial(bc.radam, b2=0.9)])
def test_fields_of_the_model_may_be_reordered(create_optimizer, loader):
    before, after = (collections.namedtuple("Model", fields) for fields in ("a b", "b a"))
    tx, ones = create_optimizer(1.0, lazy="leaf"), jnp.ones((50, 2))
    state = scan_updates(tx, before(ones[0], ones[0]), before(a=ones, b=ones.at[:48].set(0)))[2]
    like = tx.init(after(ones[0], ones[0]))
    if loader == "checkpoint":
        bc.Checkpointer("run").save(1, state)
    moved = (
        bc.transfer(state, like)
        if loader == "transfer"
        else bc.Checkpointer("run").restore(like)[1]
    )
    expected = compute_updates(tx, before(ones, ones), state)
    assert_close(compute_updates(tx, after(ones, ones), moved)._asdict(), expected._asdict())


def test_names_with_separators_keep_their_own_factors():
    ones = jnp.ones((3, 2))
    gradients = {"a.b": ones, "a": {"b": ones.at[0].set(0)}, "a/b@0": ones.at[:2].set(0), "": ones}
    assert_close(
        jax.tree.leaves(index_tree(compute_updates(bc.adam(1.0, lazy="leaf"), gradients), 2)),
        [-1] * 4,
    )


def test_ambiguous_paths_train_but_raise_when_matched():
    params = collections.OrderedDict([(1, jnp.ones(2)), ("1", jnp.ones(2))])
    tx = bc.accumulate(bc.guard(bc.adamw(1.0, weight_decay=0)), 1)
    updates, state = tx.update(params, tx.init(params), params)
    assert_close(list(updates.values()), [-1, -1])
    for tool in [
        lambda: bc.reset(state),
        lambda: bc.transfer(state, state),
        lambda: bc.Checkpointer("run").save(1, state),
        lambda: bc.adam(1.0, lazy="leaf").init(params),
    ]:
        with pytest.raises(ValueError, match=r"Two leaves have the path .*\['1'\]"):
            tool()


def test_reset_finds_every_stage_of_a_named_chain_in_nnx():
    from flax import nnx

    tx = optax.named_chain(
        ("track", bc.track_moments(lazy="leaf")),
        ("correct", bc.correct_bias()),
        ("max", bc.track_max()),
        ("again", bc.track_max()),
        ("rectify", bc.scale_by_rectified_moments(lazy="leaf")),
    )
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    initial = jax.tree.map(jnp.copy, nnx.state(optimizer))["opt_state"]
    for _ in range(2):
        optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    after = bc.reset(nnx.state(optimizer))["opt_state"]
    after["track"]["count"] = initial["track"]["count"]
    assert_same_bits(after, initial)


@pytest.mark.parametrize("stack", [jax.vmap, jax.pmap])
@pytest.mark.parametrize("lazy", [None, "row"])
def test_a_batched_state_has_a_value_for_each_batch_element(stack, lazy):
    def create_optimizer(b2=0.9, **options):
        return bc.accumulate(bc.guard(bc.radam(lambda _: 0.1, b2=b2, **options)), 2)

    def train_batch_element(b2, bad):
        gradients = EARLIER | {"b": jnp.where(jnp.arange(12)[:, None] < bad, jnp.nan, EARLIER["b"])}
        return scan_updates(create_optimizer(b2, lazy=lazy), PARAMS, gradients)[2]

    stacked = jax.device_get(
        stack(train_batch_element)(jnp.array([0.5, 0.9, 0.99]), jnp.array([0, 2, 4]))
    )
    like = jax.vmap(lambda _: create_optimizer(lazy="row").init(PARAMS))(jnp.arange(3))
    np.testing.assert_array_equal(bc.step_count(stacked), [6, 5, 4])
    matched = bc.diagnostics(stacked), bc.reset(stacked), bc.transfer(stacked, like)
    for n in range(3):
        one = index_tree(stacked, n)
        assert_close(
            index_tree(matched, n),
            (bc.diagnostics(one), bc.reset(one), bc.transfer(one, index_tree(like, n))),
        )
    with pytest.raises(ValueError, match="vmap"):
        bc.reset(like, {"b": False, "w": np.ones(4, bool)})
    with pytest.raises(ValueError, match=r"batch shape \(3,\).* \(\)"):
        bc.transfer(stacked, index_tree(like, 0))


def test_a_batched_state_transfers_from_optax_and_back():
    def run_batched(tx, steps):
        return jax.vmap(
            lambda k: scan_updates(
                tx, PARAMS, index_tree(optax.tree.scale(k, EARLIER), np.s_[:steps])
            )[2]
        )(jnp.array([1.0, 2.0]))

    for old, new in [(optax, bc), (bc, optax)]:
        moved = bc.transfer(run_batched(old.adam(0.1), 12), run_batched(new.adam(0.1), 0), **BETAS)
        assert_close(moved, run_batched(new.adam(0.1), 12))


def create_nnx_heads():
    from flax import nnx

    return nnx.state(nnx.Dict({name: nnx.Param(x) for name, x in PLAIN.items()}))


Heads = collections.namedtuple("Heads", "query key value")
PLAIN = {name: sample_normal(2, seed=n) for n, name in enumerate(Heads._fields)}


@pytest.mark.parametrize(
    "create_optimizer",
    [
        lambda: Heads(**PLAIN),
        lambda: struct.dataclass(type("Heads", (), {"__annotations__": dict.fromkeys(PLAIN)}))(
            **PLAIN
        ),
        lambda: Heads(*(linen.Partitioned(x, ("a",)) for x in PLAIN.values())),
        create_nnx_heads,
    ],
)
def test_only_flax_variable_wrappers_drop_the_key_value(create_optimizer):

    params, tx = {"attention": create_optimizer()}, bc.adam(0.1, lazy="leaf")
    state = tx.update(params, tx.init(params))[1]
    bc.Checkpointer("run").save(1, {"params": params, "state": state})
    plain = bc.Checkpointer("run").restore(None).tree
    assert_same_bits(plain["params"], {"attention": PLAIN})
    for source in (state, plain["state"]):
        moved = bc.transfer(source, tx.init({"attention": PLAIN}))
        assert_close(moved[0].mu["attention"], optax.tree.scale(0.1, PLAIN))
    if create_optimizer is not create_nnx_heads:
        assert_close(bc.transfer(round_trip_msgpack(state), tx.init(params)), state)
    reset_state = bc.reset(state, {"attention": {name: name == "value" for name in PLAIN}})
    assert sorted(bool(x.any()) for x in jax.tree.leaves(reset_state[0].mu)) == [False, True, True]
