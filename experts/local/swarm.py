"""`local_swarm`: your own modules, served by child processes."""

import dataclasses
import itertools
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import cloudpickle
import torch
from torch import nn

from experts import allocator, cores
from experts.closing import Closing
from experts.errors import ExpertsError, UsageError
from experts.local import child
from experts.server.hosting.loading import expand_names
from experts.server.options import ServerOptions
from experts.swarm.node.dht import addresses, start_node

START_TIMEOUT_S = 120.0  # importing torch takes seconds, and many times that on a cold or crowded machine
_EXIT_S = 10.0  # beyond the drain timeout


class LocalServer:
    """`id` is its replicas' id in `LoadBalancer.stats()`."""

    def __init__(
        self, peers: Sequence[str], namespace: str, options: ServerOptions, pickled_modules: bytes
    ) -> None:
        self.id = options.id
        self._drain_timeout_s = options.drain_timeout_s
        self._ready, self._saves = False, bool(options.checkpoint_dir)
        news_fd, child_news_fd = os.pipe()
        self._news = open(news_fd, "rb", buffering=0)  # noqa: SIM115
        # A nameless file and not a pipe: writing never blocks, and nothing is left to clean up.
        with tempfile.TemporaryFile() as orders, open(child_news_fd, "wb"):
            pickle.dump([os.path.abspath(entry) for entry in sys.path], orders)
            cloudpickle.dump((list(peers), namespace, options, pickled_modules), orders)
            orders.seek(0)
            fds = (orders.fileno(), child_news_fd)
            start = f"import runpy; runpy.run_path({child.__file__!r}, run_name='__main__')"
            self._process = subprocess.Popen(
                [sys.executable, "-c", start, *map(str, fds), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                pass_fds=fds,
                env={**os.environ, **allocator.environment(), **cores.environment()},
                # A notebook's interrupt goes to the whole group, and should not end the swarm.
                start_new_session=True,
            )
        self.pid = self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def wait_ready(self, timeout: float = START_TIMEOUT_S) -> None:
        """Returns once it is published and takes calls. Raises ExpertsError with its reason if it cannot."""
        if self._ready:
            return
        news = b""
        if not self._news.closed:
            poll = select.poll()
            poll.register(self._news, select.POLLIN)
            if not poll.poll(timeout * 1000):
                raise ExpertsError(f"server {self.id} was not ready after {timeout:g} s")
            news = self._news.read(1 << 16)
        self._ready = news.startswith(b"\0")
        if not self._ready:
            self.stop()
            reason = news.decode(errors="replace") or f"it exited with status {self._process.returncode}"
            raise ExpertsError(f"server {self.id} did not start: {reason}")

    def kill(self) -> None:
        """`kill -9`: no draining and no goodbye. Returns once the process is gone."""
        self._process.kill()
        self._process.wait(_EXIT_S)
        self._news.close()

    def stop(self) -> None:
        """SIGTERM: it withdraws, finishes its calls and exits."""
        self._terminate()
        self._await_exit()

    def _is_ready_now(self) -> bool:
        with suppress(ExpertsError):
            self.wait_ready(0.0)
        return self._ready

    def _terminate(self) -> None:
        self._process.terminate()
        self._process.send_signal(signal.SIGCONT)

    def _await_exit(self) -> str:
        """Why it did not end well, if it did not."""
        news = b""
        with suppress(subprocess.TimeoutExpired):
            if self._process.wait(self._drain_timeout_s + _EXIT_S) and not self._news.closed:
                os.set_blocking(self._news.fileno(), False)
                news = self._news.read(1 << 16) or b""
        self.kill()
        status = self._process.returncode
        return news.decode(errors="replace") or (f"it ended with status {status}" if status else "")


class LocalSwarm(Closing):
    """Has `dht`, `peers` (for `connect` and `--peers`) and `servers`. Ends with its `with` or process."""

    def __init__(
        self, experts: Mapping[str, nn.Module], options: dict[str, Any], namespace: str = ""
    ) -> None:
        self._options, self._namespace = options, namespace
        self._pickled, self._device = _pack(experts)
        self._server_options(self._device, {})
        self.dht = start_node(namespace=namespace)
        self.peers = addresses(self.dht)
        self.servers: list[LocalServer] = []
        self._finalizer = weakref.finalize(self, _end_all, self.servers, os.getpid())

    def add_server(
        self, experts: Mapping[str, nn.Module] | None = None, *, wait: bool = True, **options: Any
    ) -> LocalServer:
        """Starts one more server. By default with the swarm's options, and its experts as they began."""
        pickled, device = (self._pickled, self._device) if experts is None else _pack(experts)
        server = LocalServer(self.peers, self._namespace, self._server_options(device, options), pickled)
        self.servers.append(server)
        if wait:
            server.wait_ready()
        return server

    def close(self) -> None:
        """Servers with a `checkpoint_dir` save first. Raises ExpertsError, with all ended, if one cannot."""
        try:
            self._finalizer()
        finally:
            self.dht.shutdown()

    def _server_options(self, device: str, overrides: dict[str, Any]) -> ServerOptions:
        # The caller's device and thread count: both can change the last bits of a result.
        options = {"device": device, "threads": torch.get_num_threads(), **self._options, **overrides}
        known = [field.name for field in dataclasses.fields(ServerOptions) if field.name != "id"]
        if unknown := sorted(options.keys() - known):
            raise UsageError(f"unknown server option {unknown[0]!r}; the options are: {', '.join(known)}")
        return ServerOptions(**options)


def local_swarm(experts: Mapping[str, nn.Module], replicas: int = 1, **options: Any) -> LocalSwarm:
    """Starts a new swarm of `replicas` servers that each host a copy of every module in `experts`.

    Returns once they all take calls. `options` are the servers' settings, such as `train`, `device` and
    `threads`. Raises ExpertsError, with nothing left running, if a server cannot start.
    """
    if not isinstance(replicas, int) or replicas < 0:
        raise UsageError(f"replicas should be a count, not {replicas!r}")
    swarm = LocalSwarm(experts, options)
    try:
        for server in [swarm.add_server(wait=False) for _ in range(replicas)]:
            server.wait_ready()
    except BaseException:
        swarm.close()
        raise
    return swarm


def _pack(experts: Mapping[str, nn.Module]) -> tuple[bytes, str]:
    """The modules as bytes, and the device that they are on."""
    if getattr(experts, "on_demand", False):  # a checkpoint, which the server reads by itself
        return cloudpickle.dumps(experts), "auto"
    if not isinstance(experts, Mapping):
        raise UsageError(
            f"experts should be a dict such as {{'ffn.0': module}}, not a {type(experts).__name__}"
        )
    for name, module in experts.items():
        if expand_names([name]) != [name] or not isinstance(module, nn.Module):
            raise UsageError(
                f"experts should map one name to each nn.Module, not {name!r} to {type(module).__name__}"
            )
    weight = next(itertools.chain.from_iterable(module.parameters() for module in experts.values()), None)
    try:
        pickled = pickle.dumps({name: _OwnCopy(module) for name, module in experts.items()})
    except Exception as error:
        raise UsageError(f"the modules cannot be copied to a server process: {error}") from error
    return pickled, "cpu" if weight is None else str(weight.device)


@dataclasses.dataclass
class _OwnCopy:
    """Unpickles as a module that shares nothing with the others, since training and sharding change it."""

    module: nn.Module

    def __reduce__(self) -> tuple[Any, tuple[bytes]]:
        # cloudpickle also carries classes from a notebook or a script's __main__.
        return pickle.loads, (cloudpickle.dumps(self.module),)


def _end_all(servers: list[LocalServer], owner_pid: int) -> None:
    if os.getpid() != owner_pid:
        return
    # One that was not waited for may be serving by now.
    saving = [one for one in servers if one._saves and one.alive and (one._ready or one._is_ready_now())]
    try:
        for server in saving:
            server._terminate()
        failures = [
            f"server {one.id} may not have saved: {why}" for one in saving if (why := one._await_exit())
        ]
    finally:
        for server in servers:
            server.kill()
    if failures:
        raise ExpertsError("; ".join(failures))
