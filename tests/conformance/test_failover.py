"""A server is killed, frozen or hung at each stage of every kind of call, and no number changes.

Servers are slow to start, so one fault hits all the calls at once. Until they have all reached their
stage, the victim is the only server of its blocks, so none of them can avoid it. The servers that outlive
one fault take part in the next.
"""

import math
import os
import signal
from concurrent.futures import wait
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch

from balancer.calls.retry import Budget
from balancer.calls.split import Lane
from experts import ExpertsError, NoReplicaError, local_swarm
from tests.conformance.blocks import Block, Noisy, Script
from tests.conformance.kinds import (
    CHAIN,
    EXPERT,
    EXPOSED,
    PATIENCE_S,
    SESSION,
    SPLIT,
    Expert,
    Split,
    attempt,
    await_servers,
    in_thread,
)
from tests.helpers import eventually, start

pytestmark = pytest.mark.timeout(4 * PATIENCE_S)

# The second pass is a backward or a session's later step. Its recovery is a replay or a cache's rebuild.
BEFORE, FIRST, BETWEEN, SECOND, RECOVERY = "before", "first pass", "between", "second pass", "recovery"


class Case(NamedTuple):
    kind: Expert
    side: int
    stage: str
    block: type = Block
    autocast: bool = False
    max_crashes: int = 3

    def __str__(self):
        extras = (
            ["later span"] * self.side + ["dropout"] * (self.block is Noisy) + ["autocast"] * self.autocast
        )
        return "-".join([self.kind.name, self.stage, *extras])

    @property
    def client(self):
        return self.kind, self.side, self.block, self.max_crashes

    @property
    def draws_at_the_end(self):
        return self.block is Noisy and (self.stage == BEFORE or self.kind is SESSION)


def cases_of(kind, side):
    # Calls that wait together cannot all have the caller's stream, and one that draws is not split.
    # A session that has drawn cannot be rebuilt.
    early = Block if isinstance(kind, Split) else Noisy
    late = Block if kind is SESSION else early
    return [
        *(Case(kind, side, stage) for stage in (BEFORE, BETWEEN, SECOND)),
        Case(kind, side, BEFORE, early, autocast=True),
        Case(kind, side, FIRST, autocast=True),
        *(Case(kind, side, stage, late, autocast=True) for stage in (BETWEEN, SECOND, RECOVERY)),
    ]


# A split could steer round one stuck server, so it also loses both: its second side is the victim's twin.
DOOMED_SPLIT = Split("doomed-split")
LAYOUTS = [*EXPOSED, (DOOMED_SPLIT, 0)]
CASES = [case for kind, side in LAYOUTS for case in cases_of(kind, side)]
CASES = [case for case in CASES if case.kind is not SPLIT or case.stage in (BEFORE, BETWEEN, SECOND)]
UNREPEATABLE = [Case(SESSION, side, BETWEEN, Noisy) for side in (0, 1)]
# One call in each fault does have the stream while it waits. The kill is last, since it leaves the fewest.
DRAWING = {
    "hung": Case(CHAIN, 0, FIRST, Noisy),
    "frozen": Case(EXPERT, 0, FIRST, Noisy),
    "killed": Case(CHAIN, 1, FIRST, Noisy),
}
LETHAL = [Case(kind, side, FIRST, max_crashes=1) for kind, side in LAYOUTS if kind is not SPLIT]


def hosted(script, choose, layouts=LAYOUTS):
    """`choose(kind, side)` gives the indices of a kind's blocks."""
    found = {}
    for kind, side in layouts:
        for block in (Block, Noisy):
            found |= kind.hosted(script, block, choose(kind, side), f"-{side}")
    return found


class Fleet:
    def __init__(self, swarm, script):
        self.swarm, self.script, self.roles = swarm, script, {}

    def only(self, **roles):
        """Leaves one running server for each role, and no other. A role's value is what it hosts."""
        for server in self.swarm.servers:
            if server not in self.roles.values():
                server.stop()
            elif server.alive:
                os.kill(server.pid, signal.SIGCONT)
        vacant = [role for role in roles if role not in self.roles or not self.roles[role].alive]
        self.roles |= zip(vacant, start(self.swarm, *map(roles.get, vacant)), strict=True)
        return [self.roles[role] for role in roles]


