"""The operating system's lock that admits one writer to a checkpoint directory."""

__lazy_modules__ = ["fcntl"]  # Windows has no such module, and takes no lock.

import contextlib
import fcntl
import logging
import os
import pathlib
import weakref
from typing import BinaryIO

_logger = logging.getLogger("optax_biascorr")
_lock_files: weakref.WeakSet[BinaryIO] = weakref.WeakSet()


class WriterLock:
    """An exclusive ``flock``, which ends with its process. Its file is deleted on release."""

    def __init__(self, directory: pathlib.Path) -> None:
        self._path = directory / ".biascorr-lock"
        self._file: BinaryIO | None = None

    def acquire(self) -> None:
        """Takes the lock, or raises ``BlockingIOError`` if another writer holds it."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        while self._file is None:
            with contextlib.ExitStack() as cleanup:
                file = cleanup.enter_context(self._path.open("ab"))
                self._lock_file(file)
                # The previous holder may have deleted this file since it was opened.
                with contextlib.suppress(FileNotFoundError):
                    if os.path.samestat(os.fstat(file.fileno()), self._path.stat()):
                        cleanup.pop_all()
                        _lock_files.add(file)
                        self._file = file

    def release(self) -> None:
        if self._file is not None:
            with self._file, contextlib.suppress(OSError):
                self._file = None
                self._path.unlink()

    def _lock_file(self, file: BinaryIO) -> None:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BlockingIOError(
                f"Another Checkpointer is saving to {self._path.parent}, so nothing was saved. "
                "Stop the other job or wait for it to exit, or use another directory."
            ) from None
        except OSError as error:
            _logger.warning(
                "Saving without a lock, since %s cannot be locked: %s", self._path, error
            )


def _close_inherited_files() -> None:
    """Keeps a forked data loader from holding the lock after its parent is killed."""
    for file in list(_lock_files):
        file.close()


if os.name == "posix":
    os.register_at_fork(after_in_child=_close_inherited_files)
