"""Listens for compiles. Listeners run inside the user's calls, so nothing gets out of them."""

import contextlib
import importlib
import re
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from tpuprof_hooks._capture.backend import MOVED
from tpuprof_hooks._model.observations import FENCE_NAME, HostEvent
from tpuprof_hooks._probes.stacks import StackReader
from tpuprof_hooks._util.signals import suppress_failure

_PHASE_GAP_NS = 50_000_000
_MOST_NAMES = 10_000
_JIT_NAME = re.compile(r"p?(?:jit|map)(?:\((.*)\)|_(.*))")

_Listener = Callable[[str, int, bool], None]


class _Hooks:
    """One for the process, since jax 0.6 cannot take a listener back."""

    def __init__(self) -> None:
        self.listeners: tuple[_Listener, ...] = ()
        self._hooked: set[str] = set()
        self._names: set[str] = set()
        self._phase = threading.local()

    def hook(self) -> None:
        """Hook the frameworks that have been imported by now."""
        for name in ("jax", "tensorflow"):
            if sys.modules.get(name) and name not in self._hooked:
                self._hooked.add(name)
                with contextlib.suppress(*MOVED):
                    if name == "jax":
                        monitoring = importlib.import_module("jax.monitoring")
                        monitoring.register_event_duration_secs_listener(self._on_jax_event)
                    else:
                        transform = "tensorflow.python.eager.polymorphic_function.transform"
                        callbacks = importlib.import_module(transform).CONCRETE_FUNCTION_CALLBACKS
                        callbacks.append(self._on_tensorflow_trace)

    def _on_jax_event(self, event: str, duration_secs: float, **details: Any) -> None:
        """Tracing, lowering and compiling are reported in turn. Together they are one compile."""
        with suppress_failure():
            if not event.startswith("/jax/core/compile/"):
                return
            now = time.time_ns()
            start = now - int(duration_secs * 1e9)
            before = getattr(self._phase, "last", None)
            if before and before[0] != event and 0 <= start - before[2] < _PHASE_GAP_NS:
                start = before[1]
            self._phase.last = (event, start, now)
            if event.endswith("backend_compile_duration"):
                self._phase.last = None
                name = str(details.get("fun_name", "a function"))
                match = _JIT_NAME.fullmatch(name)
                self._report((match[1] or match[2]) if match else name, start)

    def _on_tensorflow_trace(self, function: Any) -> None:
        """TensorFlow says that it traced a function, but not how long that took."""
        with suppress_failure():
            if not (name := str(function.graph.name)).startswith("Dataset_"):
                self._report(name, 0)

    def _report(self, name: str, start_ns: int) -> None:
        repeated = name in self._names
        if len(self._names) < _MOST_NAMES:
            self._names.add(name)
        for listener in self.listeners if name != FENCE_NAME else ():
            listener(name, start_ns, repeated)


_HOOKS = _Hooks()


class Compiles:
    """Passes compiles to `sink`, on the thread where they happen."""

    def __init__(self, stacks: StackReader, sink: Callable[[HostEvent], None]) -> None:
        self._stacks = stacks
        self._sink = sink

    def start(self) -> None:
        _HOOKS.listeners += (self._on_compile,)
        _HOOKS.hook()

    def stop(self) -> None:
        _HOOKS.listeners = tuple(f for f in _HOOKS.listeners if f != self._on_compile)

    def hook(self) -> None:
        """Call this again whenever a framework may have been imported."""
        _HOOKS.hook()

    def _on_compile(self, name: str, start_ns: int, repeated: bool) -> None:
        now, source = time.time_ns(), self._stacks.user_source(sys._getframe())
        self._sink(HostEvent("compile", start_ns or now, now, name, source, repeated))
