"""``map_layers``, against a Python loop over independent Optax optimizers."""

import functools
import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    assert_close,
    assert_same_bits,
    get_types,
    index_tree,
    sample_normal,
    take_optax_step,
)
from optax import contrib
from stacked_model import LAYER_COUNT, create_params

import optax_biascorr as bc

pytestmark = pytest.mark.lenient
PARAMS = create_params()
GRADIENTS = [create_params(seed=seed) for seed in range(1, 5)]
INT8 = {"mu_dtype": "int8", "nu_dtype": "int8"}


def take_whole_step(tx, params, state, gradients, **extra_args):
    return bc.apply_gradients(tx, gradients, state, params, **extra_args)


both_interfaces = pytest.mark.parametrize("take_step", [take_optax_step, take_whole_step])


def train(tx, params, gradients, take_step=take_optax_step, **extra_args):
    step, state = jax.jit(functools.partial(take_step, tx, **extra_args)), tx.init(params)
    for gradient in gradients:
        params, state = step(params, state, gradient)
    return params, state


def train_each_layer(tx, params, gradients, **extra_args):
    """Runs one optimizer for the embedding, and one for each layer."""
    step = jax.jit(functools.partial(take_optax_step, tx, **extra_args))

    def train_subtree(select):
        subtree = select(params)
        state = tx.init(subtree)
        for gradient in gradients:
            subtree, state = step(subtree, state, select(gradient))
        return subtree

    layers = [
        train_subtree(lambda tree, i=i: {"layers": index_tree(tree["layers"], i)})
        for i in range(LAYER_COUNT)
    ]
    shared = train_subtree(lambda tree: {"embedding": tree["embedding"]})
    return shared | jax.tree.map(lambda *leaves: np.stack(leaves), *layers)


def select_matrices(params):
    return jax.tree.map(lambda leaf: leaf.ndim == 2, params)


def clip_before(tx):
    return optax.chain(optax.clip_by_global_norm(0.5), tx)


OPTIMIZERS = {
    "clipped adamw": clip_before(
        optax.adamw(optax.linear_schedule(0.1, 0, 9), mask=select_matrices)
    ),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=8),
    "lamb": optax.lamb(0.1),
    "sm3": optax.sm3(0.1),
    "noisy_sgd": optax.noisy_sgd(0.1, key=0),
    "muon": contrib.muon(0.1),
    "prodigy": contrib.prodigy(estim_lr0=0.1),
    "schedule_free": contrib.schedule_free_adamw(0.1),
    "MultiSteps": optax.MultiSteps(optax.adam(0.1), 2),
    "inject_hyperparams": optax.inject_hyperparams(optax.adam)(0.1),
    "flatten": optax.flatten(optax.adam(0.1)),
    "reduce_on_plateau": optax.chain(optax.sgd(0.1), contrib.reduce_on_plateau(patience=1)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_layer_has_an_independent_optax_optimizer(name):
    inner = optax.with_extra_args_support(OPTIMIZERS[name])
    expected = train_each_layer(inner, PARAMS, GRADIENTS, value=1.0)
    for take_step in (take_optax_step, take_whole_step):
        params, _ = train(bc.map_layers(inner, "layers"), PARAMS, GRADIENTS, take_step, value=1.0)
        assert_close(params, expected, atol=1e-5)


@both_interfaces
def test_a_layer_skips_alone_and_its_bias_correction_stays_exact(take_step):
    gradients = [jax.tree.map(np.array, gradient) for gradient in GRADIENTS]
    gradients[1]["layers"]["bias"][2, 0] = np.nan
    tx = bc.map_layers(bc.guard(bc.adamw(0.1), 0.5), "layers")
    params, state = train(tx, PARAMS, gradients, take_step)
    reference = optax.apply_if_finite(clip_before(optax.adamw(0.1)), 1)
    assert_close(params, train_each_layer(reference, PARAMS, gradients), atol=1e-5)
    assert state.layer_states[".layers"].total_skips.tolist() == [0, 0, 1]


@both_interfaces
def test_masks_and_labels_are_trees_like_the_params(take_step):
    labels = {"embedding": "train", "layers": {"bias": "train", "kernel": "freeze"}}
    mask = {"embedding": False, "layers": True}
    groups = {"train": bc.adamw(0.1, weight_decay=1.0, mask=mask), "freeze": optax.set_to_zero()}
    inner = optax.partition(groups, labels)
    params, _ = train(bc.map_layers(inner, "layers"), PARAMS, GRADIENTS, take_step)
    assert_close(params, train(inner, PARAMS, GRADIENTS)[0])
    assert_same_bits(params["layers"]["kernel"], PARAMS["layers"]["kernel"])


@both_interfaces
def test_stacks_have_different_lengths_and_nested_names(take_step):
    def create_tree(seed):
        encoder, decoder = sample_normal(2, 4, seed=seed), sample_normal(5, 3, seed=seed + 1)
        return {"model": [encoder, {"decoder": decoder}]}

    tx = bc.map_layers(optax.clip_by_global_norm(1.0), [("model", 0), ("model", 1, "decoder")])
    params, gradients = create_tree(0), optax.tree.scale(9.0, create_tree(2))
    expected = jax.tree.map(
        lambda p, g: p + g / np.linalg.norm(g, axis=1, keepdims=True), params, gradients
    )
    assert_close(train(tx, params, [gradients], take_step)[0], expected)


@both_interfaces
@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: bc.guard(tx, 1.0),
        lambda tx: bc.accumulate(bc.guard(tx), 2),
        lambda tx: optax.chain(optax.clip(0.1), tx),
        lambda tx: optax.MultiSteps(tx, 2, should_skip_update_fn=optax.skip_not_finite),
    ],
)
def test_it_is_an_ordinary_transformation_inside_wrappers(wrap, take_step):
    gradients = [*GRADIENTS, optax.tree.scale(np.inf, PARAMS), *GRADIENTS[:3]]
    inner = optax.chain(bc.adam(0.1), optax.trace(0.5))
    params, state = train(wrap(bc.map_layers(inner, "layers")), PARAMS, gradients, take_step)
    expected_params, expected_state = train(wrap(inner), PARAMS, gradients, take_step)
    assert_close(params, expected_params, atol=1e-5)
    assert_close(bc.diagnostics(state), bc.diagnostics(expected_state))


