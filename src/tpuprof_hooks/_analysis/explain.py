"""Builds the Summary of a capture."""

import statistics
from dataclasses import replace

import numpy as np

from tpuprof_hooks._analysis import totals
from tpuprof_hooks._analysis.activity import Timed
from tpuprof_hooks._analysis.findings import diagnose
from tpuprof_hooks._analysis.findings.loader import loader_source
from tpuprof_hooks._analysis.intervals import PS_PER_S, Intervals, joined
from tpuprof_hooks._analysis.profile import Profile
from tpuprof_hooks._analysis.timeline import Timeline
from tpuprof_hooks._model.observations import bare_summary
from tpuprof_hooks.errors import CaptureError
from tpuprof_hooks.summary import Interval, IntervalKind, Step, StepTime, Summary

# One mark can stand for many steps (steps_per_execution). A capture may claim this many steps
# more than it has recorded events, so that the work on a small file stays small.
_MOST_UNRECORDED_STEPS = 20_000
# A step lists its longest few intervals, so that the summary's size follows the steps' number.
_INTERVALS_PER_STEP = 4
_SHORTEST_WAIT_S = 1e-4
_SHORTEST_STALL_PS = 5_000_000_000


def explain(profile: Profile, session_id: str | None = None, host: str | None = None) -> Summary:
    """Summarize a capture. `session_id` and `host` are used if another tool made it."""
    timeline = Timeline(profile)
    _check_step_count(timeline)
    steps = _steps(timeline)
    op_totals = totals.op_totals(profile)
    ops = totals.ranked_ops(op_totals)
    scopes = totals.totals_by(op_totals, lambda op: op.scope)
    seen = profile.observations
    # The capture's span is that of its steps where steps were asked for, and else all of it.
    span = Intervals.of([profile.start], [profile.end])
    if steps and seen and seen.windowed:
        span = timeline.span
    durations = [step.duration_s for step in steps]
    return replace(
        bare_summary(seen) if seen else Summary(session_id=session_id, host=host),
        start_unix_ns=profile.unix_ns(span.start[0] if len(span) else profile.start),
        duration_s=span.seconds if len(span) else None,
        steps_inferred=timeline.steps.inferred,
        steps=steps,
        step_time_s=(
            StepTime(statistics.fmean(durations), statistics.median(durations), max(durations))
            if steps
            else None
        ),
        devices=totals.device_totals(profile, span),
        ops=ops,
        categories=totals.totals_by(op_totals, lambda op: op.category),
        scopes=scopes,
        findings=diagnose(timeline, ops, scopes),
    )


def _check_step_count(timeline: Timeline) -> None:
    profile, counts = timeline.profile, timeline.steps.counts
    if min(counts, default=1) < 1:
        raise CaptureError("its step marks are damaged")
    if (claimed := sum(counts)) <= _MOST_UNRECORDED_STEPS:
        return
    # Events at the same time count once, because gzip stores repeats at almost no cost.
    times = [timeline.edges, profile.host.calls.start, *(work.start for work in profile.devices)]
    distinct = 1 + np.count_nonzero(np.diff(np.sort(joined(times))))  # np.unique is far slower.
    if claimed > (limit := _MOST_UNRECORDED_STEPS + distinct):
        raise CaptureError(
            f"it claims {claimed:,} steps, but its events account for {limit:,} at most. "
            "Either its step marks are damaged, or it needs fewer steps or higher tracer levels"
        )


def _steps(timeline: Timeline) -> tuple[Step, ...]:
    counts = timeline.steps.counts
    parts = {name: values.tolist() for name, values in timeline.parts.items()}
    intervals = _intervals(timeline)
    edges = timeline.edges.tolist()
    steps = []
    for entry, (number, count) in enumerate(zip(timeline.steps.numbers, counts, strict=True)):
        length_ps = edges[entry + 1] - edges[entry]
        shares = {name: values[entry] / count for name, values in parts.items()}
        for offset in range(count):
            steps.append(
                Step(
                    number + offset,
                    timeline.profile.unix_ns(edges[entry] + length_ps * offset // count),
                    length_ps / count / PS_PER_S,
                    averaged_over=count,
                    intervals=() if offset else intervals.get(entry, ()),
                    **shares,
                )
            )
    return tuple(steps)


def _intervals(timeline: Timeline) -> dict[int, tuple[Interval, ...]]:
    """The longest waits, compiles and stalls that end in each entry, by the entry's index."""
    profile, host, edges = timeline.profile, timeline.host, timeline.edges
    if profile.origin_ns is None:
        return {}
    found: dict[int, list[Interval]] = {}

    def add(kind: IntervalKind, event: Timed) -> None:
        entry = int(np.searchsorted(edges, event.end)) - 1
        if 0 <= entry < len(timeline.steps):
            start = max(event.start, int(edges[entry]))
            start_ns, seconds = profile.unix_ns(start) or 0, (event.end - start) / PS_PER_S
            found.setdefault(entry, []).append(
                Interval(kind, start_ns, seconds, event.name, event.source)
            )

    waits = host.timed_input
    exposed = timeline.exposed(waits)
    exposed_s = exposed.seconds_before(waits.end) - exposed.seconds_before(waits.start)
    loader, _ = loader_source(timeline, exposed)
    for start, end in waits.where(exposed_s >= _SHORTEST_WAIT_S):
        add("input", Timed(start, end, source=loader))
    for event in host.compiles:
        add("compile", event)
    for event in host.collections:
        if event.end - event.start >= _SHORTEST_STALL_PS:
            add("stall", replace(event, name="gc"))
    for place, time in host.by_function(timeline.exposed(host.user)):
        for start, end in time.where(time.end - time.start >= _SHORTEST_STALL_PS):
            add("stall", Timed(start, end, place.callee, place.source))
    longest = {
        entry: sorted(intervals, key=lambda i: -i.duration_s)[:_INTERVALS_PER_STEP]
        for entry, intervals in found.items()
    }
    return {e: tuple(sorted(kept, key=lambda i: i.start_unix_ns)) for e, kept in longest.items()}
