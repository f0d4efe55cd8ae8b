"""Runs the `experts` command, or a script, as a user's shell would."""

import os
import random
import select
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.helpers import eventually

EXPERTS = str(Path(sys.executable).with_name("experts"))
TIMEOUT_S = 120.0
LEAK_S = 5.0  # the promise


class Process:
    """Has its own process group, like a shell's job. Leaving the `with` kills whatever remains of it."""

    def __init__(self, *argv, cwd=None, **variables):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("EXPERTS_")}
        self._stderr = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        self._descendants = set()
        self.popen = subprocess.Popen(
            list(map(str, argv)),
            cwd=cwd,
            env={**inherited, **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            bufsize=0,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.descendants()
        self.popen.kill()
        self.popen.wait(TIMEOUT_S)
        with suppress(AssertionError):  # a DHT that follows by itself removes its socket files
            eventually(lambda: not self.descendants(), LEAK_S)
        for process in self.descendants():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for file in (self.popen.stdin, self.popen.stdout, self._stderr):
            file.close()

    @property
    def stderr(self):
        return Path(self._stderr.name).read_text()

    def line(self):
        assert select.select([self.popen.stdout], [], [], TIMEOUT_S)[0], self.stderr
        return self.popen.stdout.readline().decode()

    def ready(self, host="/ip4/127.0.0.1"):
        """The address in its ready line, which must be the first thing that it prints."""
        line = self.line()
        assert line.startswith(f"ready peers={host}/tcp/"), line + self.stderr
        self.descendants()
        self.announced = dict(field.split("=") for field in line.split()[1:])
        return self.announced["peers"]

    def descendants(self):
        """All that were ever seen and still run, since orphans can no longer be found."""
        if self.popen.poll() is None:
            with suppress(psutil.NoSuchProcess):
                self._descendants.update(psutil.Process(self.popen.pid).children(recursive=True))
        return [process for process in self._descendants if _runs(process)]

    def signal(self, number):
        """To the whole group, as a terminal sends Ctrl-C."""
        assert self.descendants()
        os.killpg(self.popen.pid, number)

    def finish(self):
        """Its exit status, once it and all its descendants are gone."""
        eventually(lambda: self.descendants() is not None and self.popen.poll() is not None, TIMEOUT_S)
        eventually(lambda: not self.descendants(), LEAK_S)
        return self.popen.returncode


def free_port():
    """Below the ports that the system hands out, so that no other process is given it before its use."""
    while True:
        port = random.SystemRandom().randrange(10_000, 32_768)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def _runs(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
