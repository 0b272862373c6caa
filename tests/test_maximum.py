"""AMSGrad's maximum transfers only between states of the same kind, raw or corrected."""

import functools
import pickle

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import serialization
from helpers import assert_close, assert_same_bits, compute_updates, create_small_tree, scan_updates

import optax_biascorr as bc

PARAMS, EARLIER, LATER = (
    create_small_tree(),
    create_small_tree(12, seed=1),
    create_small_tree(8, seed=2),
)


BETAS = {"b1": 0.9, "b2": 0.999}


def round_trip_msgpack(tree):
    return serialization.msgpack_restore(serialization.to_bytes(jax.device_get(tree)))


def chain_with_maximum(order):
    stages = {"I": optax.identity(), "M": bc.track_max(), "C": bc.correct_bias()}
    ends = bc.scale_by_moments(), optax.scale(-0.1)
    return optax.chain(bc.track_moments(), *map(stages.get, order), *ends)


RAW = [
    chain_with_maximum("MC"),
    chain_with_maximum("IMC"),
    optax.chain(
        optax.named_chain(
            ("t", bc.track_moments()), ("i", optax.identity()), ("m", bc.track_max())
        ),
        bc.correct_bias(),
        bc.scale_by_moments(),
    ),
    bc.amsgrad(0.1, bias_correction_nu=False),
]


CORRECTED = [
    optax.amsgrad(0.1),
    bc.amsgrad(0.1),
    chain_with_maximum("CM"),
    chain_with_maximum("ICIM"),
]


RECORDED = {
    0,
    3,
    4,
    5,
}  # indices into RAW + CORRECTED of the optimizers that need no bias_correction_nu=


@pytest.mark.lenient
@pytest.mark.parametrize("source", range(8))
def test_a_maximum_transfers_only_to_one_of_the_same_source(source):
    chains, is_corrected = RAW + CORRECTED, source >= 4
    state = scan_updates(chains[source], PARAMS, EARLIER)[2]
    for target, tx in enumerate(chains):
        move = functools.partial(bc.transfer, state, tx.init(PARAMS), **BETAS)
        if {source, target} - RECORDED:
            with pytest.raises(ValueError, match=r"does not record.*bias_correction_nu=True"):
                move()
            hyperparams = is_corrected if source not in RECORDED else target >= 4
            move = functools.partial(move, bias_correction_nu=hyperparams)
        if is_corrected == (target >= 4):
            assert_same_bits(*(optax.tree.get(s, "nu_max") for s in (move(), state)))
        elif {source, target} <= RECORDED or {source, target} & (RECORDED - {4}):
            with pytest.raises(ValueError, match=r"track_max\(\) (before|after)"):
                move()


@pytest.mark.lenient
@pytest.mark.parametrize(
    "made",
    [
        lambda init: init(PARAMS),
        lambda init: jax.jit(init)(PARAMS),
        lambda init: jax.eval_shape(init, PARAMS),
        lambda init: pickle.loads(pickle.dumps(init(PARAMS))),
        lambda init: round_trip_msgpack(init(PARAMS)),
    ],
)
def test_a_corrected_maximum_never_transfers_into_a_raw_one(made):
    state = scan_updates(optax.amsgrad(0.1), PARAMS, EARLIER)[2]
    raw, corrected = (bc.amsgrad(0.1, bias_correction_nu=flag).init for flag in (False, True))
    with pytest.raises(ValueError, match="AMSGrad maximum"):
        bc.transfer(state, made(raw), **BETAS)
    like = jax.tree.map(jnp.zeros_like, made(corrected))
    assert bc.step_count(bc.transfer(state, like, bias_correction_nu=True, **BETAS)) == 12


@pytest.mark.lenient
def test_optaxs_raw_maximum_transfers_with_bias_correction_nu_false():
    old, new = (module.amsgrad(0.1, bias_correction_nu=False) for module in (optax, bc))
    state = scan_updates(old, PARAMS, EARLIER)[2]
    moved = bc.transfer(state, new.init(PARAMS), bias_correction_nu=False, **BETAS)
    assert_close(compute_updates(new, LATER, moved), compute_updates(old, LATER, state), 3e-5)
