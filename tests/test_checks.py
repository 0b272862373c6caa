"""Errors for invalid arguments, trees and chains."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    assert_same_bits,
    compute_updates,
    create_small_tree,
    create_staged_adam,
    take_optax_step,
)

import optax_biascorr as bc


@pytest.mark.parametrize("create_optimizer", [bc.adam, bc.radam])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("b1", 1),
        ("b1", -0.1),
        ("b2", 1.5),
        ("b2", np.float32(1.5)),
        ("b2", float("nan")),
        ("b2", (0.9, 0.99)),
        ("eps", -1e-8),
        ("eps", float("nan")),
        ("eps", "1e-8"),
        ("eps_root", -1.0),
        ("learning_rate", float("nan")),
        ("lazy", True),
        ("nu_dtype", np.dtype("float16")),
        ("mu_dtype", np.dtype("int32")),
        ("nu_dtype", np.dtype("uint8")),
    ],
)
def test_an_invalid_argument_is_named_with_its_value(create_optimizer, name, value):
    with pytest.raises(ValueError, match=name) as error:
        create_optimizer(**{"learning_rate": 1.0, name: value})
    assert str(value) in str(error.value)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: bc.track_moments(b1=1), "b1 .* 1"),
        (lambda: bc.scale_by_moments(eps=-1), "eps .* -1"),
        (lambda: bc.radam(1.0, threshold=3), "threshold .* 3"),
        (lambda: bc.round_stochastically(-1), "seed .* -1"),
        (lambda: bc.guard(create_staged_adam(), max_norm=0), "max_norm .* 0"),
        (lambda: bc.accumulate(create_staged_adam(), 0), "every .* 0"),
        (lambda: bc.accumulate(create_staged_adam(), 2.5), "every .* 2.5"),
        (lambda: bc.accumulate(create_staged_adam(), lambda _: 0).init(1.0), "every .* 0"),
        (lambda: bc.adam(1.0, b2=lambda _: 1.5).init(1.0), "b2's schedule .* 1.5"),
        (lambda: bc.adamw(1.0).update(1.0, bc.adamw(1.0).init(1.0)), "params=None"),
        (lambda: bc.adam(1.0).update(1.0, optax.adam(1.0).init(1.0)), "transfer"),
        (lambda: bc.adam(1.0, lazy="leaf").update(1.0, bc.adam(1.0).init(1.0)), "lazy='leaf'"),
        (lambda: bc.step_count(create_small_tree()), "no step count"),
    ],
)
def test_an_invalid_call_raises(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_mask_function_injected_as_a_schedule_raises():
    def select_matrices(params):
        return jax.tree.map(lambda param: param.ndim > 1, params)

    params = create_small_tree()
    with pytest.raises(ValueError, match=r'static_args=\("mask",\)'):
        optax.inject_hyperparams(bc.adamw)(1.0, mask=select_matrices).init(params)
    tx = optax.inject_hyperparams(bc.adamw, "mask")(1.0, mask=select_matrices)
    updates, _ = tx.update(optax.tree.zeros_like(params), tx.init(params), params)
    assert updates["w"].all() and not updates["b"].any()


def test_a_traced_beta_out_of_range_gives_nan():
    tx = bc.adam(1.0, b1=lambda count: jnp.where(count < 1, 0.9, 1.5))
    np.testing.assert_array_equal(np.isnan(compute_updates(tx, jnp.ones(2))), [False, True])


@pytest.mark.parametrize(
    "tx", [create_staged_adam(), bc.adamw(1.0), bc.accumulate(optax.sgd(1.0), 2)]
)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b": np.ones((3, 1), np.float32)}, r"\['b'\] has shape \(3, 1\).* \(3,\)"),
        ({"b": np.ones(3, np.int32)}, r"\['b'\] is int32"),
        ({"b": np.ones(3, np.complex64)}, r"\['b'\] is complex64.* float32"),
        ({"b": None}, r"lacks \['b'\]"),
        ({"c": 1.0}, r"adds \['c'\]"),
    ],
)
def test_an_invalid_gradient_is_named_by_its_path(tx, change, message):
    params = create_small_tree()
    with pytest.raises(ValueError, match=message):
        jax.jit(tx.update)(params | change, tx.init(params), params)


@pytest.mark.lenient
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("shape", [(3, 1), (), (4,)])
@pytest.mark.parametrize("tx", [bc.adam(1.0), bc.accumulate(optax.adam(1.0), 2)])
def test_a_step_never_changes_a_parameters_shape(tx, shape, dtype):
    grads = {"w": jnp.ones(3, dtype)}
    step = jax.jit(lambda params: bc.apply_gradients(tx, grads, tx.init(grads), params))
    with pytest.raises(ValueError, match=rf"\['w'\] has shape {re.escape(str(shape))}.* \(3,\)"):
        step({"w": jnp.ones(shape, dtype)})


def test_a_different_container_type_raises():
    with pytest.raises(ValueError, match="structure"):
        create_staged_adam().update([1.0], create_staged_adam().init((1.0,)))


def test_an_integer_parameter_raises():
    with pytest.raises(ValueError, match=r"\['n'\] is int32"):
        bc.adam(1.0).init({"n": jnp.arange(3)})


STAGES = {
    "T": bc.track_moments(),
    "C": bc.correct_bias(),
    "S": bc.scale_by_moments(),
    "M": bc.track_max(),
    "R": bc.round_stochastically(),
    "A": bc.adam(1.0),
    "L": optax.scale_by_learning_rate(0.1),
    "D": optax.scale_by_learning_rate(optax.constant_schedule(0.1)),
}


@pytest.mark.lenient
@pytest.mark.parametrize("params", [create_small_tree(), jnp.ones(2)], ids=["tree", "array"])
@pytest.mark.parametrize(
    "order",
    [
        "TSL",
        "CSL",
        "CTS",
        "TSC",
        "TTCS",
        "TCCS",
        "TCSS",
        "TCL",
        "TCD",
        "TC",
        "T",
        "TCLS",
        "TCSM",
        "TCR",
        "TA",
    ],
)
def test_a_misordered_chain_shows_the_correct_order(order, params):
    tx = optax.chain(*(STAGES[letter] for letter in order))
    right = r"(?s)track_moments\(\).*correct_bias\(\).*scale_by_mom"
    with pytest.raises(ValueError, match=right):
        jax.eval_shape(lambda: bc.apply_gradients(tx, params, tx.init(params), params))
    # Without a later stage, optax.apply_updates is the first to receive the Moments.
    is_last = isinstance(params, dict) and order in ("T", "TC", "TCL", "TCD")
    with pytest.raises(ValueError, match="Moments" if is_last else right):
        jax.eval_shape(lambda: take_optax_step(tx, params, tx.init(params), params))


def test_moments_can_be_pickled():
    track = bc.track_moments()
    moments = track.update(create_small_tree(), track.init(create_small_tree()))[0]
    assert_same_bits(pickle.loads(pickle.dumps(moments)), moments)
