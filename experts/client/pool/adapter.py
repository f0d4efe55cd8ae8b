"""Low-rank terms that the client adds to an expert's weights. They are carried as whole weights are."""

import secrets
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from experts.client import transfer
from experts.scalars import differ

_KEPT = 64  # sets of adapters whose latest values are remembered, so that switching sends nothing again
_SERVERS = 1024  # remembered for each expert: every restart makes a new one


class LowRank(NamedTuple):
    """The expert's `weight`, by its `state_dict` name, acts as W + scale * b @ a, as W is stored.

    As in peft, it does so only in calls of the module that owns it. `a` is [..., r, columns] and `b` is
    [..., rows, r]. `dropout` applies to the term's input in any mode, but not in a session. `bias` is added
    to the term's output, before `scale`. `name` tells one adapter's terms from another's.
    """

    weight: str
    a: torch.Tensor
    b: torch.Tensor
    scale: float
    dropout: float = 0.0
    bias: torch.Tensor | None = None
    name: str = ""


class AdapterVersion:
    """A copy of an adapter's values, so a replay finds them whatever has become of the parameters.

    A server keeps one version of each `line`, so the next takes its place.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], earlier: "AdapterVersion | None") -> None:
        self.name = secrets.token_hex(16)
        self.line: str = earlier.line if earlier else secrets.token_hex(16)
        # By expert and server: the version of this line that it had when it last answered.
        self.sent: dict[str, dict[str, str]] = earlier.sent if earlier else {}
        with torch.inference_mode(False):
            self._kept = [tensor.detach().clone() for tensor in tensors]  # on their devices, to compare
            pairs = zip(transfer.to_host(self._kept), self._kept, strict=True)
            self.tensors = [copy if kept.is_cpu else copy.clone() for copy, kept in pairs]  # not pinned

    def has_values_of(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Bit for bit. It waits once for each device."""
        on_devices = []
        for tensor, kept in zip(tensors, self._kept, strict=True):
            if (tensor.shape, tensor.dtype, tensor.device) != (kept.shape, kept.dtype, kept.device):
                return False
            new, old = _bits(tensor, kept)
            if not kept.is_cpu:
                on_devices.append((new, old))
            elif not torch.equal(new, old):
                return False
        return not any(differ(on_devices))

    def is_on(self, server: str, uid: str) -> bool:
        return self.sent.get(uid, {}).get(server) == self.name

    def note(self, server: str, uid: str) -> None:
        servers = self.sent.setdefault(uid, {})
        servers.pop(server, None)
        servers[server] = self.name
        if len(servers) > _SERVERS:
            servers.pop(next(iter(servers.copy())), None)


class AdapterState(NamedTuple):
    """All that decides what an adapter does to a call."""

    version: AdapterVersion
    terms: tuple[tuple[str, float, float, bool], ...]  # weight, scale, dropout, and if it has a bias


class CarriedAdapter:
    """Asks `terms` once a call, however many pools share it. Gradients go back through their tensors."""

    def __init__(self, terms: Callable[[], Sequence[LowRank]]) -> None:
        self.terms = terms
        self._latest: OrderedDict[object, AdapterVersion] = OrderedDict()
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {"terms": self.terms}

    def __setstate__(self, state: dict[str, Any]) -> None:
        CarriedAdapter.__init__(self, state["terms"])

    def now(self) -> tuple[AdapterState, list[torch.Tensor]] | None:
        """Also the tensors that it is a copy of. None if it has no terms at present."""
        if not (terms := self.terms()):
            return None
        tensors = [one for term in terms for one in (term.a, term.b, term.bias) if one is not None]
        key = tuple((term.weight, term.name, term.bias is None) for term in terms)
        with self._lock:
            version = self._latest.pop(key, None)
            # By value: torch does not count writes through `.data`.
            if not (version and version.has_values_of(tensors)):
                version = AdapterVersion(tensors, version)
            self._latest[key] = version
            if len(self._latest) > _KEPT:
                self._latest.popitem(last=False)
        settings = tuple((t.weight, float(t.scale), float(t.dropout), t.bias is not None) for t in terms)
        return AdapterState(version, settings), tensors


def _bits(tensor: torch.Tensor, kept: torch.Tensor) -> list[torch.Tensor]:
    order = sorted(range(kept.ndim), key=kept.stride, reverse=True)  # as it lies in memory
    pair = [one.detach().permute(order).contiguous().view(-1).view(torch.uint8) for one in (tensor, kept)]
    if not (len(pair[0]) % 8 or pair[0].storage_offset() % 8):
        pair = [one.view(torch.int64) for one in pair]
    return pair
