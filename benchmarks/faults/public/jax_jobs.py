"""Reports about JAX, Flax, Optax and Grain."""

import contextlib
import functools
import gc
import itertools
import time

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.special
from flax import nnx

from faults.case import collector
from faults.public.jax_loop import descend, forward, loss_of, network, seconds_per_step, train
from faults.public.text import tokenize

CASES = []
case = collector(CASES)


@case(recompilation="fit_critic")
def optimizer_made_anew(random, fixed=False, **options):
    """Each round's new Optax optimizer is a new static value to nnx.jit (google/flax#5548)."""
    width, period = random.choice([320, 352]), random.choice([3, 4])
    critic = nnx.Linear(width, width, rngs=nnx.Rngs(0))
    shared, numbers = optax.sgd(0.01), itertools.count()

    @nnx.jit
    def fit_critic(critic, optimizer, batch):
        optimizer.update(critic, nnx.grad(lambda model: jnp.mean(model(batch) ** 2))(critic))

    def step(optimizer, batch):
        if next(numbers) % period == 0:
            optimizer = nnx.Optimizer(critic, shared if fixed else optax.sgd(0.01), wrt=nnx.Param)
        fit_critic(critic, optimizer, batch)
        return optimizer

    return train(options, step, None, itertools.repeat(jnp.ones((1024, width))))


@case(recompilation="search_line")
def line_search_outside_jit(random, fixed=False, **options):
    """An unjitted line search compiles its loop in each step (google-deepmind/optax#1171)."""
    weights, batch = network(random, depth=1, rows=1024)
    optimizer = optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(4))
    evaluate = jax.jit(jax.value_and_grad(loss_of))

    def search_line(state, batch):
        weights, slots = state
        loss, gradients = evaluate(weights, batch)
        objective = functools.partial(loss_of, batch=batch)
        updates, slots = optimizer.update(
            gradients, slots, weights, value=loss, grad=gradients, value_fn=objective
        )
        return optax.apply_updates(weights, updates), slots

    step = jax.jit(search_line) if fixed else search_line
    return train(options, step, (weights, optimizer.init(weights)), itertools.repeat(batch))


@case(dispatch_bound="apply_gradients")
def optimizer_outside_jit(random, fixed=False, **options):
    """Only the loss is jitted, so Adam runs op by op (google-deepmind/optax#319)."""
    weights, batch = network(random, random.choice([24, 28]), widths=[64], rows=256)
    optimizer, differentiate = optax.adam(1e-4), jax.jit(jax.grad(loss_of))

    def apply_gradients(weights, slots, gradients):
        updates, slots = optimizer.update(gradients, slots)
        return optax.apply_updates(weights, updates), slots

    def step(state, batch):
        return apply_gradients(*state, differentiate(state[0], batch))

    state = weights, optimizer.init(weights)
    return train(options, jax.jit(step) if fixed else step, state, itertools.repeat(batch))


@case(dispatch_bound_or_host_sync="collect_points")
def array_read_by_element(random, fixed=False, **options):
    """A device array is indexed one element at a time for a plot (jax-ml/jax#390)."""
    weights, batch = network(random)
    count, points = random.randint(200, 250), []

    @jax.jit
    def train_step(weights, batch):
        return descend(weights, batch)[0], forward(weights, batch)[:, 0]

    def collect_points(scores):
        scores = np.asarray(scores) if fixed else scores
        points.append([float(scores[index]) for index in range(count)])

    def step(state, batch):
        weights, scores = train_step(state[0], batch)
        collect_points(state[1])  # The last step's, which are ready first.
        return weights, scores

    return train(options, step, train_step(weights, batch), itertools.repeat(batch))


@case(transfer_bound="predict_batch")
def parameters_left_on_the_host(random, fixed=False, **options):
    """NumPy parameters are copied to the device in every call (markean/aimz#267)."""
    weights, batch = network(random, depth=4)
    draws = np.full((random.choice([96, 112]), 320, 320), 0.01, "f")
    draws = jax.device_put(draws) if fixed else draws

    @jax.jit
    def predictive(draws, index, batch):
        width = batch.shape[1]
        return forward([draws[index, :width, :width], *weights], batch)

    def predict_batch(_, index):
        return predictive(draws, index, batch)

    return train(options, predict_batch, None, itertools.count())


@case(host_callback="special_function")
def scipy_through_a_callback(random, fixed=False, **options):
    """A SciPy function is called by pure_callback in the step (proximafusion/raytrax#10)."""
    weights, batch = network(random)

    def special_function(x):
        if fixed:
            return jnp.exp(-(x**2))  # On the real axis, this is the real part of wofz.
        return jax.pure_callback(special_function_on_host, x, x)

    def special_function_on_host(x):
        return scipy.special.wofz(np.asarray(x) + 0j).real.astype("f")

    @jax.jit
    def train_step(weights, rays):
        return descend(weights, special_function(rays).mean(0))[0]

    rays = jnp.stack([batch * scale for scale in (1, 3, 5, 7)])
    return train(options, train_step, weights, itertools.repeat(rays))


@case(host_sync="write_metrics")
def metrics_written_each_step(random, fixed=False, **options):
    """Logging keeps loading from overlapping the step (AI-Hypercomputer/maxdiffusion#81)."""
    weights, batch = network(random, rows=512)
    # The device must hide the loader even in its fastest step, or the fixed job is input-bound.
    load_s = seconds_per_step(weights, batch, min) * random.uniform(0.8, 0.9)
    period, numbers, lines = 100 if fixed else 1, itertools.count(), []

    def batches():
        while True:
            time.sleep(load_s)
            yield batch

    def write_metrics(loss):
        lines.append(f"loss {loss:.4f}")

    def step(weights, batch):
        weights, loss = descend(weights, batch)
        if next(numbers) % period == 0:
            write_metrics(loss)
        return weights

    return train(options, step, weights, batches())


@case(gc_pause="wrap_parameters")
def cycles_made_in_each_step(random, fixed=False, **options):
    """Each step's reference cycles set off full collections (patrick-kidger/equinox#1145)."""
    weights, batch = network(random, rows=512)
    gc.collect()
    # Python makes a full collection when a quarter as many objects again have survived.
    count = len(gc.get_objects()) // random.choice([10, 12])

    def wrap_parameters(weights):
        nodes = [weights]
        nodes += [[nodes] for _ in range(count)]
        return nodes

    def step(weights, batch):
        return descend(wrap_parameters(weights)[0], batch)[0]

    with contextlib.ExitStack() as stack:
        if fixed:
            gc.disable()
            stack.callback(gc.enable)
        return train(options, step, weights, itertools.repeat(batch))


@case(input_bound="tokenize")
def too_few_grain_workers(random, fixed=False, **options):
    """One Grain worker cannot tokenize fast enough (AI-Hypercomputer/maxtext#2509)."""
    weights, batch = network(random, rows=512)
    seconds = seconds_per_step(weights, batch) * random.uniform(2.3, 2.5)
    documents = grain.MapDataset.range(1000)
    tokens = documents.map(functools.partial(tokenize, shape=batch.shape[1:], seconds=seconds))
    serial = tokens.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    workers = grain.MultiprocessingOptions(num_workers=3 if fixed else 1)

    @jax.jit
    def train_step(weights, tokens):
        return descend(weights, batch * tokens)[0]

    with contextlib.closing(iter(serial.mp_prefetch(workers))) as loader:
        for _ in range(workers.num_workers):  # Every worker has started.
            weights = train_step(weights, next(loader))
        return train(options, train_step, weights, loader)
