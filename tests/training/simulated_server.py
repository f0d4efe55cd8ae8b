"""A server's real commit logic, around a train state whose arithmetic is exact."""

from types import SimpleNamespace

import torch

from experts.server.training.sync.commits import Commits
from experts.server.training.sync.order_book import OrderBook
from experts.server.training.sync.replica import SyncReplica

SIZE = 12  # weights in an expert: one to four members divide it evenly
_MODULUS = 1_000_003
START = ((0,) * SIZE, 0)


def stepped(state, gradient):
    """An optimizer step on (weights, moment). A lost, doubled or reordered gradient shows in it for ever."""
    weights, moment = state
    pairs = zip(weights, gradient, strict=True)
    moved = tuple((3 * weight + int(part) + moment) % _MODULUS for weight, part in pairs)
    return moved, (2 * moment + int(gradient[0])) % _MODULUS


def as_weights(values):
    return {"w": torch.tensor(values)}


class ExactState:
    parameters, spoiled = ("w",), False

    def __init__(self, gradient_bytes):
        self.state, self.gradient_bytes = START, gradient_bytes
        self.module = SimpleNamespace(state_dict=self.weights)

    def step(self, sums, scale, groups, plan):
        self.state = stepped(self.state, sums[0].tolist())

    def weights(self, keys=None):
        return as_weights(self.state[0])

    def moments(self):
        return {"m": self.state[1]}

    def restore(self, weights, moments, merge):
        self.state = (
            self.state[0] if weights is None else tuple(weights["w"].tolist()),
            self.state[1] if moments is None else moments.get("m", 0),
        )

    def checksum(self):
        return str(self.state[0])

    def describe(self):
        return {}


class Server:
    def __init__(self, world, key, uids):
        self.key, self.uids, self._world = key, uids, world
        self.left_at, self.back_at, self.frozen = 0.0, 0.0, False  # until `back_at` it is dead, or frozen
        self.checkpoint, self.restarted = {}, False
        no_folder = SimpleNamespace(describe=lambda uid: {}, drop_points=lambda uid: None)
        first = SimpleNamespace(reader=lambda: lambda uid: as_weights(START[0]))
        self._commits = Commits(None, SimpleNamespace(call=lambda run: run()), no_folder, first, lambda: None)
        self.boot({})

    @property
    def up(self):
        return self._world.now >= self.back_at

    def boot(self, checkpoint):
        self._orders = OrderBook(self.uids)
        self.replicas = {uid: self._replica(uid) for uid in self.uids}
        for uid, state in checkpoint.items():
            self.replicas[uid].restore(state)

    def save(self):
        self.checkpoint = {uid: replica.snapshot() for uid, replica in self.replicas.items()}

    def accept(self, common, commands, client):
        asked = {uid: (self.replicas[uid], command) for uid, command in commands.items()}
        common = {**common, "audit": False}  # a thread's work
        self._commits.accept_claims(common, asked, client)
        return common, asked

    def handle(self, op, common, commands, client):
        return dict(
            zip(commands, self._commits.carry_out(op, *self.accept(common, commands, client)), strict=True)
        )

    def _replica(self, uid):
        world = self._world
        replica = SyncReplica(
            uid,
            self._orders,
            ExactState(2**30 if uid != "e1" or len(world.keys) > 3 else 8),  # sliced, or pulled whole
            lambda: world.witness(uid, replica),
            world.connected,
            lambda: world.now,
        )
        return replica
