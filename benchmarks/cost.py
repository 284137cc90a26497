"""What we cost, beside our peers. Name rows to run only those."""

import contextlib
import functools
import gc
import importlib.util
import os
import socket
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "jax")

import jax
import jax.numpy as jnp
import numpy as np
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import tpuprof_hooks

from measure import interleaved, report, report_absolute, whole_process

clock = time.perf_counter
ROWS = {}
XPROF = """
import sys
from xprof.convert.raw_to_tool_data import xspace_to_tool_data as convert
for tool in ("overview_page", "hlo_stats"):
    assert convert(sys.argv[1:], tool, {"use_saved_result": False})[0]
"""


def row(function):
    ROWS[function.__name__] = function
    return function


def profiler(**options):
    return tpuprof_hooks.capture(**{"quiet": True, "steps": []} | options)


def metrics():
    return MeterProvider([InMemoryMetricReader()], shutdown_on_exit=False)


@jax.jit
def matmul_step(weights):
    return jnp.tanh(weights @ weights)


@functools.cache
def weights_for(seconds):
    """Weights for which a step takes about that long on this device."""
    size = 64
    while True:
        weights = matmul_step(jnp.eye(size)).block_until_ready()
        if min(steps(range(20), weights) for _ in range(3)) >= seconds:
            return weights
        size = int(size * 1.1) // 8 * 8 + 8


def steps(numbers, weights, step=matmul_step):
    """Seconds per step. The clock starts inside the first step, after any window has opened."""
    count = 0
    for count, _ in enumerate(numbers, 1):
        if count == 1:
            began = clock()
        weights = step(weights)
    weights.block_until_ready()
    return (clock() - began) / count


@contextlib.contextmanager
def bare_profiler():
    from jaxlib._profiler import ProfilerSession

    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.host_tracer_level = 0, 2
    session, recorded = ProfilerSession(options), []
    yield recorded
    recorded.append(session.stop())


@row
def between_captures():
    weights = weights_for(0.001)
    with profiler(meter_provider=metrics()) as job:

        def thread_time(numbers):
            began = time.thread_time()
            for _ in numbers:
                pass
            return (time.thread_time() - began) / 20_000 * 1e6

        own = statistics.median(thread_time(job.iterate(range(20_000))) for _ in range(5))

    def watched():
        with profiler(meter_provider=metrics()) as job:
            return steps(job.iterate(range(500)), weights)

    report(
        "1 ms JAX step, watched / no hook",
        *interleaved(watched, lambda: steps(range(500), weights), 41),
        1.02,
    )
    report_absolute("the same, on the training thread", own, "µs", 3)


@row
def keras_between_captures():
    import keras

    width = len(weights_for(0.001))
    model = keras.Sequential(
        [keras.Input((width,)), *(keras.layers.Dense(width) for _ in range(3))]
    )
    model.compile("sgd", "mse")
    batch = np.zeros((width, width), "f")

    def fit(make_callback):
        times = []

        def loader():
            while True:
                time.sleep(0.004)
                times.append(clock())
                yield batch, batch

        class End(keras.callbacks.Callback):
            def on_epoch_end(self, epoch, logs=None):
                times.append(clock())

            def on_epoch_begin(self, epoch, logs=None):
                times[:] = [clock()]

        model.fit(
            loader(),
            steps_per_epoch=60,
            callbacks=[End(), *make_callback()],
            verbose=0,
            shuffle=False,
        )
        return (times[-1] - times[0]) / 60

    fit(list)
    ours = functools.partial(
        fit, lambda: [tpuprof_hooks.TPUProfileCallback(meter_provider=metrics())]
    )
    report(
        "Keras-on-JAX step, our callback / none", *interleaved(ours, lambda: fit(list), 31), 1.02
    )
    if importlib.util.find_spec("tensorboard"):
        board = functools.partial(
            fit, lambda: [keras.callbacks.TensorBoard("board", write_graph=False)]
        )
        report(
            "the same, TensorBoard's callback / none",
            *interleaved(board, lambda: fit(list), 5),
            None,
        )


@row
def inside_a_window():
    weights, count = weights_for(0.001), 300

    def ours():
        with profiler(steps=(0, count - 1)) as job:
            return steps(job.iterate(range(count)), weights)

    def bare():
        with bare_profiler():
            return steps(range(count), weights)

    def defaults():
        with jax.profiler.trace("plain"):
            return steps(range(count), weights)

    report("step in a window / bare native profiler", *interleaved(ours, bare, 31), 1.05)
    report("the same, jax.profiler.trace / bare", *interleaved(defaults, bare, 7), None)


@jax.jit
def many_ops(values):
    """About 150 small ops that XLA cannot fuse."""
    for _ in range(50):
        values = jnp.sort(jnp.tanh(values @ values), axis=0)
    return values


