"""When a server resumes and saves its replicas."""

import logging
import threading
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any

import torch

from experts.server.options import ServerOptions
from experts.server.replica import Replica
from experts.server.training.base import State, Training
from experts.server.training.checkpoint_file import CheckpointFile
from experts.server.training.checkpoint_format import CheckpointError, Owner
from experts.server.training.learner import copy_to_host
from experts.server.worker import Worker
from experts.wire.messages import Version, flatten

logger = logging.getLogger(__name__)

_JOIN_S = 2.0  # the thread ends at once unless it is writing, and then the file's lock orders the writes

Turn = Callable[[Callable[[], State]], State]  # runs a function while the weights hold still


class Checkpoints:
    """Resumes every replica on construction, or raises CheckpointError."""

    def __init__(self, replicas: Mapping[str, Replica], worker: Worker, options: ServerOptions) -> None:
        folder = Path(options.checkpoint_dir or "").expanduser().absolute()
        self._keepers = [_Keeper(replica, folder) for replica in replicas.values()]
        for keeper in self._keepers:
            keeper.resume(options.adopt_checkpoint)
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
        for keeper in sorted(self._keepers, key=lambda keeper: keeper.file.owner.uid not in first):
            keeper.save()

    def unsaved(self) -> list[str]:
        """Takes no lock."""
        return [keeper.file.owner.uid for keeper in self._keepers if not keeper.is_saved]

    def save_last(self) -> None:
        """Call it once the worker has stopped. Tries every replica, then raises CheckpointError."""
        failures = [failure for keeper in self._keepers if (failure := keeper.save())]
        if failures:
            more = f" (and {len(failures) - 1} more experts)" if len(failures) > 1 else ""
            raise CheckpointError(failures[0] + more)

    def _run(self) -> None:
        failing: dict[_Keeper, str] = {}
        while not self._stopped.wait(self._every_s):
            for keeper in self._keepers:
                failure = None if self._stopped.is_set() else keeper.save(self._worker.call)
                if self._stopped.is_set():
                    return
                if failure and failure != failing.get(keeper):
                    logger.error("%s; still serving, and trying again every %g s", failure, self._every_s)
                    failing[keeper] = failure
                elif not failure and failing.pop(keeper, ""):
                    logger.warning("%s is being saved again", keeper.file.path)


class _Keeper:
    """One replica and its file."""

    def __init__(self, replica: Replica, folder: Path) -> None:
        assert replica.training
        self._training: Training = replica.training
        learner = self._training.learner
        owner = Owner(replica.uid, replica.identity, type(learner.optimizer).__name__)
        self.file = CheckpointFile(folder, owner)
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
        if misfit := _misfit(state["weights"], self._training.learner.module.state_dict()):
            raise CheckpointError(
                f"{named} does not fit {own.uid} ({misfit}): check --module and --arg, "
                "or choose another --checkpoint-dir"
            )
        if owner != own and not adopt:
            raise CheckpointError(
                f"{named} is of {owner.uid} with identity {owner.identity}, and this is {own.uid} with "
                f"{own.identity}: the module's code, --arg, --seed, --weights or --train has changed. Add "
                "--adopt-checkpoint to resume from it all the same, or choose another --checkpoint-dir"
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
            self.file.adopt(owner)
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
