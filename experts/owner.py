"""How a child process follows the one that started it. No torch here, so it can watch while that loads."""

import os
import threading
import time
from collections.abc import Callable

_POLL_S = 0.1  # until a child notices, it keeps its ports, its memory and its copies of the owner's pipes


def watch_owner(owner_pid: int, on_death: Callable[[], None]) -> None:
    """Calls `on_death`, on a thread, once `owner_pid` is no longer this process's parent."""

    # A pipe would be held open by the owner's other forks, and PR_SET_PDEATHSIG follows a thread.
    def watch() -> None:
        while os.getppid() == owner_pid:
            time.sleep(_POLL_S)
        on_death()

    threading.Thread(target=watch, name="experts-owner-watch", daemon=True).start()
