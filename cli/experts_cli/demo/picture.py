"""Draws one frame of the live display. It fits an 80 x 24 terminal."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from rich.console import Group, RenderableType
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from experts_cli.demo.fleet import Fleet, Replica

MAX_WIDTH = 88
LABEL_WIDTH = 10
CHART_HEIGHT = 5
LEVELS = " ▁▂▃▄▅▆▇█"
STATE_COLOURS = {"serving": "green", "killed": "red"}


@dataclass(frozen=True)
class Event:
    step: int
    message: str
    colour: str


def picture(fleet: Fleet, losses: Sequence[float], steps: int, events: Sequence[Event], width: int) -> Group:
    width = min(width, MAX_WIDTH)
    log = [Text.assemble((f"step {e.step}".ljust(LABEL_WIDTH), "dim"), (e.message, e.colour)) for e in events]
    chart = _loss_chart(losses, steps, events, max(1, width - LABEL_WIDTH - 1))
    return Group(*chart, "", _replica_table(fleet, width), "", *log)


def _loss_chart(losses: Sequence[float], steps: int, events: Sequence[Event], columns: int) -> list[Text]:
    """The loss over the whole run, filling from the left, with each event's column in its colour."""
    spans = [range(c * steps // columns, math.ceil((c + 1) * steps / columns)) for c in range(columns)]
    means = [fmean(losses[span.start : span.stop]) for span in spans if span.start < len(losses)]
    means = [mean if math.isfinite(mean) else 0.0 for mean in means]
    bottom = 0.75 * min(means, default=0.0)  # from zero, the slow part of the curve would look flat
    extent = max(means, default=0.0) - bottom or 1.0
    eighths = [round((mean - bottom) / extent * CHART_HEIGHT * 8) for mean in means]

    labels = {0: "loss", 1: f"{losses[-1]:.3f}" if losses else ""}
    lines = []
    for row in range(CHART_HEIGHT):
        floor = (CHART_HEIGHT - 1 - row) * 8
        bars = Text("".join(LEVELS[min(8, max(0, height - floor))] for height in eighths), "blue")
        for event in reversed(events):
            column = (event.step - 1) * columns // steps
            bars.stylize(event.colour, column, column + 1)
        lines.append(Text.assemble((labels.get(row, "").ljust(LABEL_WIDTH), "bold" if row else "dim"), bars))
    label = f"{len(losses)}/{steps}".ljust(LABEL_WIDTH)
    return [*lines, Text.assemble(label, _bar(len(means) / columns, columns, "blue"))]


def _replica_table(fleet: Fleet, width: int) -> Table:
    period = fleet.periods[-1] if fleet.periods else None
    bar_width = max(4, (width - 46) // 2)
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("replica", width=LABEL_WIDTH - 2, style="bold")
    table.add_column("state", min_width=10, no_wrap=True)
    table.add_column("rows/s", min_width=7, justify="right", no_wrap=True)
    table.add_column("share of capacity", min_width=bar_width + 5, no_wrap=True)
    table.add_column(f"work since step {period.first_step}" if period else "share of work", no_wrap=True)
    for replica in fleet.replicas:
        cells = [replica.name, _state(replica), f"{replica.capacity:,.0f}" if replica.capacity else ""]
        if period and replica.in_pool and (share := period.shares.get(replica.name)):
            for fraction, colour in ((share.of_capacity, "magenta"), (share.of_work, "cyan")):
                cells.append(Text.assemble(f"{fraction:4.0%} ", _bar(fraction, bar_width, colour)))
        table.add_row(*cells, style="dim" if replica.state == "killed" else None)
    return table


def _state(replica: Replica) -> RenderableType:
    if replica.state == "starting":
        spinner = Spinner("dots", Text("starting", "yellow"), style="yellow")
        spinner.start_time = 0.0  # each frame has a new spinner; this keeps it turning
        return spinner
    mark = "✗" if replica.state == "killed" else "●"
    return Text(f"{mark} {replica.state}", STATE_COLOURS.get(replica.state, "yellow"))


def _bar(fraction: float, width: int, colour: str) -> Text:
    filled = round(fraction * width)
    return Text.assemble(("━" * filled, colour), ("─" * (width - filled), "bright_black"))
