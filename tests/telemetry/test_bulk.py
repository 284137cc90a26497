"""A batch gives each reader and view exactly what single values would have."""

import random
from unittest import mock

import pytest
from opentelemetry.metrics import NoOpMeter
from opentelemetry.sdk.metrics import Histogram, MeterProvider, view
from opentelemetry.sdk.metrics.export import AggregationTemporality, InMemoryMetricReader

from tpuprof_hooks._telemetry import bulk

WHO = {"tpuprof.rank": 3, "tpuprof.framework": "jax"}
VIEWS = {
    "plain": [],
    "exponential": [{"aggregation": view.ExponentialBucketHistogramAggregation()}],
    "sum and drop": [
        {"aggregation": view.SumAggregation(), "name": "total"},
        {"aggregation": view.DropAggregation()},
    ],
    "fewer attributes": [{"name": "all"}, {"attribute_keys": {"tpuprof.rank"}}],
}


def one_by_one(histogram, values, attributes):
    for value in values:
        histogram.record(value, attributes)


def collected(record, views):
    """What a cumulative and a delta reader get, over three collections."""
    delta = {Histogram: AggregationTemporality.DELTA}
    readers = [InMemoryMetricReader(), InMemoryMetricReader(delta)]
    views = [view.View(instrument_name="steps", **settings) for settings in views]
    provider = MeterProvider(readers, views=views, shutdown_on_exit=False)
    histogram = provider.get_meter("test").create_histogram("steps")
    generator, points = random.Random(0), []
    for count in (200, 3, 50):
        for who in (WHO, WHO | {"tpuprof.rank": 4}):
            record(histogram, [generator.lognormvariate(2, 2) for _ in range(count)], who)
        for reader in readers:
            for metric in reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics:
                points += [vars(point).items() for point in metric.data.data_points]
    return [{key: value for key, value in point if "time" not in key} for point in points]


@pytest.mark.parametrize("views", VIEWS.values(), ids=VIEWS)
def test_the_data_is_the_same(views):
    assert collected(bulk.record_all, views) == collected(one_by_one, views)


def public_calls(histogram):
    with mock.patch.object(histogram, "record", wraps=histogram.record) as record:
        bulk.record_all(histogram, [1.0] * 100, WHO)
    return record.call_count


def test_the_installed_sdk_takes_batches_and_another_provider_gets_every_value(meters):
    assert public_calls(meters.get_meter("test").create_histogram("steps")) == 1
    assert public_calls(NoOpMeter("test").create_histogram("steps")) == 100


def test_an_sdk_that_would_lose_values_fails_the_trial(monkeypatch):
    monkeypatch.setattr(bulk, "_aggregate", lambda *_: True)
    assert not bulk._passes_trial.__wrapped__()
