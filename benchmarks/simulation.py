"""Simulated runs, fed through the monitor's real step checker with a fake clock."""

import math
from types import SimpleNamespace

from tpuprof_hooks._model.events import Sample, Step
from tpuprof_hooks._model.observations import Place
from tpuprof_hooks._monitor.auto_capture import AutoCapture
from tpuprof_hooks._monitor.steps import StepChecker
from tpuprof_hooks._options.options import resolve
from tpuprof_hooks._util.console import Console

STEP_S = 0.02
QUEUE_DEPTH = 32


def noisy(random, count, sigma):
    return [STEP_S * random.lognormvariate(0, sigma) for _ in range(count)]


def waves(random, count):
    level, times = 0.0, []
    for _ in range(count):
        level = 0.8 * level + random.gauss(0, 0.04)
        times.append(STEP_S * math.exp(level))
    return times


def with_extra(times, extra):
    return [time + extra(step) for step, time in enumerate(times)]


SERIES = {
    "quiet": lambda random, count: noisy(random, count, 0.02),
    "noise 10%": lambda random, count: noisy(random, count, 0.1),
    "noise 25%": lambda random, count: noisy(random, count, 0.25),
    "noise in waves": waves,
    "spikes": lambda random, count: with_extra(
        noisy(random, count, 0.05), lambda _: STEP_S * 4 * (random.random() < 0.01)
    ),
    "drift": lambda random, count: with_extra(
        noisy(random, count, 0.05), lambda step: STEP_S * 0.3 * math.sin(step / 3000)
    ),
    "periodic evaluation": lambda random, count: with_extra(
        noisy(random, count, 0.05), lambda step: 1.0 * (step % 200 == 199)
    ),
}
DISPATCH = {
    "synchronous": {},
    "full queue": {"sync_every": None},
    "sync every 2": {"sync_every": 2},
    "sync every 10": {"sync_every": 10},
    "sync every 100": {"sync_every": 100},
    "four programs a step, sync every 12": {"sync_every": 12, "programs": 4},
    "four programs a step, sync every 100": {"sync_every": 100, "programs": 4},
    "hidden loader": {"sync_every": None, "host_s": 0.01},
    "hidden loader, sync every 50": {"sync_every": 50, "host_s": 0.01},
}


def slowed(times, first, factor):
    return [time * factor if step >= first else time for step, time in enumerate(times)]


def host_times(device_times, sync_every=1, host_s=0.00002, programs=1):
    """For each step: the host's time, whether it read a device value, and the work left queued."""
    now, done, depth = 0.0, [], QUEUE_DEPTH // programs
    for step, seconds in enumerate(device_times):
        began = now
        now = max(now + host_s, done[-depth] if len(done) >= depth else 0)
        done.append(max(now, done[-1] if done else 0) + seconds)
        waits = bool(sync_every) and step % sync_every == sync_every - 1
        now = done[-1] if waits else now
        yield now - began, waits and sync_every > 1, done[-1] - now


class Watched:
    def __init__(self, **options):
        self.times, self.stalls, self.slowdowns = [], [], []
        self._now = self._queued_s = 0.0
        self._step = 0
        metrics = SimpleNamespace(steps=self.times.extend)
        telemetry = SimpleNamespace(measure=lambda record: record(metrics), count=lambda *_: None)
        incidents = SimpleNamespace(
            stall=lambda step, lost, *_: self.stalls.append((step.number, lost))
        )
        scheduler = SimpleNamespace(is_selected_rank=lambda: True, request=self._request)
        settings = resolve({"slowdown_cooldown_secs": 1} | options)
        auto = AutoCapture(settings, scheduler, Console(quiet=True), lambda: self._now)
        self._checker = StepChecker(incidents, telemetry, auto)

    def feed(self, steps):
        for self._step, (seconds, waited, self._queued_s) in enumerate(steps):
            start, self._now = self._now, self._now + seconds
            inside = [Sample(start, self._now, Place("sync"), "a stack")] if waited else []
            self._checker.add(Step(self._step, 1, start, end=self._now), inside, True)
        self._checker.finish()
        self._checker.publish()
        return self

    def _request(self, plan):
        if plan.confirm(self._queued_s):
            self.slowdowns.append(self._step + 1)
        plan.reply.set_result(None)
