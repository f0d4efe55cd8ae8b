"""What OpenAI's routes take, with the fields that vLLM has made usual."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from experts.gateway.api import bodies
from experts.gateway.api.bodies import Body
from experts.gateway.chat.turn import TurnOptions
from experts.gateway.problems import Invalid
from experts.gateway.sampling import Sampling

_MAX_MESSAGES = 10_000  # a template's cost can grow with their square

Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]  # OpenAI's limit
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]


def _joined(content: Any) -> Any:
    """Content may come as a list of parts, of which only text is supported."""
    if not isinstance(content, list):
        return content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("only parts of text are supported")
    return "\n".join(part["text"] for part in content)


def _prompts(prompt: Any) -> Any:
    """One or several, each as text or as token ids."""
    one = not isinstance(prompt, list) or not all(isinstance(item, str | list) for item in prompt)
    for item in (prompts := [prompt] if one else prompt):
        if not (
            isinstance(item, str)
            or (isinstance(item, list) and all(type(at) is int and at >= 0 for at in item))
        ):
            raise ValueError("should be text, token ids, or a list of either")
    return prompts


def _decoded(arguments: Any) -> Any:
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        raise ValueError("should be a JSON object") from None


class StreamOptions(Body):
    neutral: ClassVar[dict[str, object]] = {"include_obfuscation": False, "continuous_usage_stats": False}

    include_usage: bool = False


class JsonSchema(Body):
    ignored: ClassVar[frozenset[str]] = frozenset({"name", "description", "strict"})  # it is always enforced

    schema_: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def wanted(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return None if self.type == "text" else {"type": "object"}
        if not self.json_schema:
            raise Invalid("response_format.json_schema is missing", "response_format.json_schema")
        return self.json_schema.schema_


class Common(Body):
    neutral: ClassVar[dict[str, object]] = {
        "best_of": 1,
        "length_penalty": 1,
        "min_tokens": 0,
        "use_beam_search": False,
        "spaces_between_special_tokens": False,
        "echo": False,
        "suffix": "",
        "add_special_tokens": False,
        "modalities": ["text"],
        "verbosity": "medium",
        "function_call": "none",
        "tool_choice": "none",
    }
    ignored: ClassVar[frozenset[str]] = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
        | {"prompt_cache_key", "prompt_cache_retention"}
    )

    model: Any = None
    max_tokens: bodies.Count | None = None
    n: bodies.Count = 1
    temperature: bodies.Temperature | None = None
    top_p: bodies.Share | None = None
    top_k: bodies.TopK | None = None
    min_p: bodies.Share | None = None
    typical_p: bodies.Share | None = None
    repetition_penalty: bodies.RepetitionPenalty | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = Field({})
    seed: bodies.Seed | None = None
    stop: bodies.Stops = Field([])
    stop_token_ids: list[TokenId] = Field([])
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def sampling(self, defaults: Sampling, top_logprobs: int) -> Sampling:
        bias = {int(token): value for token, value in self.logit_bias.items()}
        return bodies.sampling_of(self, defaults, logit_bias=bias, top_logprobs=top_logprobs)


class Completion(Common):
    prompt: Annotated[list[Any], BeforeValidator(_prompts), Field(min_length=1)]
    echo: bool = False
    logprobs: Annotated[TopLogprobs | None, BeforeValidator(lambda v: None if v is False else v)] = None
    add_special_tokens: bool = True


class CalledFunction(Body):
    ignored: ClassVar[frozenset[str]] = frozenset({"parsed_arguments"})  # OpenAI's client adds it

    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_decoded)] = Field({})


class ToolCall(Body):
    ignored: ClassVar[frozenset[str]] = frozenset({"index"})

    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Body):
    neutral: ClassVar[dict[str, object]] = {"refusal": ""}
    ignored: ClassVar[frozenset[str]] = frozenset({"parsed", "cache_control", "provider_specific_fields"})

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_joined)] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = Field([])
    tool_call_id: str | None = None


class Function(Body):
    name: Name
    description: str = ""
    parameters: dict[str, Any] = Field({})
    strict: bool = False

    def described(self) -> dict[str, Any]:
        nothing = {"type": "object", "properties": {}, "additionalProperties": False}
        return {"name": self.name, "description": self.description, "parameters": self.parameters or nothing}


class Tool(Body):
    ignored: ClassVar[frozenset[str]] = frozenset({"cache_control"})

    type: Literal["function"]
    function: Function


def _choice(choice: Any) -> Any:
    if isinstance(choice, dict) and isinstance(function := choice.get("function"), dict):
        return "function", function.get("name")
    if choice not in ("none", "auto", "required"):
        raise ValueError("should be 'none', 'auto', 'required' or a function")
    return choice, None


class Chat(Common):
    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=_MAX_MESSAGES)]
    max_completion_tokens: bodies.Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: list[Tool] = Field([])
    tool_choice: Annotated[tuple[str, str | None], BeforeValidator(_choice)] = ("auto", None)
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def history(self) -> list[dict[str, Any]]:
        for index, message in enumerate(self.messages):
            if message.content is None and message.role != "assistant":
                raise Invalid(f"messages.{index}.content is missing", f"messages.{index}.content")
        return [
            one.model_dump(exclude_none=True)
            | {"role": one.role.replace("developer", "system"), "content": one.content or ""}
            for one in self.messages
        ]

    def turn_options(self) -> TurnOptions:
        (choice, name), schema = self.tool_choice, self.response_format.wanted()
        functions = [
            {**tool.function.described(), "strict": tool.function.strict}
            for tool in self.tools
            if choice != "function" or tool.function.name == name
        ]
        forced = choice in ("required", "function")
        if forced and not functions:
            raise Invalid(f"tool_choice asks for {name or 'a call'!r:.100}, which tools lacks", "tool_choice")
        if self.continue_final_message and (forced or schema is not None or self.add_generation_prompt):
            raise Invalid(
                "continue_final_message cannot go with add_generation_prompt, a schema or a forced call",
                "continue_final_message",
            )
        return TurnOptions(
            functions,
            "required" if forced else "none" if choice == "none" else "auto",
            self.parallel_tool_calls and choice != "function",
            schema,
            self.continue_final_message,
            self.skip_special_tokens,
        )
