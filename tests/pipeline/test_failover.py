"""A session that was padded, rewound and reordered is rebuilt, and only where it was lost."""

import copy

import pytest
import torch
from torch.testing import assert_close

from experts import RemoteSequential, local_swarm
from tests.helpers import start
from tests.pipeline.links import await_servers, hosted, links, locally, sample

BLOCKS = links(5)
# A server times one block of each architecture, so its slow blocks would pass for as fast as this one.
BLOCKS[0].dropout = torch.nn.Identity()


def variant(**settings):
    blocks = copy.deepcopy(BLOCKS)
    for block in blocks:
        vars(block).update(settings)
    return blocks


@pytest.fixture(scope="module")
def swarm():
    """The spares of blocks 1 to 4 are slow, and have other boundaries."""
    with local_swarm({}, replicas=0, rowwise=True) as swarm:
        slow = variant(pause_s=0.012)  # far enough from the others that a crowded machine ranks them alike
        start(swarm, hosted("b", BLOCKS, [0]) | hosted("b", slow, [1, 2]), hosted("b", slow, [3, 4]))
        yield swarm


def test_a_session_rebuilds_only_the_lost_span_and_survives_a_second_death_in_the_replay(swarm):
    fast, doomed = start(
        swarm, hosted("b", BLOCKS, range(1, 5)), hosted("b", variant(pause_s=0.004, dies_on=21), [3, 4])
    )
    chain, x = RemoteSequential(5, swarm.dht, "b", micro_batches=2), sample(3, 26)
    await_servers(chain, [*swarm.servers[:2], fast, doomed])
    mask, order = torch.arange(20) >= torch.tensor([[0], [5], [19]]), [1, 1, 2, 0]
    expected = torch.cat(
        [locally(BLOCKS, x[row : row + 1, pads:])[:, -6:] for row, pads in enumerate([0, 5, 19])]
    )
    with chain.inference_session() as session:
        session.step(x[:, :20], mask)
        session.step(x[:, 20:23])
        session.rewind(21)
        session.reorder(order)
        assert session.route[1] == (fast.id, range(1, 5))
        first_block = chain.get_submodule("0").expert_balancer
        before = first_block.stats()[0].rows
        fast.kill()
        assert_close(session.step(x[order, 21:22]), expected[order, 1:2])
        assert not doomed.alive
        assert [blocks for _, blocks in session.route] == [range(1), range(1, 3), range(3, 5)]
        assert first_block.stats()[0].rows - before <= 3 * len(order)  # this step's attempts, and no replay
        assert_close(session.step(x[order, 22:]), expected[order, 2:])
