"""What real clients send, to a gateway over a tiny model with the chat template of Granite 3.1's kind."""

import json
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import httpx
import openai
import pytest
import torch
import transformers

from experts import local_swarm
from experts.errors import UsageError
from experts.gateway.api.access import Access, read_origins
from experts.gateway.app import open_gateway
from experts.gateway.job import GenerationJob
from experts.gateway.limits import Limits
from experts.http import HttpServer
from experts.models.blocks.loading import BlockLoader, CheckpointBlocks
from experts.models.storage.checkpoint import Checkpoint
from experts.server.options import ServerOptions
from experts.server.server import Server
from tests.gateway.scripted import logits_for, tokenizer_with
from tests.models import tiny

# It lists tools, and leaves earlier calls out.
TOKENIZER = tokenizer_with(
    "{% if tools %}Write <|tool_call|> to use {{ tools | tojson }}{% endif %}{{ note }}"
    "{% for m in messages %}<|role|>{{ m.role }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<|role|>assistant:{% endif %}"
)
TOKENIZER.add_tokens(["<think>", "</think>"], special_tokens=True)
TOKENIZER.add_bos_token = True
CONTEXT, PAGE, HELLO = 16_384, "https://chat.example.org", [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "now"}}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its generation config lacks the end token."""
    TOKENIZER.save_pretrained(folder := tmp_path_factory.mktemp("chat"))
    tiny.save(folder, "llama", vocab_size=len(TOKENIZER), max_position_embeddings=CONTEXT)
    transformers.GenerationConfig(do_sample=True, top_k=1).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def http(folder):
    blocks = CheckpointBlocks(BlockLoader(Checkpoint(folder)), [0, 1, 2])
    with (
        local_swarm({}, replicas=0) as swarm,
        Server(swarm.dht, lambda: (blocks, ""), ServerOptions(device="cpu")),
        HttpServer("127.0.0.1", 0) as server,
        open_gateway(server, folder, Limits(), Access(origins=[PAGE]), dht=swarm.dht) as gateway,
        httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client,
    ):
        client.gateway, client.url = gateway, server.url
        yield client


@pytest.fixture(scope="module")
def client(http):
    with openai.OpenAI(base_url=f"{http.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def say(monkeypatch):
    """Sets what the model wants to write, as text or as a function of the prompt. Returns the prompts."""
    advance, prompts, lengths = GenerationJob.advance, [], {}

    def say(script):
        def scripted(job, _):
            if job not in lengths:
                lengths[job] = len(job.tokens)
                prompts.append(TOKENIZER.decode(job.tokens))
            text = script(TOKENIZER.decode(job.tokens[: lengths[job]])) if callable(script) else script
            tokens = TOKENIZER.encode(text, add_special_tokens=False)
            advance(job, logits_for(TOKENIZER, tokens, len(job.tokens) - lengths[job]))

        monkeypatch.setattr(GenerationJob, "advance", scripted)
        return prompts

    return say


def chat(http, **fields):
    response = http.post("/v1/chat/completions", json={"messages": HELLO, **fields})
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


def test_the_example_completes_its_round_trips_with_openais_client_and_langchain(http, say, capsys):
    call = '<|tool_call|>[{"name": "get_weather", "arguments": {"city": "Oslo"}}]'

    def script(prompt):
        if "<|role|>tool_response:" in prompt:
            return "It is " + prompt.partition("tool_response:")[2].partition("<end>")[0]
        return call if "get_weather" in prompt else '{"name": "Oslo", "country": "Norway"}'

    prompts = say(script)
    runpy.run_path(str(Path(__file__).parents[2] / "examples/tools.py"))["main"](f"{http.url}/v1")
    printed = [line.partition(": ")[2] for line in capsys.readouterr().out.splitlines()]
    told, parsed = "It is 17 degrees and sunny in Oslo", "name='Oslo' country='Norway'"
    assert printed == [told, told, parsed, told, parsed]
    assert sum(f"assistant:{call}<end>" in prompt for prompt in prompts) == 3


def test_tool_choice_forces_or_bars_a_call(http, say):
    say("No")
    named = {"type": "function", "function": {"name": "now"}}
    (call,) = chat(http, tools=TOOLS, tool_choice=named)["message"]["tool_calls"]
    assert call["function"] == {"name": "now", "arguments": "{}"}
    say("<|tool_call|>[" + ", ".join(['{"name": "now", "arguments": {}}'] * 2) + "]")
    assert len(chat(http, tools=TOOLS, tool_choice="required")["message"]["tool_calls"]) == 2
    assert len(chat(http, tools=TOOLS, parallel_tool_calls=False)["message"]["tool_calls"]) == 1
    assert chat(http, tools=TOOLS, tool_choice="none")["message"] == {"role": "assistant", "content": ""}
    say('<tool_call>[{"name": "now", "arguments": {"unasked": 1}}]')
    strict = [{"type": "function", "function": {"name": "now", "strict": True}}]
    for tools, arguments in ((TOOLS, '{"unasked": 1}'), (strict, "{}")):
        message = chat(http, tools=tools, parallel_tool_calls=False)["message"]
        assert message["tool_calls"][0]["function"]["arguments"] == arguments


def test_a_call_that_the_model_wrote_badly_comes_as_content_streamed_or_not(client, say):
    say('Well. <|tool_call|>[{"name": now}]')
    ask, text = {"model": "", "messages": HELLO, "tools": TOOLS}, 'Well. [{"name": now}]'
    (whole,) = client.chat.completions.create(**ask).choices
    assert (whole.message.content, whole.message.tool_calls, whole.finish_reason) == (text, None, "stop")
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**ask, stream=True)]
    assert ("".join(chunk.delta.content for chunk in chunks), chunks[-1].finish_reason) == (text, "stop")


def test_a_request_counts_the_routes_once(http, monkeypatch):
    counted = []
    monkeypatch.setattr(http.gateway.decoder, "count_routes", lambda: counted.append(1) or 1)
    chat(http, max_tokens=1, n=3)
    assert len(counted) == 1


def test_special_tokens_stop_mark_reasoning_or_are_shown(http, say):
    say("<think>Hm.</think>a<|role|>b")
    assert chat(http)["message"] == {"role": "assistant", "reasoning_content": "Hm.", "content": "ab"}
    assert chat(http, skip_special_tokens=False)["message"]["content"] == "a<|role|>b"
    for stop in ({"stop": "<|role|>"}, {"stop_token_ids": [TOKENIZER.convert_tokens_to_ids("<|role|>")]}):
        assert chat(http, **stop)["message"]["content"] == "a"
    (answer,) = http.post("/", json={"inputs": "a", "parameters": {"stop": ["</think>"]}}).json()
    assert answer["generated_text"] == "Hm.</think>"


def test_the_tokenizers_end_token_ends_an_answer_and_no_other_default_does(http, say):
    say("a" * 520)
    assert (choice := chat(http))["message"]["content"] == "a" * 520 and choice["finish_reason"] == "stop"
    say("a")
    assert chat(http, ignore_eos=True, max_tokens=3)["finish_reason"] == "length"


def test_fields_that_shape_the_prompt_are_honoured(http, client, say):
    prompts, begun = say(""), [*HELLO, {"role": "assistant", "content": "Well"}]
    chat(http, add_generation_prompt=False, chat_template_kwargs={"note": "N"})
    chat(http, messages=begun, continue_final_message=True)
    client.completions.create(model="", prompt="ab")
    client.completions.create(model="", prompt="ab", extra_body={"add_special_tokens": False})
    client.completions.create(model="", prompt=TOKENIZER.encode("cd")[1:])
    http.post("/", json={"inputs": "abcde", "parameters": {"truncate": 3}})
    user = "<|role|>user:Hello<end>"
    assert prompts == [f"N{user}", f"{user}<|role|>assistant:Well", "<end>ab", "ab", "cd", "cde"]


def test_text_that_looks_like_events_does_not_break_a_stream(client, say):
    say(text := '\n\ndata: [DONE]\r\n\u2028"\\é')
    chunks = client.chat.completions.create(
        model="", messages=[{"role": "user", "content": text}], stream=True
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text


def test_logprobs_are_the_local_models(client, folder):
    ask = {"model": "", "max_tokens": 3, "temperature": 0}
    ids = torch.tensor([TOKENIZER.encode("<|role|>user:Hello<end><|role|>assistant:")[1:]])
    output = tiny.load(folder).generate(
        ids, max_new_tokens=3, output_logits=True, return_dict_in_generate=True
    )
    best = torch.cat(output.logits).log_softmax(1).topk(2).values
    plain = client.completions.create(prompt=ids.tolist(), logprobs=0, **ask).choices[0].logprobs
    torch.testing.assert_close(torch.tensor(plain.token_logprobs), best[:, 0])
    (choice,) = client.chat.completions.create(messages=HELLO, logprobs=True, top_logprobs=2, **ask).choices
    tops = [[top.logprob for top in one.top_logprobs] for one in choice.logprobs.content]
    torch.testing.assert_close(torch.tensor(tops), best)
    written = bytes(byte for one in choice.logprobs.content for byte in one.bytes)
    assert written.decode(errors="replace") == choice.message.content


def test_each_prompt_gets_n_answers_and_the_models_own_defaults_hold_until_overruled(client):
    def texts(prompt, **fields):
        answer = client.completions.create(model="", prompt=prompt, max_tokens=6, seed=1, **fields)
        assert answer.usage.prompt_tokens == sum(len(one) + 1 for one in prompt)
        return [choice.text for choice in answer.choices]

    first, second = (texts([prompt], temperature=0)[0] for prompt in ("a", "bc"))
    assert texts(["a", "bc"], n=2) == [first, first, second, second]
    drawn = texts(["a"], n=3, extra_body={"top_k": -1})
    assert len(set(drawn)) == 3 and drawn[:1] == texts(["a"], extra_body={"top_k": -1})
    assert texts(["a"], logit_bias={TOKENIZER.convert_tokens_to_ids("z"): 100}) == ["zzzzzz"]


def test_cached_tokens_are_reported_and_counted(http, client):
    def counted():
        return (
            http.gateway.metrics.registry.get_sample_value("experts_gateway_tokens_total", {"kind": "cached"})
            or 0
        )

    before, messages = counted(), [{"role": "system", "content": "Be brief. " * 40}, *HELLO]
    first, second = (
        client.chat.completions.create(model="", messages=messages, max_tokens=2).usage for _ in range(2)
    )
    cached = [usage.prompt_tokens_details.cached_tokens for usage in (first, second)]
    assert cached[0] < 0.1 * first.prompt_tokens and cached[1] > 0.9 * second.prompt_tokens
    assert counted() == before + sum(cached)


def test_a_temperature_samples_though_do_sample_is_false(http):
    def seed(**parameters):
        parameters |= {
            "do_sample": False,
            "details": True,
            "seed": 5,
            "max_new_tokens": 1,
            "watermark": False,
        }
        return http.post("/", json={"inputs": "a", "parameters": parameters}).json()[0]["details"]["seed"]

    assert [seed(temperature=2), seed(typical_p=0.5), seed(temperature=1), seed()] == [5, 5, None, None]


def test_harmless_fields_are_taken_and_a_model_is_found_by_its_name(http, client, folder):
    harmless = {
        "prompt_cache_key": "a",
        "safety_identifier": "b",
        "parallel_tool_calls": False,
        "store": False,
        "reasoning_effort": "high",
        "chat_template_kwargs": {"preamble": "a", "tokenizer": "b"},
    }
    ask = {"max_tokens": 4, "temperature": 0}
    assert chat(http, **ask, **harmless, tools=[], tool_choice="auto", logprobs=False) == chat(http, **ask)
    assert client.models.retrieve(folder).id == folder
    assert 'route="/v1/models/{name}"' in http.get("/metrics").text


def schema(wanted):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": wanted}}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"watermark": False}, "watermark is not supported"),
        ({"prompt_logprobs": 0}, "prompt_logprobs is not supported"),
        ({"prompt": "a", "echo": True, "logprobs": 0}, "echo cannot go with logprobs"),
        ({"prompt": [1, 999]}, "prompt holds token 999"),
        ({"prompt": [[-1]]}, "should be text, token ids"),
        ({"logit_bias": {"999": 1}}, "logit_bias holds token 999"),
        ({"chat_template_kwargs": {"chat_template": "a"}}, "chat_template_kwargs.chat_template is not"),
        ({"reasoning_effort": "none"}, "reasoning_effort 'none' is not supported"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "then"}}}, "'then', which tools lacks"),
        ({"messages": [{"role": "tool", "content": "a", "tool_call_id": "b"}]}, "which no earlier call has"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only parts of text"),
        (schema({"type": "array", "uniqueItems": True}), "response_format cannot be enforced"),
        (schema({"enum": list(range(60_000))}), "makes a grammar of"),
        (
            schema({"$defs": {at: {"$ref": f"#/$defs/{at + 1}"} for at in range(5000)}, "$ref": "#/$defs/0"}),
            "too deep",
        ),
        (
            schema({"type": "object", "properties": {at: {"type": "string"} for at in range(8000)}}),
            "too large",
        ),
        ({**schema({}), "ignore_eos": True}, "ignore_eos cannot go with a schema"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_honoured_is_refused_by_name(http, fields, words):
    path, body = (
        ("completions", fields) if "prompt" in fields else ("chat/completions", {"messages": HELLO, **fields})
    )
    response = http.post(f"/v1/{path}", json=body)
    assert response.status_code == 400 and words in response.json()["error"]["message"], response.text


def test_grammars_that_compile_slowly_hold_up_no_other_request(http, say, monkeypatch):
    say("1")
    compile_now, begun, go_on = http.gateway.grammars._compile, Event(), Event()
    monkeypatch.setattr(
        http.gateway.grammars, "_compile", lambda *a: (begun.set(), go_on.wait(60), compile_now(*a))[2]
    )
    with ThreadPoolExecutor(24) as threads:
        slow = [threads.submit(chat, http, **schema({"type": "integer"})) for _ in range(24)]
        assert begun.wait(60) and chat(http)["message"]["content"] == "1"
        assert not any(one.done() for one in slow)
        go_on.set()
        assert {one.result()["message"]["content"] for one in slow} == {"1"}


def test_the_whole_context_can_be_used_and_an_overflow_has_openais_code(client):
    assert (
        client.completions.create(model="", prompt="a" * 12_000, max_tokens=1).usage.prompt_tokens == 12_001
    )
    for length, count in ((CONTEXT, 1), (10, CONTEXT)):
        with pytest.raises(openai.BadRequestError, match=f"context length is {CONTEXT}") as raised:
            client.completions.create(model="", prompt="a" * length, max_tokens=count)
        assert raised.value.code == "context_length_exceeded"
    assert Limits().within(131_072).max_body_bytes > len(json.dumps("語語語" * 131_072))


def test_only_named_pages_can_make_it_generate(http):
    def status(**headers):
        body = '{"inputs": "a", "parameters": {"max_new_tokens": 1}}'
        return http.post(
            "/generate", content=body, headers={"content-type": "text/plain", **headers}
        ).status_code

    other = "http://other.example"
    assert [status(), status(origin=PAGE), status(host="localhost:1"), status(host="[::1]")] == [200] * 4
    assert status(host="host.docker.internal:1") == 200
    assert [status(origin=other), status(origin="null"), status(host="other.example:1")] == [403] * 3
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    for origin, allowed in ((PAGE, PAGE), (other, None)):
        reply = http.options("/v1/chat/completions", headers={"origin": origin, **asking})
        assert reply.headers.get("access-control-allow-origin") == allowed
    Access("key").check("/", {"host": "proxy.example", "authorization": "Bearer key"})
    assert read_origins(["HTTPS://Chat.example.org:443/"]) == [PAGE]
    with pytest.raises(UsageError, match="--cors-origin"):
        read_origins(["chat.example.org"])
