"""Plans an assistant's turn: which grammar holds it, and which parser reads it."""

import functools
import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from transformers.utils.chat_parsing import ResponseParser

from experts.gateway.chat import formats
from experts.gateway.chat.formats import CallFormat
from experts.gateway.chat.grammar import Grammar
from experts.gateway.chat.reader import LenientReader, TurnReader
from experts.gateway.chat.template import ChatTemplate
from experts.gateway.problems import Invalid
from experts.gateway.structured_output.constraint import Constraint, GrammarCompiler

_TAIL = 16  # tokens at the end of a prompt, among which a template may have begun the reasoning


@dataclass(frozen=True)
class TurnOptions:
    functions: Sequence[Mapping[str, Any]] = ()  # each has a name, parameters and `strict`
    choice: Literal["none", "auto", "required"] = "auto"
    several: bool = True  # calls
    schema: Mapping[str, Any] | None = None  # of the content
    continues: bool = False  # the last message
    skip_special: bool = True


class Turn:
    def __init__(
        self, template: ChatTemplate, tokenizer: Any, prompt: Sequence[int], options: TurnOptions
    ) -> None:
        """Raises Invalid if a call could come that nothing here would read."""
        self._template, self._tokenizer, self._prompt, self._options = template, tokenizer, prompt, options
        self._may_call = bool(options.functions) and options.choice != "none"
        self._forced = self._may_call and options.choice == "required"
        strict = self._may_call and any(one["strict"] for one in options.functions)
        barred = bool(options.functions) and not self._may_call
        self.constrained = (
            self._forced or strict or options.schema is not None or (barred and tokenizer.is_fast)
        )
        self._shipped = None if self.constrained else getattr(tokenizer, "response_template", None)
        if self._shipped and self._may_call and "tool_calls" not in self._shipped["fields"]:
            self._shipped = None
        self._calls = self._call_format() if self._may_call and not self._shipped else None
        if self._may_call and not tokenizer.is_fast:
            raise Invalid("tools need a model with a tokenizer.json", "tools")
        self._reasoning, self._begun, self._closed = template.reasoning, False, options.continues
        if reasoning := self._reasoning:
            tail = tokenizer.decode(prompt[-_TAIL:]).rstrip()
            self._begun = tail.endswith(reasoning.opener)
            self._closed = not self._begun and (
                options.continues or (tail.endswith(reasoning.closer) and not reasoning.headers)
            )

    async def compile(self, compiler: GrammarCompiler, field: str) -> Constraint:
        """Raises Invalid, but not for a tool that is not strict: agents pass on schemas as they find them."""
        functions = self._options.functions
        try:
            return await compiler.compile(self._grammar(compiler.markers, functions), field)
        except Invalid:
            if all(one["strict"] for one in functions):
                raise
        loosened = [one if one["strict"] else {**one, "parameters": {}} for one in functions]
        return await compiler.compile(self._grammar(compiler.markers, loosened), field)

    def _grammar(self, markers: Mapping[str, int], functions: Sequence[Mapping[str, Any]]) -> str:
        grammar, options, reasoning = Grammar(markers), self._options, self._reasoning
        header = grammar.literal(reasoning.before_answer) if reasoning and not options.continues else ""
        content = "TEXT" if options.schema is None else grammar.json(options.schema)
        answers = [] if self._forced else [f"{header} {content}"]
        if spelling := self._calls and self._calls.spelling:
            if self._forced or options.schema is not None or header:
                opener = grammar.literal(spelling.opener)
            else:
                opener = grammar.text_until(spelling.opener, spelling.opener_pattern)
            answers.append(f"{opener} {grammar.calls(spelling, functions, options.several)}")
        first = grammar.reasoning(reasoning, self._begun) if reasoning and not self._closed else ""
        return grammar.finish(f"{first} ({' | '.join(answers)})")

    def reader(self, ends: frozenset[int]) -> TurnReader | LenientReader:
        if not (self._tokenizer.is_fast and (self._shipped or self._reasoning or self._calls)):
            return TurnReader(None, (), self._options.several)
        reader = self._reader(self._shipped or formats.response_template(self._reasoning, self._calls), ends)
        if self._forced or self._options.schema is not None:  # the client is promised more than text
            return reader
        plain = formats.response_template(self._reasoning, None)
        return LenientReader(reader, functools.partial(self._reader, plain, ends))

    def _reader(self, template: dict[str, Any], ends: frozenset[int]) -> TurnReader:
        begun = self._reasoning.opener if self._reasoning and self._begun else ""
        tools: list[Any] = list(map(_with_types, self._options.functions))
        prefix = list(self._prompt) if template is self._shipped else begun
        parser = ResponseParser(template, prefix, tools=tools, tokenizer=self._tokenizer)
        idle = set(self._template.unread_tokens(template).values())
        marking = set(self._template.special.values()) - idle
        unread = set(ends - marking) | (idle if self._options.skip_special else set())
        return TurnReader(parser, unread, self._options.several)

    def _call_format(self) -> CallFormat:
        own = self._template.calls
        if own and (own.spelling or not self.constrained):
            return own
        if own and "<tool_call>" in own.field["open_pattern"]:  # the model begins a call as it likes to
            return formats.HERMES
        if self._forced or self._options.schema is not None:  # nothing but the grammar's calls can come
            return formats.BARE
        what = "enforce strict tools in" if self.constrained else "read"
        raise Invalid(
            f"the gateway cannot {what} this model's tool calls, so tool_choice cannot be 'auto': "
            "send 'required', 'none', or a function's name",
            "tool_choice",
        )


def _with_types(function: Mapping[str, Any]) -> dict[str, Any]:
    """Some formats write every argument as text. The parser casts it by its schema, but follows no `$ref`."""
    parameters = function["parameters"]

    def resolved(schema: Any) -> Any:
        with suppress(LookupError, TypeError, AttributeError):  # it has none, or is a client's broken one
            return functools.reduce(operator.getitem, schema["$ref"].split("/")[1:], parameters)
        for key in ("anyOf", "oneOf", "allOf"):  # pydantic 1 wraps a `$ref` in the last
            with suppress(LookupError, TypeError):
                return {**schema, "anyOf": list(map(resolved, schema[key]))}
        return schema

    own = parameters.get("properties")
    properties = {name: resolved(one) for name, one in own.items()} if isinstance(own, dict) else {}
    return {"name": function["name"], "parameters": {"properties": properties}}
