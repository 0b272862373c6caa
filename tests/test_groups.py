"""``lazy``: update groups that are skipped independently."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    assert_close,
    compute_reference_updates,
    compute_updates,
    create_small_tree,
    sample_normal,
    scan_updates,
)
from jax.sharding import AxisType

import optax_biascorr as bc

PARAMS, GRADIENTS = create_small_tree(), create_small_tree(6, seed=1)


@pytest.mark.parametrize(("lazy", "peak"), [(None, 6.57), ("leaf", 1), ("row", 1)])
def test_a_late_parameter_takes_ordinary_steps_only_if_lazy(lazy, peak):
    gradients = jnp.zeros((10_100, 2, 2)).at[10_000:].set(2)
    steps = -compute_updates(bc.adam(1.0, lazy=lazy), gradients)[10_000:]
    assert_close(steps.max(), peak, rtol=1e-3)
    assert steps.min() > 0.9999


def test_lazy_leaf_updates_for_one_tiny_or_nan_element():
    gradients = {"tiny": jnp.array([[0, 1e-30]]), "nan": jnp.array([[0, np.nan]])}
    state = scan_updates(bc.adam(1.0, lazy="leaf"), {k: jnp.ones(2) for k in gradients}, gradients)[
        2
    ]
    assert_close([weights[0, 0] for weights in state[0].moment_weights.values()], [0.1, 0.1])


def test_unused_embedding_rows_in_a_partition_neither_move_nor_decay():
    groups = {"embedding": bc.adamw(0.1, weight_decay=1, lazy="row"), "dense": bc.adamw(0.1)}
    tx = optax.partition(groups, {"w": "embedding", "b": "dense"})
    gradients = {"w": GRADIENTS["w"].at[1:, 2].set(0), "b": GRADIENTS["b"].at[1:].set(0)}
    updates = scan_updates(tx, PARAMS, gradients)[0]
    assert not updates["w"][1:, 2].any()
    assert updates["w"][:, :2].all() and updates["b"].all()


@pytest.mark.parametrize("lazy", [(0, 1), [1, np.int64(-4), 7]])
def test_an_unused_expert_keeps_its_own_moments(lazy):
    gradients = sample_normal(300, 2, 3, 2, 2).at[:290, 1, 2].set(0)
    steps = -compute_updates(bc.adam(1.0, lazy=lazy), gradients)
    assert not steps[:290, 1, 2].any()
    assert_close(steps[290:, 1, 2], compute_reference_updates(gradients[290:, 1, 2]))
    assert_close(steps[:, 1, 1], compute_reference_updates(gradients[:, 1, 1]))


@pytest.mark.parametrize("kind", [None, AxisType.Auto, AxisType.Explicit])
def test_one_nonzero_element_updates_a_long_column(kind):
    gradient = jnp.zeros((4160, 4)).at[jnp.array([0, 2077, 4159]), jnp.array([0, 1, 3])].set(1)
    if kind:
        mesh = jax.make_mesh((8,), ("x",), (kind,))
        gradient = jax.device_put(gradient, jax.NamedSharding(mesh, jax.P("x")))
    tx = bc.track_moments(lazy=(-1,))
    moments = jax.jit(lambda g: tx.update(g, tx.init(g))[0])(gradient)
    assert moments.observed.tolist() == [[True, True, False, True]]
