"""A capture, read: its devices' work, its host events and our own observations."""

import re
from dataclasses import dataclass

import numpy as np

from tpuprof_hooks import observation_plane
from tpuprof_hooks.analysis import cpu, host
from tpuprof_hooks.analysis.accelerators import accelerator_planes, read_accelerator
from tpuprof_hooks.analysis.hlo import Program, read_programs
from tpuprof_hooks.analysis.intervals import Intervals
from tpuprof_hooks.analysis.work import DeviceWork, OpInfo, OpTable
from tpuprof_hooks.analysis.xspace import Progress, Space
from tpuprof_hooks.errors import CaptureError
from tpuprof_hooks.observations import Observations
from tpuprof_hooks.wire.xplane_pb2 import XSpace

_LAUNCH = re.compile(r"(cu|cuda|hip)\w*Launch\w*|.*(Tpu|Gpu)\w*Executable::Execute.*|tpu::System.*")


@dataclass(frozen=True)
class Profile:
    space: Space
    observations: Observations | None
    # The Unix time of picosecond 0, where it is known.
    origin_ns: int | None
    # The capture proper. Ops outside it are left out.
    start: int
    end: int
    programs: dict[str, Program]
    ops: list[OpInfo]
    # Only devices that ran something.
    devices: list[DeviceWork]
    host: host.HostTrace
    # The job used an accelerator, and none of its work is in the capture.
    accelerator_missing: bool

    def ps(self, unix_ns: int) -> int:
        return _ps(unix_ns, self.origin_ns or 0)

    def unix_ns(self, ps: int) -> int | None:
        return None if self.origin_ns is None else self.origin_ns + int(ps) // 1000


def read_profile(proto: XSpace, progress: Progress | None = None) -> Profile:
    space = Space(proto)
    seen = observation_plane.decode(proto)
    table = OpTable(read_programs(space))
    events = space.host.events((*cpu.STATS, *host.STATS), names=cpu.is_read, progress=progress)
    planes = accelerator_planes(space)
    devices = [work for plane in planes if len((work := read_accelerator(plane, table)).op)]
    trace = host.HostTrace(space.host, events)
    devices = _without_autotuning(devices, table.ops, trace)
    missing = False
    if not devices:
        # On Keras with JAX, TensorFlow's ops only feed data.
        devices = cpu.read_cpus(space.host, events, table, not seen or seen.framework != "jax")
        missing = bool(space.host.named(_LAUNCH.fullmatch).any())
        if seen:
            expected = any(device.platform != "cpu" for device in seen.devices)
            missing = expected and (missing or bool(seen.steps))
        if missing:
            devices = []

    origin_ns = space.start_unix_ns or (seen.start_ns if seen else None)
    if seen and origin_ns is not None:
        first_ns = seen.steps[0].start_ns if seen.windowed and seen.steps else seen.start_ns
        start, end = _ps(first_ns, origin_ns), _ps(max(first_ns, seen.end_ns), origin_ns)
        devices = [inside for work in devices if len((inside := work.within(start, end)).op)]
    else:
        times = [(events.start, events.end), *((work.start, work.end) for work in devices)]
        start = min((int(starts.min()) for starts, _ in times if len(starts)), default=0)
        end = max((int(ends.max()) for _, ends in times if len(ends)), default=0)
    programs = table.programs
    return Profile(space, seen, origin_ns, start, end, programs, table.ops, devices, trace, missing)


def _without_autotuning(
    devices: list[DeviceWork], ops: list[OpInfo], trace: host.HostTrace
) -> list[DeviceWork]:
    """The GPU compiler tries kernels out. They belong to no program, and are compile time."""
    if not devices or not (compiles := trace.compiles()):
        return devices
    compiling = Intervals.of([c.start for c in compiles], [c.end for c in compiles])
    stray = np.array([op.program_id is None for op in ops], bool)
    kept = (work.where(~(stray[work.op] & compiling.contains(work.start))) for work in devices)
    return [work for work in kept if len(work.op)]


def _ps(unix_ns: int, origin_ns: int) -> int:
    ps = (unix_ns - origin_ns) * 1000
    if abs(ps) > 2**61:
        raise CaptureError("a host observation's time is out of range")
    return ps
