"""Compression is chosen for each direction and each tensor, in calls, chains and MoE layers."""

import copy

import pytest
import torch

from experts import BalancedRemoteExpert, RemoteMoE, RemoteSequential
from experts.client.call.compression import DIRECTIONS
from experts.errors import UsageError
from experts.server.options import ServerOptions
from experts.server.server import Server
from experts.swarm.node.dht import start_node
from tests.helpers import assert_same, output_and_grad
from tests.modules import DIM, Apply

X, Y, GRAD = torch.randn(3, 64, 1, DIM, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def dht():
    node = start_node()
    hosted = {f"neg.{index}": Apply(torch.neg) for index in range(2)}
    hosted["both.0"] = Apply(lambda ids, x, y: (ids + 1, -x, -y))
    with Server(node, lambda: (hosted, ""), ServerOptions(device="cpu")):
        yield node
    node.shutdown()


def altered(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0.06, rtol=0)
    return not torch.equal(actual, expected)


@pytest.mark.parametrize("direction", DIRECTIONS)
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
    traffic = next(iter(expert._pool.membership.members.values())).tally.server
    before = traffic.sent_bytes + traffic.received_bytes
    output_and_grad(expert, X)
    assert 3.8 < 4 * X.nbytes / (traffic.sent_bytes + traffic.received_bytes - before) < 4


def test_chains_sessions_and_moe_layers_take_it_too(dht):
    chain = RemoteSequential(2, dht, "neg", compression="bf16")
    assert all(map(altered, output_and_grad(chain, X), output_and_grad(lambda x: x * 1, X)))
    assert altered(chain.inference_session().step(X), X)
    moe = RemoteMoE(dht=dht, uid_prefix="neg.", in_features=DIM, num_experts=2, top_k=2, compression="fp16")
    assert altered(moe(X), -X)


@pytest.mark.parametrize(
    ("setting", "words"),
    [("zip", "'zip' is not one of"), ({"back": "int8"}, "no direction 'back'"), (8, "8 is not")],
)
def test_an_unknown_setting_is_refused_by_name(dht, setting, words):
    with pytest.raises(UsageError, match=words):
        BalancedRemoteExpert(dht=dht, uid_prefix="neg.", compression=setting)
