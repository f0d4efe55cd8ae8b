"""Where a server's experts come from: a factory or a Hugging Face checkpoint.

Each function checks what it can without torch, and returns the slow rest for the server to call.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from experts.errors import UsageError
from experts.importing import importing
from experts.server.hosting import loading
from experts_cli.running import Prefix, Variant

if TYPE_CHECKING:
    from torch import nn

    from experts.swarm.upstream import DHT

# The modules by name, each made when it is asked for, and a description of their factory.
Source = Callable[["DHT"], tuple[Mapping[str, "nn.Module"], str]]


@dataclass(frozen=True)
class FactoryFlags:
    names: Annotated[
        list[str] | None, typer.Argument(help="Experts to host: ffn.0, or moe.0:8 for moe.0 to moe.7.")
    ] = None
    arg: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="An argument for it: JSON, else text.")
    ] = None
    seed: Annotated[int, typer.Option(help="With the expert's name, seeds the factory.")] = 0
    weights: Annotated[
        str | None, typer.Option(metavar="FILE[:PREFIX]", help="A safetensors or torch.save checkpoint.")
    ] = None
    weights_prefix: Annotated[
        str, typer.Option(help="Its keys' prefix, such as layers.3.experts.{index}.")
    ] = ""


def from_factory(spec: str, flags: FactoryFlags, lazy: bool) -> Source:
    if not flags.names:
        raise UsageError("--module needs the names of the experts to host, such as ffn.0 or moe.0:8")
    uids, arguments = loading.expand_names(flags.names), loading.parse_arguments(flags.arg or [], "--arg")
    loading.split_spec(spec, "--module")
    checkpoint = find_weights(flags.weights, flags.weights_prefix)

    def make(some: Sequence[str]) -> dict[str, "nn.Module"]:
        from experts.server.hosting.weights import load_weights

        modules = {uid: loading.build(_find_factory(spec), arguments, uid, flags.seed) for uid in some}
        if checkpoint:
            load_weights(modules, *checkpoint)
        return modules

    def source(dht: "DHT") -> tuple[Mapping[str, "nn.Module"], str]:
        from experts.server.hosting.identity import describe_factory

        ready = {} if lazy else make(uids)  # together, so that --weights is opened once
        modules = loading.OnDemand(uids, lambda uid: ready.pop(uid) if uid in ready else make([uid])[uid])
        return modules, describe_factory(_find_factory(spec), arguments)

    return source


@lru_cache(maxsize=1)
def _find_factory(spec: str) -> Callable[..., Any]:
    """By name in each process, since a function from a file cannot be sent to another rank."""
    return loading.find_callable(spec, "--module")


@dataclass(frozen=True)
class ModelFlags:
    experts: Annotated[
        str | None, typer.Option(metavar="0:16", help="Which experts of each of its layers. Default: all.")
    ] = None
    blocks: Annotated[
        str | None,
        typer.Option(metavar="0:15|all|auto", help="Which of its blocks. Default: all, unless it is an MoE."),
    ] = None
    ends: Annotated[
        bool, typer.Option("--ends", help="Its embedding and head, for thin clients; alone, only those.")
    ] = False
    dtype: Annotated[str | None, typer.Option(help="Of its weights. Default: the checkpoint's.")] = None
    quantize: Annotated[
        str | None, typer.Option(metavar="int8|int4", help="Pack its layers' weights as they load.")
    ] = None
    variant: Variant = None
    prefix: Prefix = None


def from_model(name_or_path: str, flags: ModelFlags, memory: int | None, server_id: str = "") -> Source:
    """`memory` is the budget of `--blocks auto`, and `server_id` the name under which it claims them."""
    as_blocks, automatic = flags.blocks is not None or flags.ends, flags.blocks == "auto"
    if as_blocks and flags.experts is not None:
        raise UsageError("a server has either --experts, or --blocks and --ends: give one kind")
    if automatic and memory is None:
        raise UsageError("--blocks auto needs a budget for the blocks' weights, such as --memory 4GiB")
    experts = None if flags.experts is None else parse_indices(flags.experts, "--experts")
    blocks = None if flags.blocks in (None, "all", "auto") else parse_indices(flags.blocks or "", "--blocks")
    if flags.prefix is not None:
        loading.expand_names([f"{flags.prefix}.0"])

    def source(dht: "DHT") -> tuple[Mapping[str, "nn.Module"], str]:
        with importing():
            from experts.models.blocks.choice import choose_blocks
            from experts.models.blocks.loading import BlockLoader, CheckpointBlocks
            from experts.models.blocks.prefixes import default_prefix
            from experts.models.mixtures.loading import CheckpointExperts
            from experts.models.splits import usual_split
            from experts.models.storage.checkpoint import Checkpoint

        checkpoint = Checkpoint(name_or_path, flags.quantize or "", flags.variant)
        dtype = flags.dtype or "auto"
        if experts is not None or (not as_blocks and usual_split(checkpoint) == "experts"):
            return CheckpointExperts(checkpoint, experts, dtype, flags.prefix), ""
        loader = BlockLoader(checkpoint, dtype)
        prefix = flags.prefix or default_prefix(checkpoint)
        chosen = (
            choose_blocks(dht, loader, prefix, memory or 0, flags.ends, server_id) if automatic else blocks
        )
        return CheckpointBlocks(
            loader, [] if flags.ends and flags.blocks is None else chosen, prefix, flags.ends
        ), ""

    return source


def parse_indices(text: str, flag: str) -> list[int]:
    """Reads 3, 0:16 or 0:4,8:12."""
    indices: set[int] = set()
    for word in text.split(","):
        match = re.fullmatch(r"([0-9]{1,5})(?::([0-9]{1,5}))?", word.strip())
        if not match or not (span := range(int(match[1]), int(match[2] or int(match[1]) + 1))):
            raise UsageError(f"{flag} {text!r} should be like 3, 0:16 (the end is excluded) or 0:4,8:12")
        indices.update(span)
    return sorted(indices)


def find_weights(text: str | None, prefix: str) -> tuple[Path, str] | None:
    """The file and the key prefix, from FILE or FILE:PREFIX."""
    if text is None:
        if prefix:
            raise UsageError("--weights-prefix needs --weights FILE")
        return None
    if ":" in text and not prefix and not Path(text).expanduser().exists():
        text, _, prefix = text.rpartition(":")
    path = Path(text).expanduser()
    if path.is_dir():
        raise UsageError(f"--weights: {path.absolute()} is a folder: name one checkpoint file in it")
    if not path.is_file():
        raise UsageError(f"--weights: there is no file {path.absolute()}")
    return path, prefix
