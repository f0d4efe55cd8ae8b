"""Low-rank terms that the client holds reach frozen experts in every kind of call."""

import copy
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from experts import RemoteSequential
from experts.client.call.adapters import adapters_by_row, states_now
from experts.client.pool.adapter import CarriedAdapter, LowRank
from experts.errors import RemoteExpertError, UsageError
from experts.models.blocks.loading import BlockLoader, CheckpointBlocks
from experts.models.storage.checkpoint import Checkpoint
from experts.moe.experts import RemoteExperts
from experts.packed import quantize, unpacked
from experts.server.compute.adapters import HostedAdapter
from experts.server.compute.device import Clock, Generators
from experts.server.compute.low_rank import Term
from experts.server.compute.pauses import Pauses
from tests.helpers import (
    eventually,
    experts_of,
    holdings,
    remote,
    replicas_of,
    serving,
    swarm_in_this_process,
)
from tests.models import tiny
from tests.modules import Mixture, Paced, seeded

DIM, RANK = 64, 3


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(DIM, DIM).double()

    def forward(self, x):
        return x + self.up(x).tanh()

    def example_inputs(self, rows):
        return (torch.ones(rows, 2, DIM).double(),)


class Summing(Mlp):
    """Each token also sees the sum of those before it, which a session caches."""

    token_bytes = 8 * DIM

    def forward(self, x):
        return super().forward(x).cumsum(1).tanh()

    def forward_cached(self, x, step):
        sums = step.extend(id(self), Mlp.forward(self, x)).cumsum(1)
        return sums.gather(1, step.slots.clamp(min=0)[..., None].expand_as(x)).tanh()


class Checkpointed(Mlp):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64) / 4


def modules(kind, count):
    return [seeded(kind, seed=seed) for seed in range(count)]


CHOSEN = torch.tensor([[0, 1], [1, 2], [2, 0], [0, 2]] * 2)
# Each kind's local experts, what joins them, its client, and a call's arguments.
KINDS = {
    "expert": (modules(Checkpointed, 1), nn.Sequential, lambda s: remote(s, "expert."), [draw(8, DIM)]),
    "mixture": (
        modules(Mlp, 4),
        lambda *experts: Mixture(experts),
        lambda s: RemoteExperts(dht=s.dht, uid_prefix="mixture.", num_experts=4),
        [draw(8, DIM), CHOSEN, draw(8, 2).softmax(1)],
    ),
    "chain": (
        modules(Summing, 3),
        nn.Sequential,
        lambda s: RemoteSequential({"n_layer": 3}, s.dht, "chain", micro_batches=2),
        [draw(4, 3, DIM)],
    ),
}
EXPERTS = {f"{kind}.{at}": one for kind, (experts, *_) in KINDS.items() for at, one in enumerate(experts)}


class Lora(nn.Module):
    """One stack of terms for all of a kind's experts."""

    def __init__(self, count, seed=0, dropout=0.0):
        super().__init__()
        self.a, self.b, self.bias = (
            nn.Parameter(draw(count, *shape, seed=seed + at))
            for at, shape in enumerate([(RANK, DIM), (DIM, RANK), (DIM,)])
        )
        self.dropout, self.on = dropout, True

    def terms(self):
        return [LowRank("up.weight", self.a, self.b, 0.5, self.dropout, self.bias)] * self.on

    def add(self, at, module, args, y):
        x = functional.dropout(args[0], self.dropout)
        return y + self.on * 0.5 * (x @ self.a[at].T @ self.b[at].T + self.bias[at])


def pair(swarm, kind, **options):
    """The local model and the remote one, each with its own copy of one adapter."""
    experts, join, connect, _ = KINDS[kind]
    experts, client = copy.deepcopy(experts), connect(swarm)
    ours, theirs = (Lora(len(experts), **options) for _ in range(2))
    adapter = CarriedAdapter(theirs.terms)
    for at, (local, expert) in enumerate(zip(experts, experts_of(client), strict=True)):
        local.up.register_forward_hook(lambda *call, at=at: ours.add(at, *call))
        expert._pool.adapter, expert._pool.adapter_index = adapter, at
        eventually(lambda expert=expert: serving(expert))
    return (join(*experts).requires_grad_(False), ours), (client, theirs)


