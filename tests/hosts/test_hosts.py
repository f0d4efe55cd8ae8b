"""One swarm with a secret, across hosts that are reached by name, by IPv4, by IPv6 and not at all."""

import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.cli.processes import EXPERTS, Process
from tests.helpers import eventually
from tests.hosts.network import network
from tests.training import jobs

ROOT = Path(__file__).parents[2]
MODULE = ["--module", "tests.hosts.trainer:make", "--threads", "1"]
SYNC = [*MODULE, "--train", "sync", "--lr", str(jobs.LR)]

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    with Process(EXPERTS, "secret", secret := folder / "secret") as command:
        assert (command.finish(), secret.stat().st_mode & 0o777) == (0, 0o600)
    with ExitStack() as stack:
        hosts = stack.enter_context(network(folder, "entry", "four", "six", "walled", "client"))
        shared = {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}

        def start(host, *command, **variables):
            return stack.enter_context(hosts[host].start(*command, cwd=ROOT, **{**shared, **variables}))

        def start_entry():
            flags = ["--host", "entry.test", "--port", 4000, "--identity", folder / "key"]
            return start("entry", EXPERTS, "dht", *flags, "--secret-file", secret)

        entry = start_entry()
        shared |= {"EXPERTS_PEERS": entry.ready(host="/dns/entry.test"), "EXPERTS_SECRET": secret.read_text()}
        hosts["walled"].drop_inbound(4001, 4002)
        servers = [
            start("four", EXPERTS, "serve", "ffn.0", *SYNC, "--host", "0.0.0.0", "--announce", "four.test"),
            start("six", EXPERTS, "serve", "ffn.0", *SYNC, "--host", hosts["six"].ip6),
            start(
                "walled",
                EXPERTS,
                "serve",
                "ffn.0",
                "walled.0",
                *SYNC,
                "--host",
                "0.0.0.0",
                "--port",
                4001,
                "--dht-port",
                4002,
            ),
            start("walled", EXPERTS, "serve", "hidden.0", *MODULE),
        ]
        for server, host in zip(
            servers, ["/dns/four.test", "/ip6/fd77::3", "/ip4/10.77.0.4", "/dns/entry.test"], strict=True
        ):
            server.ready(host=host)
        trainer, local, steps = (
            start("client", sys.executable, "-m", "tests.hosts.trainer"),
            jobs.local_job(),
            [0],
        )

        def ask(order):
            trainer.popen.stdin.write(f"{order}\n".encode())
            line = trainer.line()
            assert line, trainer.stderr
            return json.loads(line)

        def train(count):
            """Checks the losses, and returns how many replicas take part."""
            answer, steps[0] = ask(f"train {count}"), steps[0] + count
            assert answer["losses"] == pytest.approx(
                jobs.train(*local, range(steps[0] - count, steps[0])), abs=1e-9
            )
            print(answer["members"], answer["left_out"])
            return answer["members"]

        yield SimpleNamespace(
            hosts=hosts, start=start, start_entry=start_entry, entry=entry, ask=ask, train=train
        )


def output_of(fleet, *words, **variables):
    command = fleet.start("client", EXPERTS, *words, **variables)
    return command.finish(), command.popen.stdout.read().decode() + command.stderr


def test_training_runs_across_three_hosts_and_gives_the_local_losses(fleet):
    eventually(lambda: fleet.train(5) == 3, 90, 1)


@pytest.mark.parametrize("prefix", ["walled.", "hidden."])
def test_a_server_that_takes_no_inbound_connection_is_still_used(fleet, prefix):
    assert fleet.ask(f"call {prefix}") is True


def test_the_doctor_says_how_each_server_is_reached(fleet):
    status, report = output_of(fleet, "doctor")
    assert (status, report.count("answers directly"), report.count("answers through libp2p")) == (0, 2, 2), (
        report
    )
    assert "cannot connect to 10.77.0.4:4001: timed out" in report


def test_a_silent_partition_that_heals_costs_a_pause_and_no_wrong_number(fleet):
    with fleet.hosts["six"].cut_off():
        assert fleet.train(10) == 2
    eventually(lambda: fleet.train(5) == 3, 120, 1)


def test_servers_whose_addresses_change_are_found_there_and_train_on(fleet):
    fleet.hosts["four"].move_to("10.77.0.102")
    fleet.hosts["walled"].move_to("10.77.0.104")
    fleet.hosts["six"].ip("address", "delete", "fd77::3/64", "dev", "eth0")
    fleet.hosts["six"].ip("address", "add", "fd77::103/64", "dev", "eth0", "nodad")
    eventually(lambda: fleet.train(5) == 3, 120, 1)
    assert fleet.ask("call hidden.") is True
    status, report = output_of(fleet, "doctor")
    assert (status, report.count("answers directly"), report.count("answers through libp2p")) == (0, 2, 2), (
        report
    )
    assert "cannot connect to 10.77.0.104:4001: timed out" in report
    assert "it listens only on its own loopback" in report


def test_calls_go_on_while_the_entry_point_is_down_and_servers_are_listed_again_when_it_returns(fleet):
    fleet.entry.popen.kill()
    fleet.entry.finish()
    assert fleet.train(10) >= 2
    fleet.start_entry().ready(host="/dns/entry.test")
    eventually(lambda: fleet.train(5) == 3, 120, 1)
    assert fleet.ask("call hidden.") is True
    status, report = output_of(fleet, "status", "--json")
    assert (status, len(json.loads(report)["pools"]["ffn.0"])) == (0, 3)
