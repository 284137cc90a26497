"""Decodes serialised XEvents into NumPy columns.

A capture holds millions of events with about nine stats each. Visiting them as protobuf
objects takes most of an analysis, so a batch is decoded in lockstep instead: every event's
first field, then every event's second field, and so on.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tpuprof_hooks._analysis.intervals import Ints
from tpuprof_hooks.errors import CaptureError

# The value of a stat that an event does not have.
ABSENT = int(np.iinfo(np.int64).min)

# A tag is a field's number times 8, plus its wire type.
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_METADATA_ID, _OFFSET, _DURATION, _STAT = 0x08, 0x10, 0x18, 0x22
_DOUBLE, _UINT64, _INT64, _STRING, _REFERENCE = 0x11, 0x18, 0x20, 0x2A, 0x38
_LONGEST_VARINT = 10
# Real events have a few dozen fields at most. The limit bounds the work on a damaged file.
_MOST_FIELDS = 256

Bytes = np.ndarray[tuple[int, ...], np.dtype[np.uint8]]


@dataclass(frozen=True)
class Columns:
    metadata_id: Ints
    offset_ps: Ints
    duration_ps: Ints
    # Only the stats that some event has. A text is given as the id that `intern` gave it.
    stats: dict[str, Ints]


def decode(
    events: Sequence[bytes], wanted: Mapping[int, str], intern: Callable[[bytes], int]
) -> Columns:
    """Decode `events`, with the stats whose metadata ids are in `wanted`."""
    count = len(events)
    end = np.cumsum(np.fromiter(map(len, events), np.int64, count))
    at = np.concatenate(([0], end[:-1]))[:count]
    # The padding lets a damaged last event be read past its end before that is noticed.
    data = np.frombuffer(b"".join((*events, bytes(4 * _LONGEST_VARINT))), np.uint8)
    fields = {tag: np.zeros(count, np.int64) for tag in (_METADATA_ID, _OFFSET, _DURATION)}
    stats: dict[str, Ints] = {}
    rows = np.arange(count)
    for _ in range(_MOST_FIELDS):
        if (finished := at == end).any():
            rows, at, end = rows[~finished], at[~finished], end[~finished]
        if not len(rows):
            return Columns(fields[_METADATA_ID], fields[_OFFSET], fields[_DURATION], stats)
        tags, at = _varints(data, at)
        values, body = _varints(data, at)
        at = _field_ends(tags, at, body, values, end)
        is_stat = tags == _STAT
        if not is_stat.all():
            for tag, column in fields.items():
                found = tags == tag
                column[rows[found]] = values[found]
        if wanted and is_stat.any():
            stat_rows, stat_end = rows[is_stat], at[is_stat]
            ids, value_at = _stat_ids(data, body[is_stat], stat_end)
            for stat_id, name in wanted.items():
                hits = np.flatnonzero(ids == stat_id)
                if len(hits):
                    if name not in stats:
                        stats[name] = np.full(count, ABSENT)
                    read = _stat_values(data, value_at[hits], stat_end[hits], intern)
                    stats[name][stat_rows[hits]] = read
    raise CaptureError("an event has too many fields")


def _varints(data: Bytes, at: Ints) -> tuple[Ints, Ints]:
    """The varint at each position, and the position after it."""
    byte = data.take(at)
    values = (byte & 0x7F).astype(np.int64)
    after = at + 1
    rows = np.flatnonzero(byte > 0x7F)
    for index in range(1, _LONGEST_VARINT):
        if not len(rows):
            break
        # A slice is several times faster than an index, and often every value goes on.
        longer = slice(None) if len(rows) == len(at) else rows
        byte = data.take(after[longer])
        values[longer] |= (byte & 0x7F).astype(np.int64) << 7 * index
        after[longer] += 1
        rows = rows[byte > 0x7F]
    return values, after


def _field_ends(tags: Ints, after_tag: Ints, after_varint: Ints, varints: Ints, end: Ints) -> Ints:
    wire = tags & 7
    ends = after_varint + varints * (wire == _SIZED)
    if ((wire != _VARINT) & (wire != _SIZED)).any():
        fixed = [wire == _FIXED64, wire == _FIXED32, (wire == _VARINT) | (wire == _SIZED)]
        ends = np.select(fixed, [after_tag + 8, after_tag + 4, ends], -1)
    if ((ends <= after_tag) | (ends > end)).any():
        raise CaptureError("an event is damaged")
    return np.asarray(ends)


def _stat_ids(data: Bytes, start: Ints, end: Ints) -> tuple[Ints, Ints]:
    """Each stat's metadata id and where its value begins. An id of 0 is not written."""
    ids, after = _varints(data, start + 1)
    written = (data.take(start) == _METADATA_ID) & (start < end)
    return ids * written, np.where(written, after, start)


def _stat_values(data: Bytes, at: Ints, end: Ints, intern: Callable[[bytes], int]) -> Ints:
    tags = np.where(at < end, data.take(at), 0)
    varints, body = _varints(data, at + 1)
    values = np.where((tags == _UINT64) | (tags == _INT64) | (tags == _REFERENCE), varints, ABSENT)
    for row in np.flatnonzero(tags == _STRING).tolist():
        values[row] = intern(data[body[row] : end[row]].tobytes())
    if len(rows := np.flatnonzero(tags == _DOUBLE)):
        doubles = data[at[rows, None] + np.arange(1, 9)].view("<f8").ravel()
        fits = np.abs(doubles) < 2.0**62
        values[rows[fits]] = doubles[fits]
    return values
