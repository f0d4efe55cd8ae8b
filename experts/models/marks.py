"""Byte-order marks in a model's text files, which transformers and peft reject obscurely or misread."""

import codecs
from pathlib import Path

from experts.errors import UsageError

_READ = ("*config.json", "*.index.json", "*tokens*.json", "tokenizer.json", "vocab.json", "*.jinja")


def refuse_marks(folder: Path) -> None:
    for path in (path for pattern in _READ for path in folder.glob(pattern) if path.is_file()):
        with path.open("rb") as file:
            if file.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise UsageError(
                    f"{path} begins with a byte-order mark, which transformers cannot read: "
                    "save it as UTF-8 without one"
                )
