"""Puts a server together: replicas, the worker, the data port and the announcements."""

import gc
import logging
import socket
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from experts import allocator, cores
from experts.closing import Closing
from experts.errors import ExpertsError, RankLost, UsageError
from experts.hosts import Location
from experts.limits import HOST_MEMORY_BYTES
from experts.server.compute.device import choose_device, memory_bytes, prepare_thread, traits
from experts.server.compute.graphs import HeldGraphs
from experts.server.compute.memory import used_bytes
from experts.server.compute.sessions import Sessions
from experts.server.compute.transfer import transfer_for
from experts.server.hosting import trials
from experts.server.hosting.carried import CarriedWeights
from experts.server.hosting.first_weights import FirstWeights
from experts.server.hosting.hosted_experts import HostedExperts
from experts.server.hosting.replica import HostedReplica
from experts.server.net.connection import Clients, ServerContext
from experts.server.net.handler import RequestHandler
from experts.server.net.listener import Listener
from experts.server.options import ServerOptions
from experts.server.parallel.leader import RankProcesses, shard_all
from experts.server.placement.placer import Placer
from experts.server.schedule.capacity import Demand, Load
from experts.server.schedule.queue import Room
from experts.server.schedule.worker import Worker
from experts.server.training.lifecycle import ServerTraining
from experts.server.training.optimizers import optimizer_maker
from experts.swarm.node.dht import p2p_addresses, place_of
from experts.swarm.node.moving import AddressWatch
from experts.swarm.records import Origin, ReplicaRecord, index_of, prefix_of
from experts.swarm.records.announce import Announcer
from experts.swarm.upstream import DHT
from experts.wire import frames
from experts.wire.messages import Version

logger = logging.getLogger(__name__)

_BACKWARD_GRACE_S = 2.0  # a draining server waits this long for backwards; later ones are replayed elsewhere
_JOIN_S = 2.0  # threads end at once unless a module is still computing
_LAST_WORD_S = 0.1  # for the reply to the call that killed the device, which keeps that call from the others
_EXIT_S = 1.5  # of the drain timeout, kept for ending the threads, the DHT and the interpreter


