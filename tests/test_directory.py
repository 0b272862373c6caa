"""Full disks, failed reads, kills and Ctrl-C: the last good state is never lost."""

import contextlib
import errno
import os
import shutil
import signal
import threading
import warnings
from pathlib import Path

import fsspec
import numpy as np
import pytest
from etils import epath
from etils.epath.backend import fsspec_backend
from helpers import assert_same_bits, create_job, run_python
from orbax.checkpoint import v1 as ocp
from test_health import create_training_state, list_checkpoint_names

import optax_biascorr as bc
from optax_biascorr._checkpoints.directory import Directory

PATH = type(epath.Path("."))


@pytest.fixture(params=["local", "bucket"])
def protocol(request, monkeypatch):
    """In a bucket, Orbax writes under the final name."""
    if request.param == "bucket":
        local = Directory.create_context

        def context(self):
            matched = local(self)
            matched.atomicity.mode = ocp.options.AtomicityMode.COMMIT_FILE
            return matched

        monkeypatch.setattr(Directory, "create_context", context)


@contextlib.contextmanager
def inject_failure(owner, name, error, when=lambda *_: True):
    original = getattr(owner, name)

    def call_patched(*arguments, **options):
        if when(*arguments):
            raise error
        return original(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, call_patched)
        yield


def inject_write_failure():
    error = OSError(errno.ENOSPC, "No space left on device")
    return inject_failure(
        PATH, "write_text", error, lambda path, *_: path.name == "_CHECKPOINT_METADATA"
    )


TRANSIENT_ERRORS = [
    (ocp, "load_checkpointables", ConnectionResetError("reset by peer")),
    (ocp, "load_checkpointables", ValueError("UNAVAILABLE: Error reading: timeout")),
    (ocp, "load_checkpointables", ValueError("Failed to open [os_error_code='24']")),
    (ocp, "load_checkpointables", RuntimeError("can't start new thread")),
    (PATH, "read_bytes", PermissionError(errno.EACCES, "Permission denied")),
    (PATH, "iterdir", OSError(errno.EMFILE, "Too many open files")),
]


@pytest.mark.parametrize("failure", TRANSIENT_ERRORS, ids=lambda failure: repr(failure[2]))
def test_a_transient_read_error_is_raised_and_not_reported_as_corrupt(failure):
    checkpoints = bc.Checkpointer("run")
    for number in (1, 2):
        checkpoints.save(number, create_job(number))
    with inject_failure(*failure):
        for call in [
            lambda: checkpoints.restore(create_job()),
            lambda: checkpoints.save(1, create_job()),
        ]:
            with pytest.raises(OSError):
                call()
    checkpoints.save(3, create_job(3))
    assert list_checkpoint_names() == ["01", "02", "03"]


FEW_FILES = """
import os, resource, numpy as np, optax_biascorr as bc
checkpoints = bc.Checkpointer("run")
for step in (1, 2):
    checkpoints.save(step, [np.full(2**14, step)] * 20)
soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
checkpoints.restore(None)  # libuv aborts the process if it lacks files when it first starts.
for spare in [*range(-1, 12), 20, 500]:
    used = len(os.listdir("/dev/fd"))
    resource.setrlimit(resource.RLIMIT_NOFILE, (used + spare, hard))
    try:
        print(checkpoints.restore(None).step)
    except OSError:
        print("error")
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
"""


def test_running_out_of_file_descriptors_never_rolls_back():
    assert set(run_python("-c", FEW_FILES).split()) == {"error", "2"}


def test_failed_saves_are_ignored_and_removed(protocol):
    checkpoints = bc.Checkpointer("run", keep=2)
    for number in range(1, 6):
        with contextlib.ExitStack() as stack:
            if number in (1, 4, 5):
                stack.enter_context(inject_write_failure())
                stack.enter_context(pytest.raises(OSError, match="No space left"))
            checkpoints.save(number, create_job(number))
    assert list_checkpoint_names() == ["02", "03"]


def test_a_checkpoint_that_lacks_only_its_commit_is_reported_and_kept(caplog):
    checkpoints = bc.Checkpointer("run")
    checkpoints.save(1, create_job())
    Path("run/biascorr-00000001/commit_success.txt").unlink()
    assert checkpoints.latest_step() is None and "[1] were never committed" in caplog.text
    checkpoints.save(1, create_job())
    assert list_checkpoint_names() == ["01", "01.uncommitted-1"]