def record_events(wanted, kinds=""):
    """A real capture with about that many events, or op events, and its number of steps."""
    from tpuprof_hooks.analysis.xspace import Space, parse_xspace

    values = many_ops(jnp.eye(8)).block_until_ready()

    def record(count):
        with bare_profiler() as recorded:
            for number in range(count):
                with jax.profiler.StepTraceAnnotation("train", step_num=number):
                    many_ops(values).block_until_ready()
        return recorded[0]

    tables = [plane.events(["hlo_op"]) for plane in Space(parse_xspace(record(10))).planes]
    count = round(10 * wanted / sum(t.has("hlo_op").sum() if kinds else len(t) for t in tables))
    return record(count), count


@row
def closing_pause():
    _, count = record_events(100_000)
    values = jnp.eye(8)

    def ours():
        with profiler(steps=(0, count - 1)) as job:
            gaps, last = [], clock()
            # The pause is the longest gap between steps from the close until the native stop ends.
            for number in job.iterate(range(10**9)):
                gaps.append(clock() - last)
                many_ops(values).block_until_ready()
                if number > count and not job._run._director.is_busy:
                    return gaps[count] + max(gaps[count + 1 :])
                last = clock()
        return None

    def theirs():
        jax.profiler.start_trace("plain")
        for _ in range(count):
            many_ops(values).block_until_ready()
        began = clock()
        jax.profiler.stop_trace()
        return clock() - began

    report("pause at a window's close / stop_trace", *interleaved(ours, theirs, 7), 0.05)


@row
def during_analysis():
    _, count = record_events(400_000)
    weights, values = weights_for(0.001), jnp.eye(8)

    def ours():
        with profiler(steps=(0, count - 1)) as job:
            for _ in job.iterate(range(count)):
                many_ops(values)
            job._run._director.join(60)
            return steps(job.iterate(iter(lambda: bool(job.captures), True)), weights)

    report(
        "step during analysis / undisturbed",
        *interleaved(ours, lambda: steps(range(1000), weights), 7),
        1.3,
    )


@row
def summarize():
    def ours(name):
        return whole_process(sys.executable, "-m", "tpuprof_hooks", "summarize", name)

    for name, wanted in (("1M", 10**6), ("100k", 10**5)):
        Path(name).mkdir()
        Path(name, "host.xplane.pb").write_bytes(record_events(wanted, "ops")[0])
    large = functools.partial(ours, "1M/host.xplane.pb")
    peers = {
        "summarize 1M op events / xprof": (
            lambda: whole_process(sys.executable, "-c", XPROF, "1M/host.xplane.pb"),
            0.5,
        ),
        "summarize 1M / 100k op events": (lambda: ours("100k/host.xplane.pb"), 11),
    }
    for what, (peer, target) in peers.items():
        results = interleaved(large, peer, 2)
        for index, unit in enumerate(("s", "MB")):
            report(what, *([result[index] for result in side] for side in results), target, unit)


@row
def import_time():
    def timed(module):
        code = f"import time; t = time.perf_counter(); import {module}\n"
        code += "open('t', 'w').write(str(time.perf_counter() - t))"
        whole_process(sys.executable, "-c", code)
        return float(Path("t").read_text())

    report(
        "import tpuprof_hooks / import jax",
        *interleaved(lambda: timed("tpuprof_hooks"), lambda: timed("jax"), 5),
        0.1,
    )


@row
def dead_collector():
    code = "import jax, tpuprof_hooks\nwith tpuprof_hooks.capture(): jax.numpy.ones(3) + 1"
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        run = functools.partial(whole_process, sys.executable, "-c", code)
        slow, usual = interleaved(lambda: run(**endpoint)[0], lambda: run()[0], 3)
    extra = statistics.median(slow) - statistics.median(usual)
    report_absolute("longer exit with a silent collector", extra, "s", 3)


@row
def endurance():
    def usage():
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        files = len(list(Path("/proc/self/fd").iterdir()))
        return f"{resident / 1e6:.0f} MB, {threading.active_count()} threads, {files} files"

    weights, readings = jnp.eye(4), []
    with profiler(steps=(10, 14), every_steps=5000, meter_provider=metrics()) as job:
        for number in job.iterate(range(1_000_000)):
            weights = matmul_step(weights)
            if number in (99_999, 499_999, 999_999):
                while job._run._is_capturing():
                    time.sleep(0.05)
                readings.append(usage())
    print(
        f"| after 0.1M, 0.5M, 1M steps; {len(job.captures)} captures | {'; '.join(readings)} | | |"
    )


if __name__ == "__main__":
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} cores\n")
    print("| what | medians | ratio | target |\n|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name in sys.argv[1:] or ROWS:
            ROWS[name]()
