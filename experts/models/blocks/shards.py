"""How one of transformers' layers is cut for tensor parallelism."""

from typing import Any

from torch import nn

from experts.errors import UsageError
from experts.server.parallel.plan import ShardPlan

_SAME_FOR_EACH_HEAD = "replicated_with_grad_allreduce"


def shard_layer(layer: Any, config: Any, size: int) -> ShardPlan:
    """Cuts by heads and by feed-forward features, and shrinks the sizes that the layer itself stores."""
    heads = config.num_attention_heads
    for count, kind in ((heads, "heads"), (getattr(config, "num_key_value_heads", heads), "key-value heads")):
        if count % size:
            raise UsageError(f"the model's {count} {kind} do not divide among {size} ranks")
    # transformers has plans for the Llama-like families, but none for these two, whose q, k and v are fused.
    if config.model_type == "gpt2":
        ups, downs = ["attn.c_attn", "mlp.c_fc"], ["attn.c_proj", "mlp.c_proj"]
        layer.attn.split_size //= size
        layer.attn.c_attn.nf //= size
        layer.mlp.c_fc.nf //= size
    elif config.model_type == "bloom":
        ups, downs = (
            ["self_attention.query_key_value", "mlp.dense_h_to_4h"],
            ["self_attention.dense", "mlp.dense_4h_to_h"],
        )
        layer.self_attention.num_heads //= size
        layer.self_attention.slow_but_exact = layer.mlp.slow_but_exact = False  # it would bypass the sums
    else:
        ups, downs = _planned(layer, config)
    plan = ShardPlan()
    for name in [*ups, *downs]:
        fused = 3 if name == "attn.c_attn" else 1  # BLOOM's lie head by head, and need no care
        plan.add(f"layer.{name}", layer.get_submodule(name), "colwise" if name in ups else "rowwise", fused)
    return plan


def _planned(layer: Any, config: Any) -> tuple[list[str], list[str]]:
    """The layers to cut by their outputs, and by their inputs, in transformers' own plan."""
    styles = {
        name.removeprefix("layers.*."): style
        for name, style in (config.base_model_tp_plan or {}).items()
        if name.startswith("layers.*.")
    }
    linear = {name for name, one in layer.named_modules() if isinstance(one, nn.Linear)}
    ups, downs = ([name for name in styles if styles[name] == style] for style in ("colwise", "rowwise"))
    others = {name for name in styles if styles[name] != _SAME_FOR_EACH_HEAD} ^ {*ups, *downs}
    if odd := others | (linear ^ {*ups, *downs}):
        raise UsageError(
            f"--tensor-parallel cannot shard {config.model_type}: transformers has no plan that simply cuts "
            f"{min(odd)} by rows or columns"
        )
    return ups, downs
