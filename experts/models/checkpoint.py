"""A Hugging Face checkpoint, read tensor by tensor. Only the shards that hold them are fetched."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import torch
import transformers

from experts.errors import ExpertsError, UsageError, one_line

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Checkpoint:
    """Raises UsageError if `name_or_path` is not a folder or hub model with a config and safetensors.

    `where` holds the hub's options, such as `revision`.
    """

    def __init__(self, name_or_path: str, **where: Any) -> None:
        self.name, self._where = name_or_path, where
        folder = Path(name_or_path).expanduser()
        self._folder = folder if folder.is_dir() else None
        self.source = str(self._folder or name_or_path)
        self._paths: dict[str, Path] = {}
        if not self._folder and (folder.exists() or name_or_path.startswith(("/", ".", "~"))):
            raise UsageError(f"the model {name_or_path} is not a folder")
        try:
            self.config: Any = transformers.AutoConfig.from_pretrained(
                self.source, trust_remote_code=False, **where
            )
            self._files = self._list()
        except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
            # transformers says that a config is not JSON, and only the error under its own says why.
            why = f" ({error.__context__})" if isinstance(error.__context__, ValueError) else ""
            raise UsageError(
                f"the model {name_or_path} cannot be read: {one_line(error):.300}{why}"
            ) from None
        if getattr(self.config, "quantization_config", None):
            raise UsageError(f"the model {name_or_path} is quantized, and only plain weights can be served")

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def stored_config(self) -> dict[str, Any]:
        return dict(self._read_json("config.json"))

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
        self, key: str, dtype: torch.dtype, index: int | tuple[slice, ...] | None = None
    ) -> torch.Tensor:
        """A copy of the tensor, or of the part at `index`."""
        with self._open(key) as file:
            mapped: torch.Tensor = file.get_tensor(key) if index is None else file.get_slice(key)[index]
            return mapped.to(dtype, copy=True)

    def read_into(self, key: str, target: torch.Tensor) -> None:
        with self._open(key) as file:
            if (mapped := file.get_tensor(key)).shape != target.shape:
                raise ExpertsError(
                    f"{key} of the model {self.name} has shape {list(mapped.shape)}, "
                    f"but its config needs {list(target.shape)}"
                )
            target.copy_(mapped)

    @contextmanager
    def _open(self, key: str) -> Iterator[Any]:
        """For each tensor anew, so that the pages that it maps do not pile up in our memory."""
        if key not in self._files:
            raise ExpertsError(f"the model {self.name} has no tensor {key}")
        try:
            with safetensors.safe_open(self._path(self._files[key]), "pt") as file:
                yield file
        except (OSError, safetensors.SafetensorError) as error:
            raise ExpertsError(
                f"{self._files[key]} of the model {self.name} cannot be read: {error}"
            ) from None

    def _list(self) -> dict[str, str]:
        """The file that holds each tensor."""
        try:
            return dict(self._read_json(_INDEX)["weight_map"])
        except (FileNotFoundError, huggingface_hub.errors.EntryNotFoundError):
            with safetensors.safe_open(self._path(_SINGLE), "pt") as file:
                return dict.fromkeys(file.keys(), _SINGLE)

    def _read_json(self, name: str) -> Any:
        """As strictly as transformers, which reads the same files."""
        return json.loads(self._path(name).read_text("utf-8"))

    def _path(self, name: str) -> Path:
        if name not in self._paths:
            self._paths[name] = (
                self._folder / self._where.get("subfolder", "") / name
                if self._folder
                else Path(huggingface_hub.hf_hub_download(self.name, name, **self._where))
            )
        return self._paths[name]
