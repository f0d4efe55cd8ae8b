"""The Markdown tables, and the machine that they were measured on."""

import os
import platform
import re
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

from contenders import OURS, Cell

UNITS = {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10}


def describe_machine() -> dict[str, str]:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {
        "CPU": model[1] if model else platform.machine(),
        "cores": str(cores),
        "load average at start": f"{os.getloadavg()[0]:.2f}",
        "system": f"{platform.system()} {platform.release()}",
        "Python": platform.python_version(),
        **{package: version(package) for package in ("torch", "hivemind", OURS)},
    }


def markdown(cells: Sequence[Cell], machine: Mapping[str, str]) -> str:
    operations = dict.fromkeys(cell.operation for cell in cells)
    tables = [_table([cell for cell in cells if cell.operation == operation]) for operation in operations]
    legend = f"Median milliseconds per call, of at least {min(cell.calls for cell in cells)} calls."
    if any(cell.contender == OURS for cell in cells):
        legend += f" In brackets: the time as a multiple of {OURS}'."
    return "\n\n".join([*tables, legend, "; ".join(f"{key}: {value}" for key, value in machine.items())])


def _table(cells: Sequence[Cell]) -> str:
    sizes = sorted({cell.payload_bytes for cell in cells})
    median_ms = {(cell.contender, cell.payload_bytes): cell.median_ms for cell in cells}

    def entry(name: str, size: int) -> str:
        text = _three_digits(median_ms[name, size])
        if name != OURS and (OURS, size) in median_ms:
            text += f" ({_three_digits(median_ms[name, size] / median_ms[OURS, size])}x)"
        return text

    rows = [[cells[0].operation, *map(_size_label, sizes)], ["---", *["---:"] * len(sizes)]]
    for name in dict.fromkeys(cell.contender for cell in cells):
        rows.append([name, *(entry(name, size) for size in sizes)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "| " + " | ".join([name.ljust(widths[0]), *map(str.rjust, entries, widths[1:])]) + " |"
        for name, *entries in rows
    )


def _three_digits(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def _size_label(size: int) -> str:
    return next(f"{size // unit} {name}" for name, unit in UNITS.items() if size % unit == 0)
