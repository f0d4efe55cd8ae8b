"""The gradients that wait on the replicas for a step, as clipping and GradScaler see them."""

import logging
import math
import weakref
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import nn

from experts.client.observe.stopwatch import timed
from experts.client.training.coordinator import Reduced
from experts.client.training.trainer import Trainer
from experts.errors import ExpertsError, NonFiniteGradientError

logger = logging.getLogger(__name__)


class _StandIn(nn.Parameter):
    """Takes the remote weights' place in a group, for code that walks `param_groups`.

    Reading its `grad` sums the remote gradients, and gives 1, or inf if they are not finite. What
    GradScaler then multiplies it by is what the remote gradients are multiplied by.
    """

    read: "weakref.WeakMethod[Callable[[], torch.Tensor]]"

    @property
    def grad(self) -> torch.Tensor | None:
        return read() if (read := self.read()) else None

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        raise ExpertsError("remote gradients cannot be set: use the RemoteOptimizer's zero_grad()")


class RemoteGradients:
    """Summed when first looked at after a backward. Scaling them changes only a factor that is kept here."""

    def __init__(self, trainer: Trainer, assignments: Mapping[str, Sequence[int]]) -> None:
        self._trainer, self._assignments = trainer, assignments
        self._reduced: tuple[int, Reduced] | None = None  # and the ledgers' state that it is of
        self._factor = torch.ones((), dtype=torch.float64, device="cpu")
        self._norms = False  # they cost a pass over the gradients, so they are asked for only once needed

    def stand_in(self) -> nn.Parameter:
        """Make only one, or the factor would be unscaled once for each."""
        stand_in = _StandIn(torch.zeros((), dtype=torch.float64, device="cpu"))
        stand_in.read = weakref.WeakMethod(self._read_factor)
        return stand_in

    def norm(self) -> float:
        """The 2-norm of their mean over the ranks, as scaled so far."""
        if not self._norms:
            self._norms = True
            changes = self._trainer.changes
            if self._reduced and self._reduced[0] == changes and not self._reduced[1].not_finite:
                with timed("commit"):
                    self._reduced = (changes, self._trainer.reduce(self._assignments, True))
        if (reduced := self._reduce()).not_finite:
            return math.inf
        return math.hypot(*reduced.norms) * abs(float(self._factor)) / self._trainer.size

    def multiply(self, factor: float) -> None:
        """Call it after `norm`. A NaN forbids the step."""
        self._factor *= factor

    def scale(self) -> float:
        """What a step multiplies their sum by. Raises NonFiniteGradientError, with the gradients dropped."""
        if bad := self._reduce().not_finite:
            raise NonFiniteGradientError(
                f"the gradient of {'; '.join(bad)} is not finite, so no step was taken"
            )
        if not self._factor.isfinite():
            self._trainer.discard()
            raise NonFiniteGradientError(
                "the gradient of the local weights was not finite when clipped, so no step was taken"
            )
        return float(self._factor) / self._trainer.size

    def _reduce(self) -> Reduced:
        if not self._reduced or self._reduced[0] != self._trainer.changes:
            if float(self._factor) != 1:
                # Unscaled and never stepped: GradScaler skipped it, and `model.zero_grad()` cannot tell us.
                self._trainer.drop_marked()
            with timed("commit"):
                reduced = self._trainer.reduce(self._assignments, self._norms)
            if reduced.not_finite:
                logger.info("the gradient of %s is not finite", "; ".join(reduced.not_finite))
                self._trainer.discard()  # no later backward could mend the sum
            self._reduced = (self._trainer.changes, reduced)
            self._factor.fill_(math.inf if reduced.not_finite else 1.0)
        return self._reduced[1]

    def _read_factor(self) -> torch.Tensor:
        self._reduce()
        self._trainer.mark()
        return self._factor
