"""What a trainer keeps for a commit, and what it costs to do that again."""

import pytest
import torch
from torch import nn

from experts import BalancedRemoteExpert, ExpertsError, RemoteOptimizer, RemoteSequential
from experts.client.pool import ledger
from experts.server.options import ServerOptions
from experts.server.server import Server
from tests.helpers import eventually, serving

BLOCKS = 6


def serve(dht, modules):
    options = ServerOptions(device="cpu", threads=1, train="sync", optimizer="sgd", lr=0.1)
    return Server(dht, lambda: (modules, ""), options)


def blocks(prefix):
    torch.manual_seed(0)
    return {f"{prefix}.{index}": nn.Linear(4, 4) for index in range(BLOCKS)}


def test_a_lost_span_is_replayed_once_for_all_its_blocks(dht):
    heirs, passes = blocks("span"), []
    local, x = nn.Sequential(*blocks("span").values()), torch.ones(2, 4)
    local(x).sum().backward()
    torch.optim.SGD(local.parameters(), lr=0.1).step()
    with serve(dht, blocks("span")) as first, RemoteSequential(BLOCKS, dht, "span") as chain:
        optimizer = RemoteOptimizer(chain)
        chain(x).sum().backward()
        with serve(dht, heirs), optimizer:
            first.close()
            eventually(lambda: len(serving(chain.get_submodule("0"))) == 1)
            for module in heirs.values():
                module.weight.register_hook(passes.append)
            optimizer.step()
            assert len(passes) == BLOCKS
            torch.testing.assert_close(chain(x), local(x))


def test_the_limit_on_kept_backwards_is_the_whole_processs(dht, monkeypatch):
    x = torch.ones(1 << 14, 4)  # with its gradient, half a MiB
    with serve(dht, blocks("kept")):
        experts = [BalancedRemoteExpert(dht=dht, uid_prefix="kept.", index=index) for index in range(BLOCKS)]
        monkeypatch.setattr(ledger, "MAX_BYTES", ledger.KeptBackward.total_bytes + (2 << 20))
        with RemoteOptimizer(experts) as optimizer:
            for _ in range(2):
                for expert in experts[:4]:
                    expert(x).sum().backward()
                with pytest.raises(ExpertsError, match=r"this process keeps .* call the optimizer's step"):
                    experts[4](x).sum().backward()
                optimizer.zero_grad()
