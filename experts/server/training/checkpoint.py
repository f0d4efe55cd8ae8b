"""A trained replica's checkpoint file. Every later release must read what this one writes.

Format 1 is safetensors. Weights are `model.KEY`, where `--weights` finds them, and other tensors `state.N`.
The metadata's `tree` nests them, and its `fingerprint` covers the tensors and all other metadata.
"""

import base64
import fcntl
import json
import os
import re
import tempfile
import time
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import msgpack
import safetensors
import safetensors.torch
import torch

from experts.errors import ExpertsError, one_line
from experts.server.hosting import identity
from experts.server.training.state import State
from experts.wire.frames import Header
from experts.wire.manifest import write_manifest
from experts.wire.messages import Version, flatten, unflatten

FORMAT = 1  # raise it when an older release would misread the file
_LOCK_WAIT_S = 20.0  # for another replica's write: 2 GB on a slow disk


class Owner(NamedTuple):
    """Whose state a checkpoint holds."""

    uid: str
    identity: str
    optimizer: str


class CheckpointError(ExpertsError):
    """A checkpoint cannot be used or written. The file is as it was."""


def encode(owner: Owner, state: State) -> bytes:
    # Release 0.1.0 would misread an order that has a manifest.
    entries = {"version": list(state["version"]), "order": None, "commit": state.get("order")}
    tree, leaves = flatten({**state, **entries})
    keys = {id(value): f"model.{key}" for key, value in state["weights"].items()}
    tensors = {keys.get(id(leaf), f"state.{n}"): leaf.contiguous() for n, leaf in enumerate(leaves)}
    metadata = {
        **owner._asdict(),
        "experts_format": str(FORMAT),
        "step": str(state["version"].step),
        "leaves": json.dumps(list(tensors)),
        "tree": base64.b64encode(msgpack.packb(tree)).decode(),
    }
    return safetensors.torch.save(tensors, {**metadata, "fingerprint": _fingerprint(metadata, tensors)})


def read(path: Path) -> tuple[Owner, State]:
    """Raises CheckpointError for a damaged or newer file, and OSError for one that cannot be opened."""
    path.open("rb").close()  # safetensors reports every such failure as a missing file
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = dict(file.metadata())
            if (found := int(metadata["experts_format"])) > FORMAT:
                raise CheckpointError(
                    f"checkpoint {path} has format {found}, and this release reads up to {FORMAT}: "
                    "upgrade balanced-experts, or choose another --checkpoint-dir"
                )
            # Cloned, or the optimizer's state would stay mapped to the file.
            tensors = {name: file.get_tensor(name).clone() for name in json.loads(metadata["leaves"])}
        if metadata.pop("fingerprint") != _fingerprint(metadata, tensors):
            raise ValueError("it does not match its fingerprint")
        state = unflatten(msgpack.unpackb(base64.b64decode(metadata["tree"])), list(tensors.values()))
        owner = Owner(*(metadata[name] for name in Owner._fields))
        version = Version.read(state["version"])
        return owner, {**state, "version": version, "order": _read_order(state, version)}
    except (CheckpointError, MemoryError, OSError):
        raise
    except Exception as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else one_line(error)
        raise CheckpointError(
            f"checkpoint {path} is damaged ({reason:.200}): put back a good copy, "
            "or move it away to go on without it"
        ) from None


def _read_order(stored: State, version: Version) -> Header | None:
    """Release 0.1.0 wrote, under "order", the steps of the experts in the file's own commit."""
    if not (order := stored.get("order")):
        return stored.get("commit")
    versions = {uid: version._replace(step=step) for uid, step in order.pop("steps").items()}
    return {**order, **write_manifest(version._replace(step=0), versions)}


def _fingerprint(metadata: Mapping[str, str], tensors: Mapping[str, torch.Tensor]) -> str:
    layout = [[str(tensor.dtype), list(tensor.shape)] for tensor in tensors.values()]
    return identity.checksum(tensors.values(), json.dumps([metadata, layout], sort_keys=True))


