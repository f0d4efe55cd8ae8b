"""Chooses one request's tokens. Its draws depend on its own seed alone, whatever shares its batch."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from experts.gateway.limits import GREEDY_BELOW
from experts.gateway.problems import Problem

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


class Sampler:
    def __init__(self, settings: Sampling, prompt: Sequence[int]) -> None:
        self._settings = settings
        self._rng = random.Random(str(settings.seed))  # text is hashed, so neighbouring seeds are unrelated
        self._prompt, self._chosen = set(prompt), Counter[int]()

    def choose(self, logits: torch.Tensor) -> tuple[int, float]:
        """A token, and its log-probability by the model itself. Raises Problem if that has broken down."""
        logits = logits.float()
        if not (total := logits.logsumexp(0)).isfinite():
            raise Problem("the model's logits are not finite: serve it in a wider --dtype")
        scores = self._penalise(logits)
        greedy = self._settings.temperature < GREEDY_BELOW
        token = int(scores.argmax()) if greedy else self._draw(scores)
        self._chosen[token] += 1
        return token, max(float(logits[token] - total), -1e9)

    def _penalise(self, logits: torch.Tensor) -> torch.Tensor:
        settings = self._settings
        if (penalty := settings.repetition_penalty) != 1:
            seen = torch.tensor(list(self._prompt | self._chosen.keys()))
            own = logits[seen]
            logits = logits.index_put([seen], torch.where(own < 0, own * penalty, own / penalty))
        if self._chosen and (settings.presence_penalty or settings.frequency_penalty):
            seen, counts = torch.tensor(list(self._chosen.items())).unbind(1)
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
        if tokens is not None:
            # In the vocabulary's order, so that two nearly equal tokens that swap ranks change no draw.
            tokens, places = tokens.sort()
            chances = chances[places]
        sums = chances.numpy().cumsum(dtype="float64")
        drawn = min(int(sums.searchsorted(sums[-1] * self._rng.random(), "right")), len(sums) - 1)
        return drawn if tokens is None else int(tokens[drawn])
