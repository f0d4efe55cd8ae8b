"""Compression is chosen for each direction and each tensor. tests/conformance has the other kinds of call."""

import copy

import pytest
import torch

from experts import BalancedRemoteExpert
from experts.errors import UsageError
from tests.helpers import assert_same, client_metric, output_and_grad, swarm_in_this_process
from tests.modules import DIM, Apply

X, Y, GRAD = torch.randn(3, 64, 1, DIM, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def dht():
    hosted = {"neg.0": Apply(torch.neg), "both.0": Apply(lambda ids, x, y: (ids + 1, -x, -y))}
    with swarm_in_this_process(hosted) as swarm:
        yield swarm.dht


def altered(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0.06, rtol=0)
    return not torch.equal(actual, expected)


@pytest.mark.parametrize("direction", ["inputs", "outputs", "output_grads", "input_grads"])
def test_only_the_tensor_and_direction_that_are_named_are_altered_also_in_a_replay(dht, direction):
    expert = BalancedRemoteExpert(
        dht=dht, uid_prefix="both.", compression={direction: ["int8", "none", "int8"]}
    )
    ids, x, y = torch.arange(10**6, 10**6 + 1000), X.clone().requires_grad_(), Y.clone().requires_grad_()
    new_ids, *outputs = copy.deepcopy(expert)(ids, x, y)
    held, replayed = (torch.autograd.grad(outputs, [x, y], [GRAD, GRAD], retain_graph=True) for _ in range(2))
    assert_same((new_ids, held), (ids + 1, replayed))
    found = list(map(altered, [*outputs, *held], [-X, -Y, -GRAD, -GRAD]))
    assert found == [False, direction in ("inputs", "outputs"), False, direction.endswith("grads")]


def test_8_bits_move_about_a_quarter_of_the_bytes(dht):
    expert = BalancedRemoteExpert(dht=dht, uid_prefix="neg.", compression="int8")
    expert(X)
    (replica,) = expert.expert_balancer.stats()
    before = client_metric("tensor_bytes_total", server=replica.id)
    output_and_grad(expert, X)
    assert 3.8 < 4 * X.nbytes / (client_metric("tensor_bytes_total", server=replica.id) - before) < 4


@pytest.mark.parametrize(
    ("setting", "words"),
    [("zip", "'zip' is not one of"), ({"back": "int8"}, "no direction 'back'"), (8, "8 is not")],
)
def test_an_unknown_setting_is_refused_by_name(dht, setting, words):
    with pytest.raises(UsageError, match=words):
        BalancedRemoteExpert(dht=dht, uid_prefix="neg.", compression=setting)
