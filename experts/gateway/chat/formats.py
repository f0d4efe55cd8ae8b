"""How models mark their reasoning and their tool calls.

Few tokenizers ship a response template, and transformers keeps its stand-ins private. So these are
fields for its ResponseParser, each with a spelling that a grammar can hold the model to.
"""

import re
from typing import Any, NamedTuple


class ReasoningFormat(NamedTuple):
    opener: str
    closer: str
    before_answer: str = ""  # a header that even an answer with no reasoning has
    headers: str = ""  # a pattern for the markup between the parts of a turn

    def field(self) -> dict[str, Any]:
        """Tags in the middle of an answer are the answer's own text, unless every part has a header."""
        start = "" if self.headers else r"\A\s*"
        closer = self.closer.removesuffix("<|start|>assistant")
        return {
            "open_pattern": rf"{start}{re.escape(self.opener)}\s*",
            "close_pattern": rf"\s*{re.escape(closer)}\s*",
        }


class Spelling(NamedTuple):
    """Calls with JSON arguments: `opener`, then `call` for each with `between` them, and `closer`."""

    opener: str
    call: str  # has NAME, and then ARGUMENTS
    between: str | None = None  # None if the model makes one call in a turn
    closer: str = ""
    opener_pattern: str = ""  # if the model may vary it

    def around_name_and_arguments(self) -> list[str]:
        return re.split("NAME|ARGUMENTS", self.call)


class CallFormat(NamedTuple):
    field: dict[str, Any]
    spelling: Spelling | None = None  # None if arguments are not written as JSON
    end: str = ""  # a token that ends a turn of calls, which a generation config may lack


def _named(opener: str, closer: str, content: str = "json", **content_args: Any) -> dict[str, Any]:
    """A call whose name is in its opener."""
    return {
        "open_pattern": opener,
        **({"close_pattern": closer} if closer else {}),
        "content": content,
        "content_args": content_args,
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    }


def _listed(opener: str) -> dict[str, Any]:
    """A JSON list of calls, up to the end of the turn."""
    call = {"function": {"name": "{name}", "arguments": "{arguments}"}}
    return {"open_pattern": opener, "content": "json", "transform": call, "transform_each": True}


REASONING_FORMATS = (
    ReasoningFormat("<think>", "</think>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<seed:think>", "</seed:think>"),
    ReasoningFormat("<|channel>thought", "<channel|>"),  # Gemma 4
    ReasoningFormat(  # gpt-oss
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
        r"<\|end\|>|<\|start\|>assistant|"
        r"<\|channel\|>(?:final|commentary) ?(?:<\|constrain\|>\w+)?<\|message\|>",
    ),
)

# No closer ends with an optional part: in a stream, the parser would not wait for it.
_NAME = r"(?P<name>[\w.-]+)"
_OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'
_BARE_OPENER = r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"'
_DEEPSEEK = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"
_DEEPSEEK_OPENER = r"\s*(?:<｜tool▁calls▁begin｜>)?<｜tool▁call▁begin｜>"
_DEEPSEEK_CLOSER = r"<｜tool▁call▁end｜>\s*(?:<｜tool▁calls▁end｜>|(?=<｜tool▁call▁begin｜>)|\Z)"

