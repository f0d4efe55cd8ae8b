"""One of two ranks: `python -m tests.handles.rank PEERS FOLDER RANK`. PID_{id} is each server's pid."""

import os
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import default_collate

from experts import ExpertsError, connect
from tests.handles.network import local_network, remote_network, with_a_kill
from tests.handles.scripts import TRAINING, data_parallel, data_parallel_with_extras


def check_refusals(model):
    """Each of these would leave the ranks waiting for each other."""
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    optimizer, batch = torch.optim.Adam(model.parameters()), default_collate(TRAINING[:2])
    with wrapped.no_sync():
        wrapped(**batch)["loss"].backward()
    for attempt in (optimizer.step, model.block.up.weight.grad.norm):
        with pytest.raises(ExpertsError, match="no_sync"):
            attempt()
    wrapped(**batch)["loss"].backward()
    optimizer.step()
    with pytest.raises(ExpertsError, match="only its 2-norm"):
        model.block.up.weight.grad.max()
    dist.barrier()


if __name__ == "__main__":
    peers, folder, rank = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    build = partial(remote_network, dht := connect(peers), "data_parallel")
    if rank == 1:
        build = with_a_kill(build, lambda server: os.kill(int(os.environ[f"PID_{server}"]), signal.SIGKILL))
    builds = {"local": [local_network] * 2, "remote": [build, partial(remote_network, dht, "extras")]}
    for name, (first, second) in builds.items():
        results = data_parallel(first, folder / name), data_parallel_with_extras(second, folder / name)
        torch.save(results, folder / name / f"rank{rank}.pt")
    check_refusals(remote_network(dht, "refusals"))
    dist.destroy_process_group()
