"""What we need from JAX or TensorFlow. One module for each has it, and all its private names."""

from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple, Protocol

from tpuprof_hooks._model.observations import DeviceInfo

# JAX lets about this many programs wait on a device, so the host can be as many steps ahead.
QUEUE_DEPTH = 32
# What using a private name raises once a framework has moved it, or changed its arguments.
MOVED = (ImportError, AttributeError, TypeError)

Action = Callable[[], object]


class Levels(NamedTuple):
    host: int
    device: int
    python: int


class ProfilerEntry(NamedTuple):
    """A lock or a function that someone else's recording has to go through."""

    owner: Any
    name: str
    # Whether a call with these arguments will record.
    records: Callable[..., object] = lambda *_, **__: True


class Framework(Protocol):
    NAME: str

    def is_initialised(self) -> bool:
        """Whether the job has started it. Nothing here ever does."""

    def local_devices(self) -> tuple[DeviceInfo, ...]: ...

    def listen_for_compiles(self, listener: Callable[[str, float], None]) -> Action:
        """The listener gets a function's name and the seconds taken. Returns the undo."""

    def is_recording(self) -> bool:
        """Whether anyone's recording is running."""

    def start_private(self, levels: Levels, folder: Path) -> Action:
        """Start a profiler session of our own. Returns what stops it and writes into `folder`."""

    def start_public(self, levels: Levels, folder: Path) -> Action:
        """The same through the public profiler, for when the private one has moved."""

    def profiler_entries(self) -> list[ProfilerEntry]: ...

    def fence(self, go_on: Callable[[], bool], thread_root: CodeType | None) -> bool:
        """Wait for a thread's queued work while `go_on()`, and say whether it all finished."""

    def annotate(self, name: str, **stats: int) -> Any:
        """An open event in the native trace, with `__exit__` and `set_metadata`."""
