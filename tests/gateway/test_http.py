"""A gateway over real servers of a tiny model: batching, limits and failures."""

import asyncio
import json
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import openai
import peft
import pytest
import torch
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from balancer.trial import Trial
from experts import RemoteModelForCausalLM, local_swarm
from experts.errors import UsageError
from experts.gateway.api.access import Access
from experts.gateway.app import open_gateway
from experts.gateway.limits import Limits
from experts.http import HttpServer
from experts.models.blocks.loading import BlockLoader, CheckpointBlocks
from experts.models.mixtures.loading import CheckpointExperts
from experts.models.storage.checkpoint import Checkpoint
from experts.moe.experts import RemoteExperts
from tests.helpers import eventually, start
from tests.models import tiny

TOKENIZER = tiny.byte_tokenizer()


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return tiny.save_with_tokenizer(tmp_path_factory.mktemp("dense"), "llama")


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return tiny.save_with_tokenizer(tmp_path_factory.mktemp("moe"), "mixtral", **tiny.MOE["mixtral"])


@pytest.fixture(scope="module")
def swarm(dense, moe):
    """The last two servers stand in for each other."""
    loader = BlockLoader(Checkpoint(dense))
    with local_swarm({}, replicas=0, rowwise=True) as swarm:
        first = {**CheckpointBlocks(loader, [0], ends=True), **CheckpointExperts(Checkpoint(moe), None)}
        start(swarm, first, *[CheckpointBlocks(loader, [1, 2])] * 2, cache_bytes=6_000_000)
        yield swarm


@contextmanager
def gateway(swarm, folder, limits=None, **options):
    with (
        HttpServer("127.0.0.1", 0) as http,
        open_gateway(http, folder, limits or Limits(), dht=swarm.dht, **options) as service,
        httpx.Client(base_url=http.url, timeout=120, trust_env=False) as client,
    ):
        client.service = service
        yield client


@pytest.fixture(scope="module")
def client(swarm, dense):
    with gateway(
        swarm, dense, Limits(max_batch=8, max_new_tokens=512, max_input_tokens=900, max_body_bytes=50_000)
    ) as client:
        yield client


def locally(model, prompt, count):
    ids = torch.tensor([TOKENIZER.encode(prompt)])
    ends = [model.generation_config.eos_token_id or TOKENIZER.eos_token_id, TOKENIZER.eos_token_id]
    output = model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, eos_token_id=ends
    )
    return TOKENIZER.decode(output[0, ids.shape[1] :], skip_special_tokens=True)


def generate(client, prompt, **parameters):
    response = client.post("/", json={"inputs": prompt, "parameters": parameters})
    assert response.status_code == 200, response.text
    return response.json()[0]["generated_text"]


def mixed_requests(count, new_tokens):
    rng = random.Random(0)
    settings = [{}, {"temperature": 0.7}, {"top_p": 0.8}, {"top_k": 5}, {"repetition_penalty": 1.5}]
    return [
        (
            "".join(rng.choices("abc é", k=rng.choice([1, 3, 9, 40, 600]))),
            {"max_new_tokens": rng.choice(new_tokens), "seed": index, **rng.choice(settings)},
        )
        for index in range(count)
    ]


def generate_all(client, requests, threads):
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda request: generate(client, request[0], **request[1]), requests))


def test_generate_answers_as_the_bloom_server_did(client, dense):
    expected = locally(tiny.load(dense), "Hello", 20)
    assert client.post("/generate", content='\ufeff{"inputs": "Hello"}').json() == [
        {"generated_text": "Hello" + expected}
    ]
    stop = next(character for character in expected[3:] if character.isalnum())
    parameters = {"return_full_text": False, "stop": [stop], "details": True}
    (answer,) = client.post("/generate", json={"inputs": "Hello", "parameters": parameters}).json()
    assert answer["generated_text"] == expected[: expected.index(stop) + 1]
    assert answer["details"]["finish_reason"] == "stop_sequence"
    assert answer["details"]["generated_tokens"] == len(answer["details"]["tokens"]) < 20


