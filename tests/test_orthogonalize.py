"""``muon``, against ``optax.contrib.muon``."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    assert_close,
    assert_same_bits,
    compute_step_errors,
    compute_updates,
    get_types,
    index_tree,
    sample_normal,
    scan_apply_gradients,
    scan_updates,
)
from jax.sharding import AxisType
from optax.contrib import MuonDimensionNumbers as Numbers
from test_sharding import assert_same_shardings

import optax_biascorr as bc

pytestmark = pytest.mark.lenient
SHAPES = {
    "tall": (12, 4),
    "wide": (4, 12),
    "stack": (3, 4, 6),
    "heads": (8, 2, 5),
    "experts": (2, 6, 3, 4),
}
NUMBERS = {
    **{"tall": Numbers(), "wide": Numbers(1, 0), "stack": Numbers(-2, -1)},
    **{"heads": Numbers(0, (1, 2)), "experts": Numbers(3, 1)},
}
GRADIENTS = {name: sample_normal(12, *shape) for name, shape in SHAPES.items()}
PARAMS, RATE = index_tree(GRADIENTS, -1), optax.linear_schedule(0.1, 0.01, 20)


def create_muon(**options):
    return bc.muon(RATE, weight_dimension_numbers=NUMBERS | {"tall": None}, **options)


def create_optax_muon(**options):
    return optax.contrib.muon(RATE, muon_weight_dimension_numbers=NUMBERS, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"consistent_rms": 0.2, "weight_decay": 0.1},
        {"nesterov": False, "beta": 0.5, "ns_steps": 3},
    ],
    ids=str,
)
def test_updates_match_optax(options):
    expected = scan_updates(create_optax_muon(**options), PARAMS, GRADIENTS)[0]
    assert_close(
        scan_updates(create_muon(**options), PARAMS, GRADIENTS)[0], expected, rtol=1e-3, atol=1e-5
    )


@pytest.mark.parametrize("kind", [None, AxisType.Auto, AxisType.Explicit])
def test_the_layerwise_accelerator_form_gives_the_same_result(kind, monkeypatch):
    tx, gradients = create_muon(), index_tree(GRADIENTS, 0)
    expected = tx.update(gradients, tx.init(PARAMS), PARAMS)[0]
    if kind:
        mesh = jax.make_mesh((2,), ("x",), (kind,))
        specs = {name: jax.P("x") if len(x) % 2 == 0 else jax.P() for name, x in PARAMS.items()}
        gradients = {
            k: jax.device_put(x, jax.NamedSharding(mesh, specs[k])) for k, x in gradients.items()
        }
    jax.clear_caches()
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *x, cpu, default: default(*x))
    actual = jax.jit(lambda g: tx.update(g, tx.init(g), g)[0])(gradients)
    jax.clear_caches()
    assert_close(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "numbers", "message"),
    [
        ((4,), None, r"\(4,\), and is not a matrix"),
        ((2, 4, 4), {"w": None}, "is not a matrix.*weight_dimension_numbers"),
        ((4, 4), Numbers(1, 2), "does not name distinct axes"),
        ((4, 4), Numbers(1, -1), "does not name distinct axes"),
        ((4, 4), {"v": Numbers()}, "Pass a tree like the params"),
    ],
)
def test_a_leaf_that_is_not_a_matrix_is_named(shape, numbers, message):
    with pytest.raises(ValueError, match=rf"(?s)\['w'\].*{message}"):
        bc.muon(0.1, weight_dimension_numbers=numbers).init({"w": jnp.ones(shape)})


def test_a_matrix_shard_in_shard_map_raises():
    tx, mesh = bc.muon(0.1), jax.make_mesh((2,), ("x",), (AxisType.Auto,))
    step = jax.shard_map(
        lambda w: tx.update(w, tx.init(w), w)[0],
        mesh=mesh,
        in_specs=jax.P("x"),
        out_specs=jax.P("x"),
    )
    with pytest.raises(ValueError, match="outside the shard_map"):
        jax.jit(step)(jnp.ones((4, 4)))


def test_an_unused_expert_is_skipped_and_keeps_its_own_moments():
    create_optimizer = functools.partial(bc.muon, 0.1, weight_decay=0.5, beta=bc.half_life(7))
    gradients, seen = GRADIENTS["stack"].at[2:9, 1].set(0), np.r_[:2, 9:12]
    tx = create_optimizer(lazy=(0,), weight_dimension_numbers=Numbers(1, 2))
    updates = scan_updates(tx, PARAMS["stack"], gradients)[0]
    assert not updates[2:9, 1].any()
    assert_close(
        updates[seen, 1],
        scan_updates(create_optimizer(), PARAMS["stack"][1], gradients[seen, 1])[0],
        atol=1e-5,
    )


def test_the_wrappers_and_weight_zero_skip_the_update():
    tx, nan_inputs = (
        create_muon(weight_decay=0.1),
        optax.tree.scale(np.nan, index_tree(GRADIENTS, np.s_[:2])),
    )
    _, params, state = scan_updates(tx, PARAMS, GRADIENTS)
    assert_same_bits(
        scan_updates(tx, params, nan_inputs, state, weight=jnp.zeros(2))[1:], (params, state)
    )
    microbatches = jax.tree.map(
        lambda g, bad: jnp.vstack([bad, g.repeat(2, 0)]), GRADIENTS, nan_inputs
    )
    wrapped = scan_apply_gradients(bc.accumulate(bc.guard(tx), 2), PARAMS, microbatches)
    assert_close(wrapped[0], params, atol=1e-5)
    assert_close(bc.diagnostics(wrapped[1])["mu_weight"], 1 - 0.95**12)


@pytest.mark.parametrize("direction", [1, -1], ids=["from Optax", "to Optax"])
def test_transfer_continues_the_running_job(direction):
    old, new = (create_optax_muon(), bc.guard(create_muon(lazy="leaf")))[::direction]
    state = scan_updates(old, PARAMS, index_tree(GRADIENTS, np.s_[:3]))[2]
    with pytest.raises(ValueError, match="b1="):
        bc.transfer(state, new.init(PARAMS))
    moved = bc.transfer(state, new.init(PARAMS), b1=0.95)
    assert_close(
        compute_updates(new, GRADIENTS, moved), compute_updates(old, GRADIENTS, state), 1e-3, 1e-5
    )


def test_optaxs_muon_transfers_to_muon_without_a_beta_and_never_to_adam():
    state = scan_updates(create_optax_muon(), PARAMS, GRADIENTS)[2]
    assert_same_bits(
        bc.transfer(state, bc.guard(create_optax_muon()).init(PARAMS)).inner_state, state
    )
    with pytest.raises(ValueError, match="has no nu for"):
        bc.transfer(
            scan_updates(create_muon(), PARAMS, GRADIENTS)[2],
            optax.adam(0.1).init(PARAMS),
            b1=0.9,
            b2=0.9,
        )


def test_8_bit_state_takes_a_byte_per_parameter_and_matches_float32():
    gradients = sample_normal(20, 64, 128) + sample_normal(1, 64, 128, seed=1)
    updates, _, state = scan_updates(bc.muon(0.1, mu_dtype="int8"), gradients[0], gradients)
    expected = compute_updates(bc.muon(0.1), gradients)
    assert sum(x.nbytes for x in jax.tree.leaves(state)) < 1.1 * 64 * 128
    assert np.linalg.norm(updates - expected) < 0.03 * np.linalg.norm(expected)


def stack_params(params):
    return jax.tree.map(lambda x: Numbers(1, 2) if x.ndim == 3 else None, params)


PAIRED = bc.guard(
    optax.partition(
        {
            True: bc.muon(0.02, mu_dtype="int8", weight_dimension_numbers=stack_params),
            False: bc.adamw(0.01),
        },
        lambda params: jax.tree.map(lambda x: x.ndim > 1, params),
    )
)
MODEL = {
    "layers": sample_normal(8, 16, 64),
    "matrix": sample_normal(16, 8),
    "bias": sample_normal(8),
}


@jax.jit
def take_step(params, state):
    return bc.apply_gradients(PAIRED, params, state, params)


@pytest.mark.parametrize(
    ("first", "second"), [(AxisType.Explicit, AxisType.Auto), (AxisType.Auto, AxisType.Explicit)]
)
def test_muon_with_adamw_trains_with_zero_1_and_resumes_on_another_mesh(first, second):
    def place_on_mesh(kind, devices, axis, splits_params):
        mesh = jax.make_mesh((devices,), ("x",), (kind,), devices=jax.devices()[:devices])

        def place_leaf(tree, is_split):
            def get_spec(x):
                return (
                    jax.P(*[None] * axis, "x")
                    if is_split and x.ndim > 1 and len(x) > 2
                    else jax.P()
                )

            return jax.tree.map(
                lambda x: jax.device_put(x, jax.NamedSharding(mesh, get_spec(x))), tree
            )

        return place_leaf(MODEL, splits_params), place_leaf(PAIRED.init(MODEL), True)

    start = place_on_mesh(first, 8, 0, splits_params=False)
    current_state = jax.block_until_ready(take_step(*start))
    assert_same_shardings(current_state[1], start[1])
    bc.Checkpointer("run").save(1, current_state)
    like = place_on_mesh(second, 2, 1, splits_params=True)
    current_state = take_step(*bc.Checkpointer("run").restore(like).tree)
    assert_same_shardings(current_state, like)
    assert_close(current_state[0], take_step(*take_step(MODEL, PAIRED.init(MODEL)))[0], atol=1e-5)


def test_muon_supports_nnx_eval_shape():
    from flax import nnx

    from optax_biascorr.flax import Optimizer

    def create_initial_job():
        model = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
        return model, Optimizer(model, PAIRED, wrt=nnx.Param)

    model, optimizer = create_initial_job()
    optimizer.update(model, nnx.state(model))
    abstract = nnx.state(nnx.eval_shape(create_initial_job))
    assert get_types(abstract) == get_types(nnx.state((model, optimizer)))


@pytest.mark.lenient
@pytest.mark.parametrize("mu_dtype", [None, "int8"])
@pytest.mark.parametrize("scale", [1e20, 1e37])
def test_one_huge_gradient_is_followed_by_ordinary_steps(scale, mu_dtype):
    gradients = sample_normal(5, 64, 64)
    expected = compute_updates(
        optax.contrib.muon(1.0, weight_decay=0), gradients.at[1].multiply(1e10)
    )
    actual = compute_updates(bc.muon(1.0, mu_dtype=mu_dtype), gradients.at[1].multiply(scale))
    assert compute_step_errors(actual, expected).max() < (0.15 if mu_dtype else 1e-3)


@pytest.mark.lenient
@pytest.mark.parametrize("scale", [0, 1e-30])
def test_a_vanishing_gradient_with_zero_eps_gives_no_step(scale):
    assert abs(
        compute_updates(bc.muon(1.0, eps=0), scale * sample_normal(2, 4, 3))
    ).max() <= 1e-10 * bool(scale)


@pytest.mark.lenient
def test_ns_coeffs_takes_optaxs_presets_and_names_a_bad_value():
    actual, expected = (
        compute_updates(muon(1.0, ns_coeffs="dion"), sample_normal(3, 8, 6))
        for muon in (bc.muon, optax.contrib.muon)
    )
    assert compute_step_errors(actual, expected).max() < 1e-3
    for ns_coeffs, message in [("doin", "ns_coeff.*doin"), ((1, 2), r"ns_coeffs.*\(2,\)")]:
        with pytest.raises(ValueError, match=message):
            bc.muon(1.0, ns_coeffs=ns_coeffs)
