"""Reads the README and docs/: their headings, their prose and their fenced snippets."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
# From `experts`, or a container's image, to whatever ends a command in a shell.
_COMMAND = re.compile(r"(?:^|[\s/])(?:experts|IMAGE) +([a-z][^\n#&|;>']*)", re.MULTILINE)


class Snippet(NamedTuple):
    page: Path
    anchor: str  # of the heading above it
    line: int
    code: str

    @property
    def name(self):
        return f"{self.page.name}#{self.anchor}"


def prose(page):
    return _FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(text):
    """As GitHub makes them."""
    found = []
    for title in re.findall(r"^#+ (.+)$", _FENCE.sub("", text), re.MULTILINE):
        found.append(re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-"))
    return [f"{one}-{n}" if (n := found[:at].count(one)) else one for at, one in enumerate(found)]


def commands_in(code):
    lines = re.sub(r"(^|\s)#.*", "", code).replace("\\\n", " ")
    return [shlex.split(re.sub(r"\$\(.*?\)|\$\w+", "1", found)) for found in _COMMAND.findall(lines)]


def snippets(*languages):
    found = []
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        for match in _FENCE.finditer(text):
            if match[1] in languages:
                before = text[: match.start()]
                found.append(Snippet(page, anchors(before)[-1], before.count("\n") + 2, match[2]))
    return found
