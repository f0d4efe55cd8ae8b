"""Every architecture gives transformers' numbers by its blocks, or is refused with the reason."""

import queue
from contextlib import contextmanager

import pytest
import torch
import transformers

from experts import RemoteModelForCausalLM
from experts.errors import UsageError
from experts.gateway import batch, engine
from experts.gateway.adapter import ServedAdapters
from experts.gateway.decoders import decoder_for
from experts.gateway.job import GenerationJob
from experts.gateway.limits import Limits
from experts.gateway.sampling import Sampler, Sampling
from experts.models.blocks.anatomy import why_not_by_blocks
from experts.models.blocks.loading import BlockLoader, CheckpointBlocks
from experts.models.storage.checkpoint import Checkpoint
from experts.models.tokenizer import Detokenizer
from tests.helpers import swarm_in_this_process
from tests.models import tiny
from tests.models.test_step_cache import DYNAMIC_ROPE, LONG_ROPE

DENSE = """cohere2 falcon gemma2 gemma3_text gpt_neox granite granite_swa lfm2 mamba minicpm3 mpt olmo3 opt
phi phi3 qwen3_5_text smollm3"""
MOE = """afmoe cohere2_moe deepseek_v2 deepseek_v3 dots1 ernie4_5_moe exaone_moe gemma4_text glm4_moe gpt_oss
granitemoe granitemoehybrid hunyuan_v1_moe jamba kimi_linear llama4_text mimo_v2_flash minimax_m2 mixtral
nemotron_h olmoe qwen3_5_moe_text qwen3_moe qwen3_next"""
IDS = torch.randint(3, 128, (2, 11), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(11) >= torch.tensor([[0], [3]])).long()


@pytest.fixture(scope="module")
def swarm():
    with swarm_in_this_process() as swarm:
        yield swarm


@contextmanager
def both(swarm, model, folder, train="frozen", **options):
    """It split over two servers, and its local self."""
    for weight in model.parameters():
        if weight.ndim == 1:  # biases and norms start as zeros and ones, which would hide their loss
            weight.data += torch.randn_like(weight) * 0.1
    model.save_pretrained(folder)
    loader = BlockLoader(Checkpoint(str(folder)))
    count = loader.config.num_hidden_layers
    first, second = (
        dict(CheckpointBlocks(loader, own, ends=not own.start)) for own in (range(1), range(1, count))
    )
    for link in (*first.values(), *second.values()):
        link.example_inputs = None  # measuring them would take most of the time
    with swarm.add_server(first, train=train), swarm.add_server(second, train=train):
        yield RemoteModelForCausalLM.from_pretrained(folder, dht=swarm.dht, **options), tiny.load(folder)


def behaviour(model):
    embedded = []
    with model.get_input_embeddings().register_forward_hook(lambda *call: embedded.append(call[-1])):
        logits = model(IDS, attention_mask=MASK, use_cache=False).logits[MASK.bool()]
    (grad,) = torch.autograd.grad(logits.square().mean(1).sum(), embedded[0])
    return logits, grad / grad.abs().max(), grad.norm().log(), *generated(model, IDS, attention_mask=MASK)


def generated(model, ids, count=3, **options):
    output = model.generate(
        ids,
        max_new_tokens=count,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return output.sequences, output.logits


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", DENSE.split() + MOE.split())
def test_logits_input_gradients_and_greedy_tokens_are_transformers_own(swarm, tmp_path, kind):
    with both(swarm, tiny.model(kind), tmp_path) as (model, local):
        assert isinstance(model, type(local))
        assert len(model.blocks) == local.config.num_hidden_layers
        assert_close(behaviour(model), behaviour(local))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gemma4_text", {"final_logit_softcapping": 2.0}),
        ("granite", {"embedding_multiplier": 3.0, "logits_scaling": 4.0, "residual_multiplier": 0.5}),
    ],
)
def test_the_ends_of_a_thin_model_scale_and_cap_as_transformers_does(swarm, tmp_path, kind, settings):
    with both(swarm, tiny.model(kind, **settings), tmp_path, thin=True) as (model, local):
        assert_close(model(IDS).logits, local(IDS).logits)
        assert_close(*(generated(one, IDS, attention_mask=MASK) for one in (model, local)))


@pytest.mark.parametrize(
    ("kind", "vision"),
    [
        ("gemma3", {"image_size": 28, "patch_size": 14}),
        ("gemma4", None),
        ("qwen3_5_moe", {"depth": 1, "num_heads": 2, "out_hidden_size": 64}),
    ],
)
def test_a_multimodal_checkpoint_is_served_as_its_text_model(swarm, tmp_path, kind, vision):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, text_config=tiny.config(f"{kind}_text").to_dict(), vision_config=vision and sizes | vision
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config).eval()
    with both(swarm, whole, tmp_path) as (model, _):
        assert_close(model(IDS).logits, whole(IDS).logits)
        assert_close(*(generated(one, IDS, attention_mask=MASK) for one in (model, whole)))


