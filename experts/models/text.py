"""A model's tokenizer, and its chat template."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import transformers

from experts.errors import UsageError, one_line


def load_tokenizer(name_or_path: str) -> Any:
    try:
        source = str(Path(name_or_path).expanduser()) if name_or_path.startswith("~") else name_or_path
        return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"the tokenizer of {name_or_path} cannot be read: {one_line(error):.300}") from None


def encode_chat(tokenizer: Any, messages: Sequence[Mapping[str, str]]) -> list[int]:
    """The tokens after which the assistant speaks. Raises UsageError if the template refuses the messages."""
    if not tokenizer.chat_template:
        raise UsageError("messages need a chat template, and this model has none: send a plain prompt")
    try:
        text = tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False)
    except jinja2.TemplateError as error:
        raise UsageError(f"messages do not fit the model's chat template: {error}") from None
    return list(tokenizer.encode(text, add_special_tokens=False))