HERMES = CallFormat(  # Qwen 2.5 and 3, and many others
    {
        "open_pattern": r"\s*<tool_call>",
        "close_pattern": r"</tool_call>\s*",
        "content": "json",
        "transform": {"function": "{content}"},
    },
    Spelling("<tool_call>", f"\n{_OBJECT}\n</tool_call>", "\n<tool_call>"),
)
GRANITE = CallFormat(  # 3.1 often spells its opener out, without the bars
    _listed(r"\s*(?:<\|tool_call\|>|<tool_call>)"),
    Spelling("<|tool_call|>[", _OBJECT, ", ", "]", "<tool_call>"),
)
BARE = CallFormat(  # Llama's. It needs no token of its own, so any model can write it
    _named(
        rf'\s*(?:<\|python_tag\|>)?{_BARE_OPENER}{_NAME}",\s*"(?:parameters|arguments)":',
        rf"\}}[\s;]*(?:\Z|(?={_BARE_OPENER}))",
    ),
    Spelling('{"name": "', 'NAME", "parameters": ARGUMENTS}', opener_pattern=_BARE_OPENER),
)
CALL_FORMATS = (
    HERMES,
    GRANITE,
    CallFormat(_listed(r"\s*\[TOOL_CALLS\]"), Spelling("[TOOL_CALLS] [", _OBJECT, ", ", "]")),  # Mistral
    CallFormat(  # Mistral, from Small 3.2
        _named(rf"\s*\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]", r"(?=\[TOOL_CALLS\])"),
        Spelling("[TOOL_CALLS]", "NAME[ARGS]ARGUMENTS", "[TOOL_CALLS]"),
    ),
    CallFormat(  # DeepSeek V3 and R1
        _named(rf"{_DEEPSEEK_OPENER}function<｜tool▁sep｜>{_NAME}\s*```json", rf"```\s*{_DEEPSEEK_CLOSER}"),
        Spelling(
            _DEEPSEEK[0],
            f"function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```{_DEEPSEEK[1]}",
            "\n<｜tool▁call▁begin｜>",
            _DEEPSEEK[2],
        ),
    ),
    CallFormat(  # DeepSeek V3.1
        _named(rf"{_DEEPSEEK_OPENER}{_NAME}<｜tool▁sep｜>", _DEEPSEEK_CLOSER),
        Spelling(
            _DEEPSEEK[0], f"NAME<｜tool▁sep｜>ARGUMENTS{_DEEPSEEK[1]}", "<｜tool▁call▁begin｜>", _DEEPSEEK[2]
        ),
    ),
    CallFormat(  # DeepSeek, from V3.2
        _named(
            rf'\s*(?:<｜DSML｜ ?\w*calls>\s*)?<｜DSML｜ ?invoke name="{_NAME}">',
            r"</｜DSML｜ ?invoke>\s*(?:</｜DSML｜ ?\w*calls>|(?=<｜DSML｜)|\Z)",
            "xml-inline",
            tag_pattern=r'parameter name="(?P<key>[^"]+)" string="(?P<string>\w+)">(?P<value>.*?)</｜DSML｜',
            value_parser_by={"group": "string", "parsers": {"false": {"name": "json"}}},
        )
    ),
    CallFormat(  # gpt-oss
        _named(rf"(?:<\|channel\|>\w+)? ?to=functions\.{_NAME}[\w <|>]{{0,60}}?<\|message\|>", ""),
        Spelling("<|channel|>commentary to=functions.", "NAME <|constrain|>json<|message|>ARGUMENTS"),
        "<|call|>",
    ),
    CallFormat(  # Qwen3-Coder and Qwen 3.5
        _named(
            rf"\s*(?:<tool_call>\s*)?<function={_NAME}>",
            r"</function>\s*(?:</tool_call>\s*|\Z)",
            "xml-inline",
            tag_pattern=r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
        )
    ),
    CallFormat(  # GLM
        _named(
            rf"\s*<tool_call>\s*{_NAME}",
            r"</tool_call>\s*",
            "xml-inline",
            tag_pattern=r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        )
    ),
    CallFormat(  # Gemma 4, whose reader takes plain JSON too
        _named(
            rf"\s*<\|tool_call>call:{_NAME}",
            r"<tool_call\|>\s*",
            unquoted_keys=True,
            string_delims=[['<|"|>', '<|"|>']],
        ),
        Spelling("<|tool_call>call:", "NAMEARGUMENTS<tool_call|>", "<|tool_call>call:"),
    ),
    BARE,
)


def response_template(reasoning: ReasoningFormat | None, calls: CallFormat | None) -> dict[str, Any]:
    """It has no anchor: its parser is given only the assistant's turn."""
    fields: dict[str, Any] = {"content": {}}
    if reasoning:
        fields["reasoning_content"] = reasoning.field()
        if reasoning.headers:
            fields["content"]["close_pattern"] = reasoning.headers
    if calls:
        fields["tool_calls"] = {**calls.field, "repeats": True}
    return {"start_anchor_pattern": "(?!)", "fields": fields}
