"""A server reuses the memory of large calls, and does not keep it for good."""

import os
import platform
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

from experts import BalancedRemoteExpert, allocator, local_swarm
from tests.cli.processes import EXPERTS, Process
from tests.helpers import eventually

LIBC, VERSION = platform.libc_ver()
pytestmark = pytest.mark.skipif(
    LIBC != "glibc" or tuple(map(int, VERSION.split("."))) < (2, 35), reason="needs glibc 2.35"
)

SIZE = 48 << 20


class Negate(nn.Module):
    def forward(self, x, keep_s=allocator.KEEP_S):
        allocator.KEEP_S = keep_s
        return -x


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("MALLOC_", "GLIBC_TUNABLES"))]:
        monkeypatch.delenv(name)


def faults(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[7])


def test_large_calls_reuse_their_memory_and_it_is_given_back_later():
    x = torch.randn(SIZE // 4096, 1024)
    with (
        local_swarm({"negate.0": Negate()}, device="cpu", threads=1) as swarm,
        BalancedRemoteExpert(dht=swarm.dht, uid_prefix="negate.") as expert,
    ):
        server = psutil.Process(swarm.servers[0].pid)
        expert(x[:1], keep_s=600)
        idle_bytes, before = server.memory_info().rss, faults(server.pid)
        for _ in range(20):
            assert torch.equal(expert(x, keep_s=600), -x)
        assert faults(server.pid) - before < 5 * SIZE // 4096  # fresh outputs would take 20 times
        assert 1.5 * SIZE < server.memory_info().rss - idle_bytes < 5 * SIZE
        expert(x[:1], keep_s=0)
        eventually(lambda: server.memory_info().rss - idle_bytes < SIZE / 2)


@pytest.mark.parametrize("own", [{}, {"MALLOC_ARENA_MAX": "2"}])
def test_the_command_keeps_its_name_and_tunes_only_an_allocator_that_the_operator_has_not(tmp_path, own):
    (tmp_path / "show.py").write_text(
        "import os, psutil\n"
        "def make():\n"
        "    raise ValueError(f\"{psutil.Process().name()} {os.environ.get('GLIBC_TUNABLES')}.\")\n"
    )
    with Process(EXPERTS, "serve", "show.0", "--module", f"{tmp_path}/show.py:make", **own) as process:
        assert process.finish() != 0
        assert f"experts {None if own else allocator.environment()['GLIBC_TUNABLES']}." in process.stderr
