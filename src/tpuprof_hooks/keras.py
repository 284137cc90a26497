"""The front door for Keras 3, on JAX or TensorFlow, and for tf_keras."""

import importlib
import math
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any, Unpack

from tpuprof_hooks._model.observations import Hints
from tpuprof_hooks._options.options import Keywords, is_disabled, resolve
from tpuprof_hooks._probes.stacks import StackReader, frames
from tpuprof_hooks._run.run import Run
from tpuprof_hooks._util.console import Console
from tpuprof_hooks._util.signals import suppress_failure
from tpuprof_hooks.errors import OptionError
from tpuprof_hooks.summary import Capture

__all__ = ["TPUProfileCallback"]

_only_legacy = "tf_keras" in sys.modules and "keras" not in sys.modules
_keras = importlib.import_module("tf_keras" if _only_legacy else "keras")
_Callback: Any = _keras.callbacks.Callback
_BACKENDS = ("jax", "tensorflow")


class TPUProfileCallback(_Callback):  # type: ignore[misc]
    """Profiles chosen steps of `fit`, and watches the rest.

        profiler = TPUProfileCallback(steps=(100, 110))   # steps 100 to 110, across epochs
        model.fit(data, callbacks=[profiler])
        profiler.captures[0].summary.findings

    It takes the options of `capture()`. A bad one raises OptionError here.
    """

    # There is no batch-end hook here, and `self.model` is never read: on JAX, either would make
    # Keras wait for the device on every step. This flag tells tf_keras not to.
    _supports_tf_logs = True

    def __init__(self, **options: Unpack[Keywords]) -> None:
        super().__init__()
        self._options = None if is_disabled() else resolve(options)
        backend = _keras.backend.backend()
        if self._options and backend not in _BACKENDS and "tf_keras" not in sys.modules:
            raise OptionError(
                f"Keras runs on {backend!r}, which has no XProf profiler. "
                "Set KERAS_BACKEND to 'jax' or 'tensorflow' before importing keras."
            )
        self.captures: list[Capture] = []
        self._run: Run | None = None
        self._trained: Any = None
        self._was_trained = False
        self._iterations: int | None = None
        self._epoch_began_at: int | None = None
        # The number of the epoch's first step, once it is known.
        self._first: int | None = None
        self._batch: int | None = None
        self._per_call = 1
        self._epoch_steps: int | None = None
        self._last_length: int | None = None

    @property
    def address(self) -> str | None:
        """The gRPC server's `host:port`, while `fit` runs."""
        return self._run.address if self._run else None

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        self._trained = model
        self._was_trained = getattr(model, "train_function", None) is not None

    def on_train_begin(self, logs: Any = None) -> None:
        if self._options is None:
            return
        with Console().guard("start"):
            model, caller = self._trained, sys._getframe(1)
            fit = next((frame for frame in frames(caller) if frame.f_code.co_name == "fit"), None)
            legacy = any(kind.__module__.startswith("tf_keras.") for kind in type(model).__mro__)
            framework = "tensorflow" if legacy else _keras.backend.backend()
            self._first = self._batch = self._last_length = self._run = None
            self._per_call = int(getattr(model, "steps_per_execution", None) or 1)
            # People pass steps_per_epoch as a NumPy integer, or as a float.
            self._epoch_steps = math.ceil((self.params or {}).get("steps") or 0) or None
            self._iterations = _iterations(model)
            self._run = run = Run(self._options, self.captures, caller, framework, fit)
            run.begin_loop(caller)
            run.console.bar_is_open = (self.params or {}).get("verbose") in (1, "auto")
            with run.console.guard("read fit()'s arguments"):
                run.job.hints = _hints(run.job.stacks, fit)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if run := self._run:
            with run.console.guard("count the steps"):
                if self._first is None:
                    self._first = self._resumed_at(epoch, _iterations(self._trained))
                self._epoch_began_at = _batches_trained(self._trained)
                run.pause()
                run.resume()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if run := self._run:
            number, count = (self._first or 0) + batch, self._per_call
            if count > 1:
                if self._epoch_steps and 0 < self._epoch_steps - batch < count:
                    count = self._epoch_steps - batch
                # The call before may have been the epoch's last, and not have reached the
                # window's end. Asking waits for the device, but so does ending the window.
                if run.would_end_window(number) and -count < self._ran_since(batch) < 0:
                    self._end_epoch(run)
                    return
            self._batch = batch
            run.begin_steps(number, count)

    def on_test_begin(self, logs: Any = None) -> None:
        if run := self._run:
            # Another callback may evaluate in the middle of an epoch.
            if not any(f.f_code.co_name.startswith("on_") for f in frames(sys._getframe(2))):
                self._end_epoch(run)
            run.pause()

    def on_test_end(self, logs: Any = None) -> None:
        if run := self._run:
            run.resume()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if run := self._run:
            self._end_epoch(run)

    def on_train_end(self, logs: Any = None) -> None:
        run, self._run = self._run, None
        if run:
            run.console.bar_is_open = False
            try:
                run.end_loop()
            finally:
                run.close()

    def _resumed_at(self, epoch: int, iterations: int | None) -> int:
        """A further `fit` of a model that this process has trained counts from 0 again."""
        if self._was_trained and epoch == 0 and iterations == self._iterations:
            return 0
        return iterations or epoch * (self._epoch_steps or 0)

    def _end_epoch(self, run: Run) -> None:
        """Keras announces a batch before it loads it, so the last call may be short or empty."""
        batch, self._batch = self._batch, None
        if batch is None:
            return
        count = self._per_call
        if self._epoch_steps and batch + count >= self._epoch_steps:
            count = self._epoch_steps - batch
        elif not getattr(self._trained, "stop_training", False):
            ran = self._ran_since(batch)
            # An unknown length is found by running out, and inside a graph the optimizer may
            # count that call too.
            ran_out = count == 1 and not self._epoch_steps and self._last_length in (None, batch)
            count = ran if -count < ran <= count and not ran_out else 0
        self._last_length = batch + count
        self._first = (self._first or 0) + batch + count
        run.end_loop(count)

    def _ran_since(self, batch: int) -> int:
        """How many steps have run since this batch of the epoch, or 0 if unknown."""
        before, now = self._epoch_began_at, _batches_trained(self._trained)
        return 0 if before is None or now is None else now - before - batch

    # tf_keras asks these of every callback.
    def _implements_train_batch_hooks(self) -> bool:
        return self._options is not None

    def _implements_test_batch_hooks(self) -> bool:
        return False

    def _implements_predict_batch_hooks(self) -> bool:
        return False

    def _repr_html_(self) -> str | None:
        return self.captures[-1].summary._repr_html_() if self.captures else None


