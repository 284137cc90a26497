"""The callback beside other profilers, and in a fit that never returns. Real processes."""

import json
import os
import signal
from pathlib import Path

import pytest

import tpuprof_hooks

from support.processes import python, script

SETUP = """
    import json, signal, keras, numpy as np
    from tpuprof_hooks import TPUProfileCallback

    def fit(*callbacks):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
        model.compile("sgd", "mse")
        data = np.ones((24, 4)), np.ones((24, 2))
        history = model.fit(*data, 1, callbacks=list(callbacks), verbose=0)
        return history.history["loss"]

    def steps(profiler):
        return [[step.number for step in capture.summary.steps] for capture in profiler.captures]
"""


@pytest.mark.skipif(
    os.environ["KERAS_BACKEND"] != "tensorflow",
    reason="it runs with the TensorFlow backend's tests",
)
def test_two_callbacks_tensorboard_s_and_then_ctrl_c():
    job = script(
        SETUP
        + """
    loss = fit()
    first, second = TPUProfileCallback(steps=(2, 6)), TPUProfileCallback(steps=[(4, 5), (9, 10)])
    assert fit(first, second) == loss
    print(json.dumps([steps(first), steps(second)]))

    ours = TPUProfileCallback(steps=[(2, 9), (18, 19)])
    board = keras.callbacks.TensorBoard("board", profile_batch=(6, 12), write_graph=False)
    assert fit(board, ours) == loss
    print(json.dumps(steps(ours)))

    def interrupt(batch, logs):
        if batch == 6:
            raise KeyboardInterrupt

    stop = keras.callbacks.LambdaCallback(on_train_batch_begin=interrupt)
    fit(stop, TPUProfileCallback(steps=(2, 9), logdir="interrupted"))
    """
    )
    done = python(job, check=False)
    assert done.returncode == -signal.SIGINT, done.stderr
    two, beside = map(json.loads, done.stdout.splitlines())
    assert two == [[[2, 3, 4, 5, 6]], [[9, 10]]]
    assert (beside[0][:2], beside[-1]) == ([2, 3], [18, 19])
    assert list(Path("board").rglob("*.xplane.pb"))
    assert [step.number for step in tpuprof_hooks.summarize("interrupted").steps] == [2, 3, 4]
    for warning in ("skipped steps 4-5", "another profiler started", "stopped during a capture"):
        assert done.stderr.count(warning) == 1
