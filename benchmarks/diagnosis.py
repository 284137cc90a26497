"""Runs every planted fault and healthy job, and prints how often the diagnosis was right.

Each suite runs in a process of its own, beside one that keeps a core busy in bursts.
"""

import argparse
import importlib
import importlib.util
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SUITES = {
    "jax": ("faults.jax_jobs", "jax"),
    "keras-jax": ("faults.keras_jobs", "jax"),
    "keras-tensorflow": ("faults.keras_jobs", "tensorflow"),
}
NOISE = """
import os, random, time
parent = os.getppid()
while os.getppid() == parent:
    end = time.time() + random.uniform(0.005, 0.1)
    while time.time() < end:
        pass
    time.sleep(random.uniform(0.005, 0.1))
"""


def xprof_verdict(path):
    """What xprof's overview page says of the input: "not", "potentially", "highly"..."""
    if not importlib.util.find_spec("xprof"):
        return "not run"
    from xprof.convert.raw_to_tool_data import xspace_to_tool_data

    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copy(path, folder)
        data, _ = xspace_to_tool_data([copy], "overview_page", {"use_saved_result": False})
    text = json.dumps(json.loads(data or "[]")).lower()
    levels = ("highly", "moderately", "potentially", "not")
    return next(
        (f"{level} input-bound" for level in levels if f"{level} input-bound" in text), "none"
    )


def run_suite(suite, repeats, only):
    for case in importlib.import_module(SUITES[suite][0]).CASES:
        if only and case.name not in only:
            continue
        right, verdict = 0, None
        for seed in range(repeats):
            with tempfile.TemporaryDirectory() as logdir:
                (capture,) = case.run(random.Random(seed), logdir=logdir, quiet=True, address=None)
                verdict = verdict or xprof_verdict(capture.path)
            complaint = case.complaint(capture.summary)
            right += complaint is None
            if complaint:
                print(f"! {suite} {case.name}, seed {seed}: {complaint}", flush=True)
        expected = ", ".join(kind for kind, _ in case.faults) or "no warning"
        print(f"| {suite} | {case.name} | {expected} | {right}/{repeats} | {verdict} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=list(SUITES))
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--only", nargs="*", default=[], metavar="JOB")
    parser.add_argument("--no-noise", action="store_true")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return run_suite(args.suites[0], args.repeats, args.only)
    noise = subprocess.Popen([sys.executable, "-c", "" if args.no_noise else NOISE])
    print("| suite | job | expected | right | xprof's verdict |\n|---|---|---|---|---|", flush=True)
    try:
        for suite in args.suites:
            flags = ["--child", f"--repeats={args.repeats}", "--only", *args.only]
            env = os.environ | {"KERAS_BACKEND": SUITES[suite][1]}
            command = [sys.executable, Path(__file__), suite, *flags]
            done = subprocess.run(command, env=env, stderr=subprocess.PIPE, text=True)
            if done.returncode:
                sys.exit(done.stderr[-3000:])
    finally:
        noise.kill()
        noise.wait()
    return None


if __name__ == "__main__":
    main()
