"""A host fetches from the hub what it reads, and once."""

import copy
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import huggingface_hub
import peft
import pytest
import torch
import transformers
from huggingface_hub import constants

from experts import ExpertsError, RemoteModelForCausalLM
from experts.models.blocks.loading import BlockLoader, CheckpointBlocks
from experts.models.mixtures.loading import CheckpointExperts
from experts.models.mixtures.offload import load_without_experts
from experts.models.storage import hub as fetching
from experts.models.storage.checkpoint import Checkpoint
from experts.models.storage.loading import empty_model, load
from experts.models.storage.range_cache import RangeCache
from experts.models.tokenizer import encode_chat, load_tokenizer
from tests.helpers import swarm_in_this_process
from tests.models import quantized, tiny
from tests.models.hub import SIGNATURE, Hub

NAME = "some/model"
STACKED = ["model.layers.1.mlp.experts.gate_up_proj", "model.layers.1.mlp.experts.down_proj"]
HEAD = ["lm_head.weight"]


@pytest.fixture(scope="module")
def local():
    return tiny.model("mixtral")


@pytest.fixture
def hub(tmp_path, monkeypatch, local):
    local.save_pretrained(tmp_path / "served")
    transformers_api = transformers.utils.hub.hf_api()  # it keeps the address that it was made with
    with closing(Hub(tmp_path / "served")) as hub:
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_ASSETS_CACHE": str(tmp_path / "assets"),
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        for api in huggingface_hub.hf_api.api, transformers_api:
            monkeypatch.setattr(api, "endpoint", hub.url)
        monkeypatch.setattr(fetching, "_PAUSES_S", (0.0, 0.0))
        yield hub


def fetch(local, names, experts=None, **where):
    """As a new process would. Returns the weights' bytes."""
    checkpoint = Checkpoint(NAME, **where)
    weights = load(empty_model(checkpoint), checkpoint, names, experts)
    for name in names:
        assert torch.equal(weights[name], local.state_dict()[name][experts or ...])
    return sum(one.nbytes for one in weights.values())


def headers(hub):
    """With the one byte that asks for each file's size."""
    return sum(9 + int.from_bytes(one.read_bytes()[:8], "little") for one in hub.folder.glob("*.safetensors"))


@pytest.mark.parametrize("fused", [False, True])
def test_only_the_experts_that_are_read_are_fetched_and_a_restart_fetches_nothing(hub, local, fused):
    local.save_pretrained(hub.folder, save_original_format=not fused)
    due = fetch(local, STACKED, [3, 1], token="secret") + headers(hub)
    assert (hub.sent, hub.tokens_at_storage) == (due, {None})
    assert Checkpoint(NAME).fingerprint == Checkpoint(str(hub.folder)).fingerprint
    fetch(local, STACKED, [1])
    fetch(local, STACKED, [3], local_files_only=True)
    assert hub.sent == due
    with pytest.raises(ExpertsError, match="not in the cache"):
        fetch(local, STACKED, [0], local_files_only=True)
    assert fetch(local, STACKED) + headers(hub) == hub.sent


@pytest.mark.parametrize("host", ["client", "experts", "block"])
def test_a_host_fetches_only_its_own_part(hub, local, host):
    checkpoint, weights = Checkpoint(NAME), local.state_dict()
    if host == "client":
        load_without_experts(checkpoint, "auto", {})
        due = sum(one.nbytes for name, one in weights.items() if ".experts." not in name)
    elif host == "experts":
        dict(CheckpointExperts(checkpoint, [2], prefix="m"))
        due = sum(one[2].nbytes for name, one in weights.items() if ".experts." in name)
    else:
        dict(CheckpointBlocks(BlockLoader(checkpoint), [1], "m"))
        due = sum(one.nbytes for name, one in weights.items() if ".layers.1." in name)
    assert hub.sent == due + headers(hub)


def test_a_host_starts_again_while_the_hub_is_down(hub, local):
    fetch(local, HEAD)
    hub.close()
    fetch(local, HEAD)


def test_an_adapter_on_the_hub_is_merged_into_the_model_that_it_names_before_that_is_packed(hub, tmp_path):
    base = shutil.move(hub.folder, tmp_path / "base")
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    (tuned := peft.get_peft_model(tiny.load(base), lora)).save_pretrained(hub.folder)
    tuned.merge_and_unload().save_pretrained(tmp_path / "merged")
    name = "model.layers.0.self_attn.q_proj.weight"
    both = Checkpoint(NAME, "int8"), Checkpoint(str(tmp_path / "merged"), "int8")
    torch.testing.assert_close(*(load(empty_model(one), one, [name])[name].unpack() for one in both))
    assert both[0].fingerprint == Checkpoint(str(hub.folder)).fingerprint


def test_neighbours_come_in_one_request(hub, local):
    Checkpoint(NAME)
    before = hub.requests
    fetch(local, list(local.state_dict()))
    assert hub.requests == before + 1


def test_a_shard_that_holds_nothing_needed_is_not_opened(hub, local):
    shutil.rmtree(hub.folder)
    local.save_pretrained(hub.folder, max_shard_size="100KB")
    assert Checkpoint(NAME).fingerprint == Checkpoint(str(hub.folder)).fingerprint
    assert hub.sent == 0
    assert 0 < -fetch(local, HEAD) + hub.sent < headers(hub) / 2


