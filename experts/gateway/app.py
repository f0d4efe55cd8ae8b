"""Starts a gateway: loads the model, and serves its routes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from experts.client.expert import BalancedRemoteExpert
from experts.errors import UsageError
from experts.gateway.adapter import ServedAdapters, read_flags
from experts.gateway.api.access import Access
from experts.gateway.api.routes import make_app
from experts.gateway.decoders import decoder_for
from experts.gateway.limits import Limits
from experts.gateway.service import Gateway
from experts.http import HttpServer
from experts.models.decoding import load_for_decoding
from experts.models.tokenizer import load_tokenizer

_DRAIN_S = 20  # with the servers' own ending, under the 30 s that Kubernetes and Slurm allow


@contextmanager
def open_gateway(
    http: HttpServer,
    name: str,
    limits: Limits,
    access: Access | None = None,
    adapters: Sequence[str] = (),
    **loading: Any,
) -> Iterator[Gateway]:
    """Serves the model until the `with` ends. `loading` holds the options of `load_for_decoding`."""
    if name in (folders := read_flags(adapters)):
        raise UsageError(f"--adapter: {name} is the name of the model itself")
    model = load_for_decoding(name, **loading)
    tokenizer, decoder = load_tokenizer(name), decoder_for(model, ServedAdapters(model, folders))
    decoder.await_lookup()
    gateway = Gateway(name, model, tokenizer, decoder, limits)
    try:
        http.start(make_app(gateway, access or Access()), _DRAIN_S)
        yield gateway
    finally:
        http.close()
        gateway.close()
        for module in model.modules():  # FastAPI caches the endpoints, so the model is never collected
            if isinstance(module, BalancedRemoteExpert):
                module.close()
