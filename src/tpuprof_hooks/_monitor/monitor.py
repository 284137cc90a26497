"""Watches the whole run by reading the event log, on a thread of its own."""

from collections import deque
from collections.abc import Callable
from time import monotonic

from tpuprof_hooks._model.events import Compile, Event, Pause, Sample, Step
from tpuprof_hooks._model.observations import Place
from tpuprof_hooks._monitor.auto_capture import AutoCapture
from tpuprof_hooks._monitor.hangs import HangDetector
from tpuprof_hooks._monitor.incidents import Incidents
from tpuprof_hooks._monitor.steps import StepChecker
from tpuprof_hooks._probes import frameworks
from tpuprof_hooks._probes.probes import Probes
from tpuprof_hooks._telemetry.telemetry import Telemetry
from tpuprof_hooks._util.console import Console
from tpuprof_hooks._util.threads import Background

# Steps are read in batches: waking up with cold caches costs as much as checking dozens.
_BATCH_S = 0.25
_QUICKEST_S, _QUICK_S = 0.004, 0.05
_MEMORY_EVERY_S = 5.0
_MOST_EVENTS_PER_STEP = 4096


class Monitor:
    def __init__(
        self,
        probes: Probes,
        console: Console,
        telemetry: Telemetry,
        auto: AutoCapture | None,
        is_capturing: Callable[[], bool],
        on_batch: Callable[[], None],
    ) -> None:
        self._probes, self._telemetry, self._auto = probes, telemetry, auto
        self._is_capturing, self._on_batch = is_capturing, on_batch
        self._log = probes.log.reader()
        incidents = Incidents(console, telemetry)
        self._checker = StepChecker(incidents, telemetry, auto)
        self._hangs = HangDetector(incidents, self._checker)
        # What has happened since the last finished step.
        self._recent: deque[Event] = deque(maxlen=_MOST_EVENTS_PER_STEP)
        self._was_capturing = self._is_over = False
        self._published = self._memory_read = monotonic()
        self._input_s: float | None = None
        self._gc_s = 0.0
        self.state = "waiting"
        # Until the wait for input is timed, each sample stands for the time since the one before.
        probes.sampler.samples_all_steps = telemetry.has_metrics
        self.thread = Background("monitor", console, "watch the steps", self._tick)

    @property
    def step_time_s(self) -> float | None:
        pace = self._checker.pace
        return pace.usual_s if pace and not self._probes.steps.problem_since() else None

    def stop(self) -> None:
        self._is_over = True
        self.thread.submit(self._finish)
        self.thread.wait(5)
        self.thread.stop()

    def _finish(self) -> None:
        self._read_log()
        self._checker.finish()
        self._publish(monotonic())

    def _tick(self) -> float:
        if self._is_over:
            return _BATCH_S
        steps, now = self._probes.steps, monotonic()
        self._read_log()
        self._probes.sampler.usual_s = usual_s = self.step_time_s or 0.0
        self.state = self._hangs.check(steps, now)
        if now - self._published >= _BATCH_S * 0.9:
            self._publish(now)
            self._on_batch()
        if self._auto and steps.current:  # To start within 30 steps of a slowdown, look often.
            return min(max(3 * usual_s, _QUICKEST_S), _QUICK_S)
        return _BATCH_S if self._checker.calls else _QUICK_S

    def _read_log(self) -> None:
        is_capturing = self._is_capturing()
        steady, self._was_capturing = not (is_capturing or self._was_capturing), is_capturing
        # Each probe logs an event at its end, but not all of them at once.
        for event in sorted(self._log.take(), key=lambda event: event.end or event.start):
            if isinstance(event, Step):
                self._add_step(event, steady)
                continue
            self._recent.append(event)
            if isinstance(event, Sample | Pause):
                self._hangs.add(event)
            match event:
                case Compile(start, end) if end > start:
                    self._telemetry.count("compile.time", end - start)
                case Sample(start, end, Place("input")) if self._probes.sampler.samples_all_steps:
                    self._input_s = (self._input_s or 0.0) + end - start
        if self._checker.calls:
            self._telemetry.connect_soon()

    def _add_step(self, step: Step, steady: bool) -> None:
        if step.held_s:
            self._telemetry.count("overhead.time", step.held_s, {"tpuprof.phase": "fence"})
        if step.loaded:
            self._input_s = (self._input_s or 0.0) + step.loaded - step.start
        if step.count > 0 and not self._probes.steps.problem_since():
            self._checker.add(step, self._recent, steady)
        self._recent.clear()

    def _publish(self, now: float) -> None:
        telemetry, probes = self._telemetry, self._probes
        self._published = now
        self._checker.publish()
        if not telemetry.has_metrics:
            return
        input_s, self._input_s = self._input_s, None
        gc_s, self._gc_s = probes.garbage.total_s - self._gc_s, probes.garbage.total_s
        telemetry.count("input.wait.time", input_s)
        telemetry.count("gc.time", gc_s or None)
        age = None if self._is_over else lambda: self._hangs.step_age_s(probes.steps, monotonic())
        telemetry.measure(lambda metrics: metrics.step_age(age))
        if self._is_over or now - self._memory_read >= _MEMORY_EVERY_S:
            self._memory_read, devices = now, frameworks.local_devices(probes.framework)
            telemetry.measure(lambda metrics: metrics.memory(devices))
