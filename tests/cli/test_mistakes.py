"""A mistake costs one clear line and the right exit status."""

import socket
from contextlib import ExitStack

import pytest

from experts.errors import UsageError
from experts_cli.running import parse_size, require_consent
from experts_cli.sources import find_weights
from tests.cli import hosted
from tests.cli.processes import EXPERTS, Process

MODULE = f"{hosted.__file__}:make"
PEER_ID = "QmYyQSo1c1Ym7orWxLYvCrM2EmxFTANf8wXmmE7DWjhx5N"


@pytest.fixture
def without_torch(tmp_path):
    """Variables under which importing torch ends the process with status 99."""
    (tmp_path / "torch.py").write_text("import os; os._exit(99)")
    return {"PYTHONPATH": str(tmp_path)}


def assert_one_line(process, status, words):
    assert process.finish() == status, process.stderr
    (line,) = process.stderr.splitlines()
    assert line.startswith("error: ")
    assert words in line
    assert process.line() == ""


@pytest.mark.parametrize("argv", [[], ["--help"], ["serve", "--help"], ["demo", "--help"]], ids=str)
def test_help_does_not_import_torch(without_torch, argv):
    with Process(EXPERTS, *argv, **without_torch) as process:
        assert process.finish() == 0
        assert process.line().startswith("Usage: experts")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("sevre", "No such command"),
        ("serve ffn.0", "--module"),
        ("serve ffn.0 --module a:b --port 99999", "--port"),
        ("serve ffn --module a:b", "not an expert's name"),
        ("serve ffn.0 --module gone.py:make", "there is no file"),
        ("serve ffn.0 --module a:b --arg dim", "NAME=VALUE"),
        ("serve ffn.0 --module a:b --weights gone.pt", "there is no file"),
        ("serve ffn.0 --module a:b --host 0.0.0.0", "or --open"),
        ("dht --host 0.0.0.0", "or --open"),
        ("status", "EXPERTS_PEERS"),
        ("dashboard --host 0.0.0.0", "add --open"),
        ("serve ffn.0 --module a:b --model c", "either --module"),
        ("serve ffn.0 --module a:b --experts 0:4", "--experts needs --model"),
        ("serve --model c --experts 4:2", "'4:2' should be like"),
        ("serve ffn.0 --module a:b --lr 0.1", "--train sync"),
    ],
)
def test_a_usage_error_exits_2_before_torch_is_imported(without_torch, command, words):
    with Process(EXPERTS, *command.split(), **without_torch) as process:
        assert_one_line(process, 2, words)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "::1", "[::1]"])
def test_loopback_needs_no_consent_however_it_is_written(host):
    require_consent(host, None, open_to_all=False)


def test_mistakes_found_while_starting_cost_one_line_and_leave_no_process():
    with ExitStack() as stack:
        port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        deaf = stack.enter_context(socket.socket())
        deaf.bind(("127.0.0.1", 0))
        nobody = f"/ip4/127.0.0.1/tcp/{deaf.getsockname()[1]}/p2p/{PEER_ID}"
        serve = [EXPERTS, "serve", "ffn.0", "--module"]
        cases = [
            (stack.enter_context(Process(*argv)), status, words)
            for argv, status, words in [
                ([*serve, MODULE + "r"], 2, "it defines: Block, make"),
                ([*serve, MODULE, "--port", port], 1, f"cannot listen on 127.0.0.1:{port}"),
                ([*serve, MODULE, "--peers", nobody], 1, f"cannot reach {nobody}"),
            ]
        ]
        for case in cases:
            assert_one_line(*case)


def test_a_gateway_names_the_extra_that_it_lacks_before_it_loads_anything(without_torch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['llguidance'] = None")
    with Process(EXPERTS, "gateway", "--model", "any", "--local", **without_torch) as process:
        assert_one_line(process, 2, "needs llguidance: install balanced-experts with its [llm] extra")


def test_an_unforeseen_failure_is_one_line_that_names_the_way_to_its_traceback(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('broken\\ninstall')")
    with Process(EXPERTS, "dht", PYTHONPATH=str(tmp_path)) as process:
        assert_one_line(process, 1, "broken install (set EXPERTS_TRACEBACK=1")
    with Process(EXPERTS, "dht", PYTHONPATH=str(tmp_path), EXPERTS_TRACEBACK="1") as process:
        assert process.finish() == 1
        assert "Traceback" in process.stderr


def test_a_prefix_may_follow_the_weights_file_unless_the_colon_is_part_of_its_name(tmp_path):
    for name in ("a.pt", "12:30.pt"):
        (tmp_path / name).touch()
    assert find_weights(f"{tmp_path}/a.pt:experts.{{index}}.", "") == (tmp_path / "a.pt", "experts.{index}.")
    assert find_weights(f"{tmp_path}/12:30.pt", "") == (tmp_path / "12:30.pt", "")


def test_sizes_are_read_in_both_kinds_of_unit():
    assert [parse_size(text, "--size") for text in ("7", "512MiB", "1.5 GB")] == [7, 512 << 20, 1_500_000_000]
    with pytest.raises(UsageError, match="--size"):
        parse_size("lots", "--size")
