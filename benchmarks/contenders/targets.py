"""The speed and memory targets, and whether one run meets them."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from contenders import OURS, Cell

MIB = 2**20
_TRIAL_S = 600
_TRIALS = {
    "wide": ("a 4096-wide expert at 512 rows, over its local time", 1.1, []),
    "slow_link": (
        "a step at 100 Mbit/s in int8, over one in float32",
        None,
        ["unshare", "--map-root-user", "--net"],
    ),
    "memory": ("the rise in memory of a 1 GiB call, over its tensors", 1.2, []),
}


class Target(NamedTuple):
    name: str
    found: float | None  # None if it could not be measured
    most: float | None  # None if it is only reported

    def __str__(self) -> str:
        most = "none" if self.most is None else f"{self.most:.2f}"
        if self.found is None:
            return f"| {self.name} | {most} | | not measured |"
        verdict = "" if self.most is None else "met" if self.found <= self.most else "MISSED"
        return f"| {self.name} | {most} | {self.found:.2f} | {verdict} |"


def from_cells(cells: Sequence[Cell]) -> Iterator[Target]:
    ms = {(cell.contender, cell.operation, cell.payload_bytes): cell.median_ms for cell in cells}

    def ratios(ours: str, yardsticks: Sequence[str], least_bytes: int = 0, only: str = "") -> list[float]:
        keys = [key[1:] for key in ms if key[0] == ours and only in ("", key[1]) and key[2] >= least_bytes]
        known = [key for key in keys if all((name, *key) in ms for name in yardsticks)]
        return [ms[(ours, *key)] / sum(ms[(name, *key)] for name in yardsticks) for key in known]

    tcp = f"{OURS}-tcp"
    shared = ratios(OURS, [tcp], MIB, "forward+backward")
    for name, found, most in [
        ("one host: forward+backward from 1 MiB, over our TCP", shared, 0.5),
        ("one host: over torch RPC's default transports", ratios(OURS, ["torch-rpc"]), 1.0),
        ("TCP: over torch RPC's TCP", ratios(tcp, ["torch-rpc-tcp"]), 1 / 1.5),
        ("TCP from 16 MiB, over the socket plus compute", ratios(tcp, ["socket", "local"], 16 * MIB), 1.5),
        ("the same with TLS", ratios(f"{OURS}-tls", ["tls", "local"], 16 * MIB), 1.5),
        ("libp2p from 1 MiB, over its raw echo", ratios(f"{OURS}-libp2p", ["libp2p"], MIB), 1.3),
        ("libp2p, over hivemind", ratios(f"{OURS}-libp2p", ["hivemind"]), 1.0),
    ]:
        yield Target(f"{name}, at worst", max(found, default=None), most)


def from_trials() -> Iterator[Target]:
    """They need Linux."""
    for function, (name, most, wrapper) in _TRIALS.items():
        code = f"import torch; torch.set_num_threads(1); from contenders.trials import *; print({function}())"
        command = [*wrapper, sys.executable, "-c", code]
        try:
            done = subprocess.run(
                command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, check=True, timeout=_TRIAL_S
            )
            yield Target(name, float(done.stdout), most)
        except (OSError, subprocess.SubprocessError):
            yield Target(name, None, most)
