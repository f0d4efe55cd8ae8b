"""What each `sync` training request means on a server."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from experts.errors import ExpertsError, ReplicaFault, UsageError, one_line
from experts.limits import CEILING_S
from experts.server.hosting.first_weights import FirstWeights, ReadFirst
from experts.server.schedule.queue import Task
from experts.server.schedule.worker import Worker
from experts.server.training.peers import PoolPeers
from experts.server.training.saving import Checkpoints
from experts.server.training.state import SPOILED, Sums, copy_to_host, fingerprint, sign
from experts.server.training.sync.all_reduce import AllReduce, Commands, serve_pull
from experts.server.training.sync.drift import drift_digest
from experts.server.training.sync.replica import Claim, Lease, SyncReplica
from experts.wire import messages
from experts.wire.frames import Frame, Header, Op
from experts.wire.manifest import as_of, read_plans
from experts.wire.messages import Version
from experts.wire.orders import read_request, write_reply

logger = logging.getLogger(__name__)

OPS = frozenset({Op.STATUS, Op.SEAL, Op.REDUCE, Op.APPLY, Op.PULL, Op.STATE, Op.LOAD, Op.SAVE})

_LINK_SAMPLES = 3  # the best of a few rounds: one slow pull may be a busy peer
_ON_DEVICE = (Op.SEAL, Op.APPLY, Op.LOAD)  # the others wait for peers, which must not hold up the device
_FIRST_S, _FIRST_BYTE_S = 2.0, 1e-8  # expected until measured: more than a slow host needs
_MAX_SURPRISE = 8.0  # or after one hang had ended, the next would be waited for as long
_EXPERT_BYTES = 200_000  # stepping these takes as long as stepping an expert with none


class Commits:
    def __init__(
        self,
        peers: PoolPeers,
        worker: Worker,
        checkpoints: Checkpoints,
        first: FirstWeights,
        wake_catch_up: Callable[[], None],
    ) -> None:
        self._peers, self._worker, self._wake_catch_up = peers, worker, wake_catch_up
        self._checkpoints, self._first = checkpoints, first
        self._byte_s: deque[float] = deque(maxlen=_LINK_SAMPLES)
        self._op_byte_s: dict[Op, float] = {}  # the last time; a turn that takes far longer counts as stuck
        self._leases: WeakValueDictionary[Claim, Lease] = WeakValueDictionary()
        self._lock = threading.Lock()

    def plan(self, request: Frame, replicas: Mapping[str, SyncReplica]) -> Task:
        common, each = read_request(request, len(replicas))
        asked = dict(zip(replicas, zip(replicas.values(), each, strict=True), strict=True))
        nbytes = max(1, sum(_EXPERT_BYTES + one.train_state.gradient_bytes for one in replicas.values()))
        first_byte_s = _FIRST_BYTE_S + _FIRST_S / nbytes
        byte_s = self._op_byte_s.get(request.op, first_byte_s)
        most_byte_s = max(first_byte_s, _MAX_SURPRISE * byte_s)

        def run() -> Frame:
            try:
                started = time.monotonic()
                self.accept_claims(common, asked, request.header["client"])
                reply = write_reply(request, self.carry_out(request.op, common, asked))
                self._op_byte_s[request.op] = min((time.monotonic() - started) / nbytes, most_byte_s)
                return reply
            except ExpertsError:
                raise
            except Exception as error:
                raise ReplicaFault(f"it cannot carry out {request.op.name}: {error!r:.300}") from None

        return Task(run, byte_s * nbytes, on_device=request.op in _ON_DEVICE)

    def accept_claims(self, common: Header, asked: Commands, client: str) -> None:
        """Raises TrainerConflict if the request claims these experts for a trainer that may not have them."""
        if "claim" in common:
            claim = common["claim"] = Claim(int(common["claim"][0]), str(common["claim"][1]), client)
            with self._lock:
                lease = self._leases.setdefault(claim, Lease(claim))
            for replica, _ in asked.values():
                replica.accept_claim(lease)

    def carry_out(self, op: Op, common: Header, asked: Commands) -> list[Any]:
        """Each expert's answer. Call `accept_claims` first."""
        match op:
            case Op.STATUS:
                return self._status(common, asked)
            case Op.SEAL:
                return [replica.seal(command) for replica, command in asked.values()]
            case Op.REDUCE:
                return self._reduce(asked)
            case Op.PULL:
                return [serve_pull(replica, command) for replica, command in asked.values()]
            case Op.APPLY:
                return self._apply(common, asked)
            case Op.SAVE:
                return self._save(common, asked)
            case Op.STATE:
                states = self._worker.call(lambda: self._read_states(asked))
                pairs = zip(states, asked.values(), strict=True)
                return [sign(state) if command.get("sign") else state for state, (_, command) in pairs]
        read_first = self._first.reader()
        return [self._load(uid, *pair, common.get("order"), read_first) for uid, pair in asked.items()]

    def _read_states(self, asked: Commands) -> list[dict[str, Any]]:
        return [
            self._read_first(uid) if command.get("first") else _read_state(replica, command)
            for uid, (replica, command) in asked.items()
        ]

    def _read_first(self, uid: str) -> dict[str, Any]:
        try:
            return {"weights": copy_to_host(self._first.reader()(uid))}
        except UsageError as error:
            raise messages.blame_module(f"resetting {uid}", error) from None

    def _save(self, common: Header, asked: Commands) -> list[Any]:
        """Begins the save point that it names, or else tells of those that there are."""
        if point := common.get("point"):
            self._checkpoints.begin_point(Version.read(point), {uid: one for uid, (_, one) in asked.items()})
            return [{} for _ in asked]
        told = [(replica, self._checkpoints.describe(uid)) for uid, (replica, _) in asked.items()]
        return [saved and {**saved, "restarted": replica.restarted} for replica, saved in told]

    def _load(
        self, uid: str, replica: SyncReplica, command: Header, order: Header | None, read_first: ReadFirst
    ) -> dict[str, Any]:
        """Replaces the weights, the moments or both, on top of the version that the trainer names."""
        fits, version = replica.version == Version.read(command["current"]), Version.read(command["next"])
        point = command.get("point")
        state = self._checkpoints.read_point(uid, Version.read(point)) if point else command
        if fits and command.get("first") and not replica.version.is_first:
            try:
                state = {**command, "weights": read_first(uid)}
            except UsageError as error:  # another replica may be able to, and this one then copies from it
                return {"loaded": False, "cannot": str(error)}
        loaded = fits and state is not None and replica.begin(version)
        if loaded and command["may_keep"] and _has_weights(replica, command["weights"]):
            state, version = {"weights": None, "moments": None}, version._replace(step=replica.version.step)
        if state and loaded:
            try:
                replica.restore({**state, "version": version, "order": order})
            except ValueError as error:
                raise messages.blame_module(f"loading into {uid}", error) from None
            if not point and (state["weights"] is not None or state["moments"] is not None):
                replica.restarted = False
                self._checkpoints.drop_points(uid)
        return {"loaded": loaded, "version": replica.version, "checksum": replica.train_state.checksum()}

    def _status(self, common: Header, asked: Commands) -> list[Any]:
        for replica, command in asked.values():
            if common.get("resign"):
                replica.resign(common["claim"])
            elif "current" in command:
                replica.hear_pool_state(command)
        if any(command for _, command in asked.values()):  # not for a mere renewal
            self._wake_catch_up()
        _await_copies(asked)
        answers = []
        for replica, _ in asked.values():
            with replica.changed:  # the last APPLY must be that of the version
                answers.append(replica.status())
                if common.get("describe"):
                    answers[-1] |= replica.train_state.describe()
                    if replica.heard > replica.version:
                        answers[-1]["heard"] = replica.heard
                if common.get("orders"):
                    answers[-1]["order"] = replica.order
        return answers

    def _reduce(self, asked: Commands) -> list[Any]:
        addresses = {
            key: (str(at[0]), int(at[1])) for _, command in asked.values() for key, at in command["members"]
        }

        def pull(peer: str, asks: dict[str, Header]) -> dict[str, Sums]:
            return self._peers.ask((peer, addresses[peer]), Op.PULL, asks, patient=False)[0]

        all_reduce = AllReduce(self._peers.own_id, asked, pull)
        try:
            all_reduce.scatter()
            answers = all_reduce.gather()
        except BaseException:
            all_reduce.abort()
            raise
        if all_reduce.byte_s:
            self._byte_s.append(all_reduce.byte_s)
        byte_s = min(self._byte_s) if len(self._byte_s) > 1 else 0.0  # the first may have paid for dialling
        for uid, (replica, _) in asked.items():
            replica.link_s = byte_s * replica.train_state.gradient_bytes
            answers[uid]["link_s"] = replica.link_s
        return [answers[uid] for uid in asked]

    def _apply(self, common: Header, asked: Commands) -> list[Any]:
        answers: list[Header] = []
        plans = read_plans(common["order"])
        for uid, (replica, command) in asked.items():
            version = Version.read(command["next"])
            try:
                answers.append({"applied": replica.apply(version, common["order"], plans[uid])})
            except Exception as error:
                if replica.version != SPOILED:
                    raise messages.blame_module(f"the optimizer of {uid}", error) from None
                cause = f"{type(error).__name__}: {one_line(error):.300}"
                logger.error("the step of %s failed midway (%s), so its state is given up", uid, cause)
                answers.append({"applied": False, "spoiled": cause})
        for replica, _ in asked.values() if common.get("audit") else ():
            _audit(replica)
        return answers


