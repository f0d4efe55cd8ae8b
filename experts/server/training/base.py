"""What a replica's calls need of a training mode."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from experts.errors import ReplicaFault
from experts.server.training.learner import Learner, Sums, fingerprint
from experts.wire.frames import Header
from experts.wire.messages import Version

State = dict[str, Any]  # "version", "weights" and "moments"


class Training(ABC):
    """Its methods need the device's turn. `on_change` is called whenever the weights have changed."""

    def __init__(self, learner: Learner, on_change: Callable[[], None]) -> None:
        self.learner = learner
        self.version = Version()
        self.changed = threading.Condition()  # held while the weights change
        self._on_change = on_change

    def standing(self) -> tuple[str, str]:
        """The state to publish, and why. Any thread may ask."""
        return "serving", ""

    @abstractmethod
    def check_call(self, floor: Version | None, exactly: Version | None) -> None:
        """Raises Behind or WeightsChanged unless these weights will do."""

    @abstractmethod
    def counts(self, credit: Header) -> bool:
        """Whether the backward with this credit has yet to be counted here."""

    @abstractmethod
    def add(self, credit: Header, sums: Sums, rows: int) -> None: ...

    def snapshot(self) -> State:
        return {"version": self.version, "weights": self.learner.weights(), "moments": self.learner.moments()}

    def restore(self, state: State) -> None:
        """Raises ValueError, with nothing changed, if the state does not fit."""
        version = Version.read(state["version"])
        self.learner.restore(state["weights"], state["moments"])
        self._moved_to(version)

    def _moved_to(self, version: Version) -> None:
        self.version = version
        self._on_change()


def sign(state: State) -> State:
    return {**state, "fingerprint": fingerprint([state["weights"], state["moments"]])}


def verify(state: State) -> State:
    if state["fingerprint"] != fingerprint([state["weights"], state["moments"]]):
        raise ReplicaFault("its state does not match its fingerprint")
    return state
