"""Deferring Ctrl-C during a save."""

import contextlib
import logging
import signal
import threading
from collections.abc import Iterator
from types import FrameType

_logger = logging.getLogger("optax_biascorr")


@contextlib.contextmanager
def defer_interrupt(step: int) -> Iterator[None]:
    """Defers the first SIGINT to the end of the block. A second one is handled immediately.

    Inside Orbax, a ``KeyboardInterrupt`` would lose the save and leave its threads waiting.
    """
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    deferred_frames: list[FrameType | None] = []

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        if deferred_frames:
            deferred_frames.clear()
            _logger.warning("Checkpoint %d was interrupted, and may not be saved.", step)
            handler(signal_number, frame)
        else:
            deferred_frames.append(frame)
            _logger.warning("Finishing checkpoint %d first. Press Ctrl-C again to abort it.", step)

    signal.signal(signal.SIGINT, handle_signal)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if deferred_frames:
            handler(signal.SIGINT, deferred_frames[0])
