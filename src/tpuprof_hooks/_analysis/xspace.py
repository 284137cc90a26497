"""Reads an XSpace: its planes, and each plane's events as one table."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from tpuprof_hooks._analysis.columns import ABSENT, decode
from tpuprof_hooks._analysis.intervals import Intervals, Ints, Mask, joined
from tpuprof_hooks._wire.xplane_pb2 import XEvent, XLine, XPlane, XSpace, XStat
from tpuprof_hooks.errors import CaptureError

HOST_PLANE = "/host:CPU"
_BATCH_EVENTS = 1 << 14
# Line timestamps above this are Unix times, not offsets from the start of the capture.
_UNIX_NS = 10**17

Progress = Callable[[float], None]


def parse_xspace(data: bytes) -> XSpace:
    if not data:
        raise CaptureError("the file is empty")
    try:
        space = XSpace.FromString(data)
    except (DecodeError, UnicodeDecodeError) as error:
        raise CaptureError(
            "it is cut short, or it is not a .xplane.pb capture or a summary"
        ) from error
    if not any(plane.name for plane in space.planes):
        raise CaptureError("it is not a .xplane.pb capture or a summary")
    return space


def stat_values(plane: XPlane, stats: Iterable[XStat]) -> dict[str, Any]:
    """Stats by name, with references resolved."""
    names = plane.stat_metadata
    values = {}
    for stat in stats:
        kind = stat.WhichOneof("value")
        if kind is None or stat.metadata_id not in names:
            continue
        value = getattr(stat, kind)
        if kind == "ref_value":
            value = names[value].name if value < 2**63 and value in names else ""
        values[names[stat.metadata_id].name] = value
    return values


def start_time_ns(space: XSpace) -> int | None:
    """The Unix time that line timestamps count from, if the capture says."""
    for plane in space.planes:
        if plane.name == "Task Environment":
            start = stat_values(plane, plane.stats).get("profile_start_time")
            return start if isinstance(start, int) and 0 < start < 2**63 else None
    return None


@dataclass(frozen=True)
class Events:
    """One row per event. Times are picoseconds from the start of the capture."""

    line: Ints  # Index into Plane.lines.
    position: Ints  # Index into that line's events.
    name: Ints  # Index into Plane.names.
    start: Ints
    end: Ints
    stats: dict[str, Ints]

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, rows: Ints | Mask) -> "Events":
        if rows.dtype == bool:
            rows = np.flatnonzero(rows)
        columns = (self.line, self.position, self.name, self.start, self.end)
        line, position, name, start, end = (column[rows] for column in columns)
        return Events(line, position, name, start, end, {k: v[rows] for k, v in self.stats.items()})

    def stat(self, name: str, rows: Ints | slice = slice(None)) -> Ints:
        """A stat's column, with ABSENT for the events that lack it."""
        return self.stats.get(name, np.broadcast_to(ABSENT, len(self)))[rows]

    def has(self, stat: str) -> Mask:
        return np.asarray(self.stat(stat) != ABSENT)

    def covered(self) -> Intervals:
        return Intervals.of(self.start, self.end)


