"""Samples the training thread's stack while a capture records."""

import random
import time
from collections import Counter

from tpuprof_hooks._capture.backend import QUEUE_DEPTH
from tpuprof_hooks._model.observations import Place, Samples
from tpuprof_hooks._probes.stacks import StackReader, other_threads
from tpuprof_hooks.summary import Source

# The period is a hundredth of the time so far, within these limits. At the longest, the shortest
# stall that can be a finding by itself still gets a sample.
_SHORTEST_S, _LONGEST_S = 0.002, 0.01
# It grows by _SHORTEST_S with each so many samples, which bounds a long capture's size.
_SAMPLES_PER_PERIOD = 2500
_QUICK_STEP_S = 0.004
# This many steps can begin at once, however long they take.
_QUEUED_STEPS = QUEUE_DEPTH + 8


class Sampler:
    def __init__(self, stacks: StackReader) -> None:
        self._stacks = stacks
        self._places: dict[Place, int] = {}
        self._times_ns: list[int] = []
        self._indices: list[int] = []
        self._loaders: Counter[Source] = Counter()
        # Our own generator: drawing from the global one would change the job's results.
        self._random = random.Random(0)

    def next_delay_s(self, steps: int, seconds: float) -> float:
        """Jittered, so that the samples do not fall into step with the loop.

        `steps` have begun in the `seconds` so far. Quick ones feel each sample most, and there
        are soon enough of them to show what every step does.
        """
        quick = steps > max(_QUEUED_STEPS, seconds / _QUICK_STEP_S)
        period = _LONGEST_S if quick else min(max(seconds / 100, _SHORTEST_S), _LONGEST_S)
        period += _SHORTEST_S * (len(self._times_ns) // _SAMPLES_PER_PERIOD)
        return period * (0.5 + self._random.random())

    def sample(self, thread_id: int, inputs_unseen: bool) -> None:
        """`inputs_unseen`: the thread can wait for data inside a graph, with no sign of it."""
        now = time.time_ns()
        threads = other_threads()
        frame = threads.pop(thread_id, None)
        if frame is None:
            return
        place = self._stacks.place(frame)
        self._times_ns.append(now)
        self._indices.append(self._places.setdefault(place, len(self._places)))
        elsewhere = place.in_loop or place.waits_for_thread
        waits = place.activity == "input" or (inputs_unseen and place.activity == "framework")
        if waits and elsewhere and len(self._times_ns) % 2:
            for other in map(self._stacks.place, threads.values()):
                if other.source and not other.waits_for_thread:
                    self._loaders[other.source] += 4 if other.activity == "input" else 1

    def result(self) -> Samples:
        loader = max(self._loaders, key=self._loaders.__getitem__, default=None)
        return Samples(tuple(self._places), tuple(self._times_ns), tuple(self._indices), loader)
