"""A real model, served by the `experts` command, and used as people would use it."""

import json
import subprocess
from contextlib import ExitStack

import openai
import pytest
import torch
import transformers
from huggingface_hub import InferenceClient

from experts import RemoteModelForCausalLM
from experts.models.blocks.loading import BlockLoader, CheckpointBlocks
from experts.models.storage.checkpoint import Checkpoint
from experts.server.options import ServerOptions
from experts.server.server import Server
from experts.swarm.node.dht import start_node
from tests.cli.processes import EXPERTS, Process
from tests.helpers import eventually
from tests.models import tiny

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = ["--model", MODEL, "--dtype", "float32"]
PROMPT, CHAT = "The capital of France is", [{"role": "user", "content": "Say hello in Chinese."}]

pytestmark = pytest.mark.timeout(600)  # the first run downloads 270 MB


@pytest.fixture(scope="module")
def local():
    return tiny.load(MODEL, dtype="float32"), transformers.AutoTokenizer.from_pretrained(
        MODEL, padding_side="left"
    )


@pytest.fixture(scope="module")
def swarm(local):
    """Three spans of ten blocks, and a gateway."""
    with ExitStack() as stack:

        def start(*words):
            return stack.enter_context(Process(EXPERTS, *words, OMP_NUM_THREADS="1"))

        first = start("serve", *FLAGS, "--blocks", "0:10")
        flags = [*FLAGS, "--peers", peers := first.ready()]
        middle = start("serve", *flags, "--blocks", "10:20")
        middle.ready()
        last = start("serve", *flags, "--blocks", "auto", "--memory", "145MB")
        gateway = start("gateway", *flags, "--port", "0")
        last.ready()
        gateway.ready()
        assert "taking blocks 20:30" in last.stderr
        url = gateway.announced["http"]
        eventually(lambda: "ok" in curl(f"{url}/health"), pause_s=0.25)
        yield peers, url, middle


def curl(*words):
    return subprocess.run(
        ["curl", "-sS", "--noproxy", "*", *words], capture_output=True, text=True, timeout=120
    ).stdout


def greedy(local, prompt, count):
    model, tokenizer = local
    if isinstance(prompt, list):
        prompt = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    ids = tokenizer(prompt, return_tensors="pt")
    new = model.generate(**ids, max_new_tokens=count)[0, ids.input_ids.shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True), ids.input_ids.shape[1], len(new)