@both_interfaces
def test_accumulate_and_half_life_inside_get_the_sample_weight(take_step):
    inner = bc.accumulate(bc.adam(0.1, b2=bc.half_life(100)), 2)
    results = []
    for tx in (inner, bc.map_layers(inner, "layers")):
        params, state = PARAMS, tx.init(PARAMS)
        step = jax.jit(functools.partial(take_step, tx))
        for gradient, weight in zip(GRADIENTS, [30, 0, 5, 70], strict=True):
            params, state = step(params, state, gradient, weight=weight)
        results.append((params, bc.diagnostics(state)))
    assert_close(*results)


def test_lookahead_has_both_copies_of_each_layer():
    inner, params = (
        optax.lookahead(optax.adam(0.1), 2, 0.5),
        optax.LookaheadParams.init_synced(PARAMS),
    )
    actual, _ = train(bc.map_layers(inner, "layers"), params, GRADIENTS)
    assert_close(actual, train(inner, params, GRADIENTS)[0])


def test_a_state_that_optax_promotes_keeps_its_precision():
    params, inner = create_params(jnp.bfloat16), optax.adam(0.1)
    tx = bc.map_layers(inner, "layers")
    nu = tx.update(GRADIENTS[0], tx.init(params))[1].layer_states[".layers"][0].nu["layers"]
    expected = inner.update(GRADIENTS[0], inner.init(params))[1][0].nu["layers"]
    assert get_types(nu) == get_types(expected)
    assert_close(nu, expected, atol=0)


def test_leaves_without_gradients_pass_through():
    model = {
        "layers": eqx.filter_vmap(lambda key: eqx.nn.MLP(2, 2, 4, 1, key=key))(
            jax.random.split(jax.random.key(0), 3)
        ),
        "count": jnp.arange(3),
    }
    gradients, inner = eqx.filter(model, eqx.is_inexact_array), bc.adamw(0.1)
    tx = bc.map_layers(inner, ["layers", "count"])
    state = bc.map_layers(inner, "layers").init(gradients)
    with pytest.raises(ValueError, match="not created by a map_layers of"):
        bc.apply_gradients(tx, gradients, state, model)
    actual, _ = bc.apply_gradients(bc.map_layers(inner, "layers"), gradients, state, model)
    expected, _ = bc.apply_gradients(inner, gradients, inner.init(gradients), model)
    assert actual["layers"].activation is model["layers"].activation
    assert_close(eqx.filter(actual, eqx.is_array), eqx.filter(expected, eqx.is_array))


def test_eager_steps_compile_once():
    traced_counts = []
    tx = bc.map_layers(bc.adam(lambda count: traced_counts.append(count) or 0.1), "layers")
    state = tx.init(PARAMS)
    for weight, gradient in enumerate(GRADIENTS, 1):
        _, state = tx.update(gradient, state, PARAMS, weight=weight)
    assert len(traced_counts) == 2 and bc.step_count(state) == len(GRADIENTS)


@pytest.mark.parametrize(
    ("inner", "take_step"),
    [
        (bc.adam(1e-3, **INT8), take_optax_step),
        (bc.guard(bc.adam(1e-3, mu_dtype="bfloat16", nu_dtype="int8")), take_whole_step),
        (bc.accumulate(bc.adam(1e-3, **INT8), 2, dtype="bfloat16"), take_whole_step),
        (bc.guard(optax.adam(1e-3)), take_optax_step),
        (optax.adam(1e-3), take_whole_step),
    ],
)
def test_equal_layers_get_independent_rounding_noise(inner, take_step):
    def repeat_layer(layer):
        return {name: jnp.stack([layer] * 2).astype(jnp.bfloat16) for name in "ab"}

    params = repeat_layer(jnp.ones((64, 128)))
    gradients = [repeat_layer(1 + sample_normal(64, 128, seed=seed) / 9) for seed in range(2)]
    result = train(bc.map_layers(inner, ["a", "b"]), params, gradients, take_step)
    leaves_by_field = {}
    for path, leaf in jax.tree.leaves_with_path(result):
        if leaf.shape == (2, 64, 128):
            field = [
                key for key in map(str, path) if key not in ("['a']", "['b']", "['.a']", "['.b']")
            ]
            leaves_by_field.setdefault(tuple(field), []).extend(np.float32(leaf).reshape(2, -1))
    assert len(leaves_by_field) >= 3
    for layers in leaves_by_field.values():
        assert all(np.mean(a != b) > 0.1 for a, b in itertools.combinations(layers, 2))
    moved = np.float32(jax.tree.leaves(result[0])).reshape(4, -1) != 1
    assert abs(np.corrcoef(moved) - np.eye(4)).max() < 0.05


