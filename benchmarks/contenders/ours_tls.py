"""BalancedRemoteExpert in a swarm with a secret, as it is between hosts."""

import os
import secrets
from contextlib import AbstractContextManager

from contenders import ours_tcp
from contenders.workload import Client


def connect() -> AbstractContextManager[Client]:
    os.environ["EXPERTS_SECRET"] = secrets.token_hex(32)
    return ours_tcp.connect()
