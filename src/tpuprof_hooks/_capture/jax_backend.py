"""JAX's native profiler."""

import contextlib
import functools
import importlib
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tpuprof_hooks._capture.backend import MOVED, Levels, exported_file
from tpuprof_hooks._model.observations import FENCE_NAME, DeviceInfo
from tpuprof_hooks._util.signals import pass_on_if_signalled, suppress_failure


def is_initialised() -> bool:
    """Whether the job has started JAX's backend.

    We never start it: jax.distributed.initialize() would then raise, and in a TensorFlow job
    it would take most of the GPU's memory.
    """
    # Another thread may be in the middle of importing it.
    if not hasattr(sys.modules.get("jax"), "live_arrays"):
        return False
    return bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", True))


def local_devices() -> tuple[DeviceInfo, ...]:
    if not is_initialised():
        return ()
    found = []
    for device in sys.modules["jax"].local_devices():
        stats: dict[str, int] = {}
        with suppress_failure():
            stats = device.memory_stats() or {}
        peak, used = stats.get("peak_bytes_in_use"), stats.get("bytes_in_use")
        found.append(DeviceInfo(device.platform, device.device_kind, peak, used))
    return tuple(found)


def wait_for_arrays(go_on: Callable[[], bool], arrays: list[Any] | None = None) -> bool:
    """Wait for some arrays, or all live ones. It polls, so a hung device cannot hang us."""
    if not is_initialised():
        return True
    began = time.monotonic()
    for array in arrays or sys.modules["jax"].live_arrays():
        while _is_pending(array):
            if not go_on():
                return False
            time.sleep(min(max((time.monotonic() - began) / 20, 5e-5), 2e-3))
    return True


class JaxBackend:
    name = "jax"
    # Set once the private session has failed at its stop, which cannot be tried out beforehand.
    _private_has_changed = False

    def __init__(self) -> None:
        self._jax = importlib.import_module("jax")
        self._annotation = self._jax.profiler.TraceAnnotation
        self._lock = threading.Lock()
        self._begin: Callable[[], None] | None = None
        self._end: Callable[[], Path | None] | None = None

    def is_recording(self) -> bool:
        with contextlib.suppress(*MOVED):
            if _public_state().profile_session is not None:
                return True
        return bool(getattr(self._jax.profiler.TraceAnnotation, "is_enabled", bool)())

    def start(self, levels: Levels, folder: Path) -> None:
        self._begin = functools.partial(self._start_now, levels, folder)
        self.start_if_waiting()

    def start_if_waiting(self) -> None:
        """An accelerator is recorded only if its backend is up first, so wait until it is.

        This is called again when JAX compiles, which it does before it can run anything.
        """
        with self._lock:
            if self._begin and is_initialised():
                begin, self._begin = self._begin, None
                begin()

    def _start_now(self, levels: Levels, folder: Path) -> None:
        profiler = self._jax.profiler
        options = profiler.ProfileOptions()
        options.host_tracer_level = levels.host
        options.python_tracer_level = levels.python
        if hasattr(options, "device_tracer_level"):  # Up to jax 0.12 it does not.
            options.device_tracer_level = levels.device
        self._end = _start_private(options, folder) if not self._private_has_changed else None
        if self._end is None:
            profiler.start_trace(str(folder), profiler_options=options)

            def end() -> Path | None:
                profiler.stop_trace()
                return exported_file(folder)

            self._end = end

    def stop(self) -> Path | None:
        with self._lock:
            end, self._begin, self._end = self._end, None, None
        try:
            return end() if end else None
        except MOVED:
            JaxBackend._private_has_changed = True
            raise

    def fence(self, go_on: Callable[[], bool]) -> bool:
        # Live arrays cover sharded work. One more tiny program covers results nobody kept.
        if not wait_for_arrays(go_on):
            return False
        with suppress_failure():
            return not is_initialised() or wait_for_arrays(go_on, [_tiny_program()()])
        return True

    def annotate_step(self, number: int) -> Any:
        # This is StepTraceAnnotation, at a third of its cost.
        return self._annotation("train", _r=1, step_num=number).__enter__()

    def devices(self) -> tuple[DeviceInfo, ...]:
        return local_devices()

    def public_lock(self) -> tuple[object, str]:
        return _public_state(), "lock"

    def public_starts(self) -> list[tuple[object, str]]:
        return [(self._jax.profiler, name) for name in ("start_trace", "trace")]


def _start_private(options: Any, folder: Path) -> Callable[[], Path] | None:
    """The raw session stops several times faster, because it writes no trace.json.gz."""
    try:
        session_class = importlib.import_module("jaxlib._profiler").ProfilerSession
        stop = session_class.stop
        session = session_class(options)
    except MOVED:
        return None

    def end() -> Path:
        path = folder / "jax.xplane.pb"
        path.write_bytes(stop(session))
        return path

    return end


def _public_state() -> Any:
    return importlib.import_module("jax._src.profiler")._profile_state


def _is_pending(array: Any) -> bool:
    try:
        return not array.is_deleted() and not array.is_ready()
    except Exception as error:  # Donated meanwhile, or the result of work that failed.
        pass_on_if_signalled(error)
        return False


@functools.cache
def _tiny_program() -> Callable[[], Any]:
    """Compiled ahead of time for one local device: no collective, and no later compile."""
    jax = sys.modules["jax"]

    def identity(value: Any) -> Any:
        return value

    identity.__name__ = FENCE_NAME
    value = jax.device_put(False, jax.local_devices()[0])
    return functools.partial(jax.jit(identity).lower(value).compile(), value)
