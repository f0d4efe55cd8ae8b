"""A gateway's limits. No torch here: the command line makes its flags from this file."""

from dataclasses import dataclass, field

GREEDY_BELOW = 1e-3  # a temperature this low would only overflow, and its limit is greedy anyway


@dataclass(frozen=True)
class Limits:
    max_batch: int = field(default=32, metadata={"min": 1, "help": "Requests that decode together."})
    max_queue: int = field(default=32, metadata={"min": 0, "help": "That may wait; more get 503."})
    max_new_tokens: int = field(
        default=512, metadata={"min": 1, "help": "The most that a request may ask for."}
    )
    # Or less, if the model's context is smaller. 4,096 tokens are about 20 KB.
    max_input_tokens: int = field(default=4096, metadata={"min": 1, "help": "The longest prompt."})
    prefix_cache_bytes: int = field(
        default=2 << 30,
        metadata={
            "min": 0,
            "metavar": "SIZE",
            "help": "Kept here for finished requests. 0 reuses no prompt.",
        },
    )
    max_body_bytes: int = field(default=1 << 20, metadata={"metavar": "SIZE", "help": "The largest request."})
