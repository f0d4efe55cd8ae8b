"""The manual's Python runs as it is written, page by page, against one small swarm."""

import gc
import shutil
from contextlib import ExitStack
from pathlib import Path

import prometheus_client
import pytest
import torch
from torch import nn

import experts
from experts.gateway.app import open_gateway
from experts.gateway.limits import Limits
from experts.http import HttpServer
from experts.models.blocks.loading import BlockLoader, CheckpointBlocks
from experts.models.blocks.prefixes import default_prefix
from experts.models.mixtures.loading import CheckpointExperts
from experts.models.storage.checkpoint import Checkpoint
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
        self.dense = tiny.save_with_tokenizer(folders.mktemp("dense"), "llama")
        self.moe = tiny.save_with_tokenizer(
            folders.mktemp("moe"), "mixtral", num_hidden_layers=1, **tiny.MOE["mixtral"]
        )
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
        http = stack.enter_context(HttpServer("127.0.0.1", 0))
        stack.enter_context(open_gateway(http, self.dense, Limits(), dht=self.dht))
        # A test cannot count on a fixed port, and tiny models stand in for real ones.
        self.changes = {
            "max_steps=20": "max_steps=2",
            "serve_metrics(9400)": "serve_metrics(0)",
            "http://localhost:8000": http.url,
            "HuggingFaceTB/SmolLM2-135M-Instruct": self.dense,
            "ibm-granite/granite-3.1-1b-a400m-instruct": self.moe,
        }

    def run(self, snippet, names):
        source = snippet.code
        for written, here in self.changes.items():
            source = source.replace(written, here)
        exec(compile("\n" * (snippet.line - 1) + source, str(snippet.page), "exec"), names)

    def names(self, page):
        """What a page's later snippets use, and no snippet defines."""
        return getattr(self, f"for_{page.stem}", dict)()

    def for_training(self):
        Path("runs/a").mkdir(parents=True)
        shutil.copy(next(manual.ROOT.glob("tests/**/format_1.safetensors")), "runs/a/ffn.0.safetensors")
        return {"module": nn.Linear(2, 1, bias=False)}

    def for_monitoring(self):
        ffn = experts.BalancedRemoteExpert(dht=self.dht, uid_prefix="ffn.", job="first steps")
        model = nn.Sequential(nn.Linear(DIM, DIM), ffn)
        return {"model": model, "optimizer": experts.RemoteOptimizer(model), "x": torch.randn(4, DIM)}

    def for_pipeline(self):
        checkpoint, hidden = Checkpoint(self.dense), torch.randn(2, 5, 32)
        return {
            "config": checkpoint.config,
            "prefix": default_prefix(checkpoint),
            "hidden": hidden,
            "mask": torch.ones(2, 5),
            "prompt_hidden": hidden,
            "next_hidden": hidden[:, :1],
            "position": 3,
            "beam_indices": [1, 1],
        }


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
    first, *later = [one for one in SNIPPETS if one.page == page]
    names = {}
    try:
        stage.run(first, names)  # a page's first script is given nothing
        names |= stage.names(page)
        for snippet in later:
            stage.run(snippet, names)
    finally:
        end(names)


def end(names):
    """Lets the next page train the same experts, and stops what this one started."""
    for value in names.values():
        if isinstance(value, experts.RemoteOptimizer | HttpServer):
            value.close()
    if "dht" in names:
        names["dht"].shutdown()
    names.clear()
    gc.collect()
