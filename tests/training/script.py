"""A trainer as its own process: `python -m tests.training.script PEERS PREFIX FOLDER ACTION`."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from experts import BalancedRemoteExpert, ExpertsError, RemoteOptimizer, connect
from experts.client.training.transport import Transport
from experts.wire.frames import Op
from tests.training.jobs import EXPERT, LR, around, assert_alike, batch, remote_job, train


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def resumable(expert, folder):
    """Saves at step 100. The first run dies at step 140, between a backward and its commit."""
    model, optimizer = remote_job(expert(0))
    if (file := folder / "saved.pt").exists():
        saved = torch.load(file, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        train(model, optimizer, range(100, 200))
        torch.save(model.state_dict(), folder / "final.pt")
        optimizer.close()
        return
    train(model, optimizer, range(100))
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
    train(model, optimizer, range(100, 140))
    model(batch(140)[0]).sum().backward()
    die()


def die_in_commits(dht, stages):
    """For each stage a job trains two experts for two steps, and stops there in its third commit."""
    ask, jobs = Transport.ask, []
    stopped = threading.Barrier(len(stages), die, timeout=60)
    for stage in stages:
        experts = [BalancedRemoteExpert(dht=dht, uid_prefix=f"{stage}.", index=index) for index in (0, 1)]
        model = nn.Sequential(*experts)
        jobs.append((model, RemoteOptimizer(model, job=stage)))
        train(*jobs[-1], range(2))

    def ask_then_stop(self, op, common, orders, *rest):
        if not any(uid.startswith(f"{op.name}.") for uid, _ in orders):
            return ask(self, op, common, orders, *rest)
        # Only one replica of one expert hears of the APPLY.
        ask(self, op, common, dict([min(orders.items())]) if op is Op.APPLY else orders)
        stopped.wait()

    Transport.ask = ask_then_stop
    with ThreadPoolExecutor(len(jobs)) as threads:
        list(threads.map(lambda job: train(*job, [2]), jobs))


def linger(expert):
    """Trains a step, and lives on."""
    train(expert, torch.optim.AdamW(expert.parameters(), LR), [0])
    print("trained", flush=True)
    sys.stdin.read()


def load_on_every_rank(expert, rank):
    """One expert is this rank's own, and both load and reset another."""
    own, shared = expert(1 + rank), expert(3)
    scaled = [{key: value * factor for key, value in EXPERT.state_dict().items()} for factor in (2, 3, 4)]
    for module, weights in [(own, scaled[rank]), (shared, scaled[2])]:
        module.load_state_dict(weights)
        assert_alike(dict(module.state_dict()), weights)
    with pytest.raises(ExpertsError, match=r"rank 0 is training ddp\.1 .* rank 1 is training ddp\.2"):
        RemoteOptimizer(own)
    with RemoteOptimizer(shared):
        with pytest.raises(ExpertsError, match=r"different weights into ddp\.3"):
            shared.load_state_dict(scaled[rank])
        shared.load_state_dict(scaled[0])
        assert_alike(dict(shared.state_dict()), scaled[0])
        dist.barrier()
        shared.reset_parameters()
        assert_alike(shared, EXPERT)
        shared.load_state_dict(scaled[0])
    shared.reset_parameters()  # each by itself, at the same moment
    dist.barrier()
    assert_alike(shared, EXPERT)


def data_parallel(expert, folder):
    """Each rank takes its half of the batch. Rank 1 kills a server between a backward and its commit."""
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    load_on_every_rank(expert, rank)
    remote = expert(0)
    model = around(remote)
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = RemoteOptimizer(wrapped, local=torch.optim.AdamW(wrapped.parameters(), lr=LR))
    norms = []
    for step in range(10):
        x, target = (tensor.chunk(2)[rank] for tensor in batch(step))
        optimizer.zero_grad()
        before = {stats.id: stats.calls for stats in remote.expert_balancer.stats()}
        (wrapped(x) - target).square().mean().backward()
        if (step, rank) == (5, 1):
            holder = next(s.id for s in remote.expert_balancer.stats() if s.calls > before.get(s.id, 0))
            os.kill(int(os.environ[f"PID_{holder}"]), signal.SIGKILL)
        norms.append(optimizer.clip_grad_norm_(0.2))
        optimizer.step()
    torch.save((dict(model.state_dict()), norms), folder / f"rank{rank}.pt")
    optimizer.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    peers, prefix, folder, action = sys.argv[1:]
    torch.set_num_threads(1)
    dht = connect(peers)

    def expert(index):
        return BalancedRemoteExpert(dht=dht, uid_prefix=prefix, index=index)

    if action == "die_in_commits":
        die_in_commits(dht, prefix.split(","))
    elif action == "linger":
        linger(expert(int(folder)))
    else:
        {"resumable": resumable, "data_parallel": data_parallel}[action](expert, Path(folder))
