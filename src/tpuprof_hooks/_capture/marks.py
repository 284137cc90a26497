"""Keeps the steps of one recording. Only the training thread adds to them."""

import itertools
import time
from dataclasses import replace
from typing import Any

from tpuprof_hooks._capture.backend import Backend
from tpuprof_hooks._model.observations import VOID_STAT, StepMark


class StepMarks:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._begun: list[tuple[int, int, int]] = []
        self._annotation: Any = None
        # When the latest step's body ended. It lasts on if another step follows.
        self.last_end_ns: int | None = None

    def __len__(self) -> int:
        return len(self._begun)

    @property
    def reached(self) -> int | None:
        """The last step that has begun."""
        return self._begun[-1][0] + self._begun[-1][1] - 1 if self._begun else None

    def begin(self, number: int, count: int) -> None:
        self.close_annotation()
        self.last_end_ns = None
        self._begun.append((number, count, time.time_ns()))
        self._annotation = self._backend.annotate_step(number)

    def end(self) -> None:
        self.last_end_ns = time.time_ns()

    def last_is_overlong(self) -> bool:
        """Whether the latest step has by now lasted far longer than any before it."""
        starts = [begun[2] for begun in self._begun]
        longest = max((b - a for a, b in itertools.pairwise(starts)), default=None)
        return longest is not None and time.time_ns() - starts[-1] > 2 * longest + 100_000_000

    def correct(self, count: int) -> None:
        """The latest call ran `count` steps after all.

        With 0 its batch never came, and with less the call before was short by that much too.
        """
        if not self._begun:
            return
        number, _, start_ns = self._begun.pop()
        if count > 0:
            self._begun.append((number, count, start_ns))
            self.end()
            return
        if self._annotation is not None:
            self._annotation.set_metadata(**{VOID_STAT: 1})
        self.close_annotation()
        self.last_end_ns = start_ns
        if count and self._begun:
            number, said, start_ns = self._begun.pop()
            self._begun.append((number, max(said + count, 1), start_ns))

    def close_annotation(self) -> None:
        """An annotation that is still open when recording stops is lost."""
        annotation, self._annotation = self._annotation, None
        if annotation is not None:
            annotation.__exit__(None, None, None)

    def result(self, until_ns: int) -> tuple[StepMark, ...]:
        marks = [StepMark(*begun) for begun in list(self._begun) if begun[2] <= until_ns]
        last_end = self.last_end_ns if (self.last_end_ns or 0) <= until_ns else None
        ends = [*(mark.start_ns for mark in marks[1:]), last_end]
        return tuple(replace(mark, end_ns=end) for mark, end in zip(marks, ends, strict=False))
