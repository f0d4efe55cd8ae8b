"""From text to tokens and back: a model's tokenizer, its chat template, and streamed detokenizing."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import transformers
from transformers.utils.peft_utils import find_adapter_config_file

from experts.errors import UsageError, one_line
from experts.models.storage.formats import split_gguf

_CONTEXT = 6  # tokens before a new one that can change how it is written: a character has at most 4 bytes


def load_tokenizer(name_or_path: str) -> Any:
    """An adapter that has none uses its base model's. Raises UsageError."""
    source = str(Path(name_or_path).expanduser()) if name_or_path.startswith("~") else name_or_path
    source, file = split_gguf(source)
    try:
        try:
            return _read(source, file)
        except (OSError, ValueError):
            if file or not (adapter := find_adapter_config_file(source)):
                raise
            return _read(json.loads(Path(adapter).read_text("utf-8"))["base_model_name_or_path"], "")
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise UsageError(f"the tokenizer of {name_or_path} cannot be read: {one_line(error):.300}") from None


def _read(source: str, file: str) -> Any:
    gguf = {"gguf_file": file} if file else {}
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False, **gguf)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers makes up an empty one
        raise ValueError("it has no tokenizer.json, nor any other vocabulary")
    return tokenizer


def encode_chat(tokenizer: Any, messages: Sequence[Mapping[str, str]]) -> list[int]:
    """The tokens after which the assistant speaks. Raises UsageError if the template refuses the messages."""
    if not tokenizer.chat_template:
        raise UsageError("messages need a chat template, and this model has none: send a plain prompt")
    try:
        text = tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False)
    except jinja2.TemplateError as error:
        raise UsageError(f"messages do not fit the model's chat template: {error}") from None
    # transformers keeps a template file's byte-order mark, and it would become a token.
    return list(tokenizer.encode(text.removeprefix("\ufeff"), add_special_tokens=False))


class Detokenizer:
    """Turns one request's tokens into text, piece by piece, up to a stop sequence.

    No piece ends within a character, nor, unless `keep_stop`, within what may be a stop sequence.
    """

    def __init__(self, tokenizer: Any, context: Sequence[int], stops: Sequence[str], keep_stop: bool) -> None:
        self.stopped = False
        self._tokenizer, self._stops, self._keep_stop = tokenizer, stops, keep_stop
        self._tokens = list(context[-_CONTEXT:])
        # After half a character, SentencePiece writes every byte token that follows as a broken one too.
        while self._decode(self._tokens).startswith("\ufffd"):
            del self._tokens[0]
        self._written = len(self._tokens)  # of those
        self._text, self._sent = "", 0

    def add(self, token: int | None, last: bool) -> str:
        """The text that is now certain. With `last`, all that is left."""
        self._tokens += [] if token is None else [token]
        before, after = self._decode(self._tokens[: self._written]), self._decode(self._tokens)
        fresh = after[len(before) :]
        if fresh and (last or not fresh.endswith("\ufffd")):
            self._text += fresh
            self._tokens = self._tokens[self._written :]
            self._written = len(self._tokens)
        end = len(self._text)
        searched = max(0, end - len(fresh) - max(map(len, self._stops), default=0))
        if found := [(at, at + len(s)) for s in self._stops if (at := self._text.find(s, searched)) >= 0]:
            self.stopped, end = True, min(found)[self._keep_stop]
        elif not (last or self._keep_stop):
            end = next((at for at in range(self._sent, end) if self._may_stop(self._text[at:])), end)
        piece, self._sent = self._text[self._sent : end], max(end, self._sent)
        return piece

    def _may_stop(self, ending: str) -> bool:
        return any(stop.startswith(ending) for stop in self._stops)

    def _decode(self, tokens: Sequence[int]) -> str:
        return str(
            self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )
