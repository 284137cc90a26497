"""The tables of a report, as plain text cells. The terminal and the page both draw these."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpuprof_hooks._analysis.diff import Change, Diff
from tpuprof_hooks._analysis.hosts import host_name
from tpuprof_hooks._report.brief import headline
from tpuprof_hooks._util import units
from tpuprof_hooks.summary import STEP_PARTS, Finding, JobSummary, Summary, Total

if TYPE_CHECKING:
    from tpuprof_hooks.client import Status

UNKNOWN = "n/a"
MOST_HOSTS = 32


@dataclass(frozen=True)
class Table:
    title: str
    # A header that ends in ">" is for a column of figures.
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]


def _time(seconds: float | None) -> str:
    return UNKNOWN if seconds is None else units.duration(seconds)


def _percent(share: float | None) -> str:
    if share is None:
        return UNKNOWN
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def verdict(report: Summary | JobSummary) -> str:
    if isinstance(report, Summary):
        return headline(report)
    typical = sorted(
        report.hosts, key=lambda host: host.step_time_s.mean if host.step_time_s else 0
    )
    steps = headline(typical[len(typical) // 2]).partition(";")[0]
    return f"{units.counted(len(report.hosts), 'host')}; {steps}"


def findings(report: Summary | JobSummary) -> list[tuple[str, Finding]]:
    """Each finding with a label. Hosts that share a warning are named together."""
    labelled: list[tuple[str, Finding]] = [(finding.kind, finding) for finding in report.findings]
    if isinstance(report, JobSummary):
        shared: dict[object, list[tuple[Summary, Finding]]] = {}
        for host in report.hosts:
            for finding in host.findings:
                if finding.severity == "warning":
                    shared.setdefault((finding.kind, finding.source), []).append((host, finding))
        for members in shared.values():
            host, worst = max(members, key=lambda member: member[1].lost_time_s or 0)
            others = f" and {len(members) - 1} more" if len(members) > 1 else ""
            labelled.append((f"{worst.kind} on {host_name(host)}{others}", worst))
    return labelled


def step_parts(summary: Summary) -> Table:
    mean = summary.step_time_s.mean if summary.step_time_s else 0
    times = {label: summary.mean_part_s(part) for part, label in STEP_PARTS.items()}
    rows = [[label, _time(s), _percent(s / mean)] for label, s in times.items() if s and mean]
    return Table("The mean step", ("part", "time>", "share>"), rows)


def devices(summary: Summary) -> Table:
    rows = [
        [
            device.name,
            device.kind or UNKNOWN,
            _time(device.busy_s),
            _percent(device.idle_fraction),
            _percent(device.flop_utilization),
            _percent(device.bandwidth_utilization),
            UNKNOWN if device.peak_memory_bytes is None else units.size(device.peak_memory_bytes),
        ]
        for device in summary.devices
    ]
    headers = ("device", "kind", "busy>", "idle>", "FLOPs used>", "bandwidth used>", "peak memory>")
    return Table("Devices", headers, rows)


def ops(summary: Summary, most: int) -> Table:
    total = sum(op.self_time_s for op in summary.ops) or 1
    rows = [
        [
            op.name[:200],
            _time(op.self_time_s),
            _percent(op.self_time_s / total),
            f"{op.count:,}",
            op.scope or "",
            str(op.source or ""),
        ]
        for op in summary.ops[:most]
    ]
    return Table("Top ops", ("op", "self time>", "share>", "count>", "scope", "source"), rows)


def totals(summary: Summary, most: int) -> list[Table]:
    total = sum(op.self_time_s for op in summary.ops) or 1

    def table(title: str, column: str, items: Sequence[Total]) -> Table:
        rows = [
            [i.name, _time(i.self_time_s), _percent(i.self_time_s / total)] for i in items[:most]
        ]
        return Table(title, (column, "self time>", "share>"), rows)

    return [
        table("Top scopes", "scope", summary.scopes),
        table("Top categories", "category", summary.categories),
    ]


def shown_hosts(job: JobSummary) -> list[Summary]:
    """All of a small job. Of a large one, those that wait least, and so hold the others up."""
    if len(job.hosts) <= MOST_HOSTS:
        return list(job.hosts)
    return sorted(job.hosts, key=lambda host: host.mean_part_s("collective_s") or 0)[:MOST_HOSTS]


def hosts(job: JobSummary) -> Table:
    shown = shown_hosts(job)
    parts = {p: label for p, label in STEP_PARTS.items() if any(h.mean_part_s(p) for h in shown)}
    rows = [
        [
            UNKNOWN if host.rank is None else str(host.rank),
            host.host or UNKNOWN,
            _time(host.step_time_s.mean if host.step_time_s else None),
            *(_time(host.mean_part_s(part)) for part in parts),
        ]
        for host in shown
    ]
    title = "Hosts, per step"
    if len(shown) < len(job.hosts):
        title += f": the {len(shown)} that wait least in collectives"
    return Table(title, ("rank>", "host", "step>", *(f"{p}>" for p in parts.values())), rows)


def jobs(statuses: Sequence["Status"]) -> Table:
    rows = [
        [
            job.address,
            job.state,
            UNKNOWN if job.step is None else str(job.step),
            _time(job.step_time_s),
            str(job.rank),
            str(job.pid),
            job.program,
        ]
        for job in statuses
    ]
    return Table("", ("address", "state", "step>", "step time>", "rank>", "pid>", "program"), rows)


def changes(result: Diff, most: int) -> list[Table]:
    def table(title: str, column: str, items: Sequence[Change]) -> Table:
        rows = [
            [
                STEP_PARTS.get(c.name, c.name)[:200] + (f" in {c.scope}" if c.scope else ""),
                _time(c.before_s),
                _time(c.after_s),
                ("+" if (c.change_s or 0) > 0 else "") + _time(c.change_s),
            ]
            for c in items
            if c.before_s or c.after_s
        ]
        return Table(title, (column, "before>", "after>", "change>"), rows[:most])

    return [
        table("Parts of the step", "part", result.parts),
        table("Scopes, per step", "scope", result.scopes),
        table("Ops, per step", "op", result.ops),
    ]
