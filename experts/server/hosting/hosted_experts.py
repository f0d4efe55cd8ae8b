"""The experts that a server hosts. Under `--auto` they come and go, within a budget."""

import copy
from collections.abc import Collection, Mapping

import torch
from torch import nn

from experts.errors import Busy, ExpertsError, ReplicaFault, UsageError
from experts.server.compute.graphs import HeldGraphs
from experts.server.health.left_out import LeftOut
from experts.server.health.rechecks import Rechecks
from experts.server.hosting import attributes, identity, trials
from experts.server.hosting.attributes import Memo
from experts.server.hosting.files import FilesRead
from experts.server.hosting.replica import HostedReplica
from experts.server.options import ServerOptions
from experts.server.schedule.worker import Worker
from experts.swarm.records import LEFT_OUT, origin_of, prefix_of
from experts.wire.frames import Header


class HostedExperts:
    """With `options.auto`, `modules` are candidates, and one thread calls `load` and `unload`."""

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        factory: str,
        device: torch.device,
        options: ServerOptions,
        graphs: HeldGraphs,
        worker: Worker,
    ) -> None:
        self._modules, fixed = modules if options.auto else {}, {} if options.auto else modules
        self._factory, self._device, self._rowwise = factory, device, options.rowwise
        self._graphs, self._worker = graphs, worker
        memo: Memo = {}  # so that a large table that they share is read once
        self.replicas = {uid: HostedReplica(uid, one, device, factory, memo) for uid, one in fixed.items()}
        self.closing = False  # no new work is taken, and no other server may count on any of them
        self.leaving: frozenset[str] = frozenset()  # no other server may count on these
        self.unlisted: frozenset[str] = frozenset()  # about to go
        self.left_out = LeftOut()
        self.rechecks = Rechecks(device, options.train == "frozen", worker)
        self.placing: Header = {}  # what other `--auto` servers need to plan with this one
        self.budget_bytes = options.memory or 0
        self.origin = origin_of(self._modules)  # of the candidates
        self._candidates = frozenset(self._modules)
        self._sizes: dict[str, int] = {}
        if options.auto:
            self._check_budget()

    def measure(self) -> None:
        """At start-up. Times one replica of each architecture; its twins share the result."""
        measured: dict[str, HostedReplica] = {}
        with torch.enable_grad():  # gives the caller its mode back, which a forward does not
            for replica in self.replicas.values():
                self._prepare(replica, measured.get(replica.architecture))
                measured.setdefault(replica.architecture, replica)

    def why_not(self, uid: str) -> ExpertsError:
        """The answer to a request for an expert that is not here."""
        if uid in self._candidates:
            return Busy(f"it has given up {uid}")
        return ReplicaFault(f"it does not host {uid:.200}")

    def standing(self, replica: HostedReplica) -> tuple[str, str]:
        """The state to publish, and why. Any thread may ask."""
        state, note = replica.training.standing() if replica.training else ("serving", "")
        why = state == "serving" and self.left_out.why(replica.uid)
        return (LEFT_OUT, why) if why else (state, note)

    def describe(self) -> Header:
        """For other servers."""
        # Read on both sides of the copy: a mark is lifted once its replica has gone, or is to stay.
        marked, replicas = self.leaving, {} if self.closing else dict(self.replicas)
        marked |= self.leaving | {uid for uid in replicas if self.left_out.why(uid)}
        return {
            "keeping": {uid: replica.identity for uid, replica in replicas.items() if uid not in marked},
            "leaving": {uid: replica.identity for uid, replica in replicas.items() if uid in marked},
            **self.placing,
        }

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
        replica = self._worker.call_beside(lambda: HostedReplica(uid, module, self._device, self._factory))
        twin = next((r for r in self.replicas.values() if r.architecture == replica.architecture), None)
        self._worker.call(lambda: self._prepare(replica, twin))
        self.replicas[uid] = replica
        return True

    def unload(self, uids: Collection[str]) -> None:
        def remove() -> None:
            for uid in uids:
                del self.replicas[uid]
                self._graphs.drop_of(uid)
                self.rechecks.remove(uid)

        self._worker.call(remove)  # so that no forward is about to hold a graph of theirs

    def _prepare(self, replica: HostedReplica, twin: HostedReplica | None) -> None:
        """Runs its trials, after which its identity is complete."""
        if (not twin or twin.files) and (outside := attributes.outside(replica.module)):
            replica.files = FilesRead(replica.module, outside, twin.files if twin else None)
        if not twin:
            trials.run_all(replica, self._rowwise)
        else:
            replica.learn_from(twin)
            if replica.files and replica.files.digests():  # it may have files of its own
                trials.run_briefly(replica, self._rowwise)
        if replica.files and (found := replica.files.aspects()):
            replica.aspects = replica.aspects | found
            replica.identity = identity.checksum((), f"{replica.identity} {sorted(found.items())}")
        self.rechecks.add(replica)

    def _check_budget(self) -> None:
        if (first := next(iter(self._modules), None)) is None:
            raise UsageError("--auto needs at least one expert to choose from")
        self._build(first)
        if (size := self._sizes[first]) > self.budget_bytes:
            raise UsageError(
                f"--memory is {self.budget_bytes:,} bytes, but one expert, {first}, takes {size:,}"
            )

    def _build(self, uid: str) -> nn.Module:
        def make() -> nn.Module:
            with torch.enable_grad():  # as at start-up, whatever the last forward left
                return self._modules[uid]

        module = self._worker.call(make)  # a factory seeds the generators that forwards draw from
        self._sizes[uid] = sum(
            one.nbytes if one.layout is torch.strided else one.numel() * one.element_size()
            for one in identity.weights(module).values()
        )
        return module
