"""Saves a capture in flight when SIGTERM comes, which runs neither `finally` nor `atexit`.

The handler is there only while a capture is in flight. A Python handler runs when the main
thread next runs Python, so a permanent one would make a hung job deaf to SIGTERM.
"""

import ctypes
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any


def _native_handler() -> int:
    """The address of the C handler: 0 for the default action."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)
    return int(prototype(("PyOS_getsig", ctypes.pythonapi))(signal.SIGTERM) or 0)


class TerminationGuard:
    def __init__(self, save: Callable[[], None]) -> None:
        self._save = save
        self._pid = os.getpid()
        self._previous: Any = None

    @property
    def is_armed(self) -> bool:
        return self._previous is not None

    def arm(self) -> None:
        if self.is_armed or threading.current_thread() is not threading.main_thread():
            return
        previous = signal.getsignal(signal.SIGTERM)
        # jax.distributed installs a handler that Python cannot see or call. It must stay.
        unseen = previous == signal.SIG_DFL and _native_handler()
        if previous is not None and previous != signal.SIG_IGN and not unseen:
            self._previous = previous
            signal.signal(signal.SIGTERM, _Handler(self._on_signal, previous))

    def disarm(self) -> None:
        if not self.is_armed or threading.current_thread() is not threading.main_thread():
            return
        current = signal.getsignal(signal.SIGTERM)
        if isinstance(current, _Handler) and current.before == self._on_signal:
            signal.signal(signal.SIGTERM, self._previous)
        self._previous = None

    def _on_signal(self) -> None:
        if self.is_armed and os.getpid() == self._pid:
            self._save()


class _Handler:
    """Goes on to the handler that it replaced, even if the user has since chained to this one."""

    def __init__(self, before: Callable[[], None], previous: Any) -> None:
        self.before = before
        self._previous = previous

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.before()
        finally:
            if callable(self._previous):
                self._previous(number, frame)
            elif isinstance(signal.getsignal(number), _Handler):
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
