"""With servers in processes of their own, which have their own generators and can be killed."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch

from experts import local_swarm
from tests.adapters.swarms import IDS, WAYS, adapted, assert_close, local, parts, remote, save, train

ALL = {"target_modules": "all-linear"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: save(tmp_path_factory.mktemp(kind), kind) for kind in dict(WAYS)}


@pytest.fixture(scope="module")
def swarm(folders):
    served = {uid: one for kind, split in WAYS for uid, one in parts(folders[kind], split).items()}
    with local_swarm(served, replicas=2) as swarm:
        yield swarm


def test_dropout_draws_the_local_masks_and_only_in_training(swarm, folders):
    def behaviour(model):
        model = adapted(model, lora_dropout=0.3, init_lora_weights=False, **ALL)
        return [model.eval()(IDS).logits, model.train()(IDS).logits, train(model, 2)]

    found = behaviour(remote(swarm, folders["llama"], "blocks"))
    assert_close(found, behaviour(local(folders["llama"])))
    assert not torch.allclose(*found[:2])


def test_fifty_steps_give_the_local_adapter_while_servers_are_killed_and_once_all_of_them(swarm, folders):
    def kill():
        next(server for server in swarm.servers if server.alive).kill()
        if not any(server.alive for server in swarm.servers):
            swarm.add_server(wait=False)

    models = [adapted(remote(swarm, folders[kind], split), **ALL) for kind, split in WAYS]
    together = Barrier(len(models), kill, timeout=120)  # a kill finds each between a forward and its backward
    with ThreadPoolExecutor(len(models)) as threads:
        runs = [
            threads.submit(train, model, 50, lambda step: step in (15, 35) and together.wait())
            for model in models
        ]
    for (kind, _), run in zip(WAYS, runs, strict=True):
        assert_close(run.result(), train(adapted(local(folders[kind]), **ALL), 50))
    assert [server.alive for server in swarm.servers] == [False, False, True]
