"""Judges each finished step: how long it really took, and whether it stalled."""

import statistics
import sys
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from tpuprof_hooks._capture.backend import QUEUE_DEPTH
from tpuprof_hooks._model.observations import HostEvent, Place
from tpuprof_hooks._monitor.auto_capture import AutoCapture
from tpuprof_hooks._monitor.incidents import Incidents
from tpuprof_hooks._monitor.pace import Pace
from tpuprof_hooks._telemetry.telemetry import Telemetry

# A stall loses this much time, and this many usual steps.
_STALL_S, _STALL_STEPS = 0.15, 2
# The pace is unknown until the host has had to wait for the device, or steps are plainly long.
_FIRST_CALLS = QUEUE_DEPTH + 16
_FEWEST_CALLS, _LONG_CALL_S = 8, 0.1
_WARM_UP_CALLS = 2
_DRAIN_STEPS = 8


@dataclass
class Evidence:
    """What the watcher saw during one call."""

    places: Counter[Place] = field(default_factory=Counter)
    stacks: dict[Place, str] = field(default_factory=dict)
    compiles: list[HostEvent] = field(default_factory=list)

    @property
    def place(self) -> Place:
        return self.places.most_common(1)[0][0] if self.places else Place("user")


@dataclass(slots=True)
class Finished:
    number: int
    count: int
    start: float
    end: float
    # A capture began or ended with it, so some of its time is ours.
    at_edge: bool
    # Nothing of ours was recording or analysing.
    steady: bool
    evidence: Evidence | None = None


class StepJudge:
    def __init__(
        self,
        incidents: Incidents,
        telemetry: Telemetry,
        auto: AutoCapture | None,
        collecting_s: Callable[[float, float], float],
    ) -> None:
        """`collecting_s` gives the garbage collector's time between two moments."""
        self._collecting_s = collecting_s
        self._incidents = incidents
        self._telemetry = telemetry
        self._auto = auto
        self.calls = 0
        self._drained = False
        self.pace: Pace | None = None
        self._first: list[Finished] = []
        self._unsettled: deque[Finished] = deque()
        self._times: list[float] = []

    def add(self, call: Finished) -> None:
        self.calls += 1
        compiled = call.evidence is not None and self._compiled(call, call.evidence)
        if compiled or self.calls <= _WARM_UP_CALLS:
            if compiled or self.calls == 1:
                return self._set_aside(call)
            call.at_edge = True
        if self.pace:
            return self._judge(call, self.pace)
        self._first.append(call)
        if len(self._first) >= _FIRST_CALLS or (
            len(self._first) >= _FEWEST_CALLS
            and statistics.median(c.end - c.start for c in self._first[-5:]) >= _LONG_CALL_S
        ):
            self._find_pace()
        return None

    def longest_first_call_s(self) -> float:
        return max((call.end - call.start for call in self._first), default=0.0)

    def finish(self) -> None:
        if self._first:
            self._find_pace()
        if self.pace:
            self._settle(self.pace.interrupt())

    def publish(self) -> None:
        times, self._times = self._times, []
        if times:
            self._telemetry.measure(lambda metrics: metrics.steps(times))

    def _find_pace(self) -> None:
        calls, self._first = self._first, []
        median = statistics.median(call.end - call.start for call in calls)
        limit = max(_STALL_S, _STALL_STEPS * median) + median
        times = [
            (call.end - call.start) / call.count
            for call in calls
            if call.end - call.start < limit or call.at_edge or _waits_for_device(call)
        ]
        # Long calls at the end may be the device's pace, now that its queue is full.
        latest = [(call.end - call.start) / call.count for call in calls[-5:]]
        self.pace = Pace(times)
        self.pace.usual_s = max(self.pace.usual_s, statistics.median(latest))
        for call in calls:
            self._judge(call, self.pace)

    def _judge(self, call: Finished, pace: Pace) -> None:
        seconds, usual = call.end - call.start, pace.usual_s * call.count
        lost = seconds - usual
        if lost >= _STALL_S and not call.at_edge:
            if _waits_for_device(call):
                lost -= pace.expected_wait_s * call.count
            if lost >= max(_STALL_S, _STALL_STEPS * usual):
                return self._stalled(call, lost, pace)
        waited = _waits_for_device(call)
        if self._auto and waited and seconds > _DRAIN_STEPS * usual and not self._drained:
            # The baseline so far may be the host's pace, with the device falling behind.
            self._drained = True
            self._auto.forget()
        self._unsettled.append(call)
        return self._settle(pace.add(seconds / call.count, waited))

    def _stalled(self, call: Finished, lost: float, pace: Pace) -> None:
        evidence = call.evidence or Evidence()
        place = evidence.place
        cause = "gc" if self._collecting_s(call.start, call.end) >= lost / 2 else place.activity
        stack = evidence.stacks.get(place, "")
        self._incidents.stall(call.number, call.start, call.end, lost, cause, place, stack)
        self._telemetry.measure(lambda metrics: metrics.stall(lost, cause))
        self._set_aside(call)
        # If every step stalls, that is the new pace, and a slowdown.
        pace.usual_s *= 1.05
        if self._auto and call.steady:
            self._feed(self._auto, (call.end - call.start) / call.count, call)

    def _set_aside(self, call: Finished) -> None:
        """A call whose time says nothing about the pace."""
        if self.pace:
            self._settle(self.pace.interrupt())
        self._times += [(call.end - call.start) / call.count] * call.count

    def _settle(self, times: list[float]) -> None:
        for seconds in times:
            call = self._unsettled.popleft()
            self._times += [seconds] * call.count
            if self._auto and call.steady and not call.at_edge:
                self._feed(self._auto, seconds, call)

    def _feed(self, auto: AutoCapture, seconds: float, call: Finished) -> None:
        auto.add(seconds * call.count, self.pace.ahead_s * call.count if self.pace else 0.0)

    def _compiled(self, call: Finished, evidence: Evidence) -> bool:
        """Report the call's compiles, and say whether they explain its time."""
        compiles = evidence.compiles
        own = [event for event in compiles if not _is_library_function(event.name or "")]
        if own and self.calls > _WARM_UP_CALLS:
            # TensorFlow traces inner functions too; the outermost is reported last.
            event = max(reversed(own), key=lambda e: (e.repeated, e.end_ns - e.start_ns))
            self._incidents.compile(call.number, event)
            self._telemetry.measure(lambda metrics: metrics.late_compile())
            if self._auto and call.steady:
                self._feed(self._auto, (call.end - call.start) / call.count, call)
        untimed = any(event.start_ns == event.end_ns for event in own)
        compile_s = sum(event.end_ns - event.start_ns for event in compiles) / 1e9
        return untimed or compile_s >= (call.end - call.start) / 2


def _waits_for_device(call: Finished) -> bool:
    return call.evidence is not None and call.evidence.place.activity == "sync"


def _is_library_function(name: str) -> bool:
    """JAX compiles each eager op once per shape, for instance at an epoch's end."""
    modules = (sys.modules.get(module) for module in ("jax.numpy", "jax.lax"))
    return any(name.lstrip("_") in vars(module) for module in modules if module)
