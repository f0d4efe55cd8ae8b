"""Writes a chat with the model's own template, and finds out from that template how the model answers."""

import hashlib
import inspect
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from transformers.utils.chat_parsing import parse_response

from experts.errors import UsageError
from experts.gateway.chat import formats
from experts.gateway.chat.formats import CallFormat, Spelling
from experts.gateway.problems import Invalid
from experts.models.tokenizer import chat_template_of, encode_chat

Message = dict[str, Any]

_QUESTION: Message = {"role": "user", "content": "A probing question?"}
_CALL: dict[str, Any] = {"name": "probing_call", "arguments": {"city": "Oslo"}}
_TOOL = {
    "type": "function",
    "function": {
        "name": _CALL["name"],
        "description": "A probing tool.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}},
    },
}
_SWITCH = re.compile(
    r"enable_thinking|(?<![\w.])thinking(?= is (?:not )?defined)"
)  # the latter is DeepSeek's
_EXAMPLE = {"name": "function_name", "arguments": '{"argument_name": "value"}'}


class ChatTemplate:
    """`calls` is None if the model writes tool calls in a way that is not known here."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._source = tokenizer, ""
        with suppress(UsageError):
            self._source = chat_template_of(tokenizer, with_tools=True)
        self.special = {
            token.content: at for at, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        known = self._source + "".join(tokenizer.get_added_vocab())
        self.reasoning = next(
            (one for one in formats.REASONING_FORMATS if one.opener in known or one.closer in known), None
        )
        prompt = self._probe([_QUESTION], add_generation_prompt=True)
        self._lists_tools = "A probing tool." in prompt
        turn = self._probe_call(prompt, _CALL["arguments"])
        self._takes_json_text = not turn
        turn = turn or self._probe_call(prompt, json.dumps(_CALL["arguments"]))
        self._writes_calls = bool(turn)
        self.calls: CallFormat | None = None
        if turn:
            self.calls = next((one for one in formats.CALL_FORMATS if self._reads(one, turn)), None)
        elif not self._lists_tools:
            self.calls = formats.BARE
        elif "<|tool_call|>" in prompt:
            self.calls = formats.GRANITE
        elif "<tool_call>" in prompt and '"arguments"' in prompt:
            self.calls = formats.HERMES

    def encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[Message],
        variables: Mapping[str, Any],
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> list[int]:
        """Messages are OpenAI's, but with each call's arguments as an object. Raises Invalid."""
        own = inspect.signature(self._tokenizer.apply_chat_template).parameters.keys() - {"documents"}
        if taken := variables.keys() & {*own, "messages", "conversations"}:
            raise Invalid(f"chat_template_kwargs.{min(taken)} is not supported", "chat_template_kwargs")
        messages = self._with_calls(messages)
        spelling = (self.calls and self.calls.spelling) or formats.BARE.spelling
        if tools and not self._lists_tools:
            messages = _with_listing(messages, tools, example=bool(self.calls and self.calls.spelling))
        spells = spelling and any("spelled_calls" in message for message in messages)
        try:
            return encode_chat(
                self._tokenizer,
                messages,
                _preamble(spelling) if spelling and spells else "",
                tools=list(tools) or None,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **variables,
            )
        except UsageError as error:
            raise Invalid(str(error), "messages") from None

    def variables_for(self, effort: str | None) -> dict[str, Any]:
        """From OpenAI's `reasoning_effort`. Raises Invalid if it is "none", and the model may yet reason."""
        if effort is None:
            return {}
        reasons = effort != "none"
        variables: dict[str, Any] = dict.fromkeys(_SWITCH.findall(self._source), reasons)
        if "reasoning_effort" in self._source and (reasons or re.search("['\"]none['\"]", self._source)):
            variables["reasoning_effort"] = effort
        if self.reasoning and not (reasons or variables):
            raise Invalid("reasoning_effort 'none' is not supported by this model", "reasoning_effort")
        return variables

    def unread_tokens(self, response_template: Mapping[str, Any]) -> dict[str, int]:
        """The special tokens that mean nothing to it."""
        named = json.dumps(response_template["fields"], ensure_ascii=False).replace("\\", "")
        return {token: at for token, at in self.special.items() if token not in named}

    def _with_calls(self, messages: Sequence[Message]) -> list[Message]:
        """Many templates would drop earlier calls without a word, and some know no role for their results."""
        written: list[Message] = []
        names = {}
        for index, given in enumerate(messages):
            message = dict(given)
            calls = message.pop("tool_calls", ())
            names.update({call["id"]: call["function"]["name"] for call in calls})
            if calls and self._writes_calls:
                message["tool_calls"] = [
                    {
                        "id": _short_id(call["id"]),
                        "type": "function",
                        "function": _as_text(call["function"]) if self._takes_json_text else call["function"],
                    }
                    for call in calls
                ]
            elif calls:
                message["spelled_calls"] = [_as_text(call["function"]) for call in calls]
            if message["role"] == "tool":
                if (answered := message.get("tool_call_id")) not in names:
                    field = f"messages.{index}.tool_call_id"
                    raise Invalid(f"{field} is {answered!r:.60}, which no earlier call has", field)
                message |= {"name": names[answered], "tool_call_id": _short_id(message["tool_call_id"])}
                if self.calls is formats.GRANITE and not self._writes_calls:
                    message["role"] = "tool_response"
                elif not (self._writes_calls or self._lists_tools):
                    message = {"role": "user", "content": f"{message['name']} returned: {message['content']}"}
                    if written[-1]["role"] == "user":  # roles may have to alternate
                        message["content"] = f"{written.pop()['content']}\n{message['content']}"
            written.append(message)
        return written

    def _probe(self, messages: list[Message], **options: Any) -> str:
        try:
            return str(self._tokenizer.apply_chat_template(messages, [_TOOL], tokenize=False, **options))
        except Exception:  # a template is a program, and may raise anything
            return ""

    def _probe_call(self, prompt: str, arguments: object) -> str:
        """The turn in which the assistant calls, or nothing if the template leaves the call out."""
        call = {"id": _short_id(""), "type": "function", "function": {**_CALL, "arguments": arguments}}
        whole = self._probe([_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}])
        turn = whole.rpartition(_QUESTION["content"])[2]
        return turn if "Oslo" in turn else ""

    def _reads(self, calls: CallFormat, turn: str) -> bool:
        template = formats.response_template(None, calls)
        for token in self.unread_tokens(template):
            turn = turn.replace(token, "")
        try:
            (found,) = parse_response(turn, template, prefix="")["tool_calls"]
            function = (found[0] if isinstance(found, list) else found)["function"]
            return {key: function[key] for key in _CALL} == _CALL
        except (ValueError, LookupError, TypeError):
            return False


