"""Release 0.1.0 served expert 0 of these models, and wrote the folder released_moe after one step of SGD."""

import torch
import transformers

from tests.models import tiny

SETTINGS = {
    "hidden_size": 8,
    "intermediate_size": 4,
    "moe_intermediate_size": 4,
    "num_hidden_layers": 1,
    "mlp_only_layers": [],
}


def save(folder, kind):
    """Its weights depend on no generator."""
    config = transformers.AutoConfig.for_model(kind, **tiny.COMMON | tiny.MOE[kind] | SETTINGS)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        weight.data = (torch.arange(weight.numel()) * 7 % 17 - 8).view_as(weight) / 16
    model.save_pretrained(folder)
    return str(folder)
