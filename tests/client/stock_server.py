"""A stock hivemind server: `stock_server.py PEERS N DELAY_S [extras]`. Its group ends with its input."""

import os
import signal
import sys
import time

import torch
from torch import nn

WIDTH = 8


class Layer(nn.Linear):
    def __init__(self, delay_s=0.0):
        super().__init__(WIDTH, WIDTH)
        self.delay_s = delay_s
        generator = torch.Generator().manual_seed(0)
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.3, generator=generator)

    def forward(self, x, gain=1.0):
        if x.isnan().any():
            raise ValueError("a NaN came in")
        time.sleep(self.delay_s + 2 * bool(x.isinf().any()))
        return super().forward(x).tanh() * gain


class Nested(nn.Module):
    def forward(self, x, *, scale, mask):
        return {"sum": x + scale, "product": (x * scale * mask,)}


def serve(peers, number, delay_s, *extras):
    from hivemind import DHT, ModuleBackend, Server
    from hivemind.utils.tensor_descr import BatchTensorDescriptor

    row = BatchTensorDescriptor(WIDTH)

    def backend(uid, module, **options):
        return uid, ModuleBackend(uid, module, args_schema=(row,), max_batch_size=1 << 20, **options)

    backends = [backend(f"ffn.0.{number}", Layer(float(delay_s)))]
    if extras:
        trained = Layer()
        keywords = {"scale": row, "mask": BatchTensorDescriptor(WIDTH, dtype=torch.bool)}
        backends += [
            backend("nested.0.0", Nested(), kwargs_schema=keywords),
            backend("trained.0.0", trained, optimizer=Descent(trained.parameters())),
        ]
    dht = DHT([peers], host_maddrs=["/ip4/127.0.0.1/tcp/0"], nat_port_map=False, auto_nat=False, start=True)
    server = Server(dht, dict(backends), update_period=2, expiration=30, device="cpu")
    # hivemind would fork its handlers while this thread runs, and a lock that it held would hang them.
    announce, server.dht_handler_thread.start = server.dht_handler_thread.start, lambda: None
    server.run_in_background(timeout=110)
    announce()
    print(dht.run_coroutine(daemon_socket), flush=True)
    os.read(0, 1)  # not sys.stdin, whose lock a forked child would wait for


async def daemon_socket(dht, node):
    return node.p2p.daemon_listen_maddr["unix"]


class Descent:
    """SGD, without the seconds that torch.optim spends importing the compiler."""

    def __init__(self, weights):
        self.weights = list(weights)

    def step(self):
        for weight in self.weights:
            weight.data -= 0.1 * weight.grad

    def zero_grad(self):
        for weight in self.weights:
            weight.grad = None


if __name__ == "__main__":
    try:
        serve(*sys.argv[1:])
    except BaseException:
        sys.excepthook(*sys.exc_info())
    os.killpg(os.getpid(), signal.SIGKILL)
