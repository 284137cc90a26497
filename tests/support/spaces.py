"""Builds captures by hand, for hardware and damage that we cannot record."""

from pathlib import Path

from tpuprof_hooks._wire.xplane_pb2 import XEvent, XSpace

MS = 10**9
START_NS = 1_790_000_000 * 10**9


class Plane:
    def __init__(self, space, name, **stats):
        self.proto = space.planes.add(id=len(space.planes), name=name)
        self._stats, self._events, self._lines = {}, {}, {}
        self._fill(self.proto.stats, stats)

    def _fill(self, target, stats):
        kinds = {int: "int64_value", float: "double_value", str: "str_value", bytes: "bytes_value"}
        for name, value in stats.items():
            key = self._stats.setdefault(name, len(self._stats) + 1)
            self.proto.stat_metadata[key].id, self.proto.stat_metadata[key].name = key, name
            target.add(metadata_id=key, **{kinds[type(value)]: value})

    def describe(self, name, display_name="", **stats):
        if name not in self._events:
            key = self._events[name] = len(self._events) + 1
            metadata = self.proto.event_metadata[key]
            metadata.id, metadata.name, metadata.display_name = key, name, display_name
            self._fill(metadata.stats, stats)
        return self._events[name]

    def add(self, line, name, start_ms, length_ms, /, **stats):
        if line not in self._lines:
            self._lines[line] = self.proto.lines.add(id=len(self._lines) + 1, name=line)
        event = XEvent(
            metadata_id=self.describe(name),
            offset_ps=round(start_ms * MS),
            duration_ps=round(length_ms * MS),
        )
        self._fill(event.stats, stats)
        self._lines[line].events.append(event.SerializeToString())


class Tpu(Plane):
    """A TPU core whose events have the device's own times."""

    def __init__(self, space, name="/device:TPU:0"):
        super().__init__(space, name, peak_teraflops_per_second=100.0)

    def timed(self, line, name, start_ms, length_ms, late_ms=0, **stats):
        """`late_ms` is how late the host stamped the event."""
        timed = {
            "device_offset_ps": round(start_ms * MS),
            "device_duration_ps": round(length_ms * MS),
        }
        self.add(line, name, start_ms + late_ms, length_ms, **timed, **stats)

    def op(self, name, category, start_ms, length_ms, text="", line="XLA Ops", late_ms=0, **stats):
        full = f"%{name} = f32[8]{text} op()"
        symbol = len(self._events) + 1
        self.describe(full, name, hlo_category=category, program_id=7, symbol_id=symbol, **stats)
        self.timed(line, full, start_ms, length_ms, late_ms)

    def step(self, number, start_ms, length_ms):
        self.timed("Steps", str(number), start_ms, length_ms, group_id=number)
        self.timed("XLA Modules", "jit_step(7)", start_ms, length_ms, run_id=number)


def new_space():
    space = XSpace(hostnames=["host"])
    Plane(space, "Task Environment", profile_start_time=START_NS)
    return space


def saved(space, name="host.xplane.pb"):
    Path(name).write_bytes(space.SerializeToString())
    return Path(name)


def tpu_space(steps=6, matmul_ms=2.0, matmul="fusion.1", scope="encoder"):
    """Steps of 20 ms: a loop that twice runs an inner loop of two matmuls, then an all-reduce."""
    space = new_space()
    tpu = Plane(
        space,
        "/device:TPU:0",
        device_type_string="TPU v5 Lite",
        peak_teraflops_per_second=100.0,
        peak_hbm_bw_gigabytes_per_second=800.0,
    )
    ops = {
        "while.1": "while",
        "while.2": "while",
        matmul: "convolution fusion",
        "all-reduce.1": "all-reduce",
    }
    for symbol, (name, category) in enumerate(ops.items(), 1):
        flops = {matmul: 10**11, "while.2": 2 * 10**11, "while.1": 4 * 10**11}.get(name, 0)
        tpu.describe(
            f"%{name} = f32[8] op()",
            name,
            hlo_category=category,
            program_id=7,
            symbol_id=symbol,
            flops=flops,
            bytes_accessed=4 * 10**8 if name == matmul else 0,
            tf_op=f"jit(step)/{scope}/dot_general:",
            source="/project/model.py:41",
        )

    def add(line, name, start, length, **stats):
        timed = {"device_offset_ps": round(start * MS), "device_duration_ps": round(length * MS)}
        tpu.add(
            line, f"%{name} = f32[8] op()" if name in ops else name, start, length, **timed, **stats
        )

    inner = 2 * matmul_ms + 0.5
    outer = 2 * inner + 1
    for step in range(steps):
        at = 1 + step * (outer + 10)
        add("Steps", str(100 + step), at, outer + 10, group_id=step)
        add("XLA Modules", "jit_step(7)", at, outer + 3, run_id=step)
        add("XLA Ops", "while.1", at, outer)
        for turn in range(2):
            add("XLA Ops", "while.2", at + 0.5 + turn * inner, inner)
            for index in range(2):
                add("XLA Ops", matmul, at + 0.75 + turn * inner + index * matmul_ms, matmul_ms)
        add("XLA Ops", "all-reduce.1", at + outer, 3)
    Plane(space, "/host:CPU").add("python", "main", 0, 1)
    return space
