"""What a gateway counts for Prometheus."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from experts.client.observe.metrics import MetricsCollector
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
            "experts_gateway_tokens",
            "Tokens of prompts, those of them that were cached, and new ones.",
            ["kind"],
            registry=registry,
        )
        timer = partial(Histogram, buckets=_SECONDS, registry=registry)
        self.first_token_seconds = timer(
            "experts_gateway_first_token_seconds", "From a request to its first token."
        )
        self.request_seconds = timer("experts_gateway_request_seconds", "From a request to its last token.")
        requests = Gauge(
            "experts_gateway_requests", "Requests that are not finished.", ["state"], registry=registry
        )
        requests.labels("running").set_function(lambda: engine.load()[0])
        requests.labels("waiting").set_function(lambda: engine.load()[1])
