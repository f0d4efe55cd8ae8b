"""Servers of one model, of which the busiest is killed and started again at intervals."""

import re
import threading
import time
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil
from commands import EXPERTS, await_ready, running

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Host:
    def __init__(self, stack: ExitStack, command: Sequence[str]) -> None:
        self._stack, self._command = stack, command
        self.resident_bytes = 0  # the most at any ready line, so more than its weights
        self.start()

    def start(self) -> None:
        self.process, self._busy_s = self._stack.enter_context(running(*self._command)), 0.0

    def ready(self) -> None:
        self._url = await_ready(self.process)["http"].removesuffix("/metrics")
        self.resident_bytes = max(self.resident_bytes, psutil.Process(self.process.pid).memory_info().rss)

    def worked_s(self) -> float:
        """Since it was last asked."""
        with _DIRECT.open(f"{self._url}/metrics", timeout=60) as reply:
            (now_s,) = re.findall(rb"^experts_server_busy_seconds_total (.+)", reply.read(), re.MULTILINE)
        before_s, self._busy_s = self._busy_s, float(now_s)
        return self._busy_s - before_s


class Swarm:
    """`command` stands for `experts`, and each of `servers` is one's own flags."""

    def __init__(
        self,
        stack: ExitStack,
        common: Sequence[str],
        servers: Sequence[Sequence[str]],
        command: Sequence[str] = EXPERTS,
        in_turns: bool = False,
    ) -> None:
        self.peers = await_ready(stack.enter_context(running(*EXPERTS, "dht")))["peers"]
        serve = [*command, "serve", "--peers", self.peers, "--metrics-port", "0", *common]
        starting = (Host(stack, [*serve, *own]) for own in servers)
        self.hosts: list[Host] = []
        self.restarts_s: list[float] = []
        for host in starting if in_turns else list(starting):
            host.ready()
            self.hosts.append(host)

    @contextmanager
    def killing(self, every_s: float) -> Iterator[None]:
        """The first kill comes after a quarter of the interval, so each interval has its restart too."""
        stop = threading.Event()

        def kill() -> None:
            due = time.monotonic() + every_s / 4
            while not stop.wait(max(0.0, due - time.monotonic())):
                victim, killed_at = max(self.hosts, key=Host.worked_s), time.monotonic()
                victim.process.kill()
                victim.start()
                victim.ready()
                self.restarts_s.append(time.monotonic() - killed_at)
                due = max(killed_at + every_s, time.monotonic() + every_s / 2)  # if a start is slow

        with ThreadPoolExecutor(1) as threads:
            killer = threads.submit(kill)
            try:
                yield
            finally:
                stop.set()
            killer.result()
