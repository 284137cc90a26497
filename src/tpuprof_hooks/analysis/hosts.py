"""Compares the hosts of one capture.

In a synchronous job every host has the same step time. The straggler is the host that does
not wait in collectives while the others do.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from tpuprof_hooks import units
from tpuprof_hooks.analysis.findings import by_cost
from tpuprof_hooks.analysis.intervals import Floats
from tpuprof_hooks.observations import incomplete
from tpuprof_hooks.summary import STEP_PARTS, Finding, JobSummary, Summary

_SHARE = 0.15
_STEADY_S = 0.002
_BURST_S = 0.045
_MOST_NAMED = 3
_MOST_RANKS = 1 << 20
_HOST_CAUSES = ("input_bound", "recompilation", "host_stall", "gc_pause", "dispatch_bound")
_MISSING_ADVICE = "See that host's log. Findings here cover the other hosts only."


def compare(hosts: Sequence[Summary], problems: Sequence[str] = ()) -> JobSummary:
    """`problems` are sentences about hosts that gave no summary."""
    ordered = sorted(hosts, key=lambda host: (host.rank is None, host.rank, host.host or ""))
    findings = [*_stragglers(ordered), *(incomplete(text, _MISSING_ADVICE) for text in problems)]
    if missing := missing_ranks(ordered):
        message = f"There is no capture from {units.numbered('rank', missing)}."
        findings.append(incomplete(message, _MISSING_ADVICE))
    return JobSummary(hosts=tuple(ordered), findings=by_cost(findings))


def missing_ranks(hosts: Sequence[Summary]) -> list[int]:
    count = min(max(host.process_count or 0 for host in hosts), _MOST_RANKS)
    wanted = hosts[0].ranks
    expected = range(count) if wanted is None else [rank for rank in wanted if rank < count]
    return sorted(set(expected) - {host.rank for host in hosts})


def host_name(host: Summary) -> str:
    return (
        f"rank {host.rank}"
        if (host.process_count or 2) > 1 and host.rank is not None
        else str(host.host)
    )


def _stragglers(everyone: list[Summary]) -> Iterator[Finding]:
    hosts = [host for host in everyone if host.mean_part_s("collective_s") is not None]
    steps = [{step.number: step for step in host.steps} for host in hosts]
    numbers = sorted(set.intersection(*map(set, steps))) if len(hosts) > 1 else []
    # Hosts reach a window at different times, and the first collective makes up for that.
    numbers = numbers[1:] if len(numbers) > 2 else numbers
    if not numbers:
        return
    waits = np.array([[of_host[n].collective_s for n in numbers] for of_host in steps], float)
    step_s = np.median([[of_host[n].duration_s for n in numbers] for of_host in steps], axis=0)
    behind = np.quantile(waits, 0.75, axis=0, method="higher") - waits
    for index in np.argsort(-behind.sum(axis=1), kind="stable")[:_MOST_NAMED].tolist():
        host, late = hosts[index], behind[index]
        cause = next(
            (f for f in host.findings if f.severity == "warning" and f.kind in _HOST_CAUSES), None
        )
        steady = np.quantile(late, 0.25) >= max(_STEADY_S, _SHARE / 2 * np.median(step_s))
        # Any host is late now and then. It counts when the host's own capture shows why.
        bursts = cause is not None and late[late >= _BURST_S / 3].sum() >= _BURST_S
        if (steady or bursts) and late.sum() >= _SHARE * step_s.sum():
            yield _finding(host, hosts, cause, late, numbers)


def _finding(
    host: Summary, hosts: list[Summary], cause: Finding | None, late: Floats, numbers: list[int]
) -> Finding:
    per_step = units.duration(float(late.mean()))
    message = f"The other hosts wait {per_step} per step for {host_name(host)}. "
    if cause:
        message += f"Its cause is {cause.kind}: {cause.message}"
    else:
        extra = {
            label: (host.mean_part_s(part) or 0)
            - float(
                np.median([other.mean_part_s(part) or 0 for other in hosts if other is not host])
            )
            for part, label in STEP_PARTS.items()
        }
        label = max(extra, key=extra.__getitem__)
        message += f"It has {units.duration(extra[label])} more {label} time per step than they do."
    advice = cause.advice if cause else "Check that machine's load and its share of the work."
    affected = tuple(n for n, s in zip(numbers, late, strict=True) if s >= 0.25 * late.mean())
    source = cause.source if cause else None
    return Finding(
        "straggler", "warning", message, advice, affected, float(late.sum()), source, host.rank
    )
