"""The state tools and checkpoints, on a state of ``map_layers``."""

import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, assert_same_bits, get_types, index_tree
from stacked_model import create_params

import optax_biascorr as bc

pytestmark = pytest.mark.lenient
PARAMS = create_params()
GRADIENTS = [create_params(seed=seed) for seed in range(1, 4)]
RATE = optax.linear_schedule(0.1, 0, 10)
INNER = bc.guard(optax.chain(bc.adamw(RATE), bc.average_params(0.9)))
MAPPED = bc.map_layers(INNER, "layers")
apply_gradients = jax.jit(bc.apply_gradients, static_argnums=0)


def train(tx, gradients=GRADIENTS, params=PARAMS, state=None):
    state = tx.init(params) if state is None else state
    for gradient in gradients:
        params, state = apply_gradients(tx, gradient, state, params)
    return params, state


def insert_nan(gradient, layer_index):
    bias = gradient["layers"]["bias"].at[layer_index].set(np.nan)
    return gradient | {"layers": gradient["layers"] | {"bias": bias}}


@pytest.mark.parametrize("serialize", [lambda state: state, flax.serialization.to_state_dict])
def test_diagnostics_are_scalars_for_the_model(serialize):
    gradients = [optax.tree.scale(np.nan, PARAMS), *GRADIENTS[:2], optax.tree.scale(1e25, PARAMS)]
    state = serialize(train(MAPPED, gradients)[1])
    expected = bc.diagnostics(train(INNER, gradients)[1])
    assert get_types(bc.diagnostics(state)) == get_types(expected)
    assert_close(jax.jit(bc.diagnostics)(state), expected)
    assert bc.step_count(state) == 3 and expected["total_skips"] == 1


def test_diagnostics_keep_the_batch_axis_of_vmap():
    def compute_state(scale):
        return MAPPED.update(optax.tree.scale(scale, PARAMS), MAPPED.init(PARAMS), PARAMS)[1]

    values = bc.diagnostics(jax.vmap(compute_state)(jnp.array([1.0, np.nan])))
    assert values["step"].tolist() == [1, 0] and values["total_skips"].tolist() == [0, 1]
    assert_close(values["grad_norm"][0], optax.tree.norm(PARAMS))


def test_averaged_params_use_the_factor_of_each_layer():
    params, state = train(MAPPED, [insert_nan(GRADIENTS[0], 1), *GRADIENTS[1:]])
    layers = bc.averaged_params(state, params)["layers"]
    for index, gradients in enumerate([GRADIENTS, GRADIENTS[1:]]):
        expected = bc.averaged_params(*train(INNER, gradients)[::-1])["layers"]
        assert_close(index_tree(layers, index), index_tree(expected, index))


@pytest.mark.parametrize("lazy", [None, "row"])
@pytest.mark.parametrize("selected", [True, np.array([False, True, False])])
def test_reset_restarts_the_selected_layers(selected, lazy):
    tx = bc.map_layers(bc.adam(0.1, lazy=lazy), "layers")
    state = train(tx)[1]
    where = {"embedding": False, "layers": selected}
    updates, old_updates, new_updates = (
        tx.update(PARAMS, x)[0] for x in (bc.reset(state, where), state, tx.init(PARAMS))
    )
    assert_close(updates["embedding"], old_updates["embedding"])
    for index, is_reset in enumerate(np.broadcast_to(selected, 3)):
        expected = new_updates if is_reset else old_updates
        assert_close(index_tree(updates["layers"], index), index_tree(expected["layers"], index))


def test_reset_raises_for_one_leaf_of_a_layer_without_lazy():
    where = {"embedding": False, "layers": {"bias": np.arange(3) == 1, "kernel": False}}
    with pytest.raises(ValueError, match='lazy="leaf"'):
        bc.reset(MAPPED.init(PARAMS), where)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (INNER, MAPPED),
        (MAPPED, INNER),
        (MAPPED, bc.map_layers(INNER, [("layers", "bias"), ("layers", "kernel")])),
        (MAPPED, bc.map_layers(INNER, "layers", offload=True)),
        (bc.map_layers(INNER, "layers", offload=True), bc.accumulate(MAPPED, 1)),
    ],
)
def test_transfer_continues_a_running_job(old, new):
    params, state = train(old, [optax.tree.scale(np.nan, PARAMS), *GRADIENTS])
    new_state = bc.transfer(state, new.init(params))
    assert get_types(new_state) == get_types(new.init(params))
    actual, expected = (
        train(new, GRADIENTS, params, new_state),
        train(old, GRADIENTS, params, state),
    )
    assert_close(actual[0], expected[0])
    assert_close(bc.averaged_params(*actual[::-1]), bc.averaged_params(*expected[::-1]))
    assert bc.step_count(actual[1]) == 6 and bc.diagnostics(actual[1])["total_skips"] == 1


