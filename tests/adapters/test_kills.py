"""Servers keep nothing of an adapter's training, so losing them changes no number."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

from experts import local_swarm
from tests.adapters.swarms import WAYS, adapted, assert_close, local, parts, remote, save, train


def test_fifty_steps_give_the_local_adapter_while_servers_are_killed_and_once_all_of_them(tmp_path):
    folders = {kind: save(tmp_path / kind, kind) for kind, _ in WAYS}
    served = {uid: one for kind, split in WAYS for uid, one in parts(folders[kind], split).items()}
    with local_swarm(served, replicas=2) as swarm:
        models = [
            adapted(remote(swarm, folders[kind], split), target_modules="all-linear") for kind, split in WAYS
        ]

        def kill():
            next(server for server in swarm.servers if server.alive).kill()
            if not any(server.alive for server in swarm.servers):
                swarm.add_server(wait=False)

        # Each kill finds every model between a forward and its backward.
        together = Barrier(len(models), kill, timeout=120)
        with ThreadPoolExecutor(len(models)) as threads:
            runs = [
                threads.submit(train, model, 50, lambda step: step in (15, 35) and together.wait())
                for model in models
            ]
        assert [server.alive for server in swarm.servers] == [False, False, True]
    for (kind, _), run in zip(WAYS, runs, strict=True):
        assert_close(run.result(), train(adapted(local(folders[kind]), target_modules="all-linear"), 50))
