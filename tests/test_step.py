"""``apply_gradients``, against ``update`` and ``apply_updates``, and in low precision."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    BF16_MOMENTS,
    assert_close,
    assert_same_bits,
    create_small_tree,
    index_tree,
    sample_normal,
    scan_apply_gradients,
    scan_updates,
    take_optax_step,
)

import optax_biascorr as bc

pytestmark = pytest.mark.lenient
BF16 = jnp.bfloat16
PARAMS, GRADIENTS = create_small_tree(), create_small_tree(12, seed=1)
GRADIENTS["b"] = GRADIENTS["b"].at[4, 0].set(np.nan)
WEIGHTS = jnp.array([1, 2, 0, 0, 3, 1, 1, 5, 0, 1, 2, 2])
RATE = optax.linear_schedule(0.1, 0.01, 9)
RECIPE = bc.accumulate(bc.guard(bc.adamw(RATE, lazy="row"), 1.0), 2)
CHAINS = {
    "recipe": RECIPE,
    "guard": bc.guard(bc.radam(RATE)),
    "nested": bc.accumulate(bc.accumulate(bc.guard(optax.adam(RATE)), 2), lambda n: 1 + n % 2),
    "muon": bc.accumulate(optax.apply_if_finite(optax.contrib.muon(0.1), 9), 3),
    "accumulate inside": optax.chain(RECIPE, optax.scale(0.5)),
    "Optax alone": optax.MultiSteps(optax.chain(optax.zero_nans(), optax.lion(0.1)), 2),
}


def assert_close_with_nan(actual, expected):
    """Asserts closeness, with NaN at the same indices."""
    assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("mode", ["scan", "no jit", "vmap"])
@pytest.mark.parametrize("tx", CHAINS.values(), ids=CHAINS)
def test_float32_results_equal_those_of_update(tx, mode):
    if mode == "scan":
        result = scan_apply_gradients(tx, PARAMS, GRADIENTS, weight=WEIGHTS)
    elif mode == "vmap":  # The batch elements end their non-empty windows at different steps.
        both = jnp.stack([WEIGHTS[::-1], WEIGHTS])
        result = index_tree(
            jax.vmap(lambda w: scan_apply_gradients(tx, PARAMS, GRADIENTS, weight=w))(both), 1
        )
    else:
        result = PARAMS, tx.init(PARAMS)
        for n in range(4):
            result = bc.apply_gradients(
                tx, index_tree(GRADIENTS, n), result[1], result[0], weight=WEIGHTS[n]
            )
    steps = np.s_[: 4 if mode == "no jit" else 12]
    assert_close_with_nan(
        result, scan_updates(tx, PARAMS, index_tree(GRADIENTS, steps), weight=WEIGHTS[steps])[1:]
    )


def test_params_of_another_structure_and_extra_arguments_that_are_functions():
    tx = bc.accumulate(optax.lookahead(bc.adam(0.1), 2, 0.5), 2)
    pair, gradients = optax.LookaheadParams.init_synced(PARAMS), create_small_tree(8)
    assert_close(scan_apply_gradients(tx, pair, gradients), scan_updates(tx, pair, gradients)[1:])

    tx, start = bc.accumulate(optax.lbfgs(), 1), jnp.arange(3.0)
    extra = {"value": 5.0, "grad": 2 * start, "value_fn": lambda x: x @ x}
    candidate = jax.jit(lambda state: bc.apply_gradients(tx, 2 * start, state, start, **extra))
    assert_close(
        candidate(tx.init(start))[0],
        take_optax_step(tx, start, tx.init(start), 2 * start, **extra)[0],
    )


@pytest.mark.parametrize("dtype", [jnp.float32, BF16])
def test_a_leaf_without_a_gradient_is_unchanged(dtype):
    model = eqx.nn.MLP(4, 2, 5, 1, key=jax.random.key(0), dtype=dtype)
    tx = bc.accumulate(bc.adamw(0.1), 1)
    grads = eqx.filter_grad(lambda m: m(sample_normal(4, dtype=dtype)).sum())(model)
    state = tx.init(eqx.filter(model, eqx.is_array))
    new = eqx.filter_jit(bc.apply_gradients)(tx, grads, state, model)[0]
    assert new.activation is model.activation
    assert_close(new.layers[1].bias, model.layers[1].bias - 0.1, atol=5e-3)

    params = {"q": jnp.ones(2, jnp.int8), "w": jnp.ones(2, dtype)}
    tx = bc.accumulate(bc.guard(optax.masked(bc.adam(0.5), {"q": False, "w": True})), 1)
    gradient = jax.grad(lambda p: p["w"].sum(), allow_int=True)
    new = jax.jit(lambda p: bc.apply_gradients(tx, gradient(p), tx.init(p), p)[0])(params)
    assert_close(new, {"q": 1, "w": 0.5})


def test_the_inner_optimizer_runs_only_when_a_window_ends():
    calls = []
    recording_stage = optax.stateless(lambda g, _: jax.debug.callback(lambda: calls.append(1)) or g)
    jax.block_until_ready(
        scan_apply_gradients(bc.accumulate(recording_stage, 4), PARAMS, GRADIENTS)
    )
    jax.effects_barrier()
    assert len(calls) == 3


def test_a_derivative_is_correct_or_raises_with_a_remedy():
    def compute_param_sum(wrap, take_steps, rate):
        return take_steps(wrap(bc.adam(rate)), PARAMS, create_small_tree(4))[-2]["w"].sum()

    slopes = [
        jax.grad(functools.partial(compute_param_sum, bc.guard, f))(0.1)
        for f in (scan_apply_gradients, scan_updates)
    ]
    assert_close(*slopes)
    for derivative in (jax.grad, jax.jacfwd):
        with pytest.raises(ValueError, match=r"tx\.update"):
            derivative(
                functools.partial(
                    compute_param_sum, lambda tx: bc.accumulate(tx, 2), scan_apply_gradients
                )
            )(0.1)


def with_float32_state(tx):
    return tx._replace(init=lambda params: tx.init(optax.tree.cast(params, jnp.float32)))


def create_low_precision_chains(rate):
    adam = bc.adamw(rate)
    muon = {"matrix": optax.contrib.muon(5 * rate), "vector": adam}
    return {
        "ours": adam,
        "direction": optax.chain(bc.scale_by_adam(), optax.scale_by_learning_rate(rate)),
        "layer-wise": optax.chain(bc.adam(2 * rate), optax.scale(0.5)),
        "plateau": with_float32_state(optax.chain(adam, optax.contrib.reduce_on_plateau())),
        "ema": optax.chain(adam, optax.ema(0.9)),
        "recipe": bc.accumulate(bc.guard(optax.chain(adam, optax.ema(0.9))), 1),
        "opaque": optax.contrib.split_real_and_imaginary(adam),
        "no moments": optax.chain(optax.sign_sgd(rate), bc.round_stochastically()),
        "lamb": optax.chain(bc.scale_by_adam(), optax.scale_by_trust_ratio(), optax.scale(-rate)),
        "muon": optax.partition(muon, {"w": "matrix", "b": "vector"}),
    }


@pytest.mark.parametrize("name", create_low_precision_chains(1))
def test_any_chain_trains_in_bfloat16_as_in_float32(name):
    tx, x = (
        optax.with_extra_args_support(create_low_precision_chains(1e-3)[name]),
        sample_normal(256, 64) / 8,
    )
    start = {"w": 1 + sample_normal(64, 64) / 64, "b": jnp.ones(64)}
    target = x @ (start["w"] + sample_normal(64, 64, seed=1) / 2)

    def compute_loss(params):
        return ((x @ params["w"] + params["b"] - target) ** 2).mean()

    @functools.partial(jax.jit, static_argnums=0)
    def compute_final_loss(dtype, seed):
        def body(_, current_state):
            value, grads = jax.value_and_grad(compute_loss)(current_state[0])
            return bc.apply_gradients(tx, grads, current_state[1], current_state[0], value=value)

        perturbed = start | {"w": start["w"].at[0, seed].add(2**-7)}  # It changes the noise.
        params = optax.tree.cast(optax.tree.cast(perturbed, BF16), dtype)
        return compute_loss(jax.lax.fori_loop(0, 100, body, (params, tx.init(params)))[0])

    # One run's loss has a standard deviation of 0.4%.
    actual, expected = (
        np.mean([compute_final_loss(dtype, seed) for seed in range(4)])
        for dtype in (BF16, jnp.float32)
    )
    assert expected < 0.9 * compute_loss(start)
    assert_close(actual, expected, rtol=0.01)


@pytest.mark.parametrize("dtype", [BF16, jnp.float16])
@pytest.mark.parametrize("variant_name", ["flatten", "cast after init", "Optax"])
def test_small_updates_accumulate_where_update_cannot_see_the_dtype(variant_name, dtype):
    tx = {"flatten": optax.flatten(bc.adam(1e-3)), "Optax": optax.adam(1e-3, 0, 0, 1e-4)}
    tx, params = tx.get(variant_name, bc.adam(1e-3)), [jnp.ones(4096, dtype), jnp.ones(2)]
    tx = with_float32_state(tx) if (variant_name, dtype) == ("Optax", jnp.float16) else tx
    state = tx.init(
        optax.tree.cast(params, jnp.float32) if variant_name == "cast after init" else params
    )
    gradients = [jnp.ones((100, *p.shape), p.dtype) for p in params]
    assert_close(
        np.float32(scan_apply_gradients(tx, params, gradients, state)[0][0]).mean(), 0.9, atol=2e-3
    )


def test_a_chain_with_a_rounding_stage_hashes_once():
    def count_hashes(tx):
        params = jnp.ones(8, BF16)
        lowered = jax.jit(functools.partial(bc.apply_gradients, tx)).lower(
            params, tx.init(params), params
        )
        return lowered.compile().as_text().count("u32[8]{0} multiply")

    unrounded = count_hashes(bc.adam(0.1, stochastic_rounding=False))
    assert (
        count_hashes(bc.accumulate(bc.guard(bc.adam(0.1)), 2))
        == count_hashes(bc.adam(0.1))
        == unrounded
        > 0
    )


@pytest.mark.parametrize(
    "tx",
    [optax.sgd(0.1), with_float32_state(optax.contrib.reduce_on_plateau()), optax.apply_every(2)],
)
def test_without_a_count_the_remedy_is_named(tx):
    params = jnp.ones(2, BF16)
    with pytest.raises(ValueError, match=r"round_stochastically\(\).*stochastic_rounding=False"):
        bc.apply_gradients(tx, params, tx.init(params), params)
    tx = optax.sgd(1e-3)
    assert (
        bc.apply_gradients(tx, params, tx.init(params), params, stochastic_rounding=False)[0] == 1
    ).all()


@pytest.mark.parametrize("tx", [RECIPE, bc.adam(0.1), optax.adam(0.1)])
def test_swapped_or_missing_params_are_named(tx):
    for state, params in [(PARAMS, tx.init(PARAMS)), (tx.init(PARAMS), None)]:
        with pytest.raises(ValueError, match=r"apply_gradients\(tx, grads, state, params\)"):
            bc.apply_gradients(tx, PARAMS, state, params)


@pytest.mark.parametrize("dtype", [jnp.float32, BF16])
@pytest.mark.parametrize("tx", [RECIPE, bc.adam(0.1), bc.adamw(0.1)])
def test_a_leaf_that_only_the_params_or_the_gradients_have_is_named(tx, dtype):
    whole = create_small_tree(dtype=dtype)
    step = jax.jit(lambda grads, params: bc.apply_gradients(tx, grads, tx.init(whole), params))
    for odd, name in [({"w": whole["w"]}, "b"), (whole | {"z": whole["b"]}, "z")]:
        for trees in [(odd, whole), (whole, odd)]:
            with pytest.raises(ValueError, match=rf"(lacks|adds) \['{name}'\]"):
                step(*trees)


def test_gradients_of_another_structure_in_bfloat16():
    of_two_tasks = optax.stateless(lambda grads, _: optax.tree.add(*grads))
    tx, ones = optax.chain(of_two_tasks, bc.adam(1e-3)), {"w": jnp.ones(4096, BF16)}
    params = scan_apply_gradients(tx, ones, [{"w": jnp.ones((100, 4096), BF16)}] * 2)[0]
    assert_close(params["w"].mean(dtype=float), 0.9, atol=0.002)


def test_accumulate_raises_for_the_state_of_its_inner_optimizer():
    with pytest.raises(ValueError, match=r"not created by accumulate.*transfer"):
        bc.apply_gradients(RECIPE, PARAMS, RECIPE.init(PARAMS).inner_state, PARAMS)


def test_a_final_snapshot_records_the_unrounded_update():
    tx, ones = (
        optax.chain(bc.adam(2e-5), optax.snapshot("size", optax.tree.norm)),
        jnp.ones(4096, BF16),
    )
    state = bc.apply_gradients(tx, ones, tx.init(ones), ones)[1]
    assert_close(
        optax.tree.get(state, "size"), 64 * 2e-5, rtol=2**-7, atol=0
    )  # rounded to bfloat16


def test_a_misspelled_stochastic_rounding_raises():
    with pytest.raises(TypeError, match="mean stochastic_rounding="):
        bc.apply_gradients(RECIPE, PARAMS, RECIPE.init(PARAMS), PARAMS, stochastic_round=False)


def test_the_accelerator_forms_match_the_cpu_forms(monkeypatch):
    tx = bc.accumulate(bc.guard(bc.radam(0.1, lazy="row", **BF16_MOMENTS), 1.0), 2)
    gradients = GRADIENTS | {
        "c": sample_normal(12, 3).at[:6].set(0),
        "d": sample_normal(12, 5).at[8].mul(1e25),
    }

    def compute_outcome():
        jax.clear_caches()
        slope = jax.grad(lambda g: scan_updates(bc.guard(optax.identity(), 1.0), g[0], g)[1][0])(
            sample_normal(1, 3)
        )
        updates, _, state = scan_updates(tx, index_tree(gradients, 0), gradients)
        return slope, updates, state

    expected = compute_outcome()
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
    actual = compute_outcome()
    jax.clear_caches()
    assert_close_with_nan(actual, expected)
    assert_same_bits(actual[2].inner_state.total_skips, jnp.int32(1))
