import time

from experts.wire.frames import Op
from tests.helpers import eventually


def usage(chain, name):
    """What each server of the chain says that it holds: graphs, sessions or cache_bytes."""
    eventually(lambda: not chain.missing())
    links = {
        replica.link for block in chain.children() for replica in block._pool.membership.members.values()
    }
    return [link.request(Op.PING, {}, (), time.monotonic() + 10).header[name] for link in links]
