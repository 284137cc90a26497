"""A training step for each framework, sized to the device."""

import abc
import importlib
import importlib.util
import os
import time
from collections.abc import Callable
from typing import Any

_MATMULS = 4
_TARGET_S, _SHORTEST_S = 0.007, 0.004
_FIRST_SIZE, _LARGEST_SIZE, _TILE = 128, 8192, 64


class Workload(abc.ABC):
    """A chain of square matmuls on one device. `step` does not wait for the device."""

    name: str
    version: str
    platform: str
    kind: str
    devices: list[Any]
    _state: Any
    _weights: Any
    _train_step: Callable[[Any, Any], Any]

    @abc.abstractmethod
    def _filled(self, rows: int, columns: int) -> Any:
        """An array on the device, made without compiling anything."""

    @abc.abstractmethod
    def wait(self) -> None: ...

    @abc.abstractmethod
    def all_reduce(self) -> Callable[[], float]:
        """A function that adds up a 1 from each device."""

    def error_of(self, platform: str) -> str:
        """Why the framework does not use that platform, if it says."""
        return ""

    def step(self) -> None:
        self._state = self._train_step(self._state, self._weights)

    def step_with_rows(self, rows: int) -> None:
        self._train_step(self._filled(rows, self.size), self._weights)

    def timed_step(self) -> float:
        began = time.perf_counter()
        self.step()
        self.wait()
        return time.perf_counter() - began

    def calibrate(self) -> None:
        size: int | None = _FIRST_SIZE
        while size:
            self.size = size
            self._state, self._weights = self._filled(size, size), self._filled(size, size)
            self.step_s = min(self.timed_step() for _ in range(5))
            size = next_size(size, self.step_s)


def next_size(size: int, step_s: float) -> int | None:
    """None if this size will do. Each one costs a compile, so there are few."""
    if step_s >= _SHORTEST_S or size >= _LARGEST_SIZE:
        return None
    growth = min((_TARGET_S / step_s) ** (1 / 3), 4.0)
    return min(max(round(size * growth / _TILE) * _TILE, size + _TILE), _LARGEST_SIZE)


def _averaging(rows: int, columns: int) -> Any:
    """Repeated products of these neither overflow nor reach the slow subnormal numbers."""
    import numpy as np

    return np.full((rows, columns), 1 / columns, np.float32)


class JaxWorkload(Workload):
    name = "jax"

    def __init__(self) -> None:
        self._jax = jax = importlib.import_module("jax")
        self.version, self.devices = jax.__version__, jax.local_devices()
        self.platform, self.kind = self.devices[0].platform, self.devices[0].device_kind

        def train_step(state: Any, weights: Any) -> Any:
            for _ in range(_MATMULS):
                state = jax.numpy.tanh(state @ weights)
            return state

        self._train_step = jax.jit(train_step)

    def _filled(self, rows: int, columns: int) -> Any:
        return self._jax.device_put(_averaging(rows, columns), self.devices[0])

    def wait(self) -> None:
        self._state.block_until_ready()

    def all_reduce(self) -> Callable[[], float]:
        import numpy as np

        jax, sharding = self._jax, self._jax.sharding
        mesh = sharding.Mesh(np.array(self.devices), ("devices",))
        split = sharding.NamedSharding(mesh, sharding.PartitionSpec("devices"))
        whole = sharding.NamedSharding(mesh, sharding.PartitionSpec())
        ones = jax.device_put(np.ones((len(self.devices), 65536), np.float32), split)
        total = jax.jit(lambda rows: rows.sum(0), out_shardings=whole)
        return lambda: float(np.asarray(total(ones))[0])

    def error_of(self, platform: str) -> str:
        try:
            self._jax.devices(platform)
        except RuntimeError as error:
            return str(error)
        return ""


class TensorFlowWorkload(Workload):
    name = "tensorflow"

    def __init__(self) -> None:
        self._tf = tf = importlib.import_module("tensorflow")
        self.version = tf.__version__
        self.devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices(
            "CPU"
        )
        self.platform = self.kind = self.devices[0].device_type.lower()
        if gpus := tf.config.get_visible_devices("GPU"):
            self.kind = tf.config.experimental.get_device_details(gpus[0]).get("device_name", "gpu")

        def train_step(state: Any, weights: Any) -> Any:
            for _ in range(_MATMULS):
                state = tf.tanh(state @ weights)
            return state

        self._train_step = tf.function(train_step, autograph=False)

    def _filled(self, rows: int, columns: int) -> Any:
        return self._tf.identity(_averaging(rows, columns))

    def wait(self) -> None:
        if self.platform != "cpu":  # On a CPU, a call's work is done when it returns.
            self._tf.test.experimental.sync_devices()

    def all_reduce(self) -> Callable[[], float]:
        tf = self._tf
        strategy = tf.distribute.MirroredStrategy([device.name for device in self.devices])

        def on_each() -> Any:
            return tf.distribute.get_replica_context().all_reduce("SUM", tf.ones(65536))

        total = tf.function(lambda: strategy.run(on_each), autograph=False)
        return lambda: float(strategy.experimental_local_results(total())[0].numpy()[0])


_WORKLOADS: dict[str, Callable[[], Workload]] = {
    "jax": JaxWorkload,
    "tensorflow": TensorFlowWorkload,
}


def choose(asked: str, keras_backend: str, installed: list[str]) -> str:
    if not installed:
        raise ModuleNotFoundError("neither JAX nor TensorFlow is installed")
    return asked or (keras_backend if keras_backend in installed else installed[0])


def start(asked: str) -> Workload:
    installed = list(filter(importlib.util.find_spec, _WORKLOADS))
    workload = _WORKLOADS[choose(asked, os.environ.get("KERAS_BACKEND", ""), installed)]()
    # A TPU's runtime needs this one to start. From here on it would only give us a rank.
    os.environ.pop("TPU_WORKER_ID", None)
    workload.calibrate()
    return workload
