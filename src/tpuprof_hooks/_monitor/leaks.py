"""Turns readings of the job's memory into findings of leaks. It reads nothing itself."""

from collections.abc import Callable, Iterator
from typing import Generic, Literal, NamedTuple, TypeVar

from tpuprof_hooks._model.holdings import Holding, Holdings
from tpuprof_hooks._monitor.growth import (
    Growth,
    Reading,
    has_levelled,
    steady_growth,
    unbroken_growth,
)
from tpuprof_hooks._util import units
from tpuprof_hooks.summary import Finding, Source

T = TypeVar("T")

_MOST_READINGS, _MOST_LINES = 96, 3
# Less growth is not mentioned. An allocator's or the process's figure also drifts by itself.
_LEAST_ARRAY_BYTES, _LEAST_BYTES = 4e6, 32e6
_LEAST_ARRAYS = 20
# The most that the host keeps for each array, beside its data.
_BOOKKEEPING_BYTES = 4096
# A leak that leaves longer than this is no warning.
_SOON_S = 7 * 86400
_NOTHING = Holding(0, 0)

_DROP = (
    "Something keeps those arrays, such as a list of results. Keep only what you need, "
    "as Python numbers (float(x)), or keep a bounded number of them."
)
_DROP_TENSORS = "Look for a list or a cache that keeps tensors, and keep Python numbers instead."
_TRACE = (
    "Look for a list or a cache that grows in the loop, the loader or a callback. "
    "Two snapshots of Python's tracemalloc name the line."
)


class Room(NamedTuple):
    """The free bytes of the host, and of the fullest device if that has memory of its own."""

    host: int | None
    device: int | None
    is_on_cpu: bool


class Series(Generic[T]):
    """Readings that are spread over the whole run, however long it is."""

    def __init__(self) -> None:
        self.entries: list[tuple[int, float, T]] = []

    def add(self, steps: int, time: float, value: T) -> None:
        self.entries.append((steps, time, value))
        if len(self.entries) > _MOST_READINGS:
            times = [time for _, time, _ in self.entries]
            # The newest quarter stays, to show when growth has stopped.
            older = range(1, _MOST_READINGS * 3 // 4)
            del self.entries[min(older, key=lambda at: times[at + 1] - times[at - 1])]

    def last_rise(self: "Series[int] | Series[float]") -> float:
        return self.entries[-1][2] - self.entries[-2][2] if len(self.entries) > 1 else 0

    def growth(self, least: float, amount: Callable[[T], float]) -> Growth | None:
        return steady_growth(self.readings(amount), least)

    def readings(self, amount: Callable[[T], float]) -> list[Reading]:
        return [Reading(steps, time, amount(value)) for steps, time, value in self.entries]


class Leaks:
    def __init__(self) -> None:
        # What the live arrays hold, and how many there are, which can be read far more often.
        self.arrays, self.count = Series[Holdings](), Series[int]()
        self.device, self.host = Series[int](), Series[float]()

    def findings(self, read_room: Callable[[], Room]) -> tuple[Finding, ...]:
        lines = sorted(self._lines(_LEAST_ARRAY_BYTES, "bytes"), key=lambda e: -e[2].per_step)
        device, host = (each.growth(_LEAST_BYTES, float) for each in (self.device, self.host))
        if not (lines or device or host):
            return ()
        room, found = read_room(), []
        all_per_step = sum(growth.per_step for *_, growth in lines)
        for source, held, growth in lines[:_MOST_LINES]:
            free = room.host if room.is_on_cpu else room.device and room.device * held.devices
            made = f"Arrays made at {source}" if source else "Arrays"
            what = f"{made}, such as {held.shape}, pile up"
            share = growth.per_step / all_per_step
            found.append(_finding("device", what, growth, free, _DROP, source, held.shape, share))
        if device and not lines:
            what = "The device's memory in use grows"
            found.append(_finding("device", what, device, room.device, _DROP_TENSORS))
        # On a CPU, the arrays are in the host's memory too.
        explained = all_per_step if room.is_on_cpu else 0
        if host and host.per_step > 2 * explained:
            found.append(self._on_host(host, room))
        return tuple(found)

    def _on_host(self, host: Growth, room: Room) -> Finding:
        for source, held, count in self._lines(host.total / _BOOKKEEPING_BYTES, "arrays"):
            if source and count.per_step * _BOOKKEEPING_BYTES >= host.per_step:
                what = (
                    f"Small arrays made at {source}, such as {held.shape}, fill the host's memory"
                )
                return _finding("host", what, host, room.host, _DROP, source, held.shape)
        return _finding("host", "The host's memory in use grows", host, room.host, _TRACE)

    def _lines(self, least: float, field: str) -> Iterator[tuple[Source | None, Holding, Growth]]:
        """The lines whose arrays grow in bytes or in number."""
        if not self.arrays.entries or has_levelled(self.count.readings(float), _LEAST_ARRAYS):
            return
        for source, held in self.arrays.entries[-1][2].items():

            def amount(holdings: Holdings, source: Source | None = source) -> float:
                return float(getattr(holdings.get(source, _NOTHING), field))

            if getattr(held, field) >= least:
                growth = self.arrays.growth(least, amount)
                if not growth and self.count.growth(_LEAST_ARRAYS, float):
                    growth = unbroken_growth(self.arrays.readings(amount), least)
                if growth:
                    yield source, held, growth


def _finding(
    memory: Literal["device", "host"],
    what: str,
    growth: Growth,
    free_bytes: int | None,
    advice: str,
    source: Source | None = None,
    shape: str | None = None,
    share: float = 1.0,
) -> Finding:
    """`share` is its part of all the growth that fills the free bytes."""
    message = (
        f"{what}: {units.size(growth.per_step)} a step, "
        f"{units.size(growth.total)} in {units.counted(growth.steps, 'step')}."
    )
    steps_left = left_s = None
    if free_bytes is not None:
        left = free_bytes * share
        steps_left, left_s = round(left / growth.per_step), left / growth.per_s
        when = f"{units.counted(int(float(f'{steps_left:.2g}')), 'step')} ({units.span(left_s)})"
        given = "At this rate" if share == 1 else "With the other leaks"
        message += f" {given}, memory runs out in about {when}."
    details = {
        "memory": memory,
        "bytes_per_step": round(growth.per_step),
        "bytes": round(growth.total),
        "shape": shape,
        "free_bytes": free_bytes,
        "steps_left": steps_left,
        "time_left_s": left_s,
    }
    severity: Literal["warning", "info"] = "info" if (left_s or 0) > _SOON_S else "warning"
    return Finding("memory_leak", severity, message, advice, source=source, details=details)
