"""``flax.value_and_grad``, against a Python loop over ``nnx.value_and_grad``."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_close, assert_same_bits, sample_normal
from jax.sharding import AxisType

import optax_biascorr as bc
from optax_biascorr.flax import Optimizer, value_and_grad

pytestmark = pytest.mark.lenient
INPUTS = sample_normal(32, 4)


class Block(nnx.Module):
    def __init__(self, rngs, dropout_rate):
        self.linear = nnx.LoRALinear(4, 4, lora_rank=2, rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(dropout_rate, rngs=rngs)

    def __call__(self, x):
        return self.dropout(jnp.tanh(self.norm(self.linear(x))))


class Model(nnx.Module):
    def __init__(self, dropout_rate=0.3, is_tied=False):
        rngs = nnx.Rngs(0)
        self.first, self.last = nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs)
        self.block = Block(rngs, dropout_rate)
        self.layers = nnx.vmap(lambda rngs: Block(rngs, dropout_rate))(rngs.split(2))
        if is_tied:
            self.last.kernel = self.first.kernel

    def __call__(self, x):
        scan_layers = nnx.scan(nnx.remat(lambda x, layer: layer(x)), out_axes=nnx.Carry)
        return self.last(scan_layers(self.block(self.first(x)), self.layers))


def compute_loss(model, x):
    return ((model(x) - x) ** 2).mean()


def compute_expected(model, microbatches, wrt=nnx.Param):
    gradient = nnx.jit(nnx.value_and_grad(compute_loss, argnums=nnx.DiffState(0, wrt)))
    results = [gradient(model, microbatch) for microbatch in microbatches]
    return jax.tree.map(lambda *leaves: np.mean(leaves, axis=0), *results)


def get_arrays(model):
    def get_data(leaf):
        return (
            jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf
        )

    return jax.tree.map(get_data, nnx.state(model))


@pytest.mark.parametrize(
    ("jit", "wrt", "options"),
    [
        (nnx.jit, nnx.Param, {"is_tied": True}),
        (nnx.jit, nnx.LoRAParam, {"dropout_rate": 0.0}),
        (jax.jit, nnx.Param, {}),
        (jax.jit, nnx.All(nnx.LoRAParam, nnx.PathContains("layers")), {}),
        (lambda function: function, nnx.Param, {"is_tied": True}),
    ],
)
def test_steps_equal_a_loop_over_microbatches(jit, wrt, options):
    @jit
    def train_step(model, optimizer):
        result = value_and_grad(compute_loss, 4, wrt=wrt)(model, INPUTS)
        optimizer.update(model, result[1])
        return result, model, optimizer

    model, expected_model, tx = Model(**options), Model(**options), optax.sgd(0.1)
    optimizer, expected_optimizer = Optimizer(model, tx, wrt=wrt), nnx.Optimizer(model, tx, wrt=wrt)
    for _ in range(2):
        result, model, optimizer = train_step(model, optimizer)
        expected = compute_expected(expected_model, jnp.split(INPUTS, 4), wrt)
        expected_optimizer.update(expected_model, expected[1])
        assert_close((result, get_arrays(model)), (expected, get_arrays(expected_model)), atol=1e-5)
    assert (model.last.kernel is model.first.kernel) == ("is_tied" in options)


@pytest.mark.parametrize(("value", "weights"), [(np.nan, [1, 1, 1, 1]), (9.0, [1, 0, 1, 1])])
def test_statistics_skip_a_microbatch_that_is_not_finite_or_has_no_weight(value, weights):
    model, expected_model = Model(0.0), Model(0.0)
    batch = INPUTS.at[9, 0].set(value), np.repeat(weights, 8)
    gradient = value_and_grad(lambda m, b: compute_loss(m, b[0]), 4, weight=lambda b: b[1].sum())
    nnx.jit(gradient)(model, batch)
    compute_expected(expected_model, np.delete(np.split(INPUTS, 4), 1, axis=0))
    assert_close(nnx.state(model, nnx.BatchStat), nnx.state(expected_model, nnx.BatchStat))


def test_other_nnx_arguments_advance_and_are_not_differentiated():
    def compute_noisy_loss(model, x, teacher, scale, *, rngs):
        sample = rngs.uniform()
        return scale * (model(x) - teacher(x)).mean(), sample

    model, teacher = (nnx.BatchNorm(4, momentum=0, rngs=nnx.Rngs(0)) for _ in range(2))
    rngs, expected_rngs = nnx.Rngs(1), nnx.Rngs(1)
    gradient = value_and_grad(compute_noisy_loss, 4, has_aux=True)
    (_, samples), gradients = gradient(model, INPUTS, teacher, 4, rngs=rngs)
    assert_close([*samples, rngs.uniform()], [expected_rngs.uniform() for _ in range(5)])
    assert_close(gradients["bias"][...], np.ones(4))
    assert_close(teacher.mean[...], INPUTS[24:].mean(0))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_with_axis_devices_have_their_own_rng_streams_and_share_statistics(axis_type):
    def compute_noisy_loss(model, x):
        return model["norm"](x).mean(), model["rngs"].uniform()

    gradient = nnx.jit(value_and_grad(compute_noisy_loss, 2, has_aux=True, axis="data"))
    with jax.set_mesh(jax.make_mesh((4, 2), ("data", "model"), (axis_type,) * 2)):
        model = nnx.Dict(norm=nnx.BatchNorm(4, momentum=0, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(1))
        samples = [gradient(model, jax.device_put(INPUTS, jax.P("data")))[0][1] for _ in range(2)]
    assert len(np.unique(samples)) == 16
    assert_close(model["norm"].mean[...], np.reshape(INPUTS, (4, 2, 4, 4))[:, 1].mean((0, 1)))


def test_unchanged_variables_are_not_written():
    model = Model()
    kernel, key = model.layers.linear.kernel.get_value(), model.layers.dropout.rngs.key.get_value()
    value_and_grad(compute_loss, 2, wrt=nnx.LoRAParam)(model, INPUTS)
    assert model.layers.linear.kernel.get_value() is kernel
    assert_same_bits(model.layers.dropout.rngs.key[...], key)


def test_a_new_variable_must_be_popped():
    def compute_recording_loss(model, x, should_pop):
        model.mean = nnx.Intermediate(x.mean())
        return model(x).mean(), nnx.pop(model, nnx.Intermediate) if should_pop else None

    model, gradient = (
        nnx.Linear(4, 1, rngs=nnx.Rngs(0)),
        value_and_grad(compute_recording_loss, 2, has_aux=True),
    )
    with pytest.raises(ValueError, match=r"\['mean'\].*nnx.pop"):
        gradient(model, INPUTS, False)
    assert_close(
        jax.tree.leaves(gradient(model, INPUTS, True)[0][1]), [INPUTS.reshape(2, -1).mean(1)]
    )


def test_tied_params_under_jax_jit_name_nnx_jit():
    model = Model(is_tied=True)

    @jax.jit
    def train_step(model, optimizer):
        optimizer.update(model, value_and_grad(compute_loss, 2)(model, INPUTS)[1])

    for tx in (bc.adam(0.1), optax.sgd(0.1)):
        with pytest.raises(ValueError, match=r"\['last'\]\['kernel'\].*nnx.jit"):
            train_step(model, Optimizer(model, tx, wrt=nnx.Param))


class TestPlainValueAndGrad:
    def test_a_model_with_rng_streams_is_an_error(self):
        with pytest.raises(ValueError, match=r"PRNG key at \['block'\].*flax.value_and_grad"):
            bc.value_and_grad(compute_loss, 2)(Model(), INPUTS)

    def test_a_change_in_place_is_an_error(self):
        norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
        with pytest.raises(ValueError, match=r"\['params'\]\['mean'\].*flax.value_and_grad"):
            bc.value_and_grad(compute_loss, 2)(norm, INPUTS)
        with pytest.raises(ValueError, match=r"\['argument 2'\].*\['count'\].*flax.value_and_grad"):
            bc.value_and_grad(lambda w, x, rngs: w * rngs.uniform(), 2)(1.0, INPUTS, nnx.Rngs(0))

    def test_a_change_that_is_returned_is_allowed(self):
        def compute_loss_and_statistics(model, x):
            return compute_loss(model, x), nnx.state(model, nnx.BatchStat)

        norm = nnx.BatchNorm(4, momentum=0, rngs=nnx.Rngs(0))
        statistics = bc.value_and_grad(compute_loss_and_statistics, 2, has_aux=True)(norm, INPUTS)[
            0
        ][1]
        assert_close(statistics["mean"][...], INPUTS.reshape(2, 16, 4).mean(1))

    def test_a_model_that_nnx_transforms_pass_through_is_allowed(self):
        model = Model(0.0)
        model.eval()
        model.block.dropout.rngs = model.layers.dropout.rngs = nnx.data(None)
        expected = compute_expected(model, [INPUTS])
        value, gradients = bc.value_and_grad(compute_loss, 2)(model, INPUTS)
        assert_close((value, nnx.state(gradients, nnx.Param)), expected)

    def test_split_state_as_a_further_argument(self):
        def compute_split_loss(params, x, rest):
            value = compute_loss(nnx.merge(graphdef, params, rest), x)
            return value, value

        graphdef, params, rest = nnx.split(Model(), nnx.Param, ...)
        gradient = bc.value_and_grad(compute_split_loss, 4, has_aux=True)
        assert len(set(gradient(params, jnp.tile(INPUTS, (4, 1)), rest)[0][1].tolist())) == 4


def create_layered_optimizer(model, wrt=nnx.Param, **options):
    inner = bc.guard(bc.adamw(0.1, eps=1e-2), 0.1)
    return Optimizer(model, bc.map_layers(inner, "layers", **options), wrt=wrt)


@pytest.mark.parametrize(
    ("wrt", "is_tied", "offload"), [(nnx.Param, True, False), (nnx.LoRAParam, False, True)]
)
def test_minimize_matches_value_and_grad_and_update(wrt, is_tied, offload):
    def take_fused_step(model, optimizer, x):
        return optimizer.minimize(compute_loss, model, x)

    def take_unfused_step(model, optimizer, x):
        value, grads = nnx.value_and_grad(compute_loss, argnums=nnx.DiffState(0, wrt))(model, x)
        optimizer.update(model, grads)
        return value

    results = []
    for take_step in map(nnx.jit, (take_fused_step, take_unfused_step)):
        model = Model(is_tied=is_tied)
        optimizer = create_layered_optimizer(model, wrt, offload=offload)
        values = [take_step(model, optimizer, x) for x in INPUTS.reshape(2, -1, 4)]
        results.append((values, nnx.state((model, optimizer), nnx.Not(nnx.RngKey))))
    assert_close(*results, rtol=1e-4)
    assert optimizer.step[...] == bc.step_count(optimizer) == 2
    assert np.all(model.layers.linear.lora.lora_b[...] != 0)


def test_minimize_keeps_finite_statistics_and_advances_the_rngs_of_an_argument():
    def compute_noisy_loss(model, x, rngs):
        noise = rngs.normal(x.shape)
        return compute_loss(model, x + noise), noise

    @nnx.jit
    def take_step(model, optimizer, x, rngs):
        return optimizer.minimize(compute_noisy_loss, model, x, rngs, has_aux=True, weight=2)

    model, rngs = Model(), nnx.Rngs(1)
    optimizer = create_layered_optimizer(model)
    _, first_noise = take_step(model, optimizer, INPUTS, rngs)
    expected = jax.tree.map(np.array, nnx.state(model, (nnx.Param, nnx.BatchStat)))
    value, second_noise = take_step(model, optimizer, INPUTS * np.nan, rngs)
    assert np.isnan(value) and np.all(first_noise != second_noise)
    assert_same_bits(nnx.state(model, (nnx.Param, nnx.BatchStat)), expected)


def test_a_layered_optimizer_has_an_abstract_form_under_a_mesh():
    def create_optimizer():
        return create_layered_optimizer(Model())

    with jax.set_mesh(jax.make_mesh((2,), ("data",), (AxisType.Auto,))):
        optimizer = create_optimizer()
        bc.Checkpointer("run").save(0, optimizer)
        restored = bc.Checkpointer("run").restore(nnx.eval_shape(create_optimizer)).tree
    assert_same_bits(nnx.state(restored), nnx.state(optimizer))


def test_an_offloaded_state_with_sharding_annotations_stays_on_the_host():
    def create_job():
        model = nnx.Dict(layers=nnx.Param(jnp.ones((2, 64, 64)), out_sharding=(None, "data", None)))
        tx = bc.map_layers(bc.adam(0.1, mu_dtype="int8"), "layers", offload=True)
        return model, Optimizer(model, tx, wrt=nnx.Param)

    with jax.set_mesh(jax.make_mesh((2,), ("data",), (AxisType.Auto,))):
        bc.Checkpointer("run").save(0, job := create_job())
        for _, optimizer in (job, bc.Checkpointer("run").restore(job).tree):
            leaves = jax.tree.leaves(optimizer.opt_state)
            assert {x.sharding.memory_kind for x in leaves} == {"pinned_host"}
            assert {x.sharding.shard_shape(x.shape) for x in leaves if x.size == 2**13} == {
                (2, 32, 64)
            }
