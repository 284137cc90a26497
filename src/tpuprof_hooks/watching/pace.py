"""Turns the host's step times into the job's, without asking the device.

Under asynchronous dispatch the host runs ahead in quick steps, and pays later: in one long
step when it reads a value, or by moving at the device's pace once the queue is full.
"""

import statistics
from collections.abc import Sequence

# JAX lets about this many programs wait on a device.
QUEUE_DEPTH = 32
_QUICK = 0.8
_LONGEST_RUN = 256
_SMOOTHING = 1 / 32


class Pace:
    """Every time that goes in comes out once, in order, but maybe some steps later."""

    def __init__(self, first_times: Sequence[float]) -> None:
        # The mean is right if the host has waited by now, and the latest are if the queue is full.
        self.usual_s = max(statistics.fmean(first_times), statistics.median(first_times[-5:]), 1e-9)
        # Device work that the host is ahead by, and has not yet waited for.
        self.ahead_s = 0.0
        self._quick: list[float] = []

    @property
    def expected_wait_s(self) -> float:
        """How long reading a device value could take now, with nothing wrong."""
        return max(self.ahead_s + len(self._quick) * self.usual_s, QUEUE_DEPTH * self.usual_s)

    def add(self, seconds: float) -> list[float]:
        usual = self.usual_s
        if seconds < _QUICK * usual:
            self._quick.append(seconds)
            if len(self._quick) < _LONGEST_RUN:
                return []
            settled, self._quick = self._quick, []  # The job has become faster.
        elif self._ran_ahead():
            count = len(self._quick) + 1
            mean = (sum(self._quick) + seconds) / count
            self._quick = []
            owed = count * (usual - mean)
            if mean < _QUICK * usual and self.ahead_s + owed <= 2 * QUEUE_DEPTH * usual:
                self.ahead_s += owed  # The queue has filled up.
                mean = usual
            settled = [mean] * count
        else:
            repaid = min(self.ahead_s, seconds - usual) if seconds > 2 * usual else 0.0
            self.ahead_s -= repaid
            settled, self._quick = [*self._quick, seconds - repaid], []
        for time in settled:
            self.usual_s += (time - self.usual_s) * _SMOOTHING
        return settled

    def interrupt(self) -> list[float]:
        """Something else held the host up, and the device caught up unseen meanwhile."""
        settled = [self.usual_s] * len(self._quick) if self._ran_ahead() else self._quick
        self._quick, self.ahead_s = [], 0.0
        return settled

    def _ran_ahead(self) -> bool:
        """A few slightly quick steps are only noise."""
        quick = self._quick
        return len(quick) >= 4 or (bool(quick) and max(quick) < self.usual_s / 4)
