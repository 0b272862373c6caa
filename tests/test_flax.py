"""``flax.TrainState`` and ``flax.Optimizer``."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import train_state
from helpers import assert_close, create_small_tree, index_tree, sample_normal, scan_updates

import optax_biascorr as bc
from optax_biascorr.flax import Optimizer, TrainState

PARAMS, GRADIENTS = create_small_tree(), create_small_tree(12, seed=1)


GRADIENTS["b"] = GRADIENTS["b"].at[4, 0].set(np.nan)


WEIGHTS = jnp.array([1, 2, 0, 0, 3, 1, 1, 5, 0, 1, 2, 2])


RATE = optax.linear_schedule(0.1, 0.01, 9)


RECIPE = bc.accumulate(bc.guard(bc.adamw(RATE, lazy="row"), 1.0), 2)


def assert_close_with_nan(actual, expected):
    """Asserts closeness, with NaN at the same indices."""
    assert_close(actual, expected, equal_nan=True)


@pytest.mark.lenient
def test_train_state_forwards_keywords_and_replaces_fields():
    class WithStatistics(TrainState):
        statistics: int = 0

    state = WithStatistics.create(apply_fn=None, params=PARAMS, tx=RECIPE)
    take_step = jax.jit(lambda s, g, w: s.apply_gradients(grads=g, weight=w, statistics=w))
    for n in range(12):
        state = take_step(state, index_tree(GRADIENTS, n), WEIGHTS[n])
    assert isinstance(state, train_state.TrainState) and (state.step, state.statistics) == (12, 2)
    assert_close_with_nan(
        (state.params, state.opt_state), scan_updates(RECIPE, PARAMS, GRADIENTS, weight=WEIGHTS)[1:]
    )


@pytest.mark.lenient
@pytest.mark.parametrize("compile_", [jax.jit, lambda f: f])
def test_train_state_raises_for_a_misspelled_field_unless_the_optimizer_uses_it(compile_):
    class Job(TrainState):
        batch_stats: dict
        weights: float

    def take_step(**keywords):
        job = Job.create(apply_fn=None, params=PARAMS, tx=RECIPE, batch_stats={}, weights=0.0)
        return compile_(job.apply_gradients)(grads=PARAMS, **keywords)

    with pytest.raises(TypeError, match=r"batch_stat=.*mean batch_stats="):
        take_step(batch_stat={"mean": jnp.ones(2)})
    assert take_step(weight=3.0, value=1.0).opt_state.window_weight == 3


@pytest.mark.lenient
@pytest.mark.parametrize("value", [{"mean": jnp.ones(2)}, {}, None, "text", jax.random.key(0), 3])
def test_train_state_raises_for_an_unused_keyword(value):
    def take_step(tx):
        state = TrainState.create(apply_fn=None, params=PARAMS, tx=tx)
        return state.apply_gradients(grads=PARAMS, batch_stats=value).params

    with pytest.raises(TypeError, match=r"Unexpected keyword argument batch_stats=.*opt_state"):
        take_step(RECIPE)
    keyword_consumer = optax.GradientTransformationExtraArgs(
        optax.init_empty_state,
        lambda g, state, params, batch_stats, **_: (
            optax.tree.scale(batch_stats == "no", g),
            state,
        ),
    )
    if not isinstance(value, jax.Array):
        assert_close(take_step(keyword_consumer), PARAMS)


@pytest.mark.lenient
def test_train_state_raises_for_a_misspelled_field_with_capitals():
    class Job(TrainState):
        EMA_params: dict

    job = Job.create(apply_fn=None, params=PARAMS, tx=RECIPE, EMA_params=PARAMS)
    with pytest.raises(TypeError, match=r"EMA_param=.*mean EMA_params="):
        job.apply_gradients(grads=PARAMS, EMA_param=PARAMS)


@pytest.mark.lenient
def test_train_state_overwrites_float8_scales_as_flax_does():
    params, grads = (
        {"params": create_small_tree(seed=n), "_overwrite_with_gradient": n} for n in (1, 2)
    )
    states = [
        kind.create(apply_fn=None, params=params, tx=bc.adam(0.1)).apply_gradients(grads=grads)
        for kind in (TrainState, train_state.TrainState)
    ]
    assert_close(*(state.params for state in states))


@pytest.mark.lenient
def test_optimizer_matches_flaxs_optimizer():
    def run_training(kind):
        model = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
        optimizer = kind(model, RECIPE, wrt=nnx.Param)

        @nnx.jit
        def train_step(model, optimizer, weight):
            optimizer.update(
                model, nnx.grad(lambda m: (m(sample_normal(4)) ** 2).sum())(model), weight=weight
            )

        for weight in WEIGHTS:
            train_step(model, optimizer, weight)
        return nnx.state((model, optimizer))

    assert_close(run_training(Optimizer), run_training(nnx.Optimizer))


SCHEDULE = optax.linear_schedule(0.1, 0.01, 20)


def assert_matches_optax(outcome):
    """Optax's float32 bias correction has an error of 1e-5 of a step."""
    assert_close(outcome(bc), outcome(optax), rtol=3e-5, atol=2e-5)


@pytest.mark.lenient
def test_flaxs_train_state_matches_optax():
    def run_training(module):
        state = train_state.TrainState.create(
            apply_fn=None, params=create_small_tree(), tx=module.adamw(SCHEDULE)
        )
        apply = jax.jit(lambda state, g: state.apply_gradients(grads=g), donate_argnums=0)
        for seed in range(5):
            state = apply(state, create_small_tree(seed=seed))
        return state.params

    assert_matches_optax(run_training)


@pytest.mark.lenient
def test_flaxs_nnx_optimizer_matches_optax():
    def run_training(module):
        model = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, module.adamw(SCHEDULE), wrt=nnx.Param)

        @nnx.jit
        def train_step(model, optimizer):
            optimizer.update(model, nnx.grad(lambda m: (m(sample_normal(5, 4)) ** 2).sum())(model))

        for _ in range(5):
            train_step(model, optimizer)
        return nnx.state(model), bc.step_count(optimizer), bc.step_count(nnx.state(optimizer))

    assert_matches_optax(run_training)
