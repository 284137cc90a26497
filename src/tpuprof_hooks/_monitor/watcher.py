"""The thread that watches the whole run. The training thread only leaves it timestamps."""

import threading
import time
from collections import deque
from collections.abc import Callable
from types import FrameType

from tpuprof_hooks._capture.recording import Job
from tpuprof_hooks._model.observations import HostEvent, Place
from tpuprof_hooks._monitor.auto_capture import AutoCapture
from tpuprof_hooks._monitor.incidents import Incidents, stack_text
from tpuprof_hooks._monitor.steps import Evidence, Finished, StepJudge
from tpuprof_hooks._probes import frameworks
from tpuprof_hooks._probes.stacks import other_threads
from tpuprof_hooks._probes.steps import Call, Progress
from tpuprof_hooks._telemetry.telemetry import Telemetry

_TICK_S, _QUICK_TICK_S = 0.05, 0.004
# Steps are judged in batches: waking up with cold caches costs as much as judging dozens.
_BATCH_S = 0.25
_OVERDUE_S, _OVERDUE_TICK_S = 0.03, 0.02
_MEMORY_EVERY_S = 5.0
_MOST_PLACES = 64
# When a step that goes on is reported. Compiling, and whatever follows a loop, may take long.
HANG_S, _HANG_STEPS = 10.0, 20
_HANG_BETWEEN_STEPS_S = 60.0
_HANG_COMPILING_S = HANG_IN_PAUSE_S = 600.0


