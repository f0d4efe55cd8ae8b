"""The bounds on pinned memory and on inputs that wait on the device."""

import torch

from experts.server.compute.transfer import Transfer
from experts.wire.frames import Spec
from experts.wire.pinned import PinnedPool

MIB = 1 << 20


def floats(nbytes):
    return Spec(torch.float32, [nbytes // 4], None, nbytes)


def test_a_pinned_block_is_lent_again_only_when_its_last_view_has_gone(pretend_streams):
    pool = PinnedPool(MIB, pretend_streams.pin)
    view = pool.lend(floats(MIB - 4)).detach()[5:]
    address = view.untyped_storage().data_ptr()
    assert pool.lend(floats(MIB // 4)) is None
    del view
    assert pool.lend(floats(MIB // 4)).data_ptr() == address
    assert pool.lend(floats(2 * MIB)) is None
    assert pool.nbytes == MIB


def test_a_host_that_will_not_pin_gets_plain_memory(pretend_streams):
    def refuse(nbytes):
        raise RuntimeError("CUDA error: out of memory")

    pretend_streams.pin = refuse
    assert Transfer(pretend_streams, MIB, MIB).allocate(floats(MIB)).nbytes == MIB


def test_inputs_go_ahead_within_a_budget_that_taken_and_cancelled_ones_give_back(pretend_streams):
    transfer = Transfer(pretend_streams, 0, 2 * MIB)

    def sent():
        return transfer.send_ahead([torch.zeros(MIB, dtype=torch.uint8)])

    taken, cancelled = sent(), sent()
    assert cancelled.tensors
    assert not sent()
    assert taken.take()[0].nbytes == MIB
    del cancelled
    assert all([sent(), sent()])


def test_inputs_that_find_the_device_full_stay_on_the_host(pretend_streams):
    def refuse(tensors):
        raise torch.OutOfMemoryError

    pretend_streams.upload = refuse
    assert Transfer(pretend_streams, 0, MIB).send_ahead([torch.zeros(4)]) is None
