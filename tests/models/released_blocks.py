"""Release 0.1.0 served these models with `--ends --train sync`, and wrote the files in released_blocks.pt.

That has, for each, its config.json, its server's checkpoints after one step of SGD, and the logits then.
"""

import torch
import transformers

IDS = torch.tensor([[3, 1, 4, 1, 5, 2, 6]])


def save(folder, config_json):
    """Its weights depend on no generator."""
    folder.mkdir()
    (folder / "config.json").write_text(config_json)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    for weight in model.parameters():
        weight.data = (torch.arange(weight.numel()) * 7 % 17 - 8).view_as(weight) / 16
    model.save_pretrained(folder)
    (folder / "config.json").write_text(config_json)
    return str(folder)
