"""The soak's servers, and the faults that strike them, one at a time."""

import random
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from commands import EXPERTS, Process, await_ready, running

from soaking.usage import family

GROUPS = {
    "frozen": ["ffn.0", "block.0:4"],
    "sync": ["trained.0", "--train", "sync", "--optimizer", "sgd", "--optimizer-arg", "momentum=0.9"],
}
REPLICAS = 3  # the first of each group is frozen at times but never ended, so that it can show a leak
_GAP_S = (2.0, 8.0)  # from one fault's end to the next
_FREEZE_S = (1.0, 14.0)  # on both sides of the 8 s of silence, and of a record's 10 s
_EXIT_S = 30.0  # the default drain timeout, and some


class Fleet(ExitStack):
    def start(self) -> None:
        self.faults: Counter[str] = Counter()
        self.entry = self.enter_context(running(*EXPERTS, "dht", apart=True))
        self.peers = await_ready(self.entry)["peers"]
        self.servers = {(group, n): self._launch(group) for group in GROUPS for n in range(REPLICAS)}
        for server in self.servers.values():
            await_ready(server)

    def long_lived(self) -> dict[str, Process]:
        return {"entry point": self.entry} | {f"{group} server": self.servers[group, 0] for group in GROUPS}

    def torment(self, rng: random.Random, stopped: threading.Event) -> None:
        while not stopped.wait(rng.uniform(*_GAP_S)):
            fault = rng.choice(["kill", "freeze", "restart"])
            print(time.strftime("%X"), fault, file=sys.stderr)
            if fault == "freeze":
                self._freeze(
                    rng.choice([self.entry, *self.servers.values()]), rng.uniform(*_FREEZE_S), stopped
                )
            else:
                self._replace(rng.choice(list(GROUPS)), rng.randrange(1, REPLICAS), fault == "kill")
            self.faults[fault] += 1
            if dead := [one for one in (self.entry, *self.servers.values()) if one.poll() is not None]:
                raise SystemExit(f"a server ended by itself, with status {dead[0].returncode}")

    def _launch(self, group: str) -> Process:
        flags = ["--module", f"{Path(__file__).with_name('hosted.py')}:make", "--device=cpu", "--threads=1"]
        command = [*EXPERTS, "serve", *GROUPS[group], *flags, "--peers", self.peers]
        return self.enter_context(running(*command, apart=True))

    def _freeze(self, victim: Process, seconds: float, stopped: threading.Event) -> None:
        """With its DHT, as when a host hangs."""
        with ExitStack() as thaw:
            for process in family(victim.pid):
                process.suspend()
                thaw.callback(process.resume)
            stopped.wait(seconds)

    def _replace(self, group: str, n: int, kill: bool) -> None:
        victim = self.servers[group, n]
        victim.kill() if kill else victim.terminate()
        try:
            if victim.wait(_EXIT_S) and not kill:
                raise SystemExit(f"a {group} server exited with status {victim.returncode} on SIGTERM")
        except subprocess.TimeoutExpired:
            raise SystemExit(f"a {group} server still ran {_EXIT_S:g} s after SIGTERM") from None
        self.servers[group, n] = self._launch(group)
        await_ready(self.servers[group, n])
