"""Saves a capture in flight when SIGTERM comes, which runs neither `finally` nor `atexit`.

The handler is there only while a capture is in flight. A Python handler runs when the main
thread next runs Python, so a permanent one would make a hung job deaf to SIGTERM.

jax.distributed installs a handler in C, which the signal module can neither see nor call. So we
look at the C level too, and touch nothing while a handler there is not Python's.
"""

import ctypes
import functools
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from tpuprof_hooks._util.changes import Change, Kind

_ADDRESS = ctypes.c_void_p
_get_native = ctypes.PYFUNCTYPE(_ADDRESS, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_native = ctypes.PYFUNCTYPE(_ADDRESS, ctypes.c_int, _ADDRESS)(("PyOS_setsig", ctypes.pythonapi))


@functools.cache
def _python_s_handler() -> int | None:
    """The C function behind every Python handler, seen on a signal that is ignored anyway."""
    spare = getattr(signal, "SIGURG", None)
    if spare is None or _get_native(spare):
        return None
    signal.signal(spare, lambda *_: None)
    address = int(_get_native(spare))
    signal.signal(spare, signal.SIG_DFL)
    return address


def _is_python_s() -> bool:
    """Whether SIGTERM has its default action or a Python handler."""
    return _get_native(signal.SIGTERM) in (None, _python_s_handler())


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class SigtermGuard:
    def __init__(self, save: Callable[[], None]) -> None:
        self._save = save
        self._lock = threading.RLock()
        self._handler: _Handler | None = None
        self._change: Change | None = None

    @property
    def is_armed(self) -> bool:
        return self._handler is not None

    def arm_if(self, is_wanted: Callable[[], bool]) -> None:
        """Arm or disarm. It asks under the lock, so that no thread acts on an old answer."""
        with self._lock:
            wanted = is_wanted()
            if self._handler and not (wanted and self._handler.before):
                self.disarm()
            if self.is_armed or not (wanted and _on_main_thread()):
                return
            previous = _in_force(signal.getsignal(signal.SIGTERM))
            if previous is not None and _is_python_s():
                self._handler = _Handler(self._save, previous)
                _hook_forks()
                signal.signal(signal.SIGTERM, self._handler)
                self._change = Change(Kind.SIGTERM_HANDLER, self._restore)

    def disarm(self) -> None:
        if self._change:
            self._change.undo()
        self._restore()  # The undo may have run on another thread, and done only its part.

    def _restore(self) -> None:
        """From another thread, which cannot use the signal module, this restores the default
        action alone. That is the case that matters: any Python handler makes a hung job deaf.
        """
        with self._lock:
            if (handler := self._handler) is None:
                return
            handler.before = None
            ours = signal.getsignal(signal.SIGTERM) is handler and _is_python_s()
            if _on_main_thread():
                self._handler = None
                if ours:
                    signal.signal(signal.SIGTERM, _in_force(handler))
            elif ours and _in_force(handler) == signal.SIG_DFL:
                _set_native(signal.SIGTERM, None)


def _in_force(handler: Any) -> Any:
    """What a handler comes down to, without those of ours that are disarmed but still in place."""
    while isinstance(handler, _Handler) and not handler.before:
        handler = handler.previous
    return handler


class _Handler:
    """Goes on to the handler that it replaced, even if the user has since chained to this one."""

    def __init__(self, before: Callable[[], None], previous: Any) -> None:
        self.before: Callable[[], None] | None = before
        self.previous = previous
        self._pid = os.getpid()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            if self.before and os.getpid() == self._pid:
                self.before()
        finally:
            if callable(self.previous):
                self.previous(number, frame)
            elif isinstance(signal.getsignal(number), _Handler):
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)


@functools.cache
def _hook_forks() -> None:
    """Take our handler out of a forked child. Python cannot remove such a hook, only disable it."""

    def in_child() -> None:
        while isinstance(handler := signal.getsignal(signal.SIGTERM), _Handler) and _is_python_s():
            signal.signal(signal.SIGTERM, handler.previous)

    if hasattr(os, "register_at_fork"):
        hooks = [in_child]
        os.register_at_fork(after_in_child=lambda: [hook() for hook in hooks])
        Change(Kind.FORK_HOOK, hooks.clear)
