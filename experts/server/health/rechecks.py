"""Now and then a server runs its device and its experts on problems whose results it knows."""

import logging
import math
import time
import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

import torch

from experts.errors import Busy, DeviceKilled, one_line
from experts.server.compute.device_errors import is_inputs_doing, is_out_of_memory
from experts.server.compute.execution import Inputs, Outputs, Program
from experts.server.health.known_result import KnownResult
from experts.server.health.module_state import ModuleState
from experts.server.hosting import trials
from experts.server.hosting.replica import HostedReplica
from experts.server.schedule.queue import QueuedTask, Task
from experts.server.schedule.worker import Worker

logger = logging.getLogger(__name__)

ROUND_S = 15.0  # from the start of one round over all experts to the next, if their cost allows
_REST = 125  # times as long as a recheck took, before the next: under 1% of the device's time
_TURN_S = 0.02  # after this a turn starts no further recheck, since calls may be waiting
_FIRST_TURN_S = 0.25  # at start-up. The experts that it does not reach are first run in a later turn
_LONGEST_S = 1.0  # a call that took longer is not made again
_MAX_INPUT_BYTES, _MAX_KEPT_BYTES = 4 << 20, 64 << 20  # of one call, and of all that are kept
_TRIES = 8  # calls that are looked at for a small one
_GIVE_UP_S = 10.0  # past a recheck's usual time, its server counts as hung


