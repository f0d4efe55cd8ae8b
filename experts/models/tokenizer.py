"""From text to tokens and back: a model's tokenizer, its chat template, and streamed detokenizing."""

import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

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


def end_tokens(tokenizer: Any, generation_config: Any) -> list[int]:
    """A chat model's generation config often has only the end token of the model that it was tuned from."""
    own = generation_config.eos_token_id
    return sorted({*(own if isinstance(own, list) else [own]), tokenizer.eos_token_id} - {None})


def chat_template_of(tokenizer: Any, with_tools: bool) -> str:
    """Raises UsageError if there is none."""
    try:
        template = str(tokenizer.get_chat_template(tools=[] if with_tools else None))
    except ValueError:
        raise UsageError(
            "messages need a chat template, and this model has none: send a plain prompt"
        ) from None
    return template.removeprefix("\ufeff")  # transformers keeps the mark, and it would become a token


def encode_chat(
    tokenizer: Any, messages: Sequence[Mapping[str, Any]], preamble: str = "", /, **options: Any
) -> list[int]:
    """The tokens after which the assistant speaks. A control token in a message stays text.

    `preamble` is Jinja that runs before the template, and `options` are those of `apply_chat_template`.
    Raises UsageError if the template refuses the messages.
    """
    template = preamble + chat_template_of(tokenizer, bool(options.get("tools")))
    options = {"add_generation_prompt": True, "sanitize_control_tokens": tokenizer.is_fast, **options}
    try:
        return list(
            tokenizer.apply_chat_template(
                list(messages), chat_template=template, return_dict=False, **options
            )
        )
    except Exception as error:  # a template is a program, and may raise anything
        raise UsageError(f"messages do not fit the model's chat template: {one_line(error):.300}") from None


class Detokenizer:
    """Turns one request's tokens into text, piece by piece, up to a stop sequence.

    No piece ends within a character, nor, unless `keep_stop`, within what may be a stop sequence.
    A special token can be part of a stop sequence even if it is skipped.
    """

    def __init__(
        self,
        tokenizer: Any,
        context: Sequence[int],
        stops: Sequence[str],
        keep_stop: bool,
        skip_special: bool = True,
    ) -> None:
        self.stopped, self.settled = False, True  # settled: nothing is held back for a stop sequence
        self._tokenizer, self._stops, self._keep_stop = tokenizer, stops, keep_stop
        self._skip_special, self._longest = skip_special, max(map(len, stops), default=0)
        self._tokens = list(context[-_CONTEXT:])
        # After half a character, SentencePiece writes every byte token that follows as a broken one too.
        while self._decode(self._tokens).startswith("\ufffd"):
            del self._tokens[0]
        self._written = len(self._tokens)  # of those
        self._text, self._sent = "", 0  # only as much as a stop sequence can reach back
        self._shown: list[bool] = []  # for each character

    def add(self, token: int | None, last: bool) -> str:
        """The text that is now certain. With `last`, all that is left."""
        special = ""
        if token is not None and (self._stops or not self._skip_special) and not self._decode([token]):
            special = self._tokenizer.decode([token])
        self._tokens += [] if token is None or special else [token]
        before, after = self._decode(self._tokens[: self._written]), self._decode(self._tokens)
        fresh = after[len(before) :]
        if fresh and (last or not fresh.endswith("\ufffd")):
            self._tokens = self._tokens[self._written :]
            self._written = len(self._tokens)
        else:
            fresh = ""
        self._text += fresh + special
        self._shown += [True] * len(fresh) + [not self._skip_special] * len(special)
        return self._release(last)

    def _release(self, last: bool) -> str:
        text, end = self._text, len(self._text)
        if found := [(at, at + len(stop)) for stop in self._stops if (at := text.find(stop)) >= 0]:
            start, after = min(found)
            self._shown[start:after] = [True] * (after - start)
            self.stopped, end = True, after if self._keep_stop else start
        elif not (last or self._keep_stop):
            end = next((at for at in range(self._sent, end) if self._may_stop(text[at:])), end)
        piece = "".join(itertools.compress(text[self._sent : end], self._shown[self._sent : end]))
        old = max(0, end - self._longest)
        self._text, self._shown, self._sent = text[old:], self._shown[old:], end - old
        self.settled = end == len(text)
        return piece

    def _may_stop(self, ending: str) -> bool:
        return any(stop.startswith(ending) for stop in self._stops)

    def _decode(self, tokens: Sequence[int]) -> str:
        return str(
            self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )
