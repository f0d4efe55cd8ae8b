"""The text to train on: Python's own documentation, or a file as a person saved it."""

import codecs
import re
import unicodedata
from pathlib import Path

from experts.errors import UsageError

MIN_CHARACTERS = 1_000  # below this the model only recites
MAX_BYTES = 4 * 2**20  # several times what the default run gets through; a multiple of every code unit

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
MARKED_ENCODINGS = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
}
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
NO_BREAK_SPACE = re.compile(r"[\u00a0\u202f]")
MAX_CONTROL_SHARE = 0.05  # random bytes have over 0.1; a coloured log has a few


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
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES)
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from None

    text = _normalise(_decode(data, name))
    if not text:
        raise UsageError(f"{name} is empty: the demo needs at least {MIN_CHARACTERS:,} characters of text")
    if len(text) < MIN_CHARACTERS:
        raise UsageError(f"{name} has {len(text):,} characters: the demo needs at least {MIN_CHARACTERS:,}")
    return text


def _decode(data: bytes, name: str) -> str:
    encoding = next((known for mark, known in MARKED_ENCODINGS.items() if data.startswith(mark)), "UTF-8")
    lenient = "\n".join(data.decode(encoding, errors="replace").splitlines())
    if "\0" in lenient or len(CONTROL.findall(lenient)) > max(1, MAX_CONTROL_SHARE * len(lenient)):
        raise UsageError(f"{name} is binary, or UTF-16 with no byte-order mark: give plain text in UTF-8")
    try:
        # Where the file was cut short, its last character may be incomplete.
        return codecs.getincrementaldecoder(encoding)().decode(data, final=len(data) < MAX_BYTES)
    except UnicodeDecodeError as error:
        # Any bytes read as some legacy code page, so a guess would turn most of them into nonsense.
        line = data[: error.start].decode(encoding, errors="replace").count("\n") + 1
        hint = " (Windows-1252, perhaps)" if encoding == "UTF-8" else ""
        raise UsageError(f"{name} is not {encoding} at line {line}{hint}: save it as UTF-8") from None


def _normalise(text: str) -> str:
    text = NO_BREAK_SPACE.sub(" ", COLOUR_CODE.sub("", text.replace("\ufeff", "")))
    lines = (CONTROL.sub("", line).rstrip() for line in text.splitlines())
    return unicodedata.normalize("NFC", "\n".join(lines)).strip()
