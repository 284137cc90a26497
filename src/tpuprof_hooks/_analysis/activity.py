"""Divides the training thread's time by what it was doing.

Timed events give the exact intervals. Stack samples divide the rest, and name the code.
"""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from tpuprof_hooks._analysis.host import program_key
from tpuprof_hooks._analysis.intervals import Intervals, Ints, groups
from tpuprof_hooks._analysis.profile import Profile
from tpuprof_hooks._model.observations import Place, Samples
from tpuprof_hooks.summary import Source

# Shorter gaps between two calls are the cost of making the calls.
_SHORTEST_GAP_PS = 500_000_000
_SAMPLE_DELAY_PS = 3_000_000_000


@dataclass(frozen=True)
class Timed:
    """A HostEvent on the capture's clock, in picoseconds."""

    start: int
    end: int
    name: str | None = None
    source: Source | None = None
    repeated: bool = False


def covered(events: list[Timed]) -> Intervals:
    return Intervals.of([event.start for event in events], [event.end for event in events])


class HostActivity:
    """The sets `paused`, `gc`, `compile`, `input`, `sync`, `user` and `dispatch` are disjoint."""

    def __init__(self, profile: Profile, busy: Intervals) -> None:
        seen, ps = profile.observations, profile.ps
        events = seen.events if seen else ()
        samples = seen.samples if seen else Samples()
        self._places = samples.places
        pairs = [
            (ps(time), index)
            for time, index in zip(samples.times_ns, samples.indices, strict=False)
            if 0 <= index < len(samples.places)
        ]
        self._times, self._indices = np.array(sorted(pairs), np.int64).reshape(-1, 2).T

        def timed(kind: str) -> list[Timed]:
            return [
                Timed(ps(e.start_ns), ps(max(e.start_ns, e.end_ns)), e.name, e.source, e.repeated)
                for e in events
                if e.kind == kind
            ]

        self.pauses = timed("pause")
        self.collections = [replace(c, source=self.collector([c])) for c in timed("gc")]
        self.compiles = timed("compile")
        waits = covered(timed("input"))
        if seen is None or seen.framework != "jax":
            # TensorFlow tells us that it traced again, but only its profiler has the duration.
            again = {program_key(c.name or "") for c in self.compiles if c.repeated}
            self.compiles = []
            for c in profile.host.compiles:
                source = self.source_in(Intervals.of([c.start], [c.end]))
                repeated = program_key(c.name or "") in again
                self.compiles.append(Timed(c.start, c.end, c.name, source, repeated))
            waits |= profile.host.input_waits()
        calls = profile.host.calls
        rest = Intervals.of([profile.start], [profile.end])

        def claim(wanted: Intervals) -> Intervals:
            nonlocal rest
            claimed, rest = rest & wanted, rest - wanted
            return claimed

        self.paused = claim(covered(self.pauses))
        self.gc = claim(covered(self.collections))
        self.compile = claim(covered(self.compiles))
        self.input = self.timed_input = claim(waits)
        syncs = claim(profile.host.syncs())
        self.dispatch = claim(Intervals.of(calls.start, calls.end))
        self._by_place = self._assign_to_samples(rest)

        def sampled(activity: str) -> Intervals:
            owned = self._by_place.items()
            return Intervals.union(time for place, time in owned if place.activity == activity)

        self.input |= claim(sampled("input"))
        self.compile |= claim(sampled("compile"))
        syncs |= claim(sampled("sync"))
        # A read that goes on after the device is done is a copy, and holds the loop up itself.
        self.sync = syncs & busy
        self.user = claim(sampled("user")) | (syncs - busy)
        self.dispatch |= rest.where(rest.end - rest.start < _SHORTEST_GAP_PS) | sampled("framework")
        # Without samples, nobody knows what the longer gaps are.
        self.unknown = rest - self.dispatch
        self.sampled = bool(len(self._times))
        self.sees_input = seen is not None or bool(len(waits))

    def _assign_to_samples(self, gaps: Intervals) -> dict[Place, Intervals]:
        """Give each sample the time since the one before, because it may wait for the GIL."""
        gaps = gaps.where(gaps.end - gaps.start >= _SHORTEST_GAP_PS)
        inside = gaps.contains(self._times)
        times, indices = self._times[inside], self._indices[inside]
        if not len(times):
            return {}
        gap = np.searchsorted(gaps.start, times, "right") - 1
        start = np.where(gap == np.roll(gap, 1), np.roll(times, 1), gaps.start[gap])
        start[0] = gaps.start[gap[0]]
        end = np.append(start[1:], gaps.end[gap[-1]])
        return {
            self._places[index]: Intervals.of(start[rows], end[rows]) & gaps
            for index, rows in groups(indices)
        }

    def by_function(self, time: Intervals) -> list[tuple[Place, Intervals]]:
        """Sampled `time` by the user's function that held it, each with its busiest line."""
        parts: dict[object, list[tuple[Place, Intervals]]] = {}
        for place, owned in self._by_place.items():
            if len(part := owned & time):
                source = place.source
                # In the loop's own function, each line is reported separately.
                key = source and (source.file, source.function, place.in_loop and source.line)
                parts.setdefault(key, []).append((place, part))
        return [
            (max(lines, key=lambda line: line[1].seconds)[0], Intervals.union(t for _, t in lines))
            for lines in parts.values()
        ]

    def places_in(self, time: Intervals) -> list[Place]:
        """The places of the samples taken during `time`, the most frequent first."""
        if not len(time):
            return []
        near = slice(*np.searchsorted(self._times, (time.start[0], time.end[-1])))
        counts = Counter(self._indices[near][time.contains(self._times[near])].tolist())
        return [self._places[index] for index, _ in counts.most_common()]

    def source_in(self, time: Intervals) -> Source | None:
        return next((place.source for place in self.places_in(time) if place.source), None)

    def collector(self, collections: list[Timed]) -> Source | None:
        """The line that caused these collections.

        The sampler waits for the GIL during a collection and then sees that line. A late
        sample sees the loader or the loop instead, so other places are preferred.
        """
        ends = [event.end + _SAMPLE_DELAY_PS for event in collections]
        places = self.places_in(Intervals.of([event.start for event in collections], ends))
        own = [place for place in places if not place.in_loop and place.activity != "input"]
        return next((place.source for place in (*own, *places) if place.source), None)

    def call_counts(self, starts: Ints, edges: Ints) -> Ints:
        """How many calls the loop itself made between each edge and the next."""
        own = starts[~(self.input | self.paused).contains(starts)]
        return np.diff(np.searchsorted(own, edges))
