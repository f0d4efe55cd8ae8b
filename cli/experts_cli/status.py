"""`experts status`."""

import json
import signal
import sys
import time
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from experts.importing import importing
from experts_cli.running import JoinFlags, exit_on_signal

if TYPE_CHECKING:
    from experts.dashboard.monitor import Monitor
    from experts.dashboard.snapshot import Snapshot

_REDRAW_S = 1.0  # as often as the monitor looks
_PIPE_WIDTH = 240  # so that a file or grep gets each replica on one line


def status(
    swarm: JoinFlags,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date, until Ctrl-C.")] = False,
) -> None:
    """Show each pool's replicas, their shares of work and capacity, and what nobody serves."""
    peers = swarm.require_peers()
    if watch:
        exit_on_signal()
    with importing():
        from experts.dashboard.monitor import Monitor

    with swarm.joined() as dht, closing(Monitor(dht, peers)) as monitor, ExitStack() as stack:
        if watch:
            monitor.start()
            # As exceptions from here on, so that the terminal gets its screen and cursor back.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.default_int_handler)
            stack.callback(exit_on_signal)
            stack.enter_context(suppress(KeyboardInterrupt))
        _show(monitor, as_json, watch)


def _show(monitor: "Monitor", as_json: bool, watch: bool) -> None:
    from rich.console import Console, RenderableType
    from rich.live import Live

    from experts.dashboard.terminal import render
    from experts.dashboard.view import view_of

    console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    plain = not console.is_terminal or console.options.ascii_only

    def picture() -> RenderableType:
        return render(view_of(monitor.snapshot), console.width, plain)

    if watch and console.is_terminal and not (as_json or console.is_dumb_terminal):
        with Live(console=console, screen=True, auto_refresh=False) as live:
            while True:
                live.update(picture(), refresh=True)
                time.sleep(_REDRAW_S)
    while True:
        if as_json:
            print(json.dumps(_as_json(monitor.snapshot)), flush=True)
        else:
            console.print(picture())
        if not watch:
            return
        time.sleep(_REDRAW_S)


def _as_json(snapshot: "Snapshot") -> dict[str, object]:
    from experts.swarm.records import natural

    pools = {
        uid: [
            {
                **vars(one.record),
                "state": one.state,
                "note": one.note,
                "slows": one.slows,
                "step": one.record.version[-1],
            }
            for one in snapshot.pools[uid]
        ]
        for uid in sorted(snapshot.pools, key=natural)
    }
    return {"pools": pools, **({"error": snapshot.error} if snapshot.error else {})}
