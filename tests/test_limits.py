"""Budgets and thread counts follow a container's limits. Plain folders stand in for the cgroups."""

import os
import subprocess
import sys

import pytest
import torch

from experts import cores, limits

RAM_BYTES = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
MIB = 1 << 20
V2 = ["/ {}/v\\0402 rw shared:4 - cgroup2 cgroup2 rw"]
V1 = ["{1} {0}/mem rw - cgroup cgroup rw,memory", "{1} {0}/cpu rw - cgroup cgroup rw,cpu,cpuacct"]


def quota(group, quota_us):
    return {f"{group}/cpu.cfs_quota_us": quota_us, f"{group}/cpu.cfs_period_us": 100_000}


CASES = {
    "a container": ("0::/", V2, "/", {"v 2/memory.max": MIB, "v 2/cpu.max": "250000 100000"}, MIB, 3),
    "no limit": ("0::/", V2, "/", {"v 2/memory.max": "max", "v 2/cpu.max": "max 100000"}, RAM_BYTES, 16),
    "a job's step": (
        "0::/job/step:0",
        V2,
        "/",
        {"v 2/job/memory.max": MIB, "v 2/job/step:0/memory.max": 2 * MIB, "v 2/job/cpu.max": "5000 100000"},
        MIB,
        1,
    ),
    "throttled sooner": ("0::/a", V2, "/", {"v 2/a/memory.max": "max", "v 2/a/memory.high": MIB}, MIB, 16),
    "beyond the host": ("0::/", V2, "/", {"v 2/memory.max": 1 << 60, "v 2/cpu.max": "99 1"}, RAM_BYTES, 16),
    "outside the namespace": ("0::/../other", V2, "/", {"v 2/memory.max": MIB}, RAM_BYTES, 16),
    "version 1 beside an empty version 2": (
        "4:memory:/a\n3:cpu,cpuacct:/b\n0::/",
        V1 + V2,
        "/",
        {"mem/a/memory.limit_in_bytes": MIB, **quota("cpu/b", 200_000), **quota("cpu/a", 100_000)},
        MIB,
        2,
    ),
    "version 1 in a container": (
        "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a",
        V1,
        "/docker/a",
        {"mem/memory.limit_in_bytes": MIB, **quota("cpu", 400_000)},
        MIB,
        4,
    ),
    "version 1 with no limit": (
        "4:memory:/\n3:cpu,cpuacct:/",
        V1,
        "/",
        {"mem/memory.limit_in_bytes": 9223372036854771712, **quota("cpu", -1)},
        RAM_BYTES,
        16,
    ),
    "an odd name": (
        "0::/",
        ["/ /mnt/a\x0cb rw - tmpfs tmpfs rw", *V2],
        "/",
        {"v 2/memory.max": MIB},
        MIB,
        16,
    ),
    "no cgroups": ("", [], "/", {}, RAM_BYTES, 16),
}


@pytest.mark.parametrize(("groups", "mounts", "root", "files", "memory", "count"), CASES.values(), ids=CASES)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, groups, mounts, root, files, memory, count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    if mounts:
        lines = ["/ / rw - ext4 /dev/vda rw", *(mount.format(tmp_path, root) for mount in mounts)]
        files = {**files, "cgroup": groups, "mountinfo": "\n".join(f"30 20 0:9 {line}" for line in lines)}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert (limits.usable_memory_bytes(tmp_path), limits.usable_cores(tmp_path)) == (memory, count)


@pytest.mark.parametrize(
    ("quota", "variable", "threads"), [(2, None, 2), (8, None, 4), (2, "OMP_NUM_THREADS", 4)]
)
def test_threads_are_cut_to_the_quota_unless_the_user_has_set_them(monkeypatch, quota, variable, threads):
    monkeypatch.setattr(limits, "CORES", quota)
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    if variable:
        monkeypatch.setenv(variable, "4")
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        cores.fit_threads()
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)


SMALL_CONTAINER = """
from experts import limits
limits.HOST_MEMORY_BYTES, limits.CORES = 1 << 30, 1
import torch
torch.set_num_threads(4)
from experts.client.pool import ledger
from experts.gateway.limits import Limits
from experts.server.options import ServerOptions
from experts.server.server import Server
from experts.swarm.node.dht import start_node

hosted = {"f.0": torch.nn.Linear(2, 2).double()}
with Server(start_node(), lambda: (hosted, ""), ServerOptions(device="cpu")) as server:
    print(server.describe(), ledger.MAX_BYTES >> 20, Limits().prefix_budget_bytes >> 20)
"""


def test_a_server_in_a_small_container_fits_it():
    env = {
        name: value
        for name, value in os.environ.items()
        if name not in ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
    }
    command = [sys.executable, "-c", SMALL_CONTAINER]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert result.stdout.endswith("dtype=float64 experts=1 threads=1 memory=1.0GiB 512 128\n"), result.stderr


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [("OMP_PROC_BIND", "true", 16), ("OMP_PLACES", "cores", 16), ("OMP_PROC_BIND", "FALSE", 1)],
)
def test_the_one_core_that_openmp_binds_a_thread_to_is_no_limit(tmp_path, monkeypatch, name, value, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setenv(name, value)
    assert limits.usable_cores(tmp_path) == expected
