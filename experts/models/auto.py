"""`RemoteModelForCausalLM`: loads the part of a model that stays with the client."""

from typing import Any

from experts.client.expert import BalancedRemoteExpert
from experts.errors import UsageError
from experts.models import families
from experts.models.block_loading import BlockLoader
from experts.models.causal import ChainForCausalLM
from experts.models.checkpoint import Checkpoint
from experts.models.offload import load_without_experts, offload_experts
from experts.pipeline.routes import note_model
from experts.pipeline.sequential import RemoteSequential
from experts.swarm.upstream import DHT

_WHERE = ("revision", "cache_dir", "token", "subfolder", "local_files_only")


class RemoteModelForCausalLM:
    """Like transformers' Auto classes, it has only `from_pretrained`."""

    @staticmethod
    def from_pretrained(
        name_or_path: str,
        *,
        dht: DHT,
        prefix: str | None = None,
        thin: bool = False,
        remote: dict[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """An MoE model with its experts on the swarm, or a dense one with its blocks there.

        The remote weights are never read here. With `thin`, the embedding and the head are remote too.
        `remote` holds the options of `offload_experts` or RemoteSequential. The others, such as `dtype`
        and `revision`, are transformers'. Raises UsageError for an unsupported architecture.
        """
        where = {key: options[key] for key in _WHERE if key in options}
        checkpoint = Checkpoint(str(name_or_path), **where)
        generation = checkpoint.generation_config()
        if families.is_moe(checkpoint.config):
            if thin:
                raise UsageError(
                    f"thin is for a chain of blocks, and {checkpoint.config.model_type} is an MoE"
                )
            hollow = load_without_experts(checkpoint.source, checkpoint.config, options)
            return offload_experts(hollow, dht=dht, prefix=prefix, **(remote or {}))
        if unknown := sorted(options.keys() - {*_WHERE, "dtype", "torch_dtype"}):
            raise UsageError(
                f"a model of remote blocks does not take {unknown[0]}; it takes dtype, {', '.join(_WHERE)}"
            )
        dtype = options.get("dtype") or options.get("torch_dtype") or "auto"
        loader = BlockLoader(checkpoint, str(dtype).removeprefix("torch."))
        flags = ["--model", checkpoint.name, *(["--prefix", prefix] if prefix else [])]
        flags += [] if dtype == "auto" else ["--dtype", str(dtype).removeprefix("torch.")]
        prefix, settings = prefix or families.default_prefix(checkpoint), dict(remote or {})
        blocks = RemoteSequential(loader.config, dht, prefix, **settings)
        for_experts = {
            key: value for key, value in settings.items() if key not in ("max_retries", "micro_batches")
        }
        for_experts.setdefault("max_crashes", blocks.max_retries + 1)
        ends = (
            [
                BalancedRemoteExpert(dht=dht, uid_prefix=families.ends_prefix(prefix), index=i, **for_experts)
                for i in (0, 1)
            ]
            if thin
            else (loader.embedding(), loader.head())
        )
        model: Any = ChainForCausalLM(loader.config, blocks, ends)
        note_model(model.chain._pools, flags)
        model.generation_config = generation or model.generation_config
        return model.eval()
