"""The soak's servers, and the faults that strike them, one at a time."""

import itertools
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from commands import EXPERTS, Process, await_ready, running

from soaking.hosted import ORDERS
from soaking.usage import family

FAULTS = ["kill", "restart", "freeze", "hang", "NaN", "kill-pool", "restart-pool"]
GROUPS = {
    "frozen": ["ffn.0", "block.0:3"],
    "sync": ["trained.0", "--train", "sync", "--optimizer", "sgd", "--optimizer-arg", "momentum=0.9"],
}
REPLICAS = 3  # the first of each group is frozen at times but never ended, so that it can show a leak
MORTAL = {"frozen": "block.3", "sync": "mortal.0"}  # not on the first, so that their whole pools can end
_GAP_S = (2.0, 8.0)  # from one fault's end to the next
_FREEZE_S = (1.0, 14.0)  # on both sides of the 8 s of silence, and of a record's 10 s
_HANG_S = (1.0, 20.0)
_SETTLE_S = 6.0  # for clients to find the last replacement: a lone replica's NaN has no second opinion
_NAN_S = 20.0  # past a round of rechecks
_RESUME_S = 90.0  # a trainer waits 60 s for a current replica
_EXIT_S = 30.0  # the default drain timeout, and some


class Fleet(ExitStack):
    def start(self) -> None:
        self.faults: Counter[str] = Counter()
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="experts-soak-")))
        self.env = {**os.environ, ORDERS: str(self._folder)}
        self.entry = self.enter_context(running(*EXPERTS, "dht", apart=True))
        self.peers = await_ready(self.entry)["peers"]
        self.servers = {(group, n): self._launch(group, n) for group in GROUPS for n in range(REPLICAS)}
        for server in self.servers.values():
            await_ready(server)

    def long_lived(self) -> dict[str, Process]:
        return {"entry point": self.entry} | {f"{group} server": self.servers[group, 0] for group in GROUPS}

    def torment(self, faults: Sequence[str], rng: random.Random, stopped: threading.Event) -> None:
        """In shuffled rounds, so that a short run meets every kind of fault."""
        pending: list[tuple[str, str]] = []
        while not stopped.wait(rng.uniform(*_GAP_S)):
            pending = pending or rng.sample(
                list(itertools.product(faults, GROUPS)), len(faults) * len(GROUPS)
            )
            (fault, group), n = pending.pop(), rng.randrange(1, REPLICAS)
            stages = rng.choice([["forward"], ["backward"], ["forward", "backward"]])
            print(time.strftime("%X"), fault, group, *stages * (fault in ("hang", "NaN")), file=sys.stderr)
            match fault:
                case "freeze":
                    victim = rng.choice([self.entry, *(self.servers[group, n] for n in range(REPLICAS))])
                    self._freeze(victim, rng.uniform(*_FREEZE_S), stopped)
                case "hang":
                    with self._order(self.servers[group, rng.randrange(REPLICAS)], fault, stages):
                        stopped.wait(rng.uniform(*_HANG_S))
                case "NaN":
                    self._spoil(group, n, stages)
                case "kill" | "restart":
                    self._replace(group, [n], fault == "kill")
                case "kill-pool" if group == "sync":
                    self._lose_training()
                case _:
                    self._replace(group, range(1, REPLICAS), fault == "kill-pool")
            self.faults[fault] += 1
            if dead := [one for one in (self.entry, *self.servers.values()) if one.poll() is not None]:
                raise SystemExit(f"a server ended by itself, with status {dead[0].returncode}")

    def _launch(self, group: str, n: int) -> Process:
        flags = ["--module", f"{Path(__file__).with_name('hosted.py')}:make", "--device=cpu", "--threads=1"]
        if group == "sync":
            flags += ["--checkpoint-dir", str(self._folder / f"host-{n}"), "--checkpoint-every=5"]
        command = [*EXPERTS, "serve", *[MORTAL[group]] * (n > 0), *GROUPS[group], *flags]
        return self.enter_context(running(*command, "--peers", self.peers, env=self.env, apart=True))

    def _freeze(self, victim: Process, seconds: float, stopped: threading.Event) -> None:
        """With its DHT, as when a host hangs."""
        with ExitStack() as thaw:
            for process in family(victim.pid):
                process.suspend()
                thaw.callback(process.resume)
            stopped.wait(seconds)

    @contextmanager
    def _order(self, victim: Process, fault: str, stages: Sequence[str]) -> Iterator[None]:
        with ExitStack() as lift:
            for stage in stages:
                (order := self._folder / f"{fault} {stage} {victim.pid}").touch()
                lift.callback(order.unlink)
            yield

    def _spoil(self, group: str, n: int, stages: Sequence[str]) -> None:
        """The server gives NaN until it has ended itself, or else is replaced."""
        time.sleep(_SETTLE_S)
        with self._order(victim := self.servers[group, n], "NaN", stages):
            with suppress(subprocess.TimeoutExpired):
                if (status := victim.wait(_NAN_S)) != 1:
                    raise SystemExit(f"a {group} server that gave NaN exited with status {status}")
            self._replace(group, [n], kill=True)

    def _lose_training(self) -> None:
        """While the file `loss` exists, the trainer of the pool may be told that steps were lost."""
        (loss := self._folder / "loss").touch()
        self._replace("sync", range(1, REPLICAS), kill=True)
        loss.write_text("back")
        deadline = time.monotonic() + _RESUME_S
        while loss.exists():
            if time.monotonic() > deadline:
                raise SystemExit(f"training had not resumed {_RESUME_S:g} s after its hosts came back")
            time.sleep(0.1)

    def _replace(self, group: str, ns: Sequence[int], kill: bool) -> None:
        victims = [self.servers[group, n] for n in ns]
        for victim in victims:
            victim.kill() if kill else victim.terminate()
        for victim in victims:
            try:
                if victim.wait(_EXIT_S) and not kill:
                    raise SystemExit(f"a {group} server exited with status {victim.returncode} on SIGTERM")
            except subprocess.TimeoutExpired:
                raise SystemExit(f"a {group} server still ran {_EXIT_S:g} s after SIGTERM") from None
        self.servers |= {(group, n): self._launch(group, n) for n in ns}
        for n in ns:
            await_ready(self.servers[group, n])
