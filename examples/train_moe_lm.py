"""Train a character-level MoE language model whose experts are remote, and kill a server on the way.

    python examples/train_moe_lm.py [--steps 300]

The model is that of train_char_lm.py, with a RemoteMoE as its first feed-forward block.
"""

import argparse

import torch
from train_char_lm import DIM, LR, feed_forward, generate, loss_on_a_batch, transformer

from experts import RemoteMoE, RemoteOptimizer, local_swarm

EXPERTS = 8


def main(steps: int) -> None:
    torch.manual_seed(0)
    experts = {f"moe.{index}": feed_forward() for index in range(EXPERTS)}
    with (
        local_swarm(experts, replicas=2, train="sync", optimizer="adamw", lr=LR) as swarm,
        RemoteMoE(dht=swarm.dht, uid_prefix="moe.", in_features=DIM, num_experts=EXPERTS, top_k=2) as moe,
    ):
        model = transformer(moe)
        optimizer = RemoteOptimizer(model, local=torch.optim.AdamW(model.parameters(), LR))
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)
        generator = torch.Generator().manual_seed(0)
        for step in range(1, steps + 1):
            loss = loss_on_a_batch(model, generator)
            optimizer.zero_grad()
            (loss + moe.aux_loss).backward()
            if step == steps // 2:
                print("killing a server between a backward and its step")
                swarm.servers[0].kill()
            optimizer.step()
            schedule.step()
            if step % max(1, steps // 10) == 0:
                print(f"step {step:>4}  loss {loss:.3f}  balance {moe.balance_loss:.2f} (1 is even)")
        print(f"\n{generate(model, 'The ', 200)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=300, help="training steps (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    main(arguments.steps)
