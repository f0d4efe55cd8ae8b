"""How cost grows with tensor size, clients, experts and replicas, and when a link is fast enough.

    python benchmarks/scale.py [--only PART ...]

Cells are microseconds of CPU time for one unit of work, at the usual size and at 10 and 100 times that.
A row that stays level grows no faster than its work.
"""

import argparse

import torch
from contenders.report import describe_machine
from scaling import client, links, records, served, server
from scaling.timing import table

# Those that start a DHT come before torch has computed anything, since a DHT forks.
PARTS = {
    "records": records.measure,
    "client": client.measure,
    "served": served.measure,
    "server": server.measure,
}


def main(only: list[str]) -> None:
    machine = describe_machine()
    if results := [result for name, measure in PARTS.items() if name in only for result in measure()]:
        notes = [result for result in results if isinstance(result, str)]
        print(table([result for result in results if not isinstance(result, str)]), *notes, sep="\n\n")
    if "links" in only:
        print("\n" + links.table())
    print("\n" + "; ".join(f"{key}: {value}" for key, value in machine.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=[*PARTS, "links"], default=[*PARTS, "links"])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    main(arguments.only)
