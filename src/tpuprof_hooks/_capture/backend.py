"""What the controller needs from a framework's native profiler."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tpuprof_hooks._model.observations import DeviceInfo

# JAX lets about this many programs wait on a device, so the host can be as many steps ahead.
QUEUE_DEPTH = 32
# What using a private name raises once a framework has moved it, or changed its arguments.
MOVED = (ImportError, AttributeError, TypeError)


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

    def public_starts(self) -> list[tuple[object, str]]:
        """The owners and names of the public functions that start a recording."""


class _Tripwire:
    """Stands in for a lock or a function."""

    def __init__(self, original: Any, on_use: Callable[[], None]) -> None:
        self._original = original
        self._on_use = on_use

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self._on_use()
        return self._original(*arguments, **keywords)

    def __enter__(self) -> Any:
        self._on_use()
        return self._original.__enter__()

    def __exit__(self, *exception: object) -> Any:
        return self._original.__exit__(*exception)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


@contextlib.contextmanager
def giving_way(backend: Backend, give_way: Callable[[], None]) -> Iterator[None]:
    """Call `give_way` before any use of the framework's public profiler.

    A second recording beside ours would raise in the user's code, and JAX's would stay broken.
    Neither framework has a hook for this, but both take a private lock first, however they are
    called. Should that move, the public functions serve, unless they were imported by name.
    """
    try:
        places = [backend.public_lock()]
        getattr(*places[0])
    except MOVED:
        places = backend.public_starts()
    with contextlib.ExitStack() as stack:
        for owner, name in places:
            original = getattr(owner, name)
            stack.callback(setattr, owner, name, original)
            setattr(owner, name, _Tripwire(original, give_way))
        yield


def exported_file(folder: Path) -> Path | None:
    return next(folder.rglob("*.xplane.pb"), None)
