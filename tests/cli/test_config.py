"""Settings from flags, variables and files. The real commands parse them, and nothing is started."""

import os
import re
from pathlib import Path

import pytest
import typer

from experts.errors import UsageError
from experts.server.hosting.loading import parse_arguments
from experts_cli.main import app

SAMPLE = Path(__file__).with_name("config_1.toml")
COMMANDS = typer.main.get_command(app).commands


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("EXPERTS_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def write(tmp_path):
    def write(text):
        (tmp_path / "experts.toml").write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / "experts.toml"

    return write


def context(name, *args):
    group = typer.main.get_command(app)
    return group.commands[name].make_context(name, list(map(str, args)), group.context_class(group))


def settings(name, *args):
    return {k: list(v) if isinstance(v, tuple) else v for k, v in context(name, *args).params.items()}


def test_version_1_opens():
    serve = settings("serve", "--config", SAMPLE)
    assert parse_arguments(serve["arg"], "") == {"dim": 1024, "label": "8", "bias": False}
    assert parse_arguments(serve["optimizer_arg"], "") == {"betas": [0.9, 0.95]}
    expected = {
        "peers": ["/ip4/127.0.0.1/tcp/1/p2p/A", "/ip4/127.0.0.1/tcp/2/p2p/B"],
        "namespace": "équipe",
        "names": ["ffn.0", "moe.0:8"],
        "module": f"{SAMPLE.parent}/model.py:make",
        "port": 7001,
        "train": "sync",
        "lr": 1.0,
        "checkpoint_dir": f"{SAMPLE.parent}/runs/a",
        "drain_timeout": 7.5,
        "rowwise": True,
        "queue_bytes": "1048576",
    }
    assert {key: serve[key] for key in expected} == expected
    dht = settings("dht", "--config", SAMPLE)
    assert (dht["port"], Path(dht["identity"])) == (7000, SAMPLE.with_name("dht.key"))
    assert settings("status", "--config", SAMPLE)["as_json"] is True
    assert settings("wait", "--config", SAMPLE)["names"] == expected["names"]


@pytest.mark.parametrize("name", COMMANDS)
def test_every_parameter_can_come_from_a_file_or_a_variable(name, write, monkeypatch):
    argv, lines, variables = [], [f"[{name}]"], {}
    params = [param for param in COMMANDS[name].params if param.expose_value]
    for param, (key, flag) in zip(params, COMMANDS[name].flags().items(), strict=True):
        text = {bool: "true", int: "3", float: "2.5"}.get(flag.kind, "/a=b")
        typed = [f"--{key}"] * (param.param_type_name == "option") + [text] * (flag.kind is not bool)
        argv += typed
        lines.append(f"{key} = {text!r}" if text == "/a=b" else f"{key} = {text}")
        variables["EXPERTS_" + key.upper().replace("-", "_")] = text
    expected = settings(name, *argv)
    assert settings(name, "--config", write("\n".join(lines))) == expected
    for variable, text in variables.items():
        monkeypatch.setenv(variable, text)
    assert settings(name) == expected


def test_a_flag_beats_a_variable_which_beats_the_file(monkeypatch):
    variables = {"CONFIG": str(SAMPLE), "PORT": "1", "LR": "2", "ROWWISE": "0", "TRAIN": "", "PEERS": "a b"}
    for name, value in (variables | {"ARG": "dim=1 label=x", "NAMES": "a.0 b.0"}).items():
        monkeypatch.setenv(f"EXPERTS_{name}", value)
    found = settings("serve", "c.0", "--lr", 3, "--arg", "dim=2")
    keys = ["names", "lr", "port", "rowwise", "peers", "train"]
    assert [found[key] for key in keys] == [["c.0"], 3, 1, False, ["a", "b"], "sync"]
    assert parse_arguments(found["arg"], "") == {"dim": 2, "label": "x", "bias": False}


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("module", "pkg.mod:make", "pkg.mod:make"),
        ("optimizer", "adamw", "adamw"),
        ("optimizer", "mine.py:make", "{}/mine.py:make"),
        ("weights", "w.pt:layers.3.", "{}/w.pt:layers.3."),
        ("weights", "/w.pt", "/w.pt"),
        ("weights", "~/w.pt", os.path.expanduser("~/w.pt")),
        ("model", "org/name", "org/name"),
        ("model", "beside", "{}/beside"),
    ],
)
def test_a_relative_path_starts_at_the_file_and_a_name_is_left_alone(write, tmp_path, key, text, expected):
    (tmp_path / "beside").mkdir()
    assert settings("serve", "--config", write(f"{key} = '{text}'"))[key] == expected.format(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(write, encoding):
    text = SAMPLE.read_text("utf-8")
    clean = settings("serve", "--config", write(text))
    saved = (text + "\n\n").replace("\n", "\r\n").encode(encoding)
    assert settings("serve", "--config", write(saved)) == clean


def test_a_file_in_a_legacy_code_page_is_refused_and_never_guessed_at(write):
    with pytest.raises(UsageError, match="is not UTF-8 text at line 2"):
        settings("serve", "--config", write("port = 1\nnamespace = 'équipe'".encode("cp1252")))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("namespase = 'a'", "unknown key namespase in FILE: did you mean namespace?"),
        ("[serve]\ncheckpoint_dri = 'a'", "key serve.checkpoint_dri in FILE: did you mean checkpoint-dir?"),
        ("[sevre]\nport = 1", "unknown key sevre in FILE: did you mean serve?"),
        ("[dht]\nlr = 1", "dht.lr in FILE: it is a setting of serve, not of dht"),
        ("[serve]\nversion = 1", "it belongs above the first table"),
        ("[serve]\nport = '80'", "serve.port in FILE should be a whole number, not text"),
        ("seed = true", "seed in FILE should be a whole number, not true or false"),
        ("rowwise = 'no'", "rowwise in FILE should be true or false"),
        ("peers = [1]", "peers in FILE should be text in quotes, or a list of such, not a whole number"),
        ("arg.day = 2024-01-01", "arg in FILE holds a date"),
        ("port = 99999", "port in FILE is not valid"),
        ("max-queue = 1\nmax_queue = 2", "max_queue in FILE is given twice"),
        ("version = 2\nnew-key = 1", "FILE has version 2, and this release reads up to 1"),
        ("version = '1'", "version in FILE should be 1"),
        ("\ntrain = sync", "FILE is not valid TOML: Invalid value (at line 2, column 9): text needs quotes"),
        ("train = “sync”", "replace the '“' there"),
    ],
)
def test_a_mistake_names_its_key_and_its_file(write, text, said):
    path = write(text)
    with pytest.raises(UsageError, match=re.escape(said.replace("FILE", repr(str(path))))):
        settings("serve", "--config", path)


def test_a_variable_that_a_platform_set_is_named_unless_a_flag_overrides_it(monkeypatch):
    monkeypatch.setenv("EXPERTS_PORT", "tcp://127.0.0.1:80")
    with pytest.raises(UsageError, match=r"the variable EXPERTS_PORT is not valid.*enableServiceLinks"):
        settings("serve")
    assert settings("serve", "--port", 5)["port"] == 5
    with pytest.raises(typer.BadParameter):
        settings("serve", "--port", "five")


def test_a_commands_own_complaint_says_where_the_value_came_from(monkeypatch):
    monkeypatch.setenv("EXPERTS_NAMES", "ffn")
    parsed = context("wait", "--config", SAMPLE)
    with pytest.raises(UsageError, match=r"'ffn' is not .*\(names was set by the variable EXPERTS_NAMES\)$"):
        parsed.command.invoke(parsed)


def test_a_missing_file_names_its_variable_and_does_not_break_help(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("EXPERTS_CONFIG", str(tmp_path / "gone.toml"))
    with pytest.raises(UsageError, match=r"EXPERTS_CONFIG: cannot read .*gone\.toml"):
        settings("status")
    assert app(["status", "--help"], standalone_mode=False) == 0
    assert "--config FILE" in capsys.readouterr().out
