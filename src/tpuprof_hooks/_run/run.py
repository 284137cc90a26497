"""One `with capture()` block or one `fit`: wires the parts together, and passes the steps on."""

import contextlib
import inspect
import os
import sys
import threading
import time
from time import monotonic
from types import FrameType

from tpuprof_hooks._capture.backend import QUEUE_DEPTH
from tpuprof_hooks._capture.recording import Job
from tpuprof_hooks._capture.scheduler import Director
from tpuprof_hooks._model.observations import HostEvent
from tpuprof_hooks._monitor.auto_capture import AutoCapture
from tpuprof_hooks._monitor.watcher import Watcher
from tpuprof_hooks._options.options import Options
from tpuprof_hooks._probes.compiles import Compiles
from tpuprof_hooks._probes.stacks import StackReader, frames, other_threads
from tpuprof_hooks._probes.steps import Progress
from tpuprof_hooks._publish.delivery import Delivery
from tpuprof_hooks._run.closing import Closing
from tpuprof_hooks._telemetry.telemetry import Telemetry
from tpuprof_hooks._util.console import Console
from tpuprof_hooks.summary import Capture

_INTERRUPTED_FENCE_S = 5.0
# After this long without a step, in seconds and in steps, a finished window is closed.
_IDLE_WINDOW_S, _IDLE_WINDOW_STEPS = 2.0, 2 * QUEUE_DEPTH

_SUSPENDABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

_open_runs: set["Run"] = set()


