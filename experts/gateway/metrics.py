"""A gateway's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from experts.client.metrics import MetricsCollector
from experts.gateway.engine import Engine

# From a small model's first token to a long answer from a large one.
_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class GatewayMetrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(MetricsCollector())
        self.responses = Counter(
            "experts_gateway_responses", "HTTP responses.", ["route", "status"], registry=registry
        )
        self.tokens = Counter(
            "experts_gateway_tokens", "Tokens read and written.", ["kind"], registry=registry
        )
        self.first_token_seconds = Histogram(
            "experts_gateway_first_token_seconds",
            "From a request to its first token.",
            buckets=_SECONDS,
            registry=registry,
        )
        self.request_seconds = Histogram(
            "experts_gateway_request_seconds",
            "From a request to its last token.",
            buckets=_SECONDS,
            registry=registry,
        )
        requests = Gauge(
            "experts_gateway_requests", "Requests that are not finished.", ["state"], registry=registry
        )
        requests.labels("running").set_function(lambda: engine.load()[0])
        requests.labels("waiting").set_function(lambda: engine.load()[1])
