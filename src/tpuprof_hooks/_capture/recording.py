"""One use of the native profiler, from its start to its files on disk."""

import contextlib
import shutil
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from tpuprof_hooks._capture.backend import Levels, giving_way
from tpuprof_hooks._capture.controller import CONTROLLER
from tpuprof_hooks._capture.jax_backend import JaxBackend
from tpuprof_hooks._capture.marks import StepMarks
from tpuprof_hooks._capture.plan import NotCapturedError, Plan
from tpuprof_hooks._model.observations import Hints, HostEvent, Observations
from tpuprof_hooks._probes import frameworks
from tpuprof_hooks._probes.garbage import Collections
from tpuprof_hooks._probes.sampler import Sampler
from tpuprof_hooks._probes.stacks import StackReader
from tpuprof_hooks._util import units
from tpuprof_hooks._util.console import Console
from tpuprof_hooks._util.signals import wait_until
from tpuprof_hooks._util.storage import temporary_folder

# How long a start waits for the previous recording's stop.
_PREVIOUS_STOP_S = 5.0
_GIVE_WAY_S = 60.0
# Python hands the GIL over after 5 ms by default, so busy code shorter than that is never seen.
_SWITCH_INTERVAL_S = 0.001
_MOST_EVENTS = 200_000
_HOLDERS = {
    "block": "a capture() block",
    "schedule": "a scheduled capture",
    "remote": "a remote capture",
    "slowdown": "an automatic capture",
}


@dataclass
class Job:
    """What a recording knows of the training job. Its owner keeps it up to date."""

    console: Console
    stacks: StackReader
    thread_id: int
    max_duration_s: float
    framework: str | None = None
    collections: Collections = field(default_factory=Collections)
    hints: Hints = Hints()  # noqa: RUF009
    first_step: int | None = None


@dataclass(frozen=True)
class Recorded:
    """A finished recording. Whoever takes it removes `folder`."""

    plan: Plan
    folder: Path
    # The XSpaces, with the model's framework first.
    files: tuple[Path, ...]
    observations: Observations
    collected_ns: int


