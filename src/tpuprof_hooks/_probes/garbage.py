"""Times Python's garbage collections."""

import contextlib
import functools
import gc
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable

from tpuprof_hooks._model.observations import HostEvent

_SHORTEST_NS = 500_000

_Reading = tuple[str, int, tuple[int, int, int]]


def _native_callback(readings: deque[_Reading]) -> Callable[..., object]:
    """A gc callback, made of built-ins alone, that appends the phase, the time and gc's counts.

    A signal that comes during a collection is handled in the next bytecode to run. In a
    callback written in Python, the KeyboardInterrupt or SystemExit would be printed and lost.
    """

    def recorder(phase: str) -> property:
        values = zip(itertools.repeat(phase), iter(time.time_ns, None), iter(gc.get_count, None))
        return property(functools.partial(next, map(readings.append, values)))

    phases = type("Phases", (), {phase: recorder(phase) for phase in ("start", "stop")})
    return functools.partial(getattr, phases())


class Collections:
    def __init__(self) -> None:
        self._readings: deque[_Reading] = deque(maxlen=1 << 16)
        self._callback = _native_callback(self._readings)
        self._lock = threading.Lock()
        self._begun: _Reading | None = None
        self._recent: deque[HostEvent] = deque(maxlen=10_000)
        self._total_ns = 0

    def start(self) -> None:
        gc.callbacks.append(self._callback)

    def stop(self) -> None:
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._callback)

    def total_s(self) -> float:
        """All collections so far, the short ones too. Ask often, or readings are dropped."""
        with self._lock:
            for _ in range(len(self._readings)):
                reading = self._readings.popleft()
                if reading[0] == "stop" and self._begun:
                    self._add(self._begun, reading[1])
                self._begun = reading if reading[0] == "start" else None
            return self._total_ns / 1e9

    def between(self, start_ns: int, end_ns: int) -> list[HostEvent]:
        self.total_s()
        with self._lock:
            return [event for event in self._recent if start_ns <= event.start_ns < end_ns]

    def _add(self, begun: _Reading, end_ns: int) -> None:
        _, start_ns, counts = begun
        self._total_ns += max(end_ns - start_ns, 0)
        if end_ns - start_ns >= _SHORTEST_NS:
            # Python collects by itself only once the youngest generation is full.
            asked_for = counts[0] < gc.get_threshold()[0] or not gc.isenabled()
            self._recent.append(HostEvent("gc", start_ns, end_ns, repeated=asked_for))
