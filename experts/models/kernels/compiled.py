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
    name = hashlib.sha256(repr([_COMMAND, *map(Path.read_bytes, files)]).encode()).hexdigest()[:16]
    # Not in the hub's cache, which users often share: this is code.
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    kept = Path(home, "balanced-experts", f"kernels-{name}.so")
    with suppress(OSError):
        return _load(kept)
    try:
        with tempfile.TemporaryDirectory() as folder:
            built, sources = Path(folder, kept.name), [file for file in files if file.suffix == ".c"]
            command = [*_COMMAND, *map(str, sources), "-o", str(built), "-lm"]
            subprocess.run(command, check=True, capture_output=True, text=True, timeout=_COMPILE_S)
            with suppress(OSError):  # a read-only home costs only time
                _keep(built, kept)
                return _load(kept)
            return _load(built)
    except (OSError, subprocess.SubprocessError) as error:
        why = " ".join((getattr(error, "stderr", None) or one_line(error)).split())
        logger.warning("bfloat16 is several times slower on this CPU without a working gcc: %.300s", why)
        return None


def _keep(built: Path, kept: Path) -> None:
    """Whole or not at all: loading a part of a library ends the process."""
    kept.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=kept.parent) as folder:
        with open(shutil.copy(built, folder), "rb") as copy:
            os.fsync(copy.fileno())
        os.replace(copy.name, kept)


def _load(path: Path) -> ctypes.CDLL:
    found, address, count = ctypes.CDLL(str(path)), ctypes.c_void_p, ctypes.c_int64
    found.multiply.argtypes = [address, address, count, address, address, ctypes.c_int]
    found.run_token.argtypes = [address, address, address, address, address, count, address, ctypes.c_int]
    return found
