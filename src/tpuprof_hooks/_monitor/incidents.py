"""Reports stalls, hangs and late compiles, in the log and as spans, at a bounded rate."""

import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType

from tpuprof_hooks._model.observations import HostEvent, Place
from tpuprof_hooks._probes.stacks import other_threads
from tpuprof_hooks._telemetry.spans import Incident
from tpuprof_hooks._telemetry.telemetry import Telemetry
from tpuprof_hooks._util import units
from tpuprof_hooks._util.console import Console

_STACK_DEPTH = 60
_SAME_PLACE_EVERY_S = 600.0
_MOST_PLACES = 256
_DOING = {
    "input": "waiting for data in",
    "sync": "waiting for the device in",
    "compile": "compiling in",
    "gc": "collecting garbage in",
}


class RateLimit:
    """Allows `burst` at once, and then one every `period_s`."""

    def __init__(self, burst: int, period_s: float, clock: Callable[[], float]) -> None:
        self._burst, self._period_s, self._clock = burst, period_s, clock
        self._tokens, self._at = float(burst), clock()

    def allows(self) -> bool:
        now = self._clock()
        self._tokens = min(self._burst, self._tokens + (now - self._at) / self._period_s)
        self._at = now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True


def stack_text(frame: FrameType | None) -> str:
    return "".join(traceback.format_stack(frame, _STACK_DEPTH)) if frame else ""


class Incidents:
    def __init__(
        self, console: Console, telemetry: Telemetry, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._console = console
        self._telemetry = telemetry
        self._clock = clock
        self._lines = RateLimit(10, 60, clock)
        self._spans = RateLimit(20, 30, clock)
        # For each place: its own limits, so that one that recurs cannot hide a new one.
        self._places: dict[object, tuple[RateLimit, RateLimit]] = {}

    def stall(
        self,
        step: int,
        start: float,
        end: float,
        lost_s: float,
        cause: str,
        place: Place,
        stack: str,
    ) -> None:
        where = place.source or place.callee
        message = f"step {step} stalled for {units.duration(lost_s)}"
        message += f" {_DOING.get(cause, 'in')} {where}" if where else ""
        message += (
            f", in {place.callee}" if place.source and place.callee and cause == "user" else ""
        )
        times = self.unix_ns(start), self.unix_ns(end)
        self._report(
            Incident("stall", step, *times, f"{message}.", place.source, cause, lost_s, stack)
        )

    def hang(self, step: int, start: float, in_step: bool, place: Place) -> None:
        now = self._clock()
        waited = units.duration(now - start)
        message = f"step {step} has been running for {waited}"
        if not in_step:
            message = f"no step has begun since step {step}, {waited} ago"
        message += f", now in {place.source}" if place.source else ""
        stacks = _all_stacks()
        times = self.unix_ns(start), self.unix_ns(now)
        incident = Incident(
            "stall", step, *times, f"{message}.", place.source, "hang", None, stacks
        )
        self._report(incident, *stacks.splitlines())

    def compile(self, step: int, event: HostEvent) -> None:
        seconds = (event.end_ns - event.start_ns) / 1e9 or None
        verb = "recompiled" if event.repeated else "compiled"
        message = f"step {step} {verb} {event.name} after warm-up"
        message += f", for {units.duration(seconds)}" if seconds else ""
        message += f", called from {event.source}" if event.source else ""
        times = event.start_ns, event.end_ns
        self._report(
            Incident(
                "compile", step, *times, f"{message}.", event.source, event.name or "", seconds
            )
        )

    def _report(self, incident: Incident, *more_lines: str) -> None:
        key = (incident.kind, incident.cause, incident.source)
        if key not in self._places:
            if len(self._places) >= _MOST_PLACES:
                del self._places[next(iter(self._places))]
            self._places[key] = (
                RateLimit(1, _SAME_PLACE_EVERY_S, self._clock),
                RateLimit(5, _SAME_PLACE_EVERY_S / 5, self._clock),
            )
        lines, spans = self._places[key]
        hang = incident.cause == "hang"
        if lines.allows() and (hang or self._lines.allows()):
            self._console.warn(incident.message, *more_lines)
        if spans.allows() and (hang or self._spans.allows()):
            self._telemetry.incident(incident, urgent=hang)

    def unix_ns(self, moment: float) -> int:
        return time.time_ns() - int((self._clock() - moment) * 1e9)


def _all_stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    threads = other_threads()
    return "".join(
        f"Thread {names.get(ident, ident)}:\n{stack_text(frame)}"
        for ident, frame in threads.items()
    )
