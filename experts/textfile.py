"""Users' text as people save it: with a byte-order mark, in UTF-16, with any line endings."""

import codecs
import json
from pathlib import Path

from experts.errors import UsageError


def decode_text(data: bytes, source: str, whole: bool = True) -> str:
    """With plain newlines and no mark. Unless `whole`, it may end within a character. Raises UsageError."""
    try:
        # json's rule tells UTF-8, UTF-16 and UTF-32 apart by the first bytes, and never guesses a code page.
        text = codecs.getincrementaldecoder(json.detect_encoding(data))().decode(data, final=whole)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{source} is not {error.encoding.upper()} text at line {line}: save it as UTF-8"
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text_file(path: Path, max_bytes: int, *, cut: bool = False) -> str:
    """With `cut`, a longer file gives its first `max_bytes`. Raises UsageError."""
    name = repr(str(path))  # one line, whatever the name holds
    try:
        with path.expanduser().open("rb") as file:
            data, longer = file.read(max_bytes), bool(file.read(1))
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from None
    if longer and not cut:
        raise UsageError(f"{name} is over the limit of {max_bytes:,} bytes")
    return decode_text(data, name, whole=not longer)
