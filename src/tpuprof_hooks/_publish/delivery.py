"""Queues finished recordings, and tells everyone who waits for each."""

import shutil
import time
from collections import deque

from tpuprof_hooks._capture.plan import NotCapturedError, Plan
from tpuprof_hooks._capture.recording import Recorded
from tpuprof_hooks._options.options import Options
from tpuprof_hooks._publish.publisher import Published, Publisher
from tpuprof_hooks._report.brief import brief
from tpuprof_hooks._telemetry.telemetry import Telemetry
from tpuprof_hooks._util.console import Console, describe
from tpuprof_hooks._util.threads import Background
from tpuprof_hooks.summary import Capture

# Recordings wait on disk. Past this many, they are saved without analysis to catch up.
_LONGEST_QUEUE = 256
# What saving, and then on_capture, still get when time is up.
_SAVE_S, _CALL_S = 3.0, 1.0


class Delivery:
    def __init__(
        self, options: Options, console: Console, telemetry: Telemetry, captures: list[Capture]
    ) -> None:
        self._options = options
        self._console = console
        self._telemetry = telemetry
        self._captures = captures
        self._publisher = Publisher(options, console)
        self._thread = Background("tpuprof-delivery", console, "save a capture")
        # The user's function may block, which must not hold up the next capture.
        self._calls = (
            Background("tpuprof-on-capture", console, "call on_capture")
            if options.on_capture
            else None
        )
        self._queued: deque[Recorded] = deque()
        self._to_call: deque[Published] = deque()
        self._automatic: deque[Published] = deque()
        self._hurried = False

    @property
    def is_busy(self) -> bool:
        return bool(self._queued or self._to_call)

    def submit(self, recorded: Recorded) -> None:
        self._queued.append(recorded)
        self._thread.submit(self._deliver_next)

    def wait(self, timeout_s: float) -> None:
        """Wait for the queue. When time is up, give up analysis and save what there is."""
        deadline = time.monotonic() + timeout_s
        if self._queued and not self._thread.wait(timeout_s):
            self.hurry()
            if not self._thread.wait(_SAVE_S) and (waiting := list(self._queued)):
                folders = ", ".join(str(recorded.folder) for recorded in waiting)
                self._console.warn(f"gave up waiting for storage. The recordings are in {folders}.")
            self._hurried = False
        if self._calls and not self._calls.wait(max(deadline - time.monotonic(), _CALL_S)):
            self._console.warn_once("slow on_capture", "on_capture has not returned; not waiting.")

    def hurry(self) -> None:
        """Save captures without analysis."""
        self._hurried = self._publisher.in_a_hurry = True
        self._publisher.worker.kill()

    def close(self) -> None:
        if self._calls:  # After any capture that is still being saved.
            self._thread.submit(self._calls.stop)
        self._thread.stop()

    def _deliver_next(self) -> None:
        recorded = self._queued[0]
        plan = recorded.plan
        self._publisher.in_a_hurry = self._hurried or len(self._queued) > _LONGEST_QUEUE
        try:
            self._announce(plan, self._publisher.publish(recorded))
        except Exception as error:
            plan.fail(NotCapturedError(f"it could not be saved ({describe(error)})"))
            self._telemetry.measure(lambda metrics: metrics.capture(plan.trigger, "failed"))
            raise
        finally:
            shutil.rmtree(recorded.folder, ignore_errors=True)
            if len(self._queued) == 1:  # Between captures there is no worker.
                self._publisher.worker.stop()
            self._queued.popleft()

    def _announce(self, plan: Plan, published: Published) -> None:
        capture = published.reply.capture
        self._captures.append(capture)
        self._console.say(brief(capture))
        self._telemetry.capture(capture, plan, published.phases, published.outcome)
        if not plan.reply.done():
            plan.reply.set_result(published.reply)
        self._to_call.append(published)
        if self._calls:
            self._calls.submit(self._call_next)
        else:
            self._call_next()

    def _call_next(self) -> None:
        """Old captures are removed here, where on_capture is done with them."""
        published = self._to_call[0]
        capture = published.reply.capture
        try:
            if capture.summary.trigger == "slowdown":
                self._keep_within_budget(published)
            if self._options.on_capture:
                self._options.on_capture(capture)
        except BaseException as error:  # A sys.exit() there would end only this thread.
            self._console.warn_once("on_capture", f"on_capture raised {describe(error)}")
        finally:
            self._to_call.popleft()

    def _keep_within_budget(self, latest: Published) -> None:
        """Remove the oldest automatic captures of this run, and never anything else."""
        kept = self._automatic
        kept.append(latest)
        budget = self._options.slowdown_max_bytes
        while len(kept) > 1 and sum(sum(p.files.values()) for p in kept) > budget:
            oldest = kept.popleft()
            with self._console.guard("remove an old automatic capture"):
                for file in oldest.files:
                    file.remove()
                self._captures.remove(oldest.reply.capture)
