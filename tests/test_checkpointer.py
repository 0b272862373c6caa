"""Saving and restoring when nothing is corrupt."""

import logging
import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from data import make_format_1
from flax.training.train_state import TrainState
from helpers import (
    DATA,
    assert_same_bits,
    create_job,
    create_small_tree,
    get_types,
    sample_normal,
    scan_updates,
)
from orbax.checkpoint import v1 as ocp

import optax_biascorr as bc
from optax_biascorr._checkpoints import checksum, formats
from optax_biascorr._checkpoints.cli import main


def list_saved_steps(directory="run"):
    return sorted(int(path.name[9:]) for path in Path(directory).glob("biascorr-*"))


def round_trip(tree, like, directory="run"):
    bc.Checkpointer(directory).save(1, tree)
    return bc.Checkpointer(directory).restore(like).tree


def test_every_leaf_type_round_trips():
    def create_step_tree(n):
        return create_job(n), {
            "a.b": jnp.array([n, 1]),
            "a": {"b": jnp.array([-n, 1])},
            "keys": [jax.random.split(jax.random.key(n)), jax.random.key(n, impl="rbg")],
            "empty": [jnp.zeros((0, 3)), np.zeros(0), None, ()],
            "numpy": [np.full((2, 3), n / 7).T, np.int64(n << 40), (np.arange(6) * n)[::2]],
            "python": [n, n / 7, n > 0, 1j * n * np.ones(1)],
            "beyond JAX": ["text" * n, n << 80],
            "odd": [jnp.full(3, n > 0), jnp.full(3, n, jnp.int8), jnp.array([np.nan, np.inf])],
            "large": [jnp.full((200, 200), n, jnp.bfloat16), np.full((100, 100), n / 7).T],
            "weak": jnp.asarray(n * 0.5),
        }

    restored = round_trip(create_step_tree(3), create_step_tree(0))
    expected = create_step_tree(3)
    assert restored[1].pop("beyond JAX") == expected[1].pop("beyond JAX")
    assert_same_bits(restored, expected)
    assert jax.tree.map(type, restored) == jax.tree.map(type, expected)
    assert get_types(restored) == get_types(expected)


def test_restore_accepts_an_abstract_like():
    tree = create_job(1), jax.random.key(1)
    assert_same_bits(round_trip(tree, jax.eval_shape(lambda: tree)), tree)


def test_a_train_state_step_that_became_an_array_is_restored():
    initial = TrainState.create(apply_fn=None, params=create_small_tree(), tx=bc.adam(0.1))
    state = jax.jit(lambda state: state.apply_gradients(grads=state.params))(initial)
    restored = round_trip(state, initial)
    assert restored.step == 1
    assert_same_bits(restored.opt_state, state.opt_state)


@pytest.mark.lenient
@pytest.mark.parametrize("module", [bc, optax])
def test_nnx_state_round_trips(module):
    from flax import nnx

    def create_state(seed):
        model = nnx.Sequential(
            nnx.Linear(2, 2, rngs=nnx.Rngs(seed)), nnx.Dropout(0.5, rngs=nnx.Rngs(seed))
        )
        optimizer = nnx.Optimizer(model, module.adam(0.1), wrt=nnx.Param)
        optimizer.update(model, nnx.state(model, nnx.Param))
        return nnx.state((model, optimizer))

    assert_same_bits(round_trip(create_state(1), create_state(2)), create_state(1))


@pytest.mark.parametrize("kind", [np.random.PCG64, np.random.MT19937])
def test_extra_stores_a_numpy_generator_state(kind):
    source, target = kind(1), kind(2)
    bc.Checkpointer("run").save(1, create_job(), {"rng": source.state, "loss": jnp.float32(0.5)})
    extra = bc.Checkpointer("run").restore(create_job()).extra
    target.state = extra["rng"]
    assert (target.random_raw(), extra["loss"]) == (source.random_raw(), 0.5)


