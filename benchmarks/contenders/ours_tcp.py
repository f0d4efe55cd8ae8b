"""BalancedRemoteExpert as it is between hosts: its server shares no memory."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from contenders import ours
from contenders.workload import Client
from experts.wire import ring


@contextmanager
def connect() -> Iterator[Client]:
    with ExitStack() as stack:
        with patch.dict(os.environ, {ring.VARIABLE: "0"}):  # not for longer: another contender may run here
            client = stack.enter_context(ours.connect())
        yield client
