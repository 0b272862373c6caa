"""``accumulate``: accumulation windows of microbatches."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    assert_close,
    compute_updates,
    create_small_tree,
    get_types,
    index_tree,
    scan_apply_gradients,
    scan_updates,
)

import optax_biascorr as bc

PARAMS = create_small_tree()
SCHEDULE = optax.linear_schedule(0.1, 0.01, 5)
INNERS = {
    "ours": bc.adamw(SCHEDULE, b2=optax.linear_schedule(0.5, 0.99, 5)),
    "ours in Optax's wrappers": optax.apply_if_finite(optax.MultiSteps(bc.adam(SCHEDULE), 2), 9),
    "injected": optax.inject_hyperparams(bc.adamw)(SCHEDULE),
    "partition": optax.partition({0: bc.adam(0.1), 1: optax.sgd(0.1, 0.9)}, {"b": 0, "w": 1}),
    "optax.adamw": optax.adamw(SCHEDULE, weight_decay=0.1),
    "with a key": optax.chain(optax.add_noise(0.1, 0.5, jax.random.key(0)), optax.ema(0.9)),
}
any_inner = pytest.mark.parametrize("inner", INNERS.values(), ids=INNERS)


@pytest.mark.lenient
@any_inner
def test_accumulate_equals_inner_on_the_weighted_mean_gradients(inner):
    gradients, weights = create_small_tree(18, seed=1), np.arange(18) % 5
    means = jax.tree.map(
        lambda g: jnp.stack(
            [jnp.average(g[i : i + 3], 0, weights[i : i + 3]) for i in range(0, 18, 3)]
        ),
        gradients,
    )
    updates = scan_updates(bc.accumulate(inner, 3), PARAMS, gradients, weight=weights)[0]
    assert_close(index_tree(updates, np.s_[2::3]), scan_updates(inner, PARAMS, means)[0])
    assert not any(u[np.arange(18) % 3 != 2].any() for u in updates.values())


@pytest.mark.lenient
@pytest.mark.parametrize(
    "inner", [optax.apply_if_finite(optax.adam(0.1), 1), optax.ema(0.9), bc.adam(0.1)]
)
def test_low_precision_dtypes_are_preserved(inner):
    tx, params = bc.accumulate(bc.guard(inner, 1.0), 2), create_small_tree(dtype=jnp.bfloat16)
    updates, state = jax.eval_shape(tx.update, params, tx.init(params), params)
    assert get_types((updates, state)) == get_types((params, tx.init(params)))
    assert state.window_mean["w"].dtype == jnp.float32


def test_extra_arguments_reach_inner():
    inner = optax.GradientTransformationExtraArgs(
        optax.init_empty_state, lambda g, state, params, *, factor: (g * factor, state)
    )
    tx = bc.accumulate(bc.guard(inner), 1)
    assert tx.update(jnp.ones(()), tx.init(0.0), factor=3, weight=7)[0] == 3


@pytest.mark.lenient
def test_unequal_microbatches_of_text_equal_one_large_batch():
    from char_model import CharModel, compute_loss, count_tokens, read_rows
    from flax import nnx

    graph, params = nnx.split(CharModel())
    rows = read_rows()[:64]
    rows = rows[np.argsort((rows >= 0).sum(axis=1))][[0, 1, 5, 6, -2, -1]]

    @jax.jit
    def compute_gradient(batch):
        return jax.grad(lambda p: compute_loss(nnx.merge(graph, p), batch))(params), count_tokens(
            batch
        )

    def flatten_tree(tree):
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])

    microbatches, tokens = zip(*map(compute_gradient, rows.reshape(3, 2, -1)), strict=True)
    whole = flatten_tree(compute_gradient(rows)[0])

    def compute_error(weights):
        tx = bc.accumulate(optax.identity(), 3)
        mean = scan_updates(
            tx, whole, np.stack([*map(flatten_tree, microbatches)]), weight=weights
        )[0][-1]
        return np.linalg.norm(mean - whole) / np.linalg.norm(whole)

    assert compute_error(np.array(tokens)) < 1e-5
    assert compute_error(np.ones(3)) > 0.15


def test_weight_zero_adds_nothing_and_an_empty_window_is_skipped():
    gradients = jnp.array([np.nan, 3, np.nan, np.nan, 5, np.inf])
    tx = bc.accumulate(bc.guard(optax.identity()), 2)
    updates, _, state = scan_updates(
        tx, jnp.zeros(()), gradients, weight=jnp.array([0, 2, 0, 0, 1, 0])
    )
    np.testing.assert_array_equal(updates, [0, 3, 0, 0, 0, 5])
    assert (bc.step_count(state), bc.diagnostics(state)["total_skips"]) == (2, 0)


@pytest.mark.parametrize("bad", [-1.0, np.nan, np.inf])
def test_an_invalid_weight_raises_or_makes_its_window_nan(bad):
    tx = bc.accumulate(bc.guard(optax.identity()), 2)
    with pytest.raises(ValueError, match=f"weight .* {bad}"):
        tx.update(1.0, tx.init(0.0), weight=bad)
    updates = scan_updates(tx, jnp.zeros(()), jnp.ones(4), weight=jnp.array([1, bad, 1, 1]))[0]
    np.testing.assert_array_equal(updates, [0, 0, 0, 1])


def test_every_is_a_schedule_of_the_update_count():
    tx = bc.accumulate(bc.guard(optax.identity()), lambda count: count + 1)
    updates = compute_updates(tx, jnp.array([1, np.nan, 0, 2, 4, 1, 2, 3]))
    np.testing.assert_array_equal(updates, [1, 0, 0, 0, 3, 0, 0, 2])


def test_nested_windows_equal_one_large_batch():
    tx = bc.accumulate(bc.accumulate(optax.identity(), 2), 2)
    updates = scan_updates(tx, jnp.zeros(()), jnp.arange(4.0), weight=jnp.array([1, 1, 2, 4]))[0]
    assert_close(updates, np.array([0, 0, 0, 17 / 8]))


@pytest.mark.parametrize("take_steps", [scan_updates, scan_apply_gradients])
@pytest.mark.parametrize("every", [[4], [2, 2], [1, 4]], ids=str)
@pytest.mark.parametrize(
    ("gradients", "weight", "flush", "expected"),
    [
        ([1, 3], [1, 1], [0, 1], [2]),
        ([1, 3, np.nan], [1, 1, 0], [0, 0, 1], [2]),
        ([1, 3, 8, 8, 8, 4], [1, 1, 1, 1, 1, 1], [0, 1, 0, 0, 0, 0], [2, 7]),
        ([np.nan, 5, np.nan], [0, 1, 0], [1, 1, 1], [5]),
    ],
)
def test_flush_ends_a_window_early(gradients, weight, flush, expected, every, take_steps):
    tx = optax.identity()
    for length in every:
        tx = bc.accumulate(tx, length)
    extra = {"weight": jnp.array(weight), "flush": jnp.array(flush, bool)}
    params, state = take_steps(tx, jnp.zeros(()), jnp.array(gradients, float), **extra)[-2:]
    assert (params, bc.step_count(state)) == (sum(expected), len(expected))


@pytest.mark.parametrize("every", [2**31, np.iinfo(np.int64).max, lambda _: np.int64(2**40)])
def test_an_unbounded_window_ends_only_when_flushed(every):
    tx = bc.accumulate(optax.sgd(1.0), every)
    first, state = tx.update(1.0, tx.init(0.0))
    assert (first, tx.update(3.0, state, flush=True)[0]) == (0, -2)


@pytest.mark.parametrize("flag", [True, np.True_, jnp.array(True)])
def test_a_misspelled_flush_raises(flag):
    tx = bc.accumulate(bc.adam(1.0), 2)
    with pytest.raises(TypeError, match=r"flsh=.*mean flush="):
        bc.apply_gradients(tx, 1.0, tx.init(0.0), 0.0, flsh=flag)


@pytest.mark.parametrize("take_steps", [scan_updates, scan_apply_gradients])
def test_a_bfloat16_accumulator_is_unbiased(take_steps):
    tx = bc.accumulate(optax.identity(), 256, dtype=jnp.bfloat16)
    gradients = (
        jnp.ones((256, 4096)).at[128:].set(1.2)
    )  # With rounding to nearest, the mean would stay at 1.
    params, state = take_steps(tx, jnp.zeros(4096), gradients)[-2:]
    assert (state.window_mean.dtype, params.dtype) == (jnp.bfloat16, jnp.float32)
    assert_close(params.mean(), 1.1, rtol=2e-3)


@pytest.mark.lenient
@pytest.mark.parametrize("inner", [*INNERS.values(), bc.accumulate(bc.guard(bc.adam(0.1)), 2)])
def test_a_static_flush_compiles_to_two_programs_without_a_loop(inner):
    tx, gradients = bc.accumulate(inner), create_small_tree(9, seed=1)
    gradients["b"] = gradients["b"].at[3:6].set(np.nan)
    weights = jnp.array([1, 2, 3, 0, 0, 0, 5, 0, 1])

    @jax.jit(static_argnames="flush")
    def take_step(params, state, grads, weight, flush):
        return bc.apply_gradients(tx, grads, state, params, weight=weight, flush=flush)

    current_state = PARAMS, tx.init(PARAMS)
    for n in range(9):
        current_state = take_step(
            *current_state, index_tree(gradients, n), weights[n], flush=n % 3 == 2
        )
    flushes = np.arange(9) % 3 == 2
    expected = scan_updates(
        bc.accumulate(inner, 3), PARAMS, gradients, weight=weights, flush=flushes
    )[1:]
    traced = scan_apply_gradients(tx, PARAMS, gradients, weight=weights, flush=flushes)
    for other in (expected, traced):
        assert_close(*((x[0], bc.diagnostics(x[1])) for x in (current_state, other)))
    for flush in (False, True):
        program = str(take_step.trace(*current_state, PARAMS, 1.0, flush=flush).jaxpr)
        assert "while" not in program and ("sqrt" in program) <= flush