@pytest.mark.parametrize("inner", [bc.adamw(RATE), optax.adamw(RATE)])
def test_transfer_converts_from_and_to_optax(inner):
    plain, mapped, betas = (
        optax.adamw(RATE),
        bc.map_layers(inner, "layers"),
        {"b1": 0.9, "b2": 0.999},
    )
    expected, _ = train(plain, GRADIENTS * 3)
    params, state = train(plain)
    params, state = train(
        mapped, GRADIENTS, params, bc.transfer(state, mapped.init(params), **betas)
    )
    params, _ = train(plain, GRADIENTS, params, bc.transfer(state, plain.init(params), **betas))
    assert_close(params, expected, atol=1e-5)


def get_corrected_moments(state):
    """Returns those of the stacked kernels, and of the embedding."""
    stages = jax.tree.leaves(state, lambda node: isinstance(node, bc.MomentsState))
    results = {}
    for stage in (stage for stage in stages if isinstance(stage, bc.MomentsState)):
        for index, moment in enumerate([stage.mu, stage.nu]):
            factor = np.reshape(stage.moment_weights[..., index, 0], (-1, 1, 1))
            leaves = {"kernel": moment["layers"]["kernel"], "embedding": moment["embedding"]}
            results |= {(k, index): x / factor for k, x in leaves.items() if x is not None}
    return results


def test_transfer_keeps_the_corrected_moments_of_a_layer_that_has_skipped():
    inner = bc.guard(bc.adamw(RATE), spike=6)
    _, state = train(bc.map_layers(inner, "layers"), [insert_nan(GRADIENTS[0], 1), *GRADIENTS[1:]])
    new_state = bc.transfer(state, inner.init(PARAMS))
    assert_close(get_corrected_moments(new_state), get_corrected_moments(state), atol=0)
    assert bc.step_count(new_state) == 3
    assert new_state.statistics.norms_seen == 0  # A layer's usual norm is not the model's.


def test_transfer_drops_an_average_whose_layers_have_different_factors():
    params, state = train(MAPPED, [insert_nan(GRADIENTS[0], 1), *GRADIENTS[1:]])
    with pytest.warns(UserWarning, match="params_average"):
        new_state = bc.transfer(state, INNER.init(params))
    assert_same_bits(bc.averaged_params(new_state, params), params)


def test_reindex_changes_any_axis_but_the_layers():
    inner = bc.adam(0.1, lazy=(-1,))
    tx, indices = bc.map_layers(inner, "layers"), {"embedding": None, "layers": [3, -1, 0]}
    gradients = PARAMS | {"layers": jax.tree.map(lambda x: x[..., :3], PARAMS["layers"])}
    actual, expected = (
        x.update(gradients, bc.reindex(train(x)[1], indices, -1))[0] for x in (tx, inner)
    )
    assert_close(actual, expected)
    with pytest.raises(ValueError, match="changes the layer axis"):
        bc.reindex(tx.init(PARAMS), {"embedding": None, "layers": [1, 0, 2]})


@pytest.mark.parametrize("offload", [False, True])
def test_a_saved_state_is_restored_whole(offload):
    inner = bc.guard(bc.adamw(RATE, mu_dtype="int8", nu_dtype="int8"), 1.0)
    tx, params = bc.map_layers(inner, "layers", offload=offload), create_params(jnp.bfloat16, 64)
    job = train(tx, [params], params)
    bc.Checkpointer("run").save(1, job)
    restored = (
        bc.Checkpointer("run").restore(jax.eval_shape(lambda x: (x, tx.init(x)), params)).tree
    )
    assert get_types(restored) == get_types(job)
    assert_same_bits(restored, job)
    assert_same_bits(pickle.loads(pickle.dumps(job)), job)
    assert_same_bits(flax.serialization.from_bytes(job, flax.serialization.to_bytes(job)), job)
    state = bc.transfer(bc.Checkpointer("run").restore(None).tree["1"], inner.init(params))
    assert_same_bits(state, bc.transfer(job[1], inner.init(params)))


def test_a_layer_with_nan_moments_is_not_saved():
    _, state = train(bc.map_layers(bc.adam(0.1), "layers"), [insert_nan(PARAMS, 2)])
    with pytest.raises(ValueError, match=r"\['bias'\].* are not finite"):
        bc.Checkpointer("run").save(1, state)