def _await_copies(asked: Commands) -> None:
    """Copies run one after another, so it waits for as long as they keep ending."""
    joining = [(replica, command["wait_s"]) for replica, command in asked.values() if command.get("wait_s")]
    deadline = time.monotonic() + CEILING_S
    while joining and time.monotonic() < deadline:
        joining[-1][0].await_joined(min(joining[-1][1], CEILING_S))  # or the scan would follow each copy
        left = [one for one in joining if one[0].standing()[0] == "joining"]
        joining = left if len(left) < len(joining) else []


def _read_state(replica: SyncReplica, command: Header) -> dict[str, Any]:
    replica.check_call(Version.read(command["floor"]), None)
    if wanted := command.get("gradient"):
        return {"gradient": replica.gradient(*wanted)}
    if command["weights"] and command["moments"]:
        whole = {**replica.snapshot(), "has_trainer": replica.has_trainer}
        is_news = as_of(whole["order"]) > Version.read(command.get("order_as_of", Version()))
        return whole if is_news else {**whole, "order": None}
    state = replica.train_state
    if command["weights"]:
        return {"version": replica.version, "weights": state.weights(command.get("keys"))}
    if name := command.get("outline"):
        return {"outline": state.outline(name)}
    if names := command.get("keys"):
        return {"moments": state.moments(names)}
    return {"version": replica.version, "moments": state.moments(), "checksum": state.checksum()}


def _has_weights(replica: SyncReplica, weights: Mapping[str, Any] | None) -> bool:
    own = replica.train_state.module.state_dict()
    return weights is not None and fingerprint([weights.get(key) for key in own]) == fingerprint(dict(own))


def _audit(replica: SyncReplica) -> None:
    weights = messages.flatten(dict(replica.train_state.module.state_dict()))[1]
    with suppress(MemoryError, RuntimeError):  # the step stands, and the next audit may find room
        replica.audit = (replica.version, drift_digest(weights))
