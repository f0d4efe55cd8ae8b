"""Compiles the C files beside this one when they are first needed, and keeps the result for later starts."""

import ctypes
import hashlib
import logging
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from experts.errors import one_line

logger = logging.getLogger(__name__)

# Not for this very processor, and with no products fused unasked, so that every host gets the same bits.
_COMMAND = ("gcc", "-O3", "-mavx2", "-mfma", "-ffp-contract=off", "-fopenmp", "-shared", "-fPIC")
_COMPILE_S = 120.0  # it takes 3 s on an idle core


@cache
def library() -> ctypes.CDLL | None:
    """None on a processor without AVX2, and with a warning if they cannot be compiled."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return None
    files = sorted(Path(__file__).parent.glob("*.[ch]"))
    digest = hashlib.sha256(repr([_COMMAND, *map(Path.read_bytes, files)]).encode()).hexdigest()[:16]
    name = f"kernels-{digest}.so"
    with suppress(OSError, AttributeError):
        return _load(_own_folder() / name)
    try:
        with tempfile.TemporaryDirectory() as folder:
            built, sources = Path(folder, name), [file for file in files if file.suffix == ".c"]
            command = [*_COMMAND, *map(str, sources), "-o", str(built), "-lm"]
            subprocess.run(command, check=True, capture_output=True, timeout=_COMPILE_S)
            with suppress(OSError):  # a read-only home costs only time
                _keep(built, kept := _own_folder() / name)
                return _load(kept)
            return _load(built)
    except (OSError, AttributeError, subprocess.SubprocessError) as error:  # the second: a source is missing
        said = (getattr(error, "stderr", None) or b"").decode(errors="replace")
        why = " ".join(said.split()) or one_line(error)
        logger.warning("bfloat16 is several times slower on this CPU without a working gcc: %.300s", why)
        return None


def _own_folder() -> Path:
    """Raises OSError if another user could put code there. So it is not in the hub's cache, either."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "balanced-experts")
    if folder.is_absolute():  # "~" stays as it is for a user without a home
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if (found := folder.stat()).st_uid in (0, os.geteuid()) and not found.st_mode & 0o022:
            return folder
    raise PermissionError(folder)


def _keep(built: Path, kept: Path) -> None:
    """Whole or not at all: loading a part of a library ends the process."""
    with tempfile.TemporaryDirectory(dir=kept.parent) as folder:
        with open(shutil.copy(built, folder), "rb") as copy:
            os.fsync(copy.fileno())
        os.replace(copy.name, kept)


def _load(path: Path) -> ctypes.CDLL:
    found, address, count = ctypes.CDLL(str(path)), ctypes.c_void_p, ctypes.c_int64
    found.multiply.argtypes = [address, address, count, address, address, ctypes.c_int]
    found.run_token.argtypes = [address, address, address, address, address, count, address, ctypes.c_int]
    return found
