import threading
import time
from contextlib import closing

import psutil
import pytest
import torch

from experts import BalancedRemoteExpert, RemoteOptimizer
from experts.errors import FrameError, ReplicaFault, UsageError
from experts.server.options import ServerOptions
from experts.server.server import Server
from experts.swarm.dial import reach
from experts.wire import frames, messages
from experts.wire.frames import Frame, Op
from experts.wire.tcp import Channel, dial
from tests.helpers import assert_same, eventually
from tests.modules import DIM, Apply, Ffn, Paced, seeded

LOCAL = seeded(Ffn)
X = torch.ones(2, DIM)


def start(dht, module, uid="ffn.0", **options):
    return Server(dht, lambda: ({uid: module}, ""), ServerOptions(device="cpu", **options))


def forward_header(record):
    return {
        "server": record.id,
        "client": "test",
        "parts": [{"uid": record.uid, "identity": record.identity}],
        "inputs": [1, [1, [0, 0]], [3]],
        "mode": [False, True, None],
        "wanted": [0],
    }


def ask(server, changes, tensors=(X,)):
    """Sends one forward with a doctored header, on a connection of its own."""
    (record,) = server.records()
    channel = Channel(dial(record.address, time.monotonic() + 5))
    channel.send(frames.encode(Frame(Op.FORWARD, 1, forward_header(record) | changes, tensors)))
    return channel, channel.receive_body(channel.receive_head())


def test_twenty_starts_and_stops_leave_nothing_behind(dht):
    def footprint():
        threads = [thread for thread in threading.enumerate() if thread.name.startswith("experts-")]
        return len(threads), len(psutil.Process().net_connections("tcp"))

    before = footprint()
    for index in range(20):
        with (
            start(dht, Apply(torch.neg), f"cycle.{index}"),
            BalancedRemoteExpert(dht=dht, uid_prefix="cycle.", index=index) as expert,
        ):
            assert_same(expert(X), -X)
    eventually(lambda: footprint() <= before)


@pytest.mark.parametrize("grad", [False, True])
def test_starting_leaves_the_callers_grad_mode_as_it_was(dht, grad):
    with torch.set_grad_enabled(grad), start(dht, seeded(Ffn), f"mode.{grad:d}", rowwise=True):
        assert torch.is_grad_enabled() == grad


