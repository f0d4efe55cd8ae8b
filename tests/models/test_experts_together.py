"""A request's experts run together, on a part of the cores, and give the bits that each gives alone."""

import pytest
import torch

from experts import cores
from experts.models.mixtures.stacks import GatedExpert, find_stacks, weight_names
from tests.helpers import assert_same
from tests.models import tiny


@pytest.fixture
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    cores.take_charge()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("kind", ["granitemoe", "gpt_oss"])
@pytest.mark.parametrize("rows", [[1, 1, 1], [2, 1, 5]], ids=str)
@torch.no_grad()
def test_neither_their_company_nor_their_hosts_other_servers_change_a_bit(two_threads, kind, rows):
    stack, drawn = find_stacks(tiny.model(kind, num_hidden_layers=1))[0].module, torch.Generator()

    def draw(*shape):
        return torch.randn(shape, generator=drawn).mul(0.1).bfloat16()

    shapes = {name: [8 * size for size in getattr(stack, name).shape[1:]] for name in weight_names(stack)}
    experts = [GatedExpert(stack, {name: draw(*shape) for name, shape in shapes.items()}) for _ in rows]
    xs = [draw(count, experts[0].example_inputs(1)[0].shape[1]) for count in rows]
    alone = torch.cat([expert(x) for expert, x in zip(experts, xs, strict=True)])
    for servers in (1, 2, 10_000):
        assert_same(GatedExpert.forward_together(experts, xs, servers), alone)
    assert torch.get_num_threads() == 2