def test_a_stage_that_undoes_the_rounding_raises_also_after_a_valid_use():
    params, tx = create_params(jnp.bfloat16), bc.map_layers(bc.adam(0.1), "layers")
    train(tx, params, [params])
    with pytest.raises(ValueError, match=r"a later stage of optax\.chain"):
        train(optax.chain(tx, optax.scale(0.5)), params, [params])


def get_fetched_shapes(jaxpr):
    """Returns the shape of each array that ``jaxpr`` copies from the host."""
    shapes = [
        old.aval.shape
        for equation in jaxpr.eqns
        if equation.primitive.name == "device_put"
        for old in equation.invars
        if old.aval.memory_space is jax.memory.Space.Host
    ]
    return shapes + [
        x for body in jax.extend.core.subjaxprs(jaxpr) for x in get_fetched_shapes(body)
    ]


@both_interfaces
@pytest.mark.parametrize("wrap", [lambda tx: tx, bc.guard])
def test_an_offloaded_state_is_fetched_one_layer_at_a_time(wrap, take_step):
    params, inner = create_params(jnp.bfloat16, width=64), bc.guard(bc.adamw(0.1, **INT8), 1.0)
    tx = wrap(bc.map_layers(inner, "layers", offload=True))
    new_params, state = train(tx, params, [params] * 2, take_step)
    assert get_types(state) == get_types(tx.init(params))
    layers_state = getattr(state, "inner_state", state)
    assert {x.sharding.memory_kind for x in jax.tree.leaves(layers_state)} == {"pinned_host"}
    expected = train(wrap(bc.map_layers(inner, "layers")), params, [params] * 2, take_step)
    assert_same_bits((new_params, state), expected)

    shapes = get_fetched_shapes(
        jax.make_jaxpr(functools.partial(take_step, tx))(params, state, params)
    )
    assert (1, 64, 64) in shapes and (LAYER_COUNT, 64, 64) not in shapes


def test_tree_map_params_finds_the_moments():
    tx = bc.map_layers(bc.guard(bc.adam(0.1)), "layers")
    state = optax.tree_map_params(tx, lambda x: x + 1, tx.init(PARAMS))
    assert sum(np.sum(x) for x in jax.tree.leaves(state)) == 2 * optax.tree.size(PARAMS)


@pytest.mark.parametrize(
    ("stacks", "message"),
    [
        ("layer", r"names \['layer'\], where the params have no array. They have \['embedding'\]"),
        (("layers", "embedding"), "A tuple is the path of one stack"),
        ((), r"\['layers'\]\['bias'\] has shape \(3, 16\) and \['embedding'\] \(64, 16\)"),
        (["layers", ("layers", "bias")], "overlap"),
        ([], "empty list"),
    ],
)
def test_invalid_stacks_raise(stacks, message):
    with pytest.raises(ValueError, match=message):
        bc.map_layers(bc.adam(0.1), stacks).init(PARAMS)


def test_invalid_calls_raise():
    tx = bc.map_layers(bc.adam(0.1), "layers")
    shorter = PARAMS | {"layers": index_tree(PARAMS["layers"], slice(2))}
    with pytest.raises(ValueError, match="has 2 layers, but its state"):
        tx.update(shorter, tx.init(PARAMS))
    with pytest.raises(ValueError, match=r"has 3 layers, but its gradient"):
        bc.apply_gradients(tx, shorter, tx.init(PARAMS), PARAMS)
    with pytest.raises(ValueError, match="not created by map_layers"):
        tx.update(PARAMS, bc.adam(0.1).init(PARAMS))
    with pytest.raises(ValueError, match="weight must be"):
        bc.apply_gradients(tx, PARAMS, tx.init(PARAMS), PARAMS, weight=-1)
    with pytest.raises(ValueError, match="another map_layers"):
        bc.map_layers(tx, "embedding").init(PARAMS)
    with pytest.raises(ValueError, match="guard's inner contains accumulate"):
        bc.guard(bc.map_layers(bc.accumulate(bc.adam(0.1), 2), "layers")).init(PARAMS)


def test_a_sharded_layer_axis_raises():
    with jax.set_mesh(jax.make_mesh((3,), ("x",))), pytest.raises(ValueError, match="another axis"):
        bc.map_layers(bc.adam(0.1), "layers").init(
            {"layers": jax.device_put(PARAMS["layers"], jax.P("x"))}
        )