def _iterations(model: Any) -> int | None:
    """How many batches the optimizer has seen. Reading it waits for the device."""
    with suppress_failure():
        # On JAX the variables are detached during an epoch, unless a callback asks for them.
        sync = getattr(model, "state_sync", None) or getattr(model, "jax_state_sync", None)
        if sync:
            sync()
        optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
        # With gradient accumulation, the public count is of updates.
        raw = getattr(optimizer, "_iterations", None)
        return int((optimizer.iterations if raw is None else raw).numpy())
    return None


def _batches_trained(model: Any) -> int | None:
    """tf_keras's optimizer may also count the step whose batch never came; its model does not."""
    with suppress_failure():
        return int(model._train_counter.numpy())
    return _iterations(model)


def _hints(stacks: StackReader, fit: FrameType | None) -> Hints:
    """The user's loader and batch-end hook, which may never be on the training thread's stack."""
    if fit is None:
        return Hints()
    arguments = fit.f_locals
    data = arguments.get("x")
    loader = stacks.source_of(getattr(type(data), "__getitem__", None)) or stacks.source_of(data)
    callbacks: Iterable[Any] = getattr(arguments.get("callbacks"), "callbacks", ())
    hooks = (
        (hook, type(callback).__name__)
        for callback in callbacks
        for hook in (callback.on_train_batch_end, callback.on_batch_end)
        if not (getattr(callback, "async_safe", False) or getattr(hook, "_is_default", False))
    )
    # Keras adds the progress bar after it has decided whether to wait.
    hook, name = next((found for found in hooks if found[1] != "ProgbarLogger"), (None, None))
    return Hints(loader, stacks.source_of(hook), name)
