"""Metrics and profiles of one live swarm, and a real Prometheus that watches it."""

import json
import re
import shutil
import socket
import sys
from pathlib import Path

import httpx
import pytest
import torch
from prometheus_client import CollectorRegistry

from experts import (
    ExpertsError,
    MetricsCollector,
    NoReplicaError,
    RemoteExpertError,
    RemoteMoE,
    RemoteSequential,
    local_swarm,
    profile,
    serve_metrics,
)
from tests.cli.processes import EXPERTS, Process, free_port
from tests.helpers import assert_same, eventually, output_and_grad, remote, replicas_of
from tests.modules import DIM, Apply, Ffn, seeded
from tests.monitoring.prometheus import DEPLOY, Scrape, get, program, promtool
from tests.pipeline.links import hosted, links, sample
from tests.training.jobs import EXPERT, local_job, remote_job, train

FFN = seeded(Ffn)
GRAPH_BYTES = 1 << 20
HOSTED = Path(__file__).parents[1] / "cli" / "hosted.py"


@pytest.fixture(scope="module")
def swarm():
    """Each test has experts of its own. Only the first server has a metrics port."""
    names = ["plain.0", "twice.0", "big.0", "frail.0", "moe.0", "moe.1", "moe.2", "watched.0"]
    main = (
        dict.fromkeys(names, FFN)
        | hosted("block", links(2), range(2))
        | {"root.0": Apply(torch.cholesky_inverse)}
    )
    with local_swarm({}, replicas=0) as swarm:
        swarm.add_server(main, wait=False, metrics_port=0, graph_bytes=GRAPH_BYTES)
        swarm.add_server({"frail.0": FFN, "loaded.0": Apply(lambda: list(sys.modules))}, wait=False)
        swarm.add_server({"taught.0": EXPERT}, wait=False, train="sync", lr=1e-2)
        for server in swarm.servers:
            server.wait_ready()
        yield swarm


@pytest.fixture(scope="module")
def server(swarm):
    with remote(swarm, "plain.", replicas=1) as expert:
        return f"http://127.0.0.1:{replicas_of(expert)[0].record.metrics_port}"


@pytest.fixture(scope="module")
def client():
    with serve_metrics(0) as http:
        yield http.url


def rows(url, side, expert):
    scrape = Scrape(url)
    return [
        scrape.total(f"experts_{side}_rows_total", expert=expert, op=op) for op in ("forward", "backward")
    ]


def test_both_sides_count_the_rows_requests_and_bytes_that_were_sent(swarm, server, client):
    def counts():
        return [
            [
                scrape.total(f"experts_{side}_requests_total", op="forward", outcome="ok"),
                scrape.total(f"experts_{side}_request_seconds_count", op="backward"),
                scrape.total(f"experts_{side}_tensor_bytes_total", direction=up) / (4 * DIM),
                scrape.total(f"experts_{side}_tensor_bytes_total", direction=down) / (4 * DIM),
            ]
            for scrape, side, up, down in [
                (Scrape(server), "server", "received", "sent"),
                (Scrape(client), "client", "sent", "received"),
            ]
        ]

    with remote(swarm, "plain.", replicas=1) as ffn:
        assert rows(server, "server", "plain.0") == [0, 0]  # although it has been through its trials
        before = torch.tensor(counts())
        ffn(torch.randn(5, DIM))
        y = ffn(torch.randn(7, DIM, requires_grad=True))
        assert Scrape(server).total("experts_server_graphs") == 1
        y.backward(torch.randn(7, 1).expand(7, DIM))  # which travels as 7 numbers
        assert rows(server, "server", "plain.0") == rows(client, "client", "plain.0") == [12, 7]
        # A server counts a request after its reply.
        eventually(lambda: (torch.tensor(counts()) - before).tolist() == [[2, 1, 12 + 7 / DIM, 19]] * 2)
        assert Scrape(server).total("experts_server_graph_bytes") == 0


def test_a_mixture_counts_each_experts_own_tokens(swarm, server, client):
    chosen = torch.tensor([[0, 1]] * 4 + [[0, 2]])
    moe = RemoteMoE(dht=swarm.dht, uid_prefix="moe.", in_features=DIM, num_experts=3)
    moe.experts(torch.randn(5, DIM, requires_grad=True), chosen, torch.rand(5, 2)).sum().backward()
    for url, side in [(server, "server"), (client, "client")]:
        assert [rows(url, side, f"moe.{index}") for index in range(3)] == [[5, 5], [4, 4], [1, 1]]
    moe.experts.close()


