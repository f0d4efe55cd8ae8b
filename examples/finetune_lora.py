"""Fine-tune an MoE's attention and remote experts with peft's LoRA. Start servers as for chat.py, then:

python examples/finetune_lora.py --peers ADDRESS [--steps 20] [--output adapter]
"""

import argparse
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

from experts import RemoteModelForCausalLM, connect

BATCH, CONTEXT = 2, 64


def main(name: str, peers: str | None, steps: int, output: str) -> None:
    torch.manual_seed(0)
    model = RemoteModelForCausalLM.from_pretrained(name, dht=connect(peers), dtype=torch.float32)
    stacks = ["experts.gate_up_proj", "experts.down_proj"]  # each holds all of a layer's experts
    lora = LoraConfig(r=8, target_modules=["q_proj", "v_proj"], target_parameters=stacks)
    model = get_peft_model(model, lora).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-3)
    text = " ".join(topics["specialnames"].split())
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")["input_ids"][0]

    def sample(count: int) -> torch.Tensor:
        return ids[torch.randint(len(ids) - CONTEXT, (count, 1)) + torch.arange(CONTEXT)]

    probe = sample(4 * BATCH)  # one step's loss is too noisy to show progress
    with torch.no_grad():
        before = model(probe, labels=probe).loss
    for step in range(1, steps + 1):
        batch = sample(BATCH)
        loss = model(batch, labels=batch).loss
        optimizer.zero_grad()
        loss.backward()  # the servers stay frozen, and send back the adapter's gradients
        optimizer.step()
        print(f"step {step:>3}  loss {loss:.3f}", flush=True)
    with torch.no_grad():
        print(f"on the same sample, before and after: {before:.3f} {model(probe, labels=probe).loss:.3f}")
    model.save_pretrained(output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--peers", help="default: EXPERTS_PEERS")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", default="adapter", help="the folder for the adapter")
    arguments = parser.parse_args()
    main(arguments.model, arguments.peers, arguments.steps, arguments.output)
