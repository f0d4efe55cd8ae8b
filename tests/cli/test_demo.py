import codecs
import io
import math
import random
import re
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Timer
from unittest.mock import Mock

import psutil
import pytest
import torch
from rich.console import Console

from experts.errors import UsageError
from experts_cli.demo import run
from experts_cli.demo.display import Display, Event, picture
from experts_cli.demo.fleet import Fleet, PacedReplica, Period, WorkShare
from experts_cli.demo.model import DIM, Paced, feed_forward
from experts_cli.demo.text import MAX_BYTES, read_text
from experts_cli.demo.training import Corpus, TrainingRun, largest_difference
from tests.cli.processes import EXPERTS

PROSE = "\n".join(["The café said “no” to [/bold] type."] * 40)


def saved(tmp_path: Path, data: bytes) -> Path:
    path = tmp_path / "book.txt"
    path.write_bytes(data)
    return path


@contextmanager
def demo_process(steps: int) -> Iterator[psutil.Popen]:
    with psutil.Popen([EXPERTS, "demo", "--steps", str(steps)], stdout=subprocess.PIPE, text=True) as process:
        deadline = Timer(300, process.kill)
        deadline.start()
        try:
            yield process
        finally:
            deadline.cancel()
            with suppress(psutil.NoSuchProcess):
                process.kill()


def test_the_demo_survives_a_kill_uses_the_newcomer_and_matches_the_local_run() -> None:
    with demo_process(steps=40) as demo:
        output, _ = demo.communicate(timeout=300)

    assert demo.returncode == 0
    losses = [float(loss) for loss in re.findall(r"loss (\d\.\d+)", output)]
    assert losses[-1] < losses[0] - 1
    assert re.search(r"kill -9 replica [ABC].*replica D has joined and is taking work", output, re.DOTALL)
    assert re.search(r"steps \d+-40 .* D +[1-9]\d*%", output)
    assert re.search(r"The model writes\n +\S", output)
    assert float(re.search(r"Largest difference from the same run done locally: (\S+)", output)[1]) < 1e-9
    assert "\x1b" not in output


def test_ctrl_c_leaves_no_process() -> None:
    with demo_process(steps=10_000) as demo:
        assert any(line.startswith("step") for line in demo.stdout)
        children = demo.children(recursive=True)
        demo.send_signal(signal.SIGINT)
        demo.wait(15)

    _, alive = psutil.wait_procs(children, timeout=5)
    assert children
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(PROSE.encode(), id="utf-8"),
        pytest.param(PROSE.encode("utf-8-sig"), id="utf-8 with a mark"),
        pytest.param(codecs.BOM_UTF16_LE + PROSE.replace("\n", "\r\n").encode("utf-16-le"), id="utf-16-le"),
        pytest.param(codecs.BOM_UTF16_BE + PROSE.encode("utf-16-be"), id="utf-16-be"),
        pytest.param(PROSE.encode("utf-32"), id="utf-32"),
        pytest.param(PROSE.encode("utf-16-le"), id="utf-16 with no mark"),
        pytest.param(PROSE.replace("\n", "\r\n").encode(), id="crlf"),
        pytest.param(PROSE.replace("\n", "\r").encode(), id="cr"),
        pytest.param(PROSE.replace("\n", "  \n").encode() + b"\n\n \n\x1a", id="trailing blanks"),
        pytest.param(PROSE.replace("é", "e\u0301").encode(), id="combining accents"),
        pytest.param(PROSE.replace(" ", "\u00a0").encode(), id="no-break spaces"),
        pytest.param(PROSE.replace("said", "\x1b[31msaid\x1b[0m", 3).encode(), id="colour codes"),
    ],
)
def test_a_text_reads_the_same_however_it_was_saved(tmp_path: Path, data: bytes) -> None:
    assert read_text(saved(tmp_path, data)) == PROSE


def test_a_long_file_is_cut_between_characters(tmp_path: Path) -> None:
    assert read_text(saved(tmp_path, "語".encode() * (MAX_BYTES // 2))) == "語" * (MAX_BYTES // 3)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        pytest.param(None, "No such file", id="missing"),
        pytest.param(b"", "is empty", id="empty"),
        pytest.param(b"\r\n" * 2000, "is empty", id="blank"),
        pytest.param(b"Hello", "has 5 characters", id="short"),
        pytest.param(random.Random(0).randbytes(4000), "is not UTF-8 text", id="binary"),
        pytest.param(b"PK\3\4\0\0" * 1000, "is not text", id="binary that decodes"),
        pytest.param(b"Title\n" + PROSE.encode("cp1252"), "not UTF-8 text at line 2", id="cp1252"),
    ],
)
def test_an_unusable_file_is_refused_in_one_line_before_anything_starts(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, data: bytes | None, cause: str
) -> None:
    monkeypatch.setattr(run, "local_swarm", Mock(side_effect=AssertionError("a swarm was started")))
    with pytest.raises(UsageError, match=cause) as refusal:
        run.run_demo(tmp_path / "book.txt" if data is None else saved(tmp_path, data))
    assert "book.txt" in str(refusal.value)
    assert "\n" not in str(refusal.value)


def test_the_users_text_is_printed_as_text() -> None:
    output = io.StringIO()
    display = Display(Console(file=output, force_terminal=False), Mock(), steps=1)
    display.introduce("[/red]\x1b[2J.txt")
    display.sample("[/bold] :smile: \x1b[2J\x07\u202e")
    assert "[/red]" in output.getvalue()
    assert "[/bold] :smile:" in output.getvalue()
    assert output.getvalue().replace("\n", "").isprintable()


def test_the_picture_shows_work_beside_capacity_within_80_by_24() -> None:
    fleet = Fleet(Mock(), Mock())
    states = {"A": "serving", "B": "serving", "C": "killed", "D": "starting"}
    fleet.replicas = [PacedReplica(name, Mock(), state, capacity=20_000) for name, state in states.items()]
    fleet.periods = [Period(160, 200, {}, {"A": WorkShare(0.33, 0.31), "B": WorkShare(0.67, 0.69)})]
    output = io.StringIO()
    frame = picture(fleet, [2.0] * 200, 400, [Event(160, "something happened", "red")] * 3, width=80)
    Console(file=output, width=80, force_terminal=False).print(frame)
    assert re.search(r"A .* serving .* 33% .* 31% ", output.getvalue())
    assert "…" not in output.getvalue()
    assert len(output.getvalue().splitlines()) <= 20


def test_the_comparison_notices_a_slightly_different_block_and_nan() -> None:
    corpus = Corpus(PROSE)
    ffn, other = (feed_forward().requires_grad_(False) for _ in range(2))
    other.load_state_dict({name: weight * 1.001 for name, weight in ffn.state_dict().items()})
    first, same, different = trainers = [TrainingRun(corpus, block, steps=3) for block in (ffn, ffn, other)]
    for trainer in trainers * 3:
        trainer.step()

    assert largest_difference(first, same) == 0
    assert largest_difference(first, different) > run.TOLERANCE
    same.losses[1] = math.nan
    assert math.isnan(largest_difference(first, same))


def test_pacing_slows_forward_and_backward_and_changes_no_number() -> None:
    ffn = feed_forward()
    x = torch.randn(10, DIM, requires_grad=True)
    started = time.monotonic()
    y = Paced(ffn, rows_per_s=200)(x)
    between = time.monotonic()
    (grad,) = torch.autograd.grad(y.sum(), x)

    assert min(between - started, time.monotonic() - between) >= 0.05
    assert torch.equal(y, ffn(x))
    assert torch.equal(grad, torch.autograd.grad(ffn(x).sum(), x)[0])
