"""The Python stacks from which a program's ops were traced."""

import functools
import re
from typing import NamedTuple

from tpuprof_hooks._libraries import is_installed
from tpuprof_hooks._wire.hlo_pb2 import StackFrameIndexProto
from tpuprof_hooks.summary import Source

_OPTIMIZER_FILE = re.compile(
    r"/(optax/(?!losses/)|keras/(src/)?optimizers/|flax/nnx/training/optimizer\.py)"
)
# What is outside such a frame only started the training, and made no op.
_TRAINER_FILE = re.compile(r"/keras/src/backend/\w+/trainer\.py")
_DEEPEST_STACK = 200


class Stack(NamedTuple):
    # The innermost line of the user's code.
    source: Source | None = None
    # The user's functions, innermost first, with names such as "Block.__call__".
    functions: tuple[Source, ...] = ()
    in_optimizer: bool = False


@functools.lru_cache(maxsize=4096)
def user_source(file: str, line: int, function: str | None = None) -> Source | None:
    return Source(file, line, function) if file and not is_installed(file) else None


def _function_name(qualified: str) -> str:
    """A lambda or a comprehension counts as the function that it is in."""
    named = [part for part in qualified.split(".<locals>.") if not part.startswith("<")]
    return named[-1] if named else qualified.rpartition(".")[2]


class _File(NamedTuple):
    name: str
    is_users: bool
    is_optimizers: bool
    is_trainers: bool

    @classmethod
    def named(cls, name: str) -> "_File":
        if user_source(name, 0):
            return cls(name, True, False, False)
        path = name.replace("\\", "/")
        return cls(
            name, False, bool(_OPTIMIZER_FILE.search(path)), bool(_TRAINER_FILE.search(path))
        )


class Stacks:
    def __init__(self, index: StackFrameIndexProto) -> None:
        self._index = index
        self._files = [_File.named(file) for file in index.file_names]
        self._known: dict[int, Stack] = {}

    def at(self, frame_id: int, depth: int = 0) -> Stack:
        """The stack whose innermost frame this is. Frames share their callers, so each is kept."""
        if frame_id not in self._known:
            try:
                is_frame = frame_id > 0 and depth < _DEEPEST_STACK
                self._known[frame_id] = self._read(frame_id, depth) if is_frame else Stack()
            except IndexError:
                self._known[frame_id] = Stack()
        return self._known[frame_id]

    def _read(self, frame_id: int, depth: int) -> Stack:
        frame = self._index.stack_frames[frame_id - 1]
        place = self._index.file_locations[frame.file_location_id - 1]
        file, is_users, is_optimizers, is_trainers = self._files[place.file_name_id - 1]
        if is_trainers:
            return Stack()
        outer = self.at(frame.parent_frame_id, depth + 1)
        if not is_users:
            return Stack(outer.source, outer.functions, True) if is_optimizers else outer
        name = self._index.function_names[place.function_name_id - 1]
        function = Source(file, place.line, _function_name(name) or None)
        source = Source(file, place.line, name.rpartition(".")[2] or None)
        return Stack(source, (function, *outer.functions[:_DEEPEST_STACK]), outer.in_optimizer)
