"""`hivemind_servers=True`, against real stock servers. The last test kills them."""

import asyncio
import copy
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgpack
import pytest
import torch

from experts import BalancedRemoteExpert, NoReplicaError, RemoteExpertError, local_swarm
from experts.client.stock import link
from experts.client.stock.signature import Signature
from experts.errors import FrameError, UsageError
from tests.client import stock_server
from tests.client.stock_server import WIDTH, Layer, Nested
from tests.helpers import assert_same, eventually, output_and_grad, remote, serving
from tests.swarm.helpers import record

FAST, SLOW = "ffn.0.3", "ffn.0.7"
X = torch.linspace(-2, 2, 4 * WIDTH).view(4, WIDTH)


@contextmanager
def stock_process(*arguments):
    server = subprocess.Popen(
        [sys.executable, stock_server.__file__, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # With hivemind's default, a killed server would leave files in shared memory.
        env={**os.environ, "HIVEMIND_MEMORY_SHARING_STRATEGY": "file_descriptor", "OMP_NUM_THREADS": "1"},
    )
    with server:
        try:
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def swarm():
    with local_swarm({"ffn.0": Layer()}, replicas=0) as swarm, ExitStack() as stack:
        swarm.stock = {
            FAST: stack.enter_context(stock_process(swarm.peers[0], "3", "0", "extras")),
            SLOW: stack.enter_context(stock_process(swarm.peers[0], "7", "0.15")),
        }
        for server in swarm.stock.values():
            assert select.select([server.stdout], [], [], 120)[0]
            path = server.stdout.readline().strip()
            assert path, "the server did not start"
            for own in (path, path.replace("p2pd-", "p2pclient-", 1)):  # a stock server leaves them
                stack.callback(Path(own).unlink, missing_ok=True)
        yield swarm


def mixed(swarm, prefix="ffn.", replicas=2, **options):
    return remote(swarm, prefix, replicas, hivemind_servers=True, update_period=0.5, **options)


def counts(expert, what="calls"):
    return {
        stats.id.partition("@")[0] if "@" in stats.id else "ours": getattr(stats, what)
        for stats in expert.expert_balancer.stats()
    }


def test_without_the_keyword_they_are_not_used(swarm):
    with remote(swarm, wait_timeout=0.3) as ffn, pytest.raises(NoReplicaError):
        ffn(X)


def test_without_the_keyword_none_of_it_is_imported():
    code = "from experts import BalancedRemoteExpert; import sys; print(*sys.modules)"
    root = Path(__file__).parents[2]
    modules = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120, cwd=root).split()
    assert "experts.client.load_balancer" in modules
    assert not [name for name in modules if name.startswith("experts") and ("stock" in name or "moe" in name)]


@pytest.mark.parametrize("rows", [1, 150_000])  # the second is over libp2p's 4 MiB, both ways
def test_the_numbers_are_the_local_modules(swarm, rows):
    x = torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(0))
    with BalancedRemoteExpert(dht=swarm.dht, uid_prefix="ffn.", hivemind_servers=True) as ffn:
        assert_same(output_and_grad(ffn, x), output_and_grad(Layer(), x))
        assert ffn.info.forward_schema == (((torch.float32, (None, WIDTH)),), {})
        assert_same(
            output_and_grad(lambda x: ffn(x).relu_(), x), output_and_grad(lambda x: Layer()(x).relu(), x)
        )


def test_keywords_nested_outputs_and_a_second_backward_work(swarm):
    def run(module):
        x = X.clone().requires_grad_()
        out = module(x, scale=x, mask=X > 0)
        for _ in range(2):
            out["product"][0].sum().backward(retain_graph=True)
        return out, x.grad

    with mixed(swarm, "nested.", 1) as nested:
        assert_same(run(nested), run(Nested()))
        assert nested.info.keyword_names == ("scale", "mask")


def test_a_backward_steps_the_replica_once_even_if_no_input_needs_a_gradient(swarm):
    local = Layer()
    local(X).sum().backward()
    stock_server.Descent(local.parameters()).step()
    with mixed(swarm, "trained.", 1) as trained:
        trained(X).sum().backward()
        assert_same(trained(X), local(X))


def test_an_input_changed_before_backward_is_torchs_own_error(swarm):
    with mixed(swarm) as ffn:
        x = X.clone()
        y = ffn(x)
        x += 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_the_faster_replica_gets_more(swarm):
    with mixed(swarm) as ffn, torch.no_grad():
        for _ in range(30):
            ffn(X)
        assert 1 <= counts(ffn)[SLOW] <= 8