class Rechecks:
    """Once `failure` is set the server must end. `tend` and `hurry` need no turn on the device."""

    def __init__(self, device: torch.device, frozen: bool, worker: Worker) -> None:
        self.failure = ""
        self._device, self._frozen, self._worker = device, frozen, worker
        self._states: dict[str, ModuleState] = {}
        self._known: dict[str, KnownResult] = {}  # by uid; the experts of one call share one
        self._examples: dict[str, Inputs] = {}  # by architecture
        self._kept_bytes, self._freed = 0, deque[int]()
        self._round, self._urgent = deque[str](), deque[str]()
        self._job: QueuedTask | None = None
        self._round_at = self._turn_at = 0.0
        self._give_up_at = math.inf
        self._device_is_right = not self._device_fault()  # one that cannot do the problem is not held to it
        worker.after_error = self.after_error

    def add(self, replica: HostedReplica) -> None:
        """After its trials, and before any call."""
        module = replica.module
        if hasattr(module, "stands_for"):
            module = module.get_submodule("shard")
        if any(getattr(part, "recheck", True) is False for part in module.modules()):
            return
        state = self._states[replica.uid] = ModuleState(module, self._frozen)
        if not replica.example_inputs:
            replica.calls_to_sample = _TRIES
            return
        with suppress(Exception):  # then only its device is rechecked
            if (inputs := self._examples.get(replica.architecture)) is None:
                made = trials.example(replica, 2)
                inputs = made._replace(mode=made.mode._replace(grad=False), wanted=())
            if replica.architecture in self._examples or self._make_room(inputs):
                self._examples[replica.architecture] = inputs
                self._known[replica.uid] = KnownResult(Program.of(replica), inputs, [state])

    def remove(self, uid: str) -> None:
        self._states.pop(uid, None)
        self._known = {
            key: known
            for key, known in self._known.items()
            if all(part.replica.uid != uid for part in known.program.parts)
        }

    def sample(self, program: Program, inputs: Inputs) -> KnownResult | None:
        """Before a call to an expert that has no examples. If it will do as one, `keep` it afterwards."""
        program.parts[0].replica.calls_to_sample -= 1
        states = [state for part in program.parts if (state := self._states.get(part.replica.uid))]
        if len(states) < len(program.parts) or not self._make_room(inputs):
            return None
        known = KnownResult(program, inputs._replace(tensors=[one.clone() for one in inputs.tensors]), states)
        weakref.finalize(known, self._freed.append, _size(inputs))
        return known

    def keep(self, known: KnownResult, outputs: Outputs) -> None:
        if outputs.compute_s <= _LONGEST_S:
            with suppress(Exception):  # the call has succeeded, and must not fail for this
                known.learn(outputs)
                for part in known.program.parts:
                    part.replica.calls_to_sample = 0
                    self._known.setdefault(part.replica.uid, known)

    def start(self) -> None:
        """Learns the first results."""
        self._worker.call(lambda: self._turn(_FIRST_TURN_S, learning=True))

    def hurry(self, uids: Iterable[str]) -> None:
        """These are in doubt."""
        self._urgent.extend(uids)

    def after_error(self) -> DeviceKilled | None:
        """In the turn of a job that has failed, so that no other runs on a device that it has killed.

        Returns what to tell its caller instead, if the same inputs would kill the next device too.
        """
        if self.failure or not (fault := self._lasting_fault()):
            return None
        self.fail(fault)
        return DeviceKilled(fault) if is_inputs_doing(fault) else None

    def fail(self, why: str) -> None:
        """No job starts after this, and no result is sent."""
        self.failure = self.failure or why
        self._worker.stop(0)

    def tend(self) -> None:
        """One thread calls this often. It never waits, since the device may hang."""
        if self._job and self._job.wait(0):
            if error := self._job.error:
                logger.debug("a recheck did not finish: %r", error)
            self._job = None
        due_at = self._turn_at if self._round else max(self._turn_at, self._round_at)
        if not (self._job or self.failure) and (self._urgent or time.monotonic() >= due_at):
            job = QueuedTask(Task(lambda: self._turn(_TURN_S), _TURN_S), "", self)
            with suppress(Busy):
                self._worker.submit(job, as_guest=False)
                self._job = job

    def abandoned(self) -> bool:
        return time.monotonic() > self._give_up_at

    def beat(self) -> None:
        """No client waits for a recheck."""

    def _turn(self, longest_s: float, learning: bool = False) -> None:
        began = time.monotonic()
        if not self._round and began >= self._round_at:
            self._round, self._round_at = deque(self._known), began + ROUND_S
        try:
            self._give_up_at = began + _GIVE_UP_S
            if fault := self._lasting_fault():
                self.fail(fault)
            while (self._urgent or self._round) and not self.failure and time.monotonic() < began + longest_s:
                urgent = bool(self._urgent)
                known = self._known.get((self._urgent if urgent else self._round).popleft())
                if known and known.usable and (urgent or learning or self._is_due(known)):
                    self._recheck(known)
        finally:
            self._give_up_at, self._turn_at = math.inf, began + _REST * (time.monotonic() - began)

    def _is_due(self, known: KnownResult) -> bool:
        return time.monotonic() >= known.ran_at + max(_REST * known.cost_s, ROUND_S / 2)

    def _recheck(self, known: KnownResult) -> None:
        self._give_up_at = time.monotonic() + _GIVE_UP_S + 2 * known.cost_s
        try:
            if fault := known.fault():
                self.fail(fault)
        except Exception as error:  # its weights may be behind, or its memory full
            logger.debug("%s was not rechecked: %r", known.program.name, error)

    def _make_room(self, inputs: Inputs) -> bool:
        while self._freed:
            self._kept_bytes -= self._freed.popleft()
        if fits := _size(inputs) <= min(_MAX_INPUT_BYTES, _MAX_KEPT_BYTES - self._kept_bytes):
            self._kept_bytes += _size(inputs)
        return fits

    def _lasting_fault(self) -> str:
        return self._device_fault() if self._device_is_right and self._device_fault() else ""

    def _device_fault(self) -> str:
        """Multiplies integers so small that every precision and order of summation gives them exactly."""
        try:
            exact = torch.arange(32 * 32, device="cpu").view(32, 32) % 5 - 2
            given = exact.to(self._device, torch.float32)
            if torch.equal((given @ given.T).cpu().long(), (exact[:, None] * exact).sum(-1)):
                return ""
        except Exception as error:
            return "" if is_out_of_memory(error) else f"its device fails: {one_line(error):.200}"
        return "its device no longer multiplies two matrices correctly"


def _size(inputs: Inputs) -> int:
    return sum(tensor.nbytes for tensor in inputs.tensors)
