"""An exception from a signal handler is the job's, wherever in our code the signal came."""

import functools
import signal

import pytest

from tpuprof_hooks._util.console import Console


def plain(number, frame):
    raise TimeoutError


def without_arguments(number, frame, reason=None):
    del number, frame
    raise TimeoutError


def removing_itself(*arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise TimeoutError


class Trainer:
    def __call__(self, number, frame):
        del number, frame
        raise TimeoutError


@pytest.fixture(autouse=True)
def _restore_the_handler():
    before = signal.getsignal(signal.SIGUSR1)
    yield
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize(
    "handler",
    [
        plain,
        without_arguments,
        removing_itself,
        functools.partial(without_arguments, reason="preempted"),
        Trainer(),
        Trainer().__call__,
    ],
)
def test_it_passes_through_a_guard_and_our_own_failure_does_not(handler, warnings_of_ours):
    signal.signal(signal.SIGUSR1, handler)
    with pytest.raises(TimeoutError), Console().guard("wait"):
        signal.raise_signal(signal.SIGUSR1)
    with Console().guard("save"):
        raise TimeoutError
    assert warnings_of_ours() == ["tpuprof: could not save (TimeoutError). Training goes on."]
