"""Finds the ways in which the training thread keeps the devices waiting."""

from collections.abc import Iterator

import numpy as np

from tpuprof_hooks._analysis.activity import covered
from tpuprof_hooks._analysis.findings.thresholds import Thresholds
from tpuprof_hooks._analysis.intervals import Intervals
from tpuprof_hooks._model.observations import Place
from tpuprof_hooks._util import units
from tpuprof_hooks.summary import Finding

_MANY_CALLS = 12
# Collections are timed exactly, so a busy machine cannot fake a short one.
_GC_BURST_S = 0.005
_LONG_COLLECTION_S = 0.5


def host_sync(thresholds: Thresholds) -> Iterator[Finding]:
    timeline, host = thresholds.timeline, thresholds.host
    waits = (host.sync - host.paused).seconds_between(timeline.steps.host_edges)
    blocked = waits >= np.maximum(0.1 * timeline.per_entry(timeline.busy), 1e-4)
    if blocked.sum() < max(2, len(waits) / 2):
        return
    # Without the wait, the host could have overlapped that much of its own work with the device's.
    # The queue would even the steps out, so a step with a short wait gains the mean wait.
    idle = timeline.per_entry(timeline.exposed(timeline.span - host.paused - host.compile))
    lost = np.minimum(np.where(blocked, np.maximum(waits, waits.mean()), waits), idle)
    place = next(iter(host.places_in(host.sync)), Place("sync"))
    source = place.source
    advice = "Read device values every few steps only, or one step late."
    seen = timeline.profile.observations
    if seen and (callback := seen.hints.batch_end_callback) and (place.in_loop or not source):
        source = seen.hints.batch_end_hook or source
        advice = (
            f"Keras fetches the logs after every batch because {callback} has a batch-end hook. "
            "If that hook leaves the model alone, set async_safe = True on the callback."
        )
    waited = units.duration(float(waits.sum()) / thresholds.step_count)
    what = f"lost because the loop blocks on a device value{f' in {source}' if source else ''}"
    what += f" for {waited} per step, so host and device take turns"
    warning = thresholds.matters(lost)
    yield thresholds.finding("host_sync", lost, what, advice, source, warning=warning)


def host_stall(thresholds: Thresholds) -> Iterator[Finding]:
    host = thresholds.host
    if not len(thresholds.timeline.steps):
        return  # Without steps there is no loop to hold up.
    advice = "Do it less often, or move it to a background thread."
    for place, time in host.by_function(thresholds.timeline.exposed(host.user)):
        if thresholds.matters(lost := thresholds.lost(time)):
            what = f"in {place.source or place.callee or 'host code'}"
            if place.source and place.callee:
                what += f", which calls {place.callee},"
            what += " while the device had nothing to do"
            yield thresholds.finding("host_stall", lost, what, advice, place.source)
    unknown = host.unknown - Intervals.union(thresholds.timeline.transfers.values())
    if not host.sampled and thresholds.matters(lost := thresholds.lost(unknown), share=0.25):
        what = "in host code that this capture does not show, while the device had nothing to do"
        advice = "It may be a loader or a checkpoint. Capture with tpuprof_hooks to see the line."
        yield thresholds.finding("host_stall", lost, what, advice)


def gc_pause(thresholds: Thresholds) -> Iterator[Finding]:
    timeline, host = thresholds.timeline, thresholds.host
    lost = timeline.per_entry(timeline.exposed(host.gc))
    if not thresholds.matters(lost, burst_s=_GC_BURST_S):
        return
    longest = max(host.collections, key=lambda event: event.end - event.start)
    # Any program has a full collection now and then. One that falls in the window says
    # nothing about the other steps.
    alone = covered([longest])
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
    yield thresholds.finding("gc_pause", lost, what, advice, source, warning=warning)


def dispatch_bound(thresholds: Thresholds) -> Iterator[Finding]:
    timeline, host = thresholds.timeline, thresholds.host
    calls = host.call_counts(timeline.profile.host.calls.start, timeline.steps.host_edges)
    usual = int(np.median(calls))
    # Launching the ops of an eager call is part of its cost, so queued time counts here.
    time = host.dispatch - timeline.busy
    lost = timeline.per_entry(time)
    device_s = timeline.per_entry(timeline.busy - host.paused).sum()
    if usual < _MANY_CALLS or lost.sum() < device_s / 3 or thresholds.share(lost) < 0.05:
        return
    source = host.source_in(time)
    what = f"dispatching {usual:,} small calls one by one"
    what += f", most of all in {source}" if source else ""
    advice = "Put the whole step under jax.jit or tf.function; in Keras, turn run_eagerly off."
    warning = bool(len(timeline.steps))
    yield thresholds.finding("dispatch_bound", lost, what, advice, source, warning=warning)
