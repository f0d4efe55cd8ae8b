"""Sorts the tokens of an assistant's turn into reasoning, content and tool calls, as they come."""

import json
import secrets
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from experts.errors import one_line
from experts.gateway.job import Token
from experts.gateway.problems import Problem

_REASONING = ("reasoning_content", "thinking", "reasoning")  # response templates differ


@dataclass
class Delta:
    content: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)  # as OpenAI streams them, each whole

    def extend(self, later: "Delta") -> None:
        self.content += later.content
        self.reasoning += later.reasoning
        self.calls += later.calls


class TurnReader:
    """The parser reads ids, so that a marker which the model only spells out, as in a quote, stays text."""

    def __init__(self, parser: ResponseParser | None, unread: Container[int], several: bool) -> None:
        self.call_count = 0
        self._parser, self._unread, self._several = parser, unread, several
        self._held: list[Token] = []  # their text may yet turn out to be a stop sequence
        self._region = "content"
        self._follow(parser.initial_events if parser else (), Delta())

    def add(self, token: Token) -> Delta:
        """Raises Problem if the model has finished a call that cannot be read."""
        if not self._parser:
            return Delta(token.text)
        delta, stopped = Delta(), token.finish == "stop_sequence"
        self._held.append(token)
        try:
            if not stopped and (token.settled or token.finish):
                ids = [one.id for one in self._held if one.id not in self._unread]
                self._held = []
                self._follow(self._parser.feed(ids), delta)
            if token.finish:
                region = self._region
                self._follow(self._parser.finalize()[1], delta, cut=token.finish == "length")
                self._write(region, "".join(one.text for one in self._held), delta)
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            if token.finish != "length":  # which tells the client why the call is missing
                raise Problem(
                    f"the model wrote a tool call that cannot be read: {one_line(error):.300}"
                ) from None
        return delta

    def _follow(self, events: Iterable[dict[str, Any]], delta: Delta, cut: bool = False) -> None:
        for event in events:
            self._region = "content" if event["type"] == "region_close" else event["field"]
            if event["type"] == "region_chunk":
                self._write(event["field"], event["text"], delta)
            elif event["type"] == "region_close" and event["field"] == "tool_calls" and not cut:
                for call in event["value"] if isinstance(event["value"], list) else [event["value"]]:
                    if self._several or not self.call_count:
                        delta.calls.append(self._describe(call["function"]))
                        self.call_count += 1

    @staticmethod
    def _write(region: str, text: str, delta: Delta) -> None:
        if region in _REASONING:
            delta.reasoning += text
        elif region != "tool_calls":
            delta.content += text

    def _describe(self, function: dict[str, Any]) -> dict[str, Any]:
        """The name may be of no given tool: an agent tells the model so, which then tries again."""
        if not (isinstance(name := function["name"], str) and name and name.isprintable()):
            raise ValueError(f"its name is {name!r}")
        arguments = function.get("arguments", {})
        if not isinstance(
            arguments := json.loads(arguments) if isinstance(arguments, str) else arguments, dict
        ):
            raise ValueError(f"its arguments are {arguments!r}")
        # Half a surrogate pair stays an escape, since UTF-8 cannot hold it.
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace")
        return {
            "index": self.call_count,
            "id": f"call_{secrets.token_hex(12)}",
            "type": "function",
            "function": {"name": name, "arguments": text.decode()},
        }


class LenientReader:
    """Reads a turn anew as plain text if one of its calls cannot be read. So its calls wait for its end."""

    def __init__(self, reader: TurnReader, make_plain: Callable[[], TurnReader]) -> None:
        self._reader, self._make_plain = reader, make_plain
        self._tokens: list[Token] = []
        self._sent, self._held = Delta(), Delta()

    @property
    def call_count(self) -> int:
        return self._reader.call_count

    def add(self, token: Token) -> Delta:
        self._tokens.append(token)
        try:
            delta = self._reader.add(token)
        except Problem:
            return self._read_anew()
        if not self.call_count:
            self._sent.extend(delta)
            return delta
        self._held.extend(delta)
        return self._held if token.finish else Delta()

    def _read_anew(self) -> Delta:
        self._reader, whole, sent = self._make_plain(), Delta(), self._sent
        for token in self._tokens:
            whole.extend(self._reader.add(token))
        if not whole.reasoning:  # only the model's own template may know its tags
            whole.content = _after(sent.reasoning, whole.content)
        return Delta(_after(sent.content, whole.content), _after(sent.reasoning, whole.reasoning))


def _after(sent: str, whole: str) -> str:
    """The model's own template may have left other whitespace around what was sent."""
    rest = whole.split(sent.strip(), 1)[-1] if sent.strip() else whole
    return rest.removeprefix(sent[len(sent.rstrip()) :])
