"""The main program of every rank but 0. It repeats on its own shards whatever rank 0 does.

Arguments: the descriptor of its pipe, and rank 0's pid. Every pickle on the pipe is from that parent.
"""

import os
import pickle
import sys
import time
from multiprocessing.connection import Connection


def main(pipe_fd: int, owner_pid: int) -> None:
    pipe = Connection(pipe_fd)
    sys.path[:] = pickle.loads(pipe.recv_bytes())
    from experts.owner import watch_owner

    watch_owner(owner_pid, lambda: os._exit(1))  # before the other imports, which take seconds
    from experts.errors import RankLost
    from experts.server.parallel.collectives import AGREE_S
    from experts.server.parallel.mirror import FailedCommand, Follower

    try:
        mirror = Follower(pickle.loads(pipe.recv_bytes()))
        pipe.send_bytes(b"")
        pipe.recv_bytes()  # every rank has loaded
        mirror.join()
        agree_by = None  # after an error here, when rank 0 must have met it too
        while agree_by is None or pipe.poll(max(0.0, agree_by - time.monotonic())):
            dropped, order, specs = pickle.loads(pipe.recv_bytes())
            if order is not None:
                if isinstance(order, FailedCommand) != (agree_by is not None):
                    break
                agree_by = None
            if not mirror.obey(dropped, order, specs):
                pipe.send_bytes(b"")
                agree_by = time.monotonic() + AGREE_S
        print("an error was met by some ranks and not by others, so they are out of step", file=sys.stderr)
        os._exit(1)
    except (EOFError, ConnectionError, RankLost):
        os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
