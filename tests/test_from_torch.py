"""``from_torch``, against recorded PyTorch runs and, if it is installed, live tensors."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from data.make_torch_fixture import RUNS, SPLIT, STEPS, generate_batches, train_model
from helpers import DATA, assert_close, assert_same_bits, take_optax_step

import optax_biascorr as bc

pytestmark = pytest.mark.lenient


def get_learning_rate(count):
    return 0.01 * (63 / 64) ** count


def create_uneven_optimizer(lazy="leaf"):
    return optax.partition(
        {
            "bias": bc.adamw(get_learning_rate, 0.8, 0.9, weight_decay=0.1, lazy=lazy),
            "kernel": bc.adamw(get_learning_rate, b2=0.99, weight_decay=0.1, lazy=lazy),
        },
        {layer: {"bias": "bias", "kernel": "kernel"} for layer in ("hidden", "out")},
    )


BIASCORR = {
    "adam": bc.adam(get_learning_rate, b2=0.99),
    "adamw": bc.adamw(get_learning_rate, b2=0.99, weight_decay=0.1),
    "coupled": optax.chain(optax.add_decayed_weights(0.1), bc.adam(get_learning_rate, b2=0.99)),
    "amsgrad": optax.chain(
        bc.track_moments(b2=0.99),
        bc.track_max(),
        bc.correct_bias(),
        bc.scale_by_moments(),
        optax.scale_by_learning_rate(get_learning_rate),
    ),
    "uneven": create_uneven_optimizer(),
}


def convert_arrays(arrays):
    return {
        layer: {"kernel": arrays[f"{layer}.weight"].T, "bias": jnp.asarray(arrays[f"{layer}.bias"])}
        for layer in ("hidden", "out")
    }


def load_recorded_state(name):
    record = json.loads((DATA / "torch.json").read_text())[name]
    state = record["state_dict"]["state"]
    record["state_dict"]["state"] = {
        int(index): {key: np.array(value, np.float32) for key, value in entry.items()}
        for index, entry in state.items()
    }
    return record


def get_recorded_params(record, count):
    return convert_arrays(
        {name: np.float32(x) for name, x in record["weights"][str(count)].items()}
    )


def run_training(name, params, state, first):
    def compute_loss(params, x, count):
        hidden, out = dict(params["hidden"]), dict(params["out"])
        if name == "uneven":
            hidden["bias"] = jax.lax.stop_gradient(hidden["bias"])
            out["kernel"] = jnp.where(
                count < 5, jax.lax.stop_gradient(out["kernel"]), out["kernel"]
            )
        y = jnp.tanh(x @ hidden["kernel"] + hidden["bias"]) @ out["kernel"] + out["bias"]
        return ((y - jnp.sin(x[:, :2])) ** 2).mean()

    def body(current_state, inputs):
        return take_optax_step(
            BIASCORR[name], *current_state, jax.grad(compute_loss)(current_state[0], *inputs)
        ), None

    with jax.default_matmul_precision("highest"):
        return jax.lax.scan(
            body, (params, state), (generate_batches()[first:], np.arange(first, STEPS))
        )[0][0]


@pytest.mark.parametrize("name", BIASCORR)
def test_trajectory_matches_pytorch(name):
    record = load_recorded_state(name)
    params = get_recorded_params(record, 0)
    assert_close(
        run_training(name, params, BIASCORR[name].init(params), 0),
        get_recorded_params(record, STEPS),
    )


def assert_training_continues(name, record):
    params = get_recorded_params(record, SPLIT)
    state = bc.from_torch(record["state_dict"], BIASCORR[name].init(params), convert_arrays)
    assert_close(run_training(name, params, state, SPLIT), get_recorded_params(record, STEPS))


@pytest.mark.parametrize("name", BIASCORR)
def test_training_continues_from_a_recorded_state(name):
    assert_training_continues(name, load_recorded_state(name))


def test_training_continues_from_a_live_state():
    pytest.importorskip("torch")
    assert_training_continues("uneven", train_model(*RUNS["adamw"], uneven=True))


def test_live_bfloat16_tensors_are_converted():
    pytest.importorskip("torch")
    record = train_model(*RUNS["adam"], dtype="bfloat16")
    state = bc.from_torch(
        record["state_dict"], BIASCORR["adam"].init(get_recorded_params(record, 0)), convert_arrays
    )
    expected = np.float32(record["state_dict"]["state"][0]["exp_avg"].tolist()).T
    assert_same_bits(state[0].mu["hidden"]["kernel"], expected)


def test_names_replace_missing_param_names():
    record = load_recorded_state("uneven")
    state_dict, like = (
        record["state_dict"],
        create_uneven_optimizer().init(get_recorded_params(record, 0)),
    )
    expected = bc.from_torch(state_dict, like, convert_arrays)
    with pytest.raises(ValueError, match="optimizer recorded"):
        bc.from_torch(state_dict, like, convert_arrays, names=record["weights"]["0"])
    names = [name for group in state_dict["param_groups"] for name in group.pop("param_names")]
    with pytest.raises(ValueError, match="names= is in"):
        bc.from_torch(state_dict, like, convert_arrays)
    assert_same_bits(bc.from_torch(state_dict, like, convert_arrays, names=names), expected)


def create_later_state(change):
    return lambda arrays: jax.tree.map(change, convert_arrays(arrays))


@pytest.mark.parametrize(
    ("name", "tx", "converter", "message"),
    [
        ("uneven", create_uneven_optimizer(lazy=None), convert_arrays, 'lazy="leaf"'),
        ("amsgrad", bc.amsgrad(1.0), convert_arrays, r"track_max\(\) before"),
        (
            "adam",
            BIASCORR["adam"],
            create_later_state(lambda x: x.T),
            r"\['out'\]\['kernel'\].* \(2, 3\).* \(3, 2\)",
        ),
        ("adam", BIASCORR["adam"], create_later_state(lambda x: x.astype(jnp.float16)), "casts"),
        ("adam", BIASCORR["adam"], create_later_state(lambda x: x / 2), "arithmetic"),
    ],
)
def test_an_unsupported_state_raises(name, tx, converter, message):
    record = load_recorded_state(name)
    with pytest.raises(ValueError, match=message):
        bc.from_torch(record["state_dict"], tx.init(get_recorded_params(record, 0)), converter)


def test_moments_that_convert_drops_are_reported():
    record = load_recorded_state("adam")
    like = BIASCORR["adam"].init(get_recorded_params(record, 0)["out"])
    with pytest.warns(UserWarning, match="dropped 12 of 20"):
        bc.from_torch(record["state_dict"], like, lambda arrays: convert_arrays(arrays)["out"])


def create_live_optimizer(kind="AdamW", steps=3, dtype="float32", **options):
    """Returns a three-layer model and its optimizer, after steps with gradients of 1, 2 and 3."""
    torch = pytest.importorskip("torch")
    layers = [torch.nn.Linear(2, 2, bias=False, dtype=getattr(torch, dtype)) for _ in range(3)]
    model = torch.nn.Sequential(*layers)
    named = list(model.named_parameters())
    groups = [{"params": [p for _, p in named[1:]]}, {"params": [named[0][1]]}]
    optimizer = getattr(torch.optim, kind)(groups, lr=1.0, **options)
    for _ in range(steps):
        for n, (_, param) in enumerate(named):
            param.grad = torch.full_like(param, (n + 1) * (1 + 2j if param.is_complex() else 1))
        optimizer.step()
    return model, optimizer


NAMES = ["1.weight", "2.weight", "0.weight"]
LAYERS = {name: jnp.ones((2, 2)) for name in NAMES}


def test_a_distributed_checkpoint_of_dtensors_is_read_by_its_own_names(tmp_path):
    torch = pytest.importorskip("torch")
    from torch.distributed import tensor
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    state_dict, like = get_optimizer_state_dict(*create_live_optimizer()), bc.adam(1.0).init(LAYERS)
    torch.distributed.init_process_group(
        "fake", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        mesh = tensor.init_device_mesh("cpu", (1,))
        for entry in state_dict["state"].values():
            entry["exp_avg"] = tensor.DTensor.from_local(entry["exp_avg"], mesh, [tensor.Shard(0)])
        mu = bc.from_torch(state_dict, like, dict)[0].mu
    finally:
        torch.distributed.destroy_process_group()
    assert_close([mu[f"{n}.weight"] for n in range(3)], [0.271, 0.542, 0.813])
    with pytest.raises(ValueError, match="Omit names"):
        bc.from_torch(state_dict, like, dict, names=sorted(NAMES))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("NAdam", {}, "not Adam's.*mu_product"),
        ("Adamax", {}, "not Adam's.*exp_inf"),
        ("RMSprop", {}, "not Adam's"),
        ("Adam", {"maximize": True}, "negated"),
        ("RAdam", {}, "bc.radam"),
        ("Adam", {"dtype": "complex64"}, "split_real_and_imaginary"),
    ],
)
def test_live_states_of_other_optimizers_raise(kind, options, message):
    with pytest.raises(ValueError, match=message):
        state_dict = create_live_optimizer(kind, **options)[1].state_dict()
        bc.from_torch(state_dict, bc.adam(1.0).init(LAYERS), dict, names=NAMES)


@pytest.mark.parametrize(
    ("kind", "dtype", "tx"),
    [
        ("RAdam", "float32", bc.radam(1.0)),
        ("Adam", "complex64", optax.contrib.split_real_and_imaginary(bc.adam(1.0))),
    ],
)
def test_the_next_step_matches_pytorch(kind, dtype, tx):
    model, optimizer = create_live_optimizer(kind, 9, dtype)
    params = {name: jnp.array(p.detach().numpy()) for name, p in model.named_parameters()}
    gradients = {name: jnp.array(p.grad.numpy()) for name, p in model.named_parameters()}
    state = bc.from_torch(optimizer.state_dict(), tx.init(params), dict, names=NAMES)
    params = jax.block_until_ready(take_optax_step(tx, params, state, gradients)[0])
    optimizer.step()
    assert_close(params, {name: p.detach().numpy() for name, p in model.named_parameters()})


def test_a_frozen_layer_in_a_stack_starts_from_zero_moments():
    state_dict = create_live_optimizer(steps=300)[1].state_dict()
    del state_dict["state"][0]

    def transfer_state(
        lazy, get=lambda arrays, name: arrays.get(name, np.zeros((2, 2), np.float32))
    ):
        like = bc.adam(1.0, lazy=lazy).init(gradient)
        stack = lambda arrays: np.stack([get(arrays, name) for name in sorted(NAMES)])  # noqa: E731
        return bc.from_torch(state_dict, like, stack, names=NAMES)

    gradient = jnp.ones((3, 2, 2)) * jnp.array([1, 2, 3])[:, None, None]
    assert_close(bc.adam(1.0, lazy="row").update(gradient, transfer_state("row"))[0], -1)
    with pytest.raises(ValueError, match='lazy="row"'):
        transfer_state("leaf")
    with pytest.raises(TypeError, match="use zeros"):
        transfer_state("row", lambda arrays, name: arrays[name])


def test_names_in_the_models_order_get_a_hint():
    record = load_recorded_state("uneven")
    for group in record["state_dict"]["param_groups"]:
        del group["param_names"]
    like = create_uneven_optimizer().init(get_recorded_params(record, 0))
    with pytest.raises(ValueError, match="Trainer has two groups"):
        bc.from_torch(record["state_dict"], like, convert_arrays, names=record["weights"]["0"])


def test_torchaos_quantized_state_is_an_error_whose_remedy_works():
    torch, torchao_optim = pytest.importorskip("torch"), pytest.importorskip("torchao.optim")
    moment = torchao_optim.subclass_8bit.OptimState8bit.zeros((64, 64), signed=True)
    moment.copy_(torch.ones(64, 64))
    group = {"params": [0], "param_names": ["w"], "betas": (0.9, 0.999)}

    def transfer_moment(moment):
        state = {0: {"step": 3, "exp_avg": moment, "exp_avg_sq": moment}}
        like = bc.adam(0.1).init({"w": jnp.zeros((64, 64))})
        return bc.from_torch({"state": state, "param_groups": [group]}, like, dict)

    with pytest.raises(ValueError, match=r"'w' is a OptimState8bit.*dequantize"):
        transfer_moment(moment)
    assert_close(transfer_moment(moment.dequantize())[0].mu["w"], np.ones((64, 64)))