@pytest.mark.parametrize("name", ["a b", "run[1]", "a*?#%41é", "~/run", "new/nested/../run"])
def test_unusual_directory_paths_work(name, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert_same_bits(round_trip(create_job(1), create_job(), name), create_job(1))
    assert list_saved_steps(Path(name).expanduser().resolve()) == [1]


def test_consecutive_saves_tolerate_donation_and_mutation():
    def create_step_tree(n):
        return create_job(), jnp.full(2**20, n), np.full(2**18, n)

    increment = jax.jit(lambda x: x + 1, donate_argnums=0)
    state, device, host = create_step_tree(0)
    with bc.Checkpointer("run", keep=None) as checkpoints:
        for step in range(10):
            checkpoints.save(step, (state, device, host))
            device = increment(device)
            host += 1
        for step in range(10):
            assert_same_bits(
                checkpoints.restore(create_step_tree(0), step).tree, create_step_tree(step)
            )


def test_pruning_deletes_only_checkpoints():
    baseline = [
        Path("run", name) for name in ["0", "99", "biascorr_notes", "5.orbax-checkpoint-tmp"]
    ]
    for path in baseline:
        path.mkdir(parents=True)
    Path("run/.DS_Store").touch()
    with bc.Checkpointer("run", keep=2) as checkpoints:
        assert checkpoints.latest_step() is None
        for step in [np.uint8(1), jnp.int32(2), np.array(3), 10**10]:
            checkpoints.save(step, create_job())
        assert checkpoints.latest_step() == 10**10
    assert list_saved_steps() == [3, 10**10]
    assert all(path.exists() for path in baseline)


@pytest.mark.parametrize("step", [-1, 3.0, True, "3", None, jnp.arange(1), (jnp.ones(2), {}, 1.0)])
def test_an_invalid_step_raises(step):
    with pytest.raises(ValueError, match="step must be an integer"):
        bc.Checkpointer("run").save(step, create_job())


@pytest.mark.parametrize(
    ("step", "tree", "extra", "message"),
    [
        (10, create_job(2), None, "intact checkpoint 10"),
        (5, create_job(2), None, "intact checkpoint 10"),
        (11, {}, None, "nothing to save"),
        (11, create_job(np.nan), None, r"\['mu'\]\['b'\].* not finite"),
        (11, (create_job(), {"f": print}), None, r"\['f'\] is builtin"),
        (11, create_job(), {"a": {1: 2}}, r"JSON.*\['a'\]"),
    ],
)
def test_a_rejected_save_loses_nothing(step, tree, extra, message):
    checkpoints = bc.Checkpointer("run", keep=1)
    checkpoints.save(10, create_job(1))
    with pytest.raises((ValueError, TypeError), match=message):
        checkpoints.save(step, tree, extra)
    assert_same_bits(checkpoints.restore(create_job())[:2], (10, create_job(1)))


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (
            jax.tree.map(lambda x: x.astype(jnp.bfloat16), create_job()),
            r"float32\[3\] was .* bfloat16\[3\]",
        ),
        (
            ({"b": np.ones(4, np.float32)}, create_job()[1]),
            r"\['b'\]: float32\[3\] .* float32\[4\]",
        ),
        (
            (create_job()[0], bc.guard(bc.adam(1.0)).init(create_job()[0])),
            r"\['total_skips'\]: nothing was",
        ),
        (create_job()[:1], r"\['mu'\]\['w'\].* like has nothing"),
    ],
)
def test_a_mismatched_like_raises(like, message):
    with pytest.raises(ValueError, match=f"(?s){message}.*transfer"):
        round_trip(create_job(), like)


@pytest.mark.parametrize(
    ("like", "remedy_text"),
    [
        (create_small_tree(dtype=jnp.bfloat16), "pass cast=True"),
        (create_small_tree(dtype=jnp.int32), "saved paths, shapes and dtypes"),
        ({"b": jnp.ones(4)}, "saved paths, shapes and dtypes"),
    ],
)
def test_the_error_for_mismatched_params_has_a_relevant_remedy(like, remedy_text):
    bc.Checkpointer("run").save(1, create_job())
    with pytest.raises(ValueError, match=remedy_text) as error:
        bc.Checkpointer("run").restore(like, part=0)
    assert not re.search("transfer|part=", str(error.value))


@pytest.mark.parametrize("devices", [1, 8])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_cast_gives_floats_the_dtypes_of_like(dtype, devices):
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:devices], "x"), jax.P("x"))
    params = jax.device_put([sample_normal(8), sample_normal(8, 2**14)], sharding)
    tx = bc.adam(0.1)
    others = [np.arange(2.0**17) / 7e3, jnp.asarray(0.1), 0.1, jnp.arange(2)]
    bc.Checkpointer("run").save(1, (params, tx.init(params), others))
    low_precision = optax.tree.cast(params, dtype)
    others[:2] = jax.device_put(others[0].astype(dtype), sharding), jnp.asarray(0.1, dtype)
    restored = (
        bc.Checkpointer("run")
        .restore((low_precision, tx.init(low_precision), others), cast=True)
        .tree
    )
    assert_same_bits(restored[::2], (low_precision, others))
    assert (
        get_types(restored[1]) == get_types(tx.init(low_precision))
        and restored[0][1].sharding == sharding
    )