@pytest.mark.parametrize("suffix", ["", ".orbax-checkpoint-tmp"])
def test_a_killed_save_is_cleaned_up_before_the_next_one(suffix):
    leftover = Path(f"run/biascorr-00000009{suffix}/state")
    leftover.mkdir(parents=True)
    checkpoints = bc.Checkpointer("run")
    assert checkpoints.latest_step() is None
    with inject_failure(
        ocp, "save_checkpointables_async", OSError("full"), lambda *_: leftover.exists()
    ):
        checkpoints.save(1, create_job())
    assert list_checkpoint_names() == ["01"]


@pytest.mark.parametrize("moment", ["save_checkpointables_async", "wait"])
@pytest.mark.parametrize("in_a_block", [False, True])
def test_ctrl_c_lets_a_started_save_finish(moment, in_a_block, monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    start = ocp.save_checkpointables_async

    def raise_interrupt(function):
        return lambda *arguments: (signal.raise_signal(signal.SIGINT), function(*arguments))[1]

    def start_and_interrupt_the_wait(*arguments):
        response = start(*arguments)
        response.result = raise_interrupt(response.result)
        return response

    patched = start_and_interrupt_the_wait if moment == "wait" else raise_interrupt(start)
    monkeypatch.setattr(ocp, "save_checkpointables_async", patched)
    checkpoints = bc.Checkpointer("run")
    with pytest.raises(KeyboardInterrupt), checkpoints if in_a_block else contextlib.nullcontext():
        checkpoints.save(1, create_job(1))
    assert_same_bits(bc.Checkpointer("run").restore(create_job())[:2], (1, create_job(1)))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("name", ["700", "checkpoint_700"])
def test_a_run_of_plain_orbax_is_not_treated_as_empty(name):
    ocp.save(Path("run", name).resolve(), create_job(1))
    checkpoints = bc.Checkpointer("run", keep=1)
    for call in [checkpoints.latest_step, lambda: checkpoints.restore(create_job())]:
        with pytest.raises(ValueError, match=r"plain Orbax up to step 700.*save\(700"):
            call()
    checkpoints.save(700, create_job(1))
    assert checkpoints.latest_step() == 700 and Path("run", name).exists()


def test_the_directory_of_one_checkpoint_is_not_treated_as_empty():
    bc.Checkpointer("run").save(7, create_job(1))
    ocp.save(Path("run/orbax").resolve(), create_job(1))
    for name in ["run/biascorr-00000007/", "run/orbax"]:
        with pytest.raises(ValueError, match=r"is one checkpoint.*/run, and choose a step"):
            bc.Checkpointer(name).latest_step()


def test_pruning_keeps_a_symlinks_target_and_tolerates_failed_deletes():
    bc.Checkpointer("archive").save(1, create_job(1))
    Path("run").mkdir()
    os.symlink(Path("archive/biascorr-00000001").resolve(), "run/biascorr-00000001")
    checkpoints = bc.Checkpointer("run", keep=1)
    assert checkpoints.latest_step() == 1
    checkpoints.save(2, create_job(2))
    assert_same_bits(bc.Checkpointer("archive").restore(create_job()).tree, create_job(1))
    for number, method in [(3, "unlink"), (4, "rmtree")]:
        with inject_failure(PATH, method, PermissionError("read-only")):
            checkpoints.save(number, create_job(number))
    checkpoints.save(5, create_job(5))
    assert list_checkpoint_names() == ["05"]


def test_a_reader_runs_concurrently_with_a_pruning_writer(protocol):
    def write_checkpoints():
        for number in range(1, 20):
            bc.Checkpointer("run", keep=1).save(number, create_job(number))

    bc.Checkpointer("run").save(0, create_job())
    writer, seen = threading.Thread(target=write_checkpoints), set()
    writer.start()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*was not committed")
        while writer.is_alive():
            number, restored, _ = bc.Checkpointer("run").restore(create_job())
            assert_same_bits(restored, create_job(number))
            seen.add(number)
    assert len(seen) > 1 and list_checkpoint_names() == ["19"]


class Kill(BaseException):
    """Aborts a call without cleanup, to simulate a killed process."""


def _is_main_thread_call(*_):
    """Orbax also unlinks files, from its own threads, where raising would not abort the save."""
    return threading.current_thread() is threading.main_thread()


@pytest.mark.filterwarnings("ignore:Checkpoint .* is corrupt")
@pytest.mark.parametrize("seed", range(2))
def test_random_failures_never_lose_the_newest_healthy_checkpoint(protocol, seed):
    rng, good, events = np.random.default_rng(seed), None, set()
    kinds = ["save", "diverge", "full", "kill a save", "kill a prune", "unreadable", "damage"]
    for number, event in enumerate(rng.permutation(kinds * 3 + ["save"] * 3), 1):
        checkpoints = bc.Checkpointer("run", keep=int(rng.integers(1, 3)))
        if event == "diverge":
            checkpoints.save(
                number, create_training_state(number, *[(np.nan,), (0.0, 3)][rng.integers(2)])
            )
        elif event == "full":
            with inject_write_failure(), pytest.raises(OSError):
                checkpoints.save(number, create_training_state(number))
        elif event == "kill a save":
            bc.Checkpointer("elsewhere", keep=1).save(number, create_training_state(number))
            source = Path(f"elsewhere/biascorr-{number:08d}")
            lost = [p.name for p in source.rglob("*") if rng.random() < 0.3] + [
                "commit_success.txt"
            ]
            target = f"run/{source.name}{rng.choice(['', '.orbax-checkpoint-tmp'])}"
            shutil.copytree(source, target, ignore=shutil.ignore_patterns(*lost))
        elif event == "damage" and checkpoints.steps():
            target_path = rng.choice(checkpoints.steps())
            files = [p for p in Path(f"run/biascorr-{target_path:08d}").rglob("*") if p.is_file()]
            files[rng.integers(len(files))].write_bytes(b"corrupt")
            good = None if target_path == good else good
        else:
            failure_mode = {
                "kill a prune": inject_failure(
                    PATH, rng.choice(["unlink", "rmtree"]), Kill(), _is_main_thread_call
                ),
                "unreadable": inject_failure(
                    *TRANSIENT_ERRORS[rng.integers(len(TRANSIENT_ERRORS))]
                ),
            }.get(event, contextlib.nullcontext())
            with failure_mode, contextlib.suppress(Kill, OSError):
                with contextlib.suppress(OSError, bc.DamageError):
                    checkpoints.restore(create_training_state(0))
                checkpoints.save(number, create_training_state(number))
            good = number if number in bc.Checkpointer("run").steps() else good
            assert good == number or event in ("kill a prune", "unreadable")
        if good is not None:
            events.add(event)
            assert_same_bits(
                bc.Checkpointer("run").restore(create_training_state(0), good).tree,
                create_training_state(good),
            )
    assert len(events) >= len(kinds) - 1


class Bucket(fsspec.AbstractFileSystem):
    """The working directory, with a listing cache that never expires, as in gcsfs."""

    protocol, cachable = "az", False

    def ls(self, path, detail=True, **_):
        path = self._strip_protocol(path)
        if path not in self.dircache:
            self.dircache[path] = [
                {"name": str(child), "type": "directory" if child.is_dir() else "file", "size": 0}
                for child in Path(path).iterdir()
            ]
        return self.dircache[path] if detail else [x["name"] for x in self.dircache[path]]

    def invalidate_cache(self, path=None):
        self.dircache.clear()

    def _open(self, path, mode, **_):
        self.info(path)
        return Path(path).open(mode)


def test_a_bucket_listing_includes_other_processes_writes(monkeypatch):
    bucket, writer = Bucket(), bc.Checkpointer("bucket/run", keep=1)
    Path("bucket").mkdir()
    monkeypatch.setattr(fsspec_backend, "fs", lambda _: bucket)
    reader = bc.Checkpointer("az://bucket/run")
    assert reader.latest_step() is None
    for number in (1, 2):
        writer.save(number, {"epoch": np.zeros(0)}, score=-number)
        assert (reader.steps(), reader.best_step()) == ([number], number)
        assert reader.restore(None).step == number


class HttpError(Exception):
    """Like gcsfs's errors, it is not an OSError."""


@pytest.mark.parametrize(
    ("method", "name"),
    [
        ("unlink", "commit_success.txt"),
        ("unlink", "_CHECKPOINT_METADATA"),
        ("rmtree", "biascorr-00000001"),
        ("read_bytes", "data.json"),
        ("iterdir", "biascorr-00000001"),
    ],
)
def test_a_bucket_error_while_pruning_is_logged_and_saving_continues(method, name, caplog):
    def should_fail(path):
        return path.name == name and "biascorr-00000001" in path.parts

    with bc.Checkpointer("run", keep=1) as checkpoints:
        for number in (1, 2):
            checkpoints.save(number, create_job(number))
        with inject_failure(PATH, method, HttpError("429"), should_fail):
            checkpoints.wait()
        assert "429" in caplog.text
        checkpoints.save(3, create_job(3))
    assert list_checkpoint_names() == ["03"]
