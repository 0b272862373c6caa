"""Every optimizer against every property."""

import collections
import functools
import importlib.metadata
import inspect
import sys
import tomllib

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.core import FrozenDict
from helpers import (
    BF16_MOMENTS,
    ROOT,
    assert_close,
    assert_same_bits,
    compute_step_errors,
    compute_updates,
    create_small_tree,
    create_staged_adam,
    get_types,
    index_tree,
    run_python,
    sample_normal,
    scan_updates,
    take_optax_step,
)

import optax_biascorr as bc


@pytest.fixture(params=["adam", "adamw", "nadam", "nadamw", "amsgrad", "radam"])
def name(request):
    return request.param


@pytest.fixture
def create_optimizer(name):
    return functools.partial(getattr(bc, name), 0.1)


def create_wrapped_optimizer(create_optimizer):
    return bc.accumulate(bc.guard(create_optimizer(lazy="row", **BF16_MOMENTS), 1.0), 2)


PARAMS, GRADIENTS, LATER = (
    create_small_tree(),
    create_small_tree(12, seed=1),
    create_small_tree(12, seed=2),
)


@pytest.mark.lenient
def test_matches_optax_in_float64(name, create_optimizer):
    params, gradients = PARAMS["w"].ravel(), create_small_tree(3000)["w"].reshape(3000, -1)
    candidate = scan_updates(create_optimizer(b2=0.9999), params, gradients)[0]
    with jax.enable_x64():
        tx = getattr(optax, name)(0.1, b2=0.9999)
        baseline = scan_updates(tx, params.astype(float), gradients.astype(float))[0]
    assert compute_step_errors(candidate, baseline).max() < 1e-5


def test_is_pure_and_traced_once(create_optimizer):
    tx, params = create_wrapped_optimizer(create_optimizer), create_small_tree(dtype=jnp.bfloat16)
    chex.clear_trace_counter()
    jitted = jax.jit(chex.assert_max_traces(lambda *arguments: take_optax_step(tx, *arguments), 1))
    first = current_state = params, tx.init(params)
    for _ in range(3):
        before = jax.tree.map(np.array, current_state)
        after = jitted(*current_state, params)
        assert_same_bits(jitted(*current_state, params), after)
        assert_same_bits(current_state, before)
        assert get_types(after) == get_types(first)
        current_state = after


def test_lowers_for_every_platform_from_shapes_alone(create_optimizer):
    tx = create_wrapped_optimizer(create_optimizer)
    params = jax.eval_shape(lambda: create_small_tree(dtype=jnp.bfloat16))
    state = jax.eval_shape(tx.init, params)
    assert get_types(tx.init(params)) == get_types(state)
    platforms = ("cpu", "cuda", "tpu")
    export = jax.export.export(jax.jit(functools.partial(take_optax_step, tx)), platforms=platforms)
    exported = export(params, state, params)
    assert exported.platforms == platforms
    assert list(exported.out_avals) == jax.tree.leaves(get_types((params, state)))


def test_a_beta_schedule_equals_manually_changed_betas(create_optimizer):
    tx = create_optimizer(
        b1=lambda t: jnp.where(t < 12, 0.5, 0.9), b2=lambda t: jnp.where(t < 12, 0.99, 0.7)
    )
    by_schedule = scan_updates(tx, *_get_resume_arguments(scan_updates(tx, PARAMS, GRADIENTS)))
    by_hand = scan_updates(
        create_optimizer(b1=0.9, b2=0.7),
        *_get_resume_arguments(scan_updates(create_optimizer(b1=0.5, b2=0.99), PARAMS, GRADIENTS)),
    )
    assert_close(by_schedule[:2], by_hand[:2])


def _get_resume_arguments(outcome):
    """Returns the arguments that continue an earlier run."""
    return outcome[1], LATER, outcome[2]


def test_lazy_rows_depend_only_on_their_own_gradients(create_optimizer):
    is_active = np.random.default_rng(0).random((24, 4)) < [0, 0.4, 0.7, 1]
    gradients = jnp.where(is_active[..., None], create_small_tree(24)["w"], 0)
    updates = np.asarray(scan_updates(create_optimizer(lazy="row"), PARAMS["w"], gradients)[0])
    assert not updates[~is_active].any()
    for row in range(1, 4):
        alone = scan_updates(
            create_optimizer(), PARAMS["w"][row], gradients[is_active[:, row], row]
        )[0]
        assert_close(updates[is_active[:, row], row], alone)


