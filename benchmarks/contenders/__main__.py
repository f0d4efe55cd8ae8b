"""One side of a contender: `measure NAME[,NAME] SECONDS SIZE...` or `serve NAME ARGUMENT...`."""

import gc
import importlib
import json
import sys
from contextlib import ExitStack
from dataclasses import asdict
from types import ModuleType

import torch

from contenders import CONTENDERS
from contenders.processes import stop_with_parent
from contenders.timing import measure


def load(name: str) -> ModuleType:
    return importlib.import_module(f"contenders.{CONTENDERS[name]}")


def main(role: str, names: str, *arguments: str) -> None:
    torch.set_num_threads(1)
    if role == "serve":
        load(names).serve(*arguments)
        return
    stop_with_parent()
    budget_s, *sizes = arguments
    with ExitStack() as stack:
        clients = {name: stack.enter_context(load(name).connect()) for name in names.split(",")}
        cells = [cell for size in sizes for cell in measure(clients, int(size), float(budget_s))]
    print(json.dumps([asdict(cell) for cell in cells]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
    gc.freeze()  # or the interpreter's exit spends most of a second searching torch for garbage
