"""Runs one job of benchmarks/faults."""

import random


def check(case):
    """A second seed is tried because a busy machine can slow a job in ways that were not
    planted. How often the first one is right is what benchmarks/diagnosis.py measures.
    """
    complaints = []
    for seed in range(2):
        (capture,) = case.run(random.Random(seed), address=None)
        if not (complaint := case.complaint(capture.summary)):
            return
        complaints.append(complaint)
    raise AssertionError(complaints)
