"""What the controller needs from a framework's native profiler."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tpuprof_hooks.observations import DeviceInfo


class Levels(NamedTuple):
    host: int
    device: int
    python: int


class Backend(Protocol):
    """One framework, for the length of one recording."""

    name: str

    def is_recording(self) -> bool:
        """Whether anyone's recording is running in this framework."""

    def start(self, levels: Levels, folder: Path) -> None:
        """Start recording. `folder` is an empty one of its own."""

    def stop(self) -> Path | None:
        """Stop, from any thread, and return the XSpace file if there is one."""

    def fence(self, go_on: Callable[[], bool]) -> bool:
        """Wait for queued device work while `go_on()`, and say whether it all finished."""

    def annotate_step(self, number: int) -> Any:
        """An open step mark that XProf recognises, with `__exit__` and `set_metadata`."""

    def devices(self) -> tuple[DeviceInfo, ...]: ...

    def public_lock(self) -> tuple[object, str]:
        """The owner and name of the lock that the framework's own start function takes."""


class _Tripwire:
    def __init__(self, lock: Any, on_enter: Callable[[], None]) -> None:
        self._lock = lock
        self._on_enter = on_enter

    def __enter__(self) -> Any:
        self._on_enter()
        return self._lock.__enter__()

    def __exit__(self, *exception: object) -> Any:
        return self._lock.__exit__(*exception)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lock, name)


@contextlib.contextmanager
def giving_way(backend: Backend, give_way: Callable[[], None]) -> Iterator[None]:
    """Call `give_way` before any use of the framework's public profiler.

    A second recording beside ours would raise in the user's code, and JAX's would stay broken.
    Neither framework has a hook for this, but both take a lock first, however they are called.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, AttributeError):
            owner, name = backend.public_lock()
            lock = getattr(owner, name)
            setattr(owner, name, _Tripwire(lock, give_way))
            stack.callback(setattr, owner, name, lock)
        yield


def exported_file(folder: Path) -> Path | None:
    return next(folder.rglob("*.xplane.pb"), None)
