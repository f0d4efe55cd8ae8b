"""The view as text."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from rich.console import Group as Stack
from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

from experts.dashboard.snapshot import GONE, HUNG, SERVING, UNREACHABLE
from experts.dashboard.view import Group, PoolView, ReplicaView, Strip, View
from experts.errors import few
from experts.swarm.records import LEFT_OUT

_ROOMY = 130  # columns that bars, the load's history and the lesser facts need
_BAR = 8  # characters of a share's bar, and of the load's history
_MAX_TEXT = 400  # characters of anything that a server wrote
_LEVELS = "▁▂▃▄▅▆▇█"
_STYLES = {SERVING: "green", HUNG: "bold red", LEFT_OUT: "bold red", UNREACHABLE: "bold red", GONE: "red"}


def render(view: View, width: int, plain: bool = False) -> RenderableType:
    """What is wrong comes first, since a live view is cut at the last line. `plain` draws no bars."""
    parts: list[RenderableType] = []
    if view.error:
        parts.append(_text(f"These records are {view.age_s:,.0f} s old: {view.error}", "bold red"))
    parts += [_text(f"The entry point {one} does not answer.", "bold red") for one in view.lost_entry_points]
    if not view.groups:
        return Stack(*parts, Text("No experts are served in this swarm and namespace."))
    served, total = sum(group.served for group in view.groups), sum(group.total for group in view.groups)
    servers = ", ".join(f"{number} {state}" for state, number in view.servers.items() if number)
    parts.append(Text(f"Servers: {servers or 'none'}. Experts served: {served:,} of {total:,}.", "bold"))
    if unserved := [name for group in view.groups for name in group.unserved]:
        parts.append(_text(f"Nobody serves {few(unserved)}", "bold red"))
    replicas = [replica for group in view.groups for span in group.spans for replica in span.replicas]
    notes = dict.fromkeys((one.server, one.state, one.note) for one in replicas if one.note)
    parts += [_text(f"{key} is {state}: {note}", _style(state)) for key, state, note in notes]
    slow = {one.server: one for one in replicas if one.slows}
    parts += [_text(f"{key} on {one.host}: {one.slows}", "yellow") for key, one in slow.items()]
    for group in view.groups:
        parts += [Text(), _text(f"{group.name}  {group.served:,} of {group.total:,} served", "bold")]
        parts += _coverage(group)
        if group.spans:
            parts.append(_table(group.spans, view, width >= _ROOMY, plain))
        mixed = [span.name for span in group.spans if span.mixed]
        parts += [_text(f"The replicas of {few(mixed)} differ in identity.", "yellow")] if mixed else []
    return Stack(*parts)


def _coverage(group: Group) -> Iterator[Text]:
    """A digit for each expert: how many replicas serve it. Layers that look the same share a line."""
    if group.total == 1:
        return
    for digits, same in groupby(group.strips, _digits):
        first, *others = (strip.prefix for strip in same)
        layers = f"  {first}" + (f" to {others[-1]}" if others else "")
        line = Text(digits, "cyan", overflow="fold")
        line.highlight_regex("-+", "bold red")
        yield Text.assemble(("replicas ", "dim"), line, _text(layers * (len(group.strips) > 1), "dim"))


def _digits(strip: Strip) -> str:
    digits = "".join("+" if cell.serving > 9 else str(cell.serving or "-") for cell in strip.cells)
    return " ".join(digits[start : start + 10] for start in range(0, len(digits), 10))


def _table(spans: Sequence[PoolView], view: View, roomy: bool, plain: bool) -> Table:
    numbers = ["work", "capacity", f"{_text(spans[0].unit).plain}/s", *["can do"] * roomy, "load"]
    table = Table(
        *(Column(name, overflow="fold") for name in ("expert", "server", "host")),
        Column("state", no_wrap=True),
        *(Column(Text(name), justify="right", no_wrap=True) for name in numbers),
        *["device", "train", "identity"] * roomy,
        box=None,
        pad_edge=False,
        collapse_padding=True,
        header_style="dim",
    )
    for span in spans:
        for replica in span.replicas:
            cells = _row(replica, view.loads.get(replica.server, []), roomy, roomy and not plain)
            table.add_row(_text(span.name), *cells)
    return table


def _row(replica: ReplicaView, loads: Sequence[int | None], roomy: bool, drawn: bool) -> list[Text]:
    def share(value: float | None, style: str) -> Text:
        bar = ("━" * round(_BAR * (value or 0))).ljust(_BAR + 1) if drawn else ""
        return Text.assemble((bar, style), _percent(value))

    history = "".join(" " if load is None else _LEVELS[load * 7 // 100] for load in loads[-_BAR:])
    capacity = "?" if replica.capacity is None else f"{replica.capacity:,.0f}"
    return [
        _text(replica.server),
        _text(replica.host),
        _text(replica.state, _style(replica.state)),
        share(replica.work_share, "cyan"),
        share(replica.capacity_share, "dim"),
        Text("-" if replica.demand is None else f"{replica.demand:,.0f}"),
        *[Text(capacity)] * roomy,
        Text.assemble((history if drawn and len(loads) > 1 else "", "cyan"), _percent(replica.load)),
        *[_text(fact, "dim") for fact in (replica.device, replica.train, replica.identity)] * roomy,
    ]


def _percent(share: float | None) -> str:
    return ("-" if share is None else f"{share:.0%}").rjust(4)


def _style(state: str) -> str:
    return _STYLES.get(state, "yellow")


def _text(words: str, style: str = "") -> Text:
    """Servers choose these words, so neither markup nor a terminal's escapes may act."""
    return Text("".join(char if char.isprintable() else "?" for char in words[:_MAX_TEXT]), style)
