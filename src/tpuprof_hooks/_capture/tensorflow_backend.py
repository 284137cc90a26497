"""TensorFlow's native profiler."""

import contextlib
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tpuprof_hooks._capture.backend import MOVED, Levels, exported_file
from tpuprof_hooks._model.observations import DeviceInfo
from tpuprof_hooks._util.signals import suppress_failure


def is_initialised() -> bool:
    """Whether TensorFlow has run anything. After that the job cannot configure its devices."""
    if not sys.modules.get("tensorflow"):
        return False
    try:
        context = sys.modules["tensorflow.python.eager.context"].context_safe()
        return context is not None and bool(context._initialized)
    except (KeyError, *MOVED):
        return True


def local_devices() -> tuple[DeviceInfo, ...]:
    if not is_initialised():
        return ()
    config = sys.modules["tensorflow"].config
    found = []
    for platform in ("GPU", "TPU"):
        for index, _ in enumerate(config.get_visible_devices(platform)):
            memory = {}
            with suppress_failure():
                memory = config.experimental.get_memory_info(f"{platform}:{index}")
            peak, used = memory.get("peak"), memory.get("current")
            found.append(DeviceInfo(platform.lower(), None, peak, used))
    return tuple(found) or (DeviceInfo("cpu", "cpu"),)


class TensorFlowBackend:
    name = "tensorflow"
    # Set once the private session has failed at its stop, which cannot be tried out beforehand.
    _private_has_changed = False

    def __init__(self) -> None:
        self._tf = importlib.import_module("tensorflow")
        self._end: Callable[[], object] | None = None
        self._folder = Path()

    def is_recording(self) -> bool:
        with contextlib.suppress(*MOVED):
            if self._public_module()._profiler is not None:
                return True
            return bool(importlib.import_module("tensorflow.python.profiler.trace").enabled())
        return False

    def start(self, levels: Levels, folder: Path) -> None:
        profiler = self._tf.profiler.experimental
        options = profiler.ProfilerOptions(levels.host, levels.python, levels.device)
        self._folder = folder
        # TensorFlow 2.22 logs a line for each option that it is given, and then ignores it.
        usual = profiler.ProfilerOptions()._asdict()
        if all(device.platform == "cpu" for device in local_devices() or [DeviceInfo("")]):
            usual["device_tracer_level"] = levels.device
        changed = {key: value for key, value in options._asdict().items() if value != usual[key]}
        # With a session of our own, nobody's public stop() can end ours, nor ours theirs.
        if not self._private_has_changed:
            with contextlib.suppress(*MOVED):
                session = self._public_module()._pywrap_profiler.ProfilerSession()
                end = session.export_to_tb
                session.start(str(folder), changed)
                self._end = end
                return
        profiler.start(str(folder), options)
        self._end = profiler.stop

    def stop(self) -> Path | None:
        end, self._end = self._end, None
        if end is None:
            return None
        try:
            end()
        except MOVED:
            TensorFlowBackend._private_has_changed = True
            raise
        return exported_file(self._folder)

    def fence(self, go_on: Callable[[], bool]) -> bool:
        # On a CPU, a call's work is done when it returns.
        if any(device.platform != "cpu" for device in local_devices()):
            try:
                self._tf.test.experimental.sync_devices()
            except RuntimeError:  # Inside a graph, or with an asynchronous executor.
                return False
        return True

    def annotate_step(self, number: int) -> Any:
        return self._tf.profiler.experimental.Trace("train", step_num=number, _r=1)

    def devices(self) -> tuple[DeviceInfo, ...]:
        return local_devices()

    def public_lock(self) -> tuple[object, str]:
        return self._public_module(), "_profiler_lock"

    def public_starts(self) -> list[tuple[object, str]]:
        return [(self._tf.profiler.experimental, name) for name in ("start", "Profile")]

    @staticmethod
    def _public_module() -> Any:
        return importlib.import_module("tensorflow.python.profiler.profiler_v2")