def train(model, lora, args, steps=2, between=lambda: None):
    optimizer = torch.optim.SGD(lora.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(*args).square().mean()
        between()
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        return [model(*args), *lora.parameters()]


def sent_bytes(client):
    return sum(one.sent_bytes for one in {r.id: r.tally.server for r in replicas_of(client)}.values())


@pytest.fixture(scope="module")
def swarm():
    with swarm_in_this_process(EXPERTS) as swarm:
        yield swarm


@pytest.mark.parametrize("kind", KINDS)
def test_clients_train_their_own_adapters_at_once_and_leave_the_experts_alone(swarm, kind):
    args, pairs = KINDS[kind][3], [pair(swarm, kind, seed=10 * seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as threads:
        found = list(threads.map(lambda one: train(*one[1], args), pairs))
    assert_close(found, [train(*local, args) for local, _ in pairs], rtol=0, atol=1e-12)
    (local, ours), (client, theirs) = pairs[0]
    ours.on = theirs.on = False
    assert_close(client(*args), local(*args), rtol=0, atol=1e-12)


@pytest.mark.parametrize("kind", ["expert", "chain"])
def test_dropout_draws_the_local_masks(swarm, kind):
    found = []
    for model, lora in pair(swarm, kind, dropout=0.3):
        torch.manual_seed(0)
        y = model(*KINDS[kind][3])
        found.append([y, *torch.autograd.grad(y.square().sum(), list(lora.parameters()))])
    assert_close(*found, rtol=0, atol=1e-12)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradients_pass_a_checkpoint(swarm, kind, reentrant):
    found, (x, *rest) = [], KINDS[kind][3]
    for model, lora in pair(swarm, kind):
        own = x.clone().requires_grad_()
        lora.a.requires_grad_(False)
        checkpoint(model, own, *rest, use_reentrant=reentrant).square().sum().backward()
        found.append([own.grad, lora.b.grad, *torch.autograd.grad(model(own, *rest).sum(), [lora.bias])])
    assert_close(*found, rtol=0, atol=1e-12)


@pytest.mark.parametrize(("kind", "used"), [("mixture", 3), ("chain", 3)])
def test_a_version_travels_once_and_replaces_the_last(swarm, kind, used):
    _, (client, lora) = pair(swarm, kind)
    args, costs, kept = KINDS[kind][3], [], []
    for change in (1, 0, 1):
        lora.b.data += change
        before = sent_bytes(client)
        client(*args).sum().backward()
        costs.append(sent_bytes(client) - before)
        kept.append(holdings(client, "carried_bytes"))
    nbytes = used * sum(one[0].nbytes for one in lora.parameters())
    assert [cost - costs[1] for cost in costs] == [nbytes, 0, nbytes]
    assert kept[0] == kept[2]


def test_nothing_changes_on_servers_that_keep_no_graph_and_no_adapter():
    with swarm_in_this_process(EXPERTS, carried_bytes=0, graph_bytes=0) as swarm:
        for kind, (*_, args) in KINDS.items():
            local, client = pair(swarm, kind)
            assert_close(train(*client, args), train(*local, args), rtol=0, atol=1e-12)
        with client[0].inference_session() as session:
            stepped = torch.cat([session.step(token) for token in args[0].split(1, 1)], 1)
        assert_close(stepped, local[0](*args), rtol=0, atol=1e-12)
        assert set(holdings(client[0], "carried_bytes").values()) == {0}


def test_an_adapters_names_count_against_the_budget(swarm):
    _, (client, _) = pair(swarm, "expert")
    state, _ = client._pool.adapter.now()
    state.version.line = "x" * 1_000_000
    before = sum(holdings(client, "carried_bytes").values())
    client(*KINDS["expert"][3])
    assert sum(holdings(client, "carried_bytes").values()) - before > 1_000_000


def test_blocks_whose_activations_would_not_fit_keep_only_their_inputs():
    blocks, x = {uid: one for uid, one in EXPERTS.items() if "chain" in uid}, draw(2, 100, DIM)
    with swarm_in_this_process(blocks, graph_bytes=6 * x.nbytes) as swarm:
        found = []
        for model, lora in pair(swarm, "chain", dropout=0.3):
            model.micro_batches = 1
            torch.manual_seed(0)
            y = model(x)
            held = found and list(holdings(model, "graphs").values())
            found.append([y, *torch.autograd.grad(y.square().sum(), list(lora.parameters()))])
        assert held == [1]
        assert_close(*found, rtol=0, atol=1e-10)


def test_a_rebuilt_session_and_a_replay_have_the_adapters_of_their_time():
    blocks, x = {uid: one for uid, one in EXPERTS.items() if "chain" in uid}, draw(3, 4, DIM)
    with swarm_in_this_process() as swarm:
        first, found = swarm.add_server(blocks), []
        for is_lost in (False, True):
            _, (client, lora) = pair(swarm, "chain")
            stages, loss = client.stages(), client(x).sum()
            stages.arrange([-1] * 3)
            stages.step(x[:, :2], torch.arange(2).expand(3, 2))
            lora.b.data += 1
            stages.step(x[:1, 2:3], torch.tensor([[2]]))
            lora.on = False
            stages.step(x[1:, 2:3], torch.tensor([[2], [2]]), 1)
            lora.on = True
            if is_lost:
                first.close()
                for uid, block in blocks.items():
                    swarm.add_server({uid: block})
            loss.backward()
            found.append([stages.step(x[:, 3:], torch.full((3, 1), 3)), lora.a.grad])
        assert len(stages.route) == 3
        assert_close(*found, rtol=0, atol=1e-12)


class Watched(Paced):
    """It draws in training, and its backward needs the adapter and the mode again."""

    on_training = staticmethod(lambda: None)
    identity_ignores = (*Paced.identity_ignores, "on_training")

    def forward(self, x):
        return checkpoint(self._forward, x, use_reentrant=False)

    def _forward(self, x):
        if len(x) > 1:
            Watched.on_training()
        return functional.dropout(super().forward(x), 0.2, self.training).tanh()


def test_a_chat_goes_on_within_another_clients_forward_and_backward(monkeypatch):
    blocks, x = [Watched(one, 500) for one in modules(Mlp, 4)], draw(16, 2, DIM)
    with swarm_in_this_process() as swarm, ThreadPoolExecutor(1) as thread:
        server = swarm.add_server({f"paced.{at}": block for at, block in enumerate(blocks)})
        tuned, plain = (RemoteSequential({"n_layer": 4}, swarm.dht, "paced", micro_batches=1) for _ in "ab")
        lora, session = Lora(4), plain.inference_session()
        adapter = CarriedAdapter(lambda: [lora.terms()[0]._replace(weight="inner.up.weight")])
        for at, block in enumerate(experts_of(tuned)):
            block._pool.adapter, block._pool.adapter_index = adapter, at
        token, steps, answered = session.step(x[:1]), [], []

        def grads():
            torch.manual_seed(0)
            return torch.autograd.grad(tuned.train()(x).square().sum(), list(lora.parameters()))

        def chat():
            """A step comes within the first block of each pass, and must be answered by the last."""
            if len(answered) % 4 == 0:
                steps.append(thread.submit(session.step, x[:1]))
                eventually(server._worker.has_quick)
            elif len(answered) % 4 == 3:
                wait(steps, 15)
            answered.append(sum(step.done() for step in steps))

        alone = grads()
        monkeypatch.setattr(Watched, "on_training", staticmethod(chat))
        assert_close(grads(), alone, rtol=0, atol=0)
        assert_close([step.result() for step in steps], [token] * len(steps), rtol=0, atol=0)
        assert (answered[3], answered[7]) == (1, 2)


def test_the_calls_in_a_pause_get_no_cast_of_each_others():
    layer, waiting, found = nn.Linear(4, 4), [torch.bfloat16, torch.float16], []

    def run(dtype):
        with torch.autocast("cpu", dtype):
            return layer(torch.ones(1, 4))

    def run_quick():
        found.append(run(waiting.pop()))
        return 0.0

    worker, cpu = SimpleNamespace(has_quick=lambda: waiting, run_quick=run_quick), torch.device("cpu")
    pauses = Pauses(
        worker, [SimpleNamespace(generators=Generators(cpu), clock=Clock(cpu), mode=False, device=cpu)]
    )
    with torch.autocast("cpu", torch.bfloat16):
        pauses.after(layer, torch.ones(1, 4))
        assert torch.autograd.grad(layer(torch.ones(1, 4)).sum(), layer.weight)[0].eq(1).all()
    assert_close(found, [run(torch.float16), run(torch.bfloat16)], rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["qwen2_moe", "gpt2", "lfm2_moe"])
def test_the_rows_of_a_step_have_their_own_adapters_also_in_a_rebuild(tmp_path, kind):
    """Stacks and routers, transposed weights, and blocks with states, which take a pass for each adapter."""
    settings = {"layer_types": ["conv", "full_attention"]} if kind == "lfm2_moe" else {}
    tiny.model(kind, num_hidden_layers=2, **settings).save_pretrained(tmp_path)
    blocks = dict(CheckpointBlocks(BlockLoader(Checkpoint(str(tmp_path))), None, "block"))
    x, chosen = draw(4, 5, DIM).float(), [1, 0, 2, 1]
    with swarm_in_this_process(blocks) as swarm:
        chain, states = RemoteSequential({"n_layer": 2}, swarm.dht, "block"), [{}]
        for seed in (1, 2):
            for pool, block in zip(chain._pools, blocks.values(), strict=True):
                terms = [
                    LowRank(name, a.float(), b.float(), 0.5)
                    for name, w in block.named_parameters()
                    if w.ndim > 1 and "conv.conv" not in name
                    for a, b in [(draw(*w.shape[:-2], seed, w.shape[-1]), draw(*w.shape[:-1], seed))]
                ]
                pool.adapter = CarriedAdapter(lambda terms=terms: terms)
            states.append(states_now(chain._pools))

        def decode(rows):
            token = adapters_by_row.set([states[chosen[row]] for row in rows])
            with chain.inference_session() as session:
                found = [session.step(x[rows, :3]), session.step(x[rows, 3:4])]
                session._stages._stages[0].drop()
                found.append(session.step(x[rows, 4:]))
            adapters_by_row.reset(token)
            return torch.cat(found, 1)

        together = decode([0, 1, 2, 3])
        assert_close(together, torch.cat([decode([row]) for row in range(4)]), rtol=1e-4, atol=1e-4)
        assert_close(together[2:3], chain.eval()(x[2:3]), rtol=1e-4, atol=1e-4)


def test_what_cannot_be_adapted_is_named(swarm):
    client, x = remote(swarm, "expert."), draw(2, DIM)
    for weight, b, words in [("down.weight", DIM, "down.weight"), ("up.weight", 5, r"\[5, 3\] @ \[3, 64\]")]:
        term = LowRank(weight, draw(RANK, DIM), draw(b, RANK), 1.0)
        client._pool.adapter = CarriedAdapter(lambda term=term: [term])
        with pytest.raises(RemoteExpertError, match=words):
            client(x)
    swarm.add_server({"trained.0": Mlp()}, train="async")
    trained = remote(swarm, "trained.")
    trained._pool.adapter = client._pool.adapter
    with pytest.raises(UsageError, match=r"trained\.0 is served with --train async"):
        trained(x)


ENDS = torch.tensor([3, 3, 8], dtype=torch.int32)
USES = {
    "linear": (2, lambda x, w: functional.linear(x, w, x[0])),
    "conv1d": (2, lambda x, w: torch.addmm(x[0], x, w)),
    "transposed": (2, lambda x, w: x @ w.T + functional.linear(x, w.t())),
    "embedding": (2, lambda x, w: functional.embedding(torch.arange(8), w) * x),
    "any other": (2, lambda x, w: x * w.exp()[: len(x)]),
    "one by one": (3, lambda x, w: functional.linear(x, w[torch.tensor(1)]) + x @ w[2]),
    "batched": (3, lambda x, w: torch.bmm(w[torch.arange(8) % 3], x[..., None])),
    "grouped": (3, lambda x, w: torch._grouped_mm(x, w.transpose(-2, -1), offs=ENDS)),
    "grouped, transposed": (3, lambda x, w: torch._grouped_mm(x, w, offs=ENDS)),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("packed", [False, True])
def test_an_adapted_weight_acts_as_the_sum(use, packed):
    ndim, function = USES[use]
    lead, module = (3,) * (ndim - 2), nn.Module()
    weight = draw(*lead, DIM, DIM).float()
    module.weight = nn.Parameter(quantize(weight, "int4") if packed else weight, False)
    leaves = [draw(*s).float().requires_grad_() for s in [(8, DIM), (*lead, RANK, DIM), (*lead, DIM, RANK)]]
    x, a, b = leaves
    adapter, before = HostedAdapter(module, [{"weight": [Term(a, b, 0.5, 0.0, None)]}]), module.weight
    found = [adapter.run(lambda: function(x, module.weight)), function(x, unpacked(before) + 0.5 * b @ a)]
    found = [
        [y, *torch.autograd.grad(y.square().sum(), leaves[: 2 if use == "embedding" else 3])] for y in found
    ]
    assert_close(*found, rtol=1e-4, atol=1e-4)
    assert module.weight is before