def test_a_chain_and_its_session_count_tokens_and_cache(swarm, server, client):
    with RemoteSequential({"n_layer": 2}, swarm.dht, "block") as chain:
        chain(sample(2, 3).requires_grad_()).sum().backward()
        with chain.inference_session() as session:
            session.step(sample(2, 4))
            session.step(sample(2, 1))
            scrape = Scrape(server)
            assert scrape.total("experts_server_sessions") == 1
            assert scrape.total("experts_server_cache_bytes") > 0
        assert rows(server, "server", "block.1") == rows(client, "client", "block.1") == [16, 6]
        assert Scrape(client).total("experts_client_requests_total", op="step", outcome="ok") == 2
        eventually(lambda: Scrape(server).total("experts_server_cache_bytes") == 0)


def test_clients_of_one_expert_share_a_series_that_goes_with_the_last(swarm):
    registry = CollectorRegistry(auto_describe=True)
    registry.register(MetricsCollector())
    labels = {"expert": "twice.0", "server": swarm.servers[0].id, "op": "forward"}
    with remote(swarm, "twice.") as first:
        first(torch.randn(2, DIM))
        with remote(swarm, "twice.") as second:
            second(torch.randn(3, DIM))
        assert registry.get_sample_value("experts_client_rows_total", labels) == 5
    assert registry.get_sample_value("experts_client_rows_total", labels) is None


def test_an_evicted_graph_is_a_retry_and_a_replay_but_no_failover(swarm, server, client):
    with remote(swarm, "big.") as ffn:
        outputs = [ffn(torch.randn(1000, DIM, requires_grad=True)) for _ in range(2)]  # room for one graph
        with profile() as p:
            outputs[0].sum().backward()
        assert Scrape(server).total("experts_server_graph_evictions_total") == 1
        assert rows(server, "server", "big.0") == rows(client, "client", "big.0") == [3000, 1000]
        assert setbacks(client, "big.0") == [1, 0, 0, 0]
        (times,) = p.replicas
        assert times.replay_s > 0 == times.compute_s


def setbacks(client, expert):
    scrape, names = Scrape(client), ["retries", "failovers", "ejections", "unserved"]
    return [scrape.total(f"experts_client_{name}_total", expert=expert) for name in names]


def test_a_modules_error_and_a_missing_pool_are_counted_apart_from_faults(swarm, server, client):
    with remote(swarm, "root.") as root, remote(swarm, "nobody.", wait_timeout=0) as nobody:
        with pytest.raises(RemoteExpertError):
            root(torch.ones(3))
        with pytest.raises(NoReplicaError):
            nobody(torch.ones(3))
        assert (setbacks(client, "root.0"), setbacks(client, "nobody.0")) == ([0, 0, 0, 0], [0, 0, 0, 1])
        assert Scrape(server).total("experts_server_requests_total", outcome="error") == 1
        assert Scrape(client).total("experts_client_requests_total", outcome="error") == 1


def test_a_server_without_a_metrics_port_loads_no_http_stack(swarm):
    with remote(swarm, "loaded.") as loaded:
        assert {"torch", "uvicorn", "fastapi", "prometheus_client"} & set(loaded()) == {"torch"}


def test_a_killed_replica_is_one_failover_and_one_ejection_and_its_series_go(swarm, client):
    victim = swarm.servers[1]
    with remote(swarm, "frail.", replicas=2) as ffn:
        outputs = []

        def reached():
            outputs.append(ffn(torch.randn(2, DIM, requires_grad=True)))
            return any(stats.rows for stats in ffn.expert_balancer.stats() if stats.id == victim.id)

        eventually(reached, 60)
        victim.kill()
        outputs[-1].sum().backward()
        assert setbacks(client, "frail.0") == [1, 1, 1, 0]
        scrape = Scrape(client)
        assert scrape.total("experts_client_requests_total", server=victim.id, outcome="failed") == 1
        assert scrape.total("experts_client_replicas", expert="frail.0", state="unreachable") == 1
        eventually(lambda: len(ffn.expert_balancer.stats()) == 1, 60)
        assert victim.id not in Scrape(client).text
        assert setbacks(client, "frail.0") == [1, 1, 1, 0]


def test_a_profile_has_every_stage_of_a_training_step_and_changes_no_number(swarm):
    with remote(swarm, "taught.") as expert:
        model, optimizer = remote_job(expert)
        with optimizer, profile() as p:
            losses = train(model, optimizer, range(2))
    assert losses == pytest.approx(train(*local_job(), range(2)), abs=1e-9)
    times, own = p.replicas
    assert (times.expert, times.server, times.rows, times.replay_s) == (
        "taught.0",
        swarm.servers[2].id,
        48,
        0,
    )
    assert min(times.copy_s, times.wire_s, times.queue_s, times.compute_s, times.commit_s, own.commit_s) > 0
    assert p.local_s + sum(times[3:]) + sum(own[3:]) == pytest.approx(p.wall_s)
    assert f"Bottleneck: {p.bottleneck.stage}" in str(p)


