"""A Hugging Face checkpoint: its config, and which files and tensors transformers would read for it."""

import json
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import RemoteEntryNotFoundError

from experts.errors import ExpertsError, UsageError, one_line
from experts.models.storage import fingerprint, formats
from experts.models.storage.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, DiskFile, Folder
from experts.models.storage.hub import HubRepo
from experts.models.storage.tensors import FileTensor, ShardedTensors, StoredTensor, read_header
from experts.packed import KINDS
from experts.swarm.records import Origin

_CONFIG = "config.json"
_AT_ONCE = 8  # files that are hashed, or asked about


class Checkpoint:
    """Raises UsageError if `name_or_path` is not a folder or hub model with a config and safetensors.

    `variant` is transformers' option, and `where` holds the hub's, such as `revision`. `quantize` has its
    layers packed as they are loaded, and with `packs_ends` its embedding and head too. A name that ends in
    .gguf is that of a GGUF file.
    """

    def __init__(
        self,
        name_or_path: str,
        quantize: str = "",
        variant: str | None = None,
        packs_ends: bool = False,
        **where: Any,
    ) -> None:
        self.name, self.quantize, self.packs_ends = name_or_path, quantize, packs_ends
        name_or_path, self._gguf = formats.split_gguf(name_or_path)
        self._config_file = self._gguf or _CONFIG
        self._headers: dict[str, dict[str, FileTensor]] = {}
        self._repo = _find(name_or_path, where)
        try:
            self.adapter = None if self._gguf else self._follow_adapter()
            self.source, self.where = self._repo.source, self._repo.where
            self._find_config()
            gguf = {"gguf_file": self._gguf} if self._gguf else {}
            self.config: Any = transformers.AutoConfig.from_pretrained(
                self.source, trust_remote_code=False, **gguf, **self.where
            )
            if gguf:  # the file's hash covers its config
                self._files, self._stored = {"": self._gguf}, {"model_type": self.config.model_type}
            else:
                self._files, self._stored = self._list(variant), dict(_read_json(self._repo, _CONFIG))
        except UsageError:
            raise
        except Exception as error:  # the hub's client, and its checks of a config, have errors of their own
            # transformers says that a config is not JSON, and only the error under its own says why.
            why = f" ({error.__context__})" if isinstance(error.__context__, ValueError) else ""
            raise UsageError(
                f"the model {name_or_path} cannot be read: {one_line(error):.300}{why}"
            ) from None
        # All that the loader reads. A quantized format wraps or replaces it.
        self.tensors: Mapping[str, StoredTensor] = ShardedTensors(self._files, self._header)
        self._open_format()

    def _find_config(self) -> None:
        """It also fixes the revision."""
        with suppress(RemoteEntryNotFoundError):
            if self._repo.path(self._config_file).is_file():
                return
        advice = "" if self._gguf else f". If it has a GGUF file, name that: {self._repo.name}/FILE.gguf"
        raise UsageError(f"the model {self._repo.name} has no {self._config_file}{advice}")

    def _open_format(self) -> None:
        """Sets `packing`: the format in which its weights are held, or ""."""
        if self._gguf:
            from experts.models.storage.gguf_file import GgufTensors  # few need the libraries that it imports

            found = GgufTensors(DiskFile(self._repo.path(self._gguf), f"the model {self.name}"), self.config)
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

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def lies_in(self, folder: Path) -> bool:
        return self._repo.path(self._config_file).parent.samefile(folder)

    def stored_config(self) -> dict[str, Any]:
        return self._stored

    @cached_property
    def fingerprint(self) -> str:
        """Covers every tensor, the config and an adapter, wherever they lie. No weight is fetched for it."""
        names = sorted(set(self._files.values()))
        with ThreadPoolExecutor(_AT_ONCE, "experts-hash") as threads:
            hashes = dict(zip(names, threads.map(partial(_hash, self._repo), names), strict=True))
        files = {key: hashes[name] for key, name in self._files.items()}
        if self.adapter:
            names = [ADAPTER_CONFIG, ADAPTER_WEIGHTS]
            files |= {name: _hash(self.adapter, name) for name in names}
        return fingerprint.model_fingerprint(self._stored, files)

    def origin(self, dtype: torch.dtype) -> Origin:
        return Origin(self.fingerprint, self.name[-200:], str(dtype).removeprefix("torch."), self.packing)

    def generation_config(self) -> Any:
        """None if there is none. transformers would pass over a broken one, and lose its end tokens."""
        try:
            # transformers reads none beside a GGUF file, whose folder may be another model's.
            if self._gguf or not self._repo.has(name := "generation_config.json"):
                return None
            return transformers.GenerationConfig.from_dict(_read_json(self._repo, name))
        except UsageError:
            raise
        except (OSError, ValueError, TypeError) as error:
            raise UsageError(
                f"generation_config.json of the model {self.name} cannot be read: {error}"
            ) from None

    def dtype(self, name: str) -> torch.dtype:
        """ "auto" is the config's, or else float32, which old server checkpoints' identities rest on."""
        own = self.config.dtype or self.config.get_text_config(decoder=True).dtype or torch.float32
        dtype = own if name == "auto" else getattr(torch, name, None)
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise UsageError(f"--dtype {name} is not auto, float32, bfloat16, float16 or float64")
        return dtype

    def first_row(self, key: str) -> torch.Tensor:
        """As the file has it, under the file's key. Weights are read by `loading.load`."""
        return ShardedTensors(self._files, self._header)[key].read(slice(0, 1))

    def _header(self, name: str) -> dict[str, FileTensor]:
        if name not in self._headers:
            self._headers[name] = read_header(self._repo.open(name))
        return self._headers[name]

    def _follow_adapter(self) -> Folder | HubRepo | None:
        """transformers applies it to the weights in the same folder, or else to the model that it names."""
        adapter = self._repo
        whole = adapter.has(_CONFIG)  # first, since it fixes the revision, for which the cache knows the rest
        if not adapter.has(ADAPTER_CONFIG):
            return None
        if not adapter.has(ADAPTER_WEIGHTS):
            raise ValueError(f"it has an {ADAPTER_CONFIG}, and no {ADAPTER_WEIGHTS}")
        if isinstance(adapter, HubRepo) or not whole:
            if not (base := _read_json(adapter, ADAPTER_CONFIG).get("base_model_name_or_path")):
                raise ValueError(f"its {ADAPTER_CONFIG} has no base_model_name_or_path")
            where = {key: one for key, one in adapter.where.items() if key not in ("revision", "subfolder")}
            self._repo = _find(base, where)
        return adapter

    def _list(self, variant: str | None) -> dict[str, str]:
        """The file that holds each tensor. As in transformers, a single file comes before an index."""
        single = f"model.{variant}.safetensors" if variant else "model.safetensors"
        index = f"model.safetensors.index.{variant}.json" if variant else "model.safetensors.index.json"
        named = getattr(self.config, "transformers_weights", None)
        choices = [named] if named else [single, index]
        if not (found := next(filter(self._repo.has, map(_inside, choices)), None)):
            raise ValueError(f"it has no {' or '.join(choices)}, and only safetensors are read")
        if not found.endswith(".json"):
            return dict.fromkeys(self._header(found), found)
        listed = dict(_read_json(self._repo, found)["weight_map"])
        shards = sorted(map(_inside, set(listed.values())))
        # transformers takes only the files' names from an index. The hub's files would each cost requests.
        here = dict.fromkeys(filter(self._repo.has, shards) if isinstance(self._repo, Folder) else ())
        files = {key: name for key, name in listed.items() if name not in here}
        return files | {key: name for name in here for key in self._header(name)}


def _find(name_or_path: str, where: dict[str, Any]) -> Folder | HubRepo:
    if (folder := Path(name_or_path).expanduser()).is_dir():
        return Folder(name_or_path, folder, where)
    if folder.exists() or name_or_path.startswith(("/", ".", "~")):
        raise UsageError(f"the model {name_or_path} is not a folder")
    return HubRepo(name_or_path, where)


def _inside(name: str) -> str:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(f"it names the file {name}, which is outside it")
    return name


def _read_json(repo: Folder | HubRepo, name: str) -> Any:
    """As strictly as transformers, which reads the same files."""
    try:
        return json.loads(repo.path(name).read_text("utf-8"))
    except ValueError as error:
        raise UsageError(f"{name} of the model {repo.name} cannot be read: {error}") from None


def _hash(repo: Folder | HubRepo, name: str) -> str:
    try:
        return repo.sha256(name)
    except ExpertsError:
        raise
    except Exception as error:  # the hub's client has errors of its own
        raise ExpertsError(
            f"the hash of {name} of the model {repo.name} cannot be had: {one_line(error):.300}"
        ) from None
