"""`RemoteMoE` gives a plain local MoE's numbers."""

import copy
import threading

import psutil
import pytest
import torch
from torch import nn

from experts import NoReplicaError, RemoteExpertError, RemoteMoE, RemoteOptimizer, local_swarm
from tests.helpers import client_metric, eventually, held_graphs, serving, swarm_in_this_process
from tests.modules import DIM, Ffn, Paced, seeded
from tests.moe.reference import LocalMoE
from tests.training.jobs import LR, assert_alike

COUNT = 6
EXPERTS = [seeded(Ffn, seed=index).double() for index in range(COUNT)]
X = torch.randn(4, 10, DIM, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def named(prefix, experts, indices=range(COUNT)):
    return {f"{prefix}{index}": experts[index] for index in indices}


def layers(swarm, prefix="moe.", top_k=2, replicas=1, **options):
    local = seeded(LocalMoE, copy.deepcopy(EXPERTS), DIM, top_k).double()
    moe = RemoteMoE(
        dht=swarm.dht, uid_prefix=prefix, in_features=DIM, num_experts=COUNT, top_k=top_k, **options
    )
    if "router" not in options:
        moe.double().router.load_state_dict(local.router.state_dict())
    eventually(lambda: len(serving(moe.experts[0])) >= replicas)
    return moe, local


def results(layer, x=X, **kwargs):
    layer.zero_grad()
    x = x.clone().requires_grad_()
    y = layer(x, **kwargs)
    (y.square().sum() + layer.aux_loss).backward()
    return y, layer.aux_loss, x.grad, layer.router.weight.grad


@pytest.fixture(scope="module")
def swarm():
    """Two servers with half of the experts each, and a third with all but the last of "gap."."""
    with local_swarm({}, replicas=0) as swarm:
        for indices, rate in [(range(3), 4000), (range(3, COUNT), 4000), (range(COUNT), 8000)]:
            experts = named("moe.", EXPERTS, indices)
            experts |= named("paced.", [Paced(expert, rate) for expert in EXPERTS], indices)
            experts |= {f"many.{index}": nn.Tanh() for index in range(768) if index % COUNT in indices}
            swarm.add_server(
                experts | named("gap.", EXPERTS, range(5) if len(indices) > 3 else ()), wait=False
            )
        for server in swarm.servers:
            server.wait_ready()
        yield swarm


@pytest.mark.parametrize("top_k", [1, 2, COUNT])
@pytest.mark.parametrize(
    "x", [X, X[0, :1], X[0, 0]], ids=["a batch", "experts with no token", "a bare token"]
)
def test_outputs_losses_and_gradients_are_the_local_ones(swarm, top_k, x):
    moe, local = layers(swarm, top_k=top_k)
    assert_alike(results(moe, x), results(local, x))
    eventually(lambda: not any(held_graphs(moe.experts[0]).values()))


def test_an_empty_batch_gives_an_empty_output_and_zero_gradients(swarm):
    y, aux_loss, x_grad, router_grad = results(layers(swarm)[0], X[:, :0])
    assert (y.shape, x_grad.shape, aux_loss.item()) == ((4, 0, DIM), (4, 0, DIM), 0)
    assert not router_grad.any()


def test_padding_gives_zeros_and_takes_no_part_in_the_losses(swarm):
    moe, local = layers(swarm)
    mask = torch.arange(10) < torch.tensor([10, 3, 0, 7])[:, None]
    y, aux_loss, x_grad, router_grad = results(
        moe, X.masked_fill(~mask[..., None], torch.nan), mask=mask.long()
    )
    assert_alike((y[mask], aux_loss, x_grad[mask], router_grad), results(local, X[mask]))
    assert not y[~mask].any()


def test_a_router_of_the_users_own_may_make_the_choices(swarm):
    class ByPosition(nn.Module):
        def forward(self, tokens):
            return torch.arange(len(tokens))[:, None] % COUNT, torch.ones(len(tokens), 1)

    moe, _ = layers(swarm, router=ByPosition())
    assert_alike(moe(X[0]), torch.stack([EXPERTS[at % COUNT](token) for at, token in enumerate(X[0])]))


def test_each_server_gets_one_request_with_each_token_once(swarm):
    def counts(name, **labels):
        return torch.tensor([client_metric(name, server=server.id, **labels) for server in swarm.servers])

    moe, _ = layers(swarm, top_k=COUNT, replicas=2)
    moe(X)
    requests, sent = counts("requests_total", op="forward"), counts("tensor_bytes_total", direction="sent")
    moe(X)
    assert (counts("requests_total", op="forward") - requests).max() == 1
    choices_bytes = 40 * COUNT * 16  # an index and a gate for each
    assert (counts("tensor_bytes_total", direction="sent") - sent).max() <= X.nbytes + choices_bytes


def test_tokens_follow_the_capacity_of_devices_that_experts_share(swarm):
    moe, local = layers(swarm, "paced.", replicas=2)
    x = torch.randn(800, DIM, dtype=torch.float64)
    for _ in range(6):
        assert_alike(moe(x), local(x))
    stats = [one for expert in moe.experts for one in expert.expert_balancer.stats()]
    rows = [sum(one.rows for one in stats if one.id == server.id) / 9600 for server in swarm.servers]
    assert rows == pytest.approx([0.25, 0.25, 0.5], abs=0.06)


def test_a_missing_pool_is_waited_for_and_named(swarm):
    with pytest.raises(NoReplicaError, match=r"no replica of gap\.5"):
        layers(swarm, "gap.", wait_timeout=0.3)[0](X)


def test_a_missing_pool_may_be_skipped_and_is_counted(swarm):
    moe, local = layers(swarm, "gap.", on_missing="skip")
    assert_alike(results(moe), results(local, missing=[5]))
    assert moe.skipped == {5: int((local.router(X).topk(2).indices == 5).sum())}


def test_a_token_with_no_expert_gives_zeros_however_large_it_is(swarm):
    x = torch.full((2, DIM), 6e4, dtype=torch.float16)
    assert not layers(swarm)[0].experts(x, torch.full((2, 1), -1), torch.ones(2, 1)).any()


def test_a_replay_that_cannot_start_leaves_nothing_booked(swarm):
    moe, _ = layers(swarm)
    x = X[0].clone().requires_grad_().clone()
    y = moe.experts(x, torch.arange(10)[:, None] % COUNT, torch.ones(10, 1)).sum()
    y.backward(retain_graph=True)
    x.detach().add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        y.backward()
    assert not any(expert._pool.membership.in_flight for expert in moe.experts)


def test_mistakes_are_named_with_their_values(swarm):
    moe, _ = layers(swarm)
    with pytest.raises(ValueError, match=r"\[\.\.\., 16\], not \[4, 10, 3\]"):
        moe(X[..., :3])
    with pytest.raises(ValueError, match="chose expert 9, but there are 6"):
        moe.experts(X[0], torch.full((10, 1), 9), torch.ones(10, 1))
    with pytest.raises(ValueError, match=r"top_k is 7.* 6"):
        layers(swarm, top_k=7)
    with pytest.raises(RemoteExpertError, match=r"moe\.\d.*dtype"):
        moe.float()(X.float())


def test_threads_and_connections_grow_with_servers_and_not_with_experts(swarm):
    def footprint():
        return threading.active_count() + len(psutil.Process().net_connections("tcp"))

    before = footprint()
    moe = RemoteMoE(dht=swarm.dht, uid_prefix="many.", in_features=DIM, num_experts=768, top_k=8).double()
    assert_alike(moe(X), X.tanh())
    assert footprint() - before <= 4 * len(swarm.servers)


def test_a_pool_that_dies_between_forward_and_backward_may_be_skipped(swarm):
    """Last of the tests that share this swarm: it ends the only server of "gap."."""
    skipping, _ = layers(swarm, "gap.", on_missing="skip")
    late = skipping(X.clone().requires_grad_()).sum()
    swarm.servers[2].kill()
    late.backward()
    assert not skipping(X).any()
    assert set(skipping.skipped) == set(range(COUNT))


def test_loaded_weights_train_as_the_local_ones_also_in_steps_in_which_some_get_no_token():
    def train(layer, optimizer):
        losses = []
        for step in range(12):
            optimizer.zero_grad()
            x = X[:, : 1 if step % 3 else 10] * (1 + step)
            loss = (layer(x) - x.sin()).square().mean() + layer.aux_loss
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    with swarm_in_this_process(*[named("moe.", EXPERTS)] * 2, train="sync", lr=LR) as swarm:
        moe, local = layers(swarm, replicas=2)
        local.experts = nn.ModuleList(reversed(local.experts))
        moe.load_state_dict(local.state_dict())  # before there is an optimizer
        optimizer = RemoteOptimizer(moe, local=torch.optim.AdamW(moe.parameters(), LR))
        assert_alike(train(moe, optimizer), train(local, torch.optim.AdamW(local.parameters(), LR)))
        assert_alike(moe, local)


def test_an_async_expert_beside_a_frozen_one_meets_its_tokens_as_one_batch():
    with swarm_in_this_process({"mixed.0": EXPERTS[0]}) as swarm:
        for _ in range(2):  # slow enough that a split would pay
            swarm.add_server({"mixed.1": Paced(EXPERTS[1], 1000)}, train="async")
        with RemoteMoE(dht=swarm.dht, uid_prefix="mixed.", in_features=DIM, num_experts=2) as moe:
            eventually(lambda: len(serving(moe.experts[1])) == 2)
            moe.double()(X.repeat(5, 1, 1))
            assert sorted(one.rows for one in serving(moe.experts[1])) == [0, 200]
