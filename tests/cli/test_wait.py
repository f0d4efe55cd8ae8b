"""`experts wait` returns when a job could call its experts, and not before."""

import socket
import time
from contextlib import ExitStack

import pytest

from experts import NoReplicaError
from experts.client.pool.readiness import await_pools
from experts.errors import SwarmError
from experts.server.options import ServerOptions
from experts.server.server import Server
from experts.swarm.node.dht import addresses, start_node
from experts_cli.running import JoinFlags
from experts_cli.wait import wait
from tests.cli.processes import EXPERTS, TIMEOUT_S, Process, free_port
from tests.modules import Ffn, seeded


def serve(dht, *uids, seed=0):
    modules = {uid: seeded(Ffn, seed=seed) for uid in uids}
    return Server(dht, lambda: (modules, ""), ServerOptions(device="cpu"))


def test_it_waits_for_the_entry_point_and_then_for_every_replica(tmp_path):
    entry = {"port": free_port(), "identity": tmp_path / "key"}
    dht = start_node(**entry)
    (peers, *_) = addresses(dht)
    dht.shutdown()
    with ExitStack() as stack:
        with socket.create_server(("127.0.0.1", entry["port"])) as not_yet:
            job = stack.enter_context(Process(EXPERTS, "wait", "a.0:2", "--replicas", 2, "--peers", peers))
            not_yet.settimeout(TIMEOUT_S)
            not_yet.accept()[0].close()  # it has tried, and failed
        dht = start_node(**entry)
        stack.callback(dht.shutdown)
        for uids in (["a.0", "a.1"], ["a.0"]):
            stack.enter_context(serve(dht, *uids))
        time.sleep(2)
        assert job.popen.poll() is None, job.stderr
        stack.enter_context(serve(dht, "a.1"))
        assert (job.finish(), job.stderr) == (0, "")


def test_a_replica_that_is_listed_but_cannot_be_called_does_not_count(dht):
    with serve(dht, "b.0", "b.1"), serve(dht, "b.0") as deaf, serve(dht, "b.0", seed=1) as other:
        await_pools(dht, ["b.0"], 2, time.monotonic() + TIMEOUT_S)
        deaf._listener.close(TIMEOUT_S)
        with pytest.raises(NoReplicaError) as refusal:
            await_pools(dht, ["b.0", "b.2"], 2, time.monotonic())
    said = str(refusal.value)
    assert "b.0 has 1 of 2 replicas" in said
    assert "b.2 has 0 of 2 replicas" in said
    assert f"{deaf.options.id}: " in said
    assert f"{other.options.id}: its identity is" in said


def test_an_entry_point_that_never_comes_is_named_with_what_was_wanted():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        nobody = (
            f"/ip4/127.0.0.1/tcp/{deaf.getsockname()[1]}/p2p/QmYyQSo1c1Ym7orWxLYvCrM2EmxFTANf8wXmmE7DWjhx5N"
        )
        with pytest.raises(SwarmError, match=f"gave up waiting for c.0:8: cannot reach {nobody}"):
            wait(["c.0:8"], timeout=0.6, swarm=JoinFlags([nobody]))
