"""A server that hangs, gives NaN or gives garbage, and healthy ones that only look as if they might."""

import itertools
import os
import random
import sys
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from unittest.mock import Mock

import numpy
import pytest
import torch
from torch import nn

from experts import BalancedRemoteExpert, RemoteOptimizer, local_swarm
from experts.dashboard.monitor import Monitor
from experts.errors import ExpertsError, NoReplicaError
from experts.server.health import known_result, left_out, rechecks
from experts.server.options import ServerOptions
from experts.server.server import Server
from experts.swarm.dial import reach
from experts.wire.frames import Op
from tests.helpers import assert_same, eventually, remote
from tests.modules import DIM, Apply, Ffn, seeded
from tests.monitoring.prometheus import Scrape

X = torch.randn(3, DIM, generator=torch.Generator().manual_seed(0))
_NAMES = (f"health{count}." for count in itertools.count())


@pytest.fixture
def often(monkeypatch):
    monkeypatch.setattr(rechecks, "ROUND_S", 0.0)
    monkeypatch.setattr(rechecks, "_REST", 0)


@contextmanager
def serve(dht, module, **options):
    prefix = next(_NAMES)
    with (
        Server(dht, lambda: ({f"{prefix}0": module}, ""), ServerOptions(device="cpu", **options)) as server,
        BalancedRemoteExpert(dht=dht, uid_prefix=prefix, wait_timeout=0.5) as expert,
    ):
        yield server, expert
        server.graphs.shed()


def ping(dht, server, **header):
    (record,) = server.records()
    return reach(dht, record.id, record.address, record.p2p).request(
        Op.PING, header, (), time.monotonic() + 10
    )


def recheck(server, turns=3):
    own = server._hosted.rechecks  # no public name waits for a turn
    for _ in range(turns):
        server.check()
        job, deadline = own._job, time.monotonic() + 30
        while job and own._job is job:
            assert time.monotonic() < deadline
            time.sleep(0.001)
            server.check()


def shown(dht, server):
    with closing(Monitor(dht)) as monitor:
        (status,) = monitor.snapshot.pools[server.records()[0].uid]
    return status.state, status.note


def corrupt(module):
    """As failing memory does, unseen by torch."""
    next(module.parameters()).data.neg_()


def test_a_late_call_is_stuck_and_shows_as_hung_only_once_its_client_has_given_up(dht):
    go_on = threading.Event()
    with serve(dht, Apply(lambda x: go_on.wait(60) and x), metrics_port=0) as (server, expert):
        assert ping(dht, server).header["stuck_s"] == 0
        with BalancedRemoteExpert(dht=dht, uid_prefix=server.records()[0].uid[:-1], forward_timeout=3) as own:
            future = own.submit(X)
            eventually(lambda: ping(dht, server).header["stuck_s"])
            assert ping(dht, server).header["hung_s"] == 0 or future.done()
            with pytest.raises(NoReplicaError):
                future.result()
        state, note = shown(dht, server)
        assert state == "hung"
        assert "has not finished" in note
        assert Scrape(server.metrics.url).total("experts_server_hung_seconds") > 0
        assert Scrape(server.metrics.url).total("experts_server_serving") == 0
        go_on.set()
        assert_same(expert(X), X)
        assert (ping(dht, server).header["stuck_s"], shown(dht, server)) == (0, ("serving", ""))


@pytest.mark.parametrize("train", ["frozen", "sync"])
def test_an_accused_replica_takes_no_calls_until_its_time_is_up(dht, train):
    with serve(dht, seeded(Ffn), train=train, metrics_port=0) as (server, expert):
        expected = expert(X).detach()
        ping(dht, server, not_finite=[server.records()[0].uid, "other.0", 7, []])
        with pytest.raises(NoReplicaError, match="NaN or inf"):
            expert(X)
        eventually(lambda: shown(dht, server)[0] == "left out")
        assert "NaN or inf" in shown(dht, server)[1]
        assert Scrape(server.metrics.url).total("experts_server_left_out") == 1
        recheck(server)
        server._hosted.left_out._clock = lambda: time.monotonic() + left_out.FIRST_S
        eventually(lambda: [stats.state for stats in expert.expert_balancer.stats()] == ["serving"])
        assert_same(expert(X).detach(), expected)


