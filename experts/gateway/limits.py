"""A gateway's limits. No torch here: the command line makes its flags from this file."""

from dataclasses import dataclass, field, replace

from experts.limits import HOST_MEMORY_BYTES

GREEDY_BELOW = 1e-3  # a temperature this low would only overflow, and its limit is greedy anyway

_BYTES_PER_TOKEN = 32  # a token of a few characters, each escaped in JSON
_LEAST_BODY_BYTES = 1 << 20
_PREFIX_BYTES = min(2 << 30, HOST_MEMORY_BYTES // 8)
_USUAL_TOKENS = 32_768  # of a prompt, and of an answer, for a model that has no limit of its own


@dataclass(frozen=True)
class Limits:
    max_batch: int = field(default=32, metadata={"min": 1, "help": "Requests that decode together."})
    max_queue: int = field(default=32, metadata={"min": 0, "help": "That may wait; more get 503."})
    max_new_tokens: int | None = field(
        default=None, metadata={"min": 1, "help": "The longest answer. Default: the model's context."}
    )
    prefix_cache_bytes: int | None = field(
        default=None,
        metadata={
            "min": 0,
            "metavar": "SIZE",
            "help": "Kept here for finished requests. 0 reuses no prompt. Default: 1/8 of RAM, up to 2 GiB.",
        },
    )
    max_input_tokens: int | None = field(
        default=None, metadata={"min": 1, "help": "The longest prompt. Default: the model's context."}
    )
    max_body_bytes: int | None = field(
        default=None, metadata={"metavar": "SIZE", "help": "The largest request. Default: fits the context."}
    )

    @property
    def prefix_budget_bytes(self) -> int:
        return _PREFIX_BYTES if self.prefix_cache_bytes is None else self.prefix_cache_bytes

    def context_without_a_model_limit(self) -> int:
        return (self.max_input_tokens or _USUAL_TOKENS) + (self.max_new_tokens or _USUAL_TOKENS)

    def within(self, context: int) -> "Limits":
        """With every default filled in."""
        body_bytes = max(_LEAST_BODY_BYTES, _BYTES_PER_TOKEN * context)
        return replace(
            self,
            max_new_tokens=min(self.max_new_tokens or context, context - 1),
            max_input_tokens=min(self.max_input_tokens or context, context - 1),
            max_body_bytes=body_bytes if self.max_body_bytes is None else self.max_body_bytes,
        )