@pytest.mark.parametrize("kind", ["blocks", "thin", "experts"])
def test_each_of_many_mixed_requests_gets_the_text_that_it_would_get_alone(swarm, dense, moe, kind):
    folder, requests = moe if kind == "experts" else dense, mixed_requests(20, [1, 2, 9, 25])
    with gateway(swarm, folder, Limits(max_batch=6), thin=kind == "thin") as client:
        together = generate_all(client, requests, 20)
        assert together == generate_all(client, requests, 1)
    local = tiny.load(folder)
    greedy = [
        (text, request) for text, request in zip(together, requests, strict=True) if len(request[1]) == 2
    ]
    assert (
        [text for text, _ in greedy]
        == [locally(local, p, own["max_new_tokens"]) for _, (p, own) in greedy]
        != []
    )


def test_two_halves_of_a_batch_wait_for_experts_at_once_and_no_text_changes(
    swarm, moe, tmp_path, monkeypatch
):
    config = peft.LoraConfig(target_modules="all-linear", r=2)
    models = {moe: tiny.load(moe), "tuned": saved_adapter(moe, tmp_path, config)}
    requests = [("Hello", moe), ("a", "tuned"), ("abc abc", "tuned"), ("Hello", "tuned"), ("cab", moe)]
    both, mix, met = threading.Barrier(2, timeout=60), RemoteExperts.forward, []

    def meet(layer, x, *choices):
        if layer._forward_pre_hooks:  # a half gets no further until the other has come to the same layer
            met.append((both.wait(), len(x))[1])
        return mix(layer, x, *choices)

    def ask(request):
        body = {"prompt": request[0], "model": request[1], "max_tokens": 40, "temperature": 0}
        return client.post("/v1/completions", json=body).json()["choices"][0]["text"]

    monkeypatch.setattr(Trial, "choose", lambda *_: True)
    monkeypatch.setattr(Trial, "observe", lambda *_: None)
    monkeypatch.setattr(RemoteExperts, "forward", meet)
    with gateway(swarm, moe, adapters=[f"tuned={tmp_path}"]) as client, ThreadPoolExecutor(5) as threads:
        step, engine = client.service.decoder.step, client.service.engine
        client.service.decoder.step = lambda *args: (
            eventually(lambda: met or sum(engine.load()) == 5) and step(*args)
        )
        texts = list(threads.map(ask, requests))
    assert texts == [locally(models[name], prompt, 40) for prompt, name in requests]
    assert {2, 3} <= set(met)


