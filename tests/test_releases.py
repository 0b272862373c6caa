"""Data from earlier releases opens, and the code in the last release's manual runs."""

import collections
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from data import make_release_0_2 as second
from data import make_release_0_3 as third
from data import make_release_0_4 as fourth
from data.make_release_0_1 import (
    DIRECTORY,
    JOBS,
    SAVED_AT,
    STEPS,
    create_gradient,
    create_job,
    run_steps,
)
from flax import serialization
from helpers import DATA, assert_close, assert_same_bits, get_types
from orbax.checkpoint import v1 as ocp

import optax_biascorr as bc

pytestmark = pytest.mark.lenient
NAMES = [*JOBS, "nnx"]
# The recorded trajectories have their release's rounding noise. For bfloat16 params, these are a
# few units in the last place; for rounded moments, a fraction of one step.
NOISE_TOLERANCES = {
    "bf16": 2**-4,
    **dict.fromkeys(["averaged", "bf16 window", "Optax's bf16"], 2**-5),
    "int8": 1e-3,
    "int8 muon": 2e-4,
    "int8 layers": 2e-3,
    "lazy mean": 2e-2,  # One step of this optimizer has size 2.
}


def assert_training_continues(name, job):
    expected = np.load(DIRECTORY / "trajectories.npz")[name]
    assert_close(
        run_steps(name, job, range(SAVED_AT, STEPS))[1],
        expected,
        atol=NOISE_TOLERANCES.get(name, 1e-6),
    )


@pytest.fixture(scope="module")
def restored():
    return bc.Checkpointer(DIRECTORY).restore({name: create_job(name)[1] for name in NAMES}).tree


@pytest.mark.parametrize("name", NAMES)
def test_a_release_0_1_checkpoint_resumes(name, restored):
    assert_training_continues(name, restored[name])


@pytest.mark.parametrize("name", ["radam", "amsgrad", "bf16", "window"])
def test_release_0_1_pickle_and_msgpack_states_resume(name, restored):
    pickled = pickle.loads((DIRECTORY / "jobs.pickle").read_bytes())[name]
    assert_close(jax.tree.leaves(pickled), jax.tree.leaves(restored[name]), rtol=0, atol=0)
    assert_training_continues(name, pickled)
    saved = serialization.msgpack_restore((DIRECTORY / "jobs.msgpack").read_bytes())[name]
    assert_training_continues(name, serialization.from_state_dict(create_job(name)[1], saved))


@pytest.mark.parametrize(
    "page", sorted(DATA.glob("release_0_3/manual/*")), ids=lambda page: page.stem
)
def test_the_manual_of_release_0_3_runs(page):
    exec(compile(page.read_text("utf-8"), str(page), "exec"), {})


@pytest.mark.parametrize("name", ["row", "leaf", "lazy radam"])
@pytest.mark.parametrize(
    ("file", "load"),
    [("jobs.pickle", pickle.loads), ("jobs.msgpack", serialization.msgpack_restore)],
)
def test_indexed_lazy_factors_are_converted_by_transfer(name, file, load):
    assert_training_continues(
        name, bc.transfer(load((DIRECTORY / file).read_bytes())[name], create_job(name)[1])
    )


def test_indexed_lazy_factors_match_reordered_fields(restored):
    swapped = collections.namedtuple("Swapped", "early late")(jnp.ones(2), jnp.ones(2))
    like = restored | {"fields": (swapped, JOBS["fields"][0].init(swapped))}
    weights = bc.Checkpointer(DIRECTORY).restore(like).tree["fields"][1][0].moment_weights
    gradients = [create_gradient(restored["fields"][0], step) for step in range(SAVED_AT)]
    observed = {name: sum(getattr(g, name).any() for g in gradients) for name in swapped._fields}
    assert observed["early"] != observed["late"]
    for name, count in observed.items():
        assert_close(weights[f".{name}"][0, 0], 1 - 0.9 ** int(count))


class TestRelease2:
    @pytest.fixture(scope="class")
    @classmethod
    def pickled(cls):
        return pickle.loads((second.DIRECTORY / "jobs.pickle").read_bytes())

    @pytest.fixture(scope="class")
    @classmethod
    def opened(cls, pickled):
        """Yields the jobs, through each loader that takes a new job as its template."""
        initial = {name: second.create_job(name) for name in second.JOBS if name != "sam"}
        checkpoints = bc.Checkpointer(second.DIRECTORY)
        return [
            {name: checkpoints.restore(job, part=name).tree for name, job in initial.items()},
            serialization.from_bytes(initial, (second.DIRECTORY / "jobs.msgpack").read_bytes()),
            ocp.load(second.DIRECTORY / "orbax", initial),
        ]

    @pytest.mark.parametrize("name", [name for name in second.JOBS if name != "sam"])
    def test_every_loader_restores_the_state_and_training_continues(self, name, pickled, opened):
        for jobs in opened:
            assert_close(*(jax.tree.leaves(x[name]) for x in (jobs, pickled)), rtol=0, atol=0)
        expected = np.load(second.DIRECTORY / "trajectories.npz")[name]
        for job in (pickled[name], opened[0][name]):
            after = second.run_steps(name, job, range(second.SAVED_AT, second.STEPS))[1]
            assert_close(after, expected, atol=NOISE_TOLERANCES.get(name, 1e-6))

    def test_int32_flags_from_sam_are_restored(self):
        job = bc.Checkpointer(second.DIRECTORY).restore(second.create_job("sam"), part="sam").tree
        job, after = second.run_steps("sam", job, range(second.SAVED_AT, second.STEPS))
        assert_close(after, np.load(second.DIRECTORY / "trajectories.npz")["sam"])
        assert get_types(job) == get_types(second.create_job("sam"))

    def test_a_big_endian_array_is_restored(self):
        restored = bc.Checkpointer(second.DIRECTORY / "big_endian").restore([jnp.zeros(3)]).tree
        assert_same_bits(restored, [jnp.arange(3.0)])

    def test_a_field_named_value_is_restored(self):
        like = jax.tree.map(jnp.zeros_like, second.create_attention_job())
        restored = bc.Checkpointer(second.DIRECTORY).restore(like, part="attention").tree
        assert_close(restored, second.create_attention_job())
        plain = bc.Checkpointer(second.DIRECTORY).restore(None, part=("attention", 0)).tree
        assert_same_bits(
            plain, {"attention": second.create_attention_job()[0]["attention"]._asdict()}
        )


@functools.cache
def open_with_every_loader(release):
    initial = {name: release.create_job(name) for name in release.JOBS}
    return [
        pickle.loads((release.DIRECTORY / "jobs.pickle").read_bytes()),
        bc.Checkpointer(release.DIRECTORY).restore(initial).tree,
        serialization.from_bytes(initial, (release.DIRECTORY / "jobs.msgpack").read_bytes()),
        ocp.load(release.DIRECTORY / "orbax", initial),
    ]


class TestReleases3And4:
    @pytest.mark.parametrize(
        ("release", "name"), [(x, name) for x in (third, fourth) for name in x.JOBS]
    )
    def test_every_loader_restores_the_state_and_training_continues(self, release, name):
        pickled, *others = (jobs[name] for jobs in open_with_every_loader(release))
        for job in others:
            assert_same_bits(job, pickled)
        params, _ = release.run_steps(name, pickled, range(release.SAVED_AT, release.STEPS))
        assert_close(
            params["table"],
            np.load(release.DIRECTORY / "trajectories.npz")[name],
            atol=NOISE_TOLERANCES.get(name, 1e-6),
        )
