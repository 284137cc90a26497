"""Records gpu.xplane.pb.gz: the transformer example, with a slow loader, on an NVIDIA GPU.

Run it from the repository's root, with the folder to write to as its argument.
"""

import gzip
import sys
from pathlib import Path

sys.path.insert(0, "examples/jax")

import transformer

import tpuprof_hooks

parameters = transformer.initial_parameters()
with tpuprof_hooks.capture(steps=(5, 8)) as profiler:
    for tokens in profiler.iterate(transformer.batches(10, 0.01)):
        parameters, _ = transformer.train_step(parameters, tokens)

(capture,) = profiler.captures
Path(sys.argv[1], "gpu.xplane.pb.gz").write_bytes(gzip.compress(capture.path.read_bytes(), mtime=0))
Path(sys.argv[1], "gpu.summary.json").write_bytes(
    next(capture.path.parent.glob("*.json")).read_bytes()
)
