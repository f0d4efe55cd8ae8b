"""The experts that a server may host: their sizes, and putting them on its device within a budget."""

import copy
from collections.abc import Callable, Collection, Mapping

import torch
from torch import nn

from experts.errors import UsageError
from experts.server.compute.graphs import HeldGraphs
from experts.server.hosting import identity
from experts.server.hosting.replica import HostedReplica
from experts.server.schedule.worker import Worker
from experts.swarm.records import prefix_of


class HostedExperts:
    """Changes `replicas`, from one thread. `measure` times a replica that has no twin among them."""

    def __init__(
        self,
        source: tuple[Mapping[str, nn.Module], str],
        budget_bytes: int,
        device: torch.device,
        replicas: dict[str, HostedReplica],
        graphs: HeldGraphs,
        worker: Worker,
        measure: Callable[[HostedReplica], None],
    ) -> None:
        self._modules, self._factory = source
        self.budget_bytes, self.replicas = budget_bytes, replicas
        self._device, self._graphs, self._worker, self._measure = device, graphs, worker, measure
        self._sizes: dict[str, int] = {}
        if (first := next(iter(self._modules), None)) is None:
            raise UsageError("--auto needs at least one expert to choose from")
        self._build(first)
        if self._sizes[first] > budget_bytes:
            raise UsageError(
                f"--memory is {budget_bytes:,} bytes, but one expert, {first}, takes {self._sizes[first]:,}"
            )

    def sizes(self) -> dict[str, int]:
        """Of every candidate. One that was never built is taken to be like the smallest of its prefix."""
        largest_first = sorted(self._sizes.items(), key=lambda item: -item[1])
        alike, smallest = {prefix_of(uid): size for uid, size in largest_first}, largest_first[-1][1]
        return {uid: self._sizes.get(uid, alike.get(prefix_of(uid), smallest)) for uid in self._modules}

    def load(self, uid: str) -> bool:
        """False if it does not fit. Raises whatever making or measuring it does."""
        free = self.budget_bytes - sum(self._sizes[hosted] for hosted in self.replicas)
        if self.sizes()[uid] > free:
            return False
        module = self._build(uid)
        if self._sizes[uid] > free:
            return False
        if isinstance(self._modules, dict) and self._device.type != "cpu":
            module = copy.deepcopy(module)  # or the dict would keep it on the device after a drop
        replica = HostedReplica(uid, module, self._device, self._factory)
        if twin := next((r for r in self.replicas.values() if r.architecture == replica.architecture), None):
            replica.learn_from(twin)
        else:
            self._worker.call(lambda: self._measure(replica))
        self.replicas[uid] = replica
        return True

    def unload(self, uids: Collection[str]) -> None:
        def remove() -> None:
            for uid in uids:
                del self.replicas[uid]
                self._graphs.drop_of(uid)

        self._worker.call(remove)  # so that no forward is about to hold a graph of theirs

    def _build(self, uid: str) -> nn.Module:
        def make() -> nn.Module:
            with torch.enable_grad():  # as at start-up, whatever the last forward left
                return self._modules[uid]

        module = self._worker.call(make)  # a factory seeds the generators that forwards draw from
        self._sizes[uid] = sum(t.numel() * t.element_size() for t in identity.weights(module).values())
        return module
