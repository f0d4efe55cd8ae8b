"""The weights that a server's experts began with. It keeps no copy of them, and makes the module again."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import nn

from experts.errors import UsageError, one_line
from experts.server.hosting import identity
from experts.server.hosting.replica import HostedReplica

ReadFirst = Callable[[str], dict[str, Any]]


class FirstWeights:
    def __init__(
        self, replicas: Mapping[str, HostedReplica], remake: Callable[[], Mapping[str, nn.Module]]
    ) -> None:
        self._replicas, self._remake = replicas, remake

    def reader(self) -> ReadFirst:
        """For one request. It needs the device's turn, since a factory seeds the generators.

        It gives an expert's first `state_dict`, or raises UsageError.
        """
        modules = cache(self._remake)

        def read(uid: str) -> dict[str, Any]:
            try:
                with torch.inference_mode(False), torch.enable_grad():
                    module = modules()[uid]
            except Exception as error:
                raise UsageError(f"making it again raised {one_line(error):.300}") from None
            replica = self._replicas[uid]
            if identity.digest_weights(module, replica.architecture) != replica.aspects["weights"]:
                raise UsageError("its factory or its weights' file now gives other weights than at start-up")
            return dict(module.state_dict())

        return read
