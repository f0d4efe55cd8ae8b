"""One `experts dashboard`, two servers and a listed one that refuses calls. The last tests end them."""

import json
import os
import pty
import select
import signal
import socket
import subprocess
import time
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest
import torch
from selenium.common import JavascriptException

from experts import local_swarm
from experts.dashboard import monitor
from experts.swarm.node.dht import addresses, start_node
from experts.swarm.records.announce import Announcer
from tests.cli.processes import EXPERTS, TIMEOUT_S, Process
from tests.helpers import eventually, remote
from tests.swarm.helpers import record

PREFIX = '<img src=x onerror="window.owned=1">.'
HOST = '"><script>window.owned=1</script><u>host</u>'


@pytest.fixture(scope="module")
def live():
    with ExitStack() as stack:
        swarm = stack.enter_context(local_swarm({"ffn.0": torch.nn.Linear(4, 4)}, replicas=2))
        deaf = stack.enter_context(socket.socket())
        deaf.bind(("127.0.0.1", 0))
        address = deaf.getsockname()
        facts = {"address": address, "hostname": HOST, "metrics_port": address[1], "capacity": 7.0}
        announcer = Announcer(swarm.dht, lambda: [record(f"{PREFIX}1", "deaf", **facts)])
        stack.callback(announcer.close)
        announcer.start()
        entry = start_node(swarm.peers)
        stack.callback(entry.shutdown)
        process = stack.enter_context(
            Process(EXPERTS, "dashboard", "--port", 0, "--peers", *addresses(entry))
        )
        process.ready()
        http = stack.enter_context(httpx.Client(base_url=process.announced["http"], trust_env=False))
        yield SimpleNamespace(swarm=swarm, entry=entry, process=process, http=http, deaf_port=address[1])


@pytest.fixture(scope="module")
def texts(live, browser):
    """Opens the page once. Returns what the elements that match a selector say."""
    browser.get(str(live.http.base_url))

    def read(selector):
        time.sleep(0.1)  # callers poll, and each look costs the browser some milliseconds
        script = "return [...document.querySelectorAll(arguments[0])].map(element => element.innerText)"
        return browser.execute_script(script, selector)

    eventually(lambda: read(".replica"))
    return read


def test_a_server_with_a_metrics_port_is_a_target(live):
    assert live.http.get("/targets").json() == [
        {"targets": [f"127.0.0.1:{live.deaf_port}"], "labels": {"server": "deaf", "host": HOST}}
    ]


def test_the_metrics_count_only_replicas_that_answer_and_promtool_accepts_them(live, program):
    metrics = live.http.get("/metrics").text
    name = json.dumps(f"{PREFIX}1")
    assert {
        'experts_swarm_replicas{expert="ffn.0"} 2.0',
        f"experts_swarm_replicas{{expert={name}}} 0.0",
        f'experts_swarm_capacity_rows_per_second{{expert={name},server="deaf"}} 7.0',
        f'experts_swarm_demand_rows_per_second{{expert={name},server="deaf"}} 0.0',
        'experts_swarm_load_ratio{server="deaf"} 0.0',
    } <= set(metrics.splitlines())
    check = [program("promtool", "prometheus"), "check", "metrics"]
    subprocess.run(check, input=metrics, text=True, check=True, timeout=TIMEOUT_S)


def test_status_says_that_a_listed_server_cannot_be_called(live):
    with Process(EXPERTS, "status", "--json", "--peers", live.swarm.peers[0]) as status:
        pools = json.loads(status.line())["pools"]
        assert (status.finish(), status.stderr) == (0, "")
    assert {uid: [one["state"] for one in pool] for uid, pool in pools.items()} == {
        f"{PREFIX}1": ["unreachable"],
        "ffn.0": ["serving", "serving"],
    }
    assert f"127.0.0.1:{live.deaf_port}" in pools[f"{PREFIX}1"][0]["note"]


def test_silent_servers_are_waited_for_together(live, monkeypatch):
    monkeypatch.setattr(monitor, "PING_S", 0.5)
    prober = monitor.Prober(live.swarm.dht)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        servers = {f"s{i}": record(id=f"s{i}", address=silent.getsockname()) for i in range(20)}
        assert prober.probe(servers, 0) == {}
        assert prober.probe(servers, 5) == dict.fromkeys(servers, "no answer in 0.5 s")
        prober.close()