def test_the_time_left_out_doubles_and_further_accusations_do_not_add_to_it():
    now = 0.0
    out = left_out.LeftOut(lambda: now)
    for minutes in (10, 20, 40):
        out.add(["f.0"])
        now += 60 * minutes - 1
        out.add(["f.0"])
        assert f"{minutes} minutes" in out.why("f.0")
        now += 1
        assert not out.why("f.0")
    now += 24 * 3600
    out.add(["f.0"])
    assert "10 minutes" in out.why("f.0")


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: Ffn(dropout=0.5), {}),
        (lambda: Ffn().bfloat16(), {}),
        (lambda: nn.Sequential(*Ffn(dropout=0.5), nn.BatchNorm1d(DIM)), {}),
        (Ffn, {"auto": True, "memory": 1 << 20}),
        (Ffn, {"train": "async"}),
    ],
    ids=["examples", "bfloat16", "no examples", "auto", "trained"],
)
def test_a_server_ends_when_it_no_longer_gives_its_own_results(dht, often, make, options):
    with serve(dht, module := seeded(make), **options) as (server, expert):
        expert(X.to(module[0].weight.dtype))
        recheck(server)
        corrupt(module)
        with pytest.raises(ExpertsError, match=r"health\d+\.0 no longer gives its earlier result"):
            recheck(server)


def test_a_call_that_waits_behind_a_failed_recheck_is_not_run_and_counts_a_crash(dht, often, monkeypatch):
    checking, go_on = threading.Event(), threading.Event()

    def miscalculate(a, b):
        checking.set()
        return torch.mm(a, b) + go_on.wait(60)

    with (
        serve(dht, seeded(Ffn)) as (server, _),
        BalancedRemoteExpert(dht=dht, uid_prefix=server.records()[0].uid[:-1], max_crashes=1) as expert,
    ):
        expert(X)
        monkeypatch.setattr(torch.Tensor, "__matmul__", miscalculate)
        eventually(lambda: server.check() or checking.is_set())
        future = expert.submit(X)
        eventually(lambda: server._worker._queue)
        go_on.set()
        with pytest.raises(NoReplicaError, match="died on this call"):
            future.result()
        assert [replica.rows for replica in server.replicas.values()] == [len(X)]


def test_a_server_whose_device_miscalculates_ends_and_keeps_its_last_good_checkpoint(
    dht, often, tmp_path, monkeypatch
):
    with serve(dht, seeded(Ffn), train="sync", checkpoint_dir=tmp_path) as (server, expert):
        with RemoteOptimizer(expert) as optimizer:
            expert(X).sum().backward()
            optimizer.step()
        monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: torch.mm(a, b) + 1)
        with pytest.raises(ExpertsError, match="no longer multiplies"):
            recheck(server)
    assert not list(tmp_path.glob("*.safetensors"))


def test_rechecks_change_no_count_no_capacity_and_no_training(dht, often):
    def make():
        return seeded(lambda: nn.Sequential(*Ffn(), nn.BatchNorm1d(DIM)))

    local = make()
    with serve(dht, make(), train="sync", optimizer="sgd") as (server, expert):
        with RemoteOptimizer(expert, lr=0.5) as optimizer:
            optimizers = optimizer, torch.optim.SGD(local.parameters(), 0.5)
            for _ in range(3):
                losses = [(module(X) * X).sum() for module in (expert, local)]
                capacity = server.records()[0].capacity
                recheck(server)
                assert server.records()[0].capacity == capacity
                for loss, one in zip(losses, optimizers, strict=True):
                    loss.backward()
                    recheck(server)
                    one.step()
                    one.zero_grad()
            torch.testing.assert_close(dict(expert.state_dict()), dict(local.state_dict()))
        assert [replica.rows for replica in server.replicas.values()] == [3 * len(X)]


