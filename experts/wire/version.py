"""Names one exact state of a trained expert."""

from typing import Any, NamedTuple

from experts.errors import FrameError


class Version(NamedTuple):
    """Later states compare greater, also when a loaded checkpoint sets the step back."""

    epoch: int = 0  # the trainer that made it
    commit: int = 0  # that trainer's count of commits, shared by all its experts
    attempt: int = 0  # two attempts at one commit may round differently
    step: int = 0  # optimizer steps that the weights have had

    @classmethod
    def read(cls, value: Any) -> "Version":
        if not isinstance(value, list | tuple) or len(value) != 4 or not all(type(n) is int for n in value):
            raise FrameError(f"malformed version {value!r:.80}")
        return cls(*value)
