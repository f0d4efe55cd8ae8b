"""What a request says about modes and randomness decides its numbers, and nothing that came before does."""

import itertools
import time
import zlib
from contextlib import closing

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from experts import BalancedRemoteExpert
from experts.errors import NeedsRandomness
from experts.server.compute.device import Generators, RandomStream
from experts.server.options import ServerOptions
from experts.server.server import Server
from experts.wire import frames, messages
from experts.wire.frames import Frame, Op
from experts.wire.tcp import Channel, dial
from tests.helpers import assert_same, output_and_grad
from tests.modules import DIM, Ffn, seeded

X = seeded(torch.randn, 6, DIM)
STREAM = frames.to_bytes(torch.Generator().manual_seed(7).get_state())
SESSIONS = itertools.count()


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.rand_like(x)


class Recomputed(nn.Dropout):
    def forward(self, x):
        return checkpoint(lambda x: nn.Dropout.forward(self, x).square(), x, use_reentrant=False)


def with_frozen_statistics():
    module = Ffn().append(nn.BatchNorm1d(DIM).eval())
    return module.append(nn.Sequential(nn.BatchNorm1d(DIM)))


def serve(dht, modules):
    return Server(dht, lambda: (modules, ""), ServerOptions(device="cpu", threads=1))


@pytest.fixture(scope="module")
def server(dht):
    modules = {"drop.0": nn.Dropout(0.5), "drop.1": nn.Dropout(0.5), "ffn.0": seeded(Ffn), "noise.0": Noisy()}
    with serve(dht, modules) as server:
        yield server


def ask(server, op, parts, tensors=(), **header):
    """`parts` maps each name to the other keys of its part."""
    records = {record.uid: record for record in server.records()}
    named = [{"uid": uid, "identity": records[uid].identity, **own} for uid, own in parts.items()]
    header |= {"server": server.options.id, "client": "test", "parts": named}
    with closing(Channel(dial(records["ffn.0"].address, time.monotonic() + 5))) as channel:
        channel.send(frames.encode(Frame(op, 1, header, tensors)))
        reply = channel.receive_body(channel.receive_head())
    if reply.op is Op.ERROR:
        raise messages.read_error(reply.header)
    return reply


def forward(server, parts, *args, **header):
    tree, tensors = messages.flatten((args, {}))
    reply = ask(
        server, Op.FORWARD, parts, tensors, inputs=tree, mode=[True, False, None], wanted=[], **header
    )
    return reply.tensors[0], reply.header["random_state"]


def step(server, uid, autocast=None, **header):
    header |= {
        "session": next(SESSIONS),
        "rows": 1,
        "first": 0,
        "starts": [0],
        "mode": [False, False, autocast],
    }
    reply = ask(server, Op.STEP, {uid: {}}, [X[None], torch.arange(len(X))[None]], join="chain", **header)
    return reply.tensors[0][0], reply.header["random_state"]


def locally(function):
    """Its result on the stream, and where that then stands."""
    return seeded(lambda: (function(), frames.to_bytes(torch.get_rng_state())), seed=7)


def assert_same_draws(actual, expected):
    assert_same(actual[0], expected[0])
    assert actual[1] == expected[1]


def test_a_chain_draws_what_local_modules_would(server):
    parts, drop = {"drop.0": {}, "ffn.0": {}, "drop.1": {}}, nn.Dropout(0.5)
    local = nn.Sequential(drop, seeded(Ffn), drop)
    assert_same_draws(forward(server, parts, X, join="chain", random_state=STREAM), locally(lambda: local(X)))
    with pytest.raises(NeedsRandomness):
        forward(server, parts, X, join="chain")


def test_a_parts_own_mode_overrides_the_calls(server):
    parts = {"drop.0": {"training": False}, "drop.1": {}}
    drawn = forward(server, parts, X, join="chain", random_state=STREAM)
    assert_same_draws(drawn, locally(lambda: nn.Dropout(0.5)(X)))
    assert_same_draws(forward(server, {"drop.0": {"training": False}}, X, random_state=STREAM), (X, None))


