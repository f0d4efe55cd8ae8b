"""Takes an order on each line of standard input, and answers with a line of JSON."""

import copy
import json
import sys

import torch

from experts import BalancedRemoteExpert, connect
from tests.helpers import eventually, serving
from tests.training import jobs


def make():
    return copy.deepcopy(jobs.EXPERT)


if __name__ == "__main__":
    torch.set_num_threads(1)
    dht, step = connect(), 0
    expert = BalancedRemoteExpert(dht=dht, uid_prefix="ffn.")
    eventually(lambda: len(serving(expert)) == 3, 60)
    model, optimizer = jobs.remote_job(expert)
    for line in sys.stdin:
        order, argument = line.split()
        if order == "train":
            losses = jobs.train(model, optimizer, range(step, step := step + int(argument)))
            answer = {
                "losses": losses,
                "members": len(serving(expert)),
                "left_out": expert._pool.membership.left_out(),
            }
        else:
            x = jobs.batch(0, 20_000)[0]
            with BalancedRemoteExpert(dht=dht, uid_prefix=argument) as other, torch.no_grad():
                answer = torch.equal(other(x), jobs.EXPERT(x))
        print(json.dumps(answer), flush=True)
