"""A chain of remote blocks gives transformers' own numbers, for every family."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

from experts import NoReplicaError, RemoteExpertError, RemoteModelForCausalLM, RemoteSequential
from experts.errors import ExpertsError, UsageError
from experts.models.blocks.loading import BlockLoader, CheckpointBlocks
from experts.models.blocks.prefixes import default_prefix
from experts.models.storage.checkpoint import Checkpoint
from experts.models.tokenizer import encode_chat, load_tokenizer
from experts.server.hosting import identity
from tests.helpers import eventually, reused_node, swarm_in_this_process, usage
from tests.models import released_blocks, tiny

IDS = torch.randint(2, 97, (3, 7), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(7) >= torch.tensor([[0], [3], [6]])).long()
REAL = MASK.bool()
BLOCKS = 4


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        kind: tiny.save(tmp_path_factory.mktemp(kind), kind, num_hidden_layers=BLOCKS, **own)
        for kind, own in tiny.DENSE.items()
    }


@pytest.fixture(scope="module")
def swarm(folders):
    with swarm_in_this_process(rowwise=True) as swarm:
        for indices, ends in ((range(1), False), (range(1, BLOCKS), True)):
            hosted = [
                CheckpointBlocks(BlockLoader(Checkpoint(f)), indices, ends=ends) for f in folders.values()
            ]
            blocks = {uid: block for own in hosted for uid, block in own.items()}
            for block in blocks.values():
                block.recheck = False  # it would borrow the generator that the tests sample from
            swarm.add_server(blocks)
        yield swarm


def both(swarm, folder, **options):
    return RemoteModelForCausalLM.from_pretrained(folder, dht=swarm.dht, **options), tiny.load(folder)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(kind, options) for options in ({}, {"thin": True}) for kind in tiny.DENSE]
    # What a block is given besides its input: a bias, position ids, a window.
    + [(kind, {"remote": {"micro_batches": 3}}) for kind in ("bloom", "gpt2", "qwen2")],
    ids=str,
)
def test_logits_gradients_and_tokens_are_transformers_own(swarm, folders, kind, options):
    def behaviour(model):
        embeds = torch.randn(3, 7, 32, generator=torch.Generator().manual_seed(1), requires_grad=True)
        labels = IDS.masked_fill(~REAL.roll(1, 1) | ~REAL, -100)
        out = model(inputs_embeds=embeds, attention_mask=MASK, labels=labels)
        out.loss.backward()
        greedy = model.generate(
            IDS, attention_mask=MASK, max_new_tokens=9, output_logits=True, return_dict_in_generate=True
        )
        beams = model.generate(
            IDS, attention_mask=MASK, max_new_tokens=9, num_beams=3, num_return_sequences=2
        )
        torch.manual_seed(0)
        sampled = model.generate(IDS[:1], max_new_tokens=9, do_sample=True, num_return_sequences=2)
        plain = model(IDS).logits
        return plain, out.logits[REAL], out.loss, embeds.grad, greedy.sequences, greedy.logits, beams, sampled

    model, local = both(swarm, folders[kind], **options)
    assert_close(behaviour(model), behaviour(local))
    assert not options.get("thin") or not sum(weight.numel() for weight in model.parameters())


def test_streamers_stopping_criteria_and_drafts_work_and_leave_no_cache_behind(swarm, folders):
    class Recorder(transformers.generation.BaseStreamer):
        def __init__(self):
            self.seen = []

        def put(self, value):
            self.seen += value.flatten().tolist()

        def end(self):
            self.seen.append(None)

    def behaviour(model):
        streamer, stop = Recorder(), [lambda ids, scores, **_: torch.tensor([ids.shape[1] >= 11])]
        model.generate(IDS[:1], max_new_tokens=20, streamer=streamer, stopping_criteria=stop)
        drafted = model.generate(IDS[:1].repeat(1, 3), max_new_tokens=20, prompt_lookup_num_tokens=3)
        return (
            streamer.seen,
            drafted.tolist(),
            model.generate(
                IDS, transformers.GenerationConfig(max_new_tokens=3, cache_implementation="static")
            ).tolist(),
            model(IDS, logits_to_keep=torch.tensor([1, 3])).logits.argmax(-1).tolist(),
            model.generate(IDS, max_new_tokens=3, use_cache=False).tolist(),
        )

    model, local = both(swarm, folders["llama"])
    assert behaviour(model) == behaviour(local)
    eventually(lambda: not any(usage(model.blocks, "cache_bytes")))


def test_a_conversation_goes_on_from_its_cache(swarm, folders):
    model, local = both(swarm, folders["qwen2"])
    first = model.generate(IDS[:1], max_new_tokens=4, return_dict_in_generate=True)
    longer = torch.cat([first.sequences, IDS[1:2]], 1)
    assert first.cache.get_seq_length() == 10
    again = model.generate(
        longer, attention_mask=torch.ones_like(longer), max_new_tokens=4, cache=first.cache
    )
    assert again.tolist() == local.generate(longer, max_new_tokens=4).tolist()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bloom"])
def test_a_prompt_is_tuned_through_the_frozen_chain(swarm, folders, kind):
    def tune(model):
        torch.manual_seed(0)
        model = peft.get_peft_model(
            model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        )
        optimizer, losses = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1), []
        for _ in range(5):
            optimizer.zero_grad()
            (loss := model(input_ids=IDS, attention_mask=torch.ones_like(IDS), labels=IDS).loss).backward()
            optimizer.step()
            losses.append(loss.detach())
        assert losses[-1] < losses[0]
        return losses, model.generate(input_ids=IDS, attention_mask=MASK, max_new_tokens=5)

    model, local = both(swarm, folders[kind])
    assert_close(tune(model), tune(local))


def test_a_session_rewinds_reorders_and_resets_with_left_padding(swarm, folders):
    config = tiny.load(folders["mistral"]).config
    chain = RemoteSequential(config, swarm.dht, default_prefix(Checkpoint(folders["mistral"]))).eval()
    x, order = torch.randn(3, 12, 32), [2, 0, 0, 1]
    mask = torch.cat([MASK, torch.ones(3, 5)], 1)
    expected = chain(x, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))
    with chain.inference_session() as session:
        assert_close(session.step(x[:, :7], MASK)[REAL], expected[:, :7][REAL])
        session.step(torch.full((3, 2, 32), 9.0))
        session.rewind(7)
        assert_close(session.step(x[:, 7:9], mask[:, :9]), expected[:, 7:9])
        session.reorder([1, 2, 0])
        session.reorder([1, 2, 2, 0])
        assert_close(session.step(x[order, 9:], tail=2), expected[order, 10:])
        assert [blocks for _, blocks in session.route] == [range(1), range(1, 4)]
        session.reset()
        assert_close(session.step(x[:1]), expected[:1])


def test_a_step_that_a_block_rejects_leaves_the_session_as_it_was(swarm, folders):
    model, local = both(swarm, folders["gpt2"], thin=True)
    cache = model(IDS, use_cache=True).cache
    with pytest.raises(RemoteExpertError, match="index out of range"):
        model(IDS + 97, cache=cache)
    assert_close(model(IDS, cache=cache).logits, local(IDS.repeat(1, 2)).logits[:, 7:])


def test_a_chain_with_a_transformers_config_has_no_dropout_until_it_is_told_to_train(swarm, folders):
    checkpoint, x = Checkpoint(folders["gpt2"]), torch.randn(2, 5, 32)
    chain = RemoteSequential(checkpoint.config, swarm.dht, default_prefix(checkpoint))
    with chain.inference_session() as session:
        assert_close(chain(x), session.step(x))
    assert not torch.allclose(chain.eval()(x), chain.train()(x))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_context_past_the_models_limit_is_refused_with_both_numbers(swarm, folders, kind):
    model, _ = both(swarm, folders[kind])
    most = model.config.max_position_embeddings
    ids, hidden = torch.ones(1, most + 1).long(), torch.zeros(1, most + 1, 32)
    for call, x in [
        (model, ids),
        (model.blocks, hidden),
        (model.blocks[1:].inference_session().step, hidden),
    ]:
        with pytest.raises(UsageError, match=f"{most + 1} tokens is past the model's limit of {most}"):
            call(x)
    assert model(ids[:, 1:], logits_to_keep=1).logits.isfinite().all()


def test_missing_blocks_come_with_the_command_that_serves_them(swarm, folders):
    model, _ = both(swarm, folders["llama"], prefix="absent", thin=True, remote={"wait_timeout": 0})
    with pytest.raises(NoReplicaError) as caught:
        model(IDS)
    assert f"serve --model {folders['llama']} --prefix absent --blocks 0:4 --ends --peers" in str(
        caught.value
    )


@pytest.mark.parametrize(
    ("name", "start", "words"),
    [
        ("config.json", "\ufeff", "UTF-8 BOM"),
        ("generation_config.json", "\ufeff", "UTF-8 BOM"),
        ("generation_config.json", ",", "cannot be read"),
    ],
)
def test_a_file_that_transformers_cannot_read_is_named(swarm, folders, tmp_path, name, start, words):
    path = shutil.copytree(folders["llama"], tmp_path / "copy") / name
    path.write_bytes(start.encode() + path.read_bytes())
    with pytest.raises(UsageError, match=f"{name}.*{words}"):
        RemoteModelForCausalLM.from_pretrained(path.parent, dht=swarm.dht)


def test_a_byte_order_mark_in_a_chat_template_does_not_reach_the_prompt(tmp_path):
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    messages, template = [{"role": "user", "content": "Hello"}], tmp_path / "chat_template.jinja"
    clean = encode_chat(load_tokenizer(str(tmp_path)), messages)
    template.write_text(template.read_text(), "utf-8-sig")
    assert encode_chat(load_tokenizer(str(tmp_path)), messages) == clean


def test_mistakes_are_refused_by_name(swarm, folders, tmp_path):
    model, _ = both(swarm, folders["llama"])
    with pytest.raises(UsageError, match="output_hidden_states"):
        model(IDS, output_hidden_states=True)
    with pytest.raises(UsageError, match="thin model cannot generate from inputs_embeds"):
        both(swarm, folders["llama"], thin=True)[0].generate(inputs_embeds=torch.zeros(1, 2, 32))
    with pytest.raises(UsageError, match=r"attention_mask should be \[rows, tokens\]"):
        model(IDS, attention_mask=torch.ones(3, 1, 7, 7))
    with pytest.raises(UsageError, match="device_map"):
        both(swarm, folders["llama"], device_map="auto")
    with pytest.raises(UsageError, match="openai-gpt cannot be served by blocks: its layers do not take"):
        both(swarm, tiny.save(tmp_path / "gpt", "openai-gpt"))
    with pytest.raises(UsageError, match="block 9, but the model has 4"):
        CheckpointBlocks(BlockLoader(Checkpoint(folders["llama"])), range(10))
    wrong = Checkpoint(folders["llama"])
    wrong.config.intermediate_size = 25
    with pytest.raises(ExpertsError, match=r"has shape \[24, 32\], but its config needs \[25, 32\]"):
        BlockLoader(wrong).block(0)


def test_a_models_name_and_identity_follow_its_weights_and_settings_but_not_its_folder(folders, tmp_path):
    def names(name, **settings):
        checkpoint = Checkpoint(tiny.save(tmp_path / name, "llama", **settings))
        return default_prefix(checkpoint), identity.architecture(BlockLoader(checkpoint).block(0))

    first, copy, retrained, other = names("a"), names("b"), names("c", seed=1), names("d", rms_norm_eps=0.1)
    assert first == copy
    assert (retrained[0] != first[0], other[1] != first[1]) == (True, True)


def test_a_checkpoint_of_the_base_model_alone_loads_in_the_dtype_asked_for(folders, tmp_path):
    local = tiny.load(folders["gpt2"])
    local.transformer.save_pretrained(tmp_path)
    loader = BlockLoader(Checkpoint(str(tmp_path)), "float64")
    x = IDS
    for link in (loader.embedding(), *map(loader.block, range(BLOCKS)), loader.head()):
        x = link(x)
    assert_close(x, local(IDS).logits.double())


@pytest.mark.parametrize("kind", tiny.DENSE)
def test_a_server_resumes_from_what_the_first_release_saved(tmp_path, kind):
    saved = torch.load(Path(__file__).with_name("released_blocks.pt"))[kind]
    folder = released_blocks.save(tmp_path / "model", saved["config"])
    for name, data in saved["files"].items():
        (tmp_path / name).write_bytes(data.numpy().tobytes())
    hosted = dict(CheckpointBlocks(BlockLoader(Checkpoint(folder)), None, ends=True))
    with swarm_in_this_process(
        hosted, node=reused_node, train="sync", optimizer="sgd", lr=0.5, checkpoint_dir=tmp_path
    ) as swarm:
        model = RemoteModelForCausalLM.from_pretrained(folder, dht=swarm.dht, thin=True, trained=True)
        assert_close(model(released_blocks.IDS).logits, saved["logits"])
