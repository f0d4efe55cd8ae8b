"""What a server says of its need for the host's cores."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from experts.server.schedule import capacity

# On one core, so that three of them compete on any machine.
TRIALS = """
import os, sys, time
from experts.server.schedule.capacity import Load
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
print(flush=True)
sys.stdin.readline()
load, until = Load(), time.monotonic() + 1
while time.monotonic() < until:
    pass
load.end_trials()
print(load.cpu_share)
"""


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs Linux's scheduler statistics")
def test_servers_that_start_together_each_ask_for_the_core_that_they_had_to_share():
    command, pipes = [sys.executable, "-c", TRIALS], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with ExitStack() as stack:
        servers = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(3)]
        for server in servers:
            server.stdout.readline()
        for server in servers:
            os.write(server.stdin.fileno(), b"\n")
        shares = [float(server.communicate(timeout=60)[0]) for server in servers]
    assert min(shares) >= 0.7 / os.cpu_count() - 0.005  # they are rounded


class Host:
    """Four cores, on a clock of the test's own."""

    def __init__(self, monkeypatch):
        self.now = self.busy_s = self.ran_s = self.waited_s = 0.0
        monkeypatch.setattr(capacity, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(capacity, "os", SimpleNamespace(cpu_count=lambda: 4))
        monkeypatch.setattr(capacity, "_cpu_times", lambda: capacity._CpuTimes(self.ran_s, self.waited_s))
        self.load = capacity.Load()
        self.now, self.ran_s = 1.0, 3.6
        self.load.end_trials()

    def share_after(self, seconds, busy, running, waiting=0.0):
        for _ in range(seconds):
            self.now += 1
            self.busy_s += busy
            self.ran_s += running
            self.waited_s += waiting
            self.load.update(self.busy_s)
        return self.load.cpu_share


def test_a_server_whose_calls_leave_the_cores_alone_says_so_whatever_its_start_took(monkeypatch):
    host = Host(monkeypatch)
    assert host.share_after(5, busy=0.1, running=0.01) == 0.9  # too little work to tell
    assert host.share_after(2, busy=1.0, running=0.2) == 0.05
    assert host.share_after(2, busy=0.5, running=1.6) == 0.8
    assert host.share_after(2, busy=1.0, running=0.2) == 0.8


def test_a_server_that_never_has_the_cores_to_itself_still_asks_for_all(monkeypatch):
    assert Host(monkeypatch).share_after(3, busy=1.0, running=2.0, waiting=2.0) == 1.0
