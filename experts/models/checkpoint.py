"""A Hugging Face checkpoint, read tensor by tensor. Only the shards that hold them are fetched."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import torch
import transformers

from experts.errors import ExpertsError, UsageError

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Checkpoint:
    """Raises UsageError if `name_or_path` is not a folder or hub model with a config and safetensors."""

    def __init__(self, name_or_path: str) -> None:
        self.name = name_or_path
        folder = Path(name_or_path).expanduser()
        self._folder = folder if folder.is_dir() else None
        self._paths: dict[str, Path] = {}
        if not self._folder and (folder.exists() or name_or_path.startswith(("/", ".", "~"))):
            raise UsageError(f"the model {name_or_path} is not a folder")
        try:
            self.config: Any = transformers.AutoConfig.from_pretrained(
                self._folder or name_or_path, trust_remote_code=False
            )
            self._files = self._list()
        except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
            raise UsageError(
                f"the model {name_or_path} cannot be read: {' '.join(str(error).split()):.300}"
            ) from None
        if getattr(self.config, "quantization_config", None):
            raise UsageError(f"the model {name_or_path} is quantized, and only plain weights can be served")

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def dtype(self, name: str) -> torch.dtype:
        """ "auto" is the checkpoint's own."""
        dtype = (self.config.dtype or torch.float32) if name == "auto" else getattr(torch, name, None)
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise UsageError(f"--dtype {name} is not auto, float32, bfloat16, float16 or float64")
        return dtype

    def read(self, key: str, dtype: torch.dtype, index: int | None = None) -> torch.Tensor:
        """A copy of the tensor, or of its `index` along the first dimension."""
        if key not in self._files:
            raise ExpertsError(f"the model {self.name} has no tensor {key}")
        try:
            # Opened for each tensor, so that the pages it maps do not pile up in our memory.
            with safetensors.safe_open(self._path(self._files[key]), "pt") as file:
                mapped: torch.Tensor = file.get_tensor(key) if index is None else file.get_slice(key)[index]
                return mapped.to(dtype, copy=True)
        except (OSError, safetensors.SafetensorError) as error:
            raise ExpertsError(
                f"{self._files[key]} of the model {self.name} cannot be read: {error}"
            ) from None

    def _list(self) -> dict[str, str]:
        """The file that holds each tensor."""
        try:
            return dict(json.loads(self._path(_INDEX).read_bytes())["weight_map"])
        except (FileNotFoundError, huggingface_hub.errors.EntryNotFoundError):
            with safetensors.safe_open(self._path(_SINGLE), "pt") as file:
                return dict.fromkeys(file.keys(), _SINGLE)

    def _path(self, name: str) -> Path:
        if name not in self._paths:
            self._paths[name] = (
                self._folder / name
                if self._folder
                else Path(huggingface_hub.hf_hub_download(self.name, name))
            )
        return self._paths[name]
