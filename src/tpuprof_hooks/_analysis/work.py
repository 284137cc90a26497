"""What ran on a device, in the same form for TPUs, GPUs and CPUs."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from tpuprof_hooks._analysis.hlo import Program, category_of, scope_of
from tpuprof_hooks._analysis.intervals import Intervals, Ints, Mask
from tpuprof_hooks.summary import Source

_COLLECTIVE = re.compile(
    r"all[-_](reduce|gather|to[-_]all)|reduce[-_]scatter|ragged-all-to-all|[nr]ccl"
    r"|collective[-_](permute|broadcast)|Collective(Reduce|Gather|Bcast|AllToAll|Permute)",
    re.IGNORECASE,
)
_CONTROL_FLOW = ("while", "call", "conditional")


@dataclass(frozen=True)
class OpInfo:
    name: str
    program_id: str | None = None
    program: str | None = None
    category: str | None = None
    # The framework's own name for the op, with its scopes.
    provenance: str | None = None
    source: Source | None = None
    # A GPU kernel's grid and block sizes, which tell its uses apart when there is no HLO.
    launch: str | None = None
    # Per execution, where the capture has them.
    flops: float | None = None
    memory_bytes: float | None = None

    @property
    def scope(self) -> str | None:
        return scope_of(self.provenance) if self.provenance else None

    @property
    def is_collective(self) -> bool:
        return bool(_COLLECTIVE.search(f"{self.category} {self.name[:60]}"))

    @property
    def is_control_flow(self) -> bool:
        return (self.category or self.name.partition(".")[0]) in _CONTROL_FLOW


@dataclass
class OpTable:
    """Numbers the distinct ops of a capture, and completes them from its HLO."""

    programs: dict[str, Program]
    ops: list[OpInfo] = field(default_factory=list)
    _numbers: dict[OpInfo, int] = field(default_factory=dict)

    def number(self, op: OpInfo) -> int:
        if op not in self._numbers:
            self._numbers[op] = len(self.ops)
            self.ops.append(self._completed(op))
        return self._numbers[op]

    def numbers(self, ops: Iterable[OpInfo]) -> Ints:
        return np.array([self.number(op) for op in ops], np.int64)

    def _completed(self, op: OpInfo) -> OpInfo:
        program = self.programs.get(op.program_id or "")
        if program is None:
            return op
        op = replace(op, program=op.program or program.name)
        instruction = program.instructions.get(op.name)
        if instruction is None:
            return op
        metadata = program.metadata(instruction)
        return replace(
            op,
            category=op.category or category_of(instruction),
            provenance=metadata.op_name or op.provenance,
            source=program.source(metadata) or op.source,
        )


@dataclass(frozen=True)
class Runs:
    """The executions of one program on one device, in order."""

    start: Ints
    end: Ints


@dataclass(frozen=True)
class DeviceWork:
    """One row per execution of an op."""

    name: str
    kind: str | None
    op: Ints  # Index into OpTable.ops.
    start: Ints
    end: Ints
    self_ps: Ints
    # Which execution of its program each row is part of, where the capture says.
    run_id: Ints | None = None
    # The executions of each program by name, where the capture lists them.
    runs: dict[str, Runs] | None = None
    peak_flops_per_s: float | None = None
    peak_bytes_per_s: float | None = None

    @functools.cached_property
    def busy(self) -> Intervals:
        return Intervals.of(self.start, self.end)

    def within(self, start: int, end: int) -> "DeviceWork":
        """The ops that ran, wholly or in part, between two times."""
        return self.where((self.end > start) & (self.start < end))

    def where(self, keep: Mask) -> "DeviceWork":
        if keep.all():
            return self
        return replace(
            self,
            op=self.op[keep],
            start=self.start[keep],
            end=self.end[keep],
            self_ps=self.self_ps[keep],
            run_id=None if self.run_id is None else self.run_id[keep],
        )


def self_times(start: Ints, end: Ints) -> Ints:
    """Each event's duration less that of the events directly inside it."""
    count = len(start)
    order = np.lexsort((-end, start))
    start, end = start[order], end[order]
    own = end - start
    if (start[1:] < end[:-1]).any():
        index = np.arange(count)
        lasting = own > 0
        begun: Ints = np.cumsum(lasting) - lasting
        depth = begun - np.searchsorted(np.sort(end[lasting]), start, "right")
        # An event's parent is the latest earlier event that is one level further out.
        keys = np.sort((depth * count + index)[lasting])
        child = np.flatnonzero(lasting & (depth > 0))
        parent = keys[np.searchsorted(keys, (depth[child] - 1) * count + child) - 1] % count
        inside = np.minimum(end[child], end[parent]) - start[child]
        np.subtract.at(own, parent, np.maximum(inside, 0))
    result = np.empty(count, np.int64)
    result[order] = np.maximum(own, 0)
    return result
