"""Sends one span and one data point through the exporters that a job would use."""

import os
import queue
import re
from typing import Any

from tpuprof_hooks._util.threads import start_thread
from tpuprof_hooks.cli.doctor.model import Verdict, failed, ok, skipped

_NAME = "tpuprof.doctor"
_ANSWER_S = 5.0
# These send to no collector. Prometheus's would open a port instead.
_LOCAL_EXPORTERS = ("console", "prometheus")


def export() -> Verdict:
    from tpuprof_hooks._telemetry import private

    if private.is_disabled():
        return skipped("OTEL_SDK_DISABLED is set.")
    signals: tuple[private.Signal, ...] = ("traces", "metrics")
    routes = [
        (signal, name)
        for signal in signals
        for name in private.exporter_names(signal)
        if name not in _LOCAL_EXPORTERS
    ]
    if not routes:
        return skipped("No collector is configured. OTEL_EXPORTER_OTLP_ENDPOINT sets one.")
    os.environ["OTEL_TRACES_SAMPLER"] = "always_on"
    for signal, name in routes:
        problems: queue.SimpleQueue[str] = queue.SimpleQueue()
        try:
            exporter = private.new_exporter(signal, name, problems.put)
        except (LookupError, ValueError, OSError) as error:
            problem = f"The {name} exporter could not be set up ({error})."
            return failed(problem, "Fix that, or correct the OTEL_* variables.")
        if problem := _send(exporter, _span() if signal == "traces" else _point(), problems):
            return unsent(signal, problem)
    return ok(f"The collector accepted {' and '.join(f'{s} over {n}' for s, n in routes)}.")


def unsent(signal: str, problem: str) -> Verdict:
    advice = "Start it, or correct OTEL_EXPORTER_OTLP_ENDPOINT and OTEL_EXPORTER_OTLP_PROTOCOL."
    if re.search(r"(code|status):? 40[13]\b|Unauthorized|Forbidden|UNAUTHENT|PERMISSION_", problem):
        advice = "It refused the credentials: correct OTEL_EXPORTER_OTLP_HEADERS."
    elif re.search(r"(code|status):? 404\b|Not Found|UNIMPLEMENTED", problem):
        advice = f"Correct the endpoint's path, or set OTEL_{signal.upper()}_EXPORTER=none."
    return failed(f"The collector did not take our {signal}.", f"{advice} Last message: {problem}")


def _send(exporter: Any, data: Any, problems: "queue.SimpleQueue[str]") -> str:
    """The first complaint, or "" for success. An exporter itself would retry for a long time."""

    def send() -> None:
        try:
            is_sent = exporter.export(data).name == "SUCCESS"
            problems.put("" if is_sent else "the exporter reported a failure")
        except Exception as error:
            problems.put(f"{type(error).__name__}: {error}")

    start_thread("export", send)
    try:
        return problems.get(timeout=_ANSWER_S)
    except queue.Empty:
        return f"no answer in {_ANSWER_S:g} s"


def _resource() -> Any:
    from opentelemetry.sdk.resources import Resource

    return Resource({"service.name": "tpuprof-doctor"})


def _span() -> Any:
    from opentelemetry.sdk.trace import TracerProvider

    provider = TracerProvider(resource=_resource(), shutdown_on_exit=False)
    (span := provider.get_tracer(_NAME).start_span(_NAME)).end()
    return [span]


def _point() -> Any:
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader

    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], _resource(), shutdown_on_exit=False)
    provider.get_meter(_NAME).create_gauge(_NAME).set(1)
    return reader.get_metrics_data()
