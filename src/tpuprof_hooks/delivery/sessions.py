"""Chooses a capture's folder, so that hosts meet in one and nothing is overwritten."""

import re
from collections import Counter

from tpuprof_hooks import identity
from tpuprof_hooks.identity import Identity
from tpuprof_hooks.plan import Plan
from tpuprof_hooks.storage import Location

# How often this process has used each name. Every process of a job counts alike.
_uses: Counter[tuple[Location, str]] = Counter()


def wanted_name(plan: Plan, me: Identity) -> tuple[str, bool]:
    """A name, and whether it belongs to this run of the job alone."""
    if plan.request.session_id:
        return plan.request.session_id, False
    label: str = plan.trigger
    if plan.trigger == "schedule" and plan.window:
        label = f"steps{plan.window.first}-{plan.window.last}"
    if me.is_alone or plan.trigger == "remote":
        return f"{identity.fresh_name()}_{label}", False
    job = identity.job_name()
    return (f"{job}_{label}", True) if job else (label, False)


def choose(root: Location, plan: Plan, me: Identity, host: str) -> str:
    """NAME, or NAME_2, NAME_3 and so on when this host has been there before."""
    name, ours = wanted_name(plan, me)
    if ours:
        _uses[root, name] += 1
        return _numbered(name, _uses[root, name])
    pattern = re.compile(rf"{re.escape(name)}(?:_(\d{{1,6}}))?")
    matches = filter(None, map(pattern.fullmatch, root.names()))
    latest = max((int(match[1] or 1) for match in matches), default=1)
    # A restarted rank may be on another machine.
    suffix = f"{host}.xplane.pb" if me.is_alone else f"-rank{me.rank}.xplane.pb"
    files = (root / _numbered(name, latest)).names()
    taken = f"{host}.xplane.pb" in files or any(
        file.endswith(suffix) for file in files if not me.is_alone
    )
    return _numbered(name, latest + taken)


def _numbered(name: str, number: int) -> str:
    return name if number == 1 else f"{name}_{number}"
