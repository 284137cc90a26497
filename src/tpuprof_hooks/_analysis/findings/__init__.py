"""Says why the steps were slow. Each rule takes the evidence and yields its findings."""

from collections.abc import Iterable, Sequence

from tpuprof_hooks._analysis.findings import compiles, device, host, loader
from tpuprof_hooks._analysis.findings.thresholds import Thresholds
from tpuprof_hooks._analysis.timeline import Timeline
from tpuprof_hooks.summary import Finding, Op, Total

_RULES = (
    host.host_sync,
    loader.input_bound,
    compiles.recompilation,
    host.gc_pause,
    host.host_stall,
    host.dispatch_bound,
    device.collective_bound,
)


def diagnose(timeline: Timeline, ops: Sequence[Op], scopes: Sequence[Total]) -> tuple[Finding, ...]:
    findings = [*device.incomplete_capture(timeline.profile), *device.dominant_op(ops, scopes)]
    if timeline.starved is not None:
        thresholds = Thresholds(timeline)
        findings.extend(finding for rule in _RULES for finding in rule(thresholds))
    return by_cost(findings)


def by_cost(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda f: (-(f.lost_time_s or 0), f.severity != "warning")))
