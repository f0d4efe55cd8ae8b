"""Text files as people save them: with a byte-order mark, in UTF-16, with any line endings."""

import codecs
import re
from pathlib import Path

from experts.errors import UsageError

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MAX_CONTROL_SHARE = 0.05  # random bytes have over 0.1; a coloured log has a few
# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_MARKED_ENCODINGS = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
}


def read_text_file(path: Path, max_bytes: int, *, cut: bool = False) -> str:
    """With plain newlines and no mark. With `cut`, a longer file gives its first `max_bytes`.

    Raises UsageError for a file that is unreadable, too long, not text or in an unknown encoding.
    """
    name = repr(str(path))  # one line, whatever the name holds
    try:
        with path.expanduser().open("rb") as file:
            data, longer = file.read(max_bytes), bool(file.read(1))
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from None
    if longer and not cut:
        raise UsageError(f"{name} is over the limit of {max_bytes:,} bytes")
    return re.sub(r"\r\n?", "\n", _decode(data, name, whole=not longer)).replace("\ufeff", "")


def _decode(data: bytes, name: str, whole: bool) -> str:
    encoding = next((known for mark, known in _MARKED_ENCODINGS.items() if data.startswith(mark)), "UTF-8")
    lenient = "\n".join(data.decode(encoding, errors="replace").splitlines())
    if "\0" in lenient or len(CONTROL.findall(lenient)) > max(1, _MAX_CONTROL_SHARE * len(lenient)):
        raise UsageError(f"{name} is binary, or UTF-16 with no byte-order mark: give plain text in UTF-8")
    try:
        # Where the file was cut short, its last character may be incomplete.
        return codecs.getincrementaldecoder(encoding)().decode(data, final=whole)
    except UnicodeDecodeError as error:
        # Any bytes read as some legacy code page, so a guess would turn most of them into nonsense.
        line = data[: error.start].decode(encoding, errors="replace").count("\n") + 1
        hint = " (Windows-1252, perhaps)" if encoding == "UTF-8" else ""
        raise UsageError(f"{name} is not {encoding} at line {line}{hint}: save it as UTF-8") from None
