"""Records many values in a histogram at once.

The SDK checks and hashes the attributes of each value, which costs 2% of a 1 ms step, and it has
no call for a batch. So a long batch goes straight to the aggregations that its first value went
to. They are private: any other provider, and any SDK that fails a trial, gets the public call.
"""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from opentelemetry.metrics import Histogram

# Shorter batches come from steps so long that the public call's cost is nothing to them.
_LONG_BATCH = 32


def record_all(
    histogram: Histogram, values: Sequence[float], attributes: Mapping[str, Any]
) -> None:
    if len(values) >= _LONG_BATCH and _passes_trial():
        histogram.record(values[0], attributes)
        values = values[1:]
        if _aggregate(histogram, values, attributes):
            return
    for value in values:
        histogram.record(value, attributes)


def _aggregate(histogram: Any, values: Sequence[float], attributes: Mapping[str, Any]) -> bool:
    """Give the values to every reader and view, or else to none and return False."""
    with contextlib.ExitStack() as locks:
        try:
            if not getattr(histogram, "_is_enabled", lambda: True)():
                return False
            views = [
                view
                for storage in histogram._measurement_consumer._reader_storages.values()
                for view in storage._get_or_init_view_instrument_match(histogram)
            ]
            targets = []
            for view in views:
                locks.enter_context(view._lock)  # A collection may drop its aggregations.
                known = view._attributes_aggregation.values()
                (target,) = (each for each in known if each._attributes == attributes)
                targets.append(target.aggregate)
        except (AttributeError, TypeError, ValueError):
            return False
        measurement = SimpleNamespace()
        for aggregate in targets:
            for measurement.value in values:
                aggregate(measurement, False)
    return True


@functools.cache
def _passes_trial() -> bool:
    """Whether both ways give the same data in the installed SDK."""
    with contextlib.suppress(Exception):
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader
        from opentelemetry.sdk.resources import Resource

        reader: Any = InMemoryMetricReader()
        provider = MeterProvider([reader], Resource.get_empty(), shutdown_on_exit=False)
        histogram, values = provider.get_meter("trial").create_histogram("trial"), [0.5, 7.0, 90.0]
        for way, first in (("public", values), ("bulk", values[:1])):
            for value in first:
                histogram.record(value, {"way": way})
        _aggregate(histogram, values[1:], {"way": "bulk"})
        (metric,) = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        public, bulk = ((p.bucket_counts, p.sum, p.min, p.max) for p in metric.data.data_points)
        return bool(public == bulk)
    return False
