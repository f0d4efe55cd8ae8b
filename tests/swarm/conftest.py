import contextlib
import os
import signal
import uuid

import psutil
import pytest

from experts import connect
from experts.swarm.node.dht import addresses, start_node
from experts.swarm.records.announce import Announcer


class Nodes:
    """Starts DHT nodes and announcers in a namespace of their own, and ends them all."""

    def __init__(self, stack):
        self.stack = stack
        self.namespace = uuid.uuid4().hex

    def own(self, dht):
        self.stack.callback(dht.shutdown)
        return dht

    def full(self, *through, **options):
        peers = [address for dht in through for address in addresses(dht)]
        return self.own(start_node(peers, **{"namespace": self.namespace, **options}))

    def client(self, through, **options):
        return self.own(connect(addresses(through), **{"namespace": self.namespace, **options}))

    def announce(self, dht, records):
        announcer = Announcer(dht, lambda: list(records))
        self.stack.callback(announcer.close)
        announcer.start()
        return announcer

    @contextlib.contextmanager
    def frozen(self, dht):
        """Stop a node's process and its p2pd, as if their host had hung."""
        os.killpg(dht.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(dht.pid, signal.SIGCONT)


@pytest.fixture
def nodes():
    before = set(psutil.Process().children(recursive=True))
    with contextlib.ExitStack() as stack:
        yield Nodes(stack)
    assert set(psutil.Process().children(recursive=True)) <= before
