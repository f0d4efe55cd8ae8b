"""A user's process leaves the cores to a server on its host, and is as it was afterwards."""

import subprocess
import sys

import pytest

from experts import cores

SETTINGS = ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY", "KMP_BLOCKTIME")

# It imports torch first, as a user's script does. A socket that only listens stands for the server.
CLIENT = """
import os, socket, subprocess, sys, threading, time
import torch
torch.set_num_threads(3)
x = torch.rand(1 << 20)
before = set(os.listdir("/proc/self/task"))
total = x.sum()
team = set(os.listdir("/proc/self/task")) - before
assert len(team) == 2

from experts.wire import link, tcp
from experts.wire.frames import Op

listener = socket.create_server(("127.0.0.1", 0))
address = listener.getsockname()
server = link.link_to("id", address, lambda deadline, _: tcp.Channel(tcp.dial(address, deadline)), None)

def call():
    server.send(Op.FORWARD, {}, [x[:1]], time.monotonic() + 30).end(None)

def others():
    return set(os.listdir("/proc/self/task")) - before - {str(t.native_id) for t in threading.enumerate()}

def until(condition, pause_s):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(pause_s)
"""

BY_DEFAULT = """
server.on_cpu = False
call()
assert others() == team
server.on_cpu = True
call()
until(lambda: not others() & team, 0.01)
assert x.sum() == total and torch.get_num_threads() == 3 and len(others()) >= 2

call()
until(lambda: not others(), 0.01)
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
rivals = [subprocess.Popen(["timeout", "30", "sh", "-c", "while :; do :; done"]) for _ in range(2)]
try:
    deadline = time.monotonic() + 30
    while not others():  # the sleeping team that shortens spins
        assert time.monotonic() < deadline
finally:
    for rival in rivals:
        rival.terminate()
        rival.wait()
until(lambda: not others(), 0.05)
"""

LEFT_ALONE = """
call()
time.sleep(0.1)
assert others() == team
"""


@pytest.fixture(autouse=True)
def unset(monkeypatch):
    for name in SETTINGS:
        monkeypatch.delenv(name, raising=False)


def run(script):
    done = subprocess.run(
        [sys.executable, "-c", CLIENT + script], capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_idle_threads_end_for_a_call_and_spins_are_short_only_beside_rivals():
    run(BY_DEFAULT)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_client_with_its_own_setting_keeps_its_threads(monkeypatch):
    monkeypatch.setenv("GOMP_SPINCOUNT", "500")
    run(LEFT_ALONE)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_server_gets_no_setting_beside_the_operators_own(monkeypatch, name):
    assert name in cores.environment()
    monkeypatch.setenv(name, "1")
    assert cores.environment() == {}
