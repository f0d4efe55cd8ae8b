"""Chooses one request's tokens. Its draws depend on its own seed alone, whatever shares its batch."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from experts.gateway.limits import GREEDY_BELOW
from experts.gateway.problems import Problem
from experts.gateway.structured_output.constraint import Constraint

_FLOOR = -80.0  # of a log-chance: no draw is that fine, and smaller numbers are slow to compute
_LIKELY = 256  # tokens that nearly always hold `top_p`: sorting a whole vocabulary costs milliseconds


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    repetition_penalty: float = 1.0  # as in transformers: on the prompt's tokens too
    presence_penalty: float = 0.0  # these two as in OpenAI's API: on new tokens only
    frequency_penalty: float = 0.0
    seed: int = 0
    min_p: float = 0.0
    typical_p: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int = 0


def defaults_of(generation_config: Any) -> Sampling:
    """What the model's makers advise, and else OpenAI's defaults."""
    names = ("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty")
    own = {name: value for name in names if (value := getattr(generation_config, name)) is not None}
    greedy = {"temperature": 0.0} if generation_config.do_sample is False else {}
    return Sampling(**{"temperature": 1.0, **own, **greedy})


class Chosen(NamedTuple):
    """Logprobs are the model's own, before any setting or grammar."""

    token: int
    logprob: float
    top: Sequence[tuple[int, float]]


class Sampler:
    def __init__(
        self, settings: Sampling, prompt: Sequence[int], constraint: Constraint | None = None
    ) -> None:
        self._settings, self._constraint = settings, constraint
        self._biased = torch.tensor(list(settings.logit_bias), dtype=torch.long, device="cpu")
        self._biases = torch.tensor(list(settings.logit_bias.values()), dtype=torch.float32, device="cpu")
        self._rng = random.Random(str(settings.seed))  # text is hashed, so neighbouring seeds are unrelated
        self._prompt, self._chosen = set(prompt), Counter[int]()

    def choose(self, logits: torch.Tensor) -> Chosen:
        """Raises Problem if the model has broken down, or the grammar has."""
        logits = logits.float()
        if not (total := logits.logsumexp(0)).isfinite():
            raise Problem("the model's logits are not finite: serve it in a wider --dtype")
        scores, allowed = self._penalise(logits), None
        if self._constraint:
            scores = scores[allowed := self._constraint.allowed(len(scores))]
        greedy = self._settings.temperature < GREEDY_BELOW
        token = int(scores.argmax()) if greedy else self._draw(scores)
        if self._constraint and allowed is not None:
            self._constraint.advance(token := int(allowed[token]))
        self._chosen[token] += 1
        count = min(self._settings.top_logprobs, len(logits))
        tokens = [token, *(logits.topk(count).indices.tolist() if count else ())]
        (_, logprob), *top = [(one, max(float(logits[one] - total), -1e9)) for one in tokens]
        return Chosen(token, logprob, top)

    def _penalise(self, logits: torch.Tensor) -> torch.Tensor:
        settings = self._settings
        if settings.logit_bias:
            logits = logits.index_put([self._biased], self._biases, accumulate=True)
        if (penalty := settings.repetition_penalty) != 1:
            seen = torch.tensor(list(self._prompt | self._chosen.keys()), device="cpu")
            own = logits[seen]
            logits = logits.index_put([seen], torch.where(own < 0, own * penalty, own / penalty))
        if self._chosen and (settings.presence_penalty or settings.frequency_penalty):
            seen, counts = torch.tensor(list(self._chosen.items()), device="cpu").unbind(1)
            costs = settings.presence_penalty + settings.frequency_penalty * counts
            logits = logits.index_put([seen], -costs.float(), accumulate=True)
        return logits

    def _draw(self, scores: torch.Tensor) -> int:
        settings, tokens = self._settings, None  # None stands for the whole vocabulary
        if 0 < settings.top_k < len(scores):
            scores, tokens = scores.topk(settings.top_k)
        chances = (scores - scores.max()).div_(settings.temperature).clamp_(min=_FLOOR).exp_()
        if settings.top_p < 1:
            wanted = settings.top_p * float(chances.sum())
            best, places = chances.topk(min(_LIKELY, len(chances)))
            if best.sum() < wanted:
                best, places = chances.sort(descending=True)
            count = max(1, int((best.cumsum(0) - best < wanted).sum()))
            chances, tokens = best[:count], places[:count] if tokens is None else tokens[places[:count]]
        if settings.min_p:
            places = (chances >= settings.min_p * chances.max()).nonzero()[:, 0]
            chances, tokens = chances[places], places if tokens is None else tokens[places]
        if settings.typical_p < 1:
            shares = chances / chances.sum()
            surprise = -chances.log() + chances.sum().log()
            places = (surprise - (shares * surprise).sum()).abs().argsort()
            places = places[: 1 + int((shares[places].cumsum(0) < settings.typical_p).sum())]
            chances, tokens = chances[places], places if tokens is None else tokens[places]
        if tokens is not None:
            # In the vocabulary's order, so that two nearly equal tokens that swap ranks change no draw.
            tokens, places = tokens.sort()
            chances = chances[places]
        sums = chances.numpy().cumsum(dtype="float64")
        drawn = min(int(sums.searchsorted(sums[-1] * self._rng.random(), "right")), len(sums) - 1)
        return drawn if tokens is None else int(tokens[drawn])
