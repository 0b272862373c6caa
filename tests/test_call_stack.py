"""An enclosing Optax transformation gives a correct result or an error.

The errors rely on the names in Optax's stack frames, so these tests fail if Optax changes them.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, sample_normal, scan_apply_gradients, scan_updates, take_optax_step

import optax_biascorr as bc

pytestmark = pytest.mark.lenient
BF16 = jnp.bfloat16
ADAM = bc.adam(2e-4)
ONLY_A, ONLY_B = {"a": True, "b": False}, {"a": False, "b": True}
GRADIENTS = {"a": 2 + sample_normal(400, 2048), "b": 2 + sample_normal(400, 2048, seed=1)}


def create_params(tx, dtype):
    params = dict.fromkeys("ab", jnp.ones(2048, dtype))
    is_lookahead = tx.update.__qualname__.startswith("lookahead")
    return optax.LookaheadParams.init_synced(params) if is_lookahead else params


def assert_moves_as_float32(tx, train, create=create_params):
    def compute_distances(dtype):
        params = train(tx, create(tx, dtype), optax.tree.cast(GRADIENTS, dtype))[-2]
        return jax.tree.map(lambda leaf: 1 - np.float32(leaf).mean(), params)

    assert_close(compute_distances(BF16), compute_distances(jnp.float32), rtol=0.05)


CHAINS_THAT_UNDO_THE_ROUNDING = {
    "scale": optax.chain(ADAM, optax.scale(0.3)),
    "schedule": optax.chain(ADAM, optax.scale_by_schedule(optax.linear_schedule(1, 0.1, 400))),
    "ema": optax.chain(ADAM, optax.ema(0.9)),
    "our mean": optax.chain(ADAM, bc.track_mean(0.9)),
    "named": optax.named_chain(("adam", ADAM), ("scale", optax.scale(0.7))),
    "nested": optax.chain(optax.chain(optax.clip(9.0), ADAM), optax.identity(), optax.scale(0.7)),
    "masked scale": optax.chain(ADAM, optax.masked(optax.scale(0.3), ONLY_B)),
    "after guard": optax.chain(bc.guard(ADAM), optax.scale(0.3)),
    "after Optax's in guard": optax.chain(bc.guard(optax.adam(2e-4)), optax.scale(0.3)),
    "after MultiSteps": optax.chain(optax.MultiSteps(ADAM, 2), optax.scale(0.7)),
    "after flatten": optax.chain(optax.flatten(ADAM), optax.scale(0.7)),
}
WRAPPERS_THAT_UNDO_THE_ROUNDING = {
    "lookahead": optax.lookahead(ADAM, 5, 0.5),
    "schedule_free": optax.contrib.schedule_free(bc.adam(2e-4, b1=0), 2e-4),
}


@pytest.mark.parametrize("name", [*CHAINS_THAT_UNDO_THE_ROUNDING, *WRAPPERS_THAT_UNDO_THE_ROUNDING])
def test_undoing_the_rounding_is_an_error_whose_remedies_work(name):
    tx = (CHAINS_THAT_UNDO_THE_ROUNDING | WRAPPERS_THAT_UNDO_THE_ROUNDING)[name]
    with pytest.raises(ValueError, match=r"apply_gradients.*round_stochastically"):
        scan_updates(tx, create_params(tx, BF16), optax.tree.cast(GRADIENTS, BF16))
    assert_moves_as_float32(tx, scan_apply_gradients)
    if name in CHAINS_THAT_UNDO_THE_ROUNDING and name != "ema":
        assert_moves_as_float32(optax.chain(tx, bc.round_stochastically()), scan_updates)


def test_the_error_is_also_raised_outside_jit_and_names_the_leaves():
    tx = CHAINS_THAT_UNDO_THE_ROUNDING["masked scale"]
    params = create_params(tx, BF16)
    with pytest.raises(ValueError, match=r"changes those of \['b'\],"):
        take_optax_step(tx, params, tx.init(params), params)


def test_mechanize_is_an_error():
    tx, params = optax.contrib.mechanize(ADAM), jnp.ones(4, BF16)
    with pytest.raises(ValueError, match="mechanize"):
        take_optax_step(tx, params, tx.init(params), params)


CHAINS_THAT_KEEP_THE_ROUNDING = {
    "earlier stage": optax.chain(optax.clip_by_global_norm(1.0), ADAM),
    "average": optax.chain(ADAM, bc.average_params(0.9)),
    "monitoring": optax.chain(ADAM, optax.identity(), optax.snapshot("norm", optax.tree.norm)),
    "freeze": optax.chain(ADAM, optax.freeze(ONLY_B)),
    "other leaves": optax.chain(optax.masked(ADAM, ONLY_A), optax.masked(bc.adam(1e-3), ONLY_B)),
    "partition": optax.partition({"a": ADAM, "b": optax.set_to_zero()}, {"a": "a", "b": "b"}),
    "MultiSteps": optax.MultiSteps(ADAM, 2).gradient_transformation(),
    "ema inside guard": bc.guard(optax.chain(ADAM, optax.ema(0.9))),
}


@pytest.mark.parametrize("name", CHAINS_THAT_KEEP_THE_ROUNDING)
def test_a_chain_that_keeps_the_rounding_works(name):
    assert_moves_as_float32(CHAINS_THAT_KEEP_THE_ROUNDING[name], scan_updates)


def test_a_later_stage_may_scale_the_float32_leaves():
    tx = optax.chain(ADAM, optax.masked(optax.scale(0.3), ONLY_B))
    assert_moves_as_float32(
        tx, scan_updates, lambda _, dtype: {"a": jnp.ones(2048, dtype), "b": jnp.ones(2048)}
    )


def test_guard_in_multi_steps_needs_a_skip_function():
    guarded, params = bc.guard(bc.adam(0.1)), jnp.ones(2)
    gradients = sample_normal(160, 2).at[9].set(np.nan)
    safe = optax.MultiSteps(guarded, 4, should_skip_update_fn=optax.skip_not_finite)
    for tx in (safe, bc.accumulate(guarded, 4)):
        assert bc.step_count(scan_updates(tx, params, gradients)[2]) == 39

    unsafe = optax.MultiSteps(optax.chain(guarded), 4)
    with pytest.raises(ValueError, match=r"accumulate.*should_skip_update_fn"):
        unsafe.init(params)
    with pytest.raises(ValueError, match=r"accumulate.*should_skip_update_fn"):
        optax.MultiSteps(guarded, 4).update(params, safe.init(params))


HALF_LIFE_ADAM = bc.adamw(0.1, b2=bc.half_life(1e7))


@pytest.mark.parametrize("wrap", [lambda tx: bc.accumulate(tx, 1), bc.guard])
def test_the_sample_weight_passes_split_real_and_imaginary(wrap):
    tx, params = wrap(optax.contrib.split_real_and_imaginary(HALF_LIFE_ADAM)), jnp.ones(2, complex)
    state = take_optax_step(tx, params, tx.init(params), params, weight=1e7)[1]
    assert_close(bc.diagnostics(state)["nu_weight"], 0.5)


@pytest.mark.parametrize(
    "tx",
    [
        bc.accumulate(optax.lookahead(HALF_LIFE_ADAM, 2, 0.5), 1),
        bc.accumulate(optax.contrib.sam(HALF_LIFE_ADAM, optax.sgd(0.1)), 1),
        optax.chain(optax.contrib.split_real_and_imaginary(HALF_LIFE_ADAM)),
    ],
    ids=["lookahead", "sam", "chain"],
)
def test_a_dropped_sample_weight_is_an_error(tx, request):
    params = gradients = jnp.ones(2)
    if "lookahead" in request.node.name:
        params = optax.LookaheadParams.init_synced(params)
    with pytest.raises(ValueError, match=r"half_life.*drops it"):
        take_optax_step(tx, params, tx.init(params), gradients, weight=1e7)
