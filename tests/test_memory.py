"""A donated step needs no temporary of a parameter's size."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import BF16_MOMENTS, take_optax_step

import optax_biascorr as bc

SHAPES = [(1024, 512), (512, 1024), (3, 3, 256, 256), (512, 1024), (2**19,), (512,)]
adamw = functools.partial(bc.adamw, lambda count: 1e-3 / (1 + count.astype(float)))

OPTIMIZERS = {
    "plain": adamw(),
    "guard": bc.guard(adamw(), 1.0),
    "recipe": bc.accumulate(bc.guard(adamw(), 1.0), 8),
    "bf16 moments": adamw(**BF16_MOMENTS),
    "lazy leaf": adamw(lazy="leaf"),
    "lazy row": adamw(lazy="row"),
    "everything": bc.accumulate(bc.guard(adamw(lazy="row", **BF16_MOMENTS), 1.0), 8),
    "bf16 window": bc.accumulate(
        bc.guard(adamw(b2=bc.half_life(9)), 1.0, spike=6), 8, dtype=jnp.bfloat16
    ),
    "nadamw": bc.guard(bc.nadamw(1e-3), 1.0),
    "amsgrad": bc.guard(bc.amsgrad(1e-3), 1.0),
    "radam": bc.guard(bc.radam(1e-3), 1.0),
}


def take_whole_step(tx, params, state, gradient):
    return bc.apply_gradients(tx, gradient, state, params)


def measure_temporary_bytes(tx, dtype, step=take_optax_step):
    params = [jax.ShapeDtypeStruct(shape, dtype) for shape in SHAPES]
    jitted = jax.jit(functools.partial(step, tx), donate_argnums=(0, 1))
    compiled = jitted.lower(params, jax.eval_shape(tx.init, params), params).compile()
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("tx", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_update_has_no_temporaries(tx, dtype):
    assert measure_temporary_bytes(tx, dtype) < 2**18  # half a byte for each element of one leaf


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("name", ["plain", "bf16 window", "guard", "everything"])
def test_apply_gradients_has_no_temporaries(name, dtype):
    assert measure_temporary_bytes(OPTIMIZERS[name], dtype, take_whole_step) < 2**18


@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: bc.accumulate(bc.guard(tx, 1.0), 8)])
def test_averaging_float32_params_has_no_temporaries(wrap):
    tx = wrap(optax.chain(adamw(), bc.average_params(0.99)))
    assert measure_temporary_bytes(tx, jnp.float32, take_whole_step) < 2**18


@pytest.mark.lenient
def test_the_measurement_detects_temporaries():
    assert measure_temporary_bytes(optax.MultiSteps(optax.adamw(1e-3), 8), jnp.float32) > 2**21


@pytest.mark.lenient
@pytest.mark.parametrize("wrap", [lambda tx: tx, bc.guard])
@pytest.mark.parametrize("inner", [bc.adamw(1e-3), optax.adamw(1e-3)], ids=["ours", "Optax's"])
def test_a_frozen_bfloat16_base_is_neither_read_nor_written(inner, wrap):
    params = {
        "base": jax.ShapeDtypeStruct((2048, 2048), jnp.bfloat16),
        "adapter": jax.ShapeDtypeStruct((64,), jnp.bfloat16),
    }
    groups = {"base": optax.set_to_zero(), "adapter": inner}
    tx = wrap(optax.partition(groups, {name: name for name in groups}))

    @jax.jit(donate_argnums=(0, 1))
    def train_step(params, state, adapter_gradient):
        gradients = {"base": jnp.zeros_like(params["base"]), "adapter": adapter_gradient}
        return bc.apply_gradients(tx, gradients, state, params)

    compiled = train_step.lower(
        params, jax.eval_shape(tx.init, params), params["adapter"]
    ).compile()
    entry = compiled.as_text().partition("ENTRY")[2]
    uses = [line for line in entry.splitlines() if "%params__base__" in line]
    assert len(uses) == 2 and " parameter(" in uses[0] and " tuple(" in uses[1]


@pytest.mark.parametrize("lazy", [None, "row"])
def test_init_has_no_temporaries_and_no_large_constants(lazy):
    tx = optax.chain(
        bc.adamw(1.0, mu_dtype="int8", nu_dtype="int8", lazy=lazy), bc.average_params(0.9)
    )
    compiled = jax.jit(tx.init).lower(jax.ShapeDtypeStruct((512, 1024), jnp.bfloat16)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**12
    assert "constant({...})" not in compiled.as_text()
