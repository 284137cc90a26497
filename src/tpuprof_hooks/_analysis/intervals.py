"""Sets of time, and arithmetic on them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tpuprof_hooks._analysis.arrays import Ints as Ints
from tpuprof_hooks._analysis.arrays import Mask as Mask
from tpuprof_hooks._analysis.arrays import chosen_rows, in_order, indexes_in, is_sorted, values_of

Floats = NDArray[np.float64]

PS_PER_S = 1e12


class Span(Protocol):
    @property
    def start(self) -> int: ...

    @property
    def end(self) -> int: ...


@dataclass(frozen=True, eq=False)
class Intervals:
    """Sorted intervals that do not touch, in picoseconds. Sets may share their arrays."""

    start: Ints
    end: Ints

    @staticmethod
    def of(start: ArrayLike = (), end: ArrayLike = ()) -> "Intervals":
        """The time that any of the given intervals covers."""
        starts, ends = np.asarray(start, np.int64), np.asarray(end, np.int64)
        real = chosen_rows(ends > starts)
        starts, ends = starts[real], ends[real]
        return Intervals._merged(in_order(starts), in_order(ends))

    @staticmethod
    def covering(events: Sequence[Span]) -> "Intervals":
        return Intervals.of([event.start for event in events], [event.end for event in events])

    @staticmethod
    def union(sets: Iterable["Intervals"]) -> "Intervals":
        parts = [part for part in sets if len(part)]
        if len(parts) == 1:
            return parts[0]
        starts, ends = joined(p.start for p in parts), joined(p.end for p in parts)
        starts.sort(kind="stable")
        ends.sort(kind="stable")
        return Intervals._merged(starts, ends)

    @staticmethod
    def _merged(starts: Ints, ends: Ints) -> "Intervals":
        """Each is sorted on its own: there is a gap wherever as many have ended as have begun."""
        is_gap = starts[1:] > ends[:-1]
        if is_gap.all():
            return Intervals(starts, ends)
        edges = np.flatnonzero(np.concatenate(([True], is_gap, [True])))
        return Intervals(starts[edges[:-1]], ends[edges[1:] - 1])

    def __or__(self, other: "Intervals") -> "Intervals":
        return Intervals.union((self, other))

    def __and__(self, other: "Intervals") -> "Intervals":
        if len(other) < len(self):  # The searches below are for each of our own intervals.
            return other & self
        if len(self) == 1 and self.start[0] <= other.start[0] and other.end[-1] <= self.end[0]:
            return other
        first = np.searchsorted(other.end, self.start, "right")
        counts = np.searchsorted(other.start, self.end, "left") - first
        # Each of ours takes a run of theirs, and cuts only the run's two ends.
        mine = np.flatnonzero(counts)
        counts = counts[mine]
        stops = np.cumsum(counts)
        theirs = np.repeat(first[mine] - (stops - counts), counts)
        theirs += np.arange(len(theirs))
        start, end = other.start.take(theirs), other.end.take(theirs)
        start[stops - counts] = np.maximum(start[stops - counts], self.start[mine])
        end[stops - 1] = np.minimum(end[stops - 1], self.end[mine])
        return Intervals(start, end)

    def __sub__(self, other: "Intervals") -> "Intervals":
        if not len(self):
            return self
        low, high = self.start[0], self.end[-1]
        near = slice(other.end.searchsorted(low, "right"), other.start.searchsorted(high))
        if near.start >= near.stop or (len(self) < len(other) and not self._meets(other)):
            return self
        start, end = np.append(low, other.end[near]), np.append(other.start[near], high)
        # There may be no gap before the first of them, or none after the last.
        real = slice(int(start[0] >= end[0]), len(start) - int(start[-1] >= end[-1]))
        return self & Intervals(start[real], end[real])

    def _meets(self, other: "Intervals") -> bool:
        first = other.end.searchsorted(self.start, "right")
        return bool(
            ((other.start.take(first, mode="clip") < self.end) & (first < len(other))).any()
        )

    def __len__(self) -> int:
        return len(self.start)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self.start.tolist(), self.end.tolist(), strict=True)

    @property
    def seconds(self) -> float:
        # The sums may wrap around, and their difference is right even so.
        return (int(self.end.sum()) - int(self.start.sum())) % 2**64 / PS_PER_S

    def where(self, keep: Mask) -> "Intervals":
        return self if keep.all() else Intervals(self.start[keep], self.end[keep])

    def contains(self, times: Ints) -> Mask:
        if len(self) < len(times) and is_sorted(times):  # Then fewer searches do.
            edges = np.searchsorted(times, np.column_stack((self.start, self.end)).ravel())
            is_inside = np.arange(len(edges) + 1) % 2 == 1
            return np.repeat(is_inside, np.diff(edges, prepend=0, append=len(times)))
        return np.asarray(
            np.searchsorted(self.start, times, "right") > np.searchsorted(self.end, times, "right")
        )

    def seconds_before(self, times: Ints) -> Floats:
        if not (len(self) and len(times)):
            return np.zeros(len(times))
        index = np.maximum(np.searchsorted(self.start, times, "right") - 1, 0)
        cuts = values_of(np.append(0, index))
        lengths = np.add.reduceat(self.end, cuts) - np.add.reduceat(self.start, cuts)
        before = (np.cumsum(lengths) - lengths)[cuts.searchsorted(index)]
        inside = np.clip(times, self.start[index], self.end[index]) - self.start[index]
        return np.asarray((before + inside) / PS_PER_S)

    def seconds_between(self, edges: Ints) -> Floats:
        """How much of the set lies between each edge and the next."""
        return np.diff(self.seconds_before(edges))

    def first_seconds(self, edges: Ints, seconds: Floats) -> "Intervals":
        """Between each edge and the next, the set's first so many seconds."""
        if not len(self):
            return self
        reached = np.cumsum(self.end - self.start)
        wanted = np.rint((self.seconds_before(edges[:-1]) + seconds) * PS_PER_S).astype(np.int64)
        row = np.minimum(np.searchsorted(reached, wanted), len(self) - 1)
        end = self.end[row] - (reached[row] - wanted)
        return self & Intervals.of(edges[:-1], np.minimum(end, edges[1:]))


def joined(arrays: Iterable[NDArray[Any]]) -> Ints:
    """Like np.concatenate, which refuses an empty list."""
    return np.concatenate([np.zeros(0, np.int64), *arrays])


def outermost(start: Ints, end: Ints) -> Ints:
    """The rows of one thread's events that lie inside no other, in order of time."""
    order = np.lexsort((-end, start))
    reach = np.maximum.accumulate(end[order])
    return np.asarray(order[np.append(True, reach[1:] > reach[:-1])[: len(order)]], np.int64)


def groups(keys: NDArray[Any]) -> Iterator[tuple[int, Ints]]:
    """Each distinct key, with the rows that have it in their own order."""
    order = np.argsort(keys, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        if len(rows):
            yield int(keys[rows[0]]), rows


def distinct_rows(*columns: Ints) -> tuple[Ints, Ints]:
    """One example row for each distinct combination of values, and each row's combination."""
    kinds = np.zeros(len(columns[0]), np.int64)
    count = 1
    for column in columns:
        if len(column) and (column != column[0]).any():
            values = values_of(column)
            kinds *= len(values)
            kinds += indexes_in(values, column)
            count *= len(values)
            if count > len(kinds):
                kinds = np.unique(kinds, return_inverse=True)[1]
                count = len(kinds)
    example = np.full(count, -1)
    example[kinds] = np.arange(len(kinds))
    used = example >= 0
    return example[used], (np.cumsum(used) - 1)[kinds]