def test_cast_verifies_first_and_changes_nothing_but_precision():
    checkpoints, half = bc.Checkpointer("run"), jnp.zeros(2**14, jnp.float16)
    checkpoints.save(1, [jnp.arange(2.0**14), jnp.full(2**14, 1e5)])
    for like, part, message in [
        (half, 1, "range of float16"),
        (half.astype(int), 0, "does not match"),
        (None, 0, "cannot be None"),
    ]:
        with pytest.raises(ValueError, match=message):
            checkpoints.restore(like, part=part, cast=True)
    old, new = np.float32([999, 1000]).tobytes(), np.float32([999.0001, 1000]).tobytes()
    for path in filter(Path.is_file, Path("run").rglob("*")):
        path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(bc.DamageError):
        checkpoints.restore(half, part=0, cast=True)


def test_restoring_from_an_empty_directory_raises():
    checkpoints = bc.Checkpointer("run")
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        checkpoints.restore(create_job())
    assert not Path("run").exists()
    checkpoints.save(1, create_job())
    with pytest.raises(FileNotFoundError, match=r"no checkpoint 2.*\[1\]"):
        checkpoints.restore(create_job(), 2)


def test_step_and_count_are_logged(caplog):
    with caplog.at_level(logging.INFO, "optax_biascorr"):
        round_trip(create_job(7), create_job())
    messages = [record.getMessage() for record in caplog.records if record.name == "optax_biascorr"]
    assert [message.split(" ", 1)[1] for message in messages] == [
        "checkpoint 1, at optimizer count 7."
    ] * 2


def test_format_1_still_opens():
    shutil.copytree(DATA / "format_1", "run [moved]")
    expected = make_format_1.create_tree()
    step, tree, extra = bc.Checkpointer("run [moved]").restore(expected)
    assert (step, extra) == (5, make_format_1.EXTRA)
    assert_same_bits(tree, expected)


def test_format_2_still_opens():
    step, tree, extra = bc.Checkpointer(DATA / "format_2").restore(make_format_1.create_tree())
    assert (step, extra) == (5, make_format_1.EXTRA)
    assert_same_bits(tree, make_format_1.create_tree())


def test_a_newer_format_is_not_reported_as_corrupt(monkeypatch):
    bc.Checkpointer("run").save(1, create_job())
    with monkeypatch.context() as patch:
        patch.setattr(formats, "VERSION", 99)
        bc.Checkpointer("run").save(2, create_job())
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        bc.Checkpointer("run").restore(create_job())


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "float32", "float64", "complex128"])
def test_checksums_match_the_documented_formula_for_any_placement(x64, dtype):
    array = np.random.default_rng(0).integers(0, 100, (8, 40_000)).astype(jnp.dtype(dtype))
    words = array.view(f"u{min(array.itemsize, 4)}").ravel().astype(np.uint64)
    x = (words + np.arange(words.size, dtype=np.uint64) * 0x9E3779B1) % 2**32
    x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
    mesh = jax.make_mesh((4, 2), ("x", "y"), devices=jax.devices("cpu"))
    spread = [jax.device_put(array, jax.NamedSharding(mesh, jax.P(*s))) for s in ["xy", "yx", ""]]
    matched = checksum.compute_digests(
        [array, np.asfortranarray(array), jnp.asarray(array), *spread]
    )
    assert set(matched) == {(int((x ^ x >> 13).sum() % 2**32), False, False, False)}


def create_named_tree():
    params = {"layers": [create_small_tree(seed=n) for n in range(2)], "mlp/~/linear": jnp.ones(2)}
    return {"params": params, "opt": bc.adam(1.0, lazy="row").init(params), "epoch": 3, "tag": "x"}


def test_plain_orbax_loads_the_tree_under_its_own_names():
    bc.Checkpointer("run").save(1, create_named_tree())
    loaded = ocp.load(Path("run/biascorr-00000001").resolve())
    assert_same_bits(loaded["params"], create_named_tree()["params"])
    assert (loaded["epoch"], loaded["tag"], loaded["opt"][0]["count"]) == (3, "x", 0)
    with_template = ocp.load(Path("run/biascorr-00000001").resolve(), create_named_tree())
    assert_same_bits(with_template["opt"], create_named_tree()["opt"])


