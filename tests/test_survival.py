"""Whatever goes wrong, the job ends as it would have without us. Each case is a real process."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest

import tpuprof_hooks

from support.processes import eventually, python, script
from support.training import initial, train_step

FIRST, SECOND, CUT = [3, 4, 5, 6, 7, 8], [13, 14], [3, 4, 5]


def survive(scenario):
    done = python("-m", "support.survivor", scenario, check=False)
    lines = [line for line in done.stderr.splitlines() if line.startswith("tpuprof: ")]
    # A scenario's own waiting is a stall, and is rightly reported as one.
    return done, [line for line in lines if not line.startswith("tpuprof: step ")]


def saved_steps():
    """The steps of each capture on disk. Reading them also shows that every file is whole."""
    summaries = [tpuprof_hooks.summarize(path) for path in Path("logs").rglob("*.xplane.pb")]
    assert not list(Path("logs").rglob("*.partial"))
    return sorted([step.number for step in summary.steps] for summary in summaries)


@pytest.fixture(scope="module")
def loss():
    weights = initial()
    for _ in range(16):
        weights = train_step(weights)
    return float(np.asarray(weights).sum())


@pytest.mark.parametrize(
    ("scenario", "warning", "saved"),
    [
        ("nothing", None, [FIRST, SECOND]),
        ("sigterm_with_a_handler", "SIGTERM came during a capture", [CUT, SECOND]),
        ("stop_that_never_ends", "still stopping", []),
        ("forks_during_an_rpc", None, [FIRST, SECOND]),
        ("their_recording_first", "skipped steps 3-8: another profiler is recording", [SECOND]),
        ("their_recording_during_ours", "another profiler started", [CUT, SECOND]),
        ("nested_capture", "skipped the block: a scheduled capture is recording", [FIRST, SECOND]),
        ("full_disk", "No space left on device", [SECOND]),
        ("full_temporary_disk", "No space left on device", [SECOND]),
        ("vanishing_logdir", None, [FIRST, SECOND]),
        ("taken_port", "is taken", [FIRST, SECOND]),
        ("killed_worker", "the worker was ended by signal 9", [FIRST, SECOND]),
        ("on_capture_raises", "on_capture raised SystemExit", [FIRST, SECOND]),
        ("failing_profiler", "CUPTI said no", [SECOND]),
        ("moved_private_api", None, [FIRST, SECOND]),
    ],
)
def test_the_job_goes_on(scenario, warning, saved, loss):
    done, warnings = survive(scenario)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["loss"] == loss
    assert [warning in line for line in warnings] == [True] * bool(warning), warnings
    assert saved_steps() == saved
    assert ("handled" in done.stderr) == (scenario == "sigterm_with_a_handler")


@pytest.mark.parametrize(
    ("scenario", "status", "warning_count", "saved"),
    [
        ("exception", 1, 1, [CUT]),
        ("ctrl_c", -signal.SIGINT, 1, [CUT]),
        ("sigterm", -signal.SIGTERM, 1, [CUT]),
        ("exit_during_a_stop", 7, 0, [FIRST]),
        ("exit_during_an_rpc", 7, 1, [[], FIRST]),
    ],
)
def test_the_job_ends_as_it_would_have(scenario, status, warning_count, saved):
    done, warnings = survive(scenario)
    assert (done.returncode, len(warnings)) == (status, warning_count), done.stderr
    assert saved_steps() == saved


def test_sigkill_leaves_no_half_file_and_no_worker():
    assert survive("sigkill_during_analysis")[0].returncode == -signal.SIGKILL
    status = Path(f"/proc/{Path('worker.pid').read_text()}/status")

    def is_gone():
        try:
            return "zombie" in status.read_text()
        except OSError:
            return True

    eventually(is_gone)
    assert saved_steps() in ([], [FIRST])


def test_a_script_without_a_main_guard_and_a_cell_that_runs_twice():
    job = script("""
        import tpuprof_hooks
        from support.training import initial, numbers, train_step

        print("top")
        weights, profiler = initial(), tpuprof_hooks.capture(steps=(1, 2))
        cell = "with profiler:\\n for _ in profiler.iterate(range(4)): train_step(weights)"
        exec(cell)
        exec(cell)
        print(numbers(profiler))
        tpuprof_hooks.capture().__enter__()  # Still recording at exit.
        train_step(weights)
    """)
    assert python(job).stdout == "top\n[[1, 2], [1, 2]]\n"
    assert saved_steps() == [[], [1, 2], [1, 2]]


def test_jax_is_recorded_from_its_start_without_our_starting_it():
    job = script("""
        import tpuprof_hooks

        with tpuprof_hooks.capture() as profiler:
            import jax
            jax.config.update("jax_num_cpu_devices", 2)  # This raises once JAX has started.
            from support.training import initial
            initial()
        assert jax.device_count() == 2
        print(any(op.scope == "encoder" for op in profiler.captures[0].summary.ops))
    """)
    assert python(job).stdout == "True\n"


@pytest.mark.skipif(os.name != "posix", reason="it needs signals")
def test_a_native_sigterm_handler_is_left_alone():
    job = script("""
        import faulthandler, signal, tpuprof_hooks
        from support.training import initial

        initial()
        faulthandler.register(signal.SIGTERM)  # In C, like jax.distributed's.
        with tpuprof_hooks.capture():
            signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
    """)
    assert python(job).stderr.count("most recent call first") >= 2


def test_a_native_handler_that_comes_during_a_capture_or_over_a_python_one_stays():
    job = script("""
        import faulthandler, signal, tpuprof_hooks
        from support.training import initial

        initial()
        with tpuprof_hooks.capture():
            faulthandler.register(signal.SIGTERM, all_threads=False)
        signal.raise_signal(signal.SIGTERM)
        faulthandler.unregister(signal.SIGTERM)
        signal.signal(signal.SIGTERM, print)
        faulthandler.register(signal.SIGTERM, all_threads=False)
        with tpuprof_hooks.capture():
            pass
        signal.raise_signal(signal.SIGTERM)
    """)
    done = python(job)
    assert (done.stderr.count("most recent call first"), done.stdout) == (2, "")


def test_our_handler_is_gone_from_a_forked_child_and_once_the_capture_is_saved():
    job = script("""
        import os, signal, tpuprof_hooks
        from tpuprof_hooks.recording.preemption import _get_native
        from support.processes import eventually
        from support.training import initial

        initial()
        with tpuprof_hooks.capture(steps=0) as profiler:
            for _ in profiler.iterate(range(1)):
                assert _get_native(signal.SIGTERM)
                if not os.fork():
                    os._exit(bool(_get_native(signal.SIGTERM)))
                assert os.wait()[1] == 0
            eventually(lambda: not _get_native(signal.SIGTERM))
        print(signal.getsignal(signal.SIGTERM).name)
    """)
    assert python(job).stdout == "SIG_DFL\n"


def test_a_signal_that_comes_during_a_collection_still_ends_the_job():
    job = script("""
        import gc, signal, sys, tpuprof_hooks

        heap = [[] for _ in range(2_000_000)]
        signal.signal(signal.SIGALRM, lambda *_: sys.exit(42))
        with tpuprof_hooks.capture(steps=[]):
            signal.setitimer(signal.ITIMER_REAL, 0.005)
            for _ in range(5):
                gc.collect()
    """)
    assert python(job, check=False).returncode == 42
