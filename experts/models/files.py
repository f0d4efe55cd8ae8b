"""A model's files on a disk."""

from pathlib import Path

from experts.errors import ExpertsError
from experts.models import fingerprint


class DiskFile:
    """It holds no descriptor, since a model may have hundreds of files, and refuses one that has changed."""

    def __init__(self, path: Path, label: str) -> None:
        self.path, self.label = path, label
        try:
            self._stamp = fingerprint.stamp(path)[1:3]
        except OSError as error:
            raise ExpertsError(f"{label} cannot be read: {error}") from None
        self.size = self._stamp[0]

    def read_into(self, offset: int, target: memoryview) -> None:
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                if file.readinto(target) != len(target) or fingerprint.stamp(self.path)[1:3] != self._stamp:
                    raise ExpertsError(f"{self.label} has changed since it was opened: start again")
        except OSError as error:
            raise ExpertsError(f"{self.label} cannot be read: {error}") from None