class Watcher:
    def __init__(
        self,
        job: Job,
        progress: Progress,
        telemetry: Telemetry,
        auto: AutoCapture | None,
        is_disturbed: Callable[[], bool],
        on_batch: Callable[[], None],
    ) -> None:
        self._job = job
        self._progress = progress
        self._telemetry = telemetry
        self._quick = auto is not None
        self._is_disturbed = is_disturbed
        self._on_batch = on_batch
        self._incidents = Incidents(job.console, telemetry)
        self._judge = StepJudge(self._incidents, telemetry, auto, self._collecting_s)
        self._events: deque[tuple[Call | None, HostEvent]] = deque(maxlen=4096)
        # By the start of the call that it is about.
        self._evidence: dict[float, Evidence] = {}
        self._hung: Call | None = None
        self._was_disturbed = False
        self._ticked = self._caught_up = self._memory_read = time.monotonic()
        self._input_s = self._gc_s = 0.0
        # Where the wait for input is not timed, each look stands for the time since the last.
        self._sampled_input_s: float | None = None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tpuprof-watcher", daemon=True)
        self.state = "waiting"

    @property
    def step_time_s(self) -> float | None:
        return pace.usual_s if (pace := self._judge.pace) else None

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join(5)

    def add(self, event: HostEvent) -> None:
        """Take a compile, on the training thread."""
        self._events.append((self._progress.current, event))

    def _run(self) -> None:
        delay, guard = _QUICK_TICK_S, self._job.console.guard("watch the steps")
        while not self._stop.wait(delay):
            delay = _TICK_S
            with guard:
                delay = self._tick()
        with guard:
            self._take_finished()
            self._judge.finish()
            self._publish()

    def _tick(self) -> float:
        """Look once, and return when to look again."""
        now, call = time.monotonic(), self._progress.current
        since, self._ticked = now - self._ticked, now
        due = now - self._caught_up >= _BATCH_S or not self._judge.calls
        if due or self._quick or self._events or self._evidence or self._is_overdue(call, now):
            self._take_finished()
            now, call = time.monotonic(), self._progress.current
        usual, overdue = self._usual_s(call), self._is_overdue(call, now)
        estimates_input = self._telemetry.has_metrics and not self._progress.times_input
        if call and (overdue or estimates_input):
            frame = other_threads().get(self._job.thread_id)
            if frame and call is self._progress.current:
                place = self._job.stacks.place(frame)
                if place.activity == "input":
                    self._sampled_input_s = (self._sampled_input_s or 0.0) + since
                if overdue:
                    self._note_overdue(call, frame, place, now - call[2], usual)
            del frame
        if call is None:
            self._check_pause(now)
        self.state = self._state(call, now, usual)
        if due:
            self._caught_up = now
            self._on_batch()
            self._publish()
        if overdue and call and now - call[2] < 2 + usual:
            return _OVERDUE_TICK_S
        # To start within 30 steps of a slowdown, look every few steps.
        return min(max(3 * usual, _QUICK_TICK_S), _TICK_S) if self._quick and call else _TICK_S

    def _usual_s(self, call: Call | None) -> float:
        return (self.step_time_s or 0.0) * (call[1] if call else 1)

    def _is_overdue(self, call: Call | None, now: float) -> bool:
        return call is not None and now - call[2] > max(_OVERDUE_S, 1.5 * self._usual_s(call))

    def _take_finished(self) -> None:
        finished = self._progress.finished
        # A call's events come before its end, so count the calls first.
        count = len(finished)
        while self._events:
            call, event = self._events.popleft()
            if seconds := (event.end_ns - event.start_ns) / 1e9:
                self._telemetry.measure(lambda metrics, s=seconds: metrics.compile(s))  # type: ignore[misc]
            if call and len((evidence := self._evidence_for(call)).compiles) < 1024:
                evidence.compiles.append(event)
        disturbed = self._is_disturbed()
        steady, self._was_disturbed = not (disturbed or self._was_disturbed), disturbed
        start = 0.0
        for _ in range(count):
            (number, steps, start), end, at_edge = finished.popleft()
            evidence_or_none = self._evidence.pop(start, None)
            self._judge.add(Finished(number, steps, start, end, at_edge, steady, evidence_or_none))
        if count:
            self._telemetry.connect_soon()
            self._evidence = {key: value for key, value in self._evidence.items() if key > start}

    def _collecting_s(self, start: float, end: float) -> float:
        events = self._job.collections.between(*map(self._incidents.unix_ns, (start, end)))
        return sum(event.end_ns - event.start_ns for event in events) / 1e9

    def _check_pause(self, now: float) -> None:
        """Validation and the end of an epoch may take long, but they too can hang."""
        step, since = self._progress.reached, self._progress.paused_at
        if step is not None and now - since > HANG_IN_PAUSE_S and self._hung != (step, 0, since):
            self._hung = (step, 0, since)
            frame = other_threads().get(self._job.thread_id)
            place = self._job.stacks.place(frame) if frame else Place("user")
            self._incidents.hang(step, since, False, place)

    def _evidence_for(self, call: Call) -> Evidence:
        return self._evidence.setdefault(call[2], Evidence())

    def _note_overdue(
        self, call: Call, frame: FrameType, place: Place, age_s: float, usual_s: float
    ) -> None:
        evidence = self._evidence_for(call)
        if place in evidence.places or len(evidence.places) < _MOST_PLACES:
            evidence.places[place] += 1
            if place not in evidence.stacks:
                evidence.stacks[place] = stack_text(frame)
        limit = max(HANG_S, _HANG_STEPS * (usual_s or self._judge.longest_first_call_s()))
        if place.activity == "sync" and (pace := self._judge.pace):
            limit += pace.expected_wait_s * call[1]
        if not self._progress.in_step:
            limit = max(limit, _HANG_BETWEEN_STEPS_S)
        if place.activity == "compile" or not self._judge.calls:
            limit = max(limit, _HANG_COMPILING_S)
        if age_s > limit and self._hung is not call:
            self._hung = call
            self._incidents.hang(call[0], call[2], self._progress.in_step, place)

    def _state(self, call: Call | None, now: float, usual_s: float) -> str:
        if call is None:
            return "waiting" if self._progress.reached is None else "idle"
        if call is self._hung:
            return "hung"
        late = self._judge.pace is not None and now - call[2] > 1 + 3 * usual_s
        return ("stalled" if self._progress.in_step else "idle") if late else "training"

    def _publish(self) -> None:
        self._judge.publish()
        total_s = self._job.collections.total_s()
        gc_s, self._gc_s = total_s - self._gc_s, total_s
        if not self._telemetry.has_metrics:
            return
        progress = self._progress
        input_s, self._sampled_input_s = self._sampled_input_s, None
        if progress.times_input:
            total = progress.input_s
            input_s, self._input_s = total - self._input_s, total
        self._telemetry.measure(lambda metrics: metrics.host_time(input_s, gc_s))
        age = None if self._stop.is_set() else progress.age_s
        self._telemetry.measure(lambda metrics: metrics.step_age(age))
        if self._stop.is_set() or self._ticked - self._memory_read >= _MEMORY_EVERY_S:
            self._memory_read = self._ticked
            devices = frameworks.local_devices(self._job.framework)
            self._telemetry.measure(lambda metrics: metrics.memory(devices))
