import gc
import multiprocessing.util
import os
import shutil
import signal
import sys
import tempfile
import threading
import time

import psutil
import pytest
import torch

from experts.client.pool import distance
from experts.importing import importing
from experts.swarm.dial import ping
from tests.helpers import eventually, spare_nodes

# Several servers share the cores, and results are compared bit for bit with this process's.
torch.set_num_threads(1)
# For the processes that tests start: idle threads spin by default, on cores that other tests need.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("GOGC", "400")  # each p2pd builds a large table as it starts
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or its client calls the Hub before it calls a local gateway

# Workers take whole files: the longest first so that they finish together, and from these two lists in turn
# so that one computes while another waits. Short files follow.
COMPUTING = [
    "conformance/test_failover.py",
    "test_examples.py",
    "gateway/test_smollm.py",
    "training/test_replica_faults.py",
    "handles/test_scripts.py",
    "conformance/test_calls.py",
    "adapters/test_processes.py",
    "adapters/test_peft.py",
    "test_benchmarks.py",
    "training/test_async.py",
    "gateway/test_http.py",
    "cli/test_demo.py",
    "conformance/test_training.py",
    "server/test_parallel.py",
    "monitoring/test_swarm.py",
    "dashboard/test_live.py",
    "training/test_trainer_faults.py",
    "models/test_every_decoder.py",
    "models/test_every_moe.py",
    "models/test_packed_servers.py",
    "cli/test_endings.py",
    "docs/test_snippets.py",
    "cli/test_serve.py",
    "adapters/test_trainers.py",
    "training/test_simulation.py",
    "moe/test_layer.py",
    "swarm/test_lifetime.py",
    "handles/test_property.py",
    "handles/test_optimizers.py",
    "models/test_export.py",
    "models/test_state_sessions.py",
    "models/test_block_models.py",
    "models/test_named_weights.py",
    "docs/test_first_steps.py",
    "models/test_moe_models.py",
    "training/test_optimizer.py",
    "handles/test_adapters.py",
    "cli/test_mistakes.py",
    "pipeline/test_failover.py",
    "handles/test_carried.py",
    "test_local.py",
    "client/test_drop_in.py",
    "test_allocator.py",
    "wire/test_tcp.py",
]
WAITING = [
    "hosts/test_hosts.py",
    "training/test_checkpoints.py",
    "server/test_placement.py",
    "swarm/test_discover.py",
    "client/test_resources.py",
    "training/test_shutdown.py",
    "training/test_runs.py",
    "server/test_health.py",
    "client/test_failover.py",
    "training/test_recovery.py",
    "client/test_stock.py",
    "hosts/test_trust.py",
    "swarm/test_dht.py",
    "training/test_bad_members.py",
    "client/test_rowwise.py",
    "client/test_copies.py",
    "client/test_load_balancer.py",
    "server/test_server.py",
    "cli/test_wait.py",
    "server/test_modes.py",
    "swarm/test_lookup.py",
]

_reported = set()  # leaks, so that only the file that left one fails


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit "ignore"
    if hasattr(config, "workerinput"):
        # Linux shares the cores among sessions, and each server has its own: in one, workers would starve.
        os.setsid()
        return
    # Killed scripts and browsers leave their temporary files. The name is short since sockets live below it.
    os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", tempfile.gettempdir())  # tmp_path outlasts the run
    os.environ["TMPDIR"] = tempfile.tempdir = tempfile.mkdtemp(prefix="experts-", dir="/tmp")
    # After multiprocessing has removed its own folder, at priority -100, and never in a fork.
    multiprocessing.util.Finalize(None, shutil.rmtree, [tempfile.tempdir, True], exitpriority=-101)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Two for each core, since tests wait for about half of their time. Each keeps up to 3 GB of servers."""
    if "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ:
        return None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(2 * cores, psutil.virtual_memory().total // (3 << 30), 8))


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        rank = {
            config.rootpath / "tests" / name: index / len(names)
            for names in (COMPUTING, WAITING)
            for index, name in enumerate(names)
        }
        items.sort(key=lambda item: (rank.get(item.path, 1), item.path))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with importing():
        return (yield)


@pytest.fixture(autouse=True, scope="module")
def no_process_outlives_a_test_file():
    yield
    while spare_nodes:
        spare_nodes.pop().shutdown()

    def running():
        children = psutil.Process().children(recursive=True)
        return [child for child in children if _runs_on(child)]

    eventually(lambda: not running(), 10)


@pytest.fixture(autouse=True, scope="module")
def loopback_is_near():
    """Or a ping that a crowded machine holds up would decide which replicas get a new client's work."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distance, "_UNANSWERED_S", 1e-9)
        patch.setattr(ping, "_NEAR_S", 60.0)
        yield


@pytest.fixture(scope="module")
def dht():
    """A new swarm for each test file."""
    from experts.swarm.node.dht import start_node  # hivemind is slow to import, and many files do without

    node = start_node()
    yield node
    node.shutdown()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_teardown(item, nextitem):
    """No thread or socket outlives a test file. A fixture would look while pytest still holds the logs."""
    yield
    if nextitem and nextitem.path == item.path:
        return
    item.funcargs.clear()  # a client that only pytest holds has not leaked
    for name in ("last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)
    if hub := sys.modules.get("huggingface_hub"):
        hub.close_session()  # it keeps connections alive for the whole process
    deadline = time.monotonic() + 10  # a ping of a silent server takes 8 s to give up
    while left := {key: name for key, name in _threads_and_sockets().items() if key not in _reported}:
        if time.monotonic() > deadline:
            _reported.update(left)
            pytest.fail(f"{item.path.name} left behind: {', '.join(sorted(left.values()))}", pytrace=False)
        gc.collect()  # each time: a thread that ends may let go of a cycle
        time.sleep(0.2)


def _threads_and_sockets():
    found = {one: f"thread {one.name}" for one in threading.enumerate() if one.name.startswith("experts-")}
    for one in psutil.Process().net_connections("tcp"):
        found[one.fd, one.laddr] = f"socket {tuple(one.laddr)} to {tuple(one.raddr)} ({one.status})"
    return found


def _runs_on(child):
    try:
        return child.status() != "zombie" and "resource_tracker" not in " ".join(child.cmdline())
    except psutil.NoSuchProcess:  # it ended after it was listed
        return False
