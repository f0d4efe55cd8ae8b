"""`RemoteModelForCausalLM`: loads the part of a model that stays with the client."""

import copy
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, ParamSpec

import torch

from balancer.calls.measure import Work
from experts.client.call.retry import Retries, Timeouts, duration
from experts.client.expert import BalancedRemoteExpert
from experts.client.pool.choice import ModelChoice
from experts.errors import UsageError
from experts.models.blocks.causal import chain_model
from experts.models.blocks.loading import BlockLoader, CheckpointBlocks
from experts.models.blocks.prefixes import ends_prefix
from experts.models.export import Frozen, make_exportable
from experts.models.mixtures.loading import CheckpointExperts
from experts.models.mixtures.offload import load_without_experts, stored_experts, swap_experts
from experts.models.served import find_served, follow_dtype, require
from experts.models.splits import served_split
from experts.models.storage.checkpoint import Checkpoint
from experts.pipeline.routes import RouteFinder, note_model
from experts.pipeline.sequential import RemoteSequential
from experts.swarm.upstream import DHT

_WHERE = ("revision", "cache_dir", "token", "subfolder", "local_files_only", "variant")

P = ParamSpec("P")


def _to_default_device(load: Callable[P, Any]) -> Callable[P, Any]:
    """Files are read, and architectures probed, on the host."""

    @wraps(load)
    def load_on_host(*args: P.args, **kwargs: P.kwargs) -> Any:
        if (device := torch.get_default_device()).type == "cpu":
            return load(*args, **kwargs)
        with torch.device("cpu"):
            return load(*args, **kwargs).to(device)

    return load_on_host


class RemoteModelForCausalLM:
    """Like transformers' Auto classes, it has only `from_pretrained`."""

    @staticmethod
    @_to_default_device
    def from_pretrained(
        name_or_path: str,
        *,
        dht: DHT,
        prefix: str | None = None,
        split: str | None = None,
        thin: bool = False,
        trained: bool = False,
        quantize: str | None = None,
        remote: dict[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """A model whose experts or blocks are on the swarm, whichever that serves.

        `split` insists on "experts" or "blocks". An MoE that has no server yet is split by its experts, or
        with "wait", as its first server within `wait_timeout` is.

        It uses only servers of this very checkpoint, and never loads the remote weights. With `thin`, the
        embedding and the head are remote too. `trained` asks for what servers with `--train` have made of the
        checkpoint. `quantize`, "int8" or "int4", packs the weights that stay here. `remote` holds the options
        of `offload_experts` or RemoteSequential. The others, such as `dtype` (by default the servers') and
        `revision`, are transformers'. Raises UsageError for an unsupported architecture, and NoReplicaError
        if the swarm serves another checkpoint of it instead.
        """
        where = {key: options.pop(key) for key in _WHERE if key in options}
        file = options.pop("gguf_file", None)
        checkpoint = own = Checkpoint(f"{name_or_path}/{file}" if file else str(name_or_path), **where)
        if quantize and thin:
            raise UsageError(f"a thin model has no weights here to pack as {quantize}: quantize its servers")
        if quantize:
            own = Checkpoint(checkpoint.name, quantize, packs_ends=True, **where)
        generation, config, settings = checkpoint.generation_config(), checkpoint.config, dict(remote or {})
        trained = settings.pop("trained", trained)
        dtypes = [options.pop(key, None) for key in ("dtype", "torch_dtype")]
        asked = str(dtypes[0] or dtypes[1] or "auto").removeprefix("torch.")
        parts: CheckpointExperts | CheckpointBlocks
        if split not in (None, "wait", "experts", "blocks"):
            raise UsageError(f"split should be 'experts', 'blocks', 'wait' or None, not {split!r}")
        if split in (None, "wait"):
            wait_s = duration("wait_timeout", settings.get("wait_timeout", Timeouts.wait_s), zero=True)
            split = "blocks" if thin else served_split(dht, checkpoint, prefix, wait_s if split else 0.0)
        if split == "experts":
            if thin:
                raise UsageError("thin is for a chain of blocks, and split asks for experts")
            if options.get("state_dict") is not None:
                raise UsageError("state_dict names other weights than the model's servers read")
            parts = CheckpointExperts(checkpoint, None, asked, prefix)
        elif options:
            raise UsageError(
                f"a model of remote blocks does not take {min(options)}; it takes dtype, {', '.join(_WHERE)}"
            )
        else:
            parts = CheckpointBlocks(BlockLoader(checkpoint, asked), None, prefix, thin)
        choice = ModelChoice(parts, checkpoint.fingerprint, None, parts.origin.dtype, trained)
        find_served(dht, choice, config.model_type, f"{checkpoint.name} ({checkpoint.fingerprint})")
        dtype = choice.chosen[1] if choice.chosen and asked == "auto" else asked
        follows = dtype == "auto" and not thin
        if isinstance(parts, CheckpointExperts):
            model = load_without_experts(own, dtype, options)
            bank = swap_experts(model, dht, parts.prefix, choice, settings)[0]
            make_exportable(
                model,
                type(model),
                Frozen(partial(copy.copy, checkpoint), partial(stored_experts, parts.prefix)),
            )
            pool, timeouts, skips = bank[0]._pool, bank[0]._timeouts, bank.on_missing == "skip"
            if follows:
                follow_dtype(
                    model,
                    checkpoint,
                    choice,
                    lambda: skips or Retries(timeouts).search([pool], lambda *_: choice.chosen),
                )
            return model
        model = _load_chain(BlockLoader(own, dtype), dht, parts.prefix, thin, settings)
        frozen = Frozen(partial(copy.copy, checkpoint), partial(_stored_blocks, parts.prefix))
        make_exportable(model, model.whole_class, frozen)
        require(model, choice)
        pools, timeouts = model.chain._pools, model.chain._settings[0]
        flags = ["--model", checkpoint.name, *(["--prefix", prefix] if prefix else [])]
        flags += ["--variant", where["variant"]] if where.get("variant") else []
        if choice.chosen and choice.chosen[2] != checkpoint.packing:
            flags += ["--quantize", choice.chosen[2]]
        served_in = choice.chosen[1] if choice.chosen else asked
        note_model(
            pools, flags + ["--dtype", served_in] * (checkpoint.dtype(served_in) != checkpoint.dtype("auto"))
        )
        if follows:
            follow_dtype(
                model, checkpoint, choice, lambda: RouteFinder(pools, timeouts).route(0, len(pools), Work(0))
            )
        model.generation_config = generation or model.generation_config
        return model.eval()


def _load_chain(loader: BlockLoader, dht: DHT, prefix: str, thin: bool, settings: dict[str, Any]) -> Any:
    blocks = RemoteSequential(loader.config, dht, prefix, **settings)
    options = {key: value for key, value in settings.items() if key not in ("max_retries", "micro_batches")}
    options.setdefault("max_crashes", blocks.max_retries + 1)
    ends = [
        BalancedRemoteExpert(dht=dht, uid_prefix=ends_prefix(prefix), index=index, **options)
        for index in range(2 * thin)
    ]
    return chain_model(loader, blocks, ends)


def _stored_blocks(prefix: str, checkpoint: Checkpoint, dtype: str) -> CheckpointBlocks:
    return CheckpointBlocks(BlockLoader(checkpoint, dtype), None, prefix, ends=True)
