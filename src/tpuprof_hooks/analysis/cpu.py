"""Reads the ops that XLA and TensorFlow ran on the host's CPU."""

import re

import numpy as np

from tpuprof_hooks.analysis.columns import ABSENT
from tpuprof_hooks.analysis.hlo import program_id
from tpuprof_hooks.analysis.intervals import PS_PER_S, Intervals, Ints, Mask, distinct_rows, groups
from tpuprof_hooks.analysis.work import DeviceWork, OpInfo, OpTable, self_times
from tpuprof_hooks.analysis.xspace import Events, Plane

STATS = ("hlo_module", "program_id", "run_id", "device_ordinal", "_p", "_c")

_TF_OP = re.compile(r"([\w./>-]*):([A-Z_]\w*)")
# Ops that only wait, call other ops or feed data.
_NOT_COMPUTE = re.compile(
    r"_(?!Fused|Mkl|Unary).*|(Stateful)?PartitionedCall|(Stateless)?(While|If|Case)|XlaLaunch.*"
    r"|RemoteCall|.*(Iterator|Dataset|Optional).*"
)
_DATA_WORK = ("Iterator::", "InstantiatedCapturedFunction::")


def read_cpus(plane: Plane, events: Events, table: OpTable, tensorflow: bool) -> list[DeviceWork]:
    """One DeviceWork for each CPU device. `tensorflow` says whether its ops are the model's."""
    parts = {}
    xla = np.flatnonzero(events.has("hlo_module"))
    end = _true_ends(plane, events, xla)
    for ordinal, rows in groups(np.maximum(events.stat("device_ordinal", xla), 0)):
        parts[ordinal] = _xla_ops(plane, events, xla[rows], end[rows], table)
    if tensorflow and len((tf := _tensorflow_ops(plane, events, table))[0]):
        others = parts.get(0)
        parts[0] = [np.append(*pair) for pair in zip(others, tf, strict=True)] if others else tf
    return [
        DeviceWork(f"CPU:{ordinal}", "cpu", op, start, end, self_ps, run_id)
        for ordinal, (op, start, end, self_ps, run_id) in sorted(parts.items())
    ]


def _true_ends(plane: Plane, events: Events, rows: Ints) -> Ints:
    """An op that runs on the thread pool ends at the "end: NAME" event that is linked to it."""
    marks = np.flatnonzero(plane.named(lambda name: name.startswith("end: "))[events.name])
    if not len(marks):
        return events.end[rows]
    marks = marks[np.argsort(events.stat("_c", marks), kind="stable")]
    links, wanted = events.stat("_c", marks), events.stat("_p", rows)
    found = np.minimum(np.searchsorted(links, wanted), len(marks) - 1)
    linked = (links[found] == wanted) & (wanted != ABSENT)
    end = events.end[rows]
    return np.where(linked, np.maximum(events.start[marks[found]], end), end)


def _xla_ops(plane: Plane, events: Events, rows: Ints, end: Ints, table: OpTable) -> list[Ints]:
    columns = (events.name[rows], events.stat("program_id", rows), events.stat("hlo_module", rows))
    first, kinds = distinct_rows(*columns)
    numbers = [
        table.number(
            OpInfo(
                plane.names[name], None if key == ABSENT else program_id(key), plane.text(module)
            )
        )
        for name, key, module in zip(*(column[first].tolist() for column in columns), strict=True)
    ]
    start = events.start[rows]
    self_ps = end - start
    # A loop's body runs on any thread, so its own time is what no other op accounts for.
    loops = np.array([table.ops[number].is_control_flow for number in numbers], bool)[kinds]
    if loops.any():
        others = Intervals.of(start[~loops], end[~loops])

        def uncovered(times: Ints) -> Ints:
            return times - (others.seconds_before(times) * PS_PER_S).astype(np.int64)

        self_ps[loops] = self_times(uncovered(start[loops]), uncovered(end[loops]))
    return [np.array(numbers, np.int64)[kinds], start, end, self_ps, events.stat("run_id", rows)]


def _tensorflow_ops(plane: Plane, events: Events, table: OpTable) -> list[Ints]:
    matches = [_TF_OP.fullmatch(name) for name in plane.names]
    computes = np.array([bool(m and not _NOT_COMPUTE.fullmatch(m[2])) for m in matches], bool)
    ops = events[computes[events.name] & ~events.has("hlo_module")]
    if len(ops):
        ops = ops[~_feeds_data(plane, events, ops)]
    numbers = np.zeros(len(matches), np.int64)
    for index in np.unique(ops.name).tolist():
        name, _, op_type = plane.names[index].rpartition(":")
        numbers[index] = table.number(OpInfo(name or op_type, category=op_type, provenance=name))
    self_ps = np.zeros(len(ops), np.int64)
    for _, rows in groups(ops.line):
        self_ps[rows] = self_times(ops.start[rows], ops.end[rows])
    return [numbers[ops.name], ops.start, ops.end, self_ps, np.full(len(ops), ABSENT)]


def _feeds_data(plane: Plane, events: Events, ops: Events) -> Mask:
    """Which ops are the work of a tf.data function. They share threads with the model's."""
    data = plane.named(lambda name: name.startswith(_DATA_WORK))[events.name]
    calls = plane.named(lambda name: name.startswith(_DATA_WORK[1]))[events.name]
    executors = plane.named(lambda name: name.startswith("ExecutorState::Process"))[events.name]
    ids = events.stat("id")
    data_events = events[data | (executors & np.isin(ids, ids[calls & (ids != ABSENT)]))]
    feeds = np.zeros(len(ops), bool)
    for line, rows in groups(ops.line):
        inside = data_events[data_events.line == line].covered().contains(ops.start[rows])
        feeds[rows] = inside | plane.lines[line].name.startswith("tf_data")
    return feeds
