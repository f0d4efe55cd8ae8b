"""The kinds of call. Each says what its servers host, and makes its remote module and a local twin.

A kind's blocks lie on two servers, its sides. A call has two passes: a forward and a backward, or a
session's prompt and its later steps.
"""

import copy
from concurrent.futures import Future
from threading import Thread

import pytest
import torch
from torch import nn

from experts import BalancedRemoteExpert, RemoteMoE, RemoteSequential
from tests.conformance.blocks import DIM, Block, Cached
from tests.helpers import assert_same, eventually, experts_of, serving
from tests.modules import seeded
from tests.moe.reference import LocalMoE

ROWS, TOKENS = 24, 5
PATIENCE_S = 120  # for a server to start, or a call to end, on a crowded machine


def sample(seed=0, shape=(ROWS, TOKENS, DIM)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class Expert:
    sides = ([0], [])  # the blocks on each
    row_s = 0.0
    local_masks = True  # whether a seed gives the local twin's masks

    def __init__(self, name, **options):
        self.name, self.options = name, options
        self.size = len({*self.sides[0], *self.sides[1]})

    def __repr__(self):
        return self.name

    def prefix(self, block, tag=""):
        return f"{self.name}-{block.__name__.lower()}{tag}"

    def hosted(self, script, block, indices, tag=""):
        found = {}
        for index in indices:
            module, uid = seeded(block, seed=index), f"{self.prefix(block, tag)}.{index}"
            module.script, module.uid, module.row_s = script, uid, self.row_s
            found[uid] = self._wrap(module)
        return found

    def remote(self, swarm, block=Block, tag="", **options):
        """A client that has seen every block, and both replicas of one that is on both sides."""
        module = self.connect(swarm.dht, self.prefix(block, tag), **self.options, **options)
        replicas = len(self.sides[0] + self.sides[1]) // self.size
        eventually(lambda: all(len(serving(one)) >= replicas for one in experts_of(module)), PATIENCE_S)
        return module

    def local(self, block=Block):
        return self._join([self._wrap(seeded(block, seed=index)) for index in range(self.size)])

    def reference(self, remote, block):
        """The module whose numbers a seed should give. A mixture's masks are its own."""
        return self.local(block) if self.local_masks or block is Block else remote

    def passes(self, module, autocast=False, seed=0):
        """Yields None after the first pass, and the numbers after the second."""
        x = sample(seed).requires_grad_()
        with torch.autocast("cpu", torch.bfloat16, autocast):
            y = module(x)
        yield
        y.backward(sample(seed + 1).to(y.dtype))
        yield {"output": y.detach(), "gradient": x.grad}

    def run(self, module, **options):
        return list(self.passes(module, **options))[-1]

    def seeded_run(self, module):
        """Also tells where the caller's random stream was left."""
        torch.manual_seed(1)
        return self.run(module) | {"next draw": torch.rand(4)}

    def check(self, actual, expected, autocast=False):
        """A call that goes whole to one expert is exact."""
        if self is EXPERT:
            assert_same(actual, expected)
        else:
            assert_alike(actual, expected, autocast)

    def _wrap(self, block):
        return block

    def connect(self, dht, prefix, **options):
        return BalancedRemoteExpert(dht=dht, uid_prefix=f"{prefix}.", **options)

    def _join(self, blocks):
        return blocks[0]


class Split(Expert):
    sides = ([0], [0])
    row_s = 0.004  # slow enough that splitting pays, whatever else the servers have to do


class Mixture(Expert):
    sides = ([0, 1], [2, 3])
    local_masks = False

    def connect(self, dht, prefix, **options):
        options = {"router": copy.deepcopy(self.local().router), **options}
        return RemoteMoE(dht=dht, uid_prefix=f"{prefix}.", in_features=DIM, num_experts=self.size, **options)

    def _join(self, blocks):
        return seeded(LocalMoE, blocks, DIM, 2)


class LocalChain(nn.Sequential):
    def forward(self, x, *args, **kwargs):
        for block in self:
            x = block(x, *args, **kwargs)
        return x


class Chain(Expert):
    sides = ([0, 1], [2, 3])

    def connect(self, dht, prefix, **options):
        return RemoteSequential(self.size, dht, prefix, **options)

    def _join(self, blocks):
        return LocalChain(*blocks)


class LocalDecoder(nn.Sequential):
    def inference_session(self):
        return LocalSession(self.eval())


class LocalSession:
    def __init__(self, blocks):
        self.blocks, self.cache = blocks, {}

    @torch.no_grad()
    def step(self, x):
        for block in self.blocks:
            x = block.forward_cached(x, self)
        return x

    def extend(self, name, values):
        self.cache[name] = torch.cat([self.cache.get(name, values[:, :0]), values], 1)
        return self.cache[name]

    def close(self):
        self.cache.clear()


class Session(Chain):
    def passes(self, module, autocast=False, seed=0):
        session, tokens = module.inference_session(), sample(seed).split([2, 1, 1, 1], 1)
        with torch.autocast("cpu", torch.bfloat16, autocast):
            prompt = [session.step(x) for x in tokens[:2]]
        yield
        with torch.autocast("cpu", torch.bfloat16, autocast):
            later = [session.step(x) for x in tokens[2:]]
        session.close()
        yield {"output": torch.cat(prompt + later, 1)}

    def _wrap(self, block):
        return Cached(block)

    def _join(self, blocks):
        return LocalDecoder(*blocks)


EXPERT, SPLIT, MIXTURE = Expert("expert"), Split("split"), Mixture("mixture")
CHAIN, CHAIN_IN_PARTS, SESSION = Chain("chain"), Chain("parts", micro_batches=3), Session("session")
KINDS = [EXPERT, SPLIT, MIXTURE, CHAIN, CHAIN_IN_PARTS, SESSION]
WITH_BACKWARD = [kind for kind in KINDS if kind is not SESSION]
WITH_ARGUMENTS = [EXPERT, SPLIT, CHAIN, CHAIN_IN_PARTS]
# Each kind with the side whose server fails. For a chain, that is its first span or a later one.
EXPOSED = [(kind, 0) for kind in KINDS] + [(kind, 1) for kind in (CHAIN, CHAIN_IN_PARTS, SESSION)]


def each(kinds):
    return pytest.mark.parametrize("kind", kinds, ids=repr)


def stats_of(module):
    return [stats for expert in experts_of(module) for stats in expert.expert_balancer.stats()]


def await_servers(modules, hosts):
    """Until the clients can use each of these servers for all that it hosts."""
    for expert in [expert for module in modules for expert in experts_of(module)]:
        ids = {server.id for server, hosted in hosts.items() if expert.uid in hosted}
        eventually(lambda e=expert, ids=ids: ids <= {stats.id for stats in serving(e)}, PATIENCE_S)


def assert_alike(actual, expected, autocast=False):
    """To rounding, since rows that are cut or mixed are summed in another order."""
    tolerance = 0.03 if autocast else 1e-5
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def attempt(function, *args):
    """A finished future, so that one kind's failure is reported by its own test."""
    return _settle(Future(), function, args)


def in_thread(function, *args):
    future = Future()
    Thread(target=_settle, args=(future, function, args), daemon=True).start()
    return future


def _settle(future, function, args):
    try:
        future.set_result(function(*args))
    except Exception as error:
        future.set_exception(error)
    return future
