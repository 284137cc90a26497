"""Leaves the job's signals to the job."""

import contextlib
import inspect
import itertools
import math
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any


def _pass_on_if_signalled(error: Exception) -> None:
    """Raise `error` again if one of the job's signal handlers raised it.

    A handler runs inside whatever the main thread is doing, which may be our wait for the
    device. Its exception, a preemption say, is no failure of ours to be swallowed.
    """
    if threading.current_thread() is not threading.main_thread():
        return
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    stack = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for outer, inner in itertools.pairwise(stack):
        # A handler may have removed itself, or deleted its arguments.
        if inner.f_code in handlers or _was_given_signal(inner, outer):
            raise error


class suppress_failure:
    """`contextlib.suppress(Exception)`, for code that can run on the training thread.

    As a generator it would, on Python 3.12, keep its callers' frames alive in a cycle.
    """

    def __init__(self, on_failure: Callable[[Exception], None] | None = None) -> None:
        self._on_failure = on_failure

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self.handle(error)
        return True

    def handle(self, error: Exception) -> None:
        """For an `except` clause in code that runs in each step: unlike `with`, a `try` is free."""
        _pass_on_if_signalled(error)
        if self._on_failure:
            self._on_failure(error)


@contextlib.contextmanager
def without_sigpipe() -> Iterator[None]:
    """Write to a pipe or a socket. A job may have made SIGPIPE fatal again."""
    if not hasattr(signal, "pthread_sigmask") or signal.getsignal(signal.SIGPIPE) == signal.SIG_IGN:
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        yield
    finally:
        if signal.SIGPIPE in signal.sigpending():
            signal.sigwait([signal.SIGPIPE])
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def wait_until(is_done: Callable[[], object], timeout_s: float = math.inf) -> bool:
    """A wait that a signal cannot break.

    A handler that raises can leave an Event's lock held for good, and it makes Thread.join take
    a live thread for dead.
    """
    began = time.monotonic()
    while not is_done():
        if (waited_s := time.monotonic() - began) >= timeout_s:
            return False
        time.sleep(min(max(waited_s / 20, 5e-5), 2e-3))
    return True


def _code_of(handler: Any) -> CodeType | None:
    handler = getattr(handler, "func", handler)  # A functools.partial.
    if callable(handler) and not inspect.isroutine(handler):
        handler = handler.__call__
    return getattr(handler, "__code__", None)


def _was_given_signal(frame: FrameType, caller: FrameType) -> bool:
    """A handler's arguments are a number and the frame that it interrupted."""
    found = inspect.getargvalues(frame)
    values = [found.locals.get(name) for name in found.args]
    if isinstance(more := found.locals.get(found.varargs or ""), tuple):
        values += more
    return any(type(a) is int and b is caller for a, b in itertools.pairwise(values))
