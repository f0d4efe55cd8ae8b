"""A model's files in a folder."""

from collections.abc import Iterable
from pathlib import Path

from experts.errors import ExpertsError, UsageError
from experts.models.storage import fingerprint
from experts.models.storage.tensors import File, Span

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_SUMS = "SHA256SUMS"  # as sha256sum writes it; it stands in for the shards that a folder lacks


class DiskFile:
    """It holds no descriptor, since a model may have hundreds of files, and refuses one that has changed."""

    def __init__(self, path: Path, label: str) -> None:
        self.path, self.label = path, label
        try:
            self._stamp = fingerprint.stamp(path)[1:3]
        except OSError as error:
            raise ExpertsError(f"{label} cannot be read: {error}") from None
        self.size = self._stamp[0]

    def fetch(self, spans: Iterable[Span]) -> None:
        """It is all here."""

    def read_into(self, offset: int, target: memoryview) -> None:
        try:
            with open(self.path, "rb") as file:
                file.seek(offset)
                if file.readinto(target) != len(target) or fingerprint.stamp(self.path)[1:3] != self._stamp:
                    raise ExpertsError(f"{self.path} has changed since the model was opened: start again")
        except OSError as error:
            raise ExpertsError(f"{self.label} cannot be read: {error}") from None


class Folder:
    """It answers as a `HubRepo` does."""

    def __init__(self, name: str, root: Path, where: dict[str, object]) -> None:
        self.name, self.source, self.where = name, str(root), where
        self._root = root / str(where.get("subfolder") or "")

    def has(self, name: str) -> bool:
        return self.path(name).is_file()

    def path(self, name: str) -> Path:
        return self._root / name

    def open(self, name: str) -> File:
        return DiskFile(self.path(name), f"{name} of the model {self.name}")

    def sha256(self, name: str) -> str:
        if self.has(name):
            return fingerprint.hash_file(self.path(name))
        for line in self.path(_SUMS).read_text("utf-8-sig").splitlines() if self.has(_SUMS) else ():
            if line[64:].strip(" *").removeprefix("./") == name:
                return line[:64].lower()
        raise UsageError(
            f"the model {self.name} lacks {name}, and so cannot be told from others: copy that file, or the "
            f"{_SUMS} that `sha256sum *.safetensors > {_SUMS}` makes in the whole folder"
        )