def test_names_that_hold_html_show_as_text(browser, texts):
    assert PREFIX in texts("h2")
    assert f"{PREFIX}1" in texts("h3")
    assert texts(".unserved") == [f"{PREFIX}0:2"]
    assert texts(".replica.unreachable .host") == [HOST]
    assert texts("main img, main script, main u") == []
    assert browser.execute_script("return window.owned") is None
    assert browser.get_log("browser") == []
    with pytest.raises(JavascriptException, match="TrustedHTML"):
        browser.execute_script("document.querySelector('footer').innerHTML = '<u>'")


def test_a_click_on_a_cell_shows_that_pool_alone(browser, texts):
    browser.find_element("css selector", "button.cell").click()
    assert eventually(lambda: texts(".picked h3")) == [f"{PREFIX}0"]
    assert texts(".replica.unreachable") == []


def test_calls_show_as_shares_of_work(live, texts):
    def work():
        ffn(torch.ones(8, 4))
        return sum(int(share[:-1]) for share in texts(".serving .work .number") if share.endswith("%"))

    assert set(texts(".serving .work .number")) == {"\N{EN DASH}"}
    with remote(live.swarm, replicas=2) as ffn:
        assert 99 <= eventually(work) <= 101


def test_an_entry_point_that_is_down_is_named_although_lookups_go_on(live, texts):
    (address,) = addresses(live.entry)
    assert f'experts_swarm_entry_point_up{{address="{address}"}} 1.0' in live.http.get("/metrics").text
    live.entry.shutdown()
    assert eventually(lambda: texts(".alert code")) == [address]
    assert f'experts_swarm_entry_point_up{{address="{address}"}} 0.0' in live.http.get("/metrics").text


def test_a_killed_replica_shows_as_gone_within_10_seconds(live, texts):
    killed, survivor = live.swarm.servers
    assert texts(f'[data-server="{killed.id}"] .state') == ["serving"]
    began = time.monotonic()
    killed.kill()
    eventually(lambda: texts(f'[data-server="{killed.id}"] .state') == ["gone"])
    assert time.monotonic() - began < 10
    assert texts(f'[data-server="{survivor.id}"] .state') == ["serving"]
    assert killed.id not in live.http.get("/metrics").text


def test_status_watch_shows_a_frozen_server_as_gone_and_gives_the_screen_back(live):
    server, screen = live.swarm.servers[1], bytearray()

    def shows(words):
        if select.select([ours], [], [], 0.1)[0]:
            screen.extend(os.read(ours, 1 << 16))
        return words.encode() in screen

    with ExitStack() as stack:
        ours, theirs = pty.openpty()
        for fd in (ours, theirs):
            stack.callback(os.close, fd)
        argv = [EXPERTS, "status", "--watch", "--peers", live.swarm.peers[0]]
        variables = {**os.environ, "TERM": "xterm", "COLUMNS": "140", "LINES": "40"}
        watch = subprocess.Popen(argv, stdin=theirs, stdout=theirs, stderr=theirs, env=variables)
        stack.callback(watch.wait, TIMEOUT_S)
        stack.callback(watch.kill)
        eventually(lambda: shows(server.id), TIMEOUT_S)
        os.kill(server.pid, signal.SIGSTOP)
        eventually(lambda: shows(f"{server.id} is gone: it stopped answering"), 10)
        watch.send_signal(signal.SIGINT)
        eventually(lambda: shows("\x1b[?1049l"))
        assert watch.wait(TIMEOUT_S) == 0


def test_a_failed_lookup_is_a_503_and_not_an_empty_list(live):
    live.swarm.close()
    eventually(lambda: time.sleep(0.25) or live.http.get("/targets").status_code == 503, 30)
    assert live.http.get("/metrics").status_code == 503
    assert "answer" in live.http.get("/view").json()["error"]
    live.process.signal(signal.SIGTERM)
    assert live.process.finish() == 0
    assert "Traceback" not in live.process.stderr