def test_openais_client_gets_transformers_own_text(swarm, local):
    client, common = (
        openai.OpenAI(base_url=f"{swarm[1]}/v1", api_key="none"),
        {"model": "any", "temperature": 0},
    )
    assert [model.id for model in client.models.list()] == [MODEL]
    text, read, written = greedy(local, CHAT, 12)
    whole = client.chat.completions.create(messages=CHAT, max_tokens=12, top_p=1, **common)
    assert (whole.choices[0].message.content, whole.usage.prompt_tokens) == (text, read)
    *chunks, last = client.chat.completions.create(
        messages=CHAT, max_completion_tokens=12, stream=True, stream_options={"include_usage": True}, **common
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
    assert (last.usage.completion_tokens, chunks[-1].choices[0].finish_reason) == (
        written,
        whole.choices[0].finish_reason,
    )
    text = greedy(local, PROMPT, 16)[0]
    assert client.completions.create(prompt=PROMPT, stop=".", **common).choices[0].text == text.split(".")[0]
    assert (
        "".join(c.choices[0].text for c in client.completions.create(prompt=PROMPT, stream=True, **common))
        == text
    )
    country = {"properties": {"country": {"enum": ["France", "Peru"]}}, "required": ["country"]}
    tool = {"name": "visit", "parameters": {**country, "additionalProperties": False}}
    (choice,) = client.chat.completions.create(
        messages=CHAT, tools=[{"type": "function", "function": tool}], tool_choice="required", **common
    ).choices
    assert json.loads(choice.message.tool_calls[0].function.arguments)["country"] in ("France", "Peru")


def test_hugging_faces_client_curl_and_the_generate_command_get_it_too(swarm, local):
    peers, url, _ = swarm
    client, text = InferenceClient(url, api_key="none"), greedy(local, PROMPT, 8)[0]
    assert client.text_generation(PROMPT, max_new_tokens=8) == text
    assert "".join(client.text_generation(PROMPT, max_new_tokens=8, stream=True)) == text
    assert client.text_generation(PROMPT, max_new_tokens=8, details=True).details.generated_tokens == 8
    assert (
        client.chat_completion(CHAT, max_tokens=4, temperature=0).choices[0].message.content
        == greedy(local, CHAT, 4)[0]
    )
    body = json.dumps({"inputs": PROMPT, "parameters": {"max_new_tokens": 8}})
    assert json.loads(curl(f"{url}/generate", "-d", body)) == [{"generated_text": PROMPT + text}]
    last = curl(f"{url}/generate_stream", "-d", body).strip().splitlines()[-1]
    assert json.loads(last.removeprefix("data:"))["generated_text"] == text
    with Process(
        EXPERTS, "generate", *FLAGS, "--max-new-tokens", "8", PROMPT, EXPERTS_PEERS=peers
    ) as command:
        assert (command.finish(), command.popen.stdout.read().decode()) == (0, text + "\n")


def test_logits_and_beams_of_a_padded_batch_are_transformers_own_through_a_kill(swarm, local):
    (peers, _, middle), (model, tokenizer) = swarm, local
    batch = tokenizer(
        [PROMPT, "Once upon a time, in a land far away, there"], padding=True, return_tensors="pt"
    )
    with ExitStack() as stack:
        dht = start_node(peers)
        stack.callback(dht.shutdown)
        remote = RemoteModelForCausalLM.from_pretrained(MODEL, dht=dht, dtype="float32")
        real = batch.attention_mask.bool()
        with torch.no_grad():
            torch.testing.assert_close(
                remote(**batch).logits[real], model(**batch).logits[real], rtol=0, atol=1e-4
            )
        assert torch.equal(*(one.generate(**batch, max_new_tokens=6) for one in (remote, model)))

        @torch.enable_grad()  # a server's trials would switch it on for the rest of `generate`
        def kill_halfway(ids, scores):
            if ids.shape[1] == real.shape[1] + 5:
                spare = CheckpointBlocks(BlockLoader(Checkpoint(MODEL), "float32"), range(10, 20))
                stack.enter_context(Server(dht, lambda: (spare, ""), ServerOptions(device="cpu")))
                middle.popen.kill()
            return scores

        options = {"max_new_tokens": 10, "num_beams": 2}
        beams = remote.generate(**batch, **options, logits_processor=[kill_halfway])
        assert torch.equal(beams, model.generate(**batch, **options))
        assert middle.popen.poll() == -9


def test_one_command_serves_a_model_and_ends_with_its_server(tmp_path):
    folder = tiny.save_with_tokenizer(tmp_path, "llama")
    with Process(EXPERTS, "gateway", "--model", folder, "--local", "--port", "0") as gateway:
        gateway.ready()
        (answer,) = json.loads(curl(gateway.announced["http"], "-d", '{"inputs": "Hi"}'))
        assert answer["generated_text"] == greedy((tiny.load(folder), tiny.byte_tokenizer()), "Hi", 20)[0]
        gateway.signal(15)
        assert gateway.finish() == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["gateway", "--local", "--host", "0.0.0.0"], "add --api-key KEY, or --open"),
        (["gateway"], "give --peers"),
        (["serve", "--blocks", "auto"], "--memory"),
        (["serve", "--blocks", "0:2", "--experts", "0:2"], "give one kind"),
        (["serve", "--tensor-parallel", "2", "--train", "sync"], "cannot go with --train sync"),
    ],
)
def test_a_mistaken_flag_is_refused_at_once(words, message):
    with Process(EXPERTS, *words, "--model", "/absent") as command:
        assert command.finish() == 2
        assert message in command.stderr