def test_keys_are_escaped_where_orbax_uses_them_as_file_names():
    tree = {"../../out": jnp.ones(2), "..": jnp.zeros(2), "a\\b": {".": jnp.arange(2)}}
    assert_same_bits(round_trip(tree, tree, "run[1]"), tree)
    assert [path.name for path in Path().glob("*/*")] == ["biascorr-00000001"]


def test_only_the_requested_subtree_is_read_and_verified():
    tree = create_named_tree() | {"opt": jnp.arange(2.0**16)}
    checkpoints = bc.Checkpointer("run")
    checkpoints.save(1, tree)
    data = max((p for p in Path("run").rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)
    data.write_bytes(data.read_bytes().replace(np.float32([999, 1000]).tobytes(), bytes(8)))
    with pytest.raises(bc.DamageError):
        checkpoints.restore(tree)
    assert_same_bits(checkpoints.restore(tree["params"], part="params").tree, tree["params"])
    layer = checkpoints.restore(None, part=("params", "layers", 1)).tree
    assert_same_bits(layer, create_small_tree(seed=1))
    assert type(layer["w"]) is np.ndarray
    assert checkpoints.restore(None, part="epoch").tree == 3
    with pytest.raises(ValueError, match=r"no part \['parms'\].*\['params'\]"):
        checkpoints.restore(None, part="parms")


def test_both_formats_restore_from_one_directory_whole_and_as_subtrees():
    shutil.copytree(DATA / "format_1", "run")
    expected, checkpoints = make_format_1.create_tree(), bc.Checkpointer("run")
    checkpoints.save(6, expected)
    assert checkpoints.steps() == [5, 6] and main(["inspect", "run"]) == 0
    for step in (5, 6):
        for part in ("params", "large", "state"):
            assert_same_bits(
                checkpoints.restore(expected[part], step, part=part)[1], expected[part]
            )
        assert_same_bits(checkpoints.restore(None, step).tree["params"], expected["params"])


def test_the_best_score_is_kept_across_restarts():
    assert bc.Checkpointer("run").best_step() is None
    for step, score in enumerate([np.nan, 3, jnp.float32(2), None, np.nan, np.float64(2), np.inf]):
        bc.Checkpointer("run", keep=2).save(step, create_job(step), score=score)
    assert (bc.Checkpointer("run").steps(), bc.Checkpointer("run").best_step()) == ([2, 5, 6], 2)
    with pytest.raises(ValueError, match="score"):
        bc.Checkpointer("run").save(9, create_job(), score="low")


@pytest.mark.lenient
@pytest.mark.parametrize(
    "tx", [optax.lion(0.1), optax.contrib.muon(0.1), optax.sgd(0.1, 0.9), None]
)
def test_a_tree_with_any_optimizer_or_none_round_trips(tx, caplog, capsys):
    tree = {
        "params": create_small_tree(),
        "state": tx and scan_updates(tx, create_small_tree(), create_small_tree(3))[2],
    }
    with caplog.at_level(logging.INFO, "optax_biascorr"):
        assert_same_bits(round_trip(tree, tree), tree)
    assert main(["inspect", "run"]) == 0
    assert (
        ("no optimizer" in caplog.text) == ("no optimizer" in capsys.readouterr().out) == (not tx)
    )
    with pytest.raises(ValueError, match="does not match"):
        bc.Checkpointer("run").restore(tree | {"state": bc.adam(0.1).init(create_small_tree())})


def test_a_bare_array_round_trips():
    assert_same_bits(round_trip(jnp.arange(3), jnp.zeros(3, int)), jnp.arange(3))


@pytest.mark.parametrize("stack", [jax.vmap, jax.pmap])
def test_a_batched_state_with_one_diverged_element_is_saved(stack):
    tx = bc.adam(0.1, lazy="row")
    tree = stack(
        lambda k: scan_updates(tx, create_small_tree(), optax.tree.scale(k, create_small_tree(2)))[
            1:
        ]
    )(jnp.array([1, np.nan]))
    assert_same_bits(round_trip(tree, tree), tree)


@pytest.mark.parametrize("spec", [None, jax.P(), jax.P("x")])
@pytest.mark.parametrize(
    "dtype", ["int4", "uint4", "float8_e4m3fn", "float8_e4m3", "float4_e2m1fn"]
)
def test_dtypes_of_up_to_8_bits_round_trip(dtype, spec, monkeypatch):
    monkeypatch.setattr(
        checksum, "_MAX_SMALL_SIZE", 0
    )  # Otherwise the arrays would be copied to the host unsharded.
    sharding = None if spec is None else jax.NamedSharding(jax.make_mesh((8,), ("x",)), spec)
    values = np.arange(-16, 16).astype(jnp.dtype(dtype))
    tree = [jax.device_put(values, sharding)]
    assert_same_bits(round_trip(tree, tree), tree)
    assert_same_bits(bc.Checkpointer("run").restore(None).tree["0"], values)


@pytest.mark.parametrize("devices", [1, 8])
@pytest.mark.parametrize("variant_name", ["moved", "init", "jitted init", "out_shardings"])
def test_offloaded_state_round_trips(variant_name, devices, monkeypatch):
    monkeypatch.setattr(checksum, "_MAX_SMALL_SIZE", 4)  # to cover both code paths
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:devices], "x")
    host = jax.NamedSharding(mesh, jax.P(), memory_kind="pinned_host")
    tx, params = bc.guard(bc.adam(0.1, lazy="row")), jax.device_put(create_small_tree(), host)
    state = {
        "moved": lambda: jax.device_put(tx.init(create_small_tree()), host),
        "init": lambda: tx.init(params),
        "jitted init": lambda: jax.jit(tx.init)(params),
        "out_shardings": lambda: jax.jit(tx.init, out_shardings=host)(params),
    }[variant_name]()
    with bc.Checkpointer("run") as checkpoints:
        checkpoints.save(1, (params, state))
        restored = checkpoints.restore((params, state)).tree
    assert_same_bits(restored, (params, state))
    assert_same_bits(
        *(jax.tree.map(lambda x: x.sharding.memory_kind, t) for t in (restored, (params, state)))
    )