@pytest.mark.parametrize("settings", [{}, {"is_causal": False}, {"sliding_window": 3}], ids=str)
def test_masks_are_transformers_own_also_for_packed_documents(swarm, tmp_path, settings):
    packed = {"position_ids": torch.tensor([[*range(4), *range(7)], [*range(11)]]), "use_cache": False}
    with both(swarm, tiny.model("llama", **settings), tmp_path) as (model, local):
        assert_close(model(IDS, **packed).logits, local(IDS, **packed).logits)
        # Llama has no window, but transformers' cache would drop what lies outside a stray one.
        expected = generated(local, IDS, attention_mask=MASK, use_cache="sliding_window" not in settings)
        assert_close(generated(model, IDS, attention_mask=MASK), expected)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"rope_parameters": DYNAMIC_ROPE, "max_position_embeddings": 8}),
        ("llama", {"rope_parameters": LONG_ROPE}),
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 8}),
    ],
    ids=["dynamic", "longrope", "phi3"],
)
def test_a_rope_that_follows_the_length_follows_only_its_own_request(swarm, tmp_path, kind, settings):
    def lose_caches(ids, scores):
        if ids.shape[1] == 12:
            for stage in cache.session._stages._stages:
                stage.drop()
        return scores

    with both(swarm, tiny.model(kind, **settings), tmp_path) as (model, _):
        for ids in (IDS.repeat(1, 2), IDS, IDS[:, :5]):
            assert_close(model(ids).logits, tiny.load(tmp_path)(ids).logits)
        cache = model.new_cache()
        found = generated(model, IDS[:, :6], 9, cache=cache, logits_processor=[lose_caches])
        assert_close(found, generated(tiny.load(tmp_path), IDS[:, :6], 9))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 8}),
        ("llama", {"rope_parameters": DYNAMIC_ROPE, "max_position_embeddings": 8}),
        ("llama4_text", {"floor_scale": 2, "attn_scale": 1.0, "attention_chunk_size": 4}),
        ("mamba", {}),
        ("qwen3_next", {}),
    ],
)
def test_the_gateways_requests_equal_their_solo_runs(swarm, tmp_path, monkeypatch, kind, settings):
    monkeypatch.setattr(batch, "_PREFILL_TOKENS", 6)
    prompts, events = [IDS[0, :2].tolist(), IDS[1, :6].tolist(), IDS[0].tolist() * 2], queue.Queue()
    with both(swarm, tiny.model(kind, **settings), tmp_path) as (model, _):
        running, jobs = engine.Engine(decoder_for(model, ServedAdapters(model, {})), Limits()), []
        running._decoder.await_lookup()
        for prompt in prompts:
            text = Detokenizer(tiny.byte_tokenizer(), prompt, [], False)
            jobs.append(GenerationJob(prompt, 5, Sampler(Sampling(), prompt), text, (), events.put))
            running.submit(jobs[-1])
        logprobs = [events.get(timeout=60).logprob for _ in range(5 * len(jobs))]
        running.close()
    alone = [generated(tiny.load(tmp_path), torch.tensor([one]), 5, eos_token_id=None) for one in prompts]
    assert [job.tokens for job in jobs] == [tokens[0].tolist() for tokens, _ in alone]
    expected = [float(one.log_softmax(1).max()) for _, logits in alone for one in logits]
    assert_close(sorted(logprobs), sorted(expected))


@pytest.mark.parametrize(("kind", "thin"), [("deepseek_v3", False), ("gemma4_text", True)])
def test_blocks_train_and_are_saved_as_the_local_model(swarm, tmp_path, kind, thin):
    start = tiny.model(kind, num_hidden_layers=2, tie_word_embeddings=False)
    with both(swarm, start, tmp_path / "base", "sync", thin=thin) as (model, local):
        for one in (model, local):
            optimizer = torch.optim.SGD(one.parameters(), 0.1)
            one(IDS, labels=IDS).loss.backward()
            optimizer.step()
        model.save_pretrained(tmp_path / "tuned")
        assert_close(tiny.load(tmp_path / "tuned").state_dict(), local.state_dict())


def test_a_routers_auxiliary_loss_is_refused_and_never_left_out(swarm, tmp_path):
    with both(swarm, tiny.model("mixtral", output_router_logits=True), tmp_path) as (model, local):
        with pytest.raises(UsageError, match=r"auxiliary loss.*output_router_logits=False"):
            model(IDS, labels=IDS)
        assert_close(*(one(IDS, labels=IDS, output_router_logits=False).loss for one in (model, local)))


def test_a_loss_that_is_not_the_usual_one_is_refused(swarm, tmp_path):
    model = tiny.model("whisper", decoder_attention_heads=4, decoder_ffn_dim=16)
    with both(swarm, model, tmp_path) as (model, local):
        assert_close(model(IDS).logits, local(IDS).logits)
        with pytest.raises(UsageError, match="has a loss of its own"):
            model(IDS, labels=IDS)


@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        (
            "gemma4_text",
            {"num_kv_shared_layers": 1, "layer_types": ["full_attention"] * 4},
            "use the keys and values of others",
        ),
        ("deepseek_v32", {}, "cache of its indexed_attention layers"),
        ("recurrent_gemma", {}, "states outside"),
        ("zamba", {"attn_layer_period": 2, "attn_layer_offset": 0, "num_hidden_layers": 6}, "forget"),
        ("minimax", {}, "usual cache"),
        ("trocr", {}, "does not go by position_ids"),
        ("bert", {}, "inside another module"),
    ],
)
def test_what_a_chain_cannot_carry_is_refused_from_the_config_alone(tmp_path, kind, settings, words):
    assert words in why_not_by_blocks(tiny.config(kind, **settings))
    tiny.model(kind, **settings).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=f"{kind} cannot be served by blocks: .*{words}"):
        BlockLoader(Checkpoint(str(tmp_path)))


def test_a_config_of_full_size_is_judged_without_weights():
    assert why_not_by_blocks(transformers.AutoConfig.for_model("gemma3")) is None
    assert "T5Config" in why_not_by_blocks(transformers.T5Config())
