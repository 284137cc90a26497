"""Turns a loop's `iterate()` and `step()` into steps, or finds that they cannot be timed.

Steps come from one source at a time: an iterator, or `step()` blocks, on one thread. A new source
takes over from one that was left open. If that one then comes back, the two are interleaved.
"""

import operator
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from threading import get_ident
from time import monotonic
from typing import Any, SupportsIndex

from tpuprof_hooks._run.run import Run
from tpuprof_hooks._util.console import Console

# An iterator that is freed cannot tell `break` from an exception, but an exception reaches the
# end of the block at once.
_UNWINDING_S = 0.1

_TWO_ITERATORS = (
    "two iterate() loops are open at once. Wrap only the loader whose items are the steps: "
    "profiler.iterate(zip(a, b)), and phase() around an inner loop"
)
_TWO_THREADS = "steps come from several threads. Use iterate() or step() on one of them only"
_READ_AHEAD = (
    "iterate() is read on another thread than the one that called it. Call it on the training "
    "thread, and outermost: profiler.iterate(prefetch(loader))"
)


@dataclass(eq=False)
class Loop:
    """One call of `iterate()`."""

    items: Iterator[Any]
    start: SupportsIndex | None
    thread: int = field(default_factory=get_ident)
    is_displaced: bool = False


class StepCounter:
    """Without a run it passes items through. As a context manager, it is one `step()` block."""

    def __init__(self) -> None:
        self.run: Run | None = None
        # Set until the profiler's `with` block is first entered.
        self.unentered: Console | None = None
        self._lock = threading.RLock()
        self.reset(None)

    def reset(self, run: Run | None) -> None:
        self._source: Loop | StepCounter | None = None
        self._thread: int | None = None
        self._displaced_threads: set[int | None] = set()
        self._number = self._depth = 0
        self._is_loading = False
        self.run = run

    def warn_if_unentered(self) -> None:
        if console := self.unentered:
            message = "capture() does nothing without `with`. Write: with capture(...) as profiler:"
            console.warn_once("unentered", message)

    def set_number(self, number: SupportsIndex | None) -> None:
        """Inside `iterate`, which counts the steps itself, this does nothing."""
        if number is not None and self.run and not isinstance(self._source, Loop):
            try:
                self._number = operator.index(number)
            except TypeError:
                message = f"the step number {number!r} is not an integer; counting by itself."
                self.run.console.warn_once("step number", message)

    def next_item(self, loop: Loop) -> Any:
        run = self.run
        is_source = loop is self._source and get_ident() == self._thread
        if not (is_source or self._admit(loop)) or run is None:
            return next(loop.items)
        steps = run.steps
        # After an exception from the loader, the same step is still waiting for its batch.
        if not self._is_loading:
            self._is_loading = True
            steps.begin(self._number)
        try:
            item = next(loop.items)
        except StopIteration:
            self.leave(loop)
            raise
        self._is_loading = False
        self._number += 1
        if step := steps.current:
            step.loaded = monotonic()
        return item

    def leave(self, loop: Loop) -> None:
        """The loop is over: its iterator has run out, or been closed or freed."""
        if loop is self._source and (run := self.run):
            self._source, count = None, 0 if self._is_loading else None
            run.steps.end_loop(count, is_abandoned=get_ident() != self._thread)
            run.steps.pause(self)

    def end(self, *, is_cut_off: bool) -> None:
        """The block is over. An exception that leaves it has cut off the step that it came from."""
        run, is_loading = self.run, self._is_loading and self._source
        self.reset(None)
        if run and is_loading:
            run.steps.end_loop(0)
        elif run and is_cut_off and (last := run.steps.previous) and not run.steps.current:
            last.end = None if monotonic() - run.steps.idle_since < _UNWINDING_S else last.end

    def __enter__(self) -> None:
        run = self.run
        if ((self is self._source and get_ident() == self._thread) or self._admit(self)) and run:
            self._depth += 1
            if self._depth == 1:
                run.steps.begin(self._number)
                self._number += 1

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self is self._source and get_ident() == self._thread and self._depth and self.run:
            self._depth -= 1
            if self._depth or (step := self.run.steps.current) is None:
                return
            if kind is None:
                step.end = monotonic()  # It lasts on if another step follows.
            elif issubclass(kind, StopIteration):  # The loader ran out, so there was no step.
                self.run.steps.end_loop(0)
                self._number -= 1

    def _admit(self, new: "Loop | StepCounter") -> bool:
        """Make `new` on this thread the source of steps, unless it is part of the current step."""
        with self._lock:
            old, thread = self._source, get_ident()
            if (run := self.run) is None:
                self.warn_if_unentered()
                return False
            steps = run.steps
            in_phase = (pause := steps.open_pause()) and pause.name
            is_inner = thread == self._thread and (new is self or self._depth or in_phase)
            if old and (is_inner or steps.problem):
                return False
            problem = self._problem_with(new, thread)
            if old and thread != self._thread:
                self._displaced_threads.add(self._thread)
            elif isinstance(old, Loop):
                old.is_displaced = True
            if problem and not steps.problem:
                steps.problem = problem
                run.console.warn(f"step times cannot be measured: {problem}.")
            if old:
                steps.end_loop(0 if self._is_loading else None, is_abandoned=old is not self)
            self._source, self._thread, self._depth, self._is_loading = None, thread, 0, False
            with run.console.guard("find the training loop"):
                self._follow(new, run, on_this_thread=problem != _READ_AHEAD)
            self._source = new
            return True

    def _problem_with(self, new: "Loop | StepCounter", thread: int) -> str | None:
        if isinstance(new, Loop) and new.thread != thread:
            return _READ_AHEAD
        if thread != self._thread and thread in self._displaced_threads:
            return _TWO_THREADS
        return _TWO_ITERATORS if isinstance(new, Loop) and new.is_displaced else None

    def _follow(self, new: "Loop | StepCounter", run: Run, *, on_this_thread: bool) -> None:
        probes, stacks = run.probes, run.probes.stacks
        caller = sys._getframe(3 if new is self else 4)
        if on_this_thread:
            probes.follow_loop(caller)
        if isinstance(new, Loop):
            start, new.start = new.start, None
            self.set_number(start)
            probes.sampler.samples_all_steps = False  # The wait for input is timed from here on.
            loader = stacks.source_of(getattr(type(new.items), "__next__", None))
            loader, reader = loader or stacks.source_of(new.items), stacks.reader_source(caller)
            probes.user_code = replace(probes.user_code, loader=loader, reader=reader)
