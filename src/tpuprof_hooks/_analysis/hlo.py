"""The XLA programs in a capture, and what they say about each op."""

import contextlib
import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from google.protobuf.message import DecodeError

from tpuprof_hooks._analysis.xspace import Space, stat_values
from tpuprof_hooks._wire.hlo_pb2 import (
    HloComputationProto,
    HloInstructionProto,
    HloModuleProto,
    HloProto,
    OpMetadata,
    ShapeProto,
)
from tpuprof_hooks.summary import Source

_NAME_AND_ID = re.compile(r"(.*)\((-?\d{1,20})\)", re.DOTALL)
_LIBRARY_FILE = re.compile(
    r"[/\\](site|dist)-packages[/\\]|[/\\]lib[/\\]python3\.\d+[/\\]|^<frozen"
)
_JIT = re.compile(r"\bp?(jit|map)\([^()]*\)")
_TRANSFORM = re.compile(r"\w{1,40}\(|\)")
_NOT_A_SCOPE = re.compile(
    r"|while|body|cond|branch_\d+_fun|closed_call|checkpoint|rematted_computation|shard_map"
    r"|eval_jaxpr"
    r"|gradient_tape|(Stateful)?PartitionedCall(_\d+)?|_\d+|.*->.*"
)
_ELEMENT_TYPES = {
    1: "pred", 2: "s8", 3: "s16", 4: "s32", 5: "s64", 6: "u8", 7: "u16", 8: "u32", 9: "u64",
    10: "f16", 11: "f32", 12: "f64", 15: "c64", 16: "bf16", 18: "c128", 19: "f8e5m2",
    20: "f8e4m3fn",
}  # fmt: skip
_DEEPEST_STACK = 200
_DEEPEST_FUSION = 3


def split_program_name(name: str) -> tuple[str, str | None]:
    """The name and id in "jit_step(12)"."""
    match = _NAME_AND_ID.fullmatch(name)
    return (match[1], program_id(int(match[2]))) if match else (name, None)


def program_id(value: int) -> str:
    """Ids are unsigned, although some stats hold them as signed numbers."""
    return str(value % 2**64)


def scope_of(op_name: str) -> str | None:
    """The user's scopes in an op's full name, the same for its forward and backward pass.

    "jit(step)/transpose(jvp(encoder))/mlp/dot_general" is in "encoder/mlp".
    """
    path = _TRANSFORM.sub("", _JIT.sub("", op_name.partition(";")[0][:2000]))
    return "/".join(p for p in path.split("/")[:-1] if not _NOT_A_SCOPE.fullmatch(p)) or None


def user_source(file: str, line: int, function: str | None = None) -> Source | None:
    return Source(file, line, function) if file and not _LIBRARY_FILE.search(file) else None


def shape_text(shape: ShapeProto) -> str:
    if shape.tuple_shapes:
        return f"({', '.join(map(shape_text, shape.tuple_shapes))})"
    element = _ELEMENT_TYPES.get(shape.element_type, f"type{shape.element_type}")
    return f"{element}[{','.join(map(str, shape.dimensions))}]"


def category_of(instruction: HloInstructionProto) -> str:
    if instruction.opcode == "fusion":
        return f"{instruction.fusion_kind.removeprefix('k').lower()} fusion".strip()
    return instruction.opcode


class _MainOp(NamedTuple):
    # The lowest rank wins: the outermost op, and among those a matmul or a convolution.
    rank: tuple[int, bool]
    metadata: OpMetadata


def _best(candidates: Iterable[_MainOp | None]) -> _MainOp | None:
    """The candidate with the lowest rank. The last one wins a tie."""
    return min(reversed([c for c in candidates if c]), key=lambda c: c.rank, default=None)


