"""A gateway's limits. No torch here: the command line reads its defaults from this file."""

from dataclasses import dataclass

GREEDY_BELOW = 1e-3  # a temperature this low would only overflow, and its limit is greedy anyway


@dataclass(frozen=True)
class Limits:
    max_batch: int = 32  # requests that decode together
    max_queue: int = 32  # that wait for a place in the batch
    max_new_tokens: int = 512
    max_input_tokens: int = 4096  # or less, if the model's context is smaller
    max_body_bytes: int = 1 << 20  # 4,096 tokens are about 20 KB
