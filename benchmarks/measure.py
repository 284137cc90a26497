"""Interleaved timing. Each figure is the median of the ratios of runs that were neighbours."""

import os
import statistics
import subprocess
import time


def interleaved(first, second, rounds):
    """Two lists of results. The order alternates, so that drift favours neither."""
    results = {first: [], second: []}
    for turn in range(rounds):
        for run in (first, second)[:: -1 if turn % 2 else 1]:
            results[run].append(run())
    return results[first], results[second]


def ratio(ours, theirs):
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def report(what, ours, theirs, target, unit="ms"):
    scale = {"s": 1, "ms": 1e3, "MB": 1e-6}[unit]
    medians = " / ".join(f"{statistics.median(values) * scale:.4g}" for values in (ours, theirs))
    value = ratio(ours, theirs)
    verdict = (
        "" if target is None else f"{'met' if value <= target else 'MISSED'}: at most {target}"
    )
    print(f"| {what} | {medians} {unit} | {value:.3f} | {verdict} |", flush=True)


def whole_process(*command, **env):
    """Wall seconds and peak resident bytes of a command."""
    began = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(list(map(str, command)), env=os.environ | env, **quiet)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise RuntimeError(f"{command} exited with {process.returncode}")
    return time.perf_counter() - began, usage.ru_maxrss * 1024
