"""A client's adapters on a frozen expert: for the length of a call, its weights give way to adapted ones.

Only the thread whose turn it is on the device may apply them, so no other call ever meets them.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from experts.errors import UsageError
from experts.row_groups import by_groups, groups_of
from experts.server.compute.low_rank import AdaptedWeight, Term

WeightTerms = Mapping[str, Sequence[Term]]  # one adapter's, by the names of their weights

_LINEAR = ("Linear", "Conv1D")  # their forward is one product with the weight


@dataclass
class HostedAdapter:
    """Of one part of a request. With `choices`, each row has one of the `adapters`, or none for -1."""

    module: nn.Module
    adapters: Sequence[WeightTerms]
    choices: Sequence[int] | None = None
    leaves: Sequence[Tensor] = ()  # whose gradients a backward returns
    key: Hashable = None  # calls with equal keys compute the same
    _is_applied: bool = False

    def without_dropout(self) -> "HostedAdapter":
        if not any(term.dropout for one in self.adapters for own in one.values() for term in own):
            return self
        adapters = [
            {key: [term._replace(dropout=0.0) for term in own] for key, own in one.items()}
            for one in self.adapters
        ]
        return replace(self, adapters=adapters)

    def only(self, choice: int) -> "HostedAdapter":
        return HostedAdapter(self.module, [self.adapters[choice] if choice >= 0 else {}])

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.choices and not self.mixes_rows():
            return by_groups(self.choices, partial(self._run_only, function), *args, **kwargs)
        with nullcontext() if self._is_applied else self.applied():  # as in a backward that recomputes
            return function(*args, **kwargs)

    def mixes_rows(self) -> bool:
        """Whether one pass will do for all choices, since each adapted module gets the rows in their order.

        Only the block can say so of itself. A list of experts and a stack of another kind sort their tokens.
        """
        if not getattr(self.module, "keeps_rows_in_order", False):
            return False
        for key in {key for one in self.adapters for key in one}:
            owner, _, weight = self._find(key, ())
            is_stack = hasattr(owner, "is_transposed")
            has_weights_below = any(next(one.parameters(), None) is not None for one in owner.children())
            if (
                has_weights_below
                or (weight.ndim > 2 and not is_stack)
                or any(map(str.isdigit, key.split(".")))
            ):
                return False
        return True

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Raises UsageError if a term fits none of the module's weights."""
        with ExitStack() as stack:
            for key, terms in (self._by_rows(stack) if self.choices else self.adapters[0]).items():
                owner, name, weight = self._find(key, terms)
                put, adapted = partial(_put, owner, name), AdaptedWeight(weight.detach(), terms, key)
                stack.callback(put, weight)
                if owner is self.module:
                    put(adapted)
                else:  # as in peft, whoever reads the weight without calling its module gets no term
                    stack.enter_context(owner.register_forward_pre_hook(partial(put, adapted)))
                    stack.enter_context(owner.register_forward_hook(partial(put, weight), always_call=True))
            self._is_applied = True
            stack.callback(setattr, self, "_is_applied", False)
            yield

    def _by_rows(self, stack: ExitStack) -> WeightTerms:
        """The terms of linear layers, each for its rows. Any other module runs once for each choice."""
        choices, linear = self.choices or (), dict[str, list[Term]]()
        others: dict[nn.Module, list[dict[str, Sequence[Term]]]] = {}
        for choice, rows in groups_of(choices).items():
            own = torch.tensor(rows), len(choices)
            for key, terms in self.adapters[choice].items() if choice >= 0 else ():
                owner, name, _ = self._find(key, ())
                if type(owner).__name__ in _LINEAR:
                    linear.setdefault(key, []).extend(term._replace(rows=own) for term in terms)
                else:
                    others.setdefault(owner, [{} for _ in self.adapters])[choice][name] = terms
        for owner, adapters in others.items():
            stack.callback(_restore_forward, owner, vars(owner).get("forward"))
            run = partial(HostedAdapter(owner, adapters)._run_only, owner.forward)
            vars(owner)["forward"] = partial(by_groups, choices, run)
        return linear

    def _run_only(self, function: Callable[..., Any], choice: int, /, *args: Any, **kwargs: Any) -> Any:
        return self.only(choice).run(function, *args, **kwargs)

    def _find(self, key: str, terms: Sequence[Term]) -> tuple[nn.Module, str, Tensor]:
        *path, name = key.split(".")
        owner: Any = self.module
        for word in path:
            owner = None if owner is None else owner._modules.get(word)
        if owner is None or (weight := owner._parameters.get(name)) is None:
            raise UsageError(f"the adapter is for {key:.200}, and the expert has no such weight")
        shape = weight.shape
        for a, b, *_ in terms:
            rank = a.shape[-2:-1]
            if len(shape) < 2 or (a.shape, b.shape) != (shape[:-2] + rank + shape[-1:], shape[:-1] + rank):
                raise UsageError(
                    f"{key} is {list(shape)}, which an adapter's {list(b.shape)} @ {list(a.shape)} is not"
                )
        return owner, name, weight


def _put(owner: Any, name: str, weight: Tensor, *_: Any) -> None:
    owner._parameters[name] = weight


def _restore_forward(owner: nn.Module, own: Callable[..., Any] | None) -> None:
    del vars(owner)["forward"]
    if own:
        vars(owner)["forward"] = own
