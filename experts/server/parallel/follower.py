"""The main program of every rank but 0. It repeats on its own shards whatever rank 0 does.

Arguments: the descriptor of its pipe, and rank 0's pid. Every pickle on the pipe is from that parent.
"""

import os
import pickle
import sys
import threading
import time
from multiprocessing.connection import Connection

_WATCH_S = 0.1  # how soon we follow a server that was killed


def main(pipe_fd: int, owner_pid: int) -> None:
    def follow() -> None:
        while os.getppid() == owner_pid:
            time.sleep(_WATCH_S)
        os._exit(1)

    threading.Thread(target=follow, daemon=True).start()  # before the imports, which take seconds
    pipe = Connection(pipe_fd)
    sys.path[:] = pickle.loads(pipe.recv_bytes())
    from experts.errors import RankLost
    from experts.server.parallel.mirror import Mirror

    try:
        mirror = Mirror(pickle.loads(pipe.recv_bytes()))
        pipe.send_bytes(b"")
        pipe.recv_bytes()  # every rank has loaded
        mirror.join()
        while True:
            mirror.obey(*pickle.loads(pipe.recv_bytes()))
    except (EOFError, ConnectionError, RankLost):
        os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
