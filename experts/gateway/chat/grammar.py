"""Writes the grammar of an assistant's turn, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from experts.gateway.chat.formats import ReasoningFormat, Spelling

# With free white space, a model that would rather not go on writes blanks until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """Each method returns an expression, and adds the rules that this needs."""

    def __init__(self, markers: Mapping[str, int]) -> None:
        """`markers` are the added tokens, which have to be named by their ids."""
        self._markers, self._rules = markers, ["TEXT: /(?s:.*)/"]

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def literal(self, text: str) -> str:
        return " ".join(
            f"<[{self._markers[piece]}]>" if piece in self._markers else json.dumps(piece, ensure_ascii=False)
            for piece in self._split(text)
        )

    def text_until(self, marker: str, pattern: str = "") -> str:
        """`pattern` matches other ways to write the marker's first token, or its text up to that."""
        first, *rest = self._split(marker)
        ways = [self._rule(f"TEXT /{pattern}/", "[lazy]")] if pattern else []
        plain = f"TEXT {self.literal(first)}"
        ways.append(plain if first in self._markers else self._rule(plain, "[lazy]"))
        return f"({' | '.join(ways)}) {self.literal(''.join(rest))}"

    def json(self, schema: Mapping[str, Any], strict: bool = True) -> str:
        """Unless `strict`, keywords that cannot be enforced are passed over."""
        return self._rule(f"%json {json.dumps({**schema, 'x-guidance': {**_LAYOUT, 'lenient': not strict}})}")

    def reasoning(self, reasoning: ReasoningFormat, begun: bool) -> str:
        gap = "" if reasoning.headers else r"/\n{1,2}/?"
        rest = f"{self.text_until(reasoning.closer)} {gap}"
        return rest if begun else f"({gap} {self.literal(reasoning.opener)} {rest})?"

    def calls(self, spelling: Spelling, functions: Sequence[Mapping[str, Any]], several: bool) -> str:
        """What follows the opener."""
        head, middle, tail = spelling.around_name_and_arguments()
        choices = (
            f"{self.literal(head + one['name'] + middle)} "
            + self.json({"type": "object", **one["parameters"]}, one["strict"])
            for one in functions
        )
        call = self._rule(f"({' | '.join(choices)}) {self.literal(tail)}")
        more = f"({self.literal(spelling.between)} {call})*" if several and spelling.between else ""
        return f"{call} {more} {self.literal(spelling.closer)}"

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def _split(self, text: str) -> list[str]:
        pieces = [""]
        for piece in re.split(r"(<[^<>]+>|\[/?[A-Z_]+\])", text):
            if piece in self._markers:
                pieces += [piece, ""]
            else:
                pieces[-1] += piece
        return [piece for piece in pieces if piece]
