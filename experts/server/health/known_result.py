"""A forward whose result is known, and the verdict on running it again. All of it needs the device's turn."""

import pickle
import random
import time
from collections.abc import Sequence
from contextlib import suppress

import numpy
import torch

from experts.packed import PackedWeight
from experts.scalars import read_all
from experts.server.compute import execution
from experts.server.compute.execution import Inputs, Outputs, Part, Program
from experts.server.health.module_state import ModuleState, writes_to
from experts.server.hosting import identity
from experts.wire.frames import to_bytes

_SUMS = 251  # stand for a tensor of any size. A prime, so that no sum is over a row that adds up to zero
_TOLERANCE = 0.02  # of the largest sum: a kernel that is tuned or compiled anew may round to 16 bits inside
_RERUNS, _RERUNS_S = 30, 2.0  # that must all be wrong: as many as fit in that time, and at least two


class KnownResult:
    """It counts only for the weights that gave it, and is learnt anew when they have been trained.

    No search finds every kind of state, so another result is a fault only with evidence against state.
    """

    def __init__(self, program: Program, inputs: Inputs, states: Sequence[ModuleState]) -> None:
        """Keeps `inputs`, which nobody else may change."""
        parts = [Part(part.replica, part.rows, training=part.training) for part in program.parts]
        self.program, self._inputs, self._states = Program(parts, program.join), inputs, states
        self.usable = True  # not if the module's results may change by themselves
        self.cost_s, self.ran_at = 0.0, time.monotonic()
        self._sums = torch.empty(0)
        self._weights: object = None  # which ones gave them
        self._repeated = False  # they have come twice, bit for bit
        self._weight_sums = ""
        self._latest, self._calls = self._sums, self._count_calls()  # as of the last run
        self._harmless: set[object] = set()  # the kinds of call after which the result was the same

    def learn(self, outputs: Outputs) -> None:
        self._sums, self._weights, self._repeated = _sums_of(outputs), self._marks(), False
        self._latest, self._calls, self._weight_sums = self._sums, self._count_calls(), self._sum_weights()
        self.cost_s = outputs.compute_s
        if _has_nan(outputs):
            self._weights = None  # nothing to hold it to

    def fault(self) -> str:
        """Runs it. Says what is wrong, if only a broken server explains it. Raises what the module does."""
        self.ran_at = time.monotonic()
        if not (outputs := self._run(self._inputs)):
            return ""
        sums, calls = _sums_of(outputs), self._count_calls()
        since = {kind for kind, _ in calls.items() - self._calls.items()}
        if self._weights != self._marks():
            self.learn(outputs)
            return ""
        if self._gap(sums, outputs):
            broken = _has_nan(outputs) or self._sum_weights() != self._weight_sums
            outside = any(part.replica.files for part in self.program.parts)
            if outside and not broken:
                self.learn(outputs)  # a clock or a file may explain it, and its weights are still watched
                return ""
            self.usable = broken or (self._repeated and since <= self._harmless)
            return self._confirm(sums, outside) if self.usable else ""
        self._harmless = self._harmless | since if torch.equal(sums, self._latest) else set()
        self._latest, self._calls = sums, calls
        if not self._repeated:  # until then, a slow drift may be the module's own
            self._sums, self._repeated = sums, torch.equal(sums, self._sums)
        self.cost_s = outputs.compute_s
        return ""

    def _confirm(self, first: torch.Tensor, outside: bool) -> str:
        checksum, until, gap = self._checksum(), time.monotonic() + _RERUNS_S, 0.0
        for count in range(_RERUNS):
            if count >= 2 and time.monotonic() > until:
                break
            if not (outputs := self._run(self._inputs)):
                return ""
            sums = _sums_of(outputs)
            if not (gap := self._gap(sums, outputs)) or not (
                self._repeated or outside or torch.equal(sums, first)
            ):
                self.usable = self._repeated  # or it draws on something that we cannot see
                return ""
        # Some write to their weights' `.data` in training mode, as a quantizer does to its codebook.
        training = self._inputs.mode._replace(training=True)
        state = self._inputs.random_state or to_bytes(torch.get_rng_state())
        with suppress(Exception):  # it may be meant for inference alone
            self._run(self._inputs._replace(mode=training, random_state=state))
        self.usable &= self._checksum() == checksum
        name = self.program.name
        return f"{name} no longer gives its earlier result: it is off by {gap:.0%}" if self.usable else ""

    def _run(self, inputs: Inputs) -> Outputs | None:
        """None if it has shown state of its own, or may have drawn on Python's or numpy's generator."""
        self.usable &= not any(state.changed() for state in self._states)
        if not self.usable:
            return None
        marks, generators = self._marks(), _other_generators()
        own = inputs._replace(tensors=[tensor.clone() for tensor in inputs.tensors])
        outputs = execution.forward(self.program, own, counted=False)
        self.usable = marks == self._marks() and not any(state.changed() for state in self._states)
        return outputs if self.usable and generators == _other_generators() else None

    def _gap(self, sums: torch.Tensor, outputs: Outputs) -> float:
        """As a share of the known result, or 0 if rounding may explain it."""
        if sums.shape != self._sums.shape:
            return 1.0
        if not len(sums):
            return 0.0
        floats = [tensor for tensor in (*outputs.tensors, *self._tensors()) if tensor.is_floating_point()]
        tolerance = max(_TOLERANCE, *(torch.finfo(tensor.dtype).eps ** 0.5 for tensor in floats))
        largest = torch.maximum(self._sums.abs().amax(1), sums.abs().amax(1)).clamp(min=1e-4)
        gap = float(((sums - self._sums).abs().amax(1) / largest).max())
        return gap if gap > tolerance else 0.0

    def _tensors(self) -> list[torch.Tensor]:
        return [one for part in self.program.parts for one in identity.weights(part.replica.module).values()]

    def _marks(self) -> object:
        return execution.versions(self.program), sum(map(writes_to, self._tensors()))

    def _count_calls(self) -> dict[object, int]:
        """For each kind of call, a number that each such call changes."""
        counts: dict[object, int] = {}
        for replica in (part.replica for part in self.program.parts):
            counts |= {(replica.uid, mode): rows for mode, rows in replica.rows_at.items()}
            counts[replica.uid, "backward"] = replica.backward_rows
        return counts

    def _sum_weights(self) -> str:
        """Far cheaper than a checksum, which would be due after each step of training."""
        plain = [one.detach() for one in self._tensors() if type(one) in (torch.Tensor, torch.nn.Parameter)]
        sums = [one.sum() for one in plain if one.is_floating_point() and one.element_size() > 1]
        packed = [part for one in self._tensors() if isinstance(one, PackedWeight) for part in one.parts]
        sums += [part.sum(dtype=part.dtype) for part in packed if not part.is_floating_point()]
        return repr(read_all(sums))

    def _checksum(self) -> str:
        return identity.checksum(self._tensors())


def _has_nan(outputs: Outputs) -> bool:
    return any(tensor.is_floating_point() and tensor.float().isnan().any() for tensor in outputs.tensors)


def _sums_of(outputs: Outputs) -> torch.Tensor:
    """[tensors, _SUMS]. Integers are left out, since rounding can change an argmax."""
    rows = [torch.empty(0, _SUMS, dtype=torch.float32, device="cpu")]
    for tensor in outputs.tensors:
        if tensor.is_floating_point():
            flat = tensor.detach().flatten().float().nan_to_num(0, 0, 0).clamp(-1e30, 1e30)
            rows.append(torch.nn.functional.pad(flat, (0, -len(flat) % _SUMS)).view(-1, _SUMS).sum(0).cpu())
    return torch.vstack(rows)


def _other_generators() -> object:
    return random.getstate(), pickle.dumps(numpy.random.get_state())
