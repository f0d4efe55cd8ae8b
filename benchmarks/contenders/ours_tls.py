"""BalancedRemoteExpert in a swarm with a secret."""

import os
from contextlib import AbstractContextManager

from contenders import ours
from contenders.workload import Client
from experts.secret import new_secret


def connect() -> AbstractContextManager[Client]:
    os.environ["EXPERTS_SECRET"] = new_secret()
    return ours.connect()