def test_short_requests_decode_between_the_parts_of_a_long_prompt(swarm, dense):
    short, long = [("a", {"max_new_tokens": 30})] * 8, "abc" * 330
    with gateway(swarm, dense) as client, ThreadPoolExecutor(1) as background:
        service, widths = client.service, []
        step, service.decoder.count_routes = service.decoder.step, lambda: 1

        def watched(first, texts, *ahead):
            widths.append(len(texts[0]))
            if max(widths) == 1:  # until all have come
                eventually(lambda: sum(service.engine.load()) == 9)
            return step(first, texts, *ahead)

        service.decoder.step = watched
        texts = background.submit(generate_all, client, short, 8)
        eventually(lambda: sum(service.engine.load()) == 8)
        assert generate(client, long, max_new_tokens=5) == locally(tiny.load(dense), long, 5)
        assert texts.result() == [locally(tiny.load(dense), "a", 30)] * 8
    assert widths[widths.index(512) + 1] == 1


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/generate", "{}", 400, "inputs is missing"),
        ("/generate", '{"inputs": ', 400, "not valid JSON"),
        ("/generate", "[" * 40_000, 400, "not valid JSON"),
        ("/generate", "[]", 400, "the body should be an object"),
        ("/generate", '{"inputs": "\\ud800"}', 400, "surrogate"),
        ("/generate", '{"inputs": ""}', 400, "inputs has 0 tokens"),
        ("/generate", {"inputs": "a" * 901}, 400, "901 tokens, and --max-input-tokens is 900"),
        ("/generate", {"inputs": "a" * 60_000}, 413, "--max-body-bytes, which is 50000"),
        ("/generate", {"inputs": "a" * 900, "parameters": {"max_new_tokens": 200}}, 400, "only 124"),
        (
            "/generate",
            {"inputs": "a", "parameters": {"max_new_tokens": 513}},
            400,
            "513, and --max-new-tokens is 512",
        ),
        ("/generate", {"inputs": "a", "parameters": {"max_new_tokens": 0}}, 400, "max_new_tokens is 0"),
        ("/generate", {"inputs": "a", "parameters": {"temperature": -1}}, 400, "temperature is -1"),
        (
            "/generate",
            {"inputs": "a", "parameters": {"temperature": float("nan")}},
            400,
            "temperature is nan",
        ),
        ("/generate", {"inputs": "a", "parameters": {"num_beams": 4}}, 400, "num_beams is not supported"),
        ("/v1/completions", {"prompt": "a", "top_p": 1.5}, 400, "top_p is 1.5"),
        ("/v1/completions", {"prompt": "a", "n": 41}, 400, "--max-batch plus --max-queue is 40"),
        ("/v1/chat/completions", {"messages": [{"role": "user"}]}, 400, "messages.0.content is missing"),
        ("/nowhere", "{}", 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_refused_by_its_field(client, path, body, status, words):
    response = client.post(path, content=body if isinstance(body, str) else json.dumps(body))
    error = response.json()["error"]
    assert response.status_code == status
    assert words in (error["message"] if path.startswith("/v1") else error)


def test_the_real_clients_bear_the_key_and_raise_their_own_errors(swarm, dense):
    with gateway(swarm, dense, access=Access("sesame")) as client:
        url = str(client.base_url)
        assert [client.get(path).status_code for path in ("/health", "/info", "/metrics")] == [200, 401, 401]
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=f"{url}/v1", api_key="wrong").models.list()
        with pytest.raises(openai.BadRequestError, match="max_tokens is 1600"):
            openai.OpenAI(base_url=f"{url}/v1", api_key="sesame").completions.create(
                model="", prompt="a", max_tokens=1600
            )
        with pytest.raises(ValidationError, match="top_p"):
            InferenceClient(url, api_key="sesame").text_generation("a", top_p=2)


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
def test_a_client_that_hangs_up_frees_its_place(client, path):
    def generated():
        return (
            client.service.metrics.registry.get_sample_value(
                "experts_gateway_tokens_total", {"kind": "generated"}
            )
            or 0
        )

    before, body = generated(), json.dumps({"inputs": "a", "parameters": {"max_new_tokens": 512}})
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as sock:
        sock.sendall(
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        eventually(lambda: generated() > before)
    eventually(lambda: client.service.engine.load() == (0, 0))
    assert generated() < before + 500


def test_500_requests_at_once_each_get_an_answer_or_503(client):
    async def flood():
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx.AsyncClient(
            base_url=client.base_url, limits=limits, timeout=120, trust_env=False
        ) as many:
            return await asyncio.gather(*(many.post("/", json={"inputs": "Hello"}) for _ in range(500)))

    responses, expected = asyncio.run(flood()), generate(client, "Hello")
    served = [response.json()[0]["generated_text"] for response in responses if response.status_code == 200]
    refused = [response for response in responses if response.status_code == 503]
    assert len(served) >= 40 and set(served) == {expected} and len(served) + len(refused) == 500
    assert {(r.headers["retry-after"], r.json()["error_type"]) for r in refused} == {("1", "overloaded")}
    assert f'responses_total{{route="/",status="503"}} {len(refused)}.0' in client.get("/metrics").text
    assert "# TYPE experts_client_rows_total counter" in client.get("/metrics").text


@pytest.mark.parametrize("kind", ["prompt", "lora"])
def test_an_adapter_trained_through_the_swarm_is_served(swarm, dense, moe, tmp_path, kind):
    folder, config = {
        "prompt": (dense, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)),
        "lora": (moe, peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)),
    }[kind]
    tuned = peft.get_peft_model(RemoteModelForCausalLM.from_pretrained(folder, dht=swarm.dht), config).eval()
    tuned.save_pretrained(tmp_path)
    with gateway(swarm, folder, adapters=[str(tmp_path)]) as client:
        assert (
            generate(client, "Hello")
            == locally(tuned, "Hello", 20)
            != locally(tiny.load(folder), "Hello", 20)
        )


