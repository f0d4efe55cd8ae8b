"""The averaging helper's main program: a line of JSON in and one out, for each half of a round.

Arguments: the descriptor of the values, the server's pid and host, and addresses in the swarm.
"""

import json
import multiprocessing.util
import os
import shutil
import signal
import sys

from experts.owner import watch_owner


def main(values_fd: int, owner_pid: int, host: str, peers: list[str]) -> None:
    scratch = multiprocessing.util.get_temp_dir()  # made now, so that our forks share it

    def leave(*_: object) -> None:
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)  # the DHT and the averager follow by themselves

    signal.signal(signal.SIGTERM, leave)
    watch_owner(owner_pid, leave)  # before the imports, which take seconds
    try:
        _serve(values_fd, host, peers)
    except Exception as error:
        print(json.dumps({"fault": repr(error)}), flush=True)
    finally:
        leave()


def _serve(values_fd: int, host: str, peers: list[str]) -> None:
    multiprocessing.set_start_method("fork")  # hivemind's futures work across nothing else
    from experts.server.training.asynchronous.averager import Averager
    from experts.swarm.node.dht import start_node

    dht = start_node(peers, host=host, open_to_all=True)  # the server has checked, and passed its secret on
    averager = Averager(dht, values_fd)
    print("{}", flush=True)
    for line in sys.stdin:
        if not (dht.is_alive() and averager.is_alive()):
            raise RuntimeError("hivemind's process has ended")
        averager.find_group(**json.loads(line))
        print("{}", flush=True)
        order = json.loads(sys.stdin.readline())
        try:
            reply: dict[str, object] = {"news": averager.exchange(**order)}
        except Exception as error:
            reply = {"missed": repr(error)}
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], sys.argv[4:])
