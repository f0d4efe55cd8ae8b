"""RemoteSequential is a local nn.Sequential, and its sessions stay within their budget."""

import gc
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from experts import NoReplicaError, RemoteExpertError, RemoteSequential
from experts.errors import UsageError
from tests.cli.processes import Process
from tests.helpers import eventually, swarm_in_this_process, usage
from tests.modules import Apply
from tests.pipeline.links import DIM, hosted, links, locally, sample

BLOCKS = links(5)
CACHE_BYTES = 200_000


def stamp(x):
    """Writes when it began and ended into the first two free features."""
    x, began, at = x.clone(), time.time(), int((x[0, 0] != 0).sum())
    time.sleep(0.02 * len(x))
    x[..., at], x[..., at + 1] = began, time.time()
    return x


@pytest.fixture(scope="module")
def swarm():
    servers = [
        hosted("b", BLOCKS, span) | {f"stamp.{at}": Apply(stamp)}
        for at, span in enumerate([range(2), range(2, 3), range(3, 5)])
    ]
    with swarm_in_this_process(*servers, cache_bytes=CACHE_BYTES) as swarm:
        yield swarm


@pytest.fixture
def chain(swarm):
    with RemoteSequential(SimpleNamespace(n_layer=5), swarm.dht, "b.") as chain:
        yield chain


def test_it_has_a_length_and_its_items_and_slices_are_chains(swarm, chain):
    x = sample(2, 3)
    assert len(chain) == len(list(chain)) == len(RemoteSequential({"num_hidden_layers": 5}, swarm.dht, "b"))
    assert_close(locally(chain, x), locally(BLOCKS, x))
    for index in (slice(1, 4), slice(None, None, -2), slice(2, 2)):
        assert_close(chain[index](x), locally(BLOCKS[index], x))
    with chain[-1].inference_session() as session:
        assert_close(session.step(x), BLOCKS[-1](x))
    with pytest.raises(IndexError, match="5"):
        chain[5]


@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("rows", [0, 1, 7])
def test_outputs_and_gradients_are_the_local_ones(chain, micro_batches, rows):
    def behaviour(run):
        x, shift = sample(rows, 4).requires_grad_(), nn.Parameter(sample(1, 1)[0, 0])
        y = run(x, shift=shift)
        for _ in range(2):  # the second has no held graph
            y.square().sum().backward(retain_graph=True)
        return y, x.grad, shift.grad

    chain.micro_batches = micro_batches
    assert_close(behaviour(chain), behaviour(lambda x, **shared: locally(BLOCKS, x, **shared)))


def test_neighbours_take_one_request_whose_graph_goes_with_the_output(chain):
    y = chain(sample(2, 3).requires_grad_())
    assert usage(chain, "graphs") == [1, 1, 1]
    del y
    eventually(lambda: usage(chain, "graphs") == [0, 0, 0])


@pytest.mark.parametrize("decoding", [False, True])
def test_micro_batches_keep_all_stages_at_work_together(swarm, decoding):
    chain, x = RemoteSequential(3, swarm.dht, "stamp", micro_batches=16), torch.zeros(32, 1, 6).double()
    with chain.inference_session() as session:
        times = (session.step if decoding else chain)(x)[:, 0]
    last_stage_began, first_stage_ended = times[:, 4].min(), times[:, 1].max()
    assert last_stage_began < first_stage_ended


def test_errors_name_the_block_or_the_mistake(swarm, chain):
    with pytest.raises(RemoteExpertError, match=r"b\.0"):
        chain(torch.zeros(1, 1, 3))
    with pytest.raises(NoReplicaError, match=r"no replica of b\.5, b\.6.*experts serve b\.5:7 --module"):
        RemoteSequential(7, swarm.dht, "b", wait_timeout=0)(sample(1, 1))
    with pytest.raises(UsageError, match="num_hidden_layers or n_layer"):
        RemoteSequential(object(), swarm.dht, "b")
    with chain.inference_session(max_length=4) as session:
        session.step(sample(2, 3))
        for mistake, words in [
            (lambda: session.step(sample(3, 1)), r"\[2, 'T', 8\]"),
            (lambda: session.step(sample(2, 2)), "max_length, 4"),
            (lambda: session.step(sample(2, 1), torch.ones(2, 2)), r"\[2, 1\] or \[2, 4\]"),
            (lambda: session.rewind(4), "position 3"),
            (lambda: session.reorder([2]), "2 rows"),
        ]:
            with pytest.raises(UsageError, match=words):
                mistake()
    with pytest.raises(UsageError, match="closed"):
        session.step(sample(2, 1))


def test_a_cache_grows_with_use_and_a_full_server_says_so_until_there_is_room(swarm, chain):
    x = sample(1, 1000)
    other = RemoteSequential(5, swarm.dht, "b", wait_timeout=0.3).inference_session()
    with chain.inference_session() as session:
        session.step(x[:, :1])
        small = max(usage(chain, "cache_bytes"))
        session.step(x[:, 1:])
        assert 10 * small < max(usage(chain, "cache_bytes")) <= CACHE_BYTES
        with pytest.raises(NoReplicaError, match=r"cache is full.*200,000"):
            other.step(x)
    eventually(lambda: not any(usage(chain, "cache_bytes")))
    assert_close(other.step(x), locally(BLOCKS, x))
    del other
    gc.collect()
    eventually(lambda: not any(usage(chain, "cache_bytes")))


def test_an_expired_cache_is_rebuilt_without_any_waiting(swarm):
    chain, x = RemoteSequential(5, swarm.dht, "b", wait_timeout=0), sample(2, 4)
    with chain.inference_session() as session:
        session.step(x[:, :3])
        session._stages._stages[1].cache.release()
        assert_close(session.step(x[:, 3:]), locally(BLOCKS, x)[:, 3:])


def test_the_cache_of_a_killed_client_is_freed(swarm, chain):
    script = f"""
import sys, torch, experts
session = experts.RemoteSequential(5, experts.connect({swarm.peers!r}), "b").inference_session()
session.step(torch.zeros(1, 1, {DIM}).double())
print(flush=True)
sys.stdin.read()
"""
    with Process(sys.executable, "-c", script) as client:
        client.line()
        assert usage(chain, "sessions") == [1, 1, 1]
        client.popen.kill()
        eventually(lambda: usage(chain, "cache_bytes") == [0, 0, 0])
