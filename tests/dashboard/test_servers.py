"""What real servers tell the dashboard."""

from contextlib import closing

import psutil
import pytest
import torch

from experts.dashboard.monitor import Monitor, Prober
from experts.dashboard.view import view_of
from experts.errors import UsageError
from experts.models.blocks.loading import BlockLoader, CheckpointBlocks
from experts.models.mixtures.loading import CheckpointExperts
from experts.models.storage.checkpoint import Checkpoint
from experts.server.compute.memory import used_bytes
from experts.server.options import ServerOptions
from experts.server.server import Server
from experts.swarm.node.dht import start_node
from tests.helpers import eventually
from tests.models import tiny
from tests.monitoring.prometheus import Scrape

MIB = 1 << 20


@pytest.fixture(scope="module")
def dht():
    node = start_node()
    yield node
    node.shutdown()


def serve(dht, *uids, **options):
    modules = {uid: torch.nn.Linear(4, 4) for uid in uids}
    return Server(dht, lambda: (modules, ""), ServerOptions(device="cpu", **options))


def test_a_new_dashboard_learns_the_models_size_and_the_servers_memory(dht):
    with serve(dht, "ffn.0", model_size=9, metrics_port=0) as server, closing(Monitor(dht)) as monitor:
        view, scrape = view_of(monitor.snapshot), Scrape(server.metrics.url)
    (host,) = view.hosts
    assert view.groups[0].unserved == ["ffn.1:9"]
    assert host.memory_used_bytes == pytest.approx(psutil.Process().memory_info().rss, rel=0.2)
    assert host.memory_bytes == scrape.total("experts_server_memory_bytes")
    assert scrape.total("experts_server_memory_used_bytes") == pytest.approx(host.memory_used_bytes, rel=0.5)


def test_a_model_size_that_is_too_small_is_refused(dht):
    with pytest.raises(UsageError, match=r"--model-size is 8, but ffn\.8 needs at least 9"):
        serve(dht, "ffn.8", model_size=8)


def test_a_server_that_chooses_its_experts_tells_how_many_candidates_there_are(dht):
    with serve(dht, "auto.0", "auto.1", "auto.2", auto=True, memory=100) as server:
        assert [one.model_size for one in eventually(server.records)] == [3]


def test_a_server_that_is_not_listed_serves_until_it_shuts_down(dht):
    def state():
        return monitor.snapshot.pools["lost.0"][0].state

    with serve(dht, "lost.0") as server, closing(Monitor(dht)) as monitor:
        monitor.start()
        server._announcer.close()
        eventually(lambda: state() == "unlisted")
        server._hosted.closing = True
        eventually(lambda: state() == "gone")


def test_a_successor_on_the_same_port_does_not_answer_for_a_server_that_left(dht):
    with serve(dht, "old.0") as server:
        (old,) = server.records()
    with serve(dht, "old.0", port=old.address[1]), closing(Prober(dht)) as prober:
        assert prober.probe({old.id: old}, 10)[old.id]


def test_a_gpus_used_memory_is_that_of_its_tensors(monkeypatch):
    held, real = [], torch.cuda.is_available()
    if not real:
        monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: sum(one.nbytes for one in held))
    before = used_bytes(torch.device("cuda"))
    held.append(torch.ones(MIB, dtype=torch.uint8, device="cuda" if real else "cpu"))
    assert used_bytes(torch.device("cuda")) - before == MIB


def test_a_checkpoints_parts_tell_how_large_it_is(dht, tmp_path):
    checkpoint = Checkpoint(tiny.save(tmp_path, "mixtral", **tiny.MOE["mixtral"]))
    layers, experts = checkpoint.config.num_hidden_layers, checkpoint.config.num_local_experts
    blocks = CheckpointBlocks(BlockLoader(checkpoint), [0], "blocks", ends=True)
    modules = {**blocks, "moe.0.0": CheckpointExperts(checkpoint, [0], prefix="moe")["moe.0.0"]}
    with Server(dht, lambda: (modules, ""), ServerOptions(device="cpu")), closing(Monitor(dht)) as monitor:
        counts = sorted((group.served, group.total) for group in view_of(monitor.snapshot).groups)
    assert counts == [(1, layers), (1, layers * experts), (2, 2)]
