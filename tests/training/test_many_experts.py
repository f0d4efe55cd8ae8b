"""What a trainer sends grows with neither its idle experts nor its backwards."""

from types import SimpleNamespace

import torch

from experts.client.training.coordinator import Beyond, Coordinator
from experts.client.training.membership import Published
from experts.server.training.sync.replica import LEASE_S
from experts.wire import frames, orders
from experts.wire.frames import Frame, Op
from experts.wire.messages import Version
from tests.training.simulated_server import SIZE, START, Server, stepped


class Job:
    """A coordinator and one simulated server, with real frames' bodies between them."""

    def __init__(self, experts):
        self.uids, self.sent_bytes, self.ids = [f"e{index}" for index in range(experts)], {}, []
        self.world = SimpleNamespace(now=1.0, keys=["s"], connected=bool, witness=lambda uid, replica: None)
        self.server = Server(self.world, "s", self.uids)
        self.coordinator = Coordinator(self, self, self.uids, "job", 1.0)
        self.coordinator.take_over(1, dict.fromkeys(self.uids, Version()))

    def replicas(self, uid):
        return {"s": Published(("s", 0), Version(), 0.0, True)}

    def servers(self, uid, suspects=True):
        return ["s"]

    def now(self):
        return self.world.now

    def held(self):
        return dict.fromkeys(self.uids, tuple(("s", name, 1) for name in self.ids))

    def ask(self, op, common, commands):
        request = Frame(op, 1, *orders.write_request([], common, list(commands.values())))
        self.sent_bytes[op] = sum(map(len, frames.encode(request).buffers))
        common, each = orders.read_request(request, len(commands))
        asked = {uid: command for (uid, _), command in zip(commands, each, strict=True)}
        reply = orders.write_reply(request, list(self.server.handle(op, common, asked, "client").values()))
        return dict(zip(commands, orders.read_reply(reply, len(commands)), strict=True))

    def step(self, backwards):
        self.ids = [f"0123abcd.{serial}" for serial in range(backwards)]
        for replica in self.server.replicas.values():
            for name in self.ids:
                sums = {0: torch.ones(SIZE)} if name == self.ids[0] else {}
                named = {"id": name, "ledger": "0123abcd", "epoch": self.coordinator.epoch, "generation": 0}
                replica.add(named, sums, 1)
        self.coordinator.reduce(dict.fromkeys(self.uids, Beyond()), False)
        self.coordinator.apply({"scale": 1.0, "groups": []}, dict.fromkeys(self.uids, ()))


def test_2600_backwards_through_128_experts_are_committed_in_as_few_bytes_as_one():
    few, many = Job(128), Job(128)
    few.step(1)
    many.step(2600)
    assert many.sent_bytes == few.sent_bytes
    states = {replica.train_state.state for replica in many.server.replicas.values()}
    assert states == {stepped(START, [1] * SIZE)}


def test_one_command_renews_the_lease_on_all_of_a_servers_experts():
    job = Job(100)
    job.world.now += LEASE_S
    assert not any(replica.has_trainer for replica in job.server.replicas.values())
    common, commands = job.coordinator.heartbeat()
    assert len(commands) == 1
    job.ask(Op.STATUS, common, commands)
    assert all(replica.has_trainer for replica in job.server.replicas.values())


def test_orders_that_differ_in_fields_or_only_in_type_arrive_as_they_were_sent():
    sent = [{"a": 1, "b": Version(1)}, {}, {"a": True, "b": None}, {"a": 1.0, "c": [1]}, {"a": 1, "c": (1,)}]
    request = Frame(Op.SEAL, 1, *orders.write_request([], {}, sent))
    assert repr(orders.read_request(request, len(sent))[1]) == repr(sent)
