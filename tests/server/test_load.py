"""What a server says of its need for the host's cores."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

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