def test_reset_equals_init(create_optimizer):
    tx = create_optimizer(lazy="leaf")
    _, params, state = scan_updates(tx, PARAMS, GRADIENTS)
    updates = scan_updates(tx, params, LATER, jax.jit(bc.reset)(state, {"b": True, "w": False}))[0]
    assert_same_bits(updates["b"], scan_updates(tx, params, LATER)[0]["b"])
    assert_same_bits(updates["w"], scan_updates(tx, params, LATER, state)[0]["w"])


def test_wrappers_pass_only_complete_finite_windows(create_optimizer):
    microbatches = jax.tree.map(lambda g: g.repeat(2, axis=0).at[0].set(jnp.nan), GRADIENTS)
    wrapped = scan_updates(bc.accumulate(bc.guard(create_optimizer()), 2), PARAMS, microbatches)
    assert_close(
        wrapped[1], scan_updates(create_optimizer(), PARAMS, index_tree(GRADIENTS, np.s_[1:]))[1]
    )


def test_bfloat16_matches_float32_on_average(create_optimizer):
    def compute_displacement(dtype, **options):
        tx = create_optimizer.func(1e-3, **options)
        params = scan_updates(tx, jnp.ones(4096, dtype), jnp.ones((100, 4096), dtype))[1]
        return 1 - np.asarray(params, float).mean()

    assert_close(
        compute_displacement(jnp.bfloat16, **BF16_MOMENTS),
        compute_displacement(jnp.float32),
        rtol=0.03,
    )


def test_resumes_from_a_checkpoint_bit_for_bit(create_optimizer):
    tx, half = (
        create_wrapped_optimizer(create_optimizer),
        functools.partial(create_small_tree, dtype=jnp.bfloat16),
    )
    jitted = jax.jit(functools.partial(take_optax_step, tx))
    current_state = jitted(
        *jitted(*jitted(half(), tx.init(half()), half(seed=1)), half(seed=2)), half(seed=3)
    )
    bc.Checkpointer("run").save(3, current_state)
    restored = bc.Checkpointer("run").restore((half(), tx.init(half()))).tree
    assert_same_bits(jitted(*restored, half(seed=4)), jitted(*current_state, half(seed=4)))


@pytest.mark.lenient
@pytest.mark.parametrize("sides", [(optax, bc), (bc, optax), (bc, bc)], ids=["in", "out", "within"])
def test_transfer_preserves_the_trajectory(name, sides):
    old, new = (getattr(side, name)(optax.linear_schedule(0.1, 0.01, 50), b2=0.9) for side in sides)
    _, params, state = scan_updates(old, PARAMS, GRADIENTS)
    moved = bc.transfer(state, new.init(params), b1=0.9, b2=0.9)
    later = create_small_tree(100, seed=3)
    assert_close(
        scan_updates(new, params, later, moved)[0], scan_updates(old, params, later, state)[0]
    )


def test_radam_stays_rectified_when_b2_decreases():
    tx = bc.radam(1.0, b2=lambda count: jnp.where(count < 500, 0.999, 0.5))
    steps = -np.asarray(compute_updates(tx, jnp.ones(520)))
    assert 0 < steps.min() <= steps.max() < 1 + 1e-5


NAMES = ["scale_by_adam", "adam", "adamw", "nadam", "nadamw", "amsgrad", "radam"]


SCHEDULE = optax.linear_schedule(0.1, 0.01, 20)


MASK = {"b": False, "w": True}


def assert_matches_optax(outcome):
    """Optax's float32 bias correction has an error of 1e-5 of a step."""
    assert_close(outcome(bc), outcome(optax), rtol=3e-5, atol=2e-5)


@pytest.mark.lenient
@pytest.mark.parametrize("name", NAMES)
def test_signatures_extend_optaxs(name):
    def describe_signature(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters]

    candidate, baseline = describe_signature(bc), describe_signature(optax)
    assert candidate[: len(baseline)] == baseline
    assert {kind for _, kind, _ in candidate[len(baseline) :]} == {inspect.Parameter.KEYWORD_ONLY}


