"""What the DHT's process does so that it lives exactly as long as its owner. Runs in that process."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
import stat
import threading
import time
from collections.abc import Callable

from experts import scratch
from experts.owner import watch_owner
from experts.swarm.upstream import DHTNode, put_sockets_in

STOP_SIGNAL = signal.SIGUSR1  # not SIGTERM, which supervisors send while the owner still has to withdraw
DAEMON_EXIT_S = 1.0  # p2pd needs a few milliseconds; this is for a loaded machine

_tied = False
_ending = threading.RLock()  # never released: a second thread would kill the first in mid-sweep


def detach(owner_pid: int, socket_folder: str) -> None:
    """Shed what the fork inherited. Called in a new process group, with every signal blocked."""
    gc.freeze()  # the owner's garbage has finalizers that must not run here
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGTTOU):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(STOP_SIGNAL, lambda *_: _end_between_tasks())
    _tie_to(owner_pid, end)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    _drop_network_sockets()
    put_sockets_in(socket_folder)
    os.environ["LIBP2P_TCP_REUSEPORT"] = "false"  # or two nodes could share a port without knowing
    os.environ.setdefault("GOGC", "25")  # or p2pd lets its heap double before it collects
    if "HIVEMIND_LOGLEVEL" not in os.environ:
        logging.disable(logging.CRITICAL)  # failures reach the owner as errors


def adopt(node: DHTNode, owner_pid: int) -> None:
    """Make a DHT that the user started end with its owner, as ours do."""
    if _tied:
        return
    loop = asyncio.get_running_loop()

    def leave() -> None:
        with contextlib.suppress(Exception):
            asyncio.run_coroutine_threadsafe(node.p2p.shutdown(), loop).result(DAEMON_EXIT_S)
        scratch.sweep()
        os._exit(0)

    _tie_to(owner_pid, leave)


def end() -> None:
    """End p2pd and this process, at any stage of start-up. If the owner is dead, remove its files."""
    try:
        _ending.acquire(timeout=2 * DAEMON_EXIT_S)
        os.killpg(0, signal.SIGTERM)
        deadline = time.monotonic() + DAEMON_EXIT_S
        with contextlib.suppress(ChildProcessError):
            while time.monotonic() < deadline:
                os.waitpid(-1, os.WNOHANG)
                time.sleep(0.005)
        scratch.sweep()
    finally:
        os.killpg(0, signal.SIGKILL)


def _end_between_tasks() -> None:
    # All of an owner's DHTs reply through one pipe and one lock: dying mid-reply would jam the others.
    try:
        asyncio.get_running_loop().call_soon_threadsafe(end)
    except RuntimeError:
        end()


def _tie_to(owner_pid: int, on_death: Callable[[], None]) -> None:
    global _tied
    _tied = True
    watch_owner(owner_pid, on_death)


def _drop_network_sockets() -> None:
    """Our copies would keep open the ports and connections that the owner closes."""
    socket.setdefaulttimeout(None)  # or wrapping a socket would make it non-blocking for the owner too
    with open(os.devnull) as null:
        for fd in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                if fd > 2 and stat.S_ISSOCK(os.fstat(fd).st_mode):
                    with socket.socket(fileno=os.dup(fd)) as copy:
                        family = copy.family
                    if family in (socket.AF_INET, socket.AF_INET6):
                        os.dup2(null.fileno(), fd, inheritable=False)  # the number stays taken
