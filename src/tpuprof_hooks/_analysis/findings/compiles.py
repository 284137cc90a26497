"""Finds functions that are compiled again after the job has warmed up."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from tpuprof_hooks._analysis.activity import Timed, covered
from tpuprof_hooks._analysis.findings.thresholds import Thresholds
from tpuprof_hooks._analysis.host import program_key
from tpuprof_hooks._analysis.profile import Profile
from tpuprof_hooks._analysis.totals import op_totals, totals_by
from tpuprof_hooks.summary import Finding

_ADVICE = "Pad or bucket inputs to a few fixed shapes, and keep static arguments the same."
_NEW_FUNCTION_ADVICE = (
    "Its shapes are the same, so keep static arguments fixed and jit it once, outside the loop."
)


def recompilation(thresholds: Thresholds) -> Iterator[Finding]:
    timeline = thresholds.timeline
    profile = timeline.profile
    again = _compiled_again(thresholds)
    if not again:
        return
    lost = timeline.per_entry(timeline.exposed(covered(again) & thresholds.host.compile))
    time_of: Counter[str] = Counter()
    for event in again:
        time_of[event.name or "a function"] += event.end - event.start
    name = time_of.most_common(1)[0][0]
    its = [event for event in again if (event.name or "a function") == name]
    source = next((event.source for event in its if event.source), None)
    entries = np.searchsorted(timeline.steps.host_edges, [event.start for event in again], "right")
    # An eager op compiles once for each new shape, for example at the end of an epoch. So a
    # function other than the main one is reported only if it compiles in several steps.
    recurs = len(set(entries.tolist())) > 1
    if not (recurs or program_key(name) == _main_program(profile)) or not lost.any():
        return
    what = f"compiling {name} again"
    what += f" ({len(its)} times)" if len(its) > 1 else ""
    what += f", with {len(time_of) - 1} more" if len(time_of) > 1 else ""
    what += f", called from {source}" if source else ""
    change, same_shapes = _change(profile, program_key(name))
    what += f"; {change}" if change else ""
    advice = _NEW_FUNCTION_ADVICE if same_shapes else _ADVICE
    warning = thresholds.matters(lost)
    yield thresholds.finding("recompilation", lost, what, advice, source, warning=warning)


def _compiled_again(thresholds: Thresholds) -> list[Timed]:
    timeline = thresholds.timeline
    profile, steps = timeline.profile, timeline.steps
    seen = profile.observations
    warm_from = timeline.edges[0]
    if len(steps) and (not (seen and seen.steps) or steps.numbers[0] == seen.first_step):
        # A first step's outputs often differ from its inputs in type or placement, so that the
        # second compiles too.
        cold = any(event.start < steps.host_edges[1] for event in thresholds.host.compiles)
        warm_from = steps.host_edges[min(1 + cold, len(steps))]
    versions = Counter(program_key(program.name) for program in profile.programs.values())
    calls = profile.host.calls
    first_calls = np.unique(calls.function, return_index=True)
    first_return = {
        program_key(calls.functions[index]): int(calls.end[row])
        for index, row in zip(*first_calls, strict=True)
        if index >= 0
    }
    again, compiled = [], set()
    for event in sorted(thresholds.host.compiles, key=lambda event: event.start):
        key = program_key(event.name or "")
        known = event.repeated or key in compiled or versions[key] > 1
        known = known or first_return.get(key, event.end) <= event.start
        compiled.add(key)
        paused = thresholds.host.paused.contains(np.array([event.start]))[0]
        if known and warm_from <= event.start < timeline.edges[-1] and not paused and len(steps):
            again.append(event)
    return again


def _main_program(profile: Profile) -> str | None:
    """The key of the function that the loop spends most time calling or running."""
    programs = totals_by(op_totals(profile), lambda op: op.program or "?")
    key = program_key(programs[0].name) if programs else ""
    calls = profile.host.calls
    keys = [program_key(function) for function in calls.functions]
    if key in keys or not keys:
        return key
    # TensorFlow's programs are not named after their functions.
    named = calls.function >= 0
    return keys[int(np.bincount(calls.function[named]).argmax())]


def _change(profile: Profile, key: str) -> tuple[str | None, bool]:
    """The first argument that differs in a function's last two programs, and whether none does."""
    programs = [profile.programs[i] for i in sorted(profile.programs, key=int)]
    named = [p for p in programs if program_key(p.name) == key or f"inference_{key}_" in p.name]
    if len(named) < 2:
        return None, False
    before, after = named[-2].parameters(), named[-1].parameters()
    if len(before) != len(after):
        return None, False
    for (_, old), (name, new) in zip(before, after, strict=True):
        if old != new:
            return f"{name} changed from {old} to {new}", False
    return None, bool(before)
