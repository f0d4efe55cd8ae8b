"""BalancedRemoteExpert in a swarm with a secret."""

import os
import secrets
from contextlib import AbstractContextManager

from contenders import ours
from contenders.workload import Client


def connect() -> AbstractContextManager[Client]:
    os.environ["EXPERTS_SECRET"] = secrets.token_hex(32)
    return ours.connect()
