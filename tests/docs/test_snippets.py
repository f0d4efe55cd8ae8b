"""The manual's Python runs as it is written, page by page, against one small swarm."""

import gc
import shutil
from contextlib import ExitStack

import prometheus_client
import pytest
import torch
from torch import nn

import experts
from experts.gateway.app import open_gateway
from experts.gateway.limits import Limits
from experts.http import HttpServer
from experts.models.block_loading import BlockLoader, CheckpointBlocks
from experts.models.checkpoint import Checkpoint
from experts.models.expert_loading import CheckpointExperts
from experts.models.families import default_prefix
from experts.server.options import ServerOptions
from experts.server.server import Server
from experts.swarm.node.dht import addresses, start_node
from tests.docs import manual
from tests.models import tiny

SNIPPETS = manual.snippets("python")
DIM = 1024  # of the manual's ffn.0


class Stage:
    """What the snippets take for granted. Its servers are in this process, which saves their imports."""

    def __init__(self, folders, stack):
        self.stack = stack
        self.dense = tiny.save_with_tokenizer(folders.mktemp("dense"), "llama")
        self.moe = tiny.save(folders.mktemp("moe"), "mixtral", num_hidden_layers=1, **tiny.MOE["mixtral"])
        self.dht = start_node()
        stack.callback(self.dht.shutdown)
        trained = {"ffn.0": nn.Linear(DIM, DIM)} | {f"moe.{index}": nn.Linear(512, 8) for index in range(8)}
        frozen = {
            **CheckpointBlocks(BlockLoader(Checkpoint(self.dense)), None),
            **CheckpointExperts(Checkpoint(self.moe), None),
        }
        for hosted, train in ((trained, "sync"), (frozen, "frozen")):
            options = ServerOptions(device="cpu", train=train)
            stack.enter_context(Server(self.dht, lambda hosted=hosted: (hosted, ""), options))

    def names(self, page):
        """The free names of a page's snippets: the usual ones, and those of the method named after it."""
        usual = {name: getattr(experts, name) for name in dir(experts)} | {
            "experts": experts,
            "torch": torch,
            "nn": nn,
            "dht": self.dht,
            "peers": addresses(self.dht),
            "x": torch.randn(4, DIM, requires_grad=True),
            "mask": torch.ones(4),
            "module": nn.Linear(2, 1, bias=False),
        }
        return usual | getattr(self, f"for_{page.stem}", dict)()

    def model(self):
        ffn = experts.BalancedRemoteExpert(dht=self.dht, uid_prefix="ffn.")
        return nn.Sequential(nn.Linear(DIM, DIM), ffn)

    def for_training(self):
        batches = [(torch.randn(4, DIM), torch.randn(4, DIM))] * 2
        return {"model": self.model(), "batches": batches, "loss_fn": nn.MSELoss(), "path": "job.pt"}

    def for_monitoring(self):
        model = self.model()
        return {"model": model, "optimizer": experts.RemoteOptimizer(model)}

    def for_checkpoints(self):
        shutil.copytree(manual.ROOT / "tests/training", "runs/a", ignore=shutil.ignore_patterns("*.py", "_*"))
        shutil.move("runs/a/format_1.safetensors", "runs/a/ffn.0.safetensors")
        return {}

    def for_moe(self):
        inputs = {"x": torch.randn(4, 512), "loss_fn": torch.sum}
        return inputs | {"name": self.moe, "loaded_model": tiny.load(self.moe)}

    def for_pipeline(self):
        checkpoint, hidden, tokenizer = Checkpoint(self.dense), torch.randn(2, 5, 32), tiny.byte_tokenizer()
        tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
        return {
            "name": self.dense,
            "tokenizer": tokenizer,
            "prompts": ["Hi", "Hello"],
            "config": checkpoint.config,
            "prefix": default_prefix(checkpoint),
            "hidden": hidden,
            "mask": torch.ones(2, 5),
            "prompt_hidden": hidden,
            "next_hidden": hidden[:, :1],
            "position": 3,
            "beam_indices": [1, 1],
        }

    def for_gateway(self):
        http = self.stack.enter_context(HttpServer("127.0.0.1", 0))
        self.stack.enter_context(open_gateway(http, self.dense, Limits(), dht=self.dht))
        return {"url": http.url}


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with ExitStack() as stack:
        yield Stage(tmp_path_factory, stack)


@pytest.mark.parametrize("page", dict.fromkeys(one.page for one in SNIPPETS), ids=lambda page: page.name)
def test_a_pages_snippets_run_in_order(page, stage, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("EXPERTS_PEERS", addresses(stage.dht)[0])
    monkeypatch.setattr(prometheus_client, "REGISTRY", prometheus_client.CollectorRegistry())
    names = stage.names(page)
    try:
        for snippet in [one for one in SNIPPETS if one.page == page]:
            # The one change: a test cannot count on a fixed port.
            source = snippet.code.replace("serve_metrics(9400)", "serve_metrics(0)")
            exec(compile("\n" * (snippet.line - 1) + source, str(page), "exec"), names)
    finally:
        end(names, stage)


def end(names, stage):
    """Lets the next page train the same experts, and stops what this one started."""
    for value in names.values():
        if isinstance(value, experts.RemoteOptimizer | HttpServer):
            value.close()
        elif isinstance(value, type(stage.dht)) and value is not stage.dht:
            value.shutdown()
    names.clear()
    gc.collect()
