"""Real models' chat templates over a tokenizer of bytes, and logits that follow a script."""

import re
from importlib.metadata import distribution

import torch

from tests.models import tiny

# Whether these are special differs by model: DeepSeek's and Qwen's tags for calls are not.
_MARKERS = r"<\|[\w\"]+\|?>|<\w+\|>|<｜[^<>\s]+｜>|\[/?[A-Z_]{4,}\]"
_TAGS = r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>"


def tokenizer_like(family):
    """trl ships the templates."""
    path = distribution("trl").locate_file(f"trl/chat_templates/{family}.jinja")
    return tokenizer_with(path.read_text("utf-8"))


def tokenizer_with(template):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template, tokenizer.bos_token = template, "<end>"
    tokenizer.add_tokens(sorted(set(re.findall(_MARKERS, template))), special_tokens=True)
    tokenizer.add_tokens(sorted(set(re.findall(_TAGS, template))))
    return tokenizer


def logits_for(tokenizer, script, at):
    """The script's token is far the likeliest. After it, or where it is barred, an end is."""
    logits = torch.rand(len(tokenizer), generator=torch.Generator().manual_seed(at))
    logits[tokenizer.added_tokens_encoder.get("</think>", [])] = 20
    logits[tokenizer.eos_token_id] = 40
    logits[script[at : at + 1]] = 80
    return logits
