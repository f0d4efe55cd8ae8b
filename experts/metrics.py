"""Turns plain numbers into Prometheus metrics, when they are scraped."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, Protocol

from prometheus_client import CollectorRegistry, ProcessCollector, make_asgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

DRAIN_S = 1  # for a scrape that is under way when its server closes

Labels = Any  # one label's value, or a tuple of several


class Buckets(Protocol):
    bounds: tuple[float, ...]
    counts: list[int]  # in each bucket alone, and then past the last bound
    total: float


def counter(name: str, about: str, values: float | Mapping[Labels, float], *labels: str) -> Metric:
    return _fill(CounterMetricFamily(name, about, labels=labels), values)


def gauge(name: str, about: str, values: float | Mapping[Labels, float], *labels: str) -> Metric:
    return _fill(GaugeMetricFamily(name, about, labels=labels), values)


def histogram(name: str, about: str, values: Mapping[Labels, Buckets], *labels: str) -> Metric:
    family = HistogramMetricFamily(name, about, labels=labels)
    for key, one in values.items():
        bounds = [*map(floatToGoString, one.bounds), "+Inf"]
        family.add_metric(_spread(key), list(zip(bounds, accumulate(one.counts), strict=True)), one.total)
    return family


def metrics_app(collector: Collector) -> Any:
    """An ASGI app that shows the collector's metrics, and the process's memory, CPU and descriptors."""
    registry = CollectorRegistry()
    registry.register(collector)
    ProcessCollector(registry=registry)
    return make_asgi_app(registry)


def _fill(family: CounterMetricFamily | GaugeMetricFamily, values: float | Mapping[Labels, float]) -> Metric:
    for key, value in values.items() if isinstance(values, Mapping) else [((), values)]:
        family.add_metric(_spread(key), value)
    return family


def _spread(key: Labels) -> Sequence[str]:
    return key if isinstance(key, tuple) else (key,)
