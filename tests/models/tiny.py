"""Tiny random checkpoints: of any architecture, and of the first release's with their own settings."""

import tokenizers
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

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

# Each value, with the names that configs give it. A config gets those that it has.
SIZES = {
    1: "n_group topk_group first_k_dense_replace bos_token_id",
    2: "num_key_value_heads num_experts_per_tok linear_num_key_heads moe_k moe_topk top_k_experts",
    4: "num_hidden_layers num_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_value_heads",
    8: "mamba_n_heads hidden_size_per_layer_input",
    16: "head_dim global_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head mamba_d_state "
    "mamba_chunk_size",
    24: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size",
    48: "intermediate_size ffn_dim ffn_hidden_size dense_intermediate_size intermediate_size_mlp",
    64: "hidden_size",
    128: "vocab_size vocab_size_per_layer_input",
    256: "max_position_embeddings",
}
LATENT = {
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
    "head_dim": 8,
    "num_key_value_heads": 4,
}
HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
NARROW_WINDOWS = {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 16}
SPECIAL = {  # what an architecture needs besides, to be small or to have its usual layers
    "bailing_hybrid": {**HYBRID, "expert_swiglu_limit_list": [0, 0, 0.5, 1.0]},
    "deepseek_v4": {"q_lora_rank": 16, "o_lora_rank": 16, "o_groups": 2, "index_n_heads": 2},
    "dots1": {"n_shared_experts": 1},
    "gemma4_text": {"enable_moe_block": True},
    "granitemoehybrid": HYBRID,
    "inkling2_text": {**NARROW_WINDOWS, "unpadded_vocab_size": 128},
    "inkling_text": NARROW_WINDOWS,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {**HYBRID, "linear_head_dim": 8, "linear_num_heads": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}
_MAX_WEIGHTS = 5_000_000


def architectures():
    """Every causal language model that transformers has. Not all of them can be made tiny."""
    return list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def config(model_type, **settings):
    usual = transformers.AutoConfig.for_model(model_type)
    wanted = {name: size for size, names in SIZES.items() for name in names.split()}
    wanted |= {"initializer_range": 0.1, "pad_token_id": 0, "eos_token_id": 2}
    wanted |= LATENT if hasattr(usual, "kv_lora_rank") else {}
    wanted |= {"sliding_window": 8} if getattr(usual, "sliding_window", None) else {}
    own = {
        name: value
        for name, value in wanted.items()
        if name in vars(usual) or usual.attribute_map.get(name) in vars(usual)
    }
    return transformers.AutoConfig.for_model(model_type, **own | SPECIAL.get(model_type, {}) | settings)


def model(model_type, **settings):
    """Raises ValueError, before it takes any memory, if it would not be tiny."""
    small = config(model_type, **settings)
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(small).num_parameters()
    if count > _MAX_WEIGHTS:
        raise ValueError(f"{model_type} would have {count:,} weights")
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(small).eval()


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
