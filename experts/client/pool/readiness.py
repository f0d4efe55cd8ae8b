"""Waiting until pools can be called."""

import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain

from experts.client.pool.choice import ModelChoice, served_models
from experts.client.pool.pool import Pool
from experts.errors import NoReplicaError, SwarmError, few
from experts.swarm.dial.hosting import ask_hosted
from experts.swarm.records.discover import Directory
from experts.swarm.upstream import DHT

_LOOK_S = 0.5  # between looks, and between lookups
_ANSWER_S = 3.0  # for a ping, which waits for no computation


def await_pools(
    dht: DHT, uids: Sequence[str], replicas: int, deadline: float, choice: ModelChoice | None = None
) -> None:
    """Returns once each pool has `replicas` that answer, and that a new client would use.

    It looks at least once. Past `deadline`, by time.monotonic(), it raises NoReplicaError naming the rest.
    """
    pools = [Pool(dht, uid, _LOOK_S, backward_factor=1.0) for uid in uids]
    try:
        for pool in pools:
            if choice and pool.uid in choice.uids:
                pool.membership.require(choice)
        for pool in pools:
            pool.membership.await_alive()
        while missing := _missing(pools, replicas):
            if (left_s := deadline - time.monotonic()) <= 0:
                raise NoReplicaError(f"gave up waiting: {few(missing, '; ')}{_models(dht) if choice else ''}")
            time.sleep(min(_LOOK_S, left_s))
            if choice:  # a new client would choose anew
                choice.choose(Directory.of(dht).listed(), anew=True)
                for pool in pools:
                    if pool.uid in choice.uids:
                        pool.membership.require(choice)
    finally:
        for pool in pools:
            pool.close()


def _models(dht: DHT) -> str:
    with suppress(SwarmError):
        return "." + served_models(chain(*Directory.of(dht).pools(_ANSWER_S).values()))
    return ""


def _missing(pools: Sequence[Pool], wanted: int) -> list[str]:
    members = {pool: list(pool.membership.members.values()) for pool in pools}
    answers, silent = ask_hosted([replica.link for own in members.values() for replica in own], _ANSWER_S)
    missing = []
    for pool, replicas in members.items():
        faults, ready = pool.membership.left_out(), 0
        for replica in replicas:
            if replica.id in answers and pool.uid in answers[replica.id].keeping:
                ready += 1
            else:
                faults[replica.id] = silent.get(replica.id, "it is leaving")
        if ready < wanted:
            why = f" ({few([f'{key}: {fault}' for key, fault in faults.items()])})" if faults else ""
            missing.append(f"{pool.uid} has {ready} of {wanted} replicas{why}")
    return missing
