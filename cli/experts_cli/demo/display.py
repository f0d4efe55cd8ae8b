"""What the demo prints: a live picture on a terminal, plain lines anywhere else."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.padding import Padding
from rich.text import Text

from experts_cli.demo.fleet import Fleet, Period
from experts_cli.demo.picture import MAX_WIDTH, Event, picture

PLAIN_LINES = 10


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
    if not can_draw:
        display = Display(console, fleet, steps)
        display.introduce(source)
        yield display
        return

    live = Live(console=console, refresh_per_second=6)
    display = LiveDisplay(live, fleet, steps)
    display.introduce(source)
    display.progress([])
    with live:
        yield display


def _shares(period: Period) -> str:
    return "   ".join(f"{name} {s.of_work:4.0%} ({s.of_capacity:.0%})" for name, s in period.shares.items())