def _short_id(call_id: str) -> str:
    """Mistral's templates take only nine letters or digits."""
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _as_text(function: Message) -> Message:
    return {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}


def _with_listing(messages: list[Message], tools: Sequence[Message], example: bool) -> list[Message]:
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    system: Message = {"role": "system", "content": f"You can call these functions:\n{listing}"}
    if messages[0]["role"] == "system":
        system["content"], messages = f"{messages[0]['content']}\n\n{system['content']}", messages[1:]
    if example:
        system["content"] += "\n\nTo call one, answer in this form and add nothing:\n"
        system["spelled_calls"] = [_EXAMPLE]
    return [system, *messages]


def _preamble(spelling: Spelling) -> str:
    """Jinja that adds each message's calls to its content: only a template may write control tokens."""
    between = f"{spelling.closer}\n{spelling.opener}" if spelling.between is None else spelling.between
    head, middle, tail, opener, between, closer = (
        json.dumps(text, ensure_ascii=False)
        for text in (*spelling.around_name_and_arguments(), spelling.opener, between, spelling.closer)
    )
    return (
        "{% set respelled = namespace(all=[]) %}{% for one in messages %}{% set text %}{{ one.content }}"
        "{% for call in one.spelled_calls | default([]) %}"
        f"{{{{ ({opener} if loop.first else {between}) ~ {head} ~ call.name ~ {middle} ~ call.arguments }}}}"
        f"{{{{ {tail} ~ ({closer} if loop.last else '') }}}}"
        "{% endfor %}{% endset %}{% set respelled.all = respelled.all + [dict(one, content=text)] %}"
        "{% endfor %}{% set messages = respelled.all %}"
    )
