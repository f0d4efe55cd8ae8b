"""Waiting until pools can be called."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from experts.client.pool import Pool
from experts.errors import ExpertsError, NoReplicaError, few
from experts.swarm.upstream import DHT
from experts.wire.frames import Op
from experts.wire.link import Link
from experts.wire.messages import field

_LOOK_S = 0.5  # between looks, and between lookups
_ANSWER_S = 3.0  # for a ping, which waits for no computation
_MAX_PINGS = 64  # at once


def await_pools(dht: DHT, uids: Sequence[str], replicas: int, deadline: float) -> None:
    """Returns once each pool has `replicas` that answer, and that a new client would use.

    It looks at least once. Past `deadline`, by time.monotonic(), it raises NoReplicaError naming the rest.
    """
    pools = [Pool(dht, uid, _LOOK_S, backward_factor=1.0) for uid in uids]
    try:
        for pool in pools:
            pool.await_alive()
        while missing := _missing(pools, replicas):
            if (left_s := deadline - time.monotonic()) <= 0:
                raise NoReplicaError(f"gave up waiting: {few(missing, '; ')}")
            time.sleep(min(_LOOK_S, left_s))
    finally:
        for pool in pools:
            pool.close()


def _missing(pools: Sequence[Pool], wanted: int) -> list[str]:
    # A record outlives a killed server by seconds, and says nothing of a firewall.
    members = {pool: pool.members() for pool in pools}
    links = list({replica.link for replicas in members.values() for replica in replicas})
    with ThreadPoolExecutor(_MAX_PINGS, "experts-ping") as threads:
        answers = dict(zip(links, threads.map(_hosted_by, links), strict=True))
    missing = []
    for pool, replicas in members.items():
        faults, ready = pool.left_out(), 0
        for replica in replicas:
            hosted, fault = answers[replica.link]
            if pool.uid in hosted:
                ready += 1
            else:
                faults[replica.id] = fault
        if ready < wanted:
            why = f" ({few([f'{key}: {fault}' for key, fault in faults.items()])})" if faults else ""
            missing.append(f"{pool.uid} has {ready} of {wanted} replicas{why}")
    return missing


def _hosted_by(link: Link) -> tuple[set[str], str]:
    """The experts that a server goes on hosting, and what to say of any other."""
    try:
        reply = link.request(Op.PING, {"hosted": True}, (), time.monotonic() + _ANSWER_S)
        return set(field(reply.header, "keeping", dict)), "it is leaving"
    except ExpertsError as error:
        return set(), str(error)
