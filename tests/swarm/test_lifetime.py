import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from experts import scratch
from experts.swarm.node.dht import addresses
from experts.swarm.records.discover import Directory
from tests.swarm.helpers import eventually


def running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Owner:
    """owner.py in a process group of its own."""

    def __init__(self, nodes, *flags, until="ready"):
        self.entry = nodes.full(namespace="owned")
        command = [sys.executable, Path(__file__).with_name("owner.py"), *addresses(self.entry), *flags]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process = nodes.stack.enter_context(
            psutil.Popen(command, text=True, start_new_session=True, **pipes)
        )
        self.children, self.files = set(), set()
        nodes.stack.callback(self.end)
        assert f"{until}\n" in iter(self.process.stdout.readline, ""), self.process.stderr.read()
        self.look()

    def look(self):
        """Note the children, and the socket files of the daemons among them."""
        self.children.update(self.process.children(recursive=True))
        for child in self.children:
            with contextlib.suppress(psutil.Error):
                self.files.update(arg.split("=/unix")[1] for arg in child.cmdline() if "-listen=" in arg)
        self.files.update(
            str(folder)
            for file in list(self.files)
            for folder in Path(file).parents
            if "scratch" in folder.name
        )
        return self.files

    def assert_left_nothing(self):
        assert eventually(lambda: not any(map(running, self.children)), 5)
        assert list(filter(os.path.exists, self.files)) == []
        assert self.process.stderr.read() == ""

    def end(self):
        for process in filter(running, [self.process, *self.children]):
            process.kill()


def test_exit_without_shutdown_leaves_nothing_and_a_forked_worker_harms_nothing(nodes):
    owner = Owner(nodes, "workers")
    assert list(Directory.of(owner.entry).pools()) == ["ffn.0"]
    owner.process.stdin.close()
    assert owner.process.wait(20) == 0
    owner.assert_left_nothing()
    assert owner.process.stdout.read() == ""


def test_sigterm_to_the_group_leaves_time_to_withdraw(nodes):
    owner = Owner(nodes)
    os.killpg(owner.process.pid, signal.SIGTERM)
    assert owner.process.wait(20) == 0
    assert Directory.of(owner.entry).pools() == {}
    owner.assert_left_nothing()


def test_kill_9_leaves_nothing_even_with_workers_and_a_users_own_dht(nodes):
    owner = Owner(nodes, "workers", "plain")
    # The worker is torch's to end, and it looks for its parent only every 5 s.
    (worker,) = (child for child in owner.process.children() if not child.children())
    worker.suspend()
    owner.process.kill()
    try:
        assert eventually(lambda: not any(map(running, owner.children - {worker})), 5)
    finally:
        worker.kill()
    owner.assert_left_nothing()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_to_the_group_during_start_up_leaves_nothing(nodes, number):
    owner = Owner(nodes, until="starting")
    assert eventually(owner.look)
    os.killpg(owner.process.pid, number)
    assert owner.process.wait(20) != 0
    owner.assert_left_nothing()


def test_what_a_kill_of_every_process_leaves_is_removed_by_the_next_to_start(nodes):
    owner = Owner(nodes)
    sockets = [one.laddr for one in owner.process.net_connections("unix") if one.laddr]
    (folder,) = {file for file in owner.files if "scratch" in Path(file).name}
    assert sockets and all(Path(one).is_relative_to(folder) for one in sockets)
    everyone = [owner.process, *owner.children]
    for process in everyone:
        process.suspend()
    scratch.sweep()
    assert all(map(os.path.exists, [*sockets, *owner.files]))
    owner.end()
    assert eventually(lambda: not any(map(running, everyone)))
    start = [sys.executable, "-c", "from experts import scratch; print(scratch.folder())"]
    its_own = subprocess.run(start, capture_output=True, text=True, timeout=60, check=True).stdout.strip()
    assert its_own and not os.path.exists(its_own)
    assert not os.path.exists(folder)


def test_a_sweep_follows_no_link_and_spares_what_is_not_ours(tmp_path, monkeypatch):
    name = Path(scratch.folder()).name
    monkeypatch.setattr(scratch, "ROOT", tmp_path)
    elsewhere = "balanced-experts-scratch-another0-kernel"
    for folder in (f"{name}-dead", "experts-data", "pymp-other", elsewhere):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "file").touch()
    (tmp_path / f"{name}-link").symlink_to(tmp_path / "experts-data")
    with monkeypatch.context() as another_user:
        another_user.setattr(os, "geteuid", lambda: os.getuid() + 1)
        scratch.sweep()
    assert (tmp_path / f"{name}-dead/file").exists()
    scratch.sweep()
    assert {file.parent.name for file in tmp_path.glob("*/file")} == {
        "experts-data",
        "pymp-other",
        elsewhere,
        f"{name}-link",
    }


@pytest.mark.parametrize(
    "code",
    [
        "shutil.rmtree(scratch.folder())",
        "scratch.folder(); os.fork() and sys.exit()",
    ],
    ids=["cleaned away", "a parent's"],
)
def test_multiprocessing_is_not_left_with_a_folder_that_is_gone(code):
    start = "import os, shutil, sys, multiprocessing.util as util; from experts import scratch"
    end = "print(scratch.folder() == util.get_temp_dir())"
    ran = subprocess.run([sys.executable, "-c", f"{start}; {code}; {end}"], capture_output=True, timeout=60)
    assert ran.stdout.strip() == b"True", ran.stderr
