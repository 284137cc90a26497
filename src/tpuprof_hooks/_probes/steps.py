"""Where training is. The training thread writes it without a lock, and the watcher reads it."""

import time
from collections import deque

# Its first step's number, its count of steps, and when it began by time.monotonic().
Call = tuple[int, int, float]


class Progress:
    __slots__ = ("current", "finished", "in_step", "input_s", "paused_at", "reached", "times_input")

    def __init__(self) -> None:
        self.current: Call | None = None
        # Each call with its end, and whether a capture began or ended with it. The watcher
        # empties this several times a second.
        self.finished: deque[tuple[Call, float, bool]] = deque(maxlen=1 << 16)
        # False between two `with profiler.step()` blocks.
        self.in_step = True
        # The last step before a pause, and when that began.
        self.reached: int | None = None
        self.paused_at = 0.0
        # The total wait for input, where the front door can time it.
        self.times_input = False
        self.input_s = 0.0

    @property
    def step(self) -> int | None:
        """The latest step that has begun."""
        call = self.current
        return call[0] + call[1] - 1 if call else self.reached

    def age_s(self) -> float | None:
        """How long the current call has been running."""
        call = self.current
        return time.monotonic() - call[2] if call else None
