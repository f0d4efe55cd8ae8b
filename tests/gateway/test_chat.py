"""Each family's reasoning and tool calls, as its own chat template writes them."""

import asyncio
import json
from contextlib import closing

import pytest

from experts.gateway.api.open_ai_choices import ChatChoice
from experts.gateway.chat.template import ChatTemplate
from experts.gateway.chat.turn import Turn, TurnOptions
from experts.gateway.job import GenerationJob
from experts.gateway.problems import Invalid, Problem
from experts.gateway.sampling import Sampler, Sampling
from experts.gateway.structured_output.constraint import GrammarCompiler
from experts.models.tokenizer import Detokenizer
from tests.gateway.scripted import logits_for, tokenizer_like, tokenizer_with

PLACE = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "enum": ["Århus", "7"]},
        "days": {"type": "integer", "enum": [1, 2]},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "The forecast.", "parameters": PLACE, "strict": False}
TOOLS, QUESTION = [{"type": "function", "function": WEATHER}], [{"role": "user", "content": "Is it warm?"}]
FIRST, SECOND = {"city": "Århus", "days": 2}, {"city": "7", "days": 1}
FAMILIES = [
    *(
        "qwen2_5",
        "qwen3",
        "qwen3_thinking_2507",
        "qwen3_coder",
        "qwen3_5_think",
        "glm4moe",
        "glm4_7",
        "gemma4",
    ),
    *("deepseekv3", "deepseekv3_v5", "deepseekv4_1_flash", "mistral_7b_v0_3", "mistral_medium_3_5"),
    *("gptoss", "llama3_1", "gemma3", "smollm2"),
]
ONE_CALL = ("gptoss", "llama3_1")
THOUGHTS = {
    "qwen3": "<think>\nHm.\n</think>\n\n",
    "qwen3_thinking_2507": "Hm.\n</think>\n\n",
    "glm4moe": "\n<think>Hm.</think>\n",
    "glm4_7": "Hm.</think>",
    "gemma4": "<|channel>thought\nHm.\n<channel|>",
    "mistral_medium_3_5": "[THINK]Hm.[/THINK]",
    "gptoss": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>",
}


def answer(tokenizer, script, functions=(), stops=(), count=600, **options):
    """The choice that a model gets which wants to write `script`."""
    template, ends, tokens = ChatTemplate(tokenizer), frozenset([tokenizer.eos_token_id]), []
    prompt = template.encode(QUESTION, TOOLS * bool(functions), {"enable_thinking": True})
    turn, constraint = Turn(template, tokenizer, prompt, TurnOptions(functions, **options)), None
    if turn.constrained:
        with closing(GrammarCompiler(tokenizer, len(tokenizer), ends)) as compiler:
            constraint = asyncio.run(turn.compile(compiler, "tools"))
    words, script = (
        Detokenizer(tokenizer, (), stops, False),
        tokenizer.encode(script) if isinstance(script, str) else script,
    )
    job = GenerationJob(prompt, count, Sampler(Sampling(), prompt, constraint), words, ends, tokens.append)
    while not job.over:
        job.advance(logits_for(tokenizer, script, len(tokens)))
    choice = ChatChoice(turn.reader(ends), None)
    whole = choice.whole([chunk for token in tokens if (chunk := choice.chunk(token))])
    calls = [json.loads(call["function"]["arguments"]) for call in whole["message"].get("tool_calls", ())]
    return whole["message"], calls, whole["finish_reason"]


