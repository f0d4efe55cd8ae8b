"""Weights of an expert that the client holds. Calls name their version, and servers keep a copy of it."""

import secrets
import weakref
from typing import Any, NamedTuple

import torch

from experts.errors import ExpertsError, WeightsChanged
from experts.wire.messages import Version, flatten


class MovedBuffers(NamedTuple):
    """Buffers, such as running statistics, as this client's calls have left them. The next call brings them.

    A replica's own move only at a commit, or replicas would differ.
    """

    values: dict[str, torch.Tensor]
    version: Version | None  # of the pool's weights that they belong to, if they began on those


class Carried:
    """A whole `state_dict`. Unless it is the client's `own`, the pool gets it when it is next trained."""

    def __init__(self, values: dict[str, Any], own: bool = False, refusal: str | None = None) -> None:
        self._values, self._tensors = values, flatten(values)[1]
        self.own, self.refusal = own, refusal
        self.loaded = False  # by load_state_dict, which says whose run it is
        self.writes = 0  # through handles, which torch does not count on these tensors
        self.parameters: dict[str, weakref.ref[torch.Tensor]] = {}  # where an own one's gradients go
        self._version: CarriedVersion | None = None

    @property
    def values(self) -> dict[str, Any]:
        if self.refusal:
            raise ExpertsError(self.refusal)
        return self._values

    def replace(self, values: dict[str, Any]) -> None:
        self._values |= values
        self._tensors, self._version = flatten(self._values)[1], None

    def version(self) -> "CarriedVersion":
        stamp = self.writes + sum(tensor._version for tensor in self._tensors)
        if not self._version or self._version.stamp != stamp:
            self._version = CarriedVersion(self, stamp)
        return self._version

    def trainable(self) -> dict[str, torch.Tensor]:
        alive = {name: reference() for name, reference in self.parameters.items()}
        return {name: one for name, one in alive.items() if one is not None and one.requires_grad}


class CarriedVersion:
    def __init__(self, carried: Carried, stamp: int) -> None:
        if carried.refusal:
            raise ExpertsError(carried.refusal)
        self.name, self.stamp = secrets.token_hex(16), stamp
        self.sent: set[str] = set()  # the servers that had it when they last answered
        self._carried = weakref.ref(carried)

    def values(self) -> dict[str, Any]:
        """Raises WeightsChanged if they are no longer these."""
        if not (carried := self._carried()) or carried.version() is not self:
            raise WeightsChanged(
                "the expert's weights have been modified by an inplace operation since the forward"
            )
        return carried.values
