"""Two workers under MultiWorkerMirroredStrategy, of which the second has a slow loader.

Start it in a network namespace of its own: TensorFlow listens on every interface.
"""

import json
import os
import subprocess
import sys
import time


def read_batch(delay_s):
    time.sleep(delay_s)
    return [[1.0] * 64] * 8


def work(delay_s):
    import tensorflow as tf

    import tpuprof_hooks

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        weights = tf.Variable(tf.eye(64), aggregation=tf.VariableAggregation.MEAN)

    def replica_step(batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.tanh(batch @ weights) ** 2)
        weights.assign_sub(0.1 * tape.gradient(loss, weights))

    @tf.function
    def train_step(batch):
        strategy.run(replica_step, (batch,))

    with tpuprof_hooks.capture(steps=(4, 11)) as profiler:
        for batch in profiler.iterate(read_batch(delay_s) for _ in range(14)):
            train_step(tf.constant(batch))
    train_step(tf.constant(batch))  # Neither leaves while the other is still saving.


def launch():
    from support.cluster import switch_loopback_on

    switch_loopback_on()
    cluster = {"worker": ["127.0.0.1:20000", "127.0.0.1:20001"]}
    workers = []
    try:
        for index in range(2):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            command = [sys.executable, "-m", __spec__.name, str(0.1 * index)]
            workers.append(subprocess.Popen(command, env=os.environ | {"TF_CONFIG": config}))
        sys.exit(max(abs(worker.wait(200)) for worker in workers))
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    work(float(sys.argv[1])) if sys.argv[1:] else launch()
