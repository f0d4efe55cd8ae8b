"""Hosts in network namespaces, on a switch of their own that leads nowhere else."""

import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from tests.cli.processes import Process


def run(*words):
    subprocess.run(list(map(str, words)), check=True, capture_output=True, timeout=30)


class Host:
    def __init__(self, name, number, hub, hosts_file):
        self.namespace, self._hub, self._port, self._hosts_file = (
            f"{hub}-{name}",
            hub,
            f"port{number}",
            hosts_file,
        )
        self.ip4, self.ip6 = f"10.77.0.{number}", f"fd77::{number}"

    def plug_in(self):
        run(
            "ip",
            "-n",
            self._hub,
            "link",
            "add",
            self._port,
            "type",
            "veth",
            "peer",
            "eth0",
            "netns",
            self.namespace,
        )
        run("ip", "-n", self._hub, "link", "set", self._port, "master", "switch", "up")
        self.ip("address", "add", f"{self.ip4}/24", "dev", "eth0")
        self.ip("address", "add", f"{self.ip6}/64", "dev", "eth0", "nodad")
        for device in ("lo", "eth0"):
            self.ip("link", "set", device, "up")

    def move_to(self, ip4):
        self.ip("address", "delete", f"{self.ip4}/24", "dev", "eth0")
        self.ip("address", "add", f"{ip4}/24", "dev", "eth0")
        # In place, since it is mounted.
        self._hosts_file.write_text(self._hosts_file.read_text().replace(f"{self.ip4} ", f"{ip4} "))
        self.ip4 = ip4

    def ip(self, *words):
        run("ip", "-n", self.namespace, *words)

    def start(self, *command, **options):
        """`ip netns exec` gives it mounts of its own, so no other process sees this hosts file."""
        with_names = ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', self._hosts_file]
        return Process("ip", "netns", "exec", self.namespace, *with_names, *command, **options)

    def drop_inbound(self, *ports):
        for port in ports:
            self.ip("rule", "add", "ipproto", "tcp", "sport", port, "blackhole")

    @contextmanager
    def cut_off(self):
        """Its cable stays in, and its packets vanish."""
        run("ip", "-n", self._hub, "link", "set", self._port, "nomaster")
        try:
            yield
        finally:
            run("ip", "-n", self._hub, "link", "set", self._port, "master", "switch")


@contextmanager
def network(folder, *names):
    """Yields the hosts by name. Each is also known as NAME.test."""
    if not os.environ.get("CI") and (os.geteuid() or not shutil.which("ip")):
        pytest.skip("network namespaces need Linux, iproute2 and root")
    hub, hosts_file = f"experts{os.getpid()}", folder / "hosts"
    hosts = {name: Host(name, number, hub, hosts_file) for number, name in enumerate(names, 1)}
    hosts_file.write_text(
        "127.0.0.1 localhost\n" + "".join(f"{h.ip4} {name}.test\n" for name, h in hosts.items())
    )
    with ExitStack() as stack:
        for namespace in (hub, *(host.namespace for host in hosts.values())):
            run("ip", "netns", "add", namespace)
            stack.callback(run, "ip", "netns", "delete", namespace)
        run("ip", "-n", hub, "link", "add", "switch", "up", "type", "bridge")
        for host in hosts.values():
            host.plug_in()
        yield hosts