def saved_adapter(folder, path, config):
    torch.manual_seed(len(path.name))
    tuned = peft.get_peft_model(tiny.load(folder), config).eval()
    for name, weight in tuned.named_parameters():
        weight.data += 0.2 * torch.randn_like(weight) * weight.requires_grad * ("original" not in name)
    tuned.save_pretrained(path)
    return tuned


@pytest.mark.parametrize("split", ["blocks", "experts"])
def test_each_request_of_a_batch_gets_the_adapter_that_it_names(swarm, dense, moe, tmp_path, split):
    folder = {"blocks": dense, "experts": moe}[split]
    configs = {
        "all.linear": peft.LoraConfig(target_modules="all-linear", r=2),
        "ends": peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["model.norm"]),
        "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
    }
    models = {name: saved_adapter(folder, tmp_path / name, config) for name, config in configs.items()}
    expected = {
        name: locally(model, "Hello", 12) for name, model in {folder: tiny.load(folder), **models}.items()
    }
    assert len(set(expected.values())) == 4
    with gateway(swarm, folder, adapters=[f"{name}={tmp_path / name}" for name in configs]) as client:
        decoder, passes, names = client.service.decoder, [], [*expected, *expected]
        run, await_all = decoder._run, lambda: sum(client.service.engine.load()) == len(names)

        def watched(first, starts, *rest):
            passes.append(len(starts))
            eventually(lambda: len(passes) > 1 or await_all())
            return run(first, starts, *rest)

        def ask(name):
            body = {"model": name, "prompt": "Hello", "max_tokens": 12, "temperature": 0}
            return client.post("/v1/completions", json=body)

        decoder._run, decoder.count_routes = watched, lambda: 1
        with ThreadPoolExecutor(len(names)) as threads:
            answers = [one.json() for one in threads.map(ask, names)]
        assert [(one["model"], one["choices"][0]["text"]) for one in answers] == [*expected.items()] * 2
        assert max(passes) == len(names)
        assert generate(client, "Hello", max_new_tokens=12, adapter_id="ends") == expected["ends"]
        assert [one["id"] for one in client.get("/v1/models").json()["data"]] == list(expected)
        assert ask("end").status_code == 404


def test_an_adapter_that_would_change_another_or_does_not_fit_is_refused(swarm, dense, moe, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="olora")
    saved_adapter(moe, tmp_path / "olora", config)
    saved_adapter(moe, tmp_path / "experts", peft.LoraConfig(target_modules="all-linear"))
    for folder, flags, words in [
        (moe, [f"a={tmp_path}/olora"], r"model's own .*q_proj\.weight"),
        (dense, [f"{tmp_path}/experts"], r"\.experts\."),
        (moe, [f"a={tmp_path}/experts"] * 2, "two have the name a"),
    ]:
        with pytest.raises(UsageError, match=words), gateway(swarm, folder, adapters=flags):
            pass


def test_a_server_killed_under_load_fails_no_request_until_no_route_is_left(swarm, dense):
    requests = mixed_requests(16, [60, 90])
    with gateway(swarm, dense, remote={"wait_timeout": 1}) as client, ThreadPoolExecutor(1) as background:
        expected, stages = generate_all(client, requests, 16), client.service.decoder._stages
        texts = background.submit(generate_all, client, requests, 16)
        route = eventually(lambda: client.service.engine.load()[0] > 8 and stages.route[1:])
        next(server for server in swarm.servers if server.id == route[0].replicas[0].id).kill()
        assert not texts.done()
        assert texts.result() == expected
        for server in swarm.servers[1:]:
            server.kill()
        for response in (client.post("/generate", json={"inputs": "a"}), client.get("/health")):
            assert response.status_code == 503
            assert ".1, llama-" in response.json()["error"]
