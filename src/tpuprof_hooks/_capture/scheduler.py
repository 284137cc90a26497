"""Starts and ends one profiler's captures at the right steps."""

import math
import threading
from collections.abc import Callable

from tpuprof_hooks._capture.plan import BusyError, NotCapturedError, Plan, local_request
from tpuprof_hooks._capture.recording import Job, Recorded, Recording
from tpuprof_hooks._options.options import Options
from tpuprof_hooks._options.schedule import Window
from tpuprof_hooks._probes import identity
from tpuprof_hooks._util.signals import pass_on_if_signalled, wait_until
from tpuprof_hooks._util.trace_context import ambient_span


class Director:
    """The first to ask gets the profiler, except that a scheduled window, which cannot be had
    again, ends a remote or automatic capture early.

    The training thread calls `on_step`, and other threads `request` and `cancel`.
    """

    def __init__(self, options: Options, job: Job, deliver: Callable[[Recorded], None]) -> None:
        self._options = options
        self._schedule = options.schedule
        self._job = job
        self._console = job.console
        self._deliver = deliver
        # Guards `_waiting`, `_closed` and `quiet_until`. It is never held across a fence.
        self._lock = threading.RLock()
        self._next = self._schedule.next_window(0)
        self._waiting: Plan | None = None
        self._closed = False
        self._step = -1
        self._scheduled = 0
        self._recordings: list[Recording] = []
        self.recording: Recording | None = None
        # The recording that the latest step was in, and the step at which that may change.
        self._inside: tuple[Recording | None, float] = None, 0
        # `on_step` need not be called for steps before this one.
        self.quiet_until: float = -math.inf

    @property
    def is_recording(self) -> bool:
        return (recording := self.recording) is not None and not recording.is_over

    @property
    def is_busy(self) -> bool:
        """Whether a recording is running or being stopped."""
        return not all(recording.is_done for recording in self._recordings)

    @property
    def is_free(self) -> bool:
        return not self.is_recording and self._waiting is None

    def is_waiting(self, plan: Plan) -> bool:
        return self._waiting is plan

    def takes_part(self) -> bool:
        ranks = self._options.ranks
        return ranks is None or identity.current().rank in ranks

    def start_block(self) -> None:
        self._start_own(Plan("block", local_request(self._options)), "the block")

    def mark_if_inside(self, number: int, count: int) -> bool:
        """The cheap form of `on_step`, for steps that a recording simply goes on through."""
        recording, until = self._inside
        if number <= self._step or number + count > until or not recording or recording.is_over:
            return False
        self._step = number + count - 1
        recording.marks.begin(number, count)
        return True

    def on_step(self, number: int, count: int) -> None:
        """`count` steps from `number` on are about to run, as one call."""
        if self._closed:
            return
        self._step, self._inside = number + count - 1, (None, 0)
        if (recording := self.recording) and (window := recording.plan.window):
            reached = recording.marks.reached
            if number > window.last or (reached is not None and number <= reached):
                recording.marks.end()
                recording.finish()
        self._start_due_window(number)
        if not self.is_recording:
            self._start_waiting(number)
        if (recording := self.recording) and not recording.is_over:
            if not len(recording.marks) and not recording.plan.window:
                recording.fence()  # Only steps that begin with an empty queue can be told apart.
            recording.marks.begin(number, count)
            window = recording.plan.window
            last = window.last + 1 if window else math.inf
            self._inside = recording, min(last, self._next.first if self._next else math.inf)
        elif recording:
            recording.marks.close_annotation()
        self._set_quiet()

    def call_at_next_step(self) -> None:
        self.quiet_until = -math.inf

    def on_loop_end(self, count: int | None) -> None:
        """An epoch's last call ran `count` steps; None, if it ran as many as was said."""
        recording = self.recording
        if recording is None or recording.is_over:
            return
        marks, plan = recording.marks, recording.plan
        if count is None:
            marks.end()
        else:
            marks.correct(count)
        if plan.window and not len(marks):
            self._take_back(recording)
        elif plan.window and (marks.reached or 0) >= plan.window.last:
            recording.finish()

    def request(self, plan: Plan) -> None:
        """Accept a remote or automatic capture, or raise BusyError."""
        with self._lock:
            if self._closed:
                raise NotCapturedError("the job has finished training")
            if not self.is_free:
                raise BusyError("another capture is in progress")
            if plan.window or plan.step_count:
                self._waiting = plan
            else:
                self._start(plan)
            self.quiet_until = -math.inf

    def cancel(self, plan: Plan, *, keep: bool) -> None:
        """End a capture now. With `keep`, what it has is delivered."""
        with self._lock:
            if self._waiting is plan:
                self._waiting = None
                plan.fail(NotCapturedError("it was ended before its first step"))
            elif (recording := self.recording) and recording.plan is plan:
                recording.stop(discard=not keep)

    def close(self, reached: int | None, problem: str | None, fence_s: float | None) -> None:
        """Training is over, and `reached` was its last step."""
        with self._lock:
            self._closed = True
            if self._waiting:
                self._waiting.fail(NotCapturedError("the job finished training first"))
        if (recording := self.recording) and not recording.is_over:
            window = recording.plan.window
            if window and not problem and (reached or 0) < window.last:
                self._console.warn(f"training ended at step {reached}, inside {window}.")
            if problem:
                self._console.warn("training stopped during a capture; saving what it has.")
            recording.finish(problem, fence_s)
        repeats = self._schedule.every_steps and self._scheduled
        if self._next and not repeats and not problem and self.takes_part():
            got = f"training ended at step {reached}"
            if reached is None:
                got = "no step was seen. In a loop, use profiler.iterate() or profiler.step()"
            self._console.warn(f"never reached {self._next}: {got}.")

    def stop(self, problem: str) -> None:
        """Make sure that nothing records any more, without waiting for the device."""
        with self._lock:
            self._closed = True
        for recording in self._recordings:
            recording.stop(problem)

    def join(self, timeout_s: float) -> bool:
        """Wait for the native profiler to stop, and say whether it has."""
        return wait_until(lambda: not self.is_busy, timeout_s)

    def _start_due_window(self, number: int) -> None:
        window = self._next
        if window and window.last < number:
            self._next = self._schedule.next_window(number)
            first = self._job.first_step == number
            if self.takes_part() and not (first and self._schedule.every_steps):
                how = "training began at" if first else "the count jumped to"
                self._console.warn_once("missed", f"never reached {window}: {how} step {number}.")
            window = self._next
        if window is None or window.first > self._step:
            return
        # One call of several steps can reach into further windows. They become one capture.
        while (later := self._schedule.next_window(window.last + 1)) and later.first <= self._step:
            window = Window(window.first, later.last)
        self._next = later
        if (recording := self.recording) and not recording.is_over:
            if recording.plan.trigger == "schedule" and recording.plan.window:
                # One call of several steps ends the window before, and begins this one.
                recording.plan.window = Window(recording.plan.window.first, window.last)
                return
            recording.marks.end()
            recording.finish(f"It was ended early for the scheduled {window}.")
        self._scheduled += 1
        self._start_own(Plan("schedule", local_request(self._options), window), str(window))

    def _start_waiting(self, number: int) -> None:
        plan = self._waiting
        if plan is None or (plan.window and plan.window.first > self._step):
            return
        try:
            if plan.confirm and not plan.confirm():
                raise NotCapturedError("it was not needed after all")
            if plan.step_count:
                plan.window = Window(number, number + plan.step_count - 1)
            elif plan.window and plan.window.first < number:
                raise NotCapturedError(
                    f"the job is at step {number}, past step {plan.window.first}"
                )
            self._start(plan)
        except Exception as error:
            plan.fail(error)
            pass_on_if_signalled(error)
        finally:
            with self._lock:
                if self._waiting is plan:
                    self._waiting = None
                else:  # Its caller left while we were at the fence.
                    self.cancel(plan, keep=False)

    def _take_back(self, recording: Recording) -> None:
        """The window's first batch never came, so open it again at the next epoch."""
        plan = recording.plan
        recording.stop(discard=True)
        with self._lock:
            if plan.trigger == "schedule":
                self._next = plan.window
                self._scheduled -= 1
            else:
                self._waiting = plan
            self.quiet_until = -math.inf

    def _start_own(self, plan: Plan, what: str) -> None:
        if not self.takes_part():
            return
        with self._console.guard("start the profiler"):
            try:
                self._start(plan)
            except BusyError as busy:
                self._console.warn_once("busy", f"skipped {what}: {busy}.")

    def _start(self, plan: Plan) -> None:
        if plan.parent is None:
            plan.link = ambient_span()
        Recording(plan, self._job, self._deliver, self._adopt)

    def _adopt(self, recording: Recording) -> None:
        self._recordings = [*(r for r in self._recordings if not r.is_done), recording]
        self.recording = recording

    def _set_quiet(self) -> None:
        with self._lock:
            if self.recording and self.recording.is_over:
                self.recording = None
            due = [window.first for window in (self._next,) if window]
            if self._waiting:
                due.append(self._waiting.window.first if self._waiting.window else -1)
            self.quiet_until = -math.inf if self.recording else min(due, default=math.inf)