class CheckpointFile:
    """One expert's file in a folder that several replicas may share. It only ever moves forward."""

    def __init__(self, folder: Path, owner: Owner) -> None:
        """Raises CheckpointError if the folder cannot be written to."""
        name = quote(owner.uid, safe="")
        self.owner = owner
        self.path = folder / f"{name}.safetensors"
        # One name for every writer, so that crashes leave one draft at most.
        self._draft, self._lock = folder / f".{name}.unfinished", folder / f".{name}.write-lock"
        self._points = folder / ".save-points" / f"{name}.d"
        self.adopted: Owner | None = None  # another owner, whose state `write` may replace
        self._known: tuple[tuple[int, ...], Owner, Version] | None = None  # saves reading our own write
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            self._lock.open("ab").close()
        except OSError as error:
            raise CheckpointError(
                f"cannot write checkpoints in {folder} ({error.strerror}): choose another --checkpoint-dir"
            ) from None

    def read(self) -> tuple[Owner, State] | None:
        try:
            stamp = self._stamp()
            owner, state = read(self.path)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise CheckpointError(
                f"checkpoint {self.path} cannot be read ({error.strerror or error}): "
                "make it readable, or choose another --checkpoint-dir"
            ) from None
        self._known = stamp, owner, state["version"]
        return owner, state

    def write(self, state: State) -> bool:
        """False if the file is as new. Raises CheckpointError or OSError, with the file untouched."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._locked():
            if is_older := self._is_older_than(state["version"]):
                self._replace(self.path, state)
                self._known = self._stamp(), self.owner, state["version"]
            return is_older

    def points(self) -> list[Version]:
        """The save points that it has: the trainer's epoch and commit, and this expert's step."""
        try:
            found = [re.fullmatch(r"(\d+)-(\d+)-(\d+)\.safetensors", one) for one in os.listdir(self._points)]
        except OSError:
            return []
        return [Version(int(name[1]), int(name[2]), 0, int(name[3])) for name in found if name]

    def add_point(self, point: Version, state: State) -> None:
        """Call it after `write`. It is a second name for the same file, where the file system allows."""
        self._points.mkdir(parents=True, exist_ok=True)
        with self._locked():
            if self._known == (self._stamp(), self.owner, state["version"]):
                with suppress(OSError):
                    os.link(self.path, self.path_of(point))
                    self._known = self._stamp(), self.owner, state["version"]
                    _sync_folder(self._points)
            if not self.path_of(point).exists():
                self._replace(self.path_of(point), state)

    def drop_points(self, keep: Container[Version | None] = ()) -> None:
        for point in self.points():
            if point not in keep:
                self.path_of(point).unlink(missing_ok=True)

    def path_of(self, point: Version) -> Path:
        return self._points / f"{point.epoch}-{point.commit}-{point.step}.safetensors"

    def _replace(self, path: Path, state: State) -> None:
        try:
            with self._draft.open("wb") as file:
                file.write(encode(self.owner, state))
                file.flush()
                os.fsync(file.fileno())
            self._draft.replace(path)
        finally:
            self._draft.unlink(missing_ok=True)
        _sync_folder(path.parent)

    def _is_older_than(self, version: Version) -> bool:
        if not self.path.exists():
            return True
        if not (self._known and self._known[0] == self._stamp()) and not self.read():
            return True
        assert self._known
        _, owner, stored = self._known
        if owner == self.owner:
            return stored < version
        if owner == self.adopted and stored <= version:
            return True
        raise CheckpointError(
            f"checkpoint {self.path} now belongs to identity {owner.identity}, not {self.owner.identity}: "
            "move it away, and give each run its own --checkpoint-dir"
        )

    def _stamp(self) -> tuple[int, ...]:
        status = self.path.stat()
        return status.st_ino, status.st_size, status.st_ctime_ns

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """The kernel releases it when its holder dies."""
        deadline = time.monotonic() + _LOCK_WAIT_S
        with self._lock.open("ab") as file:
            while True:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() > deadline:
                        raise CheckpointError(
                            f"another server has held {self._lock} for {_LOCK_WAIT_S:g} s: is it frozen?"
                        ) from None
                    time.sleep(0.02)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if the module has forked


def _sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
