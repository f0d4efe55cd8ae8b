"""torch.distributed.rpc as it is between hosts."""

from functools import partial

from contenders import torch_rpc

connect = partial(torch_rpc.connect, "tcp")
