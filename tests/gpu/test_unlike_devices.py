"""A pool of a CPU and a GPU. Without one, the second replica rounds otherwise and has another generator."""

import copy
from contextlib import ExitStack, contextmanager

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from experts import BalancedRemoteExpert, NoReplicaError
from experts.client.training import coordinator
from tests.helpers import eventually, output_and_grad, serve_here, serving
from tests.modules import Ffn, seeded
from tests.training.jobs import EXPERT, LR, assert_alike, batch, local_job, remote_job, train

X = batch(0)[0]


def round_up(tensor):
    tensor.detach().copy_(tensor.detach().nextafter(tensor.new_tensor(torch.inf)))


def unlike(dht, device, uid, module, **options):
    server = serve_here(dht, {uid: module}, device=device, **options)
    if device == "cpu":
        replica = server.replicas[uid]
        replica.generators.kind = "another kind"
        replica.module[0].register_forward_hook(lambda _, args, y: round_up(y))
        if replica.training:
            state, step = replica.training.train_state, replica.training.train_state.step
            state.step = lambda *args: step(*args) or round_up(state.parameters[0])
    return server


@contextmanager
def client(dht, uid, replicas, **options):
    with BalancedRemoteExpert(dht=dht, uid_prefix=uid[:-1], update_period=0.2, **options) as expert:
        eventually(lambda: len(serving(expert)) == replicas)
        yield expert


def fail_over(dht, device, uid, module, **options):
    """The forward runs on the CPU, and its backward is replayed on the other."""
    with ExitStack() as stack:
        first = stack.enter_context(serve_here(dht, {uid: module}))
        expert = stack.enter_context(client(dht, uid, 1, **options))

        def replace():
            stack.enter_context(unlike(dht, device, uid, module))
            eventually(lambda: len(serving(expert)) == 2)
            first.graphs.shed()
            first.close()

        return output_and_grad(expert, X, between=replace)


def test_a_replay_on_another_kind_of_device_agrees_to_rounding(dht, device):
    expected = output_and_grad(copy.deepcopy(EXPERT), X)
    assert_close(fail_over(dht, device, "unlike.0", EXPERT), expected, rtol=0, atol=1e-12)


def test_dropout_is_never_replayed_with_another_devices_masks(dht, device):
    with pytest.raises(NoReplicaError, match="drew random numbers on cpu"):
        fail_over(dht, device, "masks.0", seeded(Ffn, dropout=0.5).double(), wait_timeout=0.3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_dropout_only_on_the_kind_of_device_that_drew_it(dht, device, reentrant):
    uid, module = f"repeated{reentrant}.0", seeded(Ffn, dropout=0.5).double()

    def loss(layer, x):
        torch.manual_seed(0)
        return checkpoint(lambda x: layer(x).square().sum(), x, use_reentrant=reentrant)

    x, local = X.clone().requires_grad_(), X.clone().requires_grad_()
    loss(copy.deepcopy(module), local).backward()
    with serve_here(dht, {uid: module}) as first, client(dht, uid, 1, wait_timeout=0.3) as expert:
        kept, lost = loss(expert, x), loss(expert, x)
        with unlike(dht, device, uid, module):
            eventually(lambda: len(serving(expert)) == 2)
            kept.backward()
            assert_close(x.grad, local.grad)
            first.graphs.shed()
            first.close()
            with pytest.raises(NoReplicaError, match="drew random numbers on cpu"):
                lost.backward()
            loss(expert, x).backward()  # the same seed in a new forward is free to go anywhere


def test_sync_replicas_that_round_differently_follow_the_local_run_and_are_made_equal(
    dht, device, monkeypatch
):
    monkeypatch.setattr(coordinator, "_AUDIT_S", 0.0)
    monkeypatch.setattr(coordinator, "_AUDIT_EXPERT_S", 0.0)
    options = {"train": "sync", "lr": LR}
    with (
        serve_here(dht, {"drifting.0": EXPERT}, id="a", **options) as usual,
        unlike(dht, device, "drifting.0", EXPERT, id="b", **options) as other,
        client(dht, "drifting.0", 2) as expert,
    ):
        states, copies = [one.replicas["drifting.0"].training.train_state for one in (usual, other)], []
        restore = states[1].restore
        monkeypatch.setattr(states[1], "restore", lambda *state: copies.append(restore(*state)))
        (model, optimizer), local = remote_job(expert), local_job()
        assert_alike(train(model, optimizer, range(8)), train(*local, range(8)))
        assert_alike(model, local[0])
        # A GPU's steps may happen to give the same bits.
        eventually(lambda: copies or (device == "cuda" and states[0].checksum() == states[1].checksum()))
        eventually(lambda: len(serving(expert)) == 2)
        assert_alike(states[1].weights(), states[0].weights())
