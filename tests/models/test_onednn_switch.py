"""Turning oneDNN off for one product leaves the user's process as it was."""

import itertools
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from experts.models.kernels import linear as kernels

WEIGHT = torch.eye(4, dtype=torch.bfloat16)


@pytest.fixture(autouse=True)
def on_any_processor(monkeypatch):
    monkeypatch.setattr(kernels, "_CAN_AVOID_ONEDNN", True)


@torch.no_grad()
def works():
    return torch.equal(kernels.linear(WEIGHT[:1], WEIGHT), WEIGHT[:1]) and torch.backends.mkldnn.enabled


def test_it_is_off_only_meanwhile_and_stays_off_for_a_user_who_turned_it_off(monkeypatch):
    assert not kernels.by_own_kernel(lambda: torch.backends.mkldnn.enabled)
    assert works()
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    kernels.by_own_kernel(int)
    assert not torch.backends.mkldnn.enabled


def test_ctrl_c_in_any_function_leaves_it_on_and_unlocked():
    def interrupt(frame, event, arg):
        if event in ("call", "c_return") and next(events) == at:  # where Python looks for signals
            raise KeyboardInterrupt

    for at in itertools.count():
        events = itertools.count()
        try:
            sys.setprofile(interrupt)
            kernels.by_own_kernel(int)
            sys.setprofile(None)
            break
        except KeyboardInterrupt:
            assert torch.backends.mkldnn.enabled and not kernels._switch._is_owned(), at
    assert at > 3


def test_a_child_forked_during_another_threads_product_can_compute():
    inside = threading.Barrier(2, timeout=30)
    with ThreadPoolExecutor(1) as other:
        other.submit(kernels.by_own_kernel, lambda: (inside.wait(), inside.wait()))
        inside.wait()
        if not (child := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(30)
                torch.set_num_threads(1)
                os._exit(0 if works() else 1)
            finally:
                os._exit(2)
        inside.wait()
    assert os.waitpid(child, 0)[1] == 0


def test_frozen_flags_are_left_alone(monkeypatch):
    monkeypatch.setitem(torch.backends.flags_frozen.__globals__, "__allow_nonbracketed_mutation_flag", False)
    assert torch.backends.flags_frozen() and works()


@torch.no_grad()
def test_a_clients_layer_compiles_as_one_graph():
    kernels.use_kernels(layer := torch.nn.Linear(4, 4, dtype=torch.bfloat16))
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="eager")(WEIGHT[:1]), layer(WEIGHT[:1]))
