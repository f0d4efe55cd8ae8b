"""Weights that the client carries are used by every kind of call, and travel once to each server."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from experts import RemoteSequential
from experts.client.pool.ledger import KeptBackward
from experts.moe.experts import RemoteExperts
from tests.helpers import (
    eventually,
    experts_of,
    holdings,
    remote,
    replicas_of,
    reused_node,
    serving,
    swarm_in_this_process,
)
from tests.modules import Mixture, Paced, seeded
from tests.pipeline.links import DIM, Link, sample

WIDE = 128
WIDE_BYTES = (WIDE + 1) * WIDE * 8


class Counted(nn.Linear):
    """A mixture divides an expert's tokens, which batch norm would notice."""

    def __init__(self):
        super().__init__(DIM, DIM)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += self.training
        return super().forward(x) * (1 + self.calls)


def linear(width=DIM, seed=0):
    return seeded(nn.Linear, width, width, seed=seed).double()


def normed(width=DIM, seed=0):
    return seeded(lambda: nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width)), seed=seed).double()


def rows(count, width=DIM):
    return sample(count, width // DIM).flatten(1)


CHOSEN = torch.tensor([[0, 1], [1, 2], [2, 0], [0, 2]] * 2)
# Each kind's local module, its client, and a call's arguments.
KINDS = {
    "expert": (normed(), lambda swarm: remote(swarm, "expert."), [rows(8)]),
    "split": (Paced(linear(), 4000), lambda swarm: remote(swarm, "split."), [rows(200)]),
    "mixture": (
        Mixture(seeded(Counted, seed=seed).double() for seed in range(3)),
        lambda swarm: RemoteExperts(dht=swarm.dht, uid_prefix="mixture.", num_experts=3),
        [rows(8), CHOSEN, rows(8)[:, :2].softmax(1)],
    ),
    "chain": (
        nn.Sequential(*(seeded(Link, seed=seed) for seed in range(3))),
        lambda swarm: RemoteSequential({"n_layer": 3}, swarm.dht, "chain", micro_batches=2),
        [sample(4, 3)],
    ),
}
KINDS["split"][0].example_inputs = lambda count: (rows(count),)
HOSTED = {
    "expert.0": KINDS["expert"][0],
    **{f"{kind}.{at}": one for kind in ("mixture", "chain") for at, one in enumerate(KINDS[kind][0])},
    "wide.0": normed(WIDE),
}


@pytest.fixture(scope="module")
def swarm():
    with swarm_in_this_process(HOSTED, HOSTED, train="sync") as swarm:
        for _ in range(2):
            swarm.add_server({"split.0": KINDS["split"][0]}, rowwise=True)
        yield swarm


def with_other_weights(local, served):
    """A copy of the local module with weights that no server has. `served` loads them too."""
    local = copy.deepcopy(local)
    with torch.no_grad():
        for weight in local.parameters():
            weight.add_(0.1)
    served.load_state_dict(local.state_dict())
    return local


def await_replicas(module, count=2):
    eventually(lambda: all(len(serving(expert)) == count for expert in experts_of(module)))
    return module


def train(module, args, steps=2, between=lambda: None):
    optimizer = torch.optim.SGD(module.parameters(), 0.1, momentum=0.9)
    for _ in range(steps):
        optimizer.zero_grad()
        for scale in (1, 2):
            loss = module(scale * args[0], *args[1:]).sin().mean()
            between()
            loss.backward()
        optimizer.step()
    return dict(module.state_dict())


def sent_bytes(module):
    return sum({replica.id: replica.tally.server.sent_bytes for replica in replicas_of(module)}.values())


@pytest.mark.parametrize("kind", KINDS)
def test_loaded_weights_and_a_deep_copy_are_called_and_trained_apart_from_the_pool(swarm, kind):
    original, connect, args = KINDS[kind]
    loaded, other = await_replicas(connect(swarm)), connect(swarm)
    local = with_other_weights(original, loaded)
    assert_close(loaded(*args), local(*args))

    snapshot = await_replicas(copy.deepcopy(loaded))
    assert_close(train(snapshot, args), train(copy.deepcopy(local), args))
    assert kind != "split" or all(stats.rows for stats in serving(snapshot))
    assert_close(loaded.eval()(*args), local.eval()(*args))
    assert_close(other.state_dict(), original.state_dict())

    assert_close(train(loaded.train(), args), train(local.train(), args))
    assert_close(loaded.eval()(*args), local.eval()(*args))


def test_a_session_uses_carried_weights_and_rebuilds_its_cache_on_them():
    original, connect, (x,) = KINDS["chain"]
    with swarm_in_this_process(node=reused_node, train="sync") as swarm:
        first = swarm.add_server(HOSTED)
        local = with_other_weights(original, chain := connect(swarm))
        with copy.deepcopy(chain).inference_session() as session:
            before = session.step(x[:, :2])
            swarm.add_server(HOSTED)
            first.close()
            assert_close(torch.cat([before, session.step(x[:, 2:])], 1), local(x))


def test_compression_leaves_weights_their_gradients_and_buffers_exact(swarm):
    served = remote(swarm, "wide.", compression={"inputs": "bf16", "outputs": "int8", "input_grads": "int8"})
    local, x = with_other_weights(HOSTED["wide.0"], served), rows(8, WIDE).bfloat16().double()
    snapshot = copy.deepcopy(served)
    for module in (snapshot, local):
        module(x.clone().requires_grad_()).backward(x)
    assert_close([one.grad for one in snapshot.parameters()], [one.grad for one in local.parameters()])
    assert_close(snapshot.state_dict(), local.state_dict())


def test_a_snapshot_outlives_its_servers_and_runs_on_one_that_is_behind():
    local, x = normed(), rows(8)
    with swarm_in_this_process(node=reused_node, train="sync") as swarm:
        first = swarm.add_server({"ffn.0": local})
        train(served := remote(swarm), [x])
        snapshot, local = copy.deepcopy(served), copy.deepcopy(local)
        train(local, [x])

        def replace_server():
            if not replaced:
                first.close()
                replaced.append(swarm.add_server({"ffn.0": normed()}))

        replaced = []
        assert_close(train(snapshot, [x], between=replace_server), train(local, [x]))


def test_each_version_travels_once_and_again_after_its_eviction():
    local, x, budget = linear(WIDE), rows(1, WIDE), 5 * WIDE_BYTES // 2
    with swarm_in_this_process(
        {"ffn.0": local}, node=reused_node, train="sync", carried_bytes=budget
    ) as swarm:
        clients = [remote(swarm, replicas=1) for _ in range(3)]
        twins = [local := with_other_weights(local, client) for client in clients]

        def copies_sent(*order):
            before = sent_bytes(clients[0])
            for at in order:
                assert_close(clients[at](x), twins[at](x))
            assert 0 < usage_of(clients[0]) <= budget
            return (sent_bytes(clients[0]) - before) // WIDE_BYTES

        assert copies_sent(0, 1, 0, 1, 0, 1) == 2
        assert copies_sent(2, 2, 1) == 1
        assert copies_sent(0, 0) == 1
        for module in (clients[0], twins[0]):
            module.bias.data.zero_()
        assert copies_sent(0, 0) == 1


def usage_of(expert):
    (held,) = holdings(expert, "carried_bytes").values()
    return held


@pytest.mark.parametrize("kind", ["expert", "mixture", "chain"])
def test_a_server_with_no_room_for_copies_still_serves_them(kind):
    original, connect, args = KINDS[kind]
    with swarm_in_this_process(HOSTED, node=reused_node, train="sync", carried_bytes=0) as swarm:
        local = with_other_weights(original, served := connect(swarm))
        assert_close(train(copy.deepcopy(served), args), train(local, args))
        assert usage_of(served) == 0


def copies_of(*weights):
    """In this process. The servers' own are parameters, but a thread of theirs may not yet have dropped
    a reply that it has sent, so wait for the count.
    """
    gc.collect()
    found = [one for one in gc.get_objects() if type(one) is torch.Tensor and one.shape == weights[0].shape]
    return sum(any(map(one.equal, weights)) for one in found)


def test_only_a_snapshot_keeps_weights_after_a_step_and_a_forgotten_model_keeps_nothing():
    x, original = rows(4, WIDE), linear(WIDE, seed=7)  # no other test leaves tensors with its values
    with swarm_in_this_process({"ffn.0": original}, node=reused_node, train="sync") as swarm:
        local = with_other_weights(original, served := remote(swarm))
        loaded = copy.deepcopy(local.weight)
        eventually(lambda: copies_of(loaded) == 1, pause_s=0.2)
        kept_bytes = KeptBackward.total_bytes
        for module in (local, served):
            module(x).sum().backward()
            nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            torch.optim.AdamW(module.parameters()).step()
        stepped = nn.Parameter(served.state_dict()["weight"].clone())
        assert_close(stepped, local.weight)
        eventually(lambda: copies_of(loaded, stepped) == 0, pause_s=0.2)

        snapshot = copy.deepcopy(served)
        eventually(lambda: copies_of(loaded, stepped) == 1, pause_s=0.2)
        for module in (served, snapshot):
            module(x).sum().backward()
        kept = [weakref.ref(one) for module in (served, snapshot) for one in (module._pool, module.weight)]
        del served, snapshot, module
        eventually(lambda: not copies_of(stepped) and all(one() is None for one in kept), pause_s=0.2)
        eventually(lambda: KeptBackward.total_bytes <= kept_bytes)


def test_pieces_of_one_experts_tokens_count_once_when_they_are_replayed_on_one_server():
    local = Mixture([Paced(linear(), 4000)])
    local[0].example_inputs = lambda count: (rows(count),)
    args = rows(200), torch.zeros(200, 1, dtype=torch.long), torch.ones(200, 1).double()
    with swarm_in_this_process({"ffn.0": local[0]}, node=reused_node, train="sync") as swarm:
        second = swarm.add_server({"ffn.0": local[0]})
        served = await_replicas(RemoteExperts(dht=swarm.dht, uid_prefix="ffn.", num_experts=1))
        modules = [local, served, await_replicas(copy.deepcopy(served))]
        losses = [module(*args).sin().sum() for module in modules]
        assert all(stats.rows for module in modules[1:] for stats in serving(module[0]))
        second.close()
        for loss in losses:
            loss.backward()
        expected, *found = [[one.grad.clone() for one in module.parameters()] for module in modules]
        assert_close(found, [expected, expected])
