import pytest
import torch
from torch import nn

from experts.errors import UsageError
from experts.server.hosting import trials
from experts.server.hosting.replica import HostedReplica
from experts.wire.messages import flatten
from experts.wire.schema import per_row_inputs
from tests.modules import DIM, Apply, Ffn, Table


class Exampled(Apply):
    def example_inputs(self, rows):
        return (torch.zeros(rows, DIM),)


def checked(module):
    replica = HostedReplica("ffn.0", module, torch.device("cpu"))
    trials.guess_example_inputs(replica)
    trials.measure(replica)
    trials.verify_rowwise(replica)
    return replica


@pytest.mark.parametrize(
    "module",
    [Ffn(), Ffn(dropout=0.5), Ffn().bfloat16(), Table(), nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 2))],
)
def test_independent_rows_pass(module):
    assert checked(module).schemas[0][1][0][1][0] is None


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (lambda x: x - x.mean(0), "output 0 changes by"),
        (lambda x: x.cumsum(0), "changes by"),
        (lambda x: x + torch.arange(len(x))[:, None], "output 0 changes by"),
        (lambda x: x + x.sum(0) - x.sum(0).detach(), "the gradient of input 0 changes"),
        (lambda x: (x, x.sum()), r"output 1 has shape \[\] for 3 rows"),
        (lambda x: (x, len(x)), "depend on the number of rows"),
        (nn.BatchNorm1d(DIM), "in train mode"),
    ],
)
def test_a_false_claim_is_refused_with_what_differs(function, said):
    with pytest.raises(UsageError, match=rf"ffn\.0 cannot be served --rowwise.*{said}"):
        checked(Exampled(function))


def test_a_claim_that_cannot_be_checked_is_refused():
    with pytest.raises(UsageError, match="example_inputs"):
        checked(nn.Tanh())


@pytest.mark.parametrize(
    ("args", "kwargs", "expected"),
    [
        ([(DIM, DIM), (DIM, DIM)], {}, [True, False]),
        ([(5, 7, DIM), (DIM, DIM)], {"bias": (DIM,)}, [True, False, False]),
        ([(5, DIM), (DIM, DIM)], {"mask": (5, DIM)}, None),
        ([(DIM,), (DIM, DIM)], {}, None),
    ],
    ids=["a table as long as the rows", "an unknown shared tensor", "an unknown per-row one", "one bare row"],
)
def test_tensors_are_told_per_row_only_when_that_is_certain(args, kwargs, expected):
    call = tuple(map(torch.zeros, args)), {name: torch.zeros(shape) for name, shape in kwargs.items()}
    assert per_row_inputs(checked(Table()).schemas[0], *flatten(call)) == expected
