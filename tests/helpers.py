import copy
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import torch

from experts import BalancedRemoteExpert, MetricsCollector
from experts.client.expert import experts_in
from experts.errors import ConnectionFault
from experts.server.options import ServerOptions
from experts.server.server import Server
from experts.swarm.node import channel
from experts.swarm.node.dht import addresses, start_node
from experts.swarm.records import discover
from experts.wire.frames import Op

spare_nodes = []  # conftest.py ends them with each file


def eventually(condition, timeout_s=15.0, pause_s=0.02):
    """A condition that trains or calls deserves a longer pause: it takes the cores from what it waits for."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout_s} s"
        time.sleep(pause_s)
    return value


def start(swarm, *servers, **options):
    """Starts a server for each dict of experts, side by side."""
    started = [swarm.add_server(experts, wait=False, **options) for experts in servers]
    for server in started:
        server.wait_ready()
    return started


@contextmanager
def own_node():
    dht = start_node()
    try:
        yield dht
    finally:
        dht.shutdown()


@contextmanager
def reused_node():
    """An empty swarm that no other process will join. A node's start costs more than most tests.

    Each use has its own namespace, and to the clients of earlier ones the node has been shut down.
    """
    dht = spare_nodes.pop() if spare_nodes else start_node()
    try:
        yield dht
    finally:
        channel._channels.pop(dht).close()
        discover._directories.pop(dht, None)
        dht.namespace = uuid.uuid4().hex
        channel.DhtChannel.of(dht)
        spare_nodes.append(dht)


def serve_here(dht, experts, **options):
    """A server in this process, which the caller closes."""
    first = {uid: copy.deepcopy(module) for uid, module in experts.items()}
    return Server(dht, lambda: (copy.deepcopy(first), ""), ServerOptions(**{"device": "cpu", **options}))


@contextmanager
def swarm_in_this_process(*servers, node=own_node, **options):
    """A server for each dict of experts. Cheap, but they share our generators and cannot be killed."""
    with ExitStack() as stack:
        dht = stack.enter_context(node())

        def add_server(experts, **changes):
            return stack.enter_context(serve_here(dht, experts, **options | changes))

        for experts in servers:
            add_server(experts)
        yield SimpleNamespace(dht=dht, peers=addresses(dht), add_server=add_server)


def remote(swarm, prefix="ffn.", replicas=0, **options):
    """A client that has seen at least `replicas` replicas."""
    expert = BalancedRemoteExpert(dht=swarm.dht, uid_prefix=prefix, **options)
    eventually(lambda: len(serving(expert)) >= replicas)
    return expert


def serving(expert):
    return [stats for stats in expert.expert_balancer.stats() if stats.state == "serving"]


def experts_of(module):
    return list(dict.fromkeys(experts_in(module)))


def replicas_of(module):
    """No public name leads from a client to its replicas' links and records."""
    return [one for expert in experts_of(module) for one in expert._pool.membership.members.values()]


def held_graphs(module):
    """How many graphs each of the module's live servers holds, by its id."""
    return holdings(module, "graphs")


def usage(chain, name):
    """What each server of the chain says that it holds: graphs, sessions or cache_bytes."""
    eventually(lambda: not chain.missing())
    return list(holdings(chain, name).values())


def holdings(module, name):
    found = {}
    for server, link in {replica.id: replica.link for replica in replicas_of(module)}.items():
        with suppress(ConnectionFault):
            found[server] = link.request(Op.PING, {}, (), time.monotonic() + 10).header[name]
    assert found
    return found


def client_metric(name, **labels):
    """The sum of this process's `experts_client_{name}` series that have these labels."""
    samples = [sample for family in MetricsCollector().collect() for sample in family.samples]
    named = [sample for sample in samples if sample.name == f"experts_client_{name}"]
    assert named
    return sum(sample.value for sample in named if labels.items() <= sample.labels.items())


def output_and_grad(module, x, seed=1, between=lambda: None):
    """Forward and backward with a fixed seed and a dense output gradient."""
    torch.manual_seed(seed)
    x = x.detach().requires_grad_()
    y = module(x)
    between()
    y.backward(torch.linspace(-1, 1, y.numel(), dtype=y.dtype).view_as(y))
    return y.detach(), x.grad


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
