"""Finds out which frameworks the job uses, without starting any."""

import importlib.util
import sys

from tpuprof_hooks._capture import jax_backend, tensorflow_backend
from tpuprof_hooks._capture.backend import Backend
from tpuprof_hooks._capture.jax_backend import JaxBackend
from tpuprof_hooks._capture.tensorflow_backend import TensorFlowBackend
from tpuprof_hooks._model.observations import DeviceInfo


def running(stated: str | None) -> str | None:
    """The framework that trains the model, once that is clear.

    TensorFlow imports JAX and Keras imports both, so an import shows nothing. A JAX job often
    runs tf.data, while a TensorFlow job has no reason to start JAX.
    """
    if stated:
        return stated
    if jax_backend.is_initialised():
        return "jax"
    return "tensorflow" if tensorflow_backend.is_initialised() else None


def local_devices(stated: str | None) -> tuple[DeviceInfo, ...]:
    if running(stated) == "jax":
        return jax_backend.local_devices()
    return tensorflow_backend.local_devices()


def backends(stated: str | None) -> list[Backend]:
    """The profilers to record with. The first one marks the steps."""
    if running(stated) == "jax":
        # Only TensorFlow's profiler sees tf.data.
        return [
            JaxBackend(),
            *([TensorFlowBackend()] if tensorflow_backend.is_initialised() else []),
        ]
    if stated:
        return [TensorFlowBackend()]
    # It may yet turn out to be either. JAX's recording waits until JAX starts.
    if sys.modules.get("tensorflow"):
        return [TensorFlowBackend(), *([JaxBackend()] if sys.modules.get("jax") else [])]
    if sys.modules.get("jax") or importlib.util.find_spec("jax"):
        return [JaxBackend()]
    if importlib.util.find_spec("tensorflow"):
        return [TensorFlowBackend()]
    raise ModuleNotFoundError("neither JAX nor TensorFlow is installed")