class Disaster:
    """Brings each case to its stage, strikes, and keeps how each ended and what it should have given."""

    def __init__(self, fleet, cases):
        self.fleet, self.swarm, self.script, self.cases = fleet, fleet.swarm, fleet.script, cases
        self.clients, self.calls, self.ends, self.expected = {}, {}, {}, {}
        self.escaped = set()  # calls that ended before the fault, or only once the hang was over

    def strike(self, fault):
        swarm, script = self.swarm, self.script
        exposed = hosted(script, lambda kind, side: kind.sides[side])
        others, twins = (
            hosted(script, lambda kind, side: kind.sides[1 - side], own) for own in (EXPOSED, LAYOUTS[-1:])
        )
        # Each heir has one of the victim's blocks, so a span is rerouted onto other boundaries.
        # They are made now, since that seeds the generator which a call in a thread will borrow.
        shares = [hosted(script, lambda kind, side, at=at: kind.sides[side][at : at + 1]) for at in (0, 1)]
        forerunner, _, twin = self.fleet.only(exposed=exposed, others=others, twins=twins)
        self._begin(RECOVERY)
        forerunner.kill()
        victim, _, _ = self.fleet.only(exposed=exposed, others=others, twins=twins)
        await_servers(self.clients.values(), {victim: exposed})
        self._begin(BEFORE, FIRST, BETWEEN, SECOND)
        with script.order("hang", victim.pid), script.order("hang", twin.pid):
            self._finish(FIRST, SECOND, RECOVERY)
            await_servers(self.clients.values(), dict(zip(start(swarm, *shares), shares, strict=True)))
            if fault:
                self.escaped = {case for case, end in self.ends.items() if end.done()}
                for server in (victim, twin):
                    os.kill(server.pid, fault)
            self._finish(BEFORE, BETWEEN)
            wait(self.ends.values(), PATIENCE_S)
            self.escaped |= {case for case, end in self.ends.items() if not end.done()}

    def _begin(self, *stages):
        for case in [case for case in self.cases if case.stage in stages]:
            kind = case.kind
            if case.client not in self.clients:
                options = {"max_crashes": case.max_crashes, "wait_timeout": PATIENCE_S}
                self.clients[case.client] = kind.remote(self.swarm, case.block, f"-{case.side}", **options)
                kind.run(self.clients[case.client])
            remote = self.clients[case.client]
            torch.manual_seed(1)
            self.expected[case] = kind.run(kind.reference(remote, case.block), autocast=case.autocast)
            call = eventually(partial(self._first_pass, case, remote), PATIENCE_S)
            self.calls[case] = (call, torch.get_rng_state())

    def _first_pass(self, case, remote):
        """The call, as far as its stage. None for a split that the balancer kept whole."""
        torch.manual_seed(1)
        call = case.kind.passes(remote, autocast=case.autocast)
        if case.stage in (BEFORE, FIRST):
            return call
        # The backwards that earlier cases owe can make the victim look too busy for a part.
        alike = patch("balancer.calls.choose.lane", return_value=Lane(start_s=0.0, row_s=1.0, price_s=0.0))
        with self.script.watch() as passes, alike if isinstance(case.kind, Split) else nullcontext():
            next(call)
        return None if isinstance(case.kind, Split) and len({one.pid for one in passes}) < 2 else call

    def _finish(self, *stages):
        cases = [case for case in self.cases if case.stage in stages]
        for case in sorted(cases, key=lambda case: case.draws_at_the_end):
            call, stream = self.calls[case]
            if case.draws_at_the_end:
                wait([end for other, end in self.ends.items() if other in DRAWING.values()], PATIENCE_S)
            if case.draws_at_the_end or case in DRAWING.values():
                torch.set_rng_state(stream)
            self.ends[case] = (attempt if case.draws_at_the_end else in_thread)(list, call)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with local_swarm({}, replicas=0, rowwise=True) as swarm:
        yield Fleet(swarm, Script(tmp_path_factory.mktemp("script")))


def disaster(fleet, fault, cases):
    # Calls are brought to their stage by a hang, which they must not get past before the signal comes.
    patient = patch.object(Budget, "overdue_after_s", lambda *_: math.inf) if fault else nullcontext()
    with patient:
        struck = Disaster(fleet, cases)
        try:
            struck.strike(fault)
        finally:
            for client in struck.clients.values():
                client.close()
    return struck


@pytest.fixture(scope="module")
def killed(fleet):
    return disaster(fleet, signal.SIGKILL, [*CASES, DRAWING["killed"], *LETHAL, *UNREPEATABLE])


@pytest.fixture(scope="module")
def frozen(fleet):
    return disaster(fleet, signal.SIGSTOP, [*CASES, DRAWING["frozen"]])


@pytest.fixture(scope="module")
def hung(fleet):
    return disaster(fleet, None, [*CASES, DRAWING["hung"]])


@pytest.mark.parametrize(
    ("fault", "case"), [(fault, case) for fault in DRAWING for case in [*CASES, DRAWING[fault]]], ids=str
)
def test_losing_a_server_changes_no_number(request, fault, case):
    struck = request.getfixturevalue(fault)
    case.kind.check(struck.ends[case].result(0)[-1], struck.expected[case], case.autocast)
    # A plain split has a spare all along, and leaves a hung victim early if one heartbeat is late.
    assert case not in struck.escaped or (case.kind is SPLIT and case.stage == SECOND and fault != "hung")


@pytest.mark.parametrize("case", LETHAL, ids=str)
def test_a_call_under_which_max_crashes_servers_died_is_sent_to_no_more(killed, case):
    with pytest.raises(NoReplicaError, match=r"\d servers? died on this call"):
        killed.ends[case].result(0)


@pytest.mark.parametrize("case", UNREPEATABLE, ids=str)
def test_a_lost_cache_whose_blocks_drew_is_an_error_that_says_what_to_do(killed, case):
    with pytest.raises(ExpertsError, match=r"cannot be rebuilt.*draws random numbers.*reset the session"):
        killed.ends[case].result(0)
