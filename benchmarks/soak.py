"""Nine clients check every result against a local module, while servers and whole pools fail.

    python benchmarks/soak.py [--minutes 10] [--seed 0] [--faults FAULT ...]

Exits 1 on a wrong result, a failed call, a hang, or memory, threads or descriptors that keep growing.
"""

import argparse
import os
import random
import signal
import statistics
import sys
import threading
import time
from array import array
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from commands import Process, running
from soaking import usage
from soaking.fleet import FAULTS, Fleet

CLIENTS = ["frozen"] * 5 + ["chain"] * 2 + ["trainer", "resumer"]
HANG_S = 90.0  # a call that finds no replica gives up by itself after 60
START_S = 600.0  # an import of torch on a crowded machine
SAMPLE_S = 2.0


class Client:
    def __init__(self, kind: str, name: str, process: Process) -> None:
        self.kind, self.name, self.process = kind, name, process
        self.seconds = array("d")  # of each checked result
        self._due = time.monotonic() + START_S
        threading.Thread(target=self._listen, daemon=True).start()

    def check(self) -> None:
        if self.process.poll() is not None:
            sys.exit(f"{self.name} had a wrong result or a failed call; its traceback is above")
        if time.monotonic() > self._due:
            sys.exit(f"{self.name} hangs, after {len(self.seconds)} results")

    def await_result(self) -> None:
        count = len(self.seconds)
        while len(self.seconds) == count:
            self.check()
            time.sleep(0.1)

    def _listen(self) -> None:
        assert self.process.stdout
        for line in self.process.stdout:
            self.seconds.append(float(line))
            self._due = time.monotonic() + HANG_S


def start_clients(fleet: Fleet, seed: int) -> list[Client]:
    script, clients = str(Path(__file__).parent / "soaking" / "client.py"), []
    for n, kind in enumerate(CLIENTS):
        command = [sys.executable, script, kind, str(len(CLIENTS) * seed + n), fleet.peers]
        process = fleet.enter_context(running(*command, env=fleet.env, apart=True))
        clients.append(Client(kind, f"client {n} ({kind})", process))
    for client in clients:
        client.await_result()
    return clients


def cpu_s() -> float:
    """Of every process of the soak. Those that have ended count if their parent waited for them."""
    return sum(sum(process.cpu_times()[:4]) for process in usage.family(os.getpid()))


def watch(
    processes: dict[str, Process], clients: list[Client], faults: Future[None], seconds: float
) -> tuple[dict[str, list[usage.Usage]], list[float]]:
    """Each process's usage over time, and the machine's load."""
    families = {name: usage.family(process.pid) for name, process in processes.items()}
    samples: dict[str, list[usage.Usage]] = {name: [] for name in families}
    loads, end = [], time.monotonic() + seconds
    while time.monotonic() < end or len(loads) < 2:
        time.sleep(SAMPLE_S)
        for client in clients:
            client.check()
        if faults.done():
            faults.result()
        for name, family in families.items():
            samples[name].append(usage.measure(family))
        loads.append(os.getloadavg()[0])
    return samples, loads


def report(clients: list[Client], samples: dict[str, list[usage.Usage]]) -> list[str]:
    """Returns what is not flat."""
    print("\n| clients | results checked | median ms | longest s |\n|---|---:|---:|---:|")
    for kind in dict.fromkeys(CLIENTS):
        seconds = [one for client in clients if client.kind == kind for one in client.seconds]
        cells = f"{len(seconds):,} | {1000 * statistics.median(seconds):.0f} | {max(seconds):.1f}"
        print(f"| {CLIENTS.count(kind)} {kind} | {cells} |")
    print("\n| process | MiB | threads | descriptors |\n|---|---:|---:|---:|")
    leaks = []
    for name, own in samples.items():
        start, end = usage.start_and_end(own)
        print(f"| {name} |", *(f"{a:.0f} to {b:.0f} |" for a, b in zip(start, end, strict=True)))
        leaks += [f"{name}: {what}" for what in usage.growing(start, end)]
    return leaks


def main(minutes: float, seed: int, faults: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))  # so that the servers are ended too
    stopped = threading.Event()
    with Fleet() as fleet, ThreadPoolExecutor(1) as thread:
        fleet.start()
        clients = start_clients(fleet, seed)
        processes = fleet.long_lived() | {client.name: client.process for client in clients}
        print(time.strftime("%X"), "every client works; the faults begin", file=sys.stderr)
        started, cpu_before_s = time.monotonic(), cpu_s()
        torment = thread.submit(fleet.torment, faults, random.Random(seed), stopped)
        try:
            samples, loads = watch(processes, clients, torment, 60 * minutes)
        finally:
            stopped.set()
        torment.result()
        for client in clients:  # or a hang that began in the last minute would pass
            client.await_result()
        cores = (cpu_s() - cpu_before_s) / (time.monotonic() - started)
        print(
            f"{minutes:g} minutes, seed {seed}. Faults:",
            ", ".join(f"{n} {k}" for k, n in fleet.faults.items()),
        )
        print(f"It used {cores:.2f} of {os.cpu_count()} cores, at a load of {statistics.mean(loads):.1f}.")
        if leaks := report(clients, samples):
            sys.exit("not flat: " + "; ".join(leaks))
    print("\nNo wrong result, failed call or hang, and every process is flat.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--minutes", type=float, default=10.0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS, metavar="FAULT")
    main(**vars(parser.parse_args()))
