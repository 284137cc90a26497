"""Ends a run and saves its captures, whether the block ends, the program exits or SIGTERM comes."""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable
from time import monotonic

from tpuprof_hooks._capture.scheduler import Director
from tpuprof_hooks._publish.delivery import Delivery
from tpuprof_hooks._run.sigterm import TerminationGuard
from tpuprof_hooks._telemetry.telemetry import Telemetry
from tpuprof_hooks._util.console import Console
from tpuprof_hooks._util.signals import wait_until
from tpuprof_hooks._util.threads import Background

# What a SIGTERM is held up by at most, for the device and then for saving.
_TERMINATION_FENCE_S, _TERMINATION_SAVE_S = 2.0, 5.0
# More than the limits of all the parts' own stops add up to.
_TAKING_APART_S = 30.0


class Closing:
    """A thread does the work, so Ctrl-C ends the caller's wait and leaves nothing half done."""

    def __init__(
        self,
        end: Callable[[str | None], None],
        director: Director,
        delivery: Delivery,
        telemetry: Telemetry,
        console: Console,
        timeout_s: float,
    ) -> None:
        """`end` ends the steps, and is given the problem that cut them short, if any."""
        self._end = end
        self._director = director
        self._delivery = delivery
        self._telemetry = telemetry
        self._console = console
        self._timeout_s = timeout_s
        self._pid = os.getpid()
        self._begun = threading.Lock()
        self.is_done = False
        self._termination = TerminationGuard(self._on_termination)
        self._thread = Background("tpuprof-closing", console, "shut down")
        # What to stop once the captures are saved.
        self.parts = contextlib.ExitStack()
        self._forget_exit = _call_at_exit(self._at_exit)

    @property
    def is_capturing(self) -> bool:
        """Whether a capture is anywhere between its start and the end of its on_capture."""
        return self._director.is_busy or self._delivery.is_busy

    def follow_captures(self) -> None:
        """Handle SIGTERM while a capture is in flight, and only then. From any thread."""
        self._termination.arm_if(lambda: self.is_capturing)
        if self._termination.is_armed:  # Only the training thread can remove the handler in full.
            self._director.call_at_next_step()

    def close(self, problem: str | None, *, wait: bool = True) -> None:
        """End any capture, and wait for a bounded time until all are saved and exported."""
        if os.getpid() != self._pid:
            return
        try:
            if self._begun.acquire(blocking=False):
                with self._console.guard("end a capture"):
                    self._end(problem)
                self._thread.submit(self._finish)
            if wait:
                wait_until(lambda: self.is_done, self._timeout_s + _TAKING_APART_S)
        except BaseException:
            self._thread.submit(self._finish)
            self._delivery.hurry()
            raise
        finally:
            if wait:
                self._termination.disarm()

    def _finish(self) -> None:
        if self.is_done:
            return
        try:
            with self.parts:
                self._director.stop("An interrupt ended it early.")
                self._save(self._timeout_s)
                self._termination.disarm()
        finally:
            if not self._director.is_busy:
                self._forget_exit()
            self._thread.stop()
            self.is_done = True

    def _save(self, timeout_s: float) -> None:
        deadline = monotonic() + timeout_s
        if not self._director.join(timeout_s):
            self._console.warn_once(
                "slow stop", "the native profiler is still stopping; not waiting."
            )
        self._delivery.wait(deadline - monotonic())

    def _on_termination(self) -> None:
        with self._console.guard("save a capture"):
            if (recording := self._director.recording) and not recording.is_over:
                self._console.warn("SIGTERM came during a capture; saving what it has.")
                recording.finish("SIGTERM ended it early.", _TERMINATION_FENCE_S)
            self._save(_TERMINATION_SAVE_S)
            self._telemetry.flush()

    def _at_exit(self) -> None:
        """One Ctrl-C here gives up the analysis, and another the capture."""
        for _ in range(2 if os.getpid() == self._pid else 0):
            with contextlib.suppress(BaseException):
                self.close("The program exited first.")
                # A native stop that returns while the interpreter shuts down crashes the process.
                self._director.join(self._timeout_s)
                return


def _call_at_exit(function: Callable[[], None]) -> Callable[[], None]:
    """Returns a function that takes this back."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():
        # A forked multiprocessing.Process leaves without running atexit's functions.
        from multiprocessing.util import Finalize

        return Finalize(None, function, exitpriority=100).cancel
    atexit.register(function)
    return lambda: atexit.unregister(function)
