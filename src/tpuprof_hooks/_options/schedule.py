"""Which steps to capture, as a pure function of the step."""

from dataclasses import dataclass
from typing import NamedTuple


class Window(NamedTuple):
    """The steps from `first` to `last`, both included."""

    first: int
    last: int

    def __str__(self) -> str:
        return (
            f"step {self.first}" if self.first == self.last else f"steps {self.first}-{self.last}"
        )


@dataclass(frozen=True)
class Schedule:
    """Sorted windows that do not overlap, all repeated every `every_steps` steps."""

    windows: tuple[Window, ...] = ()
    every_steps: int | None = None

    def next_window(self, step: int) -> Window | None:
        """The window that holds `step`, or else the first one after it.

        With (100, 110) every 1000 steps, that is (100, 110) up to step 110, and (1100, 1110)
        from step 111 to step 1110.
        """
        if not self.windows:
            return None
        shift = 0
        if self.every_steps and step > self.windows[-1].last:
            shift = -((self.windows[-1].last - step) // self.every_steps) * self.every_steps
        shifted = (Window(first + shift, last + shift) for first, last in self.windows)
        return next((window for window in shifted if window.last >= step), None)
