"""What the demo prints: a live picture on a terminal, plain lines anywhere else."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from statistics import fmean

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from experts_cli.demo.fleet import Fleet, PacedReplica, Period

MAX_WIDTH = 88
LABEL_WIDTH = 10
CHART_HEIGHT = 5
LEVELS = " ▁▂▃▄▅▆▇█"
STATE_COLOURS = {"serving": "green", "killed": "red"}

PLAIN_LINES = 10


@dataclass(frozen=True)
class Event:
    step: int
    message: str
    colour: str


def picture(fleet: Fleet, losses: Sequence[float], steps: int, events: Sequence[Event], width: int) -> Group:
    """One frame of the live display. It fits an 80 x 24 terminal."""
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


def _state(replica: PacedReplica) -> RenderableType:
    if replica.state == "starting":
        spinner = Spinner("dots", Text("starting", "yellow"), style="yellow")
        spinner.start_time = 0.0  # each frame has a new spinner; this keeps it turning
        return spinner
    mark = "✗" if replica.state == "killed" else "●"
    return Text(f"{mark} {replica.state}", STATE_COLOURS.get(replica.state, "yellow"))


def _bar(fraction: float, width: int, colour: str) -> Text:
    filled = round(fraction * width)
    return Text.assemble(("━" * filled, colour), ("─" * (width - filled), "bright_black"))


class Display:
    """Prints plain lines. Strings are never read as markup, because some come from the user's file."""

    def __init__(self, console: Console, fleet: Fleet, steps: int) -> None:
        self._console = console
        self._fleet = fleet
        self._steps = steps

    def introduce(self, source: str) -> None:
        self._line(f"Training a small transformer on {source}.", "bold")
        self._line("One feed-forward block is remote, and trains on three servers paced to unequal speeds.\n")

    def progress(self, losses: Sequence[float]) -> None:
        step = len(losses)
        if step and (step in (1, self._steps) or step % max(1, self._steps // PLAIN_LINES) == 0):
            shares = _shares(self._fleet.periods[-1])
            self._line(f"step {step:>4}  loss {losses[-1]:.3f}  work (capacity): {shares}")

    def event(self, step: int, message: str, colour: str) -> None:
        self._line(f"step {step:>4}  {message}", colour)

    def shares(self) -> None:
        self._line("\nEach replica's share of the work (and of the capacity)", "bold")
        for period in self._fleet.periods:
            self._line(f"  {f'steps {period.first_step}-{period.last_step}':<15} {_shares(period)}")

    def sample(self, text: str) -> None:
        self._line("\nThe model writes", "bold")
        body = Padding(Text(self._printable(text.strip()), "cyan"), (0, 2), expand=False)
        self._console.print(body, width=min(self._console.width, MAX_WIDTH))

    def verdict(self, difference: float, passed: bool) -> None:
        message = f"\nLargest difference from the same run done locally: {difference:.3g}"
        self._line(message, "bold green" if passed else "bold red")
        self._line("(over every step's loss and every trained weight)", "dim")

    def _line(self, text: str, style: str = "") -> None:
        self._console.print(Text(self._printable(text), style), soft_wrap=True)

    def _printable(self, text: str) -> str:
        shown = "".join(c if c.isprintable() or c in "\n\t" else " " for c in text)
        return shown.encode(self._console.encoding, "replace").decode(self._console.encoding)


class LiveDisplay(Display):
    """Redraws one picture in place of the lines of progress."""

    def __init__(self, live: Live, fleet: Fleet, steps: int) -> None:
        super().__init__(live.console, fleet, steps)
        self._live = live
        self._events: list[Event] = []
        self._losses: Sequence[float] = []

    def progress(self, losses: Sequence[float]) -> None:
        self._losses = losses
        self._live.update(picture(self._fleet, losses, self._steps, self._events, self._console.width))

    def event(self, step: int, message: str, colour: str) -> None:
        self._events.append(Event(step, message, colour))
        self.progress(self._losses)


@contextmanager
def open_display(fleet: Fleet, steps: int, source: str) -> Iterator[Display]:
    """The picture stops moving when the block ends. The display can still print below it."""
    console = Console()
    can_draw = console.is_terminal and not console.is_dumb_terminal and not console.options.ascii_only
    live = Live(console=console, refresh_per_second=6) if can_draw else None
    display = LiveDisplay(live, fleet, steps) if live else Display(console, fleet, steps)
    display.introduce(source)
    display.progress([])
    with live or nullcontext():
        yield display


def _shares(period: Period) -> str:
    return "   ".join(f"{name} {s.of_work:4.0%} ({s.of_capacity:.0%})" for name, s in period.shares.items())
