"""However a command or a script ends, nothing of it runs 5 s later. test_serve.py has the clean stops."""

import signal
import sys

import pytest

from tests.cli import hosted
from tests.cli.processes import EXPERTS, Process

SCRIPT = """
import select, sys, torch, experts
joined, own = experts.connect(sys.argv[1]), experts.local_swarm({"ffn.0": torch.nn.Linear(4, 4)})
ffns = [experts.BalancedRemoteExpert(dht=dht, uid_prefix="ffn.") for dht in (joined, own.dht)]
ys = [ffn(torch.ones(2, 4, requires_grad=True)) for ffn in ffns]
print("called", flush=True)
while not select.select([sys.stdin], [], [], 0.1)[0]:  # a read would miss a signal that came just before it
    pass
"""


@pytest.fixture(scope="module")
def server():
    with Process(EXPERTS, "serve", "ffn.0", "--module", f"{hosted.__file__}:make") as process:
        yield process, process.ready()


@pytest.mark.parametrize("number", [None, signal.SIGINT, signal.SIGKILL], ids=["exit", "ctrl-c", "kill-9"])
def test_a_script_that_closes_nothing_leaves_no_process(server, number):
    with Process(sys.executable, "-c", SCRIPT, server[1]) as script:
        assert script.line() == "called\n", script.stderr
        assert script.descendants()
        if number:
            script.signal(number)
        else:
            script.popen.stdin.close()
        assert script.finish() == (-number if number else 0)
        assert script.stderr.count("Traceback") == (number == signal.SIGINT), script.stderr


def test_a_killed_server_leaves_no_process(server):
    process, _ = server
    assert process.descendants()
    process.popen.kill()
    assert process.finish() == -signal.SIGKILL