def test_a_taken_or_impossible_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ExpertsError, match=f"127.0.0.1:{port}"):
            serve_metrics(port)
    with pytest.raises(ExpertsError, match="65535"):
        serve_metrics("9400")
    with pytest.raises(ExpertsError, match="metrics_port is 70000"):
        local_swarm({}, metrics_port=70000)


def test_promtool_finds_no_fault_and_the_manual_has_every_metric(swarm, server, client):
    manual = (DEPLOY.parent / "docs" / "monitoring.md").read_text()
    with remote(swarm, "watched.", replicas=1):
        for side, scrape in [("server", Scrape(server)), ("client", Scrape(client))]:
            ours = {name.removeprefix(f"experts_{side}_") for name in scrape.names if "experts_" in name}
            table = manual.partition(f"`experts_{side}_...`")[2].partition("\n\n")[0]
            assert ours == set(
                re.findall(r"`(\w+?)(?:_total)?`", "".join(re.findall(r"(?m)^\|[^|]*", table)))
            )
            promtool("check", "metrics", text=scrape.text)


@pytest.fixture(scope="module")
def query(swarm, client, tmp_path_factory):
    """Asks a Prometheus that runs the shipped config, sped up and with our dashboard's port."""
    prometheus, folder = program("prometheus"), tmp_path_factory.mktemp("prometheus")
    with Process(EXPERTS, "dashboard", "--peers", swarm.peers[0], "--port", 0) as dashboard:
        dashboard.ready()
        config = (DEPLOY / "prometheus.yml").read_text().replace("interval: 5s", "interval: 1s")
        config = config.replace("127.0.0.1:8080", dashboard.announced["http"].removeprefix("http://"))
        (folder / "prometheus.yml").write_text(config)
        shutil.copy(DEPLOY / "prometheus-alerts.yml", folder)
        (folder / "clients").mkdir()
        (folder / "clients" / "us.json").write_text(
            json.dumps([{"targets": [client.removeprefix("http://")]}])
        )
        address = f"127.0.0.1:{free_port()}"

        def query(expression):
            try:
                reply = get(f"http://{address}/api/v1/query", query=expression)
            except httpx.ConnectError:  # it is starting
                return []
            assert reply.status_code in (200, 503), reply.text
            results = reply.json()["data"]["result"] if reply.status_code == 200 else []
            return [(one["metric"], float(one["value"][1])) for one in results if one["value"][1] != "NaN"]

        # Debian's build defaults to the system's own config and data.
        flags = [
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            f"--web.listen-address={address}",
        ]
        with Process(prometheus, *flags, cwd=folder):
            eventually(lambda: len(query("up == 1")) == 3, 90, 0.25)
            yield query


def test_prometheus_finds_a_server_that_starts_later_and_drops_it_when_it_leaves(swarm, query):
    flags = ["--module", f"{HOSTED}:make", "--peers", swarm.peers[0], "--metrics-port", 0]
    with Process(EXPERTS, "serve", "late.0", *flags) as late, remote(swarm, "late.") as expert:
        late.ready()
        expert(torch.ones(9, 4))
        assert rows(late.announced["http"], "server", "late.0") == [9, 0]
        counted = 'experts_server_rows_total{expert="late.0", op="forward"}'
        ((labels, count),) = eventually(lambda: query(counted + " > 0"), 60, 0.25)
        (stats,) = expert.expert_balancer.stats()
        assert (labels["server"], labels["host"], count) == (stats.id, socket.gethostname(), 9)
        late.signal(15)
        assert late.finish() == 0
    eventually(lambda: not query(counted) and query('experts_swarm_replicas{expert="late.0"} == 0'), 60, 0.25)


def test_every_panel_and_every_alert_reads_series_that_exist(swarm, query):
    board = (DEPLOY / "grafana.json").read_text().replace("$__rate_interval", "1m")
    board = json.loads(re.sub(r"\$expert|\$server", ".*", board))
    pending = [target["expr"] for panel in board["panels"] for target in panel["targets"]]
    assert len(pending) >= len(board["panels"]) > 0
    for variable in board["templating"]["list"][1:]:
        pending.append(re.sub(r"label_values\((\w+), (\w+)\)", r'\1{\2!=""}', variable["query"]))
    pending += set(re.findall(r"experts_\w+", (DEPLOY / "prometheus-alerts.yml").read_text()))

    with remote(swarm, "watched.") as ffn:
        x = torch.randn(3, DIM)

        def answered():
            assert_same(output_and_grad(ffn, x), output_and_grad(FFN, x))
            while pending and query(pending[-1]):
                pending.pop()
            return not pending

        try:
            eventually(answered, 60, 0.25)
        finally:
            assert not pending[-1:]