class Program:
    """One compiled program. It is parsed when first asked about, since many never ran."""

    def __init__(self, name: str, serialised: bytes) -> None:
        self.name = name
        self._serialised = serialised
        self._main_ops: dict[tuple[int, int], _MainOp | None] = {}

    @functools.cached_property
    def module(self) -> HloModuleProto:
        try:
            return HloProto.FromString(self._serialised).hlo_module
        except DecodeError:
            return HloModuleProto()

    @functools.cached_property
    def computations(self) -> dict[int, HloComputationProto]:
        return {computation.id: computation for computation in self.module.computations}

    @functools.cached_property
    def instructions(self) -> dict[str, HloInstructionProto]:
        return {i.name: i for c in self.computations.values() for i in c.instructions}

    @functools.cached_property
    def entry(self) -> dict[str, HloInstructionProto]:
        """The instructions that run once in each run of the program."""
        entry = self.computations.get(self.module.entry_computation_id)
        return {i.name: i for i in entry.instructions} if entry else {}

    @functools.cached_property
    def kernels(self) -> dict[str, str]:
        """Instruction names by the names of their GPU kernels: fusion.1 is run by fusion_1."""
        fused = {
            key
            for i in self.instructions.values()
            if i.fusion_kind
            for key in i.called_computation_ids
        }
        return {
            re.sub(r"\W", "_", instruction.name): instruction.name
            for key, computation in self.computations.items()
            if key not in fused
            for instruction in computation.instructions
        }

    @functools.cached_property
    def library_calls(self) -> list[HloInstructionProto]:
        """The custom calls. Those of one computation are in the order in which they run."""
        sequences = self.module.schedule.sequences
        found = []
        for key, computation in self.computations.items():
            calls = {i.id: i for i in computation.instructions if i.opcode == "custom-call"}
            if calls and key in sequences:
                found += [calls[i] for i in sequences[key].instruction_ids if i in calls]
        return found

    def parameters(self) -> list[tuple[str, str]]:
        """Each argument's name and shape."""
        found = (i for i in self.entry.values() if i.opcode == "parameter")
        ordered = sorted(found, key=lambda i: i.parameter_number)
        return [(i.metadata.op_name or i.name, shape_text(i.shape)) for i in ordered]

    def metadata(self, instruction: HloInstructionProto) -> OpMetadata:
        """An op's metadata. A fusion without any has that of the main op inside it."""
        found = self._main_op(instruction, 0)
        return found.metadata if found else instruction.metadata

    def _main_op(self, instruction: HloInstructionProto, depth: int) -> _MainOp | None:
        if instruction.metadata.op_name and instruction.opcode != "parameter":
            is_light = instruction.opcode not in ("dot", "convolution")
            return _MainOp((depth, is_light), instruction.metadata)
        called = instruction.called_computation_ids if depth + 1 < _DEEPEST_FUSION else ()
        return _best(self._main_op_in(key, depth + 1) for key in called)

    def _main_op_in(self, key: int, depth: int) -> _MainOp | None:
        """It is cached, because in a damaged program every op may call its own parent."""
        if (key, depth) not in self._main_ops:
            inside = self.computations[key].instructions if key in self.computations else ()
            self._main_ops[key, depth] = _best(self._main_op(i, depth) for i in inside)
        return self._main_ops[key, depth]

    def source(self, metadata: OpMetadata) -> Source | None:
        """The innermost line of the user's code that an op was traced from."""
        direct = user_source(metadata.source_file, metadata.source_line)
        return self._innermost(metadata.stack_frame_id) or direct

    @functools.cached_property
    def _stack_names(self) -> tuple[list[str | None], list[str | None]]:
        """The files, with None for those of libraries, and the functions."""
        index = self.module.stack_frame_index
        files = [file if user_source(file, 0) else None for file in index.file_names]
        return files, [name.rpartition(".")[2] or None for name in index.function_names]

    def _innermost(self, frame_id: int) -> Source | None:
        index = self.module.stack_frame_index
        files, functions = self._stack_names
        with contextlib.suppress(IndexError):
            for _ in range(_DEEPEST_STACK):
                if frame_id <= 0:
                    break
                frame = index.stack_frames[frame_id - 1]
                place = index.file_locations[frame.file_location_id - 1]
                if file := files[place.file_name_id - 1]:
                    return Source(file, place.line, functions[place.function_name_id - 1])
                frame_id = frame.parent_frame_id
        return None


def read_programs(space: Space) -> dict[str, Program]:
    """Programs by id. The id is the number in the name; the metadata's key is something else."""
    plane = space.plane("/host:metadata")
    programs = {}
    for metadata in plane.metadata:
        name, key = split_program_name(metadata.name)
        serialised = stat_values(plane.proto, metadata.stats).get("Hlo Proto")
        if key is not None and isinstance(serialised, bytes):
            programs[key] = Program(name, serialised)
    return programs
