"""One micro-batch's way through a chain: forward, and back along the same spans or their replacements.

Its first tensor passes from block to block. Every block is also given the others.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from balancer.calls.measure import Work
from experts.client.call import Grads, HeldGraph, Request, Tensors, read_gradients
from experts.client.convoy import Convoy
from experts.client.failover import Patience
from experts.client.flight import Errand, Flight
from experts.client.lease import Lease
from experts.client.pool import Pool
from experts.errors import FrameError
from experts.pipeline.relay import Journey
from experts.pipeline.routes import RouteSearch, Stretch
from experts.wire import messages
from experts.wire.frames import Frame, Header, Op
from experts.wire.messages import Version, field

Credits = Mapping[int, Header]  # by block


@dataclass
class Leg:
    start: int
    stop: int
    x: torch.Tensor | None  # its input; None for the caller's own, which autograd keeps
    wanted: list[int]
    held: tuple[Stretch, HeldGraph] | None = None


class Trip:
    """`size` is its rows, in the unit of the blocks' capacity. Block i draws from `seed + i`."""

    def __init__(
        self, pools: Sequence[Pool], patience: Patience, request: Request, size: int, seed: int | None
    ) -> None:
        self._pools, self._patience, self._request = pools, patience, request
        self.size, self._seed = size, seed
        self.legs: list[Leg] = []  # those that a backward passes
        self.holders: dict[int, str] = {}  # the server that ran each block's latest backward
        self._versions: dict[int, Version | None] = {}

    def forward(self, tensors: Tensors) -> Journey[torch.Tensor]:
        search = RouteSearch(self._pools, self._patience)
        whole = Leg(0, len(self._pools), None, self._request.wanted)
        self.legs, rest = yield from self._cross(search, whole, len(self._pools), tensors)
        assert rest.x is not None  # a chain has at least one block
        return rest.x

    def backward(
        self, grad: torch.Tensor, inputs: Callable[[], Tensors], credits: Credits
    ) -> Journey[dict[int, torch.Tensor]]:
        """The gradients of the wanted inputs, by their index."""
        search, stack = RouteSearch(self._pools, self._patience), list(self.legs)
        found: dict[int, torch.Tensor] = {}
        while stack:
            leg = stack.pop()
            if leg.held:
                flight = self._use_graph(leg, grad, credits)
            else:
                tensors = _inputs_of(leg, inputs())
                work = Work(self.size, grad.nbytes + tensors[0].nbytes, backward=True)
                *before, last = search.route(leg.start, leg.stop, work)
                if before:  # no one server has the whole span any more
                    legs, rest = yield from self._cross(search, leg, last.start, inputs())
                    stack += [*legs, rest]
                    continue
                header = {**self._header(last, leg.wanted, credits), "given": [0]}
                errand = Errand(Op.BACKWARD, header, [grad, *tensors], self._patience.backward_s)
                flight = Flight(last.book(self._pools, work), errand, _gradient_reader(leg))
            yield flight
            if flight.setback:
                search.note(flight)
                stack.append(leg)
                continue
            search.forget()
            self.holders.update(dict.fromkeys(range(leg.start, leg.stop), flight.lease.replica.id))
            own = {i: one for i, one in zip(leg.wanted, flight.value, strict=True) if one is not None}
            onward = own.pop(0, None) if leg.start else None
            found.update({i: found[i] + one if i in found else one for i, one in own.items()})
            if onward is None:
                break
            grad = onward
        return found

    def _cross(
        self, search: RouteSearch, leg: Leg, until: int, given: Tensors
    ) -> Journey[tuple[list[Leg], Leg]]:
        """Runs a leg's blocks up to `until`. Returns the legs that a backward passes, and what is left."""
        legs, shared = [], [index for index in self._request.wanted if index]
        while leg.start < until:
            tensors = _inputs_of(leg, given)
            work = Work(self.size, tensors[0].nbytes, owes_backward=self._request.differentiated)
            stretch = search.hop(leg.start, until, work)
            errand = Errand(
                Op.FORWARD, self._header(stretch, leg.wanted, {}), tensors, self._patience.forward_s
            )
            flight = Flight(stretch.book(self._pools, work), errand, self._read_forward)
            yield flight
            if flight.setback:
                search.note(flight)
                continue
            search.forget()
            y, differentiable, graph, versions = flight.value
            for block, version in enumerate(versions, stretch.start):
                self._versions[block] = version
                self._pools[block].saw(version)
            if differentiable:
                held = (stretch, graph) if graph else None
                legs.append(Leg(leg.start, stretch.stop, leg.x, leg.wanted, held))
            else:
                legs.clear()
            leg = Leg(stretch.stop, leg.stop, y, [0, *shared] if differentiable else shared)
        return legs, leg

    def _use_graph(self, leg: Leg, grad: torch.Tensor, credits: Credits) -> Flight[Grads]:
        assert leg.held
        (stretch, graph), leg.held = leg.held, None
        graph.lease.forgive()

        def read(lease: Lease, reply: Frame) -> Grads:
            graph.request_id = None  # the backward used it up
            return read_gradients(reply, len(leg.wanted))

        header = {
            "join": "chain",
            "parts": self._parts(stretch, credits),
            "graph": graph.request_id,
            "given": [0],
        }
        convoy = stretch.book(self._pools, Work(self.size, grad.nbytes, forward=False, backward=True))
        return Flight(convoy, Errand(Op.BACKWARD, header, [grad], self._patience.backward_s), read)

    @staticmethod
    def _read_forward(
        lease: Lease, reply: Frame
    ) -> tuple[torch.Tensor, bool, HeldGraph | None, list[Version | None]]:
        if len(reply.tensors) != 1:
            raise FrameError(f"the reply should be one tensor, not {len(reply.tensors)}")
        assert isinstance(lease, Convoy)
        versions = messages.versions(reply.header, len(lease.leases))
        graph = HeldGraph(lease, reply.request_id) if field(reply.header, "held", bool) else None
        return reply.tensors[0], bool(field(reply.header, "differentiable", list)), graph, versions

    def _header(self, stretch: Stretch, wanted: list[int], credits: Credits) -> Header:
        own = self._request._replace(wanted=wanted).header()
        return {**own, "join": "chain", "parts": self._parts(stretch, credits)}

    def _parts(self, stretch: Stretch, credits: Credits) -> list[Header]:
        parts = [replica.part for replica in stretch.replicas]
        for block, part in enumerate(parts, stretch.start):
            if (pool := self._pools[block]).train != "frozen":
                part.update(floor=pool.floor, version=self._versions.get(block), credit=credits.get(block))
            if self._seed is not None:
                part["seed"] = self._seed + block
        return parts


def _inputs_of(leg: Leg, given: Tensors) -> list[torch.Tensor]:
    return [given[0] if leg.x is None else leg.x, *given[1:]]


def _gradient_reader(leg: Leg) -> Callable[[Any, Frame], Grads]:
    return lambda lease, reply: read_gradients(reply, len(leg.wanted))