def test_each_expert_of_a_mix_has_its_own_seed_from_one_draw(server):
    base, after = locally(lambda: int(torch.randint(2**62, ())))
    parts = {"drop.1": {"rows": 3}, "drop.0": {"rows": 3}}
    masked = [
        seeded(nn.Dropout(0.5), rows, seed=base + zlib.crc32(uid.encode()))
        for uid, rows in zip(parts, X.split(3), strict=True)
    ]
    args = (X, torch.ones(6), torch.arange(6))
    assert_same_draws(
        forward(server, parts, *args, join="mix", random_state=STREAM), (torch.cat(masked), after)
    )
    assert forward(server, {"ffn.0": {"rows": 6}}, *args, join="mix", random_state=STREAM)[1] is None
    with pytest.raises(NeedsRandomness):
        forward(server, parts, *args, join="mix")


def test_on_an_accelerator_only_the_parts_that_draw_move_the_stream():
    class Simulated(Generators):
        own = torch.Generator()

        def seed_accelerator(self, seed):
            self.own.manual_seed(seed)

        def states(self):
            return super().states()[0], frames.to_bytes(self.own.get_state())

    def request(state, *parts):
        stream = RandomStream(generators, state, mixed=False)
        return [stream.run("m.0", part) for part in parts], stream.state()

    def draws():
        return torch.rand((), generator=generators.own).item()

    generators = Simulated(torch.device("cpu"))
    generators.on_cpu = False
    (first, _, second), end = request(STREAM, draws, list, draws)
    alone, middle = request(STREAM, draws)
    assert alone == [first] != [second]
    assert request(middle, list) == ([[]], None)
    assert request(middle, draws) == ([second], end)


def test_a_step_follows_autocast_and_the_callers_stream(server):
    assert step(server, "ffn.0", "bfloat16")[0].dtype is torch.bfloat16
    assert_same_draws(step(server, "drop.0", random_state=STREAM), (X, None))
    assert_same_draws(step(server, "noise.0", random_state=STREAM), locally(lambda: Noisy()(X)))
    with pytest.raises(NeedsRandomness):
        step(server, "noise.0")


def test_info_says_whether_the_schema_came_from_examples(server):
    forward(server, {"drop.0": {"training": False}}, X)
    assert [ask(server, Op.INFO, {uid: {}}).header["examples"] for uid in ("ffn.0", "drop.0")] == [
        True,
        False,
    ]


def test_submodules_that_the_factory_left_in_eval_mode_stay_so(dht):
    hosted, expected = seeded(with_frozen_statistics), seeded(with_frozen_statistics)(X)
    for index in range(2):  # the second server finds the module as the first one's last client left it
        with (
            serve(dht, {f"frozen.{index}": hosted}),
            BalancedRemoteExpert(dht=dht, uid_prefix="frozen.", index=index) as expert,
        ):
            assert_same(expert(X), expected)
            assert_same(expert.eval()(X), seeded(with_frozen_statistics).eval()(X))


def test_train_switches_those_submodules_too_and_only_for_its_own_client(dht):
    initial, trained = seeded(with_frozen_statistics), seeded(with_frozen_statistics).train()
    with (
        serve(dht, {"thawed.0": seeded(with_frozen_statistics)}),
        BalancedRemoteExpert(dht=dht, uid_prefix="thawed.") as first,
        BalancedRemoteExpert(dht=dht, uid_prefix="thawed.") as second,
    ):
        assert_same(first.train()(X), trained(X))
        assert_same(second(X), initial(X))
        assert_same(first(X), trained(X))


def test_a_module_that_came_in_eval_mode_follows_the_caller_wholly(dht):
    hosted, local = seeded(with_frozen_statistics).eval(), seeded(with_frozen_statistics).train()
    with serve(dht, {"whole.0": hosted}), BalancedRemoteExpert(dht=dht, uid_prefix="whole.") as expert:
        assert_same(expert(X), local(X))


def test_a_backward_recomputes_in_the_mode_of_its_forward(dht):
    with (
        serve(dht, {"again.0": Recomputed(0.5)}),
        BalancedRemoteExpert(dht=dht, uid_prefix="again.") as expert,
        BalancedRemoteExpert(dht=dht, uid_prefix="again.").eval() as other,
    ):
        assert_same(output_and_grad(expert, X, between=lambda: other(X)), output_and_grad(Recomputed(0.5), X))