class Run:
    """The front doors call the step methods on the training thread. None of them raises."""

    def __init__(
        self,
        options: Options,
        captures: list[Capture],
        caller: FrameType | None,
        framework: str | None = None,
        lasts_while: FrameType | None = None,
    ) -> None:
        """Keras says nothing when `fit` raises, so a run can end with the frame `lasts_while`."""
        for other in list(_open_runs):
            other._close_if_abandoned(wait=True)
        self._options = options
        self._lasts_while = lasts_while
        self._pid = os.getpid()
        self._paused_ns: int | None = None
        self._last_body_end = 0.0
        self.console = console = Console(options.quiet)
        self._directing = console.guard("start or end a capture")
        self.progress = Progress()
        self.job = Job(
            console,
            StackReader(caller),
            threading.get_ident(),
            options.max_duration_secs,
            framework,
        )
        self.address: str | None = None
        # If this fails half way, as when no thread can be started, what has begun is stopped.
        with contextlib.ExitStack() as parts:
            self._telemetry = telemetry = Telemetry(options, console, framework)
            parts.callback(telemetry.close)
            self._delivery = delivery = Delivery(options, console, telemetry, captures)
            parts.callback(delivery.close)
            self._director = director = Director(options, self.job, delivery.submit)
            auto = AutoCapture(options, director, console) if options.on_slowdown else None
            self._watcher = Watcher(
                self.job, self.progress, telemetry, auto, self._is_capturing, self._tidy_up
            )
            self._compiles = Compiles(self.job.stacks, self._on_compile)
            self._closing = Closing(
                self._end, director, delivery, telemetry, console, options.close_timeout_secs
            )
            self._closing.parts.push(parts.pop_all())
        try:
            self._start(captures)
        except BaseException:
            self.close("It could not start.")
            raise

    def _start(self, captures: list[Capture]) -> None:
        parts = self._closing.parts
        _open_runs.add(self)
        parts.callback(self._forget)
        for part in (self._compiles, self.job.collections, self._watcher):
            parts.callback(part.stop)
            part.start()
        if self._options.address:
            with self.console.guard("start the gRPC server"):
                self._serve(captures)

    def start_block(self) -> None:
        with self.console.guard("start the profiler"):
            self._director.start_block()
            self._compiles.hook()  # That may have imported the framework.
            self._closing.follow_captures()

    def begin_loop(self, frame: FrameType | None) -> None:
        """Steps will come from the loop that `frame` belongs to."""
        with self.console.guard("find the training loop"):
            self.job.thread_id = threading.get_ident()
            self.job.stacks.set_loop(frame)
            self._compiles.hook()

    def begin_steps(self, number: int, count: int = 1) -> None:
        """`count` steps from `number` on are about to run, as one call. This is the hot path."""
        progress = self.progress
        at_edge = number + count > self._director.quiet_until and self._direct(number, count)
        now = monotonic()
        if previous := progress.current:
            progress.finished.append((previous, now, at_edge))
        progress.current = (number, count, now)

    def would_end_window(self, number: int) -> bool:
        window = (recording := self._director.recording) and recording.plan.window
        return bool(window and number > window.last)

    def end_body(self) -> None:
        """The step's own code is done. The step lasts on if another one follows."""
        self.progress.in_step = False
        if recording := self._director.recording:
            self._last_body_end = monotonic()
            recording.marks.end()

    def note_input(self, seconds: float) -> None:
        """The wait for this step's batch has just ended."""
        self.progress.input_s += seconds
        if recording := self._director.recording:
            recording.input_waits.append((time.time_ns(), seconds))

    def end_loop(self, count: int | None = None) -> None:
        """No step follows for now. If given, the last call really ran `count` steps."""
        progress = self.progress
        if (call := progress.current) is None:
            return
        number, said, start = call
        before = self._director.is_recording
        with self.console.guard("end a capture"):
            self._director.on_loop_end(count)
        count = said if count is None else count
        if count > 0:
            at_edge = before != self._director.is_recording
            progress.finished.append(((number, count, start), monotonic(), at_edge))
        if count or number != self.job.first_step:
            progress.reached = number + count - 1
        progress.paused_at, progress.current = monotonic(), None

    def end_unannounced(self) -> None:
        """The loop was left without a word. Its last step counts only if that was just now."""
        recording = self._director.recording
        if recording is None or not recording.marks.last_is_overlong():
            self.end_loop()

    def cut_last_step(self) -> None:
        """It looked finished, but an exception ended it."""
        if recording := self._director.recording:
            recording.marks.last_end_ns = None

    def pause(self) -> None:
        """What the host does until `resume` is not the steps' fault."""
        self._paused_ns = self._paused_ns or time.time_ns()

    def resume(self) -> None:
        start_ns, self._paused_ns = self._paused_ns, None
        if start_ns and (recording := self._director.recording):
            recording.add(HostEvent("pause", start_ns, time.time_ns()))

    def close(self, problem: str | None = None) -> None:
        """End any capture, and wait for a bounded time until all are saved and exported."""
        self._closing.close(problem)

    def _end(self, problem: str | None) -> None:
        self._director.close(self.progress.step, problem, _INTERRUPTED_FENCE_S if problem else None)
        if (call := self.progress.current) and not problem:
            self.progress.finished.append((call, monotonic(), True))
        self._watcher.stop()

    def _forget(self) -> None:
        _open_runs.discard(self)
        self._lasts_while = None

    def _direct(self, number: int, count: int) -> bool:
        """The slow path of a step. Says whether a capture began or ended."""
        director = self._director
        self._last_body_end = 0.0
        before, began = director.recording, monotonic()
        with self._directing:
            if director.mark_if_inside(number, count):
                return False
            if self.job.first_step is None:
                self.job.first_step = number
            director.on_step(number, count)
            self._closing.follow_captures()
        if director.recording is before:
            return False
        seconds = monotonic() - began
        self._telemetry.measure(lambda metrics: metrics.overhead("fence", seconds))
        return True

    def _is_capturing(self) -> bool:
        return self._closing.is_capturing

    def _on_compile(self, event: HostEvent) -> None:
        own = threading.get_ident() == self.job.thread_id
        if own:
            self._watcher.add(event)
        if recording := self._director.recording:
            recording.add(event, own)

    def _tidy_up(self) -> None:
        """On the watcher's thread: end what the training thread has left behind."""
        with self.console.guard("watch the steps"):
            self._close_if_abandoned(wait=False)
            self._closing.follow_captures()
            recording, usual = self._director.recording, self._watcher.step_time_s or 0.0
            window = recording and recording.plan.window
            # The window's last step is done, and no step has come to close it.
            if recording and window and (recording.marks.reached or 0) >= window.last:
                idle_s = monotonic() - self._last_body_end if self._last_body_end else 0.0
                if idle_s > max(_IDLE_WINDOW_S, _IDLE_WINDOW_STEPS * usual):
                    recording.finish()

    def _close_if_abandoned(self, *, wait: bool) -> None:
        if (wanted := self._lasts_while) and os.getpid() == self._pid:
            own = threading.get_ident() == self.job.thread_id
            top = sys._getframe(1) if own else other_threads().get(self.job.thread_id)
            stack = list(frames(top, deepest=10_000))
            # A generator that yields while we walk through it loses its caller.
            cut = stack and stack[-1].f_code.co_flags & _SUSPENDABLE
            if not cut and wanted not in stack:
                del top, stack
                self._closing.close("Training ended with an exception.", wait=wait)

    def _serve(self, captures: list[Capture]) -> None:
        from tpuprof_hooks._server.server import Server
        from tpuprof_hooks._server.service import JobState

        def state() -> JobState:
            name = "capturing" if self._director.is_recording else self._watcher.state
            return JobState(name, self.progress.step, self._watcher.step_time_s, len(captures))

        server = Server(self._options, self.console, self._director, state)
        self._closing.parts.callback(server.stop)
        self.address = server.address
