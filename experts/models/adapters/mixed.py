"""peft's `adapter_names`: a call has one set of terms, so each adapter's rows make a call of their own."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from experts.errors import UsageError
from experts.pipeline.sequential import Chain
from experts.pipeline.session import InferenceSession

rows_adapter: ContextVar[str | None] = ContextVar("rows_adapter", default=None)


def by_adapter(names: Sequence[str], rows: int, run: Callable[[str, Tensor], Tensor]) -> Tensor:
    """`run` gives the outputs of an adapter's rows."""
    if len(names) != rows:
        raise UsageError(f"adapter_names has {len(names)} names, for {rows} rows")
    groups, outputs = _groups(names), []
    for name, own in groups.items():
        token = rows_adapter.set(name)
        try:
            outputs.append(run(name, torch.tensor(own, device="cpu")))
        finally:
            rows_adapter.reset(token)
    order = torch.tensor([row for own in groups.values() for row in own], device="cpu")
    return torch.cat(outputs)[order.argsort()]


def rows_of(given: Tensor | None, rows: Tensor) -> Any:
    """One that has a single row is for them all."""
    return given if given is None or len(given) == 1 else given[rows]


class MixedSession:
    """Does what a `RemoteCache` asks of a session, with one for each adapter's rows."""

    def __init__(self, chain: Chain, names: Sequence[str]) -> None:
        self.names = list(names)
        self._sessions: dict[str, InferenceSession] = {
            name: chain.inference_session() for name in _groups(names)
        }

    @property
    def position(self) -> int:
        return self._sessions[self.names[0]].position

    @property
    def rows(self) -> int:
        return sum(session.rows for session in self._sessions.values())

    def step(self, hidden: Tensor, *per_row: Tensor | None, tail: int | None) -> Tensor:
        def run(name: str, rows: Tensor) -> Tensor:
            return self._sessions[name].step(
                hidden[rows], *(rows_of(one, rows) for one in per_row), tail=tail
            )

        position = self.position
        try:
            return by_adapter(self.names, len(hidden), run)
        except BaseException:
            self.rewind(position)
            raise

    def rewind(self, position: int) -> None:
        for session in self._sessions.values():
            session.rewind(position)

    def reorder(self, index: Tensor) -> None:
        order = index.tolist()
        for name, own in _groups(self.names).items():
            places = {row: at for at, row in enumerate(own)}
            if kept := [places[row] for row in order if row in places]:
                self._sessions[name].reorder(kept)
            else:
                self._sessions.pop(name).close()
        self.names = [self.names[row] for row in order]

    def reset(self) -> None:
        for session in self._sessions.values():
            session.reset()

    def close(self) -> None:
        for session in self._sessions.values():
            session.close()


def _groups(names: Sequence[str]) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = {}
    for row, name in enumerate(names):
        groups.setdefault(name, []).append(row)
    return groups