class Server(Closing):
    """Serves from construction until `close`.

    `make_experts` runs once the port and the device are known to be good. It returns the modules by name,
    and a description of their factory: the part of their identity that they cannot tell themselves.
    With `options.auto` they are candidates, each looked up whenever it is to be hosted. A reset runs it
    again, unless its modules are made `on_demand`.
    """

    def __init__(
        self,
        dht: DHT,
        make_experts: Callable[[], tuple[Mapping[str, nn.Module], str]],
        options: ServerOptions,
    ) -> None:
        self.options = options
        self._started, self._dht = time.time(), dht
        with ExitStack() as stack:
            last = stack.enter_context(ExitStack())
            self._listener = Listener(dht, options.port)
            stack.callback(self._listener.close, _JOIN_S)
            self.metrics = None
            if options.metrics_port is not None:
                from experts.server.metrics import MetricsPort  # uvicorn, which other servers do without

                self.metrics = MetricsPort(place_of(dht).ip, options.metrics_port)
                stack.callback(lambda: self.metrics.close() if self.metrics else None)
            cores.take_charge()
            self.device = choose_device(options.device)
            fitted = None if options.threads else cores.fit_threads()
            shared = max(1, torch.get_num_threads() // options.tensor_parallel)
            self._threads = options.threads or (shared if options.tensor_parallel > 1 else fitted)
            self._prepare_thread()
            make_optimizer = None if options.train == "frozen" else optimizer_maker(options)
            modules, factory = make_experts()
            self._sizes = _model_sizes(modules, options)
            self._ranks = None
            if (size := options.tensor_parallel) > 1:
                self._ranks = RankProcesses(modules, size, self.device, torch.get_num_threads())
                stack.callback(self._ranks.close)
                modules = shard_all(modules, factory, self._ranks)

            graphs = self.graphs = HeldGraphs(_or(options.graph_bytes, memory_bytes(self.device) // 4))
            sessions = self.sessions = Sessions(_or(options.cache_bytes, memory_bytes(self.device) // 4))
            worker = self._worker = Worker(self._prepare_thread, traits(self.device).thread_safe)
            stack.callback(worker.stop, _JOIN_S)
            hosted = self._hosted = HostedExperts(modules, factory, self.device, options, graphs, worker)
            self.replicas = hosted.replicas
            trials.warm_up()
            self._load, self._demand = Load(), Demand()
            hosted.measure()
            self._load.end_trials()

            self._announcer, clients = Announcer(dht, self.records), Clients(graphs, sessions)
            hosted.left_out.on_change = self._on_left_out
            self._placer = Placer(dht, options.id, hosted, self._announcer.nudge) if options.auto else None
            self._training = None
            if make_optimizer:
                hooks = graphs.drop_of, clients.__contains__, self._announcer.nudge
                lazy = modules if getattr(modules, "on_demand", False) else None
                first = FirstWeights(self.replicas, lambda: lazy or make_experts()[0])
                self._training = ServerTraining(
                    dht, options, self.replicas, make_optimizer, first, worker, *hooks
                )
                last.callback(self._save_last)
                stack.callback(self._training.close)
                self._training.start()
            hosted.rechecks.start()

            queue_bytes = _or(options.queue_bytes, HOST_MEMORY_BYTES // 8)
            self._room = Room(options.max_queue, queue_bytes, max(2 * queue_bytes, HOST_MEMORY_BYTES // 2))
            transfer = self._transfer = transfer_for(self.device)
            carried = CarriedWeights(_or(options.carried_bytes, memory_bytes(self.device) // 8), worker)
            handler = RequestHandler(hosted, graphs, sessions, carried, transfer, self._training, worker)
            context = ServerContext(
                options.id, hosted, graphs, sessions, clients, self._room, handler, worker, transfer
            )
            if self.metrics:
                self.metrics.show(context, self.device)
            self._listener.start(context)
            stack.callback(self._announcer.close)
            stack.callback(AddressWatch(dht, partial(self._move, context)).close)
            self._announcer.start()
            if self._training:
                self._training.await_admission()
            if self._placer:
                stack.callback(self._placer.close)
                self._placer.start()
            self._stack = stack.pop_all()

    def describe(self) -> str:
        """For its log: what an operator checks first."""
        replicas = list(self.replicas.values())
        dtypes = {
            str(weight.dtype).removeprefix("torch.")
            for replica in replicas
            for weight in replica.module.parameters()
            if weight.is_floating_point()
        }
        packings = {replica.origin.packing for replica in replicas} - {""}
        dtype = ",".join(sorted(dtypes | packings)) or "none"
        return (
            f"id={self.options.id} device={self.device} dtype={dtype} "
            f"experts={len(replicas)} threads={torch.get_num_threads()} "
            f"memory={memory_bytes(self.device) / 2**30:.1f}GiB"
        )

    def freeze_garbage_collection(self) -> None:
        """For a process that only serves. Searching thousands of experts for garbage slows each commit."""
        if not self.options.auto:  # whose experts come and go
            gc.collect()
            gc.freeze()

    def check(self) -> None:
        """Its owner calls this often. Raises ExpertsError if it can serve no more, and must be closed."""
        self.sessions.drop_idle()
        allocator.give_back()
        cores.tend()
        self._hosted.rechecks.tend()
        if self._ranks:
            with suppress(RankLost):
                self._ranks.send(None)
            if failure := self._ranks.failure:
                self._hosted.rechecks.fail(failure)
                self._ranks.abort()  # second, since what an aborted sum leaves must not be sent
        if fault := self._hosted.rechecks.failure:
            raise ExpertsError(f"the server has stopped, since {fault}")

    def close(self) -> None:
        """Withdraws, saves trained state, finishes the calls that it has taken, saves again, and stops.

        It plans to end within the drain timeout, but a stuck module or disk can hold it for longer.
        Raises ExpertsError, with everything stopped, if the last checkpoint cannot be saved.
        """
        with self._stack:
            start, timeout_s, training = time.monotonic(), self.options.drain_timeout_s, self._training
            self._hosted.closing = True
            if self._hosted.rechecks.failure:  # it must finish no call, and overwrite no checkpoint
                self._announcer.close()
                time.sleep(_LAST_WORD_S)
                return
            # On its own thread, so that a slow DHT does not hold up the save.
            withdrawal = threading.Thread(target=self._announcer.close, name="experts-withdraw", daemon=True)
            withdrawal.start()
            if training:
                training.save()
            save_s = time.monotonic() - start
            until = start + timeout_s - min(_EXIT_S, timeout_s / 2) - 1.5 * save_s  # room for one more
            if training and not self.options.checkpoint_dir:
                training.warn_of_loss(timeout_s / 2)
            withdrawal.join(max(0.0, until - time.monotonic()))
            if self._placer:
                self._placer.close()
            self._drain(until)
            if training and self._room.calls:  # stopping a busy worker may take all the time left
                training.save()

    def unsaved(self) -> list[str]:
        """The experts that have changed since their checkpoint. Any thread may ask."""
        return self._training.checkpoints.unsaved() if self._training else []

    def _save_last(self) -> None:
        if self._training and not self._hosted.rechecks.failure:
            self._training.checkpoints.save_last()

    def _on_left_out(self, uids: list[str]) -> None:
        self._announcer.nudge()
        self._hosted.rechecks.hurry(uids)

    def _move(self, context: ServerContext, place: Location) -> None:
        self._listener.move(place)
        rebound = place.ip != self._dht.place.ip
        self._dht.move(place)
        self._announcer.nudge()
        if rebound and (old := self.metrics):
            self.metrics = type(old)(place.ip, old.port)
            self.metrics.show(context, self.device)
            old.close()

    def _drain(self, until: float) -> None:
        quiet_at = time.monotonic() + _BACKWARD_GRACE_S
        while (now := time.monotonic()) < until:
            if self._room.calls:
                quiet_at = now + _BACKWARD_GRACE_S
            elif not self.graphs or now >= quiet_at:
                break
            time.sleep(0.01)

    def records(self) -> list[ReplicaRecord]:
        unlisted, replicas = self._hosted.unlisted, self.replicas.copy()
        hostname = socket.gethostname()
        p2p = p2p_addresses(self._dht)
        self._load.update(self._worker.busy_s())
        demand = self._demand.rates({uid: replica.rows for uid, replica in replicas.items()})
        memory, used = memory_bytes(self.device), used_bytes(self.device)
        return [
            ReplicaRecord(
                uid=uid,
                id=self.options.id,
                address=self._listener.address,
                hostname=hostname,
                p2p=p2p,
                metrics_port=self.metrics.port if self.metrics else 0,
                identity=replica.identity,
                protocol=frames.VERSION,
                started=self._started,
                train=self.options.train,
                device=self.device.type,
                capacity=replica.speed.forward.rows_per_s,
                unit="tokens" if replica.forward_cached else "rows",
                backward_capacity=replica.speed.backward.rows_per_s,
                fixed_s=replica.speed.forward.fixed_s,
                load=self._load.ratio,
                cpu_share=self._load.cpu_share,
                rowwise=replica.rowwise,
                batch_norm=replica.batch_norm,
                demand=demand.get(uid, 0.0),
                memory_bytes=memory,
                memory_used_bytes=used,
                **self._standing(replica),
                **self._origin_of(replica)._asdict(),
            )
            for uid, replica in replicas.items()
            if uid not in unlisted
        ]

    def _origin_of(self, replica: HostedReplica) -> Origin:
        size = replica.origin.model_size or self._sizes.get(prefix_of(replica.uid), 0)
        return replica.origin._replace(model_size=size)

    def _standing(self, replica: HostedReplica) -> dict[str, Any]:
        state, note = self._hosted.standing(replica)
        # A record has no negative version, which marks spoiled weights.
        version = {"version": tuple(max(replica.training.version, Version()))} if replica.training else {}
        return {"state": state, "note": note, **version}

    def _prepare_thread(self) -> None:
        if self._threads:
            torch.set_num_threads(self._threads)
        prepare_thread(self.device)


def _model_sizes(uids: Iterable[str], options: ServerOptions) -> dict[str, int]:
    """By prefix, for modules that do not know theirs. Without either option, they may be any part of it."""
    sizes: dict[str, int] = {}
    for uid in uids if options.model_size or options.auto else ():
        needed, prefix = (index_of(uid) or 0) + 1, prefix_of(uid)
        if options.model_size and needed > options.model_size:
            raise UsageError(f"--model-size is {options.model_size}, but {uid} needs at least {needed}")
        sizes[prefix] = options.model_size or max(needed, sizes.get(prefix, 0))
    return sizes


def _or(value: int | None, default: int) -> int:
    return default if value is None else value