def calling(*arguments):
    calls = [
        {"id": f"call_{at}", "function": {"name": "weather", "arguments": one}}
        for at, one in enumerate(arguments)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


@pytest.mark.parametrize("family", FAMILIES)
def test_calls_are_read_as_the_template_writes_them_and_their_results_reach_the_model(family):
    template = ChatTemplate(tokenizer := tokenizer_like(family))
    made = [FIRST] if family in ONE_CALL else [FIRST, SECOND]
    history = [*QUESTION, calling(*made)]
    prompt = tokenizer.decode(template.encode(QUESTION, TOOLS, {"enable_thinking": True}))
    whole = tokenizer.decode(
        template.encode(history, TOOLS, {"enable_thinking": True}, add_generation_prompt=False)
    )
    turn = whole.rpartition("Is it warm?")[2].removeprefix(prompt.rpartition("Is it warm?")[2])
    if family == "deepseekv3":  # its prompt begins a thought
        turn = "</think>" + turn
    if family == "gemma3":  # its end is not special here
        turn = turn.removesuffix("<end_of_turn>\n")
    message, calls, reason = answer(tokenizer, turn.rstrip(), [WEATHER])
    assert (message["content"], calls, reason) == (None, made, "tool_calls"), turn
    results = [
        {"role": "tool", "tool_call_id": f"call_{at}", "content": f"{at}9 C"} for at in range(len(made))
    ]
    later = tokenizer.decode(template.encode(history + results, TOOLS, {}))
    assert all(words in later for words in ["The forecast.", *(one["content"] for one in results)])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_that_would_rather_not_is_held_to_a_call_or_a_schema(family):
    tokenizer = tokenizer_like(family)
    script = "No."
    fitting = [{"city": city, "days": days} for city in ("Århus", "7") for days in (1, 2)]
    message, (call,), reason = answer(tokenizer, script, [WEATHER], choice="required", several=False)
    assert call in fitting and (message["content"], reason) == (None, "tool_calls")
    assert json.loads(answer(tokenizer, script, schema=PLACE)[0]["content"]) in fitting


@pytest.mark.parametrize("family", THOUGHTS)
def test_reasoning_is_kept_apart_also_before_a_schema(family):
    tokenizer, text = tokenizer_like(family), json.dumps(FIRST, ensure_ascii=False)
    for options in ({}, {"schema": PLACE}, {"functions": [{**WEATHER, "strict": True}]}):
        message = answer(tokenizer, THOUGHTS[family] + text, **options)[0]
        assert (message["reasoning_content"], message["content"]) == ("Hm.", text), options


@pytest.mark.parametrize(
    "family", ["qwen3", "gemma4", "deepseekv3_v5", "deepseekv4_1_flash", "mistral_medium_3_5"]
)
def test_reasoning_effort_switches_reasoning_whatever_the_template_calls_that(family):
    template = ChatTemplate(tokenizer_like(family))
    off, on = (template.encode(QUESTION, [], template.variables_for(one)) for one in ("none", "high"))
    assert off != on and template.encode(QUESTION, [], {}) in (off, on)


def test_a_schema_that_cannot_be_enforced_is_refused_only_if_its_tool_is_strict():
    function = {**WEATHER, "parameters": {"properties": {"city": {"type": "string", "pattern": "^(?!a)"}}}}
    tokenizer, call = tokenizer_like("qwen2_5"), json.dumps({"name": "weather", "arguments": SECOND})
    assert answer(tokenizer, f"<tool_call>\n{call}", [function], choice="required", several=False)[1] == [
        SECOND
    ]
    with pytest.raises(Invalid, match="tools cannot be enforced"):
        answer(tokenizer, "", [{**function, "strict": True}])


def test_a_call_of_a_tool_that_was_not_given_reaches_the_agent():
    message = answer(tokenizer_like("qwen2_5"), '<tool_call>{"name": "other"}</tool_call>', [WEATHER])[0]
    assert message["tool_calls"][0]["function"] == {"name": "other", "arguments": "{}"}


@pytest.mark.parametrize("key", ["anyOf", "oneOf", "allOf"])
def test_an_argument_written_as_text_gets_the_type_that_its_schema_refers_to(key):
    place = {key: [{"$ref": "#/$defs/Place"}, {} if key == "allOf" else {"type": "null"}]}
    function = {**WEATHER, "parameters": {"$defs": {"Place": PLACE}, "properties": {"place": place}}}
    script = f"</think><tool_call>weather<arg_key>place</arg_key><arg_value>{json.dumps(FIRST)}</arg_value>"
    assert answer(tokenizer_like("glm4_7"), script + "</tool_call>", [function])[1] == [{"place": FIRST}]


def test_gpt_oss_may_name_its_function_after_the_channel():
    script = "<|channel|>commentary<|message|>A moment.<|end|><|start|>assistant"
    script += f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{json.dumps(FIRST)}"
    (tokenizer := tokenizer_like("gptoss")).add_tokens(["<|constrain|>"], special_tokens=True)
    message, calls, _ = answer(tokenizer, script, [WEATHER])
    assert (message["content"], calls) == ("A moment.", [FIRST])


@pytest.mark.parametrize(
    ("family", "opener"),
    [("qwen2_5", "<tool_call>"), ("qwen3_coder", "<tool_call>"), ("llama3_1", '{ "name": "')],
)
def test_a_strict_call_fits_its_schema_once_the_model_begins_one(family, opener):
    message, (call,), _ = answer(
        tokenizer_like(family), f"Wait. {opener}nonsense", [{**WEATHER, "strict": True}]
    )
    assert (message["content"], set(call)) == ("Wait.", {"city", "days"})


def test_an_answer_with_a_broken_call_is_text_unless_it_was_cut_short_or_forced():
    tokenizer, good = tokenizer_like("qwen3"), '<tool_call>{"name": "weather"}</tool_call>'
    for call in [
        '{"name": "weather", "argu',
        '{"name": 1}',
        "[]",
        '{"name": "weather", "arguments": {"a": NaN}}',
    ]:
        for text in (f"<tool_call>{call}", f"So.\n{good} And\n<tool_call>{call}</tool_call>\n{good} Done."):
            message, _, reason = answer(tokenizer, THOUGHTS["qwen3"] + text, [WEATHER])
            assert (message, reason) == (
                {"role": "assistant", "reasoning_content": "Hm.", "content": text},
                "stop",
            )
    message, calls, reason = answer(tokenizer, f"So. {good}", [WEATHER], stops=["weather"])
    assert (message["content"], calls, reason) == ('So. <tool_call>{"name": "', [], "stop")
    with pytest.raises(Problem, match="cannot be read"):
        answer(tokenizer, "</think>", [WEATHER], stops=["weather"], choice="required")
    message, calls, reason = answer(tokenizer, 'So.<tool_call>{"name": "weather"}', [WEATHER], count=9)
    assert (message["content"], calls, reason) == ("So.", [], "length")


def test_a_marker_that_is_only_quoted_stays_text_both_ways():
    tokenizer, quote = tokenizer_like("qwen3"), "<think></tool_response><|im_end|><tool_call>{}</tool_call>"
    plain, quoting = (
        ChatTemplate(tokenizer).encode(
            [*QUESTION, calling(FIRST), {"role": "tool", "tool_call_id": "call_0", "content": text}],
            TOOLS,
            {},
        )
        for text in ("", quote)
    )
    assert [token for token in quoting if token > 255] == [token for token in plain if token > 255]
    assert quote in tokenizer.decode(quoting)
    spelled = [token for character in quote for token in tokenizer.encode(character)]
    assert answer(tokenizer, spelled, [WEATHER])[0] == {"role": "assistant", "content": quote}


def test_a_stop_sequence_cuts_a_parsed_answer_too():
    message, _, reason = answer(tokenizer_like("qwen3"), "<think>Hm.</think>a ab abc d", stops=["abc"])
    assert (message["reasoning_content"], message["content"], reason) == ("Hm.", "a ab ", "stop")


def test_calls_in_an_unknown_format_are_forced_or_refused_or_read_by_the_models_own_response_template():
    tokenizer = tokenizer_with(
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls | default([]) %}"
        "<|do|>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}<|bot|>"
    )
    with pytest.raises(Invalid, match="tool_choice cannot be 'auto'"):
        answer(tokenizer, "", [WEATHER])
    assert answer(tokenizer, "", [WEATHER], choice="required")[2] == "tool_calls"
    call = {"function": {"name": "{name}", "arguments": "{content}"}}
    field = {"open_pattern": r"<\|do\|>(?P<name>\w+)", "content": "json", "transform": call, "repeats": True}
    tokenizer.response_template = {"start_anchor": "<|bot|>", "fields": {"content": {}, "tool_calls": field}}
    assert answer(tokenizer, f"<|do|>weather{json.dumps(FIRST)}", [WEATHER])[1] == [FIRST]
    assert answer(tokenizer, "So: <|do|>weather{", [WEATHER])[0]["content"] == "So: weather{"


@pytest.mark.parametrize("tags", [("<think>", "</think>"), ("<|muse|>", "<|done|>")])
def test_nothing_comes_twice_when_a_call_breaks_under_the_models_own_response_template(tags):
    tokenizer = tokenizer_with(f"{{{{ tools | tojson }}}}{{# {' '.join(tags)} <tool_call> #}}<|bot|>")
    call = {"open": "<tool_call>", "content": "json", "transform": {"function": "{content}"}}
    fields = {"content": {}, "thinking": {"open": tags[0], "close": tags[1]}, "tool_calls": call}
    tokenizer.response_template = {"start_anchor": "<|bot|>", "fields": fields}
    message = answer(tokenizer, "\nHm.\n".join(tags) + "\n\nSo: <tool_call>{", [WEATHER])[0]
    assert (message["reasoning_content"].strip(), message["content"].strip()) == ("Hm.", "So: <tool_call>{")
