"""From logits to tokens, and from tokens to text."""

import random

import pytest
import tokenizers
import torch
import transformers

from experts.gateway.problems import Problem
from experts.gateway.sampling import Sampler, Sampling
from experts.models.tokenizer import Detokenizer
from tests.models import tiny

TOKENIZER = tiny.byte_tokenizer()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_k": 5},
        {"top_p": 0.5},
        {"top_k": 8, "top_p": 0.7},
        {"top_p": 0.9999},
        {"top_p": 0.0},
        {"min_p": 0.2, "top_k": -1},
        {"typical_p": 0.3, "top_k": 50},
    ],
    ids=str,
)
def test_tokens_are_drawn_with_the_chances_that_transformers_gives_them(settings):
    logits, prompt = torch.randn(300, generator=torch.Generator().manual_seed(0)) * 2, list(range(150))
    warpers = {
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
        "typical_p": transformers.TypicalLogitsWarper,
    }
    steps = [transformers.RepetitionPenaltyLogitsProcessor(1.3), transformers.TemperatureLogitsWarper(0.8)]
    steps += [warper(settings[name]) for name, warper in warpers.items() if settings.get(name, -1) >= 0]
    chances = transformers.LogitsProcessorList(steps)(torch.tensor([prompt]), logits[None])[0].softmax(0)
    drawn = [
        Sampler(Sampling(0.8, repetition_penalty=1.3, seed=seed, **settings), prompt).choose(logits).token
        for seed in range(2000)
    ]
    shares = torch.tensor(drawn).bincount(minlength=300) / len(drawn)
    assert not shares[chances == 0].any()
    assert (shares - chances).abs().max() < 0.04


def test_tiny_temperatures_are_greedy_and_penalties_count_new_tokens():
    logits = torch.tensor([3.0, 2.5, 0.0])
    assert {Sampler(Sampling(t, seed=s), [0]).choose(logits)[0] for t in (0, 1e-4) for s in range(20)} == {0}
    sampler = Sampler(Sampling(frequency_penalty=0.3), [0])
    assert [sampler.choose(logits)[0] for _ in range(4)] == [0, 0, 1, 0]
    with pytest.raises(Problem, match="not finite"):
        sampler.choose(logits * torch.nan)


@pytest.mark.parametrize("seed", range(60))
def test_pieces_join_to_the_text_up_to_its_first_stop_and_never_split_a_character(seed):
    rng = random.Random(seed)
    text, stop = ("".join(rng.choices("ab é語😀", k=count)) for count in (30, rng.randint(1, 3)))
    keep, tokens, pieces = rng.random() < 0.5, TOKENIZER.encode(text), []
    detokenizer = Detokenizer(TOKENIZER, TOKENIZER.encode("😀語"), [stop], keep)
    while tokens and not detokenizer.stopped:
        pieces.append(detokenizer.add(tokens.pop(0), last=not tokens))
    before, found, _ = text.partition(stop)
    assert ("".join(pieces), detokenizer.stopped) == (before + found * keep, bool(found))


@pytest.mark.parametrize("prompt", ["a", "語😀", "😀😀", "a\n"])
def test_a_sentencepiece_tokenizer_keeps_its_spaces_and_characters_after_any_prompt(prompt):
    pieces = ["▁", "a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({piece: at for at, piece in enumerate(pieces)}, [], byte_fallback=True)
    core, steps = tokenizers.Tokenizer(model), tokenizers.decoders
    core.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(left=1)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    for text in ("語\n▁▁a😀", "▁a▁語"):
        detokenizer = Detokenizer(tokenizer, tokenizer.encode("▁" + prompt), [], False)
        assert "".join(detokenizer.add(token, False) for token in tokenizer.encode(text)) == text.replace(
            "▁", " "
        )
