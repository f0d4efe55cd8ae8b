"""What one remote call costs: balanced-experts beside hivemind, torch RPC and a raw socket.

    python benchmarks/calls.py
    python benchmarks/calls.py --sizes 4KiB 1MiB --contenders balanced-experts socket --json

The payload is float32 [rows, 1024] and the expert computes x * w with w frozen, so the time is the
transport's. Each contender gets fresh processes on loopback, with one torch thread each, and runs alone,
but for three pairs that take turns: ours with ours over TCP, and TLS and libp2p with their raw echoes. A cell
is the median after warm-up, and counts only if its results equal the local module's.
"""

import argparse
import json
import math
import re
import sys
from dataclasses import asdict

from contenders import CONTENDERS, PAIRS, ROW_BYTES, Cell, targets
from contenders.processes import ContenderError, measure_in_fresh_processes
from contenders.report import UNITS, describe_machine, markdown

DEFAULT_SIZES = ["4KiB", "256KiB", "1MiB", "16MiB", "64MiB"]


def payload_bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+) ?([KMG]iB)", text)
    size = int(match[1]) * UNITS[match[2]] if match else 0
    if size == 0 or size % ROW_BYTES:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a multiple of one 4KiB row, such as 256KiB or 1MiB"
        )
    return size


def positive_seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return float(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--sizes",
        nargs="+",
        type=payload_bytes,
        default=[payload_bytes(size) for size in DEFAULT_SIZES],
        metavar="SIZE",
        help=f"payloads to send (default: {' '.join(DEFAULT_SIZES)})",
    )
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=list(CONTENDERS),
        metavar="NAME",
        help=f"who runs, of: {' '.join(CONTENDERS)} (default: all, and then the targets' trials)",
    )
    parser.add_argument(
        "--seconds",
        type=positive_seconds,
        default=1.5,
        help="time budget per cell; a slow cell still gets a warm-up and three calls (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of Markdown")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    sizes = sorted(set(arguments.sizes))
    machine = describe_machine()  # first, so that the load it reports is not our own
    cells: list[Cell] = []
    failures: dict[str, str] = {}
    groups: dict[str, list[str]] = {}
    for name in dict.fromkeys(arguments.contenders or CONTENDERS):
        groups.setdefault(PAIRS.get(name, name), []).append(name)
    for names in groups.values():
        print(f"measuring {' and '.join(names)}", file=sys.stderr)
        try:
            cells += measure_in_fresh_processes(names, sizes, arguments.seconds)
        except ContenderError as error:
            failures |= dict.fromkeys(names, str(error))
            print(error, file=sys.stderr)

    if arguments.json:
        report = {"machine": machine, "cells": [asdict(cell) for cell in cells], "failures": failures}
        print(json.dumps(report, indent=2))
    elif cells:
        print(markdown(cells, machine), "\n\n| our time or memory | target | found | |\n|---|--:|--:|---|")
        for target in [*targets.from_cells(cells), *(() if arguments.contenders else targets.from_trials())]:
            print(target)
    return 1 if failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
