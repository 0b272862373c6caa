"""Kills, corrupt files and failed writes cause neither a wrong value nor a lost checkpoint."""

import functools
import shutil
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, assert_same_bits, create_job, run_python

import optax_biascorr as bc
from optax_biascorr._checkpoints.cli import main

NEWEST = Path("run/biascorr-00000020")


def create_tree(value):
    return create_job(value), jnp.full(20_000, value, jnp.float32)


@pytest.fixture
def checkpoints():
    checkpoints = bc.Checkpointer("run")
    for step in (10, 20):
        checkpoints.save(step, create_tree(step), {"position": step})
    return checkpoints


def list_files(directory):
    return sorted(path for path in Path(directory).rglob("*") if path.is_file())


def flip_bit(path, bit=None):
    data = bytearray(path.read_bytes())
    bit = 4 * len(data) if bit is None else bit
    data[bit // 8] ^= 1 << bit % 8
    path.write_bytes(data)


def flip_array_data(directory):
    flip_bit(max(list_files(directory), key=lambda path: path.stat().st_size))


def test_no_corruption_of_any_file_gives_a_wrong_value(checkpoints, recwarn):
    warnings.simplefilter("always")
    rng, fallbacks = np.random.default_rng(0), 0
    for path in list_files(NEWEST):
        data = path.read_bytes()
        bits = rng.integers(8 * len(data), size=4) if data else []
        damages = [path.unlink, functools.partial(path.write_bytes, data[: len(data) // 2])]
        damages += [functools.partial(flip_bit, path, bit) for bit in bits]
        for damage in damages:
            damage()
            recwarn.clear()
            step, restored, extra = checkpoints.restore(create_tree(0))
            assert_same_bits((restored, extra), (create_tree(step), {"position": step}))
            assert any("corrupt" in str(warning.message) for warning in recwarn) == (step == 10)
            fallbacks += step == 10
            path.write_bytes(data)
    assert fallbacks >= 12


def test_a_requested_corrupt_step_or_no_intact_one_raises(checkpoints):
    flip_array_data(NEWEST)
    with pytest.raises(ValueError, match=r"00000020 is corrupt: wrong checksum at \['1'\]"):
        checkpoints.restore(create_tree(0), 20)
    for path in list_files("run/biascorr-00000010"):
        path.unlink()
    assert checkpoints.latest_step() == 20
    with pytest.raises(ValueError, match="No checkpoint is intact"):
        checkpoints.restore(create_tree(0))


def test_a_renamed_checkpoint_is_not_restored_as_another_step(checkpoints):
    shutil.copytree(NEWEST, "run/biascorr-00000030")
    with pytest.raises(ValueError, match="saved as step 20"):
        checkpoints.restore(create_tree(0), 30)


@pytest.mark.parametrize("next_step", [15, 20, 25])
def test_training_continues_past_a_corrupt_checkpoint(checkpoints, next_step):
    flip_array_data(NEWEST)
    checkpoints = bc.Checkpointer("run", keep=2)
    with pytest.warns(UserWarning, match="00000020 is corrupt.*Restored step 10"):
        checkpoints.restore(create_tree(0))
    checkpoints.save(next_step, create_tree(1))
    assert_same_bits(checkpoints.restore(create_tree(0))[:2], (next_step, create_tree(1)))
    assert_same_bits(checkpoints.restore(create_tree(0), 10).tree, create_tree(10))
    assert list_files(f"{NEWEST}.damaged-1")


def test_a_second_checkpointer_does_not_disturb_a_save_in_progress(checkpoints):
    in_progress = Path("run/biascorr-00000030.orbax-checkpoint-tmp")
    in_progress.mkdir()
    with bc.Checkpointer("run", keep=1) as second:
        assert second.restore(create_tree(0)).step == 20
    assert in_progress.exists()


CHILD = f"""
import sys
sys.path.insert(0, {str(ROOT / "tests")!r})
import itertools, resource, signal
import jax.numpy as jnp, pytest
import optax_biascorr as bc
from helpers import create_job

def create_tree(step):
    return create_job(step), jnp.full(2**22, step)
"""

FULL_DISK = """
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
with bc.Checkpointer("run", keep=1) as checkpoints:
    checkpoints.save(1, create_tree(1))
    checkpoints.wait()
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    checkpoints.save(2, create_tree(2))
    with pytest.raises(OSError, match="checkpoint 2 failed"):
        checkpoints.wait()
    print(checkpoints.restore(create_tree(0)).step)
    checkpoints.save(2, create_tree(2))
    with pytest.raises(OSError, match="checkpoint 2 failed"):
        checkpoints.save(3, create_job(3))
    print(checkpoints.restore(create_job()).step)
"""


def test_a_failed_write_is_reported_once_and_keeps_the_other_saves():
    assert run_python("-c", CHILD + FULL_DISK).split() == ["1", "3"]
    assert [path.name for path in Path("run").iterdir()] == ["biascorr-00000003"]


UNBOUNDED = """
with bc.Checkpointer("run", keep=2) as checkpoints:
    for step in itertools.count((checkpoints.latest_step() or 0) + 1):
        checkpoints.save(step, create_tree(step))
        print(step, flush=True)
"""


def test_killing_a_writer_never_corrupts_a_complete_checkpoint():
    for delay in [0, 0.01, 0.03, 0.06]:
        command = [sys.executable, "-c", CHILD + UNBOUNDED]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
            try:
                started = [int(child.stdout.readline()) for _ in range(3)]
                time.sleep(delay)
            finally:
                child.kill()
        assert child.returncode == -signal.SIGKILL
        step, restored, _ = bc.Checkpointer("run").restore((create_job(), jnp.zeros(2**22, int)))
        assert step >= started[-2]
        assert_same_bits(restored, (create_job(step), jnp.full(2**22, step)))
        assert main(["inspect", "run"]) == 0


def test_inspect_reports_each_checkpoint(checkpoints, capsys):
    assert main(["inspect", "run"]) == 0
    flip_array_data(NEWEST)
    before = {path: path.read_bytes() for path in list_files("run")}
    capsys.readouterr()
    assert main(["inspect", "run"]) == 1
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert rows == [["10", "10", "10", "10", "80201", "B", "ok"], ["20", *"----", "DAMAGED"]]
    assert {path: path.read_bytes() for path in list_files("run")} == before


def test_the_command_is_installed_and_fails_on_a_wrong_directory():
    command = [Path(sys.executable).with_name("optax-biascorr"), "inspect", "nowhere"]
    if not command[0].exists():
        pytest.skip("the package is not installed")
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert "nowhere has no checkpoints" in done.stderr