class Recording:
    """Starts on the caller's thread. Its own thread samples stacks, and then stops it."""

    def __init__(
        self,
        plan: Plan,
        job: Job,
        deliver: Callable[[Recorded], None],
        adopt: Callable[["Recording"], None],
    ) -> None:
        """Raises BusyError if the profiler is in use.

        Ctrl-C can come between a return and an assignment, so the owner gets us through `adopt`.
        """
        self.plan = plan
        self._job = job
        self._deliver = deliver
        self._events: list[HostEvent] = []
        # When each wait for a batch ended, and its seconds. Tuples are the cheapest to make.
        self.input_waits: deque[tuple[int, float]] = deque(maxlen=_MOST_EVENTS)
        self._problems: list[str] = []
        self._sampler = Sampler(job.stacks)
        # Reentrant, because a signal handler may stop us while its thread is in here.
        self._lock = threading.RLock()
        self.is_over = False
        # Released to wake the thread. Waiting on it costs a sample half as much as on an Event.
        self._awake = threading.Lock()
        self._awake.acquire()
        self._end_ns = 0
        self._drained = self._ends_with_step = self._discard = False
        self._limit_s = plan.request.duration_ms / 1000 or job.max_duration_s
        self._has_started = self._has_stopped = False
        # Its files have been handed over, or given up.
        self.is_done = False
        starting = threading.Lock()
        self._thread = threading.Thread(
            target=self._run, args=(starting,), name="tpuprof-recording", daemon=True
        )
        undo = contextlib.ExitStack()
        undo.callback(setattr, self, "is_over", True)
        try:
            with starting:
                self._thread.start()
                self._start(undo)
                adopt(self)
                self._has_started = True
        finally:
            if not self._has_started:
                undo.close()

    def _start(self, undo: contextlib.ExitStack) -> None:
        plan, wanted = self.plan, frameworks.backends(self._job.framework)
        undo.callback(CONTROLLER.release, self)
        self._backends = CONTROLLER.claim(self, _HOLDERS[plan.trigger], wanted, _PREVIOUS_STOP_S)
        self.marks = StepMarks(self._backends[0])
        self._folder = temporary_folder("tpuprof-")
        undo.callback(shutil.rmtree, self._folder, ignore_errors=True)
        if plan.trigger != "remote" or plan.window:
            self.fence()
        self._start_backends(undo)
        self._start_ns, self._began = time.time_ns(), time.monotonic()
        self._tripwires = undo.enter_context(contextlib.ExitStack())
        for backend in self._backends:
            self._tripwires.enter_context(giving_way(backend, self._give_way))

    def _start_backends(self, undo: contextlib.ExitStack) -> None:
        opts = self.plan.request.opts
        levels = Levels(opts.host_tracer_level, opts.device_tracer_level, opts.python_tracer_level)
        for index, backend in enumerate(self._backends):
            folder = self._folder / backend.name
            folder.mkdir()
            undo.callback(backend.stop)
            if not index:
                backend.start(levels, folder)
            else:
                # Two tracers cannot share a GPU, or the interpreter.
                device = levels.device if isinstance(backend, JaxBackend) else 0
                with self._job.console.guard(f"record {backend.name} too"):
                    backend.start(Levels(levels.host, device, 0), folder)

    def fence(self, limit_s: float | None = None) -> bool:
        """Wait until the device has done all that is queued, and say whether it has."""
        deadline = time.monotonic() + (limit_s or self._job.max_duration_s)
        with self._job.console.guard("wait for the device"):
            return all(
                backend.fence(lambda: not self.is_over and time.monotonic() < deadline)
                for backend in self._backends
            )
        return False

    def add(self, event: HostEvent, keep: bool = True) -> None:
        """Any compile may mean that JAX has started, even one that is not kept."""
        if self.is_over:
            return
        if keep and len(self._events) < _MOST_EVENTS:
            self._events.append(event)
        for backend in self._backends if event.kind == "compile" else ():
            if isinstance(backend, JaxBackend):
                with self._job.console.guard("start JAX's profiler"):
                    backend.start_if_waiting()

    def finish(self, problem: str | None = None, fence_s: float | None = None) -> None:
        """Wait for queued work, then stop in the background."""
        if self.is_over:
            return
        # If the latest step has only just ended, all that the fence waits for is the steps'.
        ends_with_step = time.time_ns() - (self.marks.last_end_ns or 0) < 2_000_000
        drained = False
        try:
            drained = self.fence(fence_s)
            if threading.get_ident() == self._job.thread_id:
                self.marks.close_annotation()
        finally:
            self.stop(problem, drained=drained, ends_with_step=ends_with_step)

    def stop(
        self,
        problem: str | None = None,
        *,
        drained: bool = False,
        ends_with_step: bool = False,
        discard: bool = False,
    ) -> None:
        """Stop in the background, without a fence. Only the first call counts."""
        with self._lock:
            if self.is_over:
                return
            self._end_ns = time.time_ns()
            self._drained, self._ends_with_step, self._discard = drained, ends_with_step, discard
            self._problems.extend(filter(None, [problem]))
            CONTROLLER.stopping()
            self.is_over = True
            self._awake.release()

    def _give_way(self) -> None:
        if threading.current_thread() is self._thread:
            return
        if not self.is_over:
            message = "another profiler started, so our capture ended early"
            self._job.console.warn_once("gave way", f"{message}. What it has is kept.")
            self.finish(f"{message.capitalize()}.")
        wait_until(lambda: self._has_stopped, _GIVE_WAY_S)

    def _run(self, starting: threading.Lock) -> None:
        starting.acquire()
        try:
            if self._has_started:
                self._record()
        finally:
            self.is_done = True

    def _record(self) -> None:
        console = self._job.console
        files: dict[str, Path] = {}
        try:
            with console.guard("sample the training thread"):
                self._sample()
            if not self.is_over:
                self._awake.acquire(timeout=max(self._remaining_s(), 0))
            self._stop_at_limit()
            for backend in self._backends:
                with contextlib.suppress(OSError):  # The folder may have vanished meanwhile.
                    self._folder.mkdir(0o700, parents=True, exist_ok=True)
                    (self._folder / backend.name).mkdir(exist_ok=True)
                with console.guard(f"stop {backend.name}'s profiler"):
                    if path := backend.stop():
                        files[backend.name] = path
                    continue
                self._discard = self._discard or backend is self._backends[0]
        finally:
            self._tripwires.close()
            CONTROLLER.release(self)
            self._has_stopped = True
        if not self._discard:
            with console.guard("keep a capture"):
                self._deliver(self._recorded(files))
                return
        shutil.rmtree(self._folder, ignore_errors=True)
        if self.plan.window is None or len(self.marks):
            self.plan.fail(NotCapturedError("the recording was lost; the job's log says why"))

    def _remaining_s(self) -> float:
        return self._limit_s - (time.monotonic() - self._began)

    def _sample(self) -> None:
        inputs_unseen = self._backends[0].name == "tensorflow"
        usual = sys.getswitchinterval()
        sys.setswitchinterval(min(usual, _SWITCH_INTERVAL_S))
        try:
            while (left := self._remaining_s()) > 0:
                delay_s = self._sampler.next_delay_s(len(self.marks), self._limit_s - left)
                if self._awake.acquire(timeout=min(delay_s, left)):
                    break
                self._sampler.sample(self._job.thread_id, inputs_unseen)
        finally:
            sys.setswitchinterval(usual)

    def _stop_at_limit(self) -> None:
        problem = None
        if not self.is_over and not self.plan.request.duration_ms:
            problem = f"Recording ended at its longest duration, {units.duration(self._limit_s)}."
            advice = "Capture fewer steps, or raise max_duration_secs."
            self._job.console.warn_once("too long", f"{problem} {advice}")
        self.stop(problem)

    def _recorded(self, files: dict[str, Path]) -> Recorded:
        job, opts = self._job, self.plan.request.opts
        collected_ns = time.time_ns()
        framework = frameworks.running(job.framework) or self._backends[0].name
        main = next((b for b in self._backends if b.name == framework), self._backends[0])
        waits = [
            HostEvent("input", end_ns - int(seconds * 1e9), end_ns)
            for end_ns, seconds in self.input_waits.copy()
            if end_ns <= self._end_ns
        ]
        observations = Observations(
            self._start_ns,
            self._end_ns,
            trigger=self.plan.trigger,
            framework=main.name,
            windowed=self.plan.window is not None,
            drained=self._drained,
            ends_with_step=self._ends_with_step,
            first_step=job.first_step,
            steps=self.marks.result(self._end_ns),
            events=(*self._events, *waits, *job.collections.between(self._start_ns, self._end_ns)),
            samples=self._sampler.result(),
            hints=job.hints,
            devices=main.devices(),
            host_tracer_level=opts.host_tracer_level,
            device_tracer_level=opts.device_tracer_level,
            problems=tuple(self._problems),
        )
        ordered = sorted(files, key=lambda name: name != main.name)
        paths = tuple(files[name] for name in ordered)
        return Recorded(self.plan, self._folder, paths, observations, collected_ns)
