"""``stateful_stage``."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from helpers import (
    assert_close,
    assert_same_bits,
    compute_updates,
    create_small_tree,
    index_tree,
    scan_updates,
)

import optax_biascorr as bc

PARAMS, EARLIER, LATER = (
    create_small_tree(),
    create_small_tree(12, seed=1),
    create_small_tree(8, seed=2),
)


def round_trip_msgpack(tree):
    return serialization.msgpack_restore(serialization.to_bytes(jax.device_get(tree)))


def create_slow_average(rate=0.1):
    return bc.stateful_stage(
        ["slow"],
        lambda retained, m: {"slow": optax.incremental_update(m.gradient, retained["slow"], rate)},
        lambda retained, m: dataclasses.replace(m, mu=optax.tree.add(m.mu, retained["slow"])),
    )


def custom_stage(lazy="row"):
    stages = (
        bc.track_moments(lazy=lazy),
        bc.correct_bias(),
        create_slow_average(),
        bc.scale_by_moments(),
    )
    return optax.chain(*stages)


@pytest.mark.lenient
class TestCustomStatefulStage:
    def test_a_skipped_update_keeps_the_fields(self):
        microbatches = jax.tree.map(lambda g: g.repeat(2, axis=0).at[2].set(jnp.nan), EARLIER)
        state = scan_updates(bc.accumulate(bc.guard(custom_stage(None)), 2), PARAMS, microbatches)[
            2
        ]
        expected = scan_updates(
            custom_stage(None), PARAMS, index_tree(EARLIER, np.arange(12) != 1)
        )[2]
        assert_close(state.inner_state.inner_state, expected)

    def test_lazy_applies_to_the_fields(self):
        updates = compute_updates(custom_stage(), EARLIER["w"].at[3:9, 1].set(0))
        rows = np.r_[:3, 9:12]
        assert_close(updates[rows, 1], compute_updates(custom_stage(), EARLIER["w"][rows, 1]))

    def test_reset_zeroes_the_fields(self):
        state = bc.reset(scan_updates(custom_stage(), PARAMS, EARLIER)[2], {"b": False, "w": True})
        assert_same_bits(
            compute_updates(custom_stage(), LATER, state)["w"],
            compute_updates(custom_stage(), LATER)["w"],
        )

    def test_transfer_copies_the_fields(self):
        state, tx = scan_updates(custom_stage(None), PARAMS, EARLIER)[2], bc.guard(custom_stage())
        moved = bc.transfer(round_trip_msgpack(state), tx.init(PARAMS))
        assert_close(
            compute_updates(tx, LATER, moved), compute_updates(custom_stage(None), LATER, state)
        )
        with pytest.warns(UserWarning, match="slow was dropped"):
            plain = bc.transfer(state, bc.adam(1.0).init(PARAMS))
        with pytest.warns(UserWarning, match="slow starts at zero"):
            bc.transfer(plain, tx.init(PARAMS))
