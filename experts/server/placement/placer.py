"""`--auto`: looks at the swarm, asks the planner, and carries out its move, round after round."""

import logging
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection

from balancer import placement
from balancer.placement import Verdict, verdict
from balancer.placement.load import Host, Move, Target, smooth, speeds_and_costs, steady
from experts.errors import SwarmError, few
from experts.server.hosting.hosted_experts import HostedExperts
from experts.server.placement.neighbours import ASK_S, LOOKUP_S, Neighbours
from experts.swarm.dial.hosting import placing
from experts.swarm.records import prefix_of
from experts.swarm.records.discover import MAX_PERIOD_S
from experts.swarm.upstream import DHT

logger = logging.getLogger(__name__)

ROUND_S = 2.0  # on average: records bring no news sooner
_GRACE_S = MAX_PERIOD_S + 0.5  # an unlisted replica serves on until clients have looked again
_TIE_S = 0.2  # for the loser of a tie to take its mark back
_SHUN_S = 60.0  # before another try at an expert that could not be loaded


class Placer:
    """Hosts a first choice on construction, and raises if that fails. `publish` must not block."""

    def __init__(self, dht: DHT, me: str, hosted: HostedExperts, publish: Callable[[], None]) -> None:
        self._me, self._hosted, self._publish = me, hosted, publish
        self._neighbours = Neighbours(dht, me, {prefix_of(uid) for uid in hosted.sizes()}, hosted.origin)
        self._demand: dict[str, float] = {}
        self._speeds: dict[str, float] = {}
        self._target: Target = {}  # while it leads
        self._rng = random.Random()  # not the global generator, which factories seed
        self._shunned_until: dict[str, float] = {}
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="experts-placer", daemon=True)
        try:
            self._neighbours.refresh()
        except SwarmError as error:
            logger.warning("choosing experts without knowing what others host: %s", error)
        while not hosted.replicas:  # each miss corrects a size, and one candidate is known to fit
            for uid in self._plan().add:
                hosted.load(uid)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join(LOOKUP_S + ASK_S)
        if not self._thread.is_alive():
            self._neighbours.known.clear()

    def _run(self) -> None:
        failing = False
        while not self._stopped.wait(ROUND_S * self._rng.uniform(0.5, 1.5)):
            try:
                self._neighbours.refresh()
                move = self._plan()
                self._add(move.add, self._drop(move.drop))
                failing = False
            except Exception as error:  # one bad round must not end placement
                if not failing and not self._stopped.is_set():
                    logger.warning("could not review which experts to host, and will keep trying: %s", error)
                failing = True

    def _plan(self) -> Move:
        me, known = self._me, self._neighbours.known
        hosts, wanted = self._survey()
        targets = {key: one.answer.target for key, one in known.items() if one.answer and key in hosts}
        leader = placement.leader(me, targets)
        self._target = placement.aim(me, hosts, wanted, self._target, self._rng) if leader == me else {}
        self._hosted.placing = placing(dict(hosts[me].sizes), hosts[me].budget, self._target)
        return placement.plan(me, hosts, wanted, targets.get(leader, self._target))

    def _survey(self) -> tuple[dict[str, Host], dict[str, float]]:
        """The live servers, and each expert's demand on the scale of their speeds."""
        replicas, now = self._hosted.replicas, time.monotonic()
        sizes = {uid: n for uid, n in self._hosted.sizes().items() if self._shunned_until.get(uid, 0) <= now}
        hosts = {self._me: Host(0.0, frozenset(replicas), sizes, self._hosted.budget_bytes)}
        records = list(self._neighbours.own.values())
        for key, neighbour in self._neighbours.known.items():
            if (answer := neighbour.answer) and (answer.keeping or answer.leaving):
                kept = answer.keeping
                same = {uid for uid in kept if uid not in replicas or replicas[uid].identity == kept[uid]}
                # One that holds other weights under our names cannot stand in for us, so it is not moved.
                sizes = answer.sizes if len(same) == len(kept) else {}
                hosts[key] = Host(0.0, frozenset(same), sizes, answer.budget)
                records += neighbour.records.values()
        latest: Counter[str] = Counter()
        for record in records:
            latest.update({record.uid: record.demand})
        capacities = {(record.id, record.uid): record.capacity for record in records if record.capacity}
        speeds, costs = speeds_and_costs(capacities, hosts)
        self._demand = smooth(self._demand, latest)
        # A server with no capacity yet has only a guessed speed, which must not linger in the average.
        self._speeds = steady(self._speeds, {key: speeds[key] for key, _ in capacities})
        speeds |= self._speeds
        return (
            {key: host._replace(speed=speeds[key]) for key, host in hosts.items()},
            {uid: rate * costs.get(uid, 1.0) for uid, rate in self._demand.items()},
        )

    def _drop(self, uids: Collection[str]) -> list[str]:
        """Drops those that another server vouches for, and returns them."""
        if not uids:
            return []
        try:
            if going := self._negotiate(uids):
                self._hosted.unlisted = frozenset(going)
                self._publish()
                if self._stopped.wait(_GRACE_S):
                    return []
                # The server that vouched may have died since.
                going = self._negotiate(going, committed=True)
                self._hosted.unload(going)
            return going
        finally:
            self._hosted.leaving = self._hosted.unlisted = frozenset()
            self._publish()

    def _negotiate(self, uids: Collection[str], committed: bool = False) -> list[str]:
        """Leaves those that may go marked as leaving."""
        going: list[str] = []
        self._hosted.leaving = frozenset(uids)
        for last in (False, True):
            answers, tied = self._neighbours.ask(), []
            for uid in uids:
                ours = self._hosted.replicas[uid].identity
                # One that is not listed yet is of no use to clients.
                listed = {
                    key: one for key, one in answers.items() if uid in self._neighbours.known[key].records
                }
                keeping = [key for key, answer in listed.items() if answer.keeping.get(uid) == ours]
                leaving = [key for key, answer in listed.items() if answer.leaving.get(uid) == ours]
                found = verdict(self._me, keeping, () if committed else leaving)
                if found is Verdict.GO:
                    going.append(uid)
                elif found is Verdict.ASK_AGAIN and not last:
                    tied.append(uid)
            self._hosted.leaving, uids = frozenset(going + tied), tied
            if not tied or self._stopped.wait(_TIE_S):
                break
        return going

    def _add(self, uids: Collection[str], dropped: Collection[str]) -> None:
        added = []
        for uid in uids:
            if self._stopped.is_set():
                return
            try:
                if self._hosted.load(uid):
                    added.append(uid)
                    self._publish()
            except Exception as error:  # the experts that it has are still worth serving
                self._shunned_until[uid] = time.monotonic() + _SHUN_S
                logger.warning("could not load %s: %s", uid, error)
        if added or dropped:
            logger.info("took %s and dropped %s", few(added) or "none", few(list(dropped)) or "none")
