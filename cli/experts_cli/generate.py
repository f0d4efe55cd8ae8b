"""`experts generate`."""

import math
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from experts import cores
from experts.errors import UsageError
from experts.gateway.limits import GREEDY_BELOW
from experts.importing import importing
from experts.textfile import decode_text
from experts_cli.running import Device, JoinFlags, Model, Prefix, Quantize, Thin, Trained, Variant

if TYPE_CHECKING:
    from experts.models.tokenizer import Detokenizer


class _Printer:
    """A streamer. transformers' own drops a SentencePiece model's space at the start of every line."""

    def __init__(self, detokenizer: "Detokenizer") -> None:
        self._detokenizer, self._past_prompt = detokenizer, False

    def put(self, tokens: Any) -> None:
        for token in tokens.flatten().tolist() if self._past_prompt else ():
            print(self._detokenizer.add(token, last=False), end="", flush=True)
        self._past_prompt = True

    def end(self) -> None:
        print(self._detokenizer.add(None, last=True))


def generate(
    model: Model,
    prompt: Annotated[str | None, typer.Argument(help="Default: standard input.")] = None,
    *,
    swarm: JoinFlags,
    prefix: Prefix = None,
    variant: Variant = None,
    dtype: Annotated[str, typer.Option(help="Of the weights that stay here; auto is the servers'.")] = "auto",
    device: Device = "auto",
    quantize: Quantize = None,
    thin: Thin = False,
    trained: Trained = False,
    chat: Annotated[bool, typer.Option("--chat", help="Send the prompt as a user's message.")] = False,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest continuation.")] = 64,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**63 - 1, help="For sampling. Default: random.")
    ] = None,
    wait_timeout: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="For a missing server.")
    ] = 60.0,
) -> None:
    """Continue a prompt with a model that the swarm serves, printing the text as it comes."""
    swarm.require_peers()
    if not math.isfinite(temperature):
        raise UsageError(f"--temperature should be a number from 0 up, not {temperature}")
    text = decode_text(sys.stdin.buffer.read(), "standard input") if prompt is None else prompt
    if not text:
        raise UsageError("the prompt is empty: give it as an argument, or on standard input")

    with swarm.joined() as dht:
        with importing():
            import torch

            from experts.models.decoding import load_for_decoding
            from experts.models.tokenizer import Detokenizer, encode_chat, end_tokens, load_tokenizer

        cores.fit_threads()
        remote = {"wait_timeout": wait_timeout}
        lm = load_for_decoding(
            model,
            device,
            dht=dht,
            prefix=prefix,
            variant=variant,
            split="wait",
            thin=thin,
            trained=trained,
            dtype=dtype,
            quantize=quantize,
            remote=remote,
        )
        tokenizer = load_tokenizer(model)
        ids = torch.tensor(
            [encode_chat(tokenizer, [{"role": "user", "content": text}]) if chat else tokenizer.encode(text)],
            device=lm.device,
        )
        torch.manual_seed(torch.seed() if seed is None else seed)
        sampling: dict[str, Any] = (
            {"do_sample": True, "temperature": temperature}
            if temperature >= GREEDY_BELOW
            else {"do_sample": False}
        )
        streamer = _Printer(Detokenizer(tokenizer, [] if chat else ids[0].tolist(), (), False))
        lm.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max_new_tokens,
            eos_token_id=end_tokens(tokenizer, lm.generation_config) or None,
            streamer=streamer,
            **sampling,
        )
