"""Runs scenarios on real server processes, whose module sleeps to keep a set rate."""

import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

from balancer.calls.choose import Balancer
from balancing.results import Served
from balancing.scenarios import MIXED, Machine, Scenario
from experts import BalancedRemoteExpert, local_swarm

# Slow enough that three servers and the client fit in one core.
_MACHINES = (Machine(200), Machine(400), Machine(800))
_STEADY = Scenario("1:2:4", _MACHINES, callers=16, sizes=(16,), warm_s=1.5, measured_s=8.0)
_LONE_CALLS = 100
RUNS = (  # whether at saturation, and how many times
    (_STEADY, True, 1),
    (replace(_STEADY, measured_s=12.0), False, 3),
    (replace(_STEADY, name="mixed sizes", sizes=tuple(2 * rows for rows in MIXED)), True, 1),
    (
        replace(
            _STEADY,
            name="slows tenfold, recovers",
            machines=(*_MACHINES[:2], Machine(800, slows=True)),
            measured_s=12.0,
            slow_s=(3.0, 8.0),
        ),
        True,
        4,
    ),
)


class Overhead(NamedTuple):
    """What a lone call to an idle pool takes beyond its set time."""

    device_s: float
    link_s: float  # the rest: client, sockets and the server's threads

    def charge(self, scenario: Scenario) -> Scenario:
        machines = (replace(m, overhead_s=self.device_s, latency_s=self.link_s) for m in scenario.machines)
        return replace(scenario, machines=tuple(machines))


def run_all(seed: int, hedge: bool) -> tuple[Overhead, list[list[list[Served]]]]:
    """The overhead, and the calls of each repeat of each of `RUNS`. Repeats count up from `seed`."""

    class Paced(nn.Module):  # local, so that it travels by value
        identity_ignores = ("at", "pace")

        def __init__(self, at: int, pace: Path) -> None:
            super().__init__()
            self.at, self.pace = at, pace

        def forward(self, x: Tensor) -> Tensor:
            time.sleep(len(x) / float(self.pace.read_text()))
            return torch.full_like(x, self.at)

        def example_inputs(self, rows: int) -> tuple[Tensor]:
            return (torch.zeros(rows, 16),)

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, local_swarm({}, replicas=0) as swarm:
        _set_rates(Path(folder), _STEADY, 0.0)
        for at in range(len(_MACHINES)):
            swarm.add_server({"paced.0": Paced(at, Path(folder, str(at)))}, wait=False)
        for server in swarm.servers:
            server.wait_ready()

        @contextmanager
        def new_client() -> Iterator[nn.Module]:
            with BalancedRemoteExpert(dht=swarm.dht, uid_prefix="paced.") as expert:
                while len(expert.expert_balancer.stats()) < len(_MACHINES):
                    time.sleep(0.05)
                yield expert

        def run(scenario: Scenario, saturated: bool, seed: int) -> list[Served]:
            hedging = nullcontext() if hedge else patch.object(Balancer, "hedge_after_s", lambda *_: None)
            with new_client() as expert, hedging:
                return _drive(expert, Path(folder), scenario, saturated, seed)

        with new_client() as expert:
            overhead = _overhead(expert)
        return overhead, [[run(s, full, seed + n) for n in range(repeats)] for s, full, repeats in RUNS]


def _overhead(expert: nn.Module) -> Overhead:
    """Means, since a queue adds up the slow calls too."""
    (rows,) = _STEADY.sizes
    device_s, link_s = [], []
    with patch.object(Balancer, "finish", autospec=True, side_effect=Balancer.finish) as finish:
        for _ in range(_LONE_CALLS):
            finish.reset_mock()
            start = time.monotonic()
            machine = _MACHINES[int(expert(torch.zeros(rows, 16))[0, 0])]
            elapsed_s = time.monotonic() - start
            if finish.call_count == 1:  # not hedged
                compute_s = finish.call_args.args[-1].compute_s
                device_s.append(compute_s - rows / machine.rows_per_s)
                link_s.append(elapsed_s - compute_s)
    warm = _LONE_CALLS // 10  # the first calls dial
    return Overhead(statistics.mean(device_s[warm:]), statistics.mean(link_s[warm:]))


def _set_rates(folder: Path, scenario: Scenario, now: float) -> None:
    for at, machine in enumerate(scenario.machines):
        (folder / "draft").write_text(str(scenario.rate(machine, now)))
        (folder / "draft").rename(folder / str(at))


def _drive(expert: nn.Module, folder: Path, scenario: Scenario, saturated: bool, seed: int) -> list[Served]:
    served: list[Served] = []
    rng, start = Random(seed), time.monotonic()

    def call(started_at: float, rows: int) -> None:
        machine = int(expert(torch.zeros(rows, 16))[0, 0])
        served.append(Served(started_at, time.monotonic() - start, rows, machine))

    def keep_calling() -> None:
        while (now := time.monotonic() - start) < scenario.end_s:
            call(now, rng.choice(scenario.sizes))

    for at in scenario.slow_s:
        if at < scenario.end_s:
            threading.Timer(at, _set_rates, (folder, scenario, at)).start()
    with ThreadPoolExecutor(64) as threads:
        if saturated:
            futures = [threads.submit(keep_calling) for _ in range(scenario.callers)]
        else:
            futures = []
            for at, _, rows in scenario.arrivals(seed):
                time.sleep(max(0.0, start + at - time.monotonic()))
                futures.append(threads.submit(call, at, rows))
    for future in futures:
        future.result()
    return served