def test_a_single_file_on_the_hub_comes_before_a_stale_index(hub, local):
    (hub.folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "gone.safetensors"}}')
    assert fetch(local, HEAD) + headers(hub) == hub.sent


def test_a_fetch_goes_on_where_it_was_cut_off_also_in_the_next_process(hub, local):
    hub.most_per_reply, hub.most_in_all = 5000, headers(hub) + 12_345
    with pytest.raises(ExpertsError, match=f"model.safetensors of the model {NAME} cannot be fetched"):
        fetch(local, HEAD)
    hub.most_in_all = float("inf")
    assert fetch(local, HEAD) + headers(hub) == hub.sent


def test_a_silent_hub_ends_in_an_error(hub, local, monkeypatch):
    Checkpoint(NAME)
    hub.silent = True
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.05)
    with pytest.raises(ExpertsError, match=r"cannot be fetched: .*timed out"):
        fetch(local, HEAD)


def test_the_storages_signed_address_is_in_no_error_and_no_log(hub, local, caplog):
    Checkpoint(NAME)
    hub.expired = True
    with pytest.raises(ExpertsError, match="403") as caught:
        fetch(local, HEAD)
    assert "403" in caplog.text
    assert SIGNATURE not in f"{caught.value} {caplog.text}"


def test_a_gguf_file_on_the_hub_is_its_copy_and_has_its_own_tokenizer_and_end_token(hub):
    (hub.folder / "config.json").unlink()
    (hub.folder / "generation_config.json").write_text('{"eos_token_id": 5}')
    path, plain = quantized.ggml(hub.folder, "llama")
    for name in path, f"{NAME}/tiny.gguf":
        ids = encode_chat(tokenizer := load_tokenizer(name), [{"role": "user", "content": "hi a"}])
        assert tokenizer.convert_ids_to_tokens(ids) == ["hi", "Ġ", "a", "<end>"]
    with swarm_in_this_process(dict(CheckpointBlocks(BlockLoader(Checkpoint(path)), None))) as swarm:
        for name, options in (f"{NAME}/tiny.gguf", {}), (NAME, {"gguf_file": "tiny.gguf"}):
            model = RemoteModelForCausalLM.from_pretrained(name, dht=swarm.dht, **options)
            torch.testing.assert_close(*(one(torch.tensor([ids])).logits for one in (model, plain)))
            assert model.generation_config.eos_token_id == tokenizer.eos_token_id
    for name in NAME, str(hub.folder):
        with pytest.raises(ExpertsError, match=f"has no config.json.*{name}/FILE.gguf"):
            Checkpoint(name)
    with pytest.raises(ExpertsError, match=r"has no other\.gguf"):
        Checkpoint(f"{NAME}/other.gguf")


def test_an_adapter_uses_its_base_models_tokenizer_and_none_is_made_up(hub, tmp_path):
    base = tiny.save(tmp_path / "base", "qwen2")
    with pytest.raises(ExpertsError, match=r"has no tokenizer\.json"):
        load_tokenizer(base)
    tiny.byte_tokenizer().save_pretrained(base)
    shutil.rmtree(hub.folder)
    peft.LoraConfig(base_model_name_or_path=base).save_pretrained(hub.folder)
    for name in NAME, str(hub.folder):
        assert load_tokenizer(name).get_vocab() == load_tokenizer(base).get_vocab()


def test_hosts_that_start_together_fetch_a_tensor_once(hub, local):
    checkpoints = [Checkpoint(NAME) for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        heads = list(threads.map(lambda one: one.tensors[HEAD[0]].read(), checkpoints))
    assert all(torch.equal(head, local.lm_head.weight) for head in heads)
    assert hub.sent == heads[0].nbytes + headers(hub)


def test_a_whole_file_in_the_hubs_cache_is_used_as_it_is(hub, local):
    huggingface_hub.hf_hub_download(NAME, "model.safetensors")
    before = hub.requests
    fetch(local, list(local.state_dict()))
    assert hub.requests == before


def test_a_hub_without_ranges_gives_whole_files(hub, local):
    hub.ranges = False
    fetch(local, HEAD)
    before = hub.requests
    fetch(local, STACKED, [2])
    assert hub.requests == before


def test_a_cache_that_is_removed_meanwhile_is_filled_again(hub, local, tmp_path):
    checkpoint = Checkpoint(NAME)
    checkpoint.tensors[HEAD[0]].read()
    shutil.rmtree(tmp_path / "assets")
    assert torch.equal(copy.deepcopy(checkpoint).tensors[HEAD[0]].read(), local.lm_head.weight)


def test_the_cache_knows_exactly_what_any_process_has_written(tmp_path):
    caches, held, rng = [RangeCache(tmp_path / "300", 300) for _ in range(2)], set(), random.Random(0)
    for _ in range(80):
        start, length = rng.randrange(290), rng.randrange(1, 10)
        rng.choice(caches).write(start, [bytes(length)])
        held |= set(range(start, start + length))
        span = tuple(sorted(rng.sample(range(301), 2)))
        gaps = rng.choice(caches).missing(span)
        assert [at for gap in gaps for at in range(*gap)] == sorted(set(range(*span)) - held)
