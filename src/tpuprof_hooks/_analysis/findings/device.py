"""Findings about the devices' own work, and about what is missing from a capture."""

from collections.abc import Iterator, Sequence

from tpuprof_hooks._analysis.findings.thresholds import Thresholds
from tpuprof_hooks._analysis.profile import Profile
from tpuprof_hooks._analysis.totals import op_totals
from tpuprof_hooks._model.observations import incomplete, shortcomings
from tpuprof_hooks._util import units
from tpuprof_hooks.summary import Finding, Op, Total

_COLLECTIVE_SHARE = 0.20
_DOMINANT_SHARE = 0.50


def collective_bound(thresholds: Thresholds) -> Iterator[Finding]:
    lost = thresholds.timeline.parts["collective_s"]
    if thresholds.share(lost) < _COLLECTIVE_SHARE or not thresholds.matters(lost):
        return
    collectives = (
        total for total in op_totals(thresholds.timeline.profile) if total.info.is_collective
    )
    slowest = max(collectives, key=lambda total: total.self_time_s).info
    what = f"in collectives that no compute hides, most of all {slowest.name[:80]}"
    what += f" from {slowest.source}" if slowest.source else ""
    advice = (
        "Summarize the whole folder to look for a straggler. "
        "If there is none, use a larger batch per device, or shard less."
    )
    yield thresholds.finding("collective_bound", lost, what, advice, slowest.source)


def dominant_op(ops: Sequence[Op], scopes: Sequence[Total]) -> Iterator[Finding]:
    total = sum(op.self_time_s for op in ops)
    if not total:
        return
    top = ops[0]
    if top.self_time_s >= _DOMINANT_SHARE * total:
        name, seconds = top.name[:80] + (f" in {top.scope}" if top.scope else ""), top.self_time_s
    elif len(scopes) > 1 and scopes[0].self_time_s >= _DOMINANT_SHARE * total:
        name, seconds = f"The scope {scopes[0].name}", scopes[0].self_time_s
        top = next((op for op in ops if op.scope == scopes[0].name), top)
    else:
        return
    message = f"{name} takes {seconds / total:.0%} of the op time ({units.duration(seconds)})"
    message += f", from {top.source}." if top.source else "."
    yield Finding("dominant_op", "info", message, "Optimise this first.", source=top.source)


def incomplete_capture(profile: Profile, steps_problem: str | None) -> Iterator[Finding]:
    if seen := profile.observations:
        yield from shortcomings(seen, steps_problem)
    proto = profile.space.proto
    reports = [*proto.errors, *(w for w in proto.warnings if "drop" in w or "limit" in w)]
    if reports:
        yield incomplete(f"The profiler reported: {reports[0][:300].rstrip('.')}.")
    for plane in profile.space.planes:
        if "Trace Buffers Dropped" in plane.names or plane.stats.get("dropped_traces"):
            yield incomplete(f"{plane.name} dropped events, so its figures are too low.")
            break
    if profile.devices:
        return
    level = "device_tracer_level" if profile.accelerator_missing else "host_tracer_level"
    if seen and getattr(seen, level) == 0:
        message = f"No ops were recorded, because {level} is 0."
        yield Finding("incomplete_capture", "info", message, "Raise it to see the device's work.")
    elif profile.accelerator_missing:
        yield incomplete(
            "The accelerator recorded nothing, so its busy time is unknown.",
            "Check that CUPTI or the TPU runtime matches the framework, "
            "and that no other profiler is attached.",
        )
    elif len(profile.host.calls.start) and (not seen or seen.host_tracer_level < 2):
        yield incomplete(
            "Functions were called but no op was recorded, so step times may be of dispatch only.",
            "Record with host_tracer_level=2.",
        )
    else:
        message = "No op ran while recording."
        yield Finding("incomplete_capture", "info", message, "Capture while the job is training.")
