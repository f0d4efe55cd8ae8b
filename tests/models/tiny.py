"""Tiny random checkpoints of each supported family."""

import tokenizers
import torch
import transformers

COMMON = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
QWEN = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "mlp_only_layers": [1]}
MOE = {
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": {**QWEN, "shared_expert_intermediate_size": 8},
    "qwen3_moe": {**QWEN, "head_dim": 8},
}
SLIDING = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2}
DENSE = {
    "bloom": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "n_positions": 64},
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 6},
    "qwen2": SLIDING,
    "qwen3": {"head_dim": 16},
}


def save(folder, kind, seed=0, **settings):
    torch.manual_seed(seed)
    settings = {**COMMON, **settings}
    if kind in ("bloom", "gpt2"):
        del settings["num_key_value_heads"]
    config = transformers.AutoConfig.for_model(kind, **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder, max_shard_size="40KB")
    return str(folder)


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def byte_tokenizer():
    """One token for each byte, so a random model splits characters all the time. 256 ends a text."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({byte: at for at, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", chat_template=template
    )


def save_with_tokenizer(folder, kind, **settings):
    byte_tokenizer().save_pretrained(folder)
    return save(folder, kind, vocab_size=257, max_position_embeddings=1024, **settings)
