"""A two-process job on this machine's CPU, in which rank 1 has a slow loader.

python examples/jax/straggler.py && tpuprof summarize logs
"""

import argparse
import os
import socket
import subprocess
import sys
import time


def read_batch(delay_s):
    import numpy as np

    time.sleep(delay_s)
    return np.ones((64, 256), np.float32)


def train(args):
    import jax
    import jax.numpy as jnp
    from jax.sharding import NamedSharding, PartitionSpec

    import tpuprof_hooks

    jax.distributed.initialize(
        args.coordinator,
        2,
        args.rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=args.coordinator,
    )
    by_host = NamedSharding(jax.sharding.Mesh(jax.devices(), ("data",)), PartitionSpec("data"))

    @jax.jit
    def train_step(weights, batch):
        # The batch is split between the hosts, so the gradient needs an all-reduce.
        gradient = jax.grad(lambda w: jnp.mean(jnp.tanh(batch @ w) ** 2))(weights)
        return weights - 0.1 * gradient

    weights = jnp.eye(256)
    delay_s = args.delay if args.rank == 1 else 0
    loader = (read_batch(delay_s) for _ in range(args.train_steps))
    with tpuprof_hooks.capture(steps=(10, 19)) as profiler:
        for batch in profiler.iterate(loader):
            weights = train_step(weights, jax.make_array_from_process_local_data(by_host, batch))
    weights.block_until_ready()


def launch():
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, *sys.argv, "--coordinator", coordinator, "--rank"]
    env = os.environ | {"JAX_PLATFORMS": "cpu"}
    ranks = [subprocess.Popen([*command, str(rank)], env=env) for rank in range(2)]
    sys.exit(any([process.wait() for process in ranks]))  # noqa: C419


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Profile a job with a straggler.")
    parser.add_argument("--delay", type=float, default=0.03, help="rank 1's seconds per batch")
    parser.add_argument("--train-steps", type=int, default=25)
    parser.add_argument("--coordinator")
    parser.add_argument("--rank", type=int)
    arguments = parser.parse_args()
    launch() if arguments.rank is None else train(arguments)
