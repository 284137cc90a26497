"""Chooses a capture's folder, so that hosts meet in one and nothing is overwritten.

Clocks play no part in the meeting. Hosts agree through jax.distributed's key-value store, and
without one they go by what is already in the logdir.
"""

import contextlib
import hashlib
import itertools
from collections import Counter

from tpuprof_hooks._capture.plan import Plan
from tpuprof_hooks._probes import identity
from tpuprof_hooks._probes.identity import Identity
from tpuprof_hooks._util.storage import Location

_XPLANE = ".xplane.pb"
# Hosts notice one slowdown some steps apart, so its name has only the stretch that it began in.
_SLOWDOWN_STRETCH = 1000

# How often this process has taken each capture. Every process of a job counts alike.
_uses: Counter[tuple[Location, str, str]] = Counter()
# The number of the folder that this process last used for each name.
_last: dict[tuple[Location, str], int] = {}


def wanted_name(plan: Plan, me: Identity) -> tuple[str, bool]:
    """A name, and whether it belongs to this run of the job alone."""
    if plan.request.session_id:
        return plan.request.session_id, False
    label = _label(plan, me)
    if me.is_alone or plan.trigger == "remote":
        return f"{identity.fresh_name()}_{label}", True
    if job := identity.job_name():
        return f"{job}_{label}", True
    # One allocation can run a job many times.
    allocation = identity.allocation_name()
    return (f"{allocation}_{label}" if allocation else label), False


def choose(root: Location, plan: Plan, me: Identity, host: str) -> str:
    """NAME, or NAME_2, NAME_3 and so on when this host has been there before."""
    name, ours = wanted_name(plan, me)
    together = not me.is_alone and plan.trigger != "remote"
    if ours and not together:
        return name
    key = (root, name, _label(plan, me))
    _uses[key] += 1
    if ours:
        return _numbered(name, _uses[key])
    latest, last = _latest(root, name), _last.get((root, name), 0)
    # After its first capture a host goes on from its own folder: another may be further ahead.
    number = last + 1 if together and last else latest
    if together:
        free = max(latest + bool(_captures(root, name, latest)), last + 1)
        digest = hashlib.sha256(repr((str(root), *key[1:], _uses[key])).encode()).hexdigest()
        with contextlib.suppress(ValueError):
            number = int(identity.agree(digest, str(free)) or number)
    # A restarted rank may be on another machine.
    mine = f"-rank{me.rank}{_XPLANE}"
    while any(
        file == host + _XPLANE or (not me.is_alone and file.endswith(mine))
        for file in _captures(root, name, number)
    ):
        number += 1
    _last[root, name] = number
    return _numbered(name, number)


def _label(plan: Plan, me: Identity) -> str:
    if plan.window and plan.trigger == "schedule":
        return f"steps{plan.window.first}-{plan.window.last}"
    if plan.window and plan.trigger == "slowdown" and not me.is_alone:
        return f"slowdown_from{plan.window.first // _SLOWDOWN_STRETCH * _SLOWDOWN_STRETCH}"
    return plan.trigger


def _latest(root: Location, name: str) -> int:
    """The end of the unbroken row NAME, NAME_2, ... A lone NAME_2024 is somebody else's."""
    names = set(root.names())
    return max(next(n for n in itertools.count(1) if _numbered(name, n) not in names) - 1, 1)


def _captures(root: Location, name: str, number: int) -> list[str]:
    return [file for file in (root / _numbered(name, number)).names() if file.endswith(_XPLANE)]


def _numbered(name: str, number: int) -> str:
    return name if number == 1 else f"{name}_{number}"
