"""Digests that tell checkpoints, and single experts, apart. None of them depends on the architecture."""

import hashlib
import json
import logging
import os
import time
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub.constants
import torch

# Any other field of a config may change the numbers. How weights are stored is published apart.
_HARMLESS = frozenset(
    {
        "_name_or_path",
        "transformers_version",
        "dtype",
        "torch_dtype",
        "use_cache",
        "bos_token_id",
        "eos_token_id",
    }
)
_HALVES = (torch.bfloat16, torch.float16)
_MAX_REMEMBERED = 4096  # files; the largest checkpoints have a few hundred
_SETTLED_NS = 2 * 10**9  # the coarsest file times: a second edit within this could leave them as they are
_SLOW_BYTES = 1 << 30  # takes about a second to hash

logger = logging.getLogger(__name__)


def model_fingerprint(config: Mapping[str, Any], file_hashes: Mapping[str, str]) -> str:
    """`config` is as it is stored, and `file_hashes` has the SHA-256 of the file that holds each tensor."""
    settings = {key: value for key, value in config.items() if key not in _HARMLESS}
    digest = hashlib.sha256(json.dumps([settings, file_hashes], sort_keys=True).encode())
    return f"{config.get('model_type')}@{digest.hexdigest()[:16]}"


def stamp(path: Path) -> list[int]:
    """Changes with any edit, even one that puts the modification time back."""
    status = path.stat()
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def hash_file(path: Path) -> str:
    """Its SHA-256, as the hub publishes it. The file is read only if it has changed since the last time."""
    began, before = time.time_ns(), stamp(path)
    if known := recall(key := f"{path.resolve()} {before}"):
        return known
    if before[1] > _SLOW_BYTES:
        logger.warning("reading %s to learn its hash, which is kept in %s", path, _folder())
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    if began - before[-1] > _SETTLED_NS and stamp(path) == before:
        remember(key, digest.hexdigest())
    return digest.hexdigest()


def is_sha256(text: str) -> bool:
    return len(text) == 64 and not text.strip("0123456789abcdef")


def recall(key: str) -> str | None:
    with suppress(OSError, ValueError):
        if is_sha256(known := _entry(key).read_text()):  # else it is half written
            return known
    return None


def remember(key: str, sha256: str) -> None:
    """Beside the hub's cache, since a model's own folder may be read-only. Failing costs only time."""
    with suppress(OSError):
        _folder().mkdir(parents=True, exist_ok=True)
        _entry(key).write_text(sha256)
        if len(entries := list(_folder().iterdir())) > _MAX_REMEMBERED:
            for entry in sorted(entries, key=os.path.getmtime)[: _MAX_REMEMBERED // 4]:
                entry.unlink()


def _folder() -> Path:
    return Path(huggingface_hub.constants.HF_ASSETS_CACHE, "balanced-experts", "sha256")


def _entry(key: str) -> Path:
    return _folder() / hashlib.sha256(os.fsencode(key)).hexdigest()


def stored_digests(weights: Sequence[torch.Tensor], salt: str) -> tuple[str, ...]:
    """Of an expert as its checkpoint has it: one for each dtype that a client may have loaded it in."""
    wide = any(weight.dtype not in _HALVES for weight in weights)
    return tuple(_digest(weights, dtype, salt) for dtype in (*_HALVES, *[torch.float32] * wide))


def loaded_digest(weights: Sequence[torch.Tensor], salt: str) -> str:
    """One of the `stored_digests`, unless the expert has changed since it was loaded."""
    exact = (half for half in _HALVES if all(torch.equal(w.to(half).to(w.dtype), w) for w in weights))
    return _digest(
        weights, weights[0].dtype if weights[0].dtype in _HALVES else next(exact, torch.float32), salt
    )


def _digest(weights: Sequence[torch.Tensor], dtype: torch.dtype, salt: str) -> str:
    """A CRC, which keeps up with loading. It guards against mistakes, and servers are trusted anyway."""
    crc = zlib.crc32(f"{salt} {dtype} {[list(weight.shape) for weight in weights]}".encode())
    for weight in weights:
        crc = zlib.crc32(weight.detach().to("cpu", dtype).contiguous().view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
