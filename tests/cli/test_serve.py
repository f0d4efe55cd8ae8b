"""One `experts dht` and two `experts serve`, shared by the tests in order; the last two end the servers."""

import json
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

from experts import BalancedRemoteExpert, connect
from experts.server.hosting.loading import build
from experts.swarm.records.discover import Directory
from tests.cli import hosted
from tests.cli.processes import EXPERTS, TIMEOUT_S, Process, free_port
from tests.helpers import eventually

ARGUMENTS = {"dim": 6, "activation": "tanh"}


@pytest.fixture(scope="module")
def swarm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swarm")
    trained = [hosted.make(f"moe.{index}", index) for index in range(2)]
    state = torch.nn.ModuleDict({"experts": torch.nn.ModuleList(trained)}).state_dict()
    safetensors.torch.save_file(state, folder / "weights")
    port = free_port()
    dht = [EXPERTS, "dht", "--port", free_port(), "--identity", folder / "key"]
    serve = [EXPERTS, "serve", "--module", f"{hosted.__file__}:make", "--threads", torch.get_num_threads()]
    seeded_flags = ["ffn.0", "moe.2:4", "--arg", "dim=6", "--arg", "activation=tanh", "--seed", 7]
    loaded_flags = ["moe.0:2", "--weights", folder / "weights", "--weights-prefix", "experts.{index}."]

    with ExitStack() as stack:
        entry = stack.enter_context(Process(*dht))
        peers = entry.ready()
        seeded = stack.enter_context(Process(*serve, *seeded_flags, "--port", port, "--peers", peers))
        loaded = stack.enter_context(
            Process(*serve, *loaded_flags, "--namespace", "team", EXPERTS_PEERS=peers)
        )
        clients = {"": connect(seeded.ready()), "team": connect(loaded.ready(), namespace="team")}
        for client in clients.values():
            stack.callback(client.shutdown)
        yield SimpleNamespace(
            dht=dht,
            entry=entry,
            peers=peers,
            port=port,
            seeded=seeded,
            loaded=loaded,
            clients=clients,
            trained=trained,
        )


def assert_like_local(dht, prefix, index, local):
    x = torch.randn(5, local.linear.in_features, requires_grad=True)
    with BalancedRemoteExpert(dht=dht, uid_prefix=prefix, index=index) as remote:
        got, expected = remote(x), local(x)
        assert torch.equal(got, expected)
        assert torch.equal(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (got, expected)))


@pytest.mark.parametrize(("prefix", "index"), [("ffn.", 0), ("moe.", 2), ("moe.", 3)])
def test_each_expert_is_made_from_the_arguments_the_seed_and_its_name(swarm, prefix, index):
    assert_like_local(swarm.clients[""], prefix, index, build(hosted.make, ARGUMENTS, f"{prefix}{index}", 7))


@pytest.mark.parametrize("index", [0, 1])
def test_each_expert_loads_its_own_part_of_the_checkpoint(swarm, index):
    assert_like_local(swarm.clients["team"], "moe.", index, swarm.trained[index])


def test_status_lists_the_pools_of_one_namespace(swarm):
    with (
        Process(EXPERTS, "status", "--json", "--peers", swarm.peers) as as_json,
        Process(EXPERTS, "status", "--namespace", "team", EXPERTS_PEERS=swarm.peers) as as_table,
    ):
        assert (as_json.finish(), as_table.finish()) == (0, 0)
        pools = json.loads(as_json.line())["pools"]
        rows = as_table.popen.stdout.read().decode().splitlines()
        assert as_json.stderr == as_table.stderr == ""
    assert list(pools) == ["ffn.0", "moe.2", "moe.3"]
    assert all(
        replica["id"] and replica["state"] and replica["capacity"] > 0 for (replica,) in pools.values()
    )
    assert [row.split()[0] for row in rows if " serving " in row] == ["moe.0", "moe.1"]


@pytest.mark.parametrize(
    "garbage", [b"GET / HTTP/1.1\r\n\r\n", b"BEXP" + b"\xff" * 99, b"BEXP\x01", bytes(99_999)], ids=len
)
def test_garbage_costs_one_line_and_the_server_stays_up(swarm, garbage):
    before = swarm.seeded.stderr
    with socket.create_connection(("127.0.0.1", swarm.port), TIMEOUT_S) as sock, suppress(ConnectionError):
        sock.sendall(garbage)
    eventually(lambda: swarm.seeded.stderr != before, TIMEOUT_S)
    assert_like_local(swarm.clients[""], "ffn.", 0, build(hosted.make, ARGUMENTS, "ffn.0", 7))
    (line,) = swarm.seeded.stderr.removeprefix(before).splitlines()
    assert "dropped the connection" in line


def test_a_server_logs_its_id_device_and_dtype(swarm):
    (record,) = Directory.of(swarm.clients[""]).pools()["ffn.0"]
    expected = rf"INFO serving id={record.id} device={record.device}\S* dtype=float32 experts=3 threads=1 "
    assert re.search(expected, swarm.seeded.stderr)


def test_an_entry_point_keeps_its_address_after_kill_9_and_exits_0_on_ctrl_c(swarm):
    swarm.entry.signal(signal.SIGKILL)
    swarm.entry.finish()
    with Process(*swarm.dht) as again:
        assert again.ready() == swarm.peers
        again.signal(signal.SIGINT)
        assert (again.finish(), again.stderr) == (0, "")


@pytest.mark.parametrize(
    ("server", "namespace", "index", "dim", "number"),
    [("seeded", "", 2, 6, signal.SIGTERM), ("loaded", "team", 0, 4, signal.SIGINT)],
)
def test_a_signal_lets_the_running_call_finish_and_exits_0(
    swarm, tmp_path, server, namespace, index, dim, number
):
    process, started = getattr(swarm, server), tmp_path / "started"
    with (
        BalancedRemoteExpert(
            dht=swarm.clients[namespace], uid_prefix="moe.", index=index, wait_timeout=20
        ) as remote,
        ThreadPoolExecutor(1) as thread,
    ):
        call = thread.submit(remote, torch.ones(2, dim), started_file=str(started))
        eventually(started.exists, TIMEOUT_S)
        process.signal(number)
        assert call.result(TIMEOUT_S).shape == (2, dim)
    assert process.finish() == 0
    assert "Traceback" not in process.stderr
    assert process.line() == ""
