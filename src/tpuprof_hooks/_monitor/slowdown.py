"""Notices when steps stay slower than the run's own baseline.

A CUSUM test on the logarithm of the mean of each four steps. The baseline is a running median,
so it follows drift, and the threshold grows with the run's own noise.
"""

import math
import statistics
from collections import deque
from dataclasses import dataclass

_BLOCK = 4
_FEWEST_BLOCKS, _MOST_BLOCKS = 6, 128
_TARGET = math.log(1.3)
# Steady steps pass the threshold about once in e**20 blocks.
_LOG_ODDS = 20
# However slow they are, fewer blocks than this are a blip.
_LASTING_BLOCKS = 5
_SMALLEST_LOSS_S = 1e-4


@dataclass(frozen=True)
class Slowdown:
    before_s: float
    now_s: float
    # How many steps the baseline has seen.
    baseline_steps: int


class SlowdownDetector:
    def __init__(self) -> None:
        self._block: list[float] = []
        self._history: deque[float] = deque(maxlen=_MOST_BLOCKS)
        # Blocks under suspicion stay out of the baseline until they are cleared.
        self._suspects: deque[float] = deque(maxlen=_MOST_BLOCKS)
        self.reset()

    def reset(self) -> None:
        """Take the present pace as the new normal."""
        self._history.clear()
        self._suspects.clear()
        self._seen = self._fitted_at = 0
        self._level = self._noise = self._evidence = 0.0

    def add(self, seconds: float) -> Slowdown | None:
        """Take one steady step. A slowdown is reported again and again until `reset`."""
        self._block.append(seconds)
        if len(self._block) < _BLOCK:
            return None
        value = math.log(max(sum(self._block) / _BLOCK, 1e-9))
        self._block.clear()
        self._suspects.append(value)
        if len(self._history) >= _FEWEST_BLOCKS:
            threshold = max(_LOG_ODDS * self._noise**2 / _TARGET, _TARGET)
            # Capped, so that one very long step is no more evidence than one slow block.
            gain = min(value - self._level, _TARGET + 2 * self._noise) - _TARGET / 2
            self._evidence = min(max(self._evidence + gain, 0.0), 2 * threshold)
            if self._evidence >= threshold and (slowdown := self._lasting()):
                return slowdown
        if not self._evidence or len(self._suspects) == _MOST_BLOCKS:
            self._learn()
        return None

    def _lasting(self) -> Slowdown | None:
        recent = list(self._suspects)[-_LASTING_BLOCKS:]
        if len(recent) < _LASTING_BLOCKS or min(recent) - self._level < _TARGET / 2 - self._noise:
            return None
        before, now = math.exp(self._level), math.exp(statistics.median(recent))
        if now / before < math.exp(_TARGET * 0.7) or now - before < _SMALLEST_LOSS_S:
            return None
        return Slowdown(before, now, self._seen * _BLOCK)

    def _learn(self) -> None:
        self._seen += len(self._suspects)
        self._history.extend(self._suspects)
        self._suspects.clear()
        count = len(self._history)
        if count < _FEWEST_BLOCKS or self._seen < self._fitted_at + count // 16:
            return
        self._fitted_at = self._seen
        values = list(self._history)
        self._level = statistics.median(values)
        # Noise that comes in waves shows in the means of longer runs more than in single blocks.
        runs = [sum(values[i : i + 4]) / 4 for i in range(0, count - 3, 2)]
        noise = max(self._spread(values), 2 * self._spread(runs))
        self._noise = noise * (1 + 1 / math.sqrt(count))

    def _spread(self, values: list[float]) -> float:
        """A standard deviation that outliers do not move."""
        return 1.4826 * statistics.median(abs(value - self._level) for value in values)