def test_a_large_transfer_holds_up_no_small_call_and_no_heartbeat(dht):
    large = torch.randn((64 << 20) // (4 * DIM), DIM)
    with (
        start(dht, Apply(torch.neg), "mixed.0") as server,
        BalancedRemoteExpert(dht=dht, uid_prefix="mixed.", forward_timeout=20) as expert,
    ):
        (record,), deadline = server.records(), time.monotonic() + 60
        head, body = frames.encode(Frame(Op.FORWARD, 1, forward_header(record), [large])).buffers
        with closing(Channel(dial(record.address, deadline))) as upload:
            upload.send(frames.Encoded([head, body[: len(body) // 2]], []), deadline)
            assert_same(expert(X), -X)
            assert upload.readable(20) and upload.receive_head(deadline).op is Op.ALIVE

        link = reach(dht, record.id, record.address, record.p2p)  # the expert's own
        download = link.send(Op.FORWARD, forward_header(record), [large], deadline)
        eventually(lambda: server.graphs.nbytes > large.nbytes)  # its reply now fills the socket
        assert_same(expert(X), -X)
        assert_same(download.poll(60).tensors[0], -large)
        download.end(None)


def test_a_large_request_that_is_refused_before_it_has_arrived_leaves_its_connection_usable(dht):
    with start(dht, Apply(torch.neg), "early.0") as server:
        channel, reply = ask(server, {"parts": [{"uid": "ffn.9", "identity": ""}]}, [torch.ones(4 << 20)])
        with closing(channel):
            assert "does not host" in reply.header["message"]
            channel.send(frames.encode(Frame(Op.FORWARD, 2, forward_header(server.records()[0]), [X])))
            assert_same(channel.receive_body(channel.receive_head()).tensors[0], -X)


def test_a_large_request_that_makes_no_sense_is_told_why(dht):
    with start(dht, Apply(torch.neg), "senseless.0") as server:
        channel, reply = ask(server, {"join": "weave"}, [torch.ones(8 << 20)])
        channel.close()
        assert "cannot join 1 experts by 'weave'" in reply.header["message"]


def test_hooks_on_one_input_run_although_another_is_changed_in_place(dht):
    def module(x, y):
        x.register_hook(torch.neg)
        x.grad_fn.register_prehook(lambda grads: (3 * grads[0], *grads[1:]))
        return x * 2 + y.relu_()

    def gradients(call):
        x, y = X.clone().requires_grad_(), X.clone().requires_grad_()
        return torch.autograd.grad(call(x + 0, y + 0).sum(), [x, y])

    with start(dht, Apply(module), "hooked.0"), BalancedRemoteExpert(dht=dht, uid_prefix="hooked.") as expert:
        assert_same(gradients(expert), gradients(module))


def test_a_trained_experts_hook_runs_once_for_each_backward_however_slowly_that_arrives(dht, monkeypatch):
    class Hooked(torch.nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            y.register_hook(seen.append)
            return y

    def dawdle(channel, encoded, *deadline):
        send(channel, frames.Encoded(encoded.buffers[:1], []), *deadline)
        if encoded.payload_bytes:
            time.sleep(0.1)
            send(channel, encoded._replace(buffers=encoded.buffers[1:]), *deadline)

    seen, send = [], Channel.send
    monkeypatch.setattr(Channel, "send", dawdle)
    with (
        start(dht, Hooked(DIM, DIM), "once.0", train="sync"),
        BalancedRemoteExpert(dht=dht, uid_prefix="once.") as expert,
        closing(RemoteOptimizer(expert)) as optimizer,
    ):
        expert(X.clone().requires_grad_()).sum().backward()
        optimizer.step()
    assert len(seen) == 1


def test_a_gradient_of_zeros_that_has_no_memory_travels_both_ways(dht):
    x = X.clone().requires_grad_()
    with start(dht, Apply(torch.sgn), "sign.0"), BalancedRemoteExpert(dht=dht, uid_prefix="sign.") as expert:
        expert(x).sgn().sum().backward()
    assert_same(x.grad, torch.zeros_like(X))


def test_graphs_go_when_their_connection_closes(dht):
    with start(dht, LOCAL) as server:
        channel, reply = ask(server, {})
        assert reply.header["held"]
        assert server.graphs.nbytes > X.nbytes
        channel.close()
        eventually(lambda: server.graphs.nbytes == 0)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"parts": [{"uid": "ffn.0", "identity": "other"}]}, "not other"),
        ({"parts": [{"uid": "ffn.9", "identity": ""}]}, "does not host ffn.9"),
        ({"server": "earlier"}, "not earlier"),
        ({"wanted": [7]}, "should index 1 tensors"),
        ({"mode": "fast"}, "malformed mode"),
        ({"inputs": [99]}, "malformed value tree"),
    ],
)
def test_a_request_that_is_not_for_it_or_makes_no_sense_is_refused(dht, changes, said):
    with start(dht, LOCAL) as server:
        for change, op in [(changes, Op.ERROR), ({}, Op.OK)]:
            channel, reply = ask(server, change)
            channel.close()
            assert reply.op is op
            if op is Op.ERROR:
                error = messages.read_error(reply.header)
                assert isinstance(error, ReplicaFault | FrameError)
                assert said in str(error)


def test_capacity_follows_a_slowdown_under_load(dht):
    module = Paced(LOCAL, 400)
    with (
        start(dht, module, "paced.0") as server,
        BalancedRemoteExpert(dht=dht, uid_prefix="paced.") as expert,
    ):
        assert server.records()[0].backward_capacity == pytest.approx(400, rel=0.1)
        module.rows_per_s = 100
        eventually(lambda: len(expert(X.repeat(10, 1))) and expert.expert_balancer.stats()[0].capacity < 110)


def test_without_example_inputs_capacity_and_schema_come_from_calls(dht):
    with (
        start(dht, Apply(torch.neg), "bare.0") as server,
        BalancedRemoteExpert(dht=dht, uid_prefix="bare.") as expert,
    ):
        assert (server.records()[0].capacity, expert.info.forward_schema) == (None, None)
        expert(X)
        assert server.records()[0].capacity > 0
        assert expert.info.outputs_schema.shape == (None, DIM)


def test_example_inputs_that_do_not_run_are_named(dht):
    module = seeded(Ffn)
    module.dim = 3
    with pytest.raises(UsageError, match=r"ffn\.0 fails on its example_inputs.*shapes"):
        start(dht, module)
