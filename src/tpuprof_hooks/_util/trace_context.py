"""Reads and writes W3C trace context."""

import os
from collections.abc import Mapping

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import SpanContext
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_PROPAGATOR = TraceContextTextMapPropagator()


def span_from(headers: Mapping[str, str]) -> SpanContext | None:
    span = trace.get_current_span(_PROPAGATOR.extract(headers, Context())).get_span_context()
    return span if span.is_valid else None


def headers_for(span: SpanContext) -> dict[str, str]:
    headers: dict[str, str] = {}
    _PROPAGATOR.inject(headers, as_parent(span))
    return headers


def ambient_span() -> SpanContext | None:
    """This thread's current span, or else the one that launched the process."""
    span = trace.get_current_span().get_span_context()
    if span.is_valid:
        return span
    return span_from(
        {key: os.environ.get(key.upper(), "") for key in ("traceparent", "tracestate")}
    )


def as_parent(span: SpanContext | None) -> Context:
    """A context in which a new span is a child of `span`, or else begins a trace."""
    return trace.set_span_in_context(trace.NonRecordingSpan(span), Context()) if span else Context()
