"""The `experts` command on a device that is slow and takes no processor: its first argument is rows a second.

A row is one token in one expert, forward or backward. The sleep is in the experts' activation, which runs by
blocks and by experts alike.
"""

import sys
import time

import torch
from transformers.activations import ACT2FN

from experts_cli.main import main

ACTIVATION = type(ACT2FN["silu"])


def pace(module: torch.nn.Module, inputs: object, output: torch.Tensor) -> None:
    if type(module) is ACTIVATION and not output.is_meta:
        seconds = output.shape[:-1].numel() / rows_per_s
        time.sleep(seconds)
        if output.requires_grad:
            output.register_hook(lambda _: time.sleep(seconds))


if __name__ == "__main__":
    rows_per_s = float(sys.argv.pop(1))
    torch.nn.modules.module.register_module_forward_hook(pace)
    main()
