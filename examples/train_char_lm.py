"""Train a character-level transformer with one remote block, and kill a replica on the way.

    python examples/train_char_lm.py [--steps 400]

The same model then trains locally, to show that neither the network nor the failure changed a number.
"""

import argparse
from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional

from experts import BalancedRemoteExpert, RemoteOptimizer, local_swarm

DIM, HEADS, CONTEXT, BATCH = 64, 4, 32, 32
LR = 1e-2

TEXT = " ".join(" ".join(topics.values()).split())
ALPHABET = sorted(set(TEXT))
CODES = torch.tensor([ALPHABET.index(character) for character in TEXT])


def feed_forward() -> nn.Module:
    return nn.Sequential(nn.LayerNorm(DIM), nn.Linear(DIM, 4 * DIM), nn.GELU(), nn.Linear(4 * DIM, DIM))


class Block(nn.Module):
    def __init__(self, ffn: nn.Module) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(DIM)
        self.attention = nn.MultiheadAttention(DIM, HEADS, batch_first=True)
        self.ffn = ffn  # local or remote: nothing below can tell

    def forward(self, x: Tensor) -> Tensor:
        # A causal mask that also favours near characters stands in for position embeddings.
        distance = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        mask = (-0.5 * distance).masked_fill(distance < 0, -torch.inf)
        normed = self.norm(x)
        x = x + self.attention(normed, normed, normed, attn_mask=mask, need_weights=False)[0]
        y: Tensor = x + self.ffn(x.flatten(0, 1)).view_as(x)  # one row per character
        return y


def transformer(ffn: nn.Module) -> nn.Module:
    torch.manual_seed(0)
    blocks = Block(ffn), Block(feed_forward())
    head = nn.LayerNorm(DIM), nn.Linear(DIM, len(ALPHABET))
    return nn.Sequential(nn.Embedding(len(ALPHABET), DIM), *blocks, *head)


def loss_on_a_batch(model: nn.Module, generator: torch.Generator) -> Tensor:
    starts = torch.randint(len(CODES) - CONTEXT, (BATCH, 1), generator=generator)
    windows = CODES[starts + torch.arange(CONTEXT + 1)]
    return functional.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def train(model: nn.Module, optimizer: torch.optim.Optimizer, steps: int) -> Iterator[float]:
    """Yields each step's loss."""
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        loss = loss_on_a_batch(model, generator)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        yield loss.item()


@torch.no_grad()
def generate(model: nn.Module, text: str, length: int) -> str:
    for _ in range(length):
        logits = model(torch.tensor([[ALPHABET.index(character) for character in text[-CONTEXT:]]]))
        text += ALPHABET[int(torch.multinomial((logits[0, -1] / 0.6).softmax(-1), 1))]
    return text


def main(steps: int) -> None:
    torch.set_default_dtype(torch.float64)  # splitting a call reorders sums; this keeps that unseen
    torch.manual_seed(0)
    ffn = feed_forward()

    losses = []
    with (
        local_swarm(
            {"ffn.0": ffn}, replicas=2, rowwise=True, train="sync", optimizer="adamw", lr=LR
        ) as swarm,
        BalancedRemoteExpert(dht=swarm.dht, uid_prefix="ffn.") as remote_ffn,
    ):
        model = transformer(remote_ffn)
        optimizer = RemoteOptimizer(model, local=torch.optim.AdamW(model.parameters(), LR))
        for step, loss in enumerate(train(model, optimizer, steps), start=1):
            losses.append(loss)
            if step % max(1, steps // 10) == 0:
                print(f"step {step:>4}  loss {loss:.3f}")
            if step == steps // 2:
                print("killing one replica and starting another")
                swarm.servers[0].kill()
                swarm.add_server()

        print(f"\n{generate(model, 'The ', 200)}\n")
        for replica in remote_ffn.expert_balancer.stats():
            print(f"replica {replica.id}: {replica.state}, {replica.rows:,.0f} rows")

    model = transformer(ffn)
    local_losses = list(train(model, torch.optim.AdamW(model.parameters(), LR), steps))
    difference = (torch.tensor(losses) - torch.tensor(local_losses)).abs().max()
    print(f"largest difference from the local run's losses: {difference:.3g}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=400, help="training steps (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    main(arguments.steps)
