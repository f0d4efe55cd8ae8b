"""One side of one contender: `measure NAME SECONDS SIZE...` or `serve NAME ARGUMENT...`."""

import importlib
import json
import sys
from dataclasses import asdict

import torch

from contenders import CONTENDERS
from contenders.processes import stop_with_parent
from contenders.timing import measure


def main(role: str, name: str, *arguments: str) -> None:
    torch.set_num_threads(1)
    contender = importlib.import_module(f"contenders.{CONTENDERS[name]}")
    if role == "serve":
        contender.serve(*arguments)
        return
    stop_with_parent()
    budget_s, *sizes = arguments
    with contender.connect() as client:
        cells = [cell for size in sizes for cell in measure(name, client, int(size), float(budget_s))]
    print(json.dumps([asdict(cell) for cell in cells]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
