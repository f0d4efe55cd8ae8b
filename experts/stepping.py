"""What trainers and servers both know of optimizers: which are torch's, and what a failed step changed."""

from typing import Any

import torch

OPTIMIZERS = {
    name: kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and name != "Optimizer"
}
KIND = "optimizer"  # in a group's settings and in a weight's moments: which of those they are for


class StepWatch:
    """Make it just before the step."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        self._states = {weight: state for weight, state in optimizer.state.items() if state}
        # Other code may write through `.data` or a kernel of its own, which torch does not count.
        counted = type(optimizer).__module__.startswith("torch.optim.") and not any(
            group.get("fused") for group in optimizer.param_groups
        )
        self._before = self._writes() if counted else None

    def undo(self) -> bool:
        """Whether all is surely as before the step. State that the step began to make is dropped."""
        if self._before != self._writes():
            return False
        for weight in self._weights:
            if weight not in self._states:
                self._optimizer.state.pop(weight, None)
        return True

    def _writes(self) -> list[Any]:
        values = [*self._weights, *(weight.grad for weight in self._weights)]
        values += [value for state in self._states.values() for value in state.values()]
        return [(id(one), one._version) if isinstance(one, torch.Tensor) else one for one in values]
