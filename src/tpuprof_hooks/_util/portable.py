"""Pickles the objects that users give as options, which may hold locks or be lambdas."""

import contextlib
import pickle
import sys
from typing import Any

from tpuprof_hooks._util.console import Console

_CLOUDPICKLES = ("cloudpickle", "ray.cloudpickle", "joblib.externals.cloudpickle")


class Portable:
    """Unpickles as the object itself or, if that cannot be pickled, as None with a warning."""

    def __init__(self, name: str, value: object) -> None:
        self._name, self._value = name, value

    def __reduce__(self) -> tuple[Any, ...]:
        for module in (pickle, *filter(None, map(sys.modules.get, _CLOUDPICKLES))):
            with contextlib.suppress(Exception):
                return pickle.loads, (module.dumps(self._value),)
        return _left_out, (self._name,)


def _left_out(name: str) -> None:
    Console().warn(f"{name} cannot be pickled, so this copy of the callback does without it.")
