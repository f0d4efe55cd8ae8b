"""Writes one choice of OpenAI's answer from its tokens: chunk by chunk, and whole."""

from collections.abc import Callable
from typing import Any

from experts.gateway.chat.reader import LenientReader, TurnReader
from experts.gateway.job import Token

Json = dict[str, Any]
BytesOf = Callable[[int], bytes]  # given only if logprobs are asked for


def _finish_reason(token: Token) -> str | None:
    return token.finish and ("length" if token.finish == "length" else "stop")


class TextChoice:
    def __init__(self, echo: str, bytes_of: BytesOf | None) -> None:
        self._echo, self._bytes_of, self._offset = echo, bytes_of, 0

    def chunk(self, token: Token) -> Json | None:
        text, logprobs, self._echo = self._echo + token.text, None, ""
        if (bytes_of := self._bytes_of) and not token.special:
            word, top = _word(bytes_of(token.id)), [*token.top, (token.id, token.logprob)]
            logprobs = {
                "tokens": [word],
                "token_logprobs": [token.logprob],
                "top_logprobs": [{_word(bytes_of(one)): logprob for one, logprob in top}],
                "text_offset": [self._offset],
            }
            self._offset += len(bytes_of(token.id).decode(errors="ignore"))
        if not (text or logprobs or token.finish):
            return None
        return {"text": text, "logprobs": logprobs, "finish_reason": _finish_reason(token)}

    def whole(self, chunks: list[Json]) -> Json:
        logprobs = _joined_logprobs(chunks, ["tokens", "token_logprobs", "top_logprobs", "text_offset"])
        text = "".join(chunk["text"] for chunk in chunks)
        return {**chunks[-1], "text": text, "logprobs": logprobs if self._bytes_of else None}


class ChatChoice:
    def __init__(self, reader: TurnReader | LenientReader, bytes_of: BytesOf | None) -> None:
        self._reader, self._bytes_of, self._begun = reader, bytes_of, False

    def chunk(self, token: Token) -> Json | None:
        read, logprobs = self._reader.add(token), None
        parts = {
            "role": "" if self._begun else "assistant",
            "content": read.content,
            "reasoning_content": read.reasoning,
            "tool_calls": read.calls,
        }
        delta, self._begun = {key: value for key, value in parts.items() if value}, True
        if (bytes_of := self._bytes_of) and not token.special:
            top = [_entry(bytes_of(one), logprob) for one, logprob in token.top]
            logprobs = {"content": [{**_entry(bytes_of(token.id), token.logprob), "top_logprobs": top}]}
        if not (delta or logprobs or token.finish):
            return None
        if (reason := _finish_reason(token)) == "stop" and self._reader.call_count:
            reason = "tool_calls"
        return {"delta": {"content": "", **delta}, "logprobs": logprobs, "finish_reason": reason}

    def whole(self, chunks: list[Json]) -> Json:
        deltas = [chunk["delta"] for chunk in chunks]
        message: Json = {"role": "assistant", "content": "".join(delta["content"] for delta in deltas)}
        if reasoning := "".join(delta.get("reasoning_content", "") for delta in deltas):
            message["reasoning_content"] = reasoning
        if calls := [call for delta in deltas for call in delta.get("tool_calls", ())]:
            message["content"] = message["content"] or None
            message["tool_calls"] = [{key: call[key] for key in ("id", "type", "function")} for call in calls]
        logprobs = _joined_logprobs(chunks, ["content"]) if self._bytes_of else None
        return {"message": message, "logprobs": logprobs, "finish_reason": chunks[-1]["finish_reason"]}


def _joined_logprobs(chunks: list[Json], keys: list[str]) -> Json:
    return {
        key: [one for chunk in chunks if chunk["logprobs"] for one in chunk["logprobs"][key]] for key in keys
    }


def _word(raw: bytes) -> str:
    return raw.decode(errors="backslashreplace")


def _entry(raw: bytes, logprob: float) -> Json:
    return {"token": _word(raw), "logprob": logprob, "bytes": list(raw)}
