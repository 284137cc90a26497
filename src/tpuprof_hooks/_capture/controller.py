"""The process has one native profiler, and this decides who may use it."""

import threading
from collections.abc import Sequence

from tpuprof_hooks._capture.backend import Backend
from tpuprof_hooks._capture.plan import BusyError


class Controller:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._holder: object = None
        self._label = ""
        self._stopping = False

    def claim(
        self, holder: object, label: str, backends: Sequence[Backend], wait_s: float
    ) -> list[Backend]:
        """Take the profiler, and return the backends that are free. Raises BusyError.

        A recording that is only being stopped is waited for: one started meanwhile would fail.
        """
        with self._changed:
            self._changed.wait_for(lambda: not self._stopping, wait_s)
            if self._holder:
                doing = "still being stopped" if self._stopping else "recording"
                raise BusyError(f"{self._label} is {doing}")
            if backends[0].is_recording():
                raise BusyError("another profiler is recording")
            free = [backends[0], *(other for other in backends[1:] if not other.is_recording())]
            self._holder, self._label = holder, label
            return free

    def stopping(self) -> None:
        with self._changed:
            self._stopping = True

    def release(self, holder: object) -> None:
        """Give the profiler back, if `holder` has it."""
        with self._changed:
            if self._holder is holder:
                self._holder, self._stopping = None, False
                self._changed.notify_all()


CONTROLLER = Controller()
