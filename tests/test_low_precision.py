"""Each of Optax's optimizers in low precision, against the same optimizer in float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    assert_close,
    assert_same_bits,
    sample_normal,
    scan_apply_gradients,
    scan_updates,
    take_optax_step,
)
from optax import contrib

import optax_biascorr as bc

pytestmark = pytest.mark.lenient
BF16, F16 = jnp.bfloat16, jnp.float16
RATE = 1e-4  # a fortieth of the spacing of bfloat16 below 1
START = (1 + sample_normal(64, 64) / 10).astype(BF16)
TARGET = np.float32(START) - 1 - abs(sample_normal(64, 64, seed=1))

NAMES_BY_MODULE = {
    optax: """adabelief adafactor adam adamax adamaxw adamw adan amsgrad fromage lamb lion nadam
        nadamw optimistic_adam_v2 optimistic_gradient_descent polyak_sgd radam rmsprop sign_sgd
        signum yogi""",
    contrib: """acprop ademamix adopt madgrad momo momo_adam schedule_free_adamw schedule_free_sgd
        sophia""",
}
SUPPORTED = {
    **{
        name: getattr(m, name)(RATE)
        for m, names in NAMES_BY_MODULE.items()
        for name in names.split()
    },
    "adadelta": optax.adadelta(0.02),
    "adagrad": optax.adagrad(3e-3),
    "lars": optax.lars(1e-2),
    "noisy_sgd": optax.noisy_sgd(RATE, key=0),
    "novograd": optax.novograd(1e-3),
    "rprop": optax.rprop(1e-5, max_step_size=RATE),
    "sgd": optax.sgd(RATE / 100, 0.99),
    "sm3": optax.sm3(3e-3),
    "cocob": contrib.cocob(),
    "dadapt_adamw": contrib.dadapt_adamw(),
    "galore": contrib.galore(RATE, rank=32),
    "muon": contrib.muon(10 * RATE),
    "simplified_ademamix": contrib.simplified_ademamix(RATE / 100),
    "sam": contrib.sam(optax.adam(RATE), optax.chain(contrib.normalize(), optax.sgd(0.01))),
    "MultiSteps": optax.MultiSteps(optax.adam(8 * RATE), 8).gradient_transformation(),
    "injected rate": optax.inject_hyperparams(optax.lion, ("b1", "b2"))(RATE),
}


def compute_relative_distance(tx, take_step, dtype=BF16, scale=1, start=START, **keywords):
    """Returns the distance moved, relative to a float32 run of a third of the full distance."""

    def compute_loss(params):
        return scale * ((params.astype(float) - TARGET) ** 2).sum() / 2

    def trace_distance(params):
        def body(current_state, _):
            value, grads = jax.value_and_grad(compute_loss)(current_state[0])
            extra = {name: {"value": value, "obj_fn": compute_loss}[name] for name in keywords}
            current_state = take_step(tx, *current_state, grads, **extra)
            return current_state, jnp.vdot(
                params - TARGET, params.astype(float) - current_state[0]
            ) / params.size

        # The scan also checks that every leaf of the state keeps its dtype.
        return jax.lax.scan(body, (params, tx.init(params)), length=1000)[1]

    full, half = jax.jit(lambda x: (trace_distance(x.astype(float)), trace_distance(x)))(
        start.astype(dtype)
    )
    last = np.argmax(np.r_[full[:-1] > 1, True])
    return half[last] / full[last]


def take_whole_step(tx, params, state, grads, **extra_args):
    return bc.apply_gradients(tx, grads, state, params, **extra_args)


def add_step_counter(tx):
    return optax.chain(tx, bc.round_stochastically())


@pytest.mark.optimized
@pytest.mark.parametrize("name", SUPPORTED)
def test_bfloat16_moves_as_far_as_float32(name):
    needs = {"sophia": "obj_fn", "momo": "value", "momo_adam": "value", "polyak_sgd": "value"}
    keywords = {needs[name]: True} if name in needs else {}
    fraction = compute_relative_distance(
        add_step_counter(SUPPORTED[name]), take_whole_step, **keywords
    )
    assert_close(fraction, 1, rtol=0.03)


@pytest.mark.optimized
@pytest.mark.parametrize("take_step", [take_optax_step, take_whole_step])
@pytest.mark.parametrize("wrap", [bc.guard, lambda tx: bc.accumulate(bc.guard(tx), 2)])
@pytest.mark.parametrize("name", ["sgd", "adafactor", "schedule_free_adamw"])
def test_bfloat16_moves_as_far_as_float32_inside_the_wrappers(name, wrap, take_step):
    assert_close(compute_relative_distance(wrap(SUPPORTED[name]), take_step), 1, rtol=0.03)


@pytest.mark.optimized
@pytest.mark.parametrize("name", ["lion", "sgd", "adam"])
def test_float16_with_small_gradients(name):
    tx = optax.sgd(RATE * 100, 0.99) if name == "sgd" else SUPPORTED[name]
    if name == "adam":  # Squared gradients underflow in float16.
        tx = tx._replace(init=lambda params: SUPPORTED[name].init(params.astype(float)))
    assert_close(
        compute_relative_distance(add_step_counter(tx), take_whole_step, F16, scale=1e-4),
        1,
        rtol=0.03,
    )


DISTANCE_BASED = [
    contrib.dog(),
    contrib.dowg(),
    contrib.prodigy(),
    contrib.mechanize(optax.adam(1.0)),
]
DISTANCE_BASED += [optax.lbfgs(), optax.scale_by_distance_over_gradients()]
WITH_SECOND_MOMENTS = """adabelief adadelta adafactor adagrad adam adan amsgrad novograd rmsprop
    sm3 yogi acprop ademamix dadapt_adamw madgrad momo_adam schedule_free_sgd
    simplified_ademamix sophia"""


@pytest.mark.parametrize(
    ("tx", "dtype", "cause"),
    [
        *((tx, BF16, "how far the params have moved") for tx in DISTANCE_BASED),
        *(
            (SUPPORTED[name], F16, "float16 lacks the range.*cast")
            for name in WITH_SECOND_MOMENTS.split()
        ),
        (optax.inject_hyperparams(optax.sgd)(RATE, 0.99), BF16, "0.999 is 1"),
        (contrib.reduce_on_plateau(), BF16, "small decrease of the loss"),
    ],
)
def test_an_optimizer_that_is_wrong_with_any_rounding_raises(tx, dtype, cause):
    def take_first_step(tx, take_step, params):
        return take_step(tx, params, tx.init(params), params)

    for step_mode in [(add_step_counter(tx), take_whole_step), (bc.guard(tx), take_optax_step)]:
        with pytest.raises(ValueError, match=cause):
            jax.eval_shape(functools.partial(take_first_step, *step_mode), START.astype(dtype))


@pytest.mark.parametrize("inner", [bc.adam(RATE), optax.adam(RATE), optax.adam(RATE, 0, 0)])
@pytest.mark.parametrize(
    ("wrap", "take_steps"), [(lambda tx: tx, scan_apply_gradients), (bc.guard, scan_updates)]
)
def test_restarted_counts_do_not_repeat_the_noise(inner, wrap, take_steps):
    tx, ones = wrap(optax.lookahead(inner, 5, 0.5, reset_state=True)), jnp.ones(1024, BF16)
    pair = take_steps(tx, optax.LookaheadParams.init_synced(ones), jnp.ones((2000, 1024), BF16))[-2]
    assert_close(np.float32(pair.slow).mean(), 0.9, atol=3e-3)
    assert (pair.slow < 0.99).all()  # With repeating noise, 90% of the elements never change.


def test_a_skipped_step_keeps_the_bits_of_low_precision_state():
    tx, gradients = bc.guard(SUPPORTED["schedule_free_adamw"]), sample_normal(3, 64, 64, dtype=BF16)
    params, state = scan_apply_gradients(tx, START, gradients)
    for take_steps in (scan_updates, scan_apply_gradients):
        after, skipped = take_steps(tx, params, gradients * np.nan, state)[-2:]
        assert_same_bits((after, skipped.inner_state), (params, state.inner_state))
