"""Our metrics. No attribute is a step number, an op name or a capture's id."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation

from tpuprof_hooks._model.observations import DeviceInfo
from tpuprof_hooks._model.run_report import RunReport, seconds_by_kind
from tpuprof_hooks._util.version import __version__
from tpuprof_hooks.summary import Summary

SCOPE = "tpuprof_hooks"
# From 0.1 ms to 100 s, eight to a decade: a slowdown of 1.3 times moves a quantile by a bucket.
_BUCKETS = [float(f"{10 ** (index / 8):.3g}") for index in range(-32, 17)]

_Read = Callable[[], float | None]
_Levels = dict[tuple[tuple[str, Any], ...], _Read]


class _Instruments:
    """Made once for each provider, which would ignore a second gauge of the same name."""

    def __init__(self, provider: MeterProvider) -> None:
        meter = provider.get_meter(SCOPE, __version__)
        self.step_duration = meter.create_histogram(
            "tpuprof.step.duration",
            "s",
            "The time that a training step takes.",
            explicit_bucket_boundaries_advisory=_BUCKETS,
        )
        self.counters = {
            name: meter.create_counter(f"tpuprof.{name}", unit, description)
            for name, unit, description in (
                ("input.wait.time", "s", "Time that the training thread waited for input."),
                ("compile.time", "s", "Time spent tracing and compiling."),
                ("recompiles", "{step}", "Steps that recompiled."),
                ("gc.time", "s", "Time spent in Python's garbage collector."),
                ("stall.time", "s", "Time lost in stalled steps."),
                ("captures", "{capture}", "Captures, by trigger and outcome."),
                ("overhead.time", "s", "The profiler's own time, by phase."),
                ("run.time", "s", "The run's wall time, by kind."),
            )
        }
        self.levels: dict[str, _Levels] = {}
        for create, name, unit, description in (
            (meter.create_observable_gauge, "step.age", "s", "How long the step has been running."),
            (meter.create_observable_gauge, "device.utilization", "1", "In the latest capture."),
            (meter.create_observable_up_down_counter, "device.memory.usage", "By", "In use now."),
            (meter.create_observable_gauge, "device.memory.peak", "By", "The most ever in use."),
            (meter.create_observable_gauge, "goodput", "1", "Training's share of the run so far."),
            (meter.create_observable_gauge, "step.number", "{step}", "The latest step."),
            (meter.create_observable_gauge, "throughput", "{item}/s", "At the usual step time."),
            (meter.create_observable_gauge, "flop.utilization", "1", "Model FLOPs over the peak."),
        ):
            self.levels[name] = {}
            create(f"tpuprof.{name}", [_observer(self.levels[name])], unit, description)


def _observer(levels: _Levels) -> Callable[[CallbackOptions], Iterable[Observation]]:
    return lambda _: [
        Observation(value, dict(key))
        for key, read in list(levels.items())
        if (value := read()) is not None
    ]


_INSTRUMENTS: weakref.WeakKeyDictionary[MeterProvider, _Instruments] = weakref.WeakKeyDictionary()


class Metrics:
    def __init__(self, provider: MeterProvider, attributes: Mapping[str, Any]) -> None:
        if provider not in _INSTRUMENTS:
            _INSTRUMENTS[provider] = _Instruments(provider)
        self._instruments = _INSTRUMENTS[provider]
        self._attributes = dict(attributes)
        self._counted: dict[str, float] = {}
        # A counter that appears at its first event shows no increase for it.
        self.add("recompiles", 0)

    def steps(self, times: Sequence[float]) -> None:
        for seconds in times:
            self._instruments.step_duration.record(seconds, self._attributes)

    def step_age(self, read: _Read | None) -> None:
        self._set("step.age", read)

    def run(self, report: RunReport) -> None:
        """A counter cannot fall, so time that moves to another kind is made up for later."""
        for kind, seconds in {"training": 0.0, **seconds_by_kind(report.time)}.items():
            before = self._counted.get(kind, 0.0)
            self._counted[kind] = max(seconds, before)
            self.add("run.time", seconds - before, {"tpuprof.time.kind": kind})
        self._set_value("goodput", report.goodput)
        self._set_value("step.number", report.last_step)
        self._set_value("throughput", report.items_per_s)
        self._set_value("flop.utilization", report.flop_utilization)

    def memory(self, devices: Sequence[DeviceInfo]) -> None:
        for index, device in enumerate(devices):
            name = f"{device.platform.upper()}:{index}"
            self._set_for("device.memory.usage", name, device.memory_bytes)
            self._set_for("device.memory.peak", name, device.peak_memory_bytes)

    def capture(self, trigger: str, outcome: str, summary: Summary | None = None) -> None:
        self.add(
            "captures", 1, {"tpuprof.capture.trigger": trigger, "tpuprof.capture.outcome": outcome}
        )
        for device in summary.devices if summary else ():
            if device.idle_fraction is not None:
                self._set_for("device.utilization", device.name, 1 - device.idle_fraction)

    def add(self, name: str, amount: float, more: Mapping[str, str] | None = None) -> None:
        self._instruments.counters[name].add(max(amount, 0), {**self._attributes, **(more or {})})

    def _set_for(self, name: str, device: str, value: float | None) -> None:
        self._set_value(name, value, {"tpuprof.device": device})

    def _set_value(
        self, name: str, value: float | None, more: Mapping[str, str] | None = None
    ) -> None:
        self._set(name, None if value is None else lambda: value, more)

    def _set(self, name: str, read: _Read | None, more: Mapping[str, str] | None = None) -> None:
        key, levels = (*self._attributes.items(), *(more or {}).items()), self._instruments.levels
        if read is None:
            levels[name].pop(key, None)
        else:
            levels[name][key] = read
