"""When a server saves its trained replicas, and what it resumes them from."""

import logging
import threading
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from experts.errors import Busy
from experts.limits import HOST_MEMORY_BYTES
from experts.server.hosting.replica import HostedReplica
from experts.server.options import ServerOptions
from experts.server.schedule.worker import Worker
from experts.server.training.checkpoint import CheckpointError, CheckpointFile, Owner, read
from experts.server.training.state import SPOILED, State, TrainedReplica, copy_to_host
from experts.wire.frames import Header
from experts.wire.manifest import as_of
from experts.wire.messages import Version, flatten, not_finite

logger = logging.getLogger(__name__)

_JOIN_S = 2.0  # the thread ends at once unless it is writing, and then the file's lock orders the writes
_TICKS = 4  # looks at what is unsaved, in each --checkpoint-every
_COPY_BYTES = HOST_MEMORY_BYTES // 8  # of states that wait for the disk. Beyond that, their next step waits

Turn = Callable[[Callable[[], None]], None]  # runs a function while the weights hold still


class Checkpoints:
    """Resumes every replica on construction, or raises CheckpointError. Idle without a folder.

    A round saves `sync` replicas as they were when it began, although training goes on. A trainer begins one
    on all of its servers after the same commit: a save point. Without that, a timer does.
    """

    def __init__(self, replicas: Mapping[str, HostedReplica], worker: Worker, options: ServerOptions) -> None:
        folder = Path(options.checkpoint_dir or "").expanduser().absolute()
        self._savers = {uid: _Saver(one, folder) for uid, one in replicas.items() if options.checkpoint_dir}
        for saver in self._savers.values():
            saver.resume(options.adopt_checkpoint)
            if options.train == "sync":
                saver.training.before_change = saver.before_change
        if steps := sorted({saver.training.version.step for saver in self._savers.values()} - {0}):
            # Shown by default: after a crash, it may be the only sign of the steps that were not saved.
            which = f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"
            logger.warning("resuming from %s, at %s", folder, which)
        self._worker, self._every_s = worker, options.checkpoint_every_s
        self._stopped, self._wake = False, threading.Event()
        self._thread = threading.Thread(target=self._run, name="experts-checkpoints", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()
        self._thread.join(_JOIN_S)

    def describe(self, uid: str) -> Header:
        """What a trainer needs to choose save points. Empty without a folder."""
        if not (saver := self._savers.get(uid)):
            return {}
        return {"every_s": self._every_s, "busy": bool(saver.due), "points": saver.file.points()}

    def begin_point(self, point: Version, commands: Mapping[str, Header]) -> None:
        """Each command has the version to save, and the earlier point to keep."""
        savers = [self._savers[uid] for uid in commands if uid in self._savers and not self._stopped]
        _begin_round(savers, point, commands)
        self._wake.set()

    def drop_points(self, uid: str) -> None:
        """After a load, they are of another run."""
        if saver := self._savers.get(uid):
            saver.file.drop_points()

    def read_point(self, uid: str, point: Version) -> State | None:
        try:
            owner, state = read(self._savers[uid].file.path_of(point))
        except (CheckpointError, KeyError, OSError) as error:
            logger.info("cannot go back to step %d of %s: %s", point.step, uid, error)
            return None
        return state if owner.uid == uid else None

    def save_now(self, first: Container[str], is_last: bool = False) -> list[str]:
        """Ends the periodic saves, and returns what went wrong. On most devices it waits for no call."""
        self._stopped = True
        savers = [self._savers[uid] for uid in sorted(self.unsaved(), key=lambda uid: uid not in first)]
        _begin_round(savers)
        for saver in savers:
            saver.save(None if self._worker.thread_safe or is_last else self._worker.call)
        return [saver.failure for saver in savers if saver.failure]

    def unsaved(self) -> list[str]:
        """Takes no lock."""
        return [uid for uid, saver in self._savers.items() if not saver.is_saved]

    def save_last(self) -> None:
        """Call it once no step or reply can follow. Tries every replica, then raises CheckpointError."""
        if failures := self.save_now((), is_last=True) + [
            one.loss for one in self._savers.values() if one.loss
        ]:
            more = f" (and {len(failures) - 1} more experts)" if len(failures) > 1 else ""
            raise CheckpointError(failures[0] + more)

    def _run(self) -> None:
        failing: dict[_Saver, str] = {}
        while self._savers and not self._stopped:
            if self._wake.wait(self._every_s / _TICKS):
                self._wake.clear()
            elif [saver for saver in self._savers.values() if saver.tick()]:
                with suppress(Busy):  # in a turn, so that it falls between two commits
                    self._worker.call(self._begin_timed_round)
            for saver in [saver for saver in self._savers.values() if saver.due]:
                if not self._stopped:
                    saver.save(self._worker.call)
                if self._stopped:
                    return
                if (failure := saver.failure) and failure != failing.get(saver):
                    logger.error("%s; still serving, and trying again every %g s", failure, self._every_s)
                    failing[saver] = failure
                elif not failure and failing.pop(saver, ""):
                    logger.warning("%s is being saved again", saver.file.path)

    def _begin_timed_round(self) -> None:
        if not self._stopped:
            _begin_round([saver for saver in self._savers.values() if not (saver.is_saved or saver.due)])


@dataclass
class _DueSave:
    """One replica's part in a round."""

    carried: set[Version]  # the orders that the round has written: each goes into its first file alone
    may_wait: bool  # in memory, if a step comes before its turn to be written
    point: Version | None = None
    keep: Version | None = None
    order: Header | None = None
    state: State | None = None
    copied: bool = False


def _begin_round(
    savers: Sequence["_Saver"], point: Version | None = None, commands: Mapping[str, Header] | None = None
) -> None:
    carried, nbytes = set[Version](), 0
    for saver in reversed(savers):
        training = saver.training
        nbytes += 3 * training.train_state.gradient_bytes  # the weights, and Adam's moments
        due = _DueSave(carried, nbytes <= _COPY_BYTES)
        with training.changed:
            if point and commands:
                command = commands[saver.file.owner.uid]
                if saver.due or training.version != Version.read(command["current"]):
                    continue
                due.point = point._replace(step=training.version.step)
                due.keep = Version.read(command["keep"]) if command["keep"] else None
            due.order, saver.due = training.order, due


class _Saver:
    """One replica and its file."""

    def __init__(self, replica: HostedReplica, folder: Path) -> None:
        assert replica.training
        self.training: TrainedReplica = replica.training
        train_state = self.training.train_state
        owner = Owner(replica.uid, replica.identity, type(train_state.optimizer).__name__)
        self.file = CheckpointFile(folder, owner)
        self._former = owner._replace(identity=replica.former_identity)  # as release 0.1.0 wrote it
        self.due: _DueSave | None = None
        self.failure = ""  # of the last save
        self._saved, self._ticks = Version(), 0
        # An attention mask holds -inf from the start.
        self._masks = set(_keys_not_finite(replica.module.state_dict()))
        self._buffers = dict(replica.module.named_buffers(remove_duplicate=False))

    @property
    def is_saved(self) -> bool:
        return self.training.version in (self._saved, SPOILED)

    @property
    def loss(self) -> str:
        """What a failed step has cost, if nothing has put it right."""
        if self.training.version != SPOILED:
            return ""
        uid, path = self.file.owner.uid, self.file.path
        return f"a step of {uid} failed midway, so {path} stays at step {self._saved.step}"

    def tick(self) -> bool:
        """Whether it has been unsaved for long enough."""
        self._ticks = 0 if self.is_saved else self._ticks + 1
        return self._ticks >= _TICKS

    def resume(self, adopt: bool) -> None:
        if (found := self.file.read()) is None:
            self.file.drop_points()  # of a run whose checkpoints have been removed
            return
        owner, state = found
        own, named = self.file.owner, f"checkpoint {self.file.path}"
        if owner.optimizer != own.optimizer:
            raise CheckpointError(
                f"{named} was trained with {owner.optimizer}, not {own.optimizer}: use that --optimizer, or "
                "keep only its weights by giving it to --weights, with another --checkpoint-dir"
            )
        if misfit := _misfit(state["weights"], self.training.train_state.module.state_dict()):
            raise CheckpointError(
                f"{named} does not fit {own.uid} ({misfit}): check --module and --arg, "
                "or choose another --checkpoint-dir"
            )
        if owner not in (own, self._former) and not adopt:
            raise CheckpointError(
                f"{named} is of {owner.uid} with identity {owner.identity}, and this is {own.uid} with "
                f"{own.identity}: the module's code, attributes, globals or files, --arg, --seed, "
                "--weights or --train has changed. Add --adopt-checkpoint to resume from it all the same, or "
                "choose another --checkpoint-dir"
            )
        if owner != own and state["version"].is_first:  # it was reset, so the module's own are the weights
            state["weights"] = None
        try:
            self.training.restore(state)
        except (LookupError, ValueError) as error:
            raise CheckpointError(
                f"{named} does not fit {own.uid} ({error}): keep only its weights by giving it to --weights, "
                "with another --checkpoint-dir"
            ) from None
        if owner == own:
            self._saved = self.training.version
        else:  # left unsaved, so that the next save signs it over
            self.file.adopted = owner
        logger.info("resumed %s at step %d from %s", own.uid, self.training.version.step, self.file.path)

    def before_change(self) -> None:
        if (due := self.due) and not due.copied:
            if due.may_wait:
                with suppress(MemoryError, RuntimeError):  # the step goes on, and this round without it
                    self._copy(due)
            else:
                self.save(lambda copy: copy())

    def save(self, turn: Turn | None = None) -> None:
        """Writes what is due, and sets `failure`."""
        if not (due := self.due):
            return
        try:
            if not due.copied:
                turn(partial(self._copy, due)) if turn else self._copy(due, in_turn=False)
            if state := due.state:
                self._write(due, state)
                self._saved, self.failure = state["version"], ""
        except Exception as error:  # whatever it is, the server goes on and the other experts are saved
            reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
            self.failure = f"cannot save {self.file.owner.uid} to {self.file.path}: {reason}"
        self._ticks = -1 if due.point else 0  # the timer lets the next point come first
        if self.due is due:
            self.due = None

    def _copy(self, due: _DueSave, in_turn: bool = True) -> None:
        with self.training.changed:  # a step holds this
            if due.copied or self.training.version == SPOILED:
                return
            try:
                state = self.training.snapshot()
                if not in_turn:  # a running forward has put scratch copies in the buffers' places
                    buffers = {name: one for name, one in self._buffers.items() if name in state["weights"]}
                    state["weights"] |= copy_to_host(buffers)
                due.state = state
            finally:
                due.copied = True

    def _write(self, due: _DueSave, state: State) -> None:
        bad = [key for key in _keys_not_finite(state["weights"]) if key not in self._masks]
        bad += [f"the optimizer's state for {key}" for key in _keys_not_finite(state["moments"])]
        if bad:
            raise CheckpointError(f"{bad[0]} is not finite, so the last good checkpoint is kept")
        if due.point:
            self.file.drop_points(keep=[due.keep, due.point])
        if self.file.write({**state, "order": None if as_of(due.order) in due.carried else due.order}):
            due.carried.add(as_of(due.order))
        if due.point:
            self.file.add_point(due.point, {**state, "order": None})


def _keys_not_finite(values: Mapping[str, Any]) -> list[str]:
    return [key for key, value in values.items() if not_finite(flatten(value)[1])]


def _misfit(stored: Mapping[str, Any], own: Mapping[str, Any]) -> str | None:
    def describe(weights: Mapping[str, Any], key: str) -> str:
        return str(list(getattr(weights[key], "shape", ()))) if key in weights else "missing"

    for key in {**own, **stored}:
        if describe(stored, key) != describe(own, key):
            return f"{key} is {describe(stored, key)} in the file and {describe(own, key)} in the module"
    return None
