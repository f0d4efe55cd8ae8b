"""The main program of a `local_swarm` server. Arguments: two descriptors from its owner, and its pid."""

import logging
import os
import pickle
import signal
import sys
import time
import traceback

_CHECK_S = 0.05  # how soon SIGTERM is acted on


def main(orders_fd: int, news_fd: int, owner_pid: int) -> None:
    logging.basicConfig(format="%(name)s: %(message)s")
    # Both pickles come from the process that started us, never from a peer.
    with open(orders_fd, "rb") as orders:
        sys.path[:] = pickle.load(orders)
        job = orders.read()
    from experts.owner import watch_owner  # which only the owner's path may lead to

    watch_owner(owner_pid, lambda: os._exit(1))
    try:
        _serve(job, news_fd)
    except Exception as error:
        known = type(error).__module__.startswith("experts.")
        os.write(news_fd, (str(error) if known else traceback.format_exc()).encode()[-8000:])
        sys.exit(1)


def _serve(job: bytes, news_fd: int) -> None:
    from experts.importing import importing

    with importing():
        from experts.server.server import Server
        from experts.swarm.node.dht import start_node

        peers, namespace, options, pickled_modules = pickle.loads(job)
    dht = start_node(peers, namespace=namespace)
    try:
        with Server(dht, lambda: (pickle.loads(pickled_modules), ""), options) as server:
            server.freeze_garbage_collection()
            stop: list[int] = []
            signal.signal(signal.SIGTERM, lambda number, frame: stop.append(number))
            os.write(news_fd, b"\0")
            while not stop:
                server.check()
                time.sleep(_CHECK_S)
    finally:
        dht.shutdown()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
