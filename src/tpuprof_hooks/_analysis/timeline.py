"""Sets the host's activity against the devices' work, step by step."""

import functools

import numpy as np

from tpuprof_hooks._analysis.activity import HostActivity
from tpuprof_hooks._analysis.intervals import PS_PER_S, Floats, Intervals
from tpuprof_hooks._analysis.profile import Profile
from tpuprof_hooks._analysis.steps import find_steps


class Timeline:
    """A capture without steps counts as one entry here, so that it still gets findings."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.steps = find_steps(profile)
        self.edges = self.steps.edges
        self.durations = np.diff(self.edges) / PS_PER_S
        self.span = Intervals.of(self.edges[:1], self.edges[-1:])
        self.busy = Intervals.union(
            device.busy
            for device in profile.devices
            if device.name not in self.steps.foreign_devices
        )
        self.collective = self._exposed_collectives()
        self.host = HostActivity(profile, self.busy | self.steps.queued)
        # When the devices had nothing to do. Without their ops, that is not known.
        self.starved = self.span - self.busy - self.steps.queued if profile.devices else None

    def _exposed_collectives(self) -> Intervals:
        """When some device was in a collective and none was computing."""
        ops = self.profile.ops
        collective = np.array([op.is_collective for op in ops], bool)
        if not collective.any():
            return Intervals.of()
        computes = ~collective & ~np.array([op.is_control_flow for op in ops], bool)

        def time_of(kinds: np.ndarray[tuple[int, ...], np.dtype[np.bool_]]) -> Intervals:
            chosen = ((device, kinds[device.op]) for device in self.profile.devices)
            return Intervals.union(Intervals.of(d.start[rows], d.end[rows]) for d, rows in chosen)

        return time_of(collective) - time_of(computes)

    def per_entry(self, time: Intervals) -> Floats:
        return time.seconds_between(self.edges)

    def exposed(self, time: Intervals) -> Intervals:
        """The part of some host time that the devices waited for."""
        return Intervals.of() if self.starved is None else time & self.starved

    @functools.cached_property
    def parts(self) -> dict[str, Floats]:
        """The measured ones of STEP_PARTS, for each entry."""
        if self.starved is None:
            return {}
        paused = self.host.paused
        parts = {
            "device_s": self.per_entry(self.busy - self.collective - paused),
            "collective_s": self.per_entry(self.collective - paused),
            "compile_s": self.per_entry(self.exposed(self.host.compile)),
        }
        if self.host.sees_input:
            parts["input_wait_s"] = self.per_entry(self.exposed(self.host.input))
        if self.profile.observations:
            parts["paused_s"] = self.per_entry(paused)
        return parts | {"host_s": np.maximum(self.durations - sum(parts.values()), 0)}
