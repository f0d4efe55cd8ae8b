"""What each `sync` training request means on a server."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from experts.errors import ExpertsError, ReplicaFault
from experts.limits import CEILING_S
from experts.server.schedule.worker import Task, Worker
from experts.server.training.peers import PoolPeers
from experts.server.training.state import Sums, fingerprint, sign
from experts.server.training.sync.all_reduce import AllReduce, serve_pull
from experts.server.training.sync.replica import Claim, SyncReplica
from experts.wire import messages, orders
from experts.wire.frames import Frame, Header, Op
from experts.wire.messages import Version

OPS = frozenset({Op.STATUS, Op.SEAL, Op.REDUCE, Op.APPLY, Op.PULL, Op.STATE, Op.LOAD})

_LINK_SAMPLES = 3  # the best of a few rounds: one slow pull may be a busy peer

Orders = dict[str, tuple[SyncReplica, Header]]  # by uid


class Commits:
    def __init__(self, peers: PoolPeers, worker: Worker, wake_catch_up: Callable[[], None]) -> None:
        self._peers, self._worker, self._wake_catch_up = peers, worker, wake_catch_up
        self._byte_s: deque[float] = deque(maxlen=_LINK_SAMPLES)
        self._auditor: threading.Thread | None = None

    def plan(self, request: Frame, replicas: Mapping[str, SyncReplica]) -> Task:
        common, each = orders.read_request(request, len(replicas))
        asked = dict(zip(replicas, zip(replicas.values(), each, strict=True), strict=True))

        def run() -> Frame:
            try:
                obey(common, asked, request.header["client"])
                return orders.write_reply(request, self.carry_out(request.op, common, asked))
            except ExpertsError:
                raise
            except Exception as error:
                raise ReplicaFault(f"it cannot carry out {request.op.name}: {error!r:.300}") from None

        # The others wait for peers, which must not hold up the device.
        return Task(run, 0.0, on_device=request.op in (Op.SEAL, Op.APPLY, Op.LOAD))

    def carry_out(self, op: Op, common: Header, asked: Orders) -> list[Any]:
        """Each expert's answer. Call `obey` first."""
        handle = {
            Op.STATUS: self._status,
            Op.SEAL: self._seal,
            Op.REDUCE: self._reduce,
            Op.APPLY: self._apply,
            Op.PULL: self._pull,
            Op.STATE: self._state,
            Op.LOAD: self._load,
        }[op]
        return handle(common, asked)

    def _status(self, common: Header, asked: Orders) -> list[Any]:
        for replica, order in asked.values():
            if common.get("resign"):
                replica.resign(common["claim"])
            elif "current" in order:
                replica.direct(order)
        self._wake_catch_up()
        answers, started = [], time.monotonic()
        for replica, order in asked.values():
            # Copies run one after another, so their waits add up.
            replica.await_joined(min(order.get("wait_s", 0.0), started + CEILING_S - time.monotonic()))
            with replica.changed:  # the order must be that of the version
                answers.append(replica.status())
                if common.get("describe"):
                    answers[-1] |= {**replica.train_state.describe(), "order": replica.last_order}
        return answers

    def _seal(self, common: Header, asked: Orders) -> list[Any]:
        return [replica.seal(order) for replica, order in asked.values()]

    def _reduce(self, common: Header, asked: Orders) -> list[Any]:
        addresses = {
            key: (str(at[0]), int(at[1])) for _, order in asked.values() for key, at in order["members"]
        }

        def pull(peer: str, asks: dict[str, Header]) -> dict[str, Sums]:
            return self._peers.ask((peer, addresses[peer]), Op.PULL, asks)[0]

        reduction = AllReduce(self._peers.own_id, asked, pull)
        try:
            reduction.scatter()
            answers = reduction.gather()
        except BaseException:
            reduction.abort()
            raise
        if reduction.byte_s:
            self._byte_s.append(reduction.byte_s)
        byte_s = min(self._byte_s) if len(self._byte_s) > 1 else 0.0  # the first may have paid for dialling
        for uid, (replica, _) in asked.items():
            replica.link_s = byte_s * replica.train_state.gradient_bytes
            answers[uid]["link_s"] = replica.link_s
        return [answers[uid] for uid in asked]

    def _pull(self, common: Header, asked: Orders) -> list[Any]:
        return [serve_pull(replica, ask) for replica, ask in asked.values()]

    def _apply(self, common: Header, asked: Orders) -> list[Any]:
        answers = []
        for uid, (replica, order) in asked.items():
            version, settings = Version.read(order["next"]), order.get("order") or common["order"]
            try:
                answers.append({"applied": replica.apply(version, settings)})
            except Exception as error:
                raise messages.blame_module(f"the optimizer of {uid}", error) from None
        if common.get("audit") and not (self._auditor and self._auditor.is_alive()):
            audited = [replica for replica, _ in asked.values()]
            self._auditor = threading.Thread(target=_audit, args=[audited], name="experts-audit", daemon=True)
            self._auditor.start()
        return answers

    def _state(self, common: Header, asked: Orders) -> list[Any]:
        def read(replica: SyncReplica, ask: Header) -> dict[str, Any]:
            replica.check_call(Version.read(ask["floor"]), None)
            if ask["weights"] and ask["moments"]:
                return {**replica.snapshot(), "led": replica.led}
            train_state = replica.train_state
            state = (
                {"weights": train_state.weights()} if ask["weights"] else {"moments": train_state.moments()}
            )
            return {
                **state,
                "version": replica.version,
                "checksum": None if ask["weights"] else train_state.checksum(),
            }

        states = self._worker.call(lambda: [read(*pair) for pair in asked.values()])
        return [
            sign(state) if ask.get("sign") else state
            for state, (_, ask) in zip(states, asked.values(), strict=True)
        ]

    def _load(self, common: Header, asked: Orders) -> list[Any]:
        """Replaces the weights, the moments or both, on top of the version that the trainer names."""
        answers = []
        for uid, (replica, order) in asked.items():
            fits = replica.version == Version.read(order["current"])
            loaded = fits and replica.begin(Version.read(order["next"]))
            if loaded and not (order["may_keep"] and _has_weights(replica, order["weights"])):
                try:
                    replica.restore({**order, "version": order["next"]})
                except ValueError as error:
                    raise messages.blame_module(f"loading into {uid}", error) from None
            answers.append(
                {
                    "loaded": loaded,
                    "version": replica.version,
                    "checksum": replica.train_state.checksum(),
                }
            )
        return answers


def obey(common: Header, asked: Orders, client: str) -> None:
    """Raises TrainerConflict if the request claims these experts for a trainer that may not have them."""
    if "claim" in common:
        common["claim"] = Claim(int(common["claim"][0]), str(common["claim"][1]), client)
        for replica, _ in asked.values():
            replica.obey(common["claim"])


def _has_weights(replica: SyncReplica, weights: Mapping[str, Any] | None) -> bool:
    own = replica.train_state.module.state_dict()
    return weights is not None and fingerprint([weights.get(key) for key in own]) == fingerprint(dict(own))


def _audit(replicas: list[SyncReplica]) -> None:
    for replica in replicas:
        version = replica.version
        checksum = replica.train_state.checksum()
        with replica.changed:  # a step holds this until it has renamed the weights
            if replica.version == version:
                replica.audit = (version, checksum)
