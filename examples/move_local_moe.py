"""Move an existing local MoE model and its checkpoint onto servers, with its outputs unchanged.

    python examples/move_local_moe.py

The servers load their experts from the model's own checkpoint. The client keeps everything else.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn

from experts import RemoteMoE, connect

DIM, EXPERTS, TOP_K = 32, 8, 2


def make_expert() -> nn.Module:
    return nn.Sequential(nn.Linear(DIM, 4 * DIM), nn.GELU(), nn.Linear(4 * DIM, DIM))


class LocalMoE(nn.Module):
    """The layer that you already have."""

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(DIM, EXPERTS, bias=False)
        self.experts = nn.ModuleList(make_expert() for _ in range(EXPERTS))

    def forward(self, x: Tensor) -> Tensor:
        logits, chosen = self.router(x).topk(TOP_K)
        gates, y = logits.softmax(-1), torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            rows, ranks = torch.where(chosen == index)
            y = y.index_add(0, rows, expert(x[rows]) * gates[rows, ranks, None])
        return y


def main(checkpoint: Path) -> None:
    model = nn.Sequential(nn.Linear(DIM, DIM), LocalMoE(), nn.Linear(DIM, 10))
    torch.save(model.state_dict(), checkpoint)
    x = torch.randn(100, DIM)
    before = model(x)

    # On real hosts you would type this command, giving each a range of the experts.
    serve = [str(Path(sys.executable).with_name("experts")), "serve", f"moe.0:{EXPERTS}"]
    serve += ["--module", f"{__file__}:make_expert", "--weights", str(checkpoint)]
    serve += ["--weights-prefix", "1.experts.{index}."]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            dht = connect(server.stdout.readline().removeprefix("ready peers="))
            model[1] = RemoteMoE(
                dht=dht,
                uid_prefix="moe.",
                in_features=DIM,
                num_experts=EXPERTS,
                top_k=TOP_K,
                router=model[1].router,
            )
            print(f"largest change in the outputs: {(model(x) - before).abs().max():.3g}")
        finally:
            server.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder) / "model.pt")
