"""One client of the soak: `client.py KIND SEED PEERS`. Prints the seconds of each result that it has checked.

It ends when its standard input closes, and dies of any wrong result or error.
"""

import copy
import itertools
import os
import select
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hosted
import torch
from torch import Tensor, nn

from experts import BalancedRemoteExpert, NoReplicaError, RemoteOptimizer, RemoteSequential, connect
from experts.server.hosting.loading import build
from experts.swarm.upstream import DHT

BLOCKS = 4
LR = 0.05
SAVE_EVERY = 10  # steps
PAUSE_S = 0.25  # at each `yield`: graphs, caches and sums are held meanwhile, for a fault to strike

Results = Iterator[bool]  # True where a result has been checked


def check(actual: object, expected: object, tolerance: float = 1e-9) -> None:
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def twin(uid: str) -> nn.Module:
    return build(hosted.make, {}, uid, 0)


def sample(rng: torch.Generator, most_rows: int, *shape: int) -> Tensor:
    rows = int(torch.randint(1, most_rows + 1, (), generator=rng))
    return torch.randn(rows, *shape, hosted.DIM, dtype=torch.float64, generator=rng)


def frozen(dht: DHT, rng: torch.Generator) -> Results:
    """Forward and backward with dropout on, bit for bit."""
    modules = BalancedRemoteExpert(dht=dht, uid_prefix="ffn."), twin("ffn.0")
    for seed in itertools.count():
        x, outputs = sample(rng, 64).requires_grad_(), []
        for module in modules:
            torch.manual_seed(seed)
            outputs.append(module(x))
        yield False
        check(*((y, torch.autograd.grad(y.square().sum(), x)[0]) for y in outputs), tolerance=0)
        yield True


def chain(dht: DHT, rng: torch.Generator) -> Results:
    """A forward and backward through the blocks, then the same tokens through a session."""
    remote = RemoteSequential(BLOCKS, dht, "block")
    local = nn.Sequential(*(twin(f"block.{index}") for index in range(BLOCKS)))
    while True:
        x = sample(rng, 4, 24).requires_grad_()
        outputs = remote(x), local(x)
        yield False
        check(*((y, torch.autograd.grad(y.square().sum(), x)[0]) for y in outputs))
        yield True
        with remote.inference_session() as session:
            for start, stop in itertools.pairwise([0, *range(8, 25)]):
                check(session.step(x.detach()[:, start:stop]), outputs[1].detach()[:, start:stop])
                yield True


class Runs:
    """A remote training run and the local one. With SGD, under which rounding does not grow."""

    def __init__(self, dht: DHT, prefix: str) -> None:
        remote, local = BalancedRemoteExpert(dht=dht, uid_prefix=prefix), twin(f"{prefix}0")
        self.modules = remote, local
        self.optimizers = RemoteOptimizer(remote, lr=LR), torch.optim.SGD(local.parameters(), LR, 0.9)

    def step(self, rng: torch.Generator) -> Results:
        for _ in range(2):  # so that several replicas have a share
            x = sample(rng, 64)
            check(*(outputs := [module(x) for module in self.modules]))
            for y in outputs:
                (y - x.roll(1, -1).sin()).square().mean().backward()
        yield False
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        yield True

    def save(self) -> list[Any]:
        states = copy.deepcopy([one.state_dict() for one in (*self.modules, *self.optimizers)])
        check(dict(states[0]), dict(states[1]))
        return states

    def load(self, states: list[Any]) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        for one, state in zip((*self.modules, *self.optimizers), copy.deepcopy(states), strict=True):
            one.load_state_dict(state)


def trainer(dht: DHT, rng: torch.Generator) -> Results:
    """Its pool always has a current replica, so no step may fail."""
    runs = Runs(dht, "trained.")
    for step in itertools.count():
        yield from runs.step(rng)
        if step % 50 == 0:
            runs.save()


def resumer(dht: DHT, rng: torch.Generator) -> Results:
    """Goes back to its own last save when told of a loss, which only killing all of its hosts may cause."""
    runs = Runs(dht, "mortal.")
    saved, loss = runs.save(), Path(os.environ[hosted.ORDERS], "loss")
    for step in itertools.count():
        all_back = loss.exists() and loss.read_text() == "back"
        try:
            yield from runs.step(rng)
            if step % SAVE_EVERY == 0:
                saved = runs.save()
        except NoReplicaError as error:
            if not loss.exists():
                raise
            print(time.strftime("%X"), f"resuming after {type(error).__name__}", file=sys.stderr)
            runs.load(saved)
        else:
            if all_back:
                loss.unlink()


def main(kind: str, seed: str, peers: str) -> None:
    torch.set_num_threads(1)
    work = {"frozen": frozen, "chain": chain, "trainer": trainer, "resumer": resumer}[kind]
    results, seconds = work(connect(peers), torch.Generator().manual_seed(int(seed))), 0.0
    while not select.select([sys.stdin], [], [], PAUSE_S)[0]:
        started = time.monotonic()
        checked = next(results)
        seconds += time.monotonic() - started
        if checked:
            print(seconds, flush=True)
            seconds = 0.0


if __name__ == "__main__":
    main(*sys.argv[1:])
