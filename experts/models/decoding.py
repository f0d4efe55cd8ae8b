"""Loads a model for a process that only generates text: a gateway, or `experts generate`."""

from typing import Any

from torch import nn

from experts.models.auto import RemoteModelForCausalLM
from experts.models.kernels.linear import Linear, StepLinear
from experts.models.served import local_modules
from experts.server.compute.device import choose_device


def load_for_decoding(name: str, device: str = "cpu", **loading: Any) -> Any:
    """Its own layers are on `device`, which is as a server's. `loading` has the options of `from_pretrained`.

    Raises UsageError, before it reads a weight, if the device cannot be used.
    """
    chosen = choose_device(device)
    model = RemoteModelForCausalLM.from_pretrained(name, **loading)
    for _, module in local_modules(model, ""):
        if type(module) in (nn.Linear, Linear):
            module.__class__ = StepLinear
    return model if chosen.type == "cpu" or loading.get("thin") else model.to(chosen)
