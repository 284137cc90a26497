"""The stack reader, on literal stacks."""

from types import SimpleNamespace

import pytest

from tpuprof_hooks._probes.sampler import recording_period_s
from tpuprof_hooks._probes.stacks import StackReader

from support.processes import python, script

LOOP = "__main__:train"


def stack(*entries):
    """Frames for "module:function" entries, outermost first. A * makes one a generator."""
    frame = None
    for entry in entries:
        module, _, name = entry.rstrip("*").partition(":")
        folder = "/project" if module in ("__main__", "data") else "/env/site-packages"
        template = (lambda: (yield)) if entry.endswith("*") else (lambda: None)
        code = template.__code__.replace(
            co_filename=f"{folder}/{module}.py", co_name=name.rpartition(".")[2], co_qualname=name
        )
        frame = SimpleNamespace(
            f_code=code, f_globals={"__name__": module}, f_lineno=7, f_lasti=0, f_back=frame
        )
    return frame


def place(*called):
    reader = StackReader(stack(LOOP))
    reader.set_loop(stack(LOOP))
    return reader.place(stack(LOOP, *called))


@pytest.mark.parametrize(
    ("called", "activity", "function", "callee"),
    [
        ([], "user", "train", None),
        (["data:save"], "user", "save", None),
        (["data:save", "pickle:dump"], "user", "save", "pickle.dump"),
        (["data:batches*", "data:decode"], "input", "decode", None),
        (["data:Loader.__next__"], "input", "__next__", None),
        (["grain._src:Iterator.__next__", "data:resize"], "input", "resize", None),
        (["tpuprof_hooks._run.loops:StepCounter.next_item", "data:f"], "input", "f", None),
        (["jax._src.array:ArrayImpl._value"], "sync", "train", "jax.ArrayImpl._value"),
        (["jax._src.pjit:call", "jax._src.compiler:compile"], "compile", "train", "jax.call"),
        (["jax._src.numpy:add"], "framework", "train", "jax.add"),
        (["keras.src.trainer:fit", "keras.src.saving:save"], "user", "train", "keras.save"),
    ],
)
def test_what_a_stack_is_doing(called, activity, function, callee):
    found = place(*called)
    assert (found.activity, found.source.function, found.callee) == (activity, function, callee)
    assert found.in_loop == (function == "train")


def test_a_wait_for_another_thread_is_told_from_work():
    assert place("queue:Queue.get", "threading:Condition.wait").waits_for_thread
    assert not place("data:batches*").waits_for_thread


def test_an_installed_program_that_uses_us_is_the_user_s_code():
    frames = stack("trainer.main:run", "numpy.linalg:solve")
    assert StackReader(stack("trainer.main:run")).user_source(frames).function == "run"
    assert StackReader(stack(LOOP)).user_source(frames) is None


@pytest.mark.parametrize(
    ("between", "function"),
    [
        ([], None),
        (["tqdm.std:tqdm.__iter__*"], None),
        (["flax:prefetch*", "flax:fill"], "prefetch"),
    ],
)
def test_an_iterator_that_may_read_ahead(between, function):
    source = StackReader(None).reader_source(stack(LOOP, *between))
    assert (source and source.function) == function


@pytest.mark.parametrize(
    ("seconds", "steps", "samples", "period_ms"),
    [(0.1, 1, 0, 2), (0.5, 5, 0, 5), (9, 90, 0, 10), (0.1, 100, 0, 10), (60, 9, 5000, 14)],
)
def test_the_sampling_period(seconds, steps, samples, period_ms):
    assert recording_period_s(seconds, steps, samples) * 1000 == pytest.approx(period_ms)


def test_a_collection_while_we_walk_a_running_thread_s_stack_crashes_nothing():
    """JAX's gc callback is in Python, so like this one it lets other threads run."""
    job = script("""
        import gc, itertools, threading, time
        from tpuprof_hooks._probes.stacks import frames, other_threads

        def dive(depth):
            return dive(depth - 1) if depth else time.sleep(0)

        def other(a=1.5, b=2, c="x"):
            return [dive(2) for _ in "ab"]

        def sample():
            kept = []
            for number in range(2000):
                gc.set_threshold(1 + number % 9, 10**6)
                kept.append([*frames(other_threads()[threading.main_thread().ident])])
            assert all(stack[-1].f_code.co_name == "<module>" for stack in kept)
            print("whole")

        def let_training_run(phase, _):
            if threading.current_thread() is sampler:
                time.sleep(1e-5)

        sampler = threading.Thread(target=sample)
        gc.callbacks.append(let_training_run)
        sampler.start()
        for number in itertools.takewhile(lambda _: sampler.is_alive(), itertools.count()):
            dive(number % 7) if number % 2 else other()
    """)
    assert python(job).stdout == "whole\n"
