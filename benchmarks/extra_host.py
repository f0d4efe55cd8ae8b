"""What one more server costs decoding, if it is ten times slower or 30 ms away.

    python benchmarks/extra_host.py [--rounds 5] [--tokens 16]

Two servers hold half of a model each, and the third all of it. They sleep for each token, so they share no
processor. The clients take turns, and their very first tokens count.
"""

import argparse
import copy
import time
from collections.abc import Callable
from contextlib import ExitStack

import torch
from distant import distant_server
from sleepers import DIM, Block, Expert
from torch import nn

from experts import RemoteMoE, RemoteSequential, local_swarm
from experts.client.expert import experts_in
from experts.swarm.upstream import DHT

PARTS, TOP_K, PROMPT = 16, 8, 8
TOKEN_S = 0.002  # in one block or expert
CASES = {"alone": "none", "slow": "ten times slower", "far": "30 ms away"}


def modules(cases: list[str], indices: range, token_s: float) -> dict[str, nn.Module]:
    kinds = {"blocks": Block(token_s), "experts": Expert(token_s)}
    return {
        f"{case}-{kind}.{at}": copy.deepcopy(one)
        for case in cases
        for kind, one in kinds.items()
        for at in indices
    }


def by_blocks(dht: DHT, case: str) -> tuple[nn.Module, Callable[[int], float]]:
    chain = RemoteSequential(PARTS, dht, f"{case}-blocks")

    def decode_s(tokens: int) -> float:
        with chain.inference_session() as session:
            session.step(torch.zeros(1, PROMPT, DIM))
            began = time.perf_counter()
            for _ in range(tokens):
                assert session.step(torch.zeros(1, 1, DIM)).eq(PARTS).all()
            return time.perf_counter() - began

    return chain, decode_s


def by_experts(dht: DHT, case: str) -> tuple[nn.Module, Callable[[int], float]]:
    torch.manual_seed(0)
    layer = RemoteMoE(dht=dht, uid_prefix=f"{case}-experts.", in_features=DIM, num_experts=PARTS, top_k=TOP_K)

    def decode_s(tokens: int) -> float:
        torch.manual_seed(0)
        began = time.perf_counter()
        for x in torch.randn(tokens * 3, 1, DIM):  # as through three layers
            assert torch.allclose(layer(x), x + 1, atol=1e-5)
        return time.perf_counter() - began

    return layer, decode_s


def main(rounds: int, tokens: int) -> None:
    with local_swarm({}, replicas=0, rowwise=True) as swarm, ExitStack() as stack, torch.no_grad():
        halves = [modules([*CASES], half, TOKEN_S) for half in (range(PARTS // 2), range(PARTS // 2, PARTS))]
        slow = modules(["slow"], range(PARTS), 10 * TOKEN_S)
        servers = [swarm.add_server(own, wait=False) for own in (*halves, slow)]
        far = stack.enter_context(distant_server(swarm.dht, modules(["far"], range(PARTS), TOKEN_S), 0.03))
        for server in servers:
            server.wait_ready()
        extra = {servers[-1].id, far.options.id}
        print("| | the third server | first round, tokens/s | all rounds | calls that it got |")
        print("| --- | --- | ---: | ---: | ---: |")
        for name, make in [("by blocks", by_blocks), ("by experts", by_experts)]:
            clients = {case: make(swarm.dht, case) for case in CASES}
            deadline = time.monotonic() + 5
            for case, (module, _) in clients.items():
                for expert in experts_in(module):
                    while len(expert.expert_balancer.stats()) < 1 + (case != "alone"):
                        assert time.monotonic() < deadline, f"{expert.uid} lacks a replica"
                        time.sleep(0.001)
            times = [
                {case: decode_s(tokens) for case, (_, decode_s) in clients.items()} for _ in range(rounds)
            ]
            for case, (module, _) in clients.items():
                cells = []
                for some in (times[:1], times):
                    own_s, alone_s = (sum(one[key] for one in some) for key in (case, "alone"))
                    cells.append(f"{tokens * len(some) / own_s:.1f} ({alone_s / own_s - 1:+.1%})")
                stats = [one for expert in experts_in(module) for one in expert.expert_balancer.stats()]
                calls = sum(one.calls for one in stats if one.id in extra)
                print(f"| {name} | {CASES[case]} | {' | '.join(cells)} | {calls} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=16)
    main(**vars(parser.parse_args()))
