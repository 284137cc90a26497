"""The model and the training loop that the JAX jobs share."""

import statistics
import time

import jax
import jax.numpy as jnp

import tpuprof_hooks

WINDOW, STEPS = (3, 12), 14


def network(random, depth=3, widths=(256, 288, 320), rows=None):
    """The weights of a dense network, and one batch for it."""
    width = random.choice(widths)
    return [jnp.eye(width) * 0.9 for _ in range(depth)], jnp.full((rows or width, width), 0.5)


def forward(weights, batch):
    for matrix in weights:
        batch = jnp.tanh(batch @ matrix)
    return batch


def loss_of(weights, batch):
    return jnp.mean(forward(weights, batch) ** 2)


@jax.jit
def descend(weights, batch):
    loss, gradients = jax.value_and_grad(loss_of)(weights, batch)
    return jax.tree.map(lambda w, g: w - 0.01 * g, weights, gradients), loss


def seconds_per_step(weights, batch, pick=statistics.median):
    times = []
    for _ in range(8):
        began = time.perf_counter()
        jax.block_until_ready(descend(weights, batch))
        times.append(time.perf_counter() - began)
    return pick(times)


def train(options, step, state, batches):
    """Profiles `state = step(state, batch)`, after two steps to warm up."""
    batches = iter(batches)
    for _ in range(2):
        state = jax.block_until_ready(step(state, next(batches)))
    with tpuprof_hooks.capture(steps=WINDOW, **options) as profiler:
        for batch in profiler.iterate(next(batches) for _ in range(STEPS)):
            state = step(state, batch)
    jax.block_until_ready(state)
    return profiler.captures
