"""Loads a model's client side, and serves it until the `with` ends."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from experts.client.expert import BalancedRemoteExpert
from experts.gateway.app import make_app
from experts.gateway.decoders import decoder_for
from experts.gateway.limits import Limits
from experts.gateway.service import Service
from experts.http import HttpServer
from experts.models.auto import RemoteModelForCausalLM
from experts.models.text import load_tokenizer

_DRAIN_S = 20  # with the servers' own ending, under the 30 s that Kubernetes and Slurm allow


@contextmanager
def open_gateway(
    http: HttpServer,
    name: str,
    limits: Limits,
    api_key: str | None = None,
    adapter: str | None = None,
    **loading: Any,
) -> Iterator[Service]:
    """`loading` holds the options of `RemoteModelForCausalLM.from_pretrained`."""
    model, virtual = RemoteModelForCausalLM.from_pretrained(name, **loading), None
    if adapter is not None:
        from experts.gateway.adapter import apply_adapter  # peft takes seconds to import

        virtual = apply_adapter(model, adapter)
    tokenizer, decoder = load_tokenizer(name), decoder_for(model, virtual)
    decoder.await_lookup()
    service = Service(name, model, tokenizer, decoder, limits)
    try:
        http.start(make_app(service, api_key), _DRAIN_S)
        yield service
    finally:
        http.close()
        service.engine.close()
        for module in model.modules():  # FastAPI caches the endpoints, so the model is never collected
            if isinstance(module, BalancedRemoteExpert):
                module.close()
