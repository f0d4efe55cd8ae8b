import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def test_contenders_are_measured_and_leave_no_process(tmp_path: Path) -> None:
    command = [sys.executable, str(BENCHMARKS / "calls.py"), "--sizes", "8KiB", "--seconds", "0.01", "--json"]
    names = [
        "balanced-experts",
        "hivemind",
        "torch-rpc",
        "socket",
    ]  # the other carriers would double the time
    command += ["--contenders", *names]
    marked = os.environ | {"BENCHMARK_RUN": str(tmp_path)}  # orphans inherit it too
    result = subprocess.run(command, cwd=tmp_path, env=marked, capture_output=True, text=True, timeout=300)

    assert result.returncode == 0, result.stderr
    cells = json.loads(result.stdout)["cells"]
    assert [(cell["contender"], cell["operation"]) for cell in cells] == [
        (contender, operation) for contender in names for operation in ("forward", "forward+backward")
    ]
    assert all(cell["payload_bytes"] == 8192 and cell["median_ms"] > 0 for cell in cells)

    processes = psutil.process_iter(["environ"])
    left = [p for p in processes if (p.info["environ"] or {}).get("BENCHMARK_RUN") == str(tmp_path)]
    assert psutil.wait_procs(left, timeout=5)[1] == []


def test_a_contender_with_wrong_numbers_gets_no_time(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.syspath_prepend(BENCHMARKS)
    timing, workload = (importlib.import_module(f"contenders.{name}") for name in ("timing", "workload"))
    scale = workload.Scale()
    wrong_gradient = workload.ModuleClient(lambda x: scale(x) + (x - x.detach()))

    cells = timing.measure({"wrong": wrong_gradient}, 4096, budget_s=0.001)
    assert next(cells).operation == "forward"
    with pytest.raises(AssertionError, match="not equal"):
        next(cells)


def test_the_table_gives_each_time_as_a_multiple_of_ours(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.syspath_prepend(BENCHMARKS)
    report = importlib.import_module("contenders.report")
    times_ms = {"balanced-experts": 0.5, "hivemind": 10.0}
    cells = [report.Cell(name, "forward", 2**20, ms, calls=3) for name, ms in times_ms.items()]

    table = " ".join(report.markdown(cells, {"CPU": "abacus"}).split())
    assert "| forward | 1 MiB |" in table
    assert "| hivemind | 10.0 (20.0x) |" in table
    assert "CPU: abacus" in table


def test_a_figure_without_a_target_is_reported_with_no_verdict(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.syspath_prepend(BENCHMARKS)
    target = importlib.import_module("contenders.targets").Target
    assert str(target("ratio", 0.4, None)) == "| ratio | none | 0.40 |  |"
    assert str(target("ratio", 0.4, 0.3)) == "| ratio | 0.30 | 0.40 | MISSED |"
