"""Which codec each tensor of a request, and of its reply, travels in."""

from collections.abc import Iterable, Mapping, Sequence

from experts.errors import UsageError
from experts.wire.codecs import CODECS, RAW
from experts.wire.frames import Header, Op

DIRECTIONS = ("inputs", "outputs", "output_grads", "input_grads")

Choice = str | Sequence[str]  # for all tensors, or for each in turn
Setting = Choice | Mapping[str, Choice] | None


class Compression:
    """Raises UsageError. A direction, or a tensor, that is not named travels as it is."""

    def __init__(self, setting: Choice | Mapping[str, Choice]) -> None:
        given = setting if isinstance(setting, Mapping) else dict.fromkeys(DIRECTIONS, setting)
        if unknown := [key for key in given if key not in DIRECTIONS]:
            raise UsageError(
                f"compression has no direction {unknown[0]!r}; they are: {', '.join(DIRECTIONS)}"
            )
        self._inputs, self._outputs, self._output_grads, self._input_grads = (
            _read(given.get(direction, "none")) for direction in DIRECTIONS
        )

    def header(self, op: Op, request: Header, count: int) -> Header:
        """What to add to a request of `count` tensors."""
        if op is not Op.BACKWARD:
            return {"codecs": _pick(self._inputs, range(count)), "reply_codecs": self._outputs}
        given, wanted = request["given"], request["wanted"]
        replayed = _pick(self._inputs, range(count - len(given)))  # as its forward had them
        return {
            "codecs": _pick(self._output_grads, given) + replayed,
            "reply_codecs": _pick(self._input_grads, wanted),
        }


def _read(choice: Choice) -> int | list[int]:
    names = choice if isinstance(choice, list | tuple) else [choice]
    if unknown := [name for name in names if not isinstance(name, str) or name not in CODECS]:
        raise UsageError(f"compression {unknown[0]!r} is not one of: {', '.join(CODECS)}")
    return CODECS[choice] if isinstance(choice, str) else [CODECS[name] for name in choice]


def _pick(codecs: int | list[int], positions: Iterable[int]) -> list[int]:
    return [
        codecs if isinstance(codecs, int) else codecs[at] if at < len(codecs) else RAW for at in positions
    ]
