"""A user's script that owns DHTs, for tests to end in different ways."""

import asyncio
import multiprocessing
import signal
import sys
import time

import torch


def settings():
    return (
        torch.multiprocessing.get_sharing_strategy(),
        asyncio.get_event_loop_policy(),
        multiprocessing.get_start_method(allow_none=True),
        torch.get_rng_state().tolist(),
    )


def main(peer):
    before = settings()
    from experts.errors import SwarmError
    from experts.swarm.node.dht import start_node
    from experts.swarm.records import ReplicaRecord
    from experts.swarm.records.announce import Announcer
    from experts.swarm.records.discover import Directory
    from experts.swarm.upstream import DHT

    print("starting", flush=True)
    dht = start_node(peer, namespace="owned")
    announcer = Announcer(dht, lambda: [ReplicaRecord("ffn.0", "a", ("127.0.0.1", 4000), "x", 1, 1.0)])
    announcer.start()
    watch = Directory.of(dht).watch("ffn.0", lambda _: None, 30)
    assert settings() == before
    assert "scipy.optimize" not in sys.modules and sys.modules["scipy"].optimize.linprog
    plain = DHT(start=True, nat_port_map=False) if "plain" in sys.argv else dht
    Directory.of(plain).pools()

    def meddle(_):
        Directory.of(dht).watch("ffn.0", lambda _: print("called in a worker"), 30)
        Directory.of(dht).hurry()
        watch.close()
        announcer.close()
        dht.shutdown()
        try:
            Directory.of(dht).pools()
        except SwarmError:
            return
        raise AssertionError("a worker used its parent's DHT")

    if "workers" in sys.argv:
        options = {"num_workers": 1, "worker_init_fn": meddle, "multiprocessing_context": "fork"}
        batches = iter(torch.utils.data.DataLoader(range(100), **options))
        next(batches)

    def withdraw(*_):
        time.sleep(0.3)
        announcer.close()
        sys.exit(0)

    signal.signal(signal.SIGTERM, withdraw)
    print("ready", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except KeyboardInterrupt:
        sys.exit(130)