class Plane:
    def __init__(self, proto: XPlane, origin_ns: int) -> None:
        self.proto = proto
        self.name = proto.name
        self.lines: Sequence[XLine] = list(proto.lines)
        self.stats = stat_values(proto, proto.stats)
        self._origin_ns = origin_ns
        self._ids = np.array(sorted(proto.event_metadata), np.int64)
        self.metadata = [proto.event_metadata[key] for key in self._ids.tolist()]
        self.names = [metadata.name for metadata in self.metadata]
        self._texts = {key: value.name for key, value in proto.stat_metadata.items()}
        self._stat_names = dict(self._texts)
        self._interned: dict[bytes, int] = {}

    def text(self, value: int) -> str | None:
        """The text that a value in a stat column stands for."""
        return self._texts.get(value)

    def named(self, test: Callable[[str], object]) -> Mask:
        """For each of `names`, whether it passes. Index the result with `Events.name`."""
        return np.array([bool(test(name)) for name in self.names], bool)

    def all_stats(self, line: int, position: int) -> dict[str, Any]:
        """Every stat of one event. Too slow for a whole table."""
        try:
            event = XEvent.FromString(self.lines[line].events[position])
        except DecodeError as error:
            raise CaptureError("an event is damaged") from error
        return stat_values(self.proto, event.stats)

    def events(
        self,
        stats: Iterable[str] = (),
        lines: Callable[[str], object] = lambda name: True,
        names: Callable[[str], object] = lambda name: True,
        progress: Progress | None = None,
    ) -> Events:
        """The events whose line and own name pass, with a column for each of `stats`."""
        stat_names = set(stats)
        wanted = {key: name for key, name in self._stat_names.items() if name in stat_names}
        kept_names = self.named(names)
        chosen = [index for index, line in enumerate(self.lines) if lines(line.name)]
        total = sum(len(self.lines[index].events) for index in chosen) if self.names else 0
        # np.empty touches no memory, so the rows that are filtered out cost nothing.
        table = np.empty((5, total), np.int64)
        columns: dict[str, Ints] = {}
        size = done = 0
        for index in chosen if total else ():
            line = self.lines[index]
            line_ps = (line.timestamp_ns - self._origin_ns) * 1000
            if line.events and abs(line_ps) >= 2**61:
                raise CaptureError("a line's timestamp is out of range")
            for first in range(0, len(line.events), _BATCH_EVENTS):
                raw = line.events[first : first + _BATCH_EVENTS]
                batch = decode(raw, wanted, self._intern)
                name = np.minimum(np.searchsorted(self._ids, batch.metadata_id), len(self._ids) - 1)
                rows = np.flatnonzero((self._ids[name] == batch.metadata_id) & kept_names[name])
                start = np.clip(batch.offset_ps[rows], -(2**60), 2**60) + line_ps
                end = start + np.clip(batch.duration_ps[rows], 0, 2**60)
                stop = size + len(rows)
                table[0, size:stop] = index
                table[1:, size:stop] = first + rows, name[rows], start, end
                for stat in sorted(batch.stats.keys() - columns.keys()):
                    columns[stat] = np.empty(total, np.int64)
                    columns[stat][:size] = ABSENT
                for stat, column in columns.items():
                    column[size:stop] = batch.stats[stat][rows] if stat in batch.stats else ABSENT
                size, done = stop, done + len(raw)
                if progress:
                    progress(done / total)
        columns = {stat: column[:size] for stat, column in columns.items()}
        line_of, position, name, start, end = table[:, :size]
        return Events(line_of, position, name, start, end, columns)

    def _intern(self, text: bytes) -> int:
        """An id for a stat's inline text. It is negative, so it cannot equal a reference's id."""
        if text not in self._interned:
            self._interned[text] = -1 - len(self._interned)
            self._texts[self._interned[text]] = text.decode(errors="replace")
        return self._interned[text]


class Space:
    """A capture, with all its planes on one clock."""

    def __init__(self, proto: XSpace) -> None:
        self.proto = proto
        stamps = joined(
            np.array([line.timestamp_ns for line in plane.lines if line.events], np.int64)
            for plane in proto.planes
        )
        origin_ns = int(stamps.min()) if len(stamps) and stamps.min() > _UNIX_NS else 0
        # The Unix time of picosecond 0. Old captures do not have it.
        self.start_unix_ns = origin_ns or start_time_ns(proto)
        self.planes = [Plane(plane, origin_ns) for plane in proto.planes]
        self.host = self.plane(HOST_PLANE)

    def plane(self, name: str) -> Plane:
        """The first plane with this name, or an empty one."""
        return next((plane for plane in self.planes if plane.name == name), Plane(XPlane(), 0))