def test_a_modules_error_is_raised_once_and_blames_nobody(swarm):
    with mixed(swarm) as ffn:
        with pytest.raises(RemoteExpertError, match="a NaN came in"):
            ffn(X * torch.nan)
        assert counts(ffn, "failures") == {FAST: 0, SLOW: 0}


@pytest.mark.parametrize(
    ("args", "kwargs", "reason"),
    [
        ((X[:, :3],), {}, r"shape \[4, 8\], not \[4, 3\]"),
        ((X[:0],), {}, "empty"),
        ((X,), {"gain": 2.0}, "keywords"),
        ((None,), {}, "NoneType"),
    ],
)
def test_a_call_that_could_jam_the_server_is_not_sent(swarm, args, kwargs, reason):
    with mixed(swarm) as ffn, pytest.raises(UsageError, match=reason):
        ffn(*args, **kwargs)


def test_a_timeout_ends_the_call(swarm):
    hasty = mixed(swarm, "trained.", 1, forward_timeout=0.2)
    with hasty, pytest.raises(NoReplicaError, match="past the timeout"):
        hasty(X + torch.inf)
    with mixed(swarm, "trained.", 1) as ffn:
        assert ffn(X).isfinite().all()


def test_a_client_leaves_no_thread_inputs_or_event_loop(swarm):
    def scouts():
        return {thread for thread in threading.enumerate() if thread.name == "experts-scout"}

    before, ffn = scouts(), mixed(swarm)
    twin = copy.deepcopy(ffn)
    y = twin(X)
    links = list(twin._pool.membership.stock.values())
    assert sum(len(one._held) for one in links) == 1
    del y
    assert sum(len(one._held) for one in links) == 0
    assert len(scouts() - before) == 2
    ffn.close()
    del twin
    eventually(lambda: not scouts() - before)
    assert "uvloop" not in type(asyncio.get_event_loop_policy()).__module__


def test_a_sync_pool_leaves_them_out(swarm):
    with mixed(swarm) as ffn:
        ffn._pool.membership._on_records([record(train="sync")])
        assert list(counts(ffn)) == ["ours"]
        assert "would drift" in str(ffn._pool.membership.left_out())


def nested_tuples(depth):
    value = None
    for _ in range(depth):
        value = msgpack.ExtType(0x40, msgpack.packb([value]))
    return msgpack.packb(value)


@pytest.mark.parametrize(
    "info",
    [b"", pickle.dumps({}), nested_tuples(2000), bytes(1 << 20)],
    ids=["empty", "pickle", "deep", "big"],
)
def test_a_bad_description_is_refused(info):
    with pytest.raises(FrameError):
        Signature(info)


def test_a_frozen_server_is_given_up_and_used_again_when_it_wakes(swarm, monkeypatch):
    monkeypatch.setattr(link, "SILENCE_S", 1.0)
    with mixed(swarm, "trained.", 1, wait_timeout=0) as ffn:
        call = ffn.submit(X + torch.inf)
        eventually(lambda: any(one.late for one in ffn._pool.membership.stock.values()) or call.done())
        os.killpg(swarm.stock[FAST].pid, signal.SIGSTOP)
        try:
            with pytest.raises(NoReplicaError, match="does not answer"):
                call.result(60)
        finally:
            os.killpg(swarm.stock[FAST].pid, signal.SIGCONT)
        eventually(lambda: serving(ffn), 30)
        assert ffn(X).isfinite().all()


def test_a_pool_moves_over_while_it_is_called(swarm):
    expected = output_and_grad(Layer(), X)
    with mixed(swarm) as ffn:
        assert_same(output_and_grad(ffn, X), expected)
        swarm.add_server({"ffn.0": Layer(0.02)})
        eventually(lambda: len(serving(ffn)) == 3)
        before = counts(ffn)
        for call in [ffn.submit(X.clone().requires_grad_()) for _ in range(60)]:
            assert_same(call.result(60), expected[0])
        assert all(calls > before[name] for name, calls in counts(ffn).items())
        for _ in range(3):  # only ours can take this
            assert_same(ffn(X, gain=2.0), 2 * expected[0])

        graphs = {}
        with mixed(swarm, replicas=3) as fresh:  # which tries each stock server first
            while not (counts(fresh)[FAST] and counts(fresh)[SLOW]):
                x = X.clone().requires_grad_()
                graphs[x] = fresh(x)
            for name in (FAST, SLOW):
                os.killpg(swarm.stock[name].pid, signal.SIGKILL)
            for x, y in graphs.items():
                y.backward(torch.linspace(-1, 1, y.numel()).view_as(y))
                assert_same(x.grad, expected[1])
            assert counts(fresh, "state") == {FAST: "unreachable", SLOW: "unreachable", "ours": "serving"}
        for _ in range(5):
            assert_same(output_and_grad(ffn, X), expected)
