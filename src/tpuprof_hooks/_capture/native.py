"""Runs the frameworks' native profilers for one recording."""

import contextlib
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tpuprof_hooks._capture.plan import BusyError
from tpuprof_hooks._probes import frameworks
from tpuprof_hooks._probes.framework import MOVED, Action, Framework, Levels, ProfilerEntry
from tpuprof_hooks._util.changes import Change, Kind, replace_attribute
from tpuprof_hooks._util.console import Console
from tpuprof_hooks._util.signals import suppress_failure
from tpuprof_hooks._util.storage import temporary_folder

# The frameworks whose private session failed at its stop, which cannot be tried out beforehand.
_private_has_changed: set[str] = set()


class NativeProfilers:
    """The first framework is the one that has to work. Any other is a bonus."""

    def __init__(self, wanted: list[Framework], levels: Levels, console: Console) -> None:
        if wanted[0].is_recording():
            raise BusyError("another profiler is recording")
        self._first, self._levels, self._console = wanted[0], levels, console
        self._lock = threading.Lock()
        self._not_started = [each for each in wanted if not each.is_recording()]
        self._sessions: dict[str, Change] = {}
        self.folder = folder = temporary_folder("tpuprof-")
        self.folder_change = Change(Kind.TEMPORARY_FOLDER, lambda: shutil.rmtree(folder, True))

    def start(self) -> None:
        """JAX records an accelerator only if its backend is up first, so it may have to wait.

        This is called again when JAX compiles, which it does before it can run anything.
        """
        with self._lock:
            for framework in list(self._not_started):
                if framework is not frameworks.JAX or framework.is_initialised():
                    self._not_started.remove(framework)
                    with self._failures_of(framework, "start"):
                        self._start(framework)

    def stop(self) -> dict[str, Path]:
        """Each framework's XSpace file."""
        with self._lock:
            self._not_started = []
        with contextlib.ExitStack() as stops:
            for name, session in self._sessions.items():
                stops.enter_context(self._failures_of(frameworks.ALL[name], "stop"))
                stops.enter_context(session)
        files = self.folder.rglob("*.xplane.pb")
        return {file.relative_to(self.folder).parts[0]: file for file in files}

    def _failures_of(self, framework: Framework, verb: str) -> Any:
        guard = self._console.guard(f"{verb} {framework.NAME}'s profiler")
        return contextlib.nullcontext() if framework is self._first else guard

    def _start(self, framework: Framework) -> None:
        name, levels, folder = framework.NAME, self._levels, self.folder / framework.NAME
        if framework is not self._first:  # Two tracers cannot share a GPU, or the interpreter.
            levels = Levels(levels.host, levels.device if framework is frameworks.JAX else 0, 0)
        end: Action | None = None
        if name not in _private_has_changed:
            with contextlib.suppress(*MOVED):
                end = framework.start_private(levels, folder)
        stop = end or framework.start_public(levels, folder)

        def undo() -> None:
            with contextlib.suppress(OSError):  # The temporary folder may have vanished.
                self.folder.mkdir(0o700, parents=True, exist_ok=True)
                folder.mkdir(exist_ok=True)
            try:
                stop()
            except MOVED:
                _private_has_changed.add(name)
                raise

        self._sessions[name] = Change(Kind.NATIVE_PROFILER, undo)


def guard_entry(entry: ProfilerEntry, give_way: Callable[[], None]) -> Change:
    """Call `give_way` before someone else records.

    A second recording beside ours would raise in the user's code, and JAX's would stay broken.
    """
    tripwire = _Tripwire(getattr(entry.owner, entry.name), entry.records, give_way)
    return replace_attribute(Kind.PROFILER_GUARD, entry.owner, entry.name, tripwire)


class _Tripwire:
    """Stands in for a lock or a function."""

    def __init__(self, original: Any, records: Callable[..., object], give_way: Action) -> None:
        self._original, self._records, self._give_way = original, records, give_way

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        with suppress_failure():
            if self._records(*arguments, **keywords):
                self._give_way()
        return self._original(*arguments, **keywords)

    def __enter__(self) -> Any:
        self._give_way()
        return self._original.__enter__()

    def __exit__(self, *exception: object) -> Any:
        return self._original.__exit__(*exception)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)
