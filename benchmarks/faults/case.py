"""One job, and what its diagnosis has to say."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    name: str
    # Takes a random.Random that varies its sizes, and options for the profiler. Returns captures.
    run: Callable
    # Each fault's kind and a text that its place must hold, the costliest first.
    faults: tuple[tuple[str, str], ...]

    def complaint(self, summary):
        """What is wrong with a diagnosis, or None."""
        warnings = [f for f in summary.findings if f.severity == "warning"]
        if not self.faults:
            return f"warned: {warnings[0].kind}, {warnings[0].message}" if warnings else None
        for kind, place in self.faults:
            pool = summary.findings if kind == "dominant_op" else warnings
            texts = [f"{f.message} {f.source}" for f in pool if f.kind == kind]
            if not any(place in text for text in texts):
                found = [(f.kind, f.severity, f.message) for f in summary.findings]
                return f"missed {kind} at {place}: {found}"
        if self.faults[0][0] != "dominant_op" and warnings[0].kind != self.faults[0][0]:
            return f"{warnings[0].kind} came first: {[f.message for f in warnings]}"
        return None


def collector(cases):
    """A decorator that adds a job to `cases`, with its faults as keywords."""

    def case(**faults):
        def add(run):
            cases.append(Case(run.__name__, run, tuple(faults.items())))
            return run

        return add

    return case


def decode_batch(batch, seconds, busy=False):
    if busy:
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            pass
    else:
        time.sleep(seconds)
    return batch


def save_checkpoint(seconds):
    time.sleep(seconds)


def free_memory():
    gc.collect()
