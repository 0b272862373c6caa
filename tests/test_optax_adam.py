"""Distinguishing Optax's Adam from optimizers with the same state fields."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from helpers import (
    assert_close,
    compute_updates,
    create_small_tree,
    index_tree,
    sample_normal,
    scan_updates,
)

import optax_biascorr as bc

PARAMS, EARLIER, LATER = (
    create_small_tree(),
    create_small_tree(12, seed=1),
    create_small_tree(8, seed=2),
)


BETAS = {"b1": 0.9, "b2": 0.999}


def round_trip_msgpack(tree):
    return serialization.msgpack_restore(serialization.to_bytes(jax.device_get(tree)))


@pytest.mark.lenient
@pytest.mark.parametrize("plain", [False, True], ids=["with classes", "from msgpack"])
@pytest.mark.parametrize(
    ("tx", "gradients"),
    [
        (optax.novograd(0.1), EARLIER),
        (optax.adabelief(0.1), index_tree(EARLIER, np.s_[:1])),
        (optax.contrib.adopt(0.1), optax.tree.scale(1e-3, EARLIER)),
        (optax.adamax(0.1), index_tree(EARLIER, np.s_[:1])),
        (optax.adamax(0.1), optax.tree.scale(1e6, EARLIER)),
        (optax.adamax(0.1), EARLIER | {"b": 0 * EARLIER["b"]}),
        (optax.yogi(0.1), EARLIER | {"b": 0 * EARLIER["b"]}),
        (optax.rmsprop(0.1, centered=True, bias_correction=True), index_tree(EARLIER, np.s_[:1])),
    ],
)
def test_other_optimizers_with_adams_fields_raise(tx, gradients, plain):
    state = scan_updates(tx, PARAMS, gradients)[2]
    with pytest.raises(ValueError, match=r"not Adam's|cannot be those of Adam"):
        bc.transfer(
            round_trip_msgpack(state) if plain else state, bc.adam(0.1).init(PARAMS), **BETAS
        )


@pytest.mark.lenient
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(("b1", "b2"), [(0.9, 0.999), (0.99, 0.9), (0.0, 0.5)])
def test_a_real_adam_state_is_never_rejected(dtype, b1, b2):
    growth = (b2 / max(b1, 0.4)) ** jnp.arange(40.0)[:, None]  # the worst case for the bound
    gradients = jnp.hstack(
        [sample_normal(40, 64) * 10.0 ** jnp.linspace(-30, 2, 64), growth / 99, 0 * growth]
    )
    for steps in (1, 2, 40):
        tx = optax.chain(optax.scale_by_adam(b1, b2, 1e-3), optax.set_to_zero())
        params = jnp.zeros(66, dtype)
        state = scan_updates(tx, params, gradients[:steps].astype(dtype))[2]
        assert bc.step_count(bc.transfer(state, bc.adam(1.0).init(params), b1=b1, b2=b2)) == steps


@pytest.mark.lenient
def test_another_optimizer_in_a_group_of_its_own_is_copied():
    def create_optimizer(module):
        return optax.partition({0: module.adam(0.1), 1: optax.adabelief(0.1)}, {"b": 0, "w": 1})

    state = scan_updates(create_optimizer(optax), PARAMS, EARLIER)[2]
    moved = bc.transfer(state, create_optimizer(bc).init(PARAMS), **BETAS)
    assert_close(
        compute_updates(create_optimizer(bc), LATER, moved),
        compute_updates(create_optimizer(optax), LATER, state),
        3e-5,
    )
