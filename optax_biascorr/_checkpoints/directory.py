"""A directory of checkpoints: listing, writing, renaming and removing them."""

import contextlib
import functools
import glob
import itertools
import logging
import os
import pathlib
import re
from collections.abc import Callable, Iterable, Iterator

import jax
from etils import epath
from etils.epath.backend import fsspec_backend
from orbax.checkpoint import v1 as ocp

from .._trees.paths import Tree
from . import hosts
from .lock import WriterLock

# From a GPU, Orbax copies the whole tree to pinned memory, which XLA limits to 64 GB.
_MAX_PINNED_BYTES = 40 * 10**9
DEFAULT_TIMEOUT = 1200  # In seconds, as in Orbax

_logger = logging.getLogger("optax_biascorr")
_NAME_PATTERN = re.compile(
    r"biascorr-(?P<step>[0-9]{8}|[1-9][0-9]{8,})(?P<suffix>\.orbax-checkpoint-tmp|\.deleted)?"
)
# Orbax writes these two files last, in this order. In a bucket it writes under the final name, so
# only the second marks a complete checkpoint. Orbax's own check treats a read error as incomplete.
_METADATA_FILE, _COMMIT_FILE = "_CHECKPOINT_METADATA", "commit_success.txt"


@contextlib.contextmanager
def _convert_to_os_error() -> Iterator[None]:
    """A bucket's client has its own exception types, as for the HTTP statuses 429 and 503."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(f"The storage failed: {error!r}") from error


def _restrict_to_primary_process[T](method: Callable[..., T]) -> Callable[..., T]:
    @functools.wraps(method)
    def call_method(*arguments: object) -> T:
        with _convert_to_os_error():
            return hosts.run_on_primary_process(lambda: method(*arguments))

    return call_method


class Directory:
    """Every process makes the same calls, but only process 0 lists, renames and removes.

    All processes therefore act on the same listing, even if the storage is eventually consistent.
    """

    def __init__(self, directory: str | os.PathLike[str], timeout: int = DEFAULT_TIMEOUT) -> None:
        name, self._timeout = os.fspath(directory), timeout
        self._is_url = "://" in name
        self.root = epath.Path(name if self._is_url else os.path.abspath(os.path.expanduser(name)))
        self._lock = WriterLock(pathlib.Path(self.root))
        self._partly_removed_paths: set[epath.Path] = set()
        if self.root.exists() and not self.root.is_dir():
            raise NotADirectoryError(f"{self.root} is a file, but checkpoints need a directory.")
        # Orbax finds the files of an OCDBT store with a glob pattern that contains the path.
        self.uses_ocdbt = glob.escape(str(self.root)) == str(self.root)

    @_restrict_to_primary_process
    def acquire_lock(self) -> None:
        """Excludes other writers until ``release_lock``. Buckets and Windows have no such lock."""
        if not self._is_url and os.name == "posix":
            self._lock.acquire()

    def release_lock(self) -> None:
        self._lock.release()

    def get_path(self, step: int) -> epath.Path:
        return self.root / f"biascorr-{step:08d}"

    def invalidate_cache(self) -> None:
        """Clears a bucket's cached listings, which never expire and miss other jobs' writes."""
        if self._is_url:
            with contextlib.suppress(ImportError):  # TensorFlow reads it then, and has no cache.
                fsspec_backend.fs(self.root).invalidate_cache()

    def _list_names(self, path: epath.Path) -> set[str]:
        """Returns the names in the directory ``path``. Unlike ``exists``, it raises read errors."""
        self.invalidate_cache()
        try:
            with _convert_to_os_error():
                is_missing = self._is_url and not path.exists()
                return set() if is_missing else {child.name for child in path.iterdir()}
        except (FileNotFoundError, NotADirectoryError):
            return set()

    def is_complete(self, step: int) -> bool:
        """Returns whether this process sees the commit file of ``step``."""
        return _COMMIT_FILE in self._list_names(self.get_path(step))

    @_restrict_to_primary_process
    def list_steps(self) -> list[int]:
        """Returns the steps of the complete checkpoints, corrupt or not, in ascending order."""
        while True:
            names = self._list_names(self.root)
            steps = [step for step in _parse_steps(names) if self.is_complete(step)]
            if names == self._list_names(self.root):  # Otherwise a writer has just replaced one.
                return steps

    @_restrict_to_primary_process
    def list_uncommitted_steps(self) -> list[int]:
        """Returns the steps that lack only their commit file, through a kill or a lost file."""
        return [
            step
            for step in _parse_steps(self._list_names(self.root))
            if self.get_path(step) not in self._partly_removed_paths
            and self._list_names(self.get_path(step)) & {_METADATA_FILE, _COMMIT_FILE}
            == {_METADATA_FILE}
        ]

    @_restrict_to_primary_process
    def explain_wrong_directory(self) -> str | None:
        """For a directory without steps, returns why a new run must not start there, if so."""
        if self._is_checkpoint(self.root):
            return (
                f"{self.root} is one checkpoint. Pass the directory of the whole run, "
                f"{self.root.parent}, and choose a step with restore(like, step)."
            )
        matches = (
            re.fullmatch(r"(?!biascorr-).*?([0-9]+)", name) for name in self._list_names(self.root)
        )
        for step, name in sorted(((int(x[1]), x[0]) for x in matches if x), reverse=True):
            if self._is_checkpoint(self.root / name):
                return (
                    f"{self.root} has no biascorr-STEP checkpoint, but a run of plain Orbax up to "
                    f"step {step}. To migrate, restore {self.root / name} with Orbax as before, "
                    f"transfer the optimizer's state, and call save({step}, tree) here."
                )
        return None

    def _is_checkpoint(self, path: epath.Path) -> bool:
        """``ocp.is_orbax_checkpoint`` would return true for any directory."""
        return bool(self._list_names(path) & {_METADATA_FILE, _COMMIT_FILE, "_METADATA"})

    def create_context(self) -> ocp.Context:
        self.invalidate_cache()
        context = ocp.Context()
        # Compression saves about 8% on params, and takes several times as long.
        context.array.saving.use_compression = False
        context.array.saving.use_ocdbt = self.uses_ocdbt
        # Several smaller files are written faster than one.
        context.array.saving.ocdbt_target_data_file_size = 2**25
        # Otherwise Orbax's threads wait for minutes on a save that failed to start.
        context.asynchronous.create_directories_asynchronously = False
        context.asynchronous.timeout_secs = self._timeout
        context.memory.deepcopy_host_arrays = False  # take_snapshot copies them where necessary.
        context.checkpointables.registry = ocp.handlers.local_registry().add(
            ocp.handlers.JsonHandler, checkpointable_name="manifest"
        )
        return context

    def start_writing(self, step: int, checkpointables: dict[str, Tree]) -> ocp.AsyncResponse:
        context = self.create_context()
        byte_count = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(checkpointables))
        if byte_count > _MAX_PINNED_BYTES * jax.process_count():
            context.array.saving.enable_pinned_host_transfer = False
        with context:
            return ocp.save_checkpointables_async(self.get_path(step), checkpointables)

    @_restrict_to_primary_process
    def quarantine_checkpoints(self, steps: Iterable[int], reason: str) -> None:
        """Renames each of ``steps`` to ``*.{reason}-N``, which frees the step number."""
        for step in steps:
            path = self.get_path(step)
            targets = (epath.Path(f"{path}.{reason}-{index}") for index in itertools.count(1))
            path.rename(next(target for target in targets if not target.exists()))

    @_restrict_to_primary_process
    def remove_checkpoints(self, steps: Iterable[int]) -> None:
        for step in steps:
            self._remove_checkpoint(self.get_path(step))

    def remove_incomplete_checkpoints(self) -> None:
        """Cleans up after failed saves and killed processes. No save may be in progress."""
        try:
            self.quarantine_checkpoints(self.list_uncommitted_steps(), "uncommitted")
            self._remove_partial_writes()
        except OSError as error:
            _logger.warning(
                "Incomplete checkpoints in %s could not be removed: %s", self.root, error
            )

    @_restrict_to_primary_process
    def _remove_partial_writes(self) -> None:
        for match in filter(None, map(_NAME_PATTERN.fullmatch, self._list_names(self.root))):
            is_incomplete = match["suffix"] or not self.is_complete(int(match["step"]))
            if is_incomplete and (self.root / match[0]).is_dir():
                self._remove_checkpoint(self.root / match[0])

    def _remove_checkpoint(self, path: epath.Path) -> None:
        # ocp.delete removes the commit file last, so a kill would leave a corrupt checkpoint.
        try:
            if os.path.islink(path):
                return os.unlink(path)
            for name in (_COMMIT_FILE, _METADATA_FILE):
                with contextlib.suppress(FileNotFoundError):
                    (path / name).unlink()
            path.rmtree()
            self._partly_removed_paths.discard(path)
        except Exception as error:
            self._partly_removed_paths.add(path)
            _logger.warning(
                "Could not delete %s, and will retry after the next save: %s", path, error
            )


def _parse_steps(names: set[str]) -> list[int]:
    """Returns the sorted steps of the ``names`` that have no temporary suffix."""
    matches = filter(None, map(_NAME_PATTERN.fullmatch, names))
    return sorted(int(match["step"]) for match in matches if not match["suffix"])
