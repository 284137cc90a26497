"""A small JAX job."""

import contextlib
import itertools
import threading
import time

import jax
import jax.numpy as jnp

import tpuprof_hooks


@jax.jit
def train_step(weights):
    with jax.named_scope("encoder"):
        hidden = jnp.tanh(weights @ weights)
    return weights - 0.01 * hidden


def initial(size=128):
    """Weights for which the step has been compiled."""
    return train_step(train_step(jnp.eye(size))).block_until_ready()


def train(count, start=None, pause_s=0.0, size=128, **options):
    weights = initial(size)
    with tpuprof_hooks.capture(**options) as profiler:
        for _ in profiler.iterate(range(count), start):
            weights = train_step(weights)
            time.sleep(pause_s)
    return profiler


def numbers(profiler):
    """The step numbers in each capture."""
    return [[step.number for step in capture.summary.steps] for capture in profiler.captures]


def warned(summary):
    return [finding.kind for finding in summary.findings if finding.severity == "warning"]


@contextlib.contextmanager
def running(pause_s=0.004, **options):
    """A job that trains on a thread until the block ends."""
    profiler = tpuprof_hooks.capture(**{"steps": []} | options)
    training, done = threading.Event(), threading.Event()

    def loop():
        weights = initial()
        with profiler:
            for _ in profiler.iterate(
                itertools.takewhile(lambda _: not done.is_set(), itertools.count())
            ):
                weights = train_step(weights).block_until_ready()
                time.sleep(pause_s)
                training.set()

    thread = threading.Thread(target=loop)
    thread.start()
    try:
        assert training.wait(60)
        yield profiler
    finally:
        done.set()
        thread.join()
