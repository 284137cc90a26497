"""Reads the work on TPU and GPU planes."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from tpuprof_hooks._analysis.columns import ABSENT
from tpuprof_hooks._analysis.hlo import program_id, split_program_name, user_source
from tpuprof_hooks._analysis.intervals import distinct_rows
from tpuprof_hooks._analysis.work import DeviceWork, OpInfo, OpTable, Runs, self_times
from tpuprof_hooks._analysis.xspace import Events, Plane, Space, stat_values
from tpuprof_hooks._wire.xplane_pb2 import MemoryAccessBreakdown

_TPU = re.compile(r"/device:TPU:\d+( SparseCore \d+)?")
_GPU = re.compile(r"/device:GPU:\d+")
_TRANSFER = re.compile(r"(?i)memcpy|memset|__amd_rocclr_(copy|fill)Buffer")
_FILE_AND_LINE = re.compile(r"(.+?):(\d{1,9})(:\d+)?")
_GPU_STATS = ("hlo_op", "hlo_module", "program_id", "tf_op", "name", "level 0", "kernel_details")
_HBM = 1


def accelerator_planes(space: Space) -> list[Plane]:
    return [p for p in space.planes if _TPU.fullmatch(p.name) or _GPU.fullmatch(p.name)]


def read_accelerator(plane: Plane, table: OpTable) -> DeviceWork:
    return (_read_gpu if _GPU.fullmatch(plane.name) else _read_tpu)(plane, table)


def device_timed(plane: Plane, *line_names: str) -> Events:
    """The events of some lines, by the device's own clock where they have it.

    A TPU event's duration field can be far off; its device_duration_ps stat is not.
    """
    stats = ("device_offset_ps", "device_duration_ps", "step_num")
    events = plane.events(stats, lines=lambda name: name in line_names)
    start, length = events.start, events.end - events.start
    if (timed := events.has("device_duration_ps")).any():
        length = np.where(timed, np.clip(events.stat("device_duration_ps"), 0, 2**60), length)
    if len(events) and events.has("device_offset_ps").all():
        offset = np.clip(events.stat("device_offset_ps"), -(2**60), 2**60)
        start = offset + int(np.median(start - offset))
    return replace(events, start=start, end=start + length)


def _read_tpu(plane: Plane, table: OpTable) -> DeviceWork:
    # "Async XLA Ops" overlap these, and are not time that the core was busy.
    events = device_timed(plane, "XLA Ops", "Sparse Core Ops")
    modules = device_timed(plane, "XLA Modules", "Sparse Core Modules")
    modules = modules[np.argsort(modules.start, kind="stable")]
    program_names = {}
    rows_of: dict[str, list[int]] = {}
    for row, index in enumerate(modules.name.tolist()):
        name, key = split_program_name(plane.names[index])
        program_names[key] = name
        rows_of.setdefault(name, []).append(row)
    runs = {name: Runs(modules.start[rows], modules.end[rows]) for name, rows in rows_of.items()}
    first, kinds = distinct_rows(events.name)
    ops = [_tpu_op(plane, index, program_names) for index in events.name[first].tolist()]
    return DeviceWork(
        plane.name.removeprefix("/device:"),
        _text(plane.stats, "device_type_string"),
        table.numbers(ops)[kinds],
        events.start,
        events.end,
        self_times(events.start, events.end),
        runs=runs or None,
        peak_flops_per_s=_scaled(plane.stats, "peak_teraflops_per_second", 1e12) or None,
        peak_bytes_per_s=_scaled(plane.stats, "peak_hbm_bw_gigabytes_per_second", 1e9) or None,
    )


def _tpu_op(plane: Plane, index: int, program_names: dict[str | None, str]) -> OpInfo:
    metadata = plane.metadata[index]
    stats = stat_values(plane.proto, metadata.stats)
    key = program_id(stats["program_id"]) if isinstance(stats.get("program_id"), int) else None
    place = _FILE_AND_LINE.fullmatch((_text(stats, "source") or "")[:4096])
    return OpInfo(
        name=metadata.display_name or metadata.name.partition(" = ")[0].lstrip("%"),
        program_id=key,
        program=program_names.get(key),
        category=_text(stats, "hlo_category"),
        provenance=_without_type(_text(stats, "tf_op")),
        source=user_source(place[1], int(place[2])) if place else None,
        flops=_scaled(stats, "flops", 1),
        memory_bytes=_hbm_bytes(stats),
    )


def _hbm_bytes(stats: dict[str, Any]) -> float | None:
    serialised = stats.get("memory_access_breakdown")
    if not (serialised and isinstance(serialised, bytes)):
        return _scaled(stats, "bytes_accessed", 1)
    try:
        accesses = MemoryAccessBreakdown.FromString(serialised).memory_accessed
    except DecodeError:
        return None
    return sum(access.bytes_accessed for access in accesses if access.memory_space == _HBM)


def _read_gpu(plane: Plane, table: OpTable) -> DeviceWork:
    # Other lines are derived from the streams, and repeat their time.
    events = plane.events(_GPU_STATS, lines=lambda name: name.startswith("Stream #"))
    # Copies to and from the host are not compute, unless a program asked for them.
    events = events[events.has("hlo_op") | ~plane.named(_TRANSFER.match)[events.name]]
    first, kinds = distinct_rows(events.name, *events.stats.values())
    samples = events[first]
    columns = [samples.name.tolist(), *(samples.stat(name).tolist() for name in _GPU_STATS)]
    ops = []
    for kernel, hlo_op, module, key, tf_op, name, annotation, launch in zip(*columns, strict=True):
        if hlo_name := plane.text(hlo_op):
            program = None if key == ABSENT else program_id(key)
            op = OpInfo(hlo_name, program, plane.text(module), None, plane.text(name))
            ops.append(_identify_graph_kernel(op, plane.names[kernel], table))
        else:
            label = plane.text(tf_op) or plane.text(annotation)
            op_type = label.rpartition(":")[2] if label and ":" in label else None
            op = OpInfo(plane.names[kernel], category=op_type, provenance=_without_type(label))
            ops.append(replace(op, launch=plane.text(launch)))
    return DeviceWork(
        plane.name.removeprefix("/device:"),
        _text(plane.stats, "gpu_device_name") or _text(plane.stats, "device_vendor"),
        table.numbers(ops)[kinds],
        events.start,
        events.end,
        events.end - events.start,
    )


def _identify_graph_kernel(op: OpInfo, kernel: str, table: OpTable) -> OpInfo:
    """Every kernel of a CUDA graph is labelled as the graph, so go by the kernel's own name."""
    if not op.name.startswith("command_buffer"):
        return op
    program = table.programs.get(op.program_id or "")
    if program and (instruction := program.kernels.get(kernel.removesuffix(".kd"))):
        return replace(op, name=instruction)
    category = "copy" if _TRANSFER.match(kernel) else "library kernel"
    return replace(op, name=kernel, category=category)


def _without_type(tf_op: str | None) -> str | None:
    """The name in "scope/name:Type"."""
    return (tf_op.rpartition(":")[0] if ":" in tf_op else tf_op) or None if tf_op else None


def _text(stats: dict[str, Any], name: str) -> str | None:
    value = stats.get(name)
    return value if value and isinstance(value, str) else None


def _scaled(stats: dict[str, Any], name: str, factor: float) -> float | None:
    value = stats.get(name)
    return value * factor if isinstance(value, int | float) and 0 <= value < 1e30 else None