USES = {
    "positional": lambda m: m.adamw(0.1, 0.8, 0.9, 1e-3, 1e-2, None, 0.3, MASK),
    "arrays": lambda m: m.adam(jnp.array([0.1, 0.2, 0.3]), jnp.array(0.5), np.float32(0.9)),
    "schedules": lambda m: m.adamw(SCHEDULE, weight_decay=SCHEDULE, mask=lambda _: MASK),
    "chain": lambda m: optax.chain(optax.clip(1.0), m.scale_by_adam(), optax.scale(-0.1)),
    "named_chain": lambda m: optax.named_chain(("a", m.adam(0.1)), ("b", optax.ema(0.5))),
    "masked": lambda m: optax.masked(m.adamw(0.1), MASK),
    "partition": lambda m: optax.partition(
        {"x": m.adam(0.1), "y": m.adamw(SCHEDULE), "unused": m.adam(1.0)}, {"b": "x", "w": "y"}
    ),
    "inject": lambda m: optax.inject_hyperparams(m.adamw)(SCHEDULE, weight_decay=0.1),
    "MultiSteps": lambda m: optax.MultiSteps(m.adamw(SCHEDULE), 3),
    "apply_if_finite": lambda m: optax.apply_if_finite(m.adamw(0.1), 2),
}


@pytest.mark.lenient
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_trajectory_matches_optax(use):
    assert_matches_optax(
        lambda m: scan_updates(use(m), create_small_tree(), create_small_tree(30, seed=1))[:2]
    )


@pytest.mark.lenient
def test_state_has_the_field_names_of_optax():
    def get_moments(module):
        state = scan_updates(module.adamw(0.1), create_small_tree(), create_small_tree(5))[2]
        return state[0].count, state[0].mu, [optax.tree.get(state, k) for k in ("count", "nu")]

    assert_matches_optax(get_moments)


