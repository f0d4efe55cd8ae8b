"""`--auto` servers cover every expert, follow demand unnoticed, and never drop a last replica."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

from experts import RemoteMoE, connect, local_swarm
from experts.errors import UsageError
from experts.models.mixtures.loading import CheckpointExperts
from experts.models.storage.checkpoint import Checkpoint
from experts.server.hosting.loading import build
from experts.server.options import ServerOptions
from experts.server.placement import placer
from experts.server.server import Server
from experts.swarm.records.discover import Directory
from tests.cli import hosted
from tests.cli.processes import EXPERTS, Process
from tests.helpers import assert_same, eventually, output_and_grad, remote, reused_node
from tests.models import tiny
from tests.modules import DIM, Ffn, Paced, seeded

LOCAL = {f"moe.{index}": seeded(Ffn, seed=index).double() for index in range(4)}
ONE = {"moe.0": LOCAL["moe.0"]}
SIZE = sum(weight.nbytes for weight in LOCAL["moe.0"].parameters())
X = torch.randn(200, DIM, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
PATIENCE_S = 90.0


@pytest.fixture
def dht():
    with reused_node() as node:
        yield node


@pytest.fixture
def start(dht, monkeypatch):
    """Starts servers in this process that move only when the test tells them to."""
    monkeypatch.setattr(placer, "ROUND_S", 1e5)
    monkeypatch.setattr(placer, "_GRACE_S", 0.0)
    options = {"device": "cpu", "auto": True, "memory": SIZE}
    with ExitStack() as stack:
        yield lambda **changes: stack.enter_context(
            Server(dht, lambda: (ONE, ""), ServerOptions(**options | changes))
        )
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("experts-placer")]


def drop(server):
    return server._placer._drop(["moe.0"])


def look(*servers):
    for server in servers:
        neighbours = server._placer._neighbours
        eventually(lambda neighbours=neighbours: neighbours.refresh() or neighbours.known)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": "sync"}, "--auto .* --train sync"),
        ({"memory": None}, "--auto needs .* --memory"),
        ({"auto": False, "memory": 5}, r"--memory \(5 bytes\).* --auto"),
        ({"memory": 100}, f"100 bytes, but one expert, moe.0, takes {SIZE:,}"),
    ],
)
def test_mistakes_are_refused_with_their_values(start, options, message):
    with pytest.raises(UsageError, match=message):
        start(**options)


def test_of_two_servers_that_drop_an_expert_at_once_one_keeps_it(start):
    servers = [start(), start()]
    look(*servers)
    for server in servers:  # both have marked before either asks
        server._hosted.leaving = frozenset(ONE)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(drop, servers))
    assert any(server.replicas for server in servers)
    for server in [server for server in servers if server.replicas] * 2:
        if server.replicas:
            drop(server)
    assert sum(len(server.replicas) for server in servers) == 1


def test_the_record_of_a_server_that_has_gone_is_no_replica(start):
    server, other = start(), start()
    look(server)
    other.close()
    assert not drop(server)
    assert server.replicas


def test_calls_that_reach_a_dropped_expert_go_elsewhere_with_no_penalty_and_its_graphs_go(dht, start):
    server = start()
    stale = server.records()
    server._announcer._records = lambda: stale  # so that the client keeps calling it
    with remote(SimpleNamespace(dht=dht), "moe.", replicas=1) as expert:

        def move():
            start()
            look(server)
            assert len(server.graphs) == 1
            assert drop(server) == ["moe.0"]
            assert not server.graphs

        expected = output_and_grad(LOCAL["moe.0"], X)
        assert_same(output_and_grad(expert, X, between=move), expected)
        for _ in range(10):
            assert_same(output_and_grad(expert, X), expected)
        assert not any(stats.failures for stats in expert.expert_balancer.stats())


def test_servers_that_start_at_once_cover_all_then_follow_demand_and_then_cover_for_a_dead_one():
    paced = {uid: Paced(module, 2000) for uid, module in LOCAL.items()}
    with local_swarm(paced, replicas=3, auto=True, memory=2 * SIZE) as swarm:

        def holders():
            alive = {server.id for server in swarm.servers if server.alive}
            pools = Directory.of(swarm.dht).pools()
            return {uid: {record.id for record in pools.get(uid, ())} & alive for uid in LOCAL}

        found = eventually(lambda: all((now := holders()).values()) and now, PATIENCE_S, 0.25)
        hot = min(found, key=lambda uid: len(found[uid]))
        moe = RemoteMoE(dht=swarm.dht, uid_prefix="moe.", in_features=DIM, num_experts=4)
        chosen, gates = torch.full((len(X), 1), int(hot[-1])), torch.ones(len(X), 1, dtype=X.dtype)
        expected = output_and_grad(LOCAL[hot], X)

        def spread():
            torch.testing.assert_close(output_and_grad(lambda x: moe.experts(x, chosen, gates), X), expected)
            return sum(stats.rows > 0 for stats in moe.experts[int(hot[-1])].expert_balancer.stats()) > 1

        eventually(spread, PATIENCE_S)
        assert not any(stats.failures for one in moe.experts for stats in one.expert_balancer.stats())

        last = eventually(lambda: [ids for ids in holders().values() if len(ids) == 1])[0]
        next(server for server in swarm.servers if server.id in last).kill()
        eventually(lambda: all(holders().values()), PATIENCE_S, 0.25)


def test_the_command_hosts_what_fits_with_the_weights_of_a_fixed_server():
    local = {f"moe.{index}": build(hosted.make, {}, f"moe.{index}", 0) for index in range(6)}
    size = sum(tensor.nbytes for tensor in local["moe.0"].state_dict().values())
    flags = ["moe.0:6", "--module", f"{hosted.__file__}:make", "--auto", "--memory", 2 * size + 1]
    with Process(EXPERTS, "serve", *flags) as server, ExitStack() as stack:
        dht = connect(server.ready())
        stack.callback(dht.shutdown)
        uid, _ = eventually(Directory.of(dht).pools)
        with remote(SimpleNamespace(dht=dht), "moe.", index=int(uid[-1])) as expert:
            x = torch.ones(2, next(local[uid].parameters()).shape[-1])
            torch.testing.assert_close(expert(x), local[uid](x))


def test_the_command_hosts_what_fits_of_a_model_with_the_checkpoints_weights(tmp_path):
    folder = tiny.save(tmp_path, "mixtral", **tiny.MOE["mixtral"])
    local = dict(CheckpointExperts(Checkpoint(folder), None))
    size = sum(weight.nbytes for weight in next(iter(local.values())).parameters())
    with Process(EXPERTS, "serve", "--model", folder, "--auto", "--memory", 5 * size + 1) as server:
        client = connect(server.ready())
        try:
            pools = eventually(lambda: len(found := Directory.of(client).pools()) >= 5 and found, 15, 0.25)
            assert len(pools) == 5 < len(local)
            x = torch.randn(3, tiny.COMMON["hidden_size"])
            for uid in pools:
                prefix, _, index = uid.rpartition(".")
                with remote(SimpleNamespace(dht=client), f"{prefix}.", index=int(index)) as expert:
                    torch.testing.assert_close(expert(x), local[uid](x))
        finally:
            client.shutdown()


def test_a_server_follows_the_target_in_the_answer_of_the_lowest_id(start):
    first, second = sorted([start(), start()], key=lambda server: server.options.id)
    for server in (first, second):
        look(server)
        server._placer._plan()
    answer = second._placer._neighbours.known[first.options.id].answer
    assert (answer.sizes, answer.budget) == ({"moe.0": SIZE}, SIZE)
    assert answer.target == {server.options.id: frozenset(ONE) for server in (first, second)}
    assert not first._placer._neighbours.ask()[second.options.id].target
