"""One writer at a time saves to a directory."""

import contextlib
import errno
import fcntl
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import optax_biascorr as bc

WRITER = """
import sys, numpy as np, optax_biascorr as bc
writer_id, checkpointer = int(sys.argv[1]), bc.Checkpointer("run", keep=None)
print("ready", flush=True)
input()
for step in range(30):
    try:
        checkpointer.save(step, np.full(2**16, writer_id))
    except (BlockingIOError, ValueError) as error:
        assert "Another Checkpointer" in str(error) or "already has an intact" in str(error)
    else:
        print(step)
"""
FORKING_WRITER = """
import os, time, numpy as np, optax_biascorr as bc
with bc.Checkpointer("run") as checkpointer:
    checkpointer.save(1, np.zeros(2))
    if os.fork() == 0:
        print("forked", flush=True)
    time.sleep(60)
"""


@contextlib.contextmanager
def start_python(*arguments):
    """Runs Python in its own process group, which is killed at the end."""
    command = [sys.executable, "-W", "ignore", "-c", *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, process_group=0, **pipes) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_every_acknowledged_save_of_two_processes_restores():
    with start_python(WRITER, "0") as first, start_python(WRITER, "1") as second:
        assert first.stdout.readline() == second.stdout.readline() == "ready\n"
        for process in (first, second):
            print(file=process.stdin, flush=True)
        acknowledged = [process.stdout.read().split() for process in (first, second)]
        assert first.wait() == second.wait() == 0
    assert 0 < sum(map(len, acknowledged)) <= 30
    for writer_id, steps in enumerate(acknowledged):
        for step in steps:
            assert (bc.Checkpointer("run").restore(None, int(step)).tree == writer_id).all()


def test_a_killed_writer_does_not_block_the_next_even_if_its_child_lives():
    with start_python(FORKING_WRITER) as process:
        assert process.stdout.readline() == "forked\n"
        with pytest.raises(BlockingIOError, match=r"Another Checkpointer is saving to .*run"):
            bc.Checkpointer("run").save(2, np.ones(2))
        process.kill()
        process.wait()
        bc.Checkpointer("run", keep=1).save(2, np.ones(2))
    assert [path.name for path in Path("run").iterdir()] == ["biascorr-00000002"]


def test_the_lock_lasts_until_a_background_save_is_awaited_and_ends_with_an_error():
    other = bc.Checkpointer("run")
    with bc.Checkpointer("run") as checkpointer:
        checkpointer.save(1, np.zeros(2))
        with pytest.raises(BlockingIOError):
            other.save(2, np.ones(2))
    with pytest.raises(ValueError, match="already has an intact"):
        checkpointer.save(1, np.zeros(2))
    other.save(2, np.ones(2))
    assert other.steps() == [1, 2]


def test_a_file_system_without_locks_still_saves(monkeypatch, caplog):
    def fail_to_lock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", fail_to_lock)
    bc.Checkpointer("run").save(1, np.zeros(2))
    assert bc.Checkpointer("run").steps() == [1] and "without a lock" in caplog.text