class Counter(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


class Recurrent(nn.Module):
    hidden = 0

    def forward(self, x):
        self.hidden = self.hidden + x
        return self.hidden


class Buffered(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        return x * self.total.add_(1)


def enclosing():
    seen = []

    class Enclosing(nn.Module):
        def forward(self, x):
            seen.append(None)
            return x * len(seen)

    return Enclosing()


@pytest.mark.parametrize("make", [Counter, Recurrent, Buffered, enclosing])
def test_rechecks_do_not_advance_a_module_with_state(dht, often, make):
    local = make()
    with serve(dht, make()) as (server, expert):
        for _ in range(3):
            assert_same(expert.eval()(X), local(X))
            recheck(server)


class Codebook(Ffn):
    def forward(self, x):
        if self.training:
            self[3].bias.data += 1
        return super().forward(x)


class Varying(Ffn):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return super().forward(x) * self.factor()


@pytest.mark.parametrize(
    "make",
    [
        Codebook,
        lambda: Varying(lambda: 1 + (random.random() < 0.5)),
        lambda: Varying(lambda: 1 + int.from_bytes(os.urandom(3), "little") / 2**20),
        lambda: Varying(lambda: 1 + os.urandom(1)[0] % 2 * 1e-3),
        lambda: Varying(lambda: torch.rand(())),
    ],
    ids=["writes its weights", "python's generator", "the system's", "rounding", "torch's"],
)
def test_a_healthy_module_whose_results_vary_does_not_end_its_server(dht, often, make):
    with serve(dht, make()) as (server, expert):
        for _ in range(5):
            assert expert(X).isfinite().all()
            recheck(server)


class Centred(Ffn):
    def __init__(self):
        super().__init__()
        self.mean = torch.zeros(DIM)

    def forward(self, x):
        if self.training:
            self.mean.data = self.mean + 1
        return x - self.mean


class Annealed(Ffn):
    steps = 0

    def forward(self, x):
        if self.training:
            Annealed.steps += 1
        return x * (1 + (Annealed.steps % 4 == 3))


class Aliased(Ffn):
    """Neither its code nor its attributes show its state."""

    def __init__(self):
        super().__init__()
        self.table = numpy.ones(100_000)

    def forward(self, x):
        if self.training and len(x) == len(X):
            table = self.table
            table += 1
        return x * self.table[-1]


@pytest.mark.parametrize("make", [Centred, Annealed, Aliased])
def test_state_that_only_some_calls_change_does_not_end_a_server(dht, often, make):
    with serve(dht, make().eval()) as (server, expert):
        for training in (False, False, True, True, True, True):
            assert expert.train(training)(X).isfinite().all()
            recheck(server)


def test_weights_that_go_bad_amid_the_first_calls_end_a_server(dht, often):
    with serve(dht, module := seeded(Ffn)) as (server, expert):
        expert(X)
        corrupt(module)
        with pytest.raises(ExpertsError, match="no longer gives its earlier result"):
            recheck(server)


def test_a_busy_module_that_has_been_steady_ends_its_server_with_finite_garbage(dht, often, monkeypatch):
    with serve(dht, Varying(lambda: 2)) as (server, expert):
        expert(X)
        recheck(server)
        expert(X)
        monkeypatch.setattr(nn.functional, "gelu", lambda x, approximate: -x)  # a kernel that has gone wrong
        with pytest.raises(ExpertsError, match="no longer gives its earlier result"):
            recheck(server)


def by_a_local_import():
    import time

    return 1 + time.time() // 1e10


@pytest.mark.parametrize("source", ["clock", "import", "file", "variable", "library"])
def test_outside_state_ends_no_server_but_bad_weights_still_do(dht, often, tmp_path, monkeypatch, source):
    flag, now = tmp_path / "flag", time.time
    factor = {
        "clock": lambda: 1 + time.time() // 1e10,
        "import": by_a_local_import,
        "file": lambda: 1 + flag.exists(),
        "variable": lambda: 1 + len(os.environ.get("PHASE", "")),
        "library": (mock := Mock(return_value=1)),
    }[source]
    with serve(dht, module := Varying(factor)) as (server, expert):
        before = expert(X)
        recheck(server)
        flag.touch()
        monkeypatch.setenv("PHASE", "2")
        mock.return_value = 2
        if source in ("clock", "import"):
            monkeypatch.setattr(
                time, "time", lambda: now() + 1e10 * (sys._getframe(1).f_globals is globals())
            )
        recheck(server)
        assert_same(expert(X), 2 * before)
        corrupt(module)
        with pytest.raises(ExpertsError, match="no longer gives its earlier result"):
            recheck(server)


def test_rechecks_take_under_a_hundredth_of_the_devices_time(dht, monkeypatch):
    class Clock:
        """A forward takes 10 ms of it. Unlike a counter in the module, it is hidden from the server."""

        now = busy_s = 0.0

        def monotonic(self):
            return self.now

        def __call__(self, *_):
            self.now, self.busy_s = self.now + 0.01, self.busy_s + 0.01

    monkeypatch.setattr(rechecks, "time", clock := Clock())
    monkeypatch.setattr(known_result, "time", clock)
    modules = {f"many.{index}": Ffn() for index in range(40)}
    for module in modules.values():
        module.register_forward_pre_hook(Mock(side_effect=clock))
    with Server(dht, lambda: (modules, ""), ServerOptions(device="cpu")) as server:
        recheck(server)
        clock.now, clock.busy_s = clock.now + 100, 0.0
        end = clock.now + 100
        while clock.now < end:
            recheck(server, 1)
            clock.now += 0.5
    assert 0.4 < clock.busy_s < 1.0


def test_a_server_that_alone_gives_nan_is_rechecked_at_once_and_exits(tmp_path):
    class Faulty(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (torch.nan if Path(tmp_path, str(os.getpid())).exists() else 1)

        def example_inputs(self, rows):
            return torch.ones(rows, DIM)

    local = Faulty(DIM, DIM)
    with local_swarm({"ffn.0": local}, replicas=2) as swarm, remote(swarm, replicas=2) as expert:
        bad, good = swarm.servers
        (tmp_path / str(bad.pid)).touch()

        def has_ended():
            for future in [expert.submit(X) for _ in range(4)]:
                assert_same(future.result(), local(X))
            return not bad.alive

        eventually(has_ended, 60, 0.2)
        assert (bad._process.returncode, good.alive) == (1, True)


class Spoilt(nn.Module):
    identity_ignores = ("factor",)

    def forward(self, x):
        return x * self.factor()


def serve_spoilt(dht, uid, factor):
    module = Spoilt()
    module.factor = Mock(side_effect=factor)  # whose code is no part of the identity
    return Server(dht, lambda: ({uid: module}, ""), ServerOptions(device="cpu"))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_copy_that_is_not_finite_does_not_overtake_a_slow_replica(dht, value):
    uid, copied = f"slow_{value}.0", threading.Event()

    def spoil():
        copied.set()
        return value

    def stall():
        if is_armed and not copied.is_set():
            servers.enter_context(serve_spoilt(dht, uid, spoil))
            assert copied.wait(30)
            time.sleep(0.3)  # for the copy's reply
        return 1.0

    with (
        ExitStack() as servers,
        BalancedRemoteExpert(dht=dht, uid_prefix=uid[:-1], update_period=0.5) as expert,
    ):
        is_armed = False
        servers.enter_context(serve_spoilt(dht, uid, stall))
        assert_same(expert(X), X)  # or it would be long before a call is overdue
        is_armed = True
        assert_same(expert(X), X)


def test_nan_gets_a_second_opinion_even_if_its_replica_was_left_out_while_it_computed(dht):
    def members():
        return {stats.id for stats in expert.expert_balancer.stats()}

    def leave_and_spoil():
        bad._hosted.left_out.add(["late.0"])
        servers.enter_context(good := serve_spoilt(dht, "late.0", lambda: 1.0))
        eventually(lambda: members() == {good.options.id}, 30)
        return torch.nan

    with (
        ExitStack() as servers,
        BalancedRemoteExpert(dht=dht, uid_prefix="late.", update_period=0.5) as expert,
    ):
        bad = servers.enter_context(serve_spoilt(dht, "late.0", leave_and_spoil))
        assert_same(expert(X), X)
