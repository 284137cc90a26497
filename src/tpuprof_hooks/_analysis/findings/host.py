"""Finds the job's own Python code, and its garbage, keeping the devices waiting."""

from collections.abc import Iterator

from tpuprof_hooks import _libraries
from tpuprof_hooks._analysis.findings import crowding
from tpuprof_hooks._analysis.findings.thresholds import Thresholds, named
from tpuprof_hooks._analysis.intervals import Intervals
from tpuprof_hooks._analysis.samples import function_of, grouped
from tpuprof_hooks._model.observations import Place
from tpuprof_hooks.summary import Finding

# Collections are timed exactly, so a busy machine cannot fake a short one.
_GC_BURST_S = 0.005
_LONG_COLLECTION_S = 0.5


def host_stall(thresholds: Thresholds) -> Iterator[Finding]:
    timeline, host = thresholds.timeline, thresholds.host
    is_loop = bool(len(timeline.steps))  # Without one, there may be nothing to hold up.
    # A task may be spread over functions that are each too small to mention.
    for key in (function_of, lambda place: place.task or function_of(place)):
        left = thresholds.unclaimed(timeline.exposed(host.user))
        for place, time in grouped(host.owners, left, key):
            lost = thresholds.lost(time)
            if not ((matters := thresholds.matters(lost)) or thresholds.has_burst(lost)):
                continue
            own = Intervals.union(t for p, t in host.owners.items() if key(p) == key(place))
            slowed = crowding.measured(timeline, own & host.user)
            # The ops that it slowed may be earlier steps', but they are part of each stall's cost.
            if not (matters or thresholds.matters(lost * (1 + slowed.sum() / lost.sum()))):
                continue
            idiom = _libraries.idiom(place.idiom)
            what = f"with the device idle, in {named(place)}"
            what += f": {idiom.reason}" if idiom.reason else ""
            thresholds.claim(time)
            advice = idiom.advice or _stall_advice(place)
            crowded = slowed if slowed.any() else crowding.estimated(timeline, own & host.user)
            yield thresholds.finding(
                "host_stall", lost, what, advice, place.source, warning=is_loop, crowded=crowded
            )
    unknown = thresholds.unclaimed(timeline.exposed(host.unknown))
    if (
        is_loop
        and not host.sampled
        and thresholds.matters(lost := thresholds.lost(unknown), share=0.25)
    ):
        what = "in host code that this capture does not show, while the device had nothing to do"
        advice = "It may be a loader or a checkpoint. Capture with tpuprof_hooks to see the line."
        thresholds.claim(unknown)
        yield thresholds.finding("host_stall", lost, what, advice)


def _stall_advice(place: Place) -> str:
    if place.waits_for_thread:
        return "It waits for another thread or process: collect the result later, or less often."
    return "Make it cheaper or do it less often; if it mostly waits, do it on a background thread."


def gc_pause(thresholds: Thresholds) -> Iterator[Finding]:
    timeline, host = thresholds.timeline, thresholds.host
    time = thresholds.unclaimed(timeline.exposed(host.gc))
    lost = timeline.per_entry(time)
    if not thresholds.matters(lost, burst_s=_GC_BURST_S):
        return
    longest = max(host.collections, key=lambda event: event.end - event.start)
    # Any program has a full collection now and then. One that falls in the window says
    # nothing about the other steps.
    alone = Intervals.covering([longest])
    others = timeline.per_entry(timeline.exposed(host.gc - alone))
    warning = (
        longest.repeated
        or alone.seconds >= _LONG_COLLECTION_S
        or thresholds.matters(others, share=0.05, burst_s=_GC_BURST_S)
    )
    long = (longest.end - longest.start) // 4
    source = host.collector([c for c in host.collections if c.end - c.start >= long])
    what = "in Python's garbage collector"
    if longest.repeated:
        what += f", called from {source}" if source else ""
        advice = "Call gc.collect() less often."
    else:
        what += f", set off by allocations in {source}" if source else ""
        advice = "Call gc.freeze() after set-up, or make fewer objects per step."
    thresholds.claim(time)
    yield thresholds.finding("gc_pause", lost, what, advice, source, warning=warning)