@pytest.mark.parametrize("saved", [np.int64(5 * 10**9), np.full(2**14, 0.1)])
def test_64_bit_values_are_never_truncated(saved):
    bc.Checkpointer("run").save(1, [saved, 5 * 10**9])
    with pytest.raises(ValueError, match=r"\['0'\].* truncate .*x64"):
        bc.Checkpointer("run").restore([jax.ShapeDtypeStruct(saved.shape, saved.dtype), 0])
    with pytest.raises(ValueError, match=r"\['1'\].* truncate"):
        bc.Checkpointer("run").restore([saved, jnp.int32(0)])
    assert_same_bits(bc.Checkpointer("run").restore([0 * saved, 0]).tree, [saved, 5 * 10**9])


@pytest.mark.parametrize("devices", [1, 8])
def test_a_shared_numpy_buffer_may_change_after_save(devices):
    buffer = np.zeros(2**22 + 16, np.float32)
    buffer = buffer[-buffer.ctypes.data % 64 // 4 :][
        : 2**22
    ]  # aligned, so that JAX does not copy it
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:devices], "x"), jax.P("x"))
    with bc.Checkpointer("run") as checkpoints:
        checkpoints.save(1, [jax.device_put(buffer, sharding)])
        buffer += 1
        assert not checkpoints.restore(None).tree["0"].any()


@pytest.mark.parametrize("dtype", [">f4", ">i2", ">c8"])
def test_byte_order_does_not_change_a_restored_value(dtype):
    swapped = np.arange(1, 4).astype(dtype)
    native = swapped.astype(swapped.dtype.name)
    assert_same_bits(round_trip([swapped], [swapped]), [swapped])
    assert_same_bits(bc.Checkpointer("run").restore([jnp.zeros_like(native)]).tree, [native])


@pytest.mark.parametrize("leaf", [np.ones(2, "g"), np.ones(2, "m8[s]"), np.ma.masked_all(2)])
def test_an_unsupported_array_raises(leaf):
    with pytest.raises(TypeError, match=r"\['0'\] is .*numeric arrays"):
        bc.Checkpointer("run").save(1, [leaf])


def test_milestones_are_not_pruned_by_a_job_without_keep_every():
    bc.Checkpointer("run").save(0, create_job())
    with bc.Checkpointer("run", 2, np.int64(4)) as checkpoints:
        for step in range(2, 16, 2):
            checkpoints.save(step, create_job(step), score=abs(step - 4))
    assert (list_saved_steps(), checkpoints.best_step()) == ([0, 4, 8, 12, 14], 4)
    bc.Checkpointer("run", keep=1).save(16, create_job())
    assert list_saved_steps() == [4, 8, 12, 16]


@pytest.mark.parametrize("name", ["keep_every", "timeout"])
@pytest.mark.parametrize("value", [0, -5, 2.0, True, "10", [5]])
def test_keep_every_and_timeout_must_be_positive_integers(name, value):
    with pytest.raises(ValueError, match=f"{name} must be an integer of at least 1"):
        bc.Checkpointer("run", **{name: value})
