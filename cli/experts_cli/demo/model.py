"""A small character-level transformer whose first feed-forward block may be anywhere.

Shapes: B sequences of T characters, D features, H heads, V characters in the alphabet.
"""

import time

import torch
from torch import Tensor, nn
from torch.nn import functional

DIM = 64
HEADS = 4
CONTEXT = 32


def feed_forward() -> nn.Module:
    return nn.Sequential(nn.LayerNorm(DIM), nn.Linear(DIM, 4 * DIM), nn.GELU(), nn.Linear(4 * DIM, DIM))


class Attention(nn.Module):
    """Causal attention with ALiBi: heads begin by looking nearby, which a short run has no time to learn."""

    bias: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(DIM)
        self.qkv = nn.Linear(DIM, 3 * DIM)
        self.out = nn.Linear(DIM, DIM)
        distance = torch.arange(CONTEXT)[:, None] - torch.arange(CONTEXT)
        slopes = 2.0 ** (1 - torch.arange(HEADS))[:, None, None]
        self.register_buffer("bias", (-slopes * distance).masked_fill(distance < 0, -torch.inf)[None])

    def forward(self, x: Tensor) -> Tensor:
        length = x.shape[1]
        qkv = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each [B, H, T, D/H]
        mixed = functional.scaled_dot_product_attention(q, k, v, self.bias[..., :length, :length])
        y: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return y


class TransformerBlock(nn.Module):
    def __init__(self, ffn: nn.Module) -> None:
        super().__init__()
        self.attention = Attention()
        self.ffn = ffn

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        y: Tensor = x + self.ffn(x.flatten(0, 1)).view_as(x)  # as [B * T, D]: each character is a row
        return y


def char_transformer(alphabet_size: int, first_ffn: nn.Module) -> nn.Module:
    """[B, T] characters in, [B, T, V] logits out."""
    return nn.Sequential(
        nn.Embedding(alphabet_size, DIM),
        TransformerBlock(first_ffn),
        TransformerBlock(feed_forward()),
        nn.LayerNorm(DIM),
        nn.Linear(DIM, alphabet_size),
    )


class Paced(nn.Module):
    """Stands in for a slower machine: `module`'s numbers, at no more than `rows_per_s` each way."""

    identity_ignores = ("rows_per_s",)

    def __init__(self, module: nn.Module, rows_per_s: float) -> None:
        super().__init__()
        self.module = module
        self.rows_per_s = rows_per_s

    def forward(self, x: Tensor) -> Tensor:
        pace = _Pace(len(x) / self.rows_per_s)
        pace.start()
        x = x.view_as(x)  # so that the hook goes on our tensor, not the caller's
        y: Tensor = self.module(x)
        if x.requires_grad and y.requires_grad:
            y.register_hook(lambda _: pace.start())
            x.register_hook(lambda _: pace.finish())
        pace.finish()
        return y

    def example_inputs(self, rows: int) -> tuple[Tensor]:
        return (torch.zeros(rows, DIM, dtype=torch.float64),)


class _Pace:
    def __init__(self, duration_s: float) -> None:
        self._duration_s = duration_s
        self._due = 0.0

    def start(self) -> None:
        self._due = time.monotonic() + self._duration_s

    def finish(self) -> None:
        time.sleep(max(0.0, self._due - time.monotonic()))
