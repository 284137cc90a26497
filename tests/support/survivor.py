"""A job in which one thing goes wrong. It prints its loss, and the steps that were captured.

Each scenario is a generator that sets the trouble up, yields options and what to do at certain
steps, and may then check something. The windows are steps 3-8 and 13-14.
"""

import contextlib
import errno
import json
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import jax
import numpy as np

import tpuprof_hooks
from tpuprof_hooks.delivery.worker_process import WorkerProcess
from tpuprof_hooks.recording.jax_backend import JaxBackend

from support.processes import eventually
from support.training import initial, numbers, train_step

WINDOWS = [(3, 8), (13, 14)]
profiler = None


def throw(error):
    def action(*_, **__):
        raise error

    return action


def settle():
    eventually(lambda: not profiler._run._is_capturing())


def once(owner, name, replacement):
    """Replace a function for its next call."""
    original = getattr(owner, name)

    def first(*arguments, **keywords):
        setattr(owner, name, original)
        return replacement(original, *arguments, **keywords)

    setattr(owner, name, first)


def nothing():
    yield {}, {}


def exception():
    yield {}, {6: throw(ZeroDivisionError())}


def ctrl_c():
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield {}, {6: lambda: os.killpg(0, signal.SIGINT) or time.sleep(5)}


def sigterm():
    yield {}, {6: lambda: signal.raise_signal(signal.SIGTERM)}


def sigterm_with_a_handler():
    signal.signal(signal.SIGTERM, lambda *_: print("handled", file=sys.stderr))
    yield {}, {6: lambda: signal.raise_signal(signal.SIGTERM)}


def sigkill_during_analysis():
    def kill():
        worker = eventually(lambda: profiler._run._delivery._publisher.worker._process)
        Path("worker.pid").write_text(str(worker.pid))
        os.kill(os.getpid(), signal.SIGKILL)

    yield {}, {9: kill}


def slow_stop(seconds):
    once(JaxBackend, "stop", lambda stop, self: time.sleep(seconds) or stop(self))


def exit_during_a_stop():
    slow_stop(1)
    yield {}, {9: lambda: sys.exit(7)}


def stop_that_never_ends():
    slow_stop(1000)
    yield {"close_timeout_secs": 1, "steps": WINDOWS[:1]}, {}


def in_flight():
    from support.rpc import profile

    def call():
        with contextlib.suppress(Exception):
            profile(profiler.address, duration_ms=200_000, timeout=300)

    threading.Thread(target=call, daemon=True).start()
    eventually(lambda: profiler._run._director.is_recording)


def exit_during_an_rpc():
    yield {}, {10: lambda: [settle(), in_flight(), sys.exit(7)]}


def forks_during_an_rpc():
    def fork():
        context = multiprocessing.get_context("fork")
        children = [context.Process(target=time.sleep, args=(0.01,)) for _ in range(20)]
        for child in children:
            child.start()
        for child in children:
            child.join()
        assert {child.exitcode for child in children} == {0}
        profiler._run._director.recording.stop(discard=True)

    yield {}, {10: lambda: [settle(), in_flight(), fork()]}


def theirs(start, stop):
    yield {}, {start: lambda: jax.profiler.start_trace("theirs"), stop: jax.profiler.stop_trace}
    assert tpuprof_hooks.summarize("theirs").duration_s


def their_recording_first():
    yield from theirs(1, 10)


def their_recording_during_ours():
    yield from theirs(6, 10)


def nested_capture():
    def inner():
        with tpuprof_hooks.capture():
            pass

    yield {}, {5: inner}


def full_disk():
    def fill(original, source, target):
        Path(target).write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    once(shutil, "copyfile", fill)
    yield {}, {}
    assert profiler.captures[0].path.exists()
    shutil.rmtree(profiler.captures[0].path.parents[3])


def full_temporary_disk():
    once(Path, "write_bytes", throw(OSError(errno.ENOSPC, "No space left on device")))
    yield {}, {}


def vanishing_logdir():
    Path("logs").mkdir()
    yield {}, {5: lambda: shutil.rmtree("logs")}


def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        yield {"address": taken.getsockname()[1]}, {}


def killed_worker():
    def run(original, self, *arguments):
        threading.Thread(target=lambda: eventually(lambda: self._process).kill()).start()
        return original(self, *arguments)

    once(WorkerProcess, "run", run)
    yield {}, {}


def on_capture_raises():
    yield {"on_capture": throw(SystemExit(3))}, {}


def failing_profiler():
    once(JaxBackend, "start", throw(RuntimeError("CUPTI said no")))
    yield {}, {}


def moved_private_api():
    sys.modules["jaxlib._profiler"] = None
    yield {}, {}


def main(name):
    global profiler
    scenario = globals()[name]()
    options, actions = next(scenario)
    weights = initial()
    profiler = tpuprof_hooks.capture(**{"steps": WINDOWS, "quiet": True} | options)
    with profiler:
        for number in profiler.iterate(range(16)):
            actions.get(number, int)()
            weights = train_step(weights)
    next(scenario, None)
    print(json.dumps({"loss": float(np.asarray(weights).sum()), "steps": numbers(profiler)}))


if __name__ == "__main__":
    main(sys.argv[1])
