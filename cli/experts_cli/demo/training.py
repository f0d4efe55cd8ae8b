"""An ordinary training loop, in which only the optimizer tells a remote block from a local one."""

from collections import Counter

import torch
from torch import Tensor, nn
from torch.nn import functional

from experts_cli.demo.model import CONTEXT, char_transformer

SEED = 0
BATCH = 32
LEARNING_RATE = 1e-2
BETAS = (0.9, 0.95)
MAX_ALPHABET = 1_024  # keeps the output layer cheap for Chinese or Japanese
TEMPERATURE = 0.6  # a model this small spells better when it takes fewer chances


class Corpus:
    """A text as numbers. Characters too rare for the alphabet are left out."""

    def __init__(self, text: str) -> None:
        self.alphabet = sorted(character for character, _ in Counter(text).most_common(MAX_ALPHABET))
        codes = {character: code for code, character in enumerate(self.alphabet)}
        self.codes = torch.tensor([codes[character] for character in text if character in codes])

    def batch(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        starts = torch.randint(len(self.codes) - CONTEXT, (BATCH, 1), generator=generator)
        windows = self.codes[starts + torch.arange(CONTEXT + 1)]
        return windows[:, :-1], windows[:, 1:]


class TrainingRun:
    """One run. Any two begin with the same weights and see the same batches."""

    def __init__(self, corpus: Corpus, ffn: nn.Module, steps: int) -> None:
        torch.manual_seed(SEED)
        self.corpus = corpus
        self.model = char_transformer(len(corpus.alphabet), ffn).double()  # so that rounding stays unseen
        self.losses: list[float] = []
        self._generator = torch.Generator().manual_seed(SEED)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), LEARNING_RATE, BETAS, fused=True)
        self._schedule = torch.optim.lr_scheduler.LambdaLR(
            self._optimizer, lambda step: min((step + 1) / 10, 1.0, 2 * (1 - step / steps))
        )

    def forward(self) -> Tensor:
        """The loss on the next batch."""
        inputs, targets = self.corpus.batch(self._generator)
        return functional.cross_entropy(self.model(inputs).flatten(0, 1), targets.flatten())

    def learn(self, loss: Tensor) -> None:
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()
        self._schedule.step()
        self.losses.append(loss.item())

    def step(self) -> None:
        self.learn(self.forward())

    @torch.no_grad()
    def write(self, length: int) -> str:
        """What the model thinks comes after the end of the text."""
        generator = torch.Generator().manual_seed(SEED)
        codes: list[int] = self.corpus.codes[-CONTEXT:].tolist()
        for _ in range(length):
            logits = self.model(torch.tensor([codes[-CONTEXT:]]))[0, -1]
            codes.append(int(torch.multinomial((logits / TEMPERATURE).softmax(-1), 1, generator=generator)))
        return "".join(self.corpus.alphabet[code] for code in codes[CONTEXT:])


def largest_difference(remote: TrainingRun, local: TrainingRun) -> float:
    """Over every step's loss and every weight, remote ones included. NaN if either has one."""
    local_weights = dict(local.model.named_parameters())
    remote_weights = remote.model.state_dict()
    pairs = [
        (torch.tensor(remote.losses, dtype=torch.float64), torch.tensor(local.losses, dtype=torch.float64))
    ]
    pairs += [(remote_weights[name], weight.detach()) for name, weight in local_weights.items()]
    return float(torch.stack([(ours - theirs).abs().max() for ours, theirs in pairs]).max())