@pytest.mark.lenient
@pytest.mark.parametrize("lazy", [None, "leaf", "row"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_tree_map_params_finds_only_the_params(lazy, dtype):
    tx = bc.accumulate(bc.guard(bc.amsgrad(0.1, lazy=lazy)), 2)
    state = tx.init(create_small_tree(dtype=dtype))
    marked = optax.tree_map_params(
        tx, lambda _, label: label, state, {"b": "B", "w": "W"}, transform_non_params=lambda _: None
    )
    assert jax.tree.leaves(marked) == ["B", "W"] * 4  # the mean, mu, nu and the maximum


@pytest.mark.lenient
def test_vmap_over_hyperparameters():
    def train_with_hyperparams(module):
        def compute_final_loss(lr, b1, b2):
            return scan_updates(
                module.adamw(lr, b1, b2), create_small_tree(), create_small_tree(10, seed=1)
            )[1]

        return jax.vmap(compute_final_loss)(*jnp.array([[0.1, 0.01], [0.9, 0.5], [0.9, 0.99]]))

    assert_matches_optax(train_with_hyperparams)


@pytest.mark.lenient
def test_equinox_with_none_leaves_and_functions_in_params():
    def run_training(module):
        model = eqx.nn.MLP(4, 2, 5, 1, key=jax.random.key(0))
        arrays = eqx.filter(model, eqx.is_array)
        tx = module.adamw(0.1, weight_decay=0.5)
        state = tx.init(arrays)
        for _ in range(3):
            updates, state = tx.update(
                eqx.filter_grad(lambda m: m(sample_normal(4)).sum())(model), state, model
            )
            model = eqx.apply_updates(model, updates)
        return eqx.filter(model, eqx.is_array)

    assert_matches_optax(run_training)


Pair = collections.namedtuple("Pair", "key value")


@pytest.mark.lenient
@pytest.mark.parametrize(
    "params",
    [
        2.0,
        np.arange(3.0),
        FrozenDict(a=[np.float32(1), None, ()]),
        Pair(np.ones((0, 2), np.float32), np.ones(2, np.float32)),
        {},
    ],
    ids=["float", "numpy", "frozen", "namedtuple", "empty"],
)
def test_any_pytree_container_is_accepted(params):
    def take_one_step(tx):
        return take_optax_step(tx, params, tx.init(params), params)[0]

    expected = take_one_step(optax.adamw(0.1))
    assert_close(take_one_step(bc.adamw(0.1)), expected)
    assert_close(
        take_one_step(bc.accumulate(bc.guard(bc.nadamw(0.1, nesterov=False), 9.0), 1)), expected
    )


@pytest.mark.lenient
def test_schedules_outside_jit_are_plain_python():
    def run_training(module):
        rate = [0.1]
        tx = module.adam(lambda count: rate[0] if count < 3 else 0.0)
        params = create_small_tree()
        state = tx.init(params)
        for seed in range(5):
            params, state = take_optax_step(tx, params, state, create_small_tree(seed=seed))
            rate[0] *= 2
        return params

    assert_matches_optax(run_training)


@pytest.mark.lenient
def test_adam_ignores_params_that_it_does_not_need():
    tx, params = bc.adam(0.1), create_small_tree()
    assert_same_bits(
        tx.update(params, tx.init(params), "a model"), tx.update(params, tx.init(params))
    )


@pytest.mark.lenient
def test_a_stage_takes_a_concrete_array_into_jit():
    gradients = create_small_tree(3)
    assert_close(
        compute_updates(create_staged_adam(b1=jnp.array(0.5)), gradients),
        compute_updates(create_staged_adam(b1=0.5), gradients),
    )


@pytest.mark.lenient
def test_new_hyperparameters_outside_jit_compile_nothing(caplog):
    def create_optimizer(value):
        return bc.accumulate(bc.guard(bc.adamw(value, value, mask=lambda _: MASK), value), 2)

    params = create_small_tree()
    state = create_optimizer(0.5).init(params)
    for value in (0.1, 0.2):
        caplog.clear()
        with jax.log_compiles():
            create_optimizer(value).update(params, state, params)
    assert not caplog.records


@pytest.mark.lenient
@pytest.mark.parametrize("variant", ["with_jit", "without_jit", "with_device", "without_device"])
def test_chex_variants_agree(variant):
    tx, params = bc.accumulate(bc.guard(bc.adamw(0.1), 1.0), 2), create_small_tree()
    gradients = create_small_tree(4, seed=1)

    class Case(chex.TestCase):
        @chex.variants(**{variant: True})
        def test(self):
            current_state = params, tx.init(params)
            for index in range(4):
                current_state = self.variant(lambda *a: take_optax_step(tx, *a))(
                    *current_state, index_tree(gradients, index)
                )
            assert_close(current_state, scan_updates(tx, params, gradients)[1:])

    (name,) = (name for name in dir(Case) if name.startswith("test"))
    getattr(Case(name), name)()


@pytest.mark.lenient
def test_updates_are_the_same_for_numpy_arrays():
    tx, params = bc.adamw(0.1), create_small_tree()
    arguments = params, tx.init(params), params
    assert_same_bits(tx.update(*jax.device_get(arguments)), tx.update(*arguments))


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_importing_does_not_import_orbax():
    code = "import sys, optax_biascorr; print({'orbax', 'torch', 'flax'} & sys.modules.keys())"
    assert run_python("-c", code) == "set()\n"


@pytest.mark.parametrize("optimizer", [bc.adamw, bc.muon])
@pytest.mark.parametrize("mask", [{"w": np.array([True, False])}, lambda p: {"w": p["w"][0] > 0}])
def test_an_array_in_the_decay_mask_is_an_error(optimizer, mask):
    with pytest.raises(ValueError, match=r"mask has shape \(2,\) at \['w'\].*weight_decay array"):
        optimizer(0.1, mask=mask).init({"w": jnp.ones((2, 2))})


def test_a_weight_decay_array_decays_some_layers():
    tx, params = bc.adamw(1.0, weight_decay=np.float32([[0.5], [0]])), jnp.ones((2, 2))
    assert_close(tx.update(0 * params, tx.init(params), params)[0], np.array([[-0.5] * 2, [0] * 2]))


@pytest.mark.parametrize("name", ["nadam", "nadamw"])
def test_the_nesterov_optimizers_have_their_own_docstrings(name):
    assert f"optax.{name}``" in inspect.getdoc(getattr(bc, name))


def test_the_version_is_that_of_the_project():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    is_installed = any(importlib.metadata.distributions(name="optax-biascorr"))
    assert bc.__version__ == (version if is_installed else "0+unknown")
