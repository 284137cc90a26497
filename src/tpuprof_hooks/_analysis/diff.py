"""What changed between two captures, per step."""

import re
from collections import defaultdict
from dataclasses import dataclass

from tpuprof_hooks.errors import CaptureError
from tpuprof_hooks.summary import FORMAT_VERSION, STEP_PARTS, Finding, Summary


@dataclass(frozen=True)
class Change:
    """Seconds per step. A side that was not measured is None, and then so is the change."""

    name: str
    before_s: float | None
    after_s: float | None
    change_s: float | None
    scope: str | None = None


@dataclass(frozen=True)
class Diff:
    format_version: int
    step_time_s: Change
    change_percent: float
    # Each of these by the size of its change.
    parts: tuple[Change, ...]
    scopes: tuple[Change, ...]
    ops: tuple[Change, ...]
    new_findings: tuple[Finding, ...]
    gone_findings: tuple[Finding, ...]


def diff(before: Summary, after: Summary) -> Diff:
    old, new = _step_s(before, "first"), _step_s(after, "second")
    parts = [
        _change(part, before.mean_part_s(part), after.mean_part_s(part)) for part in STEP_PARTS
    ]
    return Diff(
        FORMAT_VERSION,
        _change("step", old, new),
        100 * (new - old) / old,
        _by_size(parts),
        _changes(_scopes(before), _scopes(after)),
        _changes(_ops(before), _ops(after)),
        _only_in(after, before),
        _only_in(before, after),
    )


def _step_s(summary: Summary, side: str) -> float:
    if summary.steps and summary.step_time_s and summary.step_time_s.mean > 0:
        return summary.step_time_s.mean
    raise CaptureError(f"the {side} capture has no steps, so there is no step time to compare")


_Key = tuple[str, str | None, str]
_Times = dict[_Key, float] | None


def _change(name: str, old: float | None, new: float | None, scope: str | None = None) -> Change:
    return Change(name, old, new, None if old is None or new is None else new - old, scope)


def _by_size(changes: list[Change]) -> tuple[Change, ...]:
    return tuple(sorted(changes, key=lambda change: (-abs(change.change_s or 0), change.name)))


def _changes(old: _Times, new: _Times) -> tuple[Change, ...]:
    """An op that a capture with ops does not have took no time there."""

    def seconds(times: _Times, key: _Key) -> float | None:
        return None if times is None else times.get(key, 0.0)

    keys = {**(old or {}), **(new or {})}
    return _by_size([_change(key[0], seconds(old, key), seconds(new, key), key[1]) for key in keys])


def _per_step(summary: Summary) -> float:
    """What turns a capture's op time into a step's. A capture can hold more than its steps."""
    in_steps = sum(
        s.duration_s if s.device_s is None else s.device_s + (s.collective_s or 0)
        for s in summary.steps
    )
    busy = max((device.busy_s or 0 for device in summary.devices), default=0)
    return (min(in_steps / busy, 1.0) if busy else 1.0) / len(summary.steps)


def _ops(summary: Summary) -> _Times:
    times: dict[_Key, float] = defaultdict(float)
    factor = _per_step(summary)
    for op in summary.ops:
        # TensorFlow numbers its programs anew in each run.
        times[op.name, op.scope, re.sub(r"\d+", "", op.program or "")] += op.self_time_s * factor
    return times or None


def _scopes(summary: Summary) -> _Times:
    factor = _per_step(summary)
    times: dict[_Key, float] = {(s.name, None, ""): s.self_time_s * factor for s in summary.scopes}
    return times if summary.ops else None


def _only_in(summary: Summary, other: Summary) -> tuple[Finding, ...]:
    kinds = {finding.kind for finding in other.findings if finding.severity == "warning"}
    return tuple(f for f in summary.findings if f.severity == "warning" and f.kind not in kinds)
