"""A Hugging Face checkpoint, read tensor by tensor. Only the shards that hold them are fetched."""

import json
import struct
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import torch
import transformers

from experts.errors import ExpertsError, UsageError, one_line
from experts.models import fingerprint, formats
from experts.models.files import DiskFile
from experts.models.tensors import File, FileTensor, ShardedTensors, StoredTensor, read_header
from experts.packed import KINDS
from experts.swarm.records import Origin

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SUMS = "SHA256SUMS"  # as sha256sum writes it; it stands in for the shards that a folder lacks
_AT_ONCE = 8  # files that are hashed, or asked about


class Checkpoint:
    """Raises UsageError if `name_or_path` is not a folder or hub model with a config and safetensors.

    `where` holds the hub's options, such as `revision`. `quantize` has its layers packed as they are loaded.
    A name that ends in .gguf is that of a GGUF file.
    """

    def __init__(self, name_or_path: str, quantize: str = "", **where: Any) -> None:
        self.name, self.quantize, self.where = name_or_path, quantize, where
        name_or_path, self._gguf = formats.split_gguf(name_or_path)
        self._config_file = self._gguf or "config.json"
        folder = Path(name_or_path).expanduser()
        self._folder = folder if folder.is_dir() else None
        self.source = str(self._folder or name_or_path)
        self._paths: dict[str, Path] = {}
        self._stamps: dict[str, list[int]] = {}  # of a folder's files, when they were hashed
        if not self._folder and (folder.exists() or name_or_path.startswith(("/", ".", "~"))):
            raise UsageError(f"the model {name_or_path} is not a folder")
        try:
            if not self._folder:  # a branch may move while we read
                depth = len(Path(where.get("subfolder") or "").parts)
                depth += self._gguf.count("/")
                self.where["revision"] = self._path(self._config_file).parents[depth].name
            gguf = {"gguf_file": self._gguf} if self._gguf else {}
            self.config: Any = transformers.AutoConfig.from_pretrained(
                self.source, trust_remote_code=False, **gguf, **self.where
            )
            if gguf:  # the file's hash covers its config
                self._files, self._stored = {"": self._gguf}, {"model_type": self.config.model_type}
            else:
                self._files, self._stored = self._list(), dict(self._read_json("config.json"))
        except (OSError, ValueError, LookupError, struct.error, safetensors.SafetensorError) as error:
            # transformers says that a config is not JSON, and only the error under its own says why.
            why = f" ({error.__context__})" if isinstance(error.__context__, ValueError) else ""
            raise UsageError(
                f"the model {name_or_path} cannot be read: {one_line(error):.300}{why}"
            ) from None
        self._headers: dict[str, dict[str, FileTensor]] = {}
        # All that the loader reads. A quantized format wraps or replaces it.
        self.tensors: Mapping[str, StoredTensor] = ShardedTensors(self._files, self._header)
        self._open_format()

    def _open_format(self) -> None:
        """Sets `packing`: the format in which its weights are held, or ""."""
        if self._gguf:
            from experts.models.gguf_file import GgufTensors  # few need the libraries that it imports

            found = GgufTensors(DiskFile(self._path(self._gguf), f"the model {self.name}"), self.config)
            self.tensors, stored = found, found.packing
        else:
            self.tensors, stored = formats.as_plain(self.config, self.tensors, self.name)
        if self.quantize and self.quantize not in KINDS:
            raise UsageError(f"--quantize {self.quantize} is not {' or '.join(KINDS)}")
        if self.quantize and stored:
            raise UsageError(
                f"--quantize is for plain weights, and the model {self.name} is {stored} already"
            )
        self.packing = self.quantize or stored

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def lies_in(self, folder: Path) -> bool:
        return self._path(self._config_file).parent.samefile(folder)

    def stored_config(self) -> dict[str, Any]:
        return self._stored

    @cached_property
    def fingerprint(self) -> str:
        """Covers every tensor and the config, wherever the files lie. Nothing is downloaded for it."""
        names = sorted(set(self._files.values()))
        with ThreadPoolExecutor(_AT_ONCE, "experts-hash") as threads:
            hashes = dict(zip(names, threads.map(self._hash, names), strict=True))
        return fingerprint.model_fingerprint(
            self._stored, {key: hashes[name] for key, name in self._files.items()}
        )

    def origin(self, dtype: torch.dtype) -> Origin:
        return Origin(self.fingerprint, self.name[-200:], str(dtype).removeprefix("torch."), self.packing)

    def generation_config(self) -> Any:
        """None if there is none. transformers would pass over a broken one, and lose its end tokens."""
        try:
            return transformers.GenerationConfig.from_dict(self._read_json("generation_config.json"))
        except (FileNotFoundError, huggingface_hub.errors.EntryNotFoundError):
            return None
        except (OSError, ValueError, TypeError) as error:
            raise UsageError(
                f"generation_config.json of the model {self.name} cannot be read: {error}"
            ) from None

    def dtype(self, name: str) -> torch.dtype:
        """ "auto" is the checkpoint's own."""
        dtype = (self.config.dtype or torch.float32) if name == "auto" else getattr(torch, name, None)
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise UsageError(f"--dtype {name} is not auto, float32, bfloat16, float16 or float64")
        return dtype

    def read(
        self, key: str, dtype: torch.dtype | None, index: int | tuple[slice, ...] | None = None
    ) -> torch.Tensor:
        """A copy of the tensor, or of the part at `index`. With no `dtype`, as it is stored."""
        with self._open(key) as file:
            mapped: torch.Tensor = file.get_tensor(key) if index is None else file.get_slice(key)[index]
            return mapped.to(dtype or mapped.dtype, copy=True)

    def read_into(self, key: str, target: torch.Tensor) -> None:
        with self._open(key) as file:
            if (mapped := file.get_tensor(key)).shape != target.shape:
                raise ExpertsError(
                    f"{key} of the model {self.name} has shape {list(mapped.shape)}, "
                    f"but its config needs {list(target.shape)}"
                )
            target.copy_(mapped)

    def file(self, name: str) -> File:
        return DiskFile(self._path(name), f"{name} of the model {self.name}")

    def _header(self, name: str) -> dict[str, FileTensor]:
        if name not in self._headers:
            self._headers[name] = read_header(self.file(name))
        return self._headers[name]

    @contextmanager
    def _open(self, key: str) -> Iterator[Any]:
        """For each tensor anew, so that the pages that it maps do not pile up in our memory."""
        if key not in self._files:
            raise ExpertsError(f"the model {self.name} has no tensor {key}")
        try:
            with safetensors.safe_open(path := self._path(self._files[key]), "pt") as file:
                yield file
            if (hashed := self._stamps.get(self._files[key])) and fingerprint.stamp(path)[1:3] != hashed[1:3]:
                raise ExpertsError(f"{path} has changed since the model {self.name} was opened: start again")
        except (OSError, safetensors.SafetensorError) as error:
            raise ExpertsError(
                f"{self._files[key]} of the model {self.name} cannot be read: {error}"
            ) from None

    def _hash(self, name: str) -> str:
        try:
            if not self._folder:
                return self._published_hash(name)
            if (path := self._path(name)).exists():
                self._stamps[name] = fingerprint.stamp(path)
                return fingerprint.hash_file(path)
            for line in self._path(_SUMS).read_text().splitlines() if self._path(_SUMS).exists() else ():
                if line[64:].lstrip(" *").removeprefix("./") == name:
                    return line[:64]
        except Exception as error:  # the hub's client has errors of its own
            raise ExpertsError(
                f"the hash of {name} of the model {self.name} cannot be had: {one_line(error):.300}"
            ) from None
        raise UsageError(
            f"the model {self.name} lacks {name}, and so cannot be told from others: copy that file, or the "
            f"{_SUMS} that `sha256sum *.safetensors > {_SUMS}` makes in the whole folder"
        )

    def _published_hash(self, name: str) -> str:
        """The hub gives a large file's SHA-256 as its ETag, and its cache names the file so."""
        where = {key: self.where.get(key) for key in ("subfolder", "revision")}
        url = huggingface_hub.hf_hub_url(self.source, name, **where)
        if known := fingerprint.recall(url):
            return known
        try:
            offline = {**self.where, "local_files_only": True}
            found = Path(huggingface_hub.hf_hub_download(self.source, name, **offline)).resolve().name
        except huggingface_hub.errors.LocalEntryNotFoundError:
            if self.where.get("local_files_only"):
                raise
            found = ""
        if not fingerprint.is_sha256(found) and not self.where.get("local_files_only"):
            with suppress(*[Exception] if found else []):  # a file that is here can be hashed instead
                found = huggingface_hub.get_hf_file_metadata(url, token=self.where.get("token")).etag or ""
        if not fingerprint.is_sha256(found):  # a file small enough to be kept in git
            found = fingerprint.hash_file(self._path(name))
        fingerprint.remember(url, found)
        return found

    def _list(self) -> dict[str, str]:
        """The file that holds each tensor. In a folder that has both, transformers reads the single file."""
        if not (self._folder and self._path(_SINGLE).exists()):
            with suppress(FileNotFoundError, huggingface_hub.errors.EntryNotFoundError):
                return dict(self._read_json(_INDEX)["weight_map"])
        with safetensors.safe_open(self._path(_SINGLE), "pt") as file:
            return dict.fromkeys(file.keys(), _SINGLE)

    def _read_json(self, name: str) -> Any:
        """As strictly as transformers, which reads the same files."""
        return json.loads(self._path(name).read_text("utf-8"))

    def _path(self, name: str) -> Path:
        if name not in self._paths:
            self._paths[name] = (
                self._folder / self.where.get("subfolder", "") / name
                if self._folder
                else Path(huggingface_hub.hf_hub_download(self.source, name, **self.where))
            )
        return self._paths[name]
