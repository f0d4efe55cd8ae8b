"""The text to train on: Python's own documentation, or a file as a person saved it."""

import re
import unicodedata
from pathlib import Path

from experts.errors import UsageError
from experts.textfile import read_text_file

MIN_CHARACTERS = 1_000  # below this the model only recites
MAX_BYTES = 4 * 2**20  # several times what the default run gets through; a multiple of every code unit

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
NO_BREAK_SPACE = re.compile(r"[\u00a0\u202f]")


def python_documentation() -> str:
    """The paragraphs of prose in `help()`, without the code and tables between them."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise UsageError("this Python came without its documentation: give the demo --text FILE") from None
    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    prose = (" ".join(p.split()) for p in paragraphs if p[:1].isupper() and p.endswith("."))
    return "\n".join(dict.fromkeys(prose))


def read_text(path: Path) -> str:
    """The file's first `MAX_BYTES`, with plain newlines and no other control character but tab.

    Raises `UsageError` for a file that is unreadable, not text, in an unknown encoding or too short.
    """
    name = repr(str(path))  # one line, whatever the name holds
    if "\0" in (text := read_text_file(path, MAX_BYTES, cut=True)):
        raise UsageError(f"{name} is not text: give plain text in UTF-8")
    if not (text := _normalise(text)):
        raise UsageError(f"{name} is empty: the demo needs at least {MIN_CHARACTERS:,} characters of text")
    if len(text) < MIN_CHARACTERS:
        raise UsageError(f"{name} has {len(text):,} characters: the demo needs at least {MIN_CHARACTERS:,}")
    return text


def _normalise(text: str) -> str:
    text = NO_BREAK_SPACE.sub(" ", COLOUR_CODE.sub("", text))
    lines = (CONTROL.sub("", line).rstrip() for line in text.splitlines())
    return unicodedata.normalize("NFC", "\n".join(lines)).strip()
