"""Saves and resumes trained replicas. Every later release must read what this one writes.

Format 1 is safetensors. Weights are `model.KEY`, where `--weights` finds them, and other tensors `state.N`.
The metadata's `tree` nests them, and its `fingerprint` covers the tensors and all other metadata.
"""

import base64
import fcntl
import json
import logging
import os
import tempfile
import threading
import time
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import msgpack
import safetensors
import safetensors.torch
import torch

from experts.errors import ExpertsError, one_line
from experts.server.hosting import identity
from experts.server.hosting.replica import HostedReplica
from experts.server.options import ServerOptions
from experts.server.schedule.worker import Worker
from experts.server.training.state import State, TrainedReplica, copy_to_host
from experts.wire.frames import Header
from experts.wire.manifest import write_manifest
from experts.wire.messages import Version, flatten, unflatten

logger = logging.getLogger(__name__)

FORMAT = 1  # raise it when an older release would misread the file
_LOCK_WAIT_S = 20.0  # for another replica's write: 2 GB on a slow disk
_JOIN_S = 2.0  # the thread ends at once unless it is writing, and then the file's lock orders the writes

Turn = Callable[[Callable[[], State]], State]  # runs a function while the weights hold still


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

    def write(self, state: State) -> None:
        """Does nothing if the file is as new. Raises CheckpointError or OSError, with the file untouched."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._locked():
            if not self._is_older_than(state["version"]):
                return
            try:
                with self._draft.open("wb") as file:
                    file.write(encode(self.owner, state))
                    file.flush()
                    os.fsync(file.fileno())
                self._draft.replace(self.path)
            finally:
                self._draft.unlink(missing_ok=True)
            self._known = self._stamp(), self.owner, state["version"]
            folder = os.open(self.path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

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


class Checkpoints:
    """Resumes every replica on construction, or raises CheckpointError. Idle without a folder."""

    def __init__(self, replicas: Mapping[str, HostedReplica], worker: Worker, options: ServerOptions) -> None:
        folder = Path(options.checkpoint_dir or "").expanduser().absolute()
        self._savers = [_Saver(replica, folder) for replica in replicas.values() if options.checkpoint_dir]
        for saver in self._savers:
            saver.resume(options.adopt_checkpoint)
        self._worker, self._every_s = worker, options.checkpoint_every_s
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="experts-checkpoints", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(_JOIN_S)

    def save_now(self, first: Container[str]) -> None:
        """Ends the periodic saves, and waits for no running call. `save_last` reports what fails."""
        self._stopped.set()
        for saver in sorted(self._savers, key=lambda saver: saver.file.owner.uid not in first):
            saver.save()

    def unsaved(self) -> list[str]:
        """Takes no lock."""
        return [saver.file.owner.uid for saver in self._savers if not saver.is_saved]

    def save_last(self) -> None:
        """Call it once no step or reply can follow. Tries every replica, then raises CheckpointError."""
        failures = [failure for saver in self._savers if (failure := saver.save())]
        if failures:
            more = f" (and {len(failures) - 1} more experts)" if len(failures) > 1 else ""
            raise CheckpointError(failures[0] + more)

    def _run(self) -> None:
        failing: dict[_Saver, str] = {}
        while not self._stopped.wait(self._every_s):
            for saver in self._savers:
                failure = None if self._stopped.is_set() else saver.save(self._worker.call)
                if self._stopped.is_set():
                    return
                if failure and failure != failing.get(saver):
                    logger.error("%s; still serving, and trying again every %g s", failure, self._every_s)
                    failing[saver] = failure
                elif not failure and failing.pop(saver, ""):
                    logger.warning("%s is being saved again", saver.file.path)


class _Saver:
    """One replica and its file."""

    def __init__(self, replica: HostedReplica, folder: Path) -> None:
        assert replica.training
        self._training: TrainedReplica = replica.training
        train_state = self._training.train_state
        owner = Owner(replica.uid, replica.identity, type(train_state.optimizer).__name__)
        self.file = CheckpointFile(folder, owner)
        self._former = owner._replace(identity=replica.former_identity)  # as release 0.1.0 wrote it
        self._saved = Version()
        # An attention mask holds -inf from the start.
        self._masks = set(_not_finite(replica.module.state_dict()))
        self._buffers = dict(replica.module.named_buffers(remove_duplicate=False))

    @property
    def is_saved(self) -> bool:
        return self._training.version == self._saved

    def resume(self, adopt: bool) -> None:
        if (found := self.file.read()) is None:
            return
        owner, state = found
        own, named = self.file.owner, f"checkpoint {self.file.path}"
        if owner.optimizer != own.optimizer:
            raise CheckpointError(
                f"{named} was trained with {owner.optimizer}, not {own.optimizer}: use that --optimizer, or "
                "keep only its weights by giving it to --weights, with another --checkpoint-dir"
            )
        if misfit := _misfit(state["weights"], self._training.train_state.module.state_dict()):
            raise CheckpointError(
                f"{named} does not fit {own.uid} ({misfit}): check --module and --arg, "
                "or choose another --checkpoint-dir"
            )
        if owner not in (own, self._former) and not adopt:
            raise CheckpointError(
                f"{named} is of {owner.uid} with identity {owner.identity}, and this is {own.uid} with "
                f"{own.identity}: the module's code, attributes or globals, --arg, --seed, --weights or "
                "--train has changed. Add --adopt-checkpoint to resume from it all the same, or choose "
                "another --checkpoint-dir"
            )
        try:
            self._training.restore(state)
        except (LookupError, ValueError) as error:
            raise CheckpointError(
                f"{named} does not fit {own.uid} ({error}): keep only its weights by giving it to --weights, "
                "with another --checkpoint-dir"
            ) from None
        if owner == own:
            self._saved = self._training.version
        else:  # left unsaved, so that the next save signs it over
            self.file.adopted = owner
        logger.info("resumed %s at step %d from %s", own.uid, self._training.version.step, self.file.path)

    def save(self, turn: Turn | None = None) -> str | None:
        """What went wrong, if anything."""
        if self.is_saved:
            return None
        try:
            state = turn(self._snapshot) if turn else self._snapshot_out_of_turn()
            bad = [key for key in _not_finite(state["weights"]) if key not in self._masks]
            bad += [f"the optimizer's state for {key}" for key in _not_finite(state["moments"])]
            if bad:
                raise CheckpointError(f"{bad[0]} is not finite, so the last good checkpoint is kept")
            self.file.write(state)
        except Exception as error:  # whatever it is, the server goes on and the other experts are saved
            reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
            return f"cannot save {self.file.owner.uid} to {self.file.path}: {reason}"
        self._saved = state["version"]
        return None

    def _snapshot(self) -> State:
        with self._training.changed:
            return self._training.snapshot()

    def _snapshot_out_of_turn(self) -> State:
        with self._training.changed:  # a step holds this
            state = self._training.snapshot()
            # A running forward has put scratch copies in the buffers' places.
            buffers = {name: one for name, one in self._buffers.items() if name in state["weights"]}
            return {**state, "weights": state["weights"] | copy_to_host(buffers)}


def _not_finite(values: Mapping[str, Any]) -> list[str]:
    def finite(tensor: torch.Tensor) -> bool:
        return tensor.element_size() == 1 or bool(tensor.isfinite().all())  # float8 has no isfinite

    return [key for key, value in values.items() if not all(map(finite, flatten(value)[1]))]


def _misfit(stored: Mapping[str, Any], own: Mapping[str, Any]) -> str | None:
    def describe(weights: Mapping[str, Any], key: str) -> str:
        return str(list(getattr(weights[key], "shape", ()))) if key in weights else "missing"

    for key in {**own, **stored}:
        if describe(stored, key) != describe(own, key):
            return f"{key} is {describe(stored, key)} in the file and {describe(own, key)} in the module"
    return None
