"""How long `tpuprof summarize` takes to compare a job's hosts, and how that grows.

python benchmarks/hosts.py
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from tpuprof_hooks.summary import Device, Finding, Op, Source, Step, StepTime, Summary, Total

STEPS = range(100, 110)
COMPUTE_S, TRANSFER_S, DELAY_S = 0.200, 0.020, 0.080
CATEGORIES = ("convolution fusion", "loop fusion", "all-reduce", "data formatting", "reduce")


def shared_parts(op_count):
    """What every host of a data-parallel transformer reports much alike."""
    scopes = [f"decoder/layer_{n}/{part}" for n in range(24) for part in ("attention", "mlp")]
    ops = tuple(
        Op(
            name=f"fusion.{n}",
            program_id="7351936271923407231",
            scope=scopes[n % len(scopes)],
            category=CATEGORIES[n % len(CATEGORIES)],
            count=4 * len(STEPS),
            self_time_s=1 / (n + 3),
            source=Source("/home/me/project/model/layers.py", 40 + n % 90, "Block.__call__"),
            program="jit_train_step",
        )
        for n in range(op_count)
    )
    return Summary(
        session_id="job",
        trigger="schedule",
        devices=tuple(Device(f"TPU:{n}", "TPU v5", 2.2, 0.27, 0.4, 0.3, 2**34) for n in range(4)),
        ops=ops,
        categories=tuple(Total(name, 1.7) for name in CATEGORIES),
        scopes=tuple(Total(name, 0.17) for name in scopes),
    )


def write_job(folder, count, op_count):
    """Returns the rank that has a slow loader."""
    rng, shared = random.Random(count), shared_parts(op_count)
    straggler, step_s = rng.randrange(count), COMPUTE_S + TRANSFER_S + DELAY_S
    lost_s = DELAY_S * len(STEPS)
    slow_loader = Finding("input_bound", "warning", "Slow.", "Prefetch.", tuple(STEPS), lost_s)
    waiting = replace(slow_loader, kind="collective_bound", advice="Look for a straggler.")
    plain = shared.to_dict()
    folder.mkdir()
    for rank in range(count):
        input_s = DELAY_S if rank == straggler else 0.0
        steps = []
        for number in STEPS:
            device_s = COMPUTE_S * rng.uniform(0.97, 1.03)
            parts = (device_s, step_s - device_s - input_s, input_s, 0.0, 0.0, 0.0)
            steps.append(Step(number, time.time_ns(), step_s, *parts))
        summary = replace(
            shared,
            host=f"worker-{rank}-rank{rank}",
            rank=rank,
            process_count=count,
            steps=tuple(steps),
            step_time_s=StepTime(step_s, step_s, step_s),
            ops=(),
            findings=(slow_loader if input_s else waiting,),
        )
        scale = rng.uniform(0.97, 1.03)
        ops = [op | {"self_time_s": scale * op["self_time_s"]} for op in plain["ops"]]
        text = json.dumps(summary.to_dict() | {"ops": ops})
        (folder / f"{summary.host}.summary.json").write_text(text)
    return straggler


def seconds_to_summarize(folder, straggler):
    command = [sys.executable, "-m", "tpuprof_hooks", "summarize", str(folder)]
    began = time.perf_counter()
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    seconds = time.perf_counter() - began
    if f"for rank {straggler}." not in " ".join(text.split()):
        sys.exit(f"rank {straggler} was not named:\n{text}")
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hosts", type=int, nargs=2, default=(128, 1024))
    parser.add_argument("--ops", type=int, default=500, help="distinct ops on each host")
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, name) for name in ("small", "large")]
        jobs = [(f, write_job(f, n, args.ops)) for f, n in zip(folders, args.hosts, strict=True)]
        runs = [[seconds_to_summarize(*job) for job in jobs] for _ in range(args.runs)]
        for count, folder, times in zip(args.hosts, folders, zip(*runs, strict=True), strict=True):
            megabytes = sum(file.stat().st_size for file in folder.iterdir()) / 1e6
            print(
                f"{count:>6,} hosts ({megabytes:.0f} MB): {statistics.median(times):.2f} s "
                f"({min(times):.2f} to {max(times):.2f})"
            )
    ratio = statistics.median(large / small for small, large in runs)
    print(f"{args.hosts[1] / args.hosts[0]:g} times the hosts take {ratio:.1f} times as long")


if __name__ == "__main__":
    main()
