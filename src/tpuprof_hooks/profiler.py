"""The front door for hand-written loops."""

import math
import operator
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from time import monotonic
from types import TracebackType
from typing import Self, SupportsIndex, TypeVar, Unpack

from tpuprof_hooks._options.options import Keywords, is_disabled, resolve
from tpuprof_hooks._run.run import Run
from tpuprof_hooks._util.console import Console
from tpuprof_hooks.summary import Capture

T = TypeVar("T")

# A generator cannot tell `break` from an exception, but an exception reaches the block at once.
_UNWINDING_S = 0.1


def capture(**options: Unpack[Keywords]) -> "Profiler":
    """Profile a block, or chosen steps of the loop inside it.

        with tpuprof_hooks.capture():                      # the whole block
            state = train_step(state, batch)

        with tpuprof_hooks.capture(steps=(100, 110)) as profiler:
            for batch in profiler.iterate(loader):         # steps 100 to 110, both included
                state = train_step(state, batch)

    A bad option raises OptionError here. After that, a failure of ours is only a warning.
    """
    return Profiler(**options)


class Profiler:
    """What `capture()` returns. Outside its `with` block it does nothing."""

    def __init__(self, **options: Unpack[Keywords]) -> None:
        self._options = None if is_disabled() else resolve(options)
        self.captures: list[Capture] = []
        self._run: Run | None = None
        self._depth = 0
        self._left_loop = -math.inf
        self._next_number = 0
        self._step = _Step(self)

    @property
    def address(self) -> str | None:
        """The gRPC server's `host:port`, while there is one."""
        return self._run.address if self._run else None

    def __enter__(self) -> Self:
        self._depth += 1
        if self._options and self._depth == 1:
            self._next_number = 0
            try:
                with Console().guard("start"):
                    self._run = Run(self._options, self.captures, sys._getframe(1))
                    self._run.begin_loop(sys._getframe(1))
                    if not self._options.picks_steps:
                        self._run.start_block()
            except BaseException as error:  # Ctrl-C, while we wait for the device.
                self.__exit__(type(error), error, None)
                raise
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._depth -= 1
        if self._depth or (run := self._run) is None:
            return
        self._run = None
        try:
            if kind is None and run.progress.in_step:
                run.end_unannounced()
            elif kind and monotonic() - self._left_loop < _UNWINDING_S:
                run.cut_last_step()
        finally:
            run.close(f"{kind.__name__} ended it early." if kind else None)

    def iterate(self, loader: Iterable[T], start: SupportsIndex | None = None) -> Iterator[T]:
        """Yield the loader's items, one step each, and time the wait for each.

        Steps count on from the previous loop. After a resume, pass the restored step as `start`.
        """
        if start is not None:
            self._set_number(start)
        return self._iterate(self._run, iter(loader)) if self._run else iter(loader)

    def step(self, number: SupportsIndex | None = None) -> "_Step":
        """A context manager around one step. Without a number, it counts by itself."""
        if number is not None:
            self._set_number(number)
        return self._step

    def _set_number(self, number: SupportsIndex) -> None:
        try:
            self._next_number = operator.index(number)
        except TypeError:
            if self._run:
                message = f"the step number {number!r} is not an integer; counting by itself."
                self._run.console.warn_once("step number", message)

    def _iterate(self, run: Run, items: Iterator[T]) -> Iterator[T]:
        progress = run.progress
        run.begin_loop(sys._getframe(1))
        with run.console.guard("find the loader"):
            loader = run.job.stacks.source_of(getattr(type(items), "__next__", None))
            run.job.hints = replace(run.job.hints, loader=loader or run.job.stacks.source_of(items))
        run.resume()
        progress.times_input = progress.in_step = self._step.nested = True
        count: int | None = None
        try:
            while self._run is run:
                run.begin_steps(self._next_number)
                count = 0
                began = monotonic()
                try:
                    item = next(items)
                except StopIteration:
                    return
                run.note_input(monotonic() - began)
                count = None
                self._next_number += 1
                yield item
                del item  # Or two batches would be alive while the next one loads.
        except GeneratorExit:
            self._left_loop = monotonic()
            raise
        finally:
            self._step.nested = False
            if self._run is run:
                run.end_loop(count)
                run.pause()
        yield from items

    def _repr_html_(self) -> str | None:
        return self.captures[-1].summary._repr_html_() if self.captures else None


class _Step:
    """One object serves every step, since making one would double a step's cost."""

    __slots__ = ("_profiler", "nested")

    def __init__(self, profiler: Profiler) -> None:
        self._profiler = profiler
        # Inside `iterate`, which already counts the steps.
        self.nested = False

    def __enter__(self) -> None:
        profiler = self._profiler
        if (run := profiler._run) and not self.nested:
            if run.progress.current is None:
                run.begin_loop(sys._getframe(1))
                run.resume()
            run.begin_steps(profiler._next_number)
            run.progress.in_step = True
            profiler._next_number += 1

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if (run := self._profiler._run) and not self.nested:
            if kind is None:
                run.end_body()
            elif issubclass(kind, StopIteration):  # The loader ran out, so there was no step.
                run.end_loop(0)
                self._profiler._next_number -= 1
