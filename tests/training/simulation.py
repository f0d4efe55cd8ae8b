"""A seeded world for the commit protocol: the real logic of both sides, with a fake clock and network.

`World(seed).run()` plays one fault schedule, and raises AssertionError if a promise is broken.
"""

import itertools
import random
from collections import Counter
from contextlib import suppress
from functools import partial

import torch

from experts.client.pool.ledger import Hold, KeptBackward, Ledger, replay
from experts.client.training.coordinator import Beyond, Coordinator
from experts.client.training.membership import Published
from experts.errors import Behind, Busy, ConnectionLost, ExpertsError, NoReplicaError, TrainerConflict
from experts.server.training.sync.all_reduce import AllReduce, serve_pull
from experts.server.training.sync.catch_up import install, sources_for
from experts.server.training.sync.replica import LEASE_S
from experts.wire.frames import Op
from experts.wire.manifest import WeightStep
from experts.wire.messages import Version
from tests.training.simulated_server import SIZE, START, Server, as_weights, stepped

STEPS = 4
WAIT_S = 60.0
_MAX_FAULTS = 10  # so that a schedule ends. Outages of 4 s at most then leave time within WAIT_S
_FOR_GOOD_S = 1e6
_STEP = {"scale": 1.0, "groups": [], "keep": True}


class Killed(BaseException):
    """Unwinds a trainer that has died."""


class Trainer:
    """What surrounds a coordinator: its network, its ledgers, and the calls of its model."""

    def __init__(self, world, name):
        self.world, self.name = world, name
        self.ledgers = {uid: Ledger(uid, 1) for uid in world.uids}
        self.coordinator = Coordinator(self, self, world.uids, name, WAIT_S)
        self.leading = False
        self.surveyed = {}
        self.gradients = {}  # that have not been zeroed since their step

    def replicas(self, uid):
        return self.world.records[uid]

    def servers(self, uid, suspects=True):
        return [key for key, record in self.replicas(uid).items() if record.reachable]

    def now(self):
        return self.world.now

    def pause(self):
        self.world.tick(3.0)

    def held(self):
        return {uid: ledger.held() for uid, ledger in self.ledgers.items()}

    def replay(self, lost):
        replay(entry for uid, holders in lost.items() for entry in self.ledgers[uid].held_by(holders))

    def ask(self, op, common, commands):
        world, by_server, replies = self.world, {}, {}
        for (uid, key), command in commands.items():
            by_server.setdefault(key, {})[uid] = command
        boots = {key: server.replicas for key, server in world.servers.items()}
        told = {(uid, key): max(boots[key][uid].current, boots[key][uid].published) for uid, key in commands}
        shuffled = world.rng.sample(sorted(by_server.items()), len(by_server))
        if op is Op.REDUCE:
            replies = world.all_reduce(self, common, shuffled)
        else:
            for key, theirs in shuffled:
                replies[key] = world.send(self, key, partial(world.serve, key, op, common, theirs, self.name))
        answers = {(uid, key): one for key, reply in replies.items() for uid, one in (reply or {}).items()}
        if common.get("describe"):
            self.surveyed = answers
            self.told = {key: told[key] for key in answers if world.servers[key[1]].replicas is boots[key[1]]}
        return answers

    def take_over(self):
        self.coordinator.take_over(int(self.world.now * 1000), dict.fromkeys(self.ledgers, Version()))
        self.leading = True
        for ledger in self.ledgers.values():
            ledger.hold = Hold(self.coordinator.epoch)

    def zero_grad(self):
        self.gradients = {}
        for ledger in self.ledgers.values():
            ledger.clear()

    def backward(self, uid):
        """A forward and its backward. Returns the gradient."""
        world, ledger = self.world, self.ledgers[uid]
        floor = self.coordinator.pools[uid].version

        def forward(replica):
            replica.check_call(floor, None)
            return replica.version, replica.train_state.state

        _, (version, state) = self._call(uid, forward)
        assert self is not world.trainer or state == world.truth[uid], "a call ran on stale weights"
        entry = ledger.new_entry([0])
        backward_id, gradient = ledger.id_of(entry), [world.rng.randrange(1, 1000) for _ in range(SIZE)]
        sums = {0: torch.tensor(gradient, dtype=torch.float64)}

        def count(replica):
            replica.check_call(None, version)
            replica.add(backward_id, sums, 1)
            return True

        def run():
            return self._call(uid, count)[0]

        entry.holder, entry.rows, entry.kept = run(), 1, KeptBackward(0, 1, lambda ids: [run()])
        ledger.keep(entry)
        return gradient

    def _call(self, uid, run):
        """As a pool does: on a member, or on anyone if none is reachable."""
        world, deadline = self.world, self.now() + WAIT_S
        while self.now() < deadline:
            up = [key for key, record in self.replicas(uid).items() if record.reachable]
            # A restarted server has a new id, so a pool sees the member that it was as unreachable.
            pool = self.coordinator.pools[uid]
            stale = {
                key
                for key in up
                if world.servers[key].restarted and self.replicas(uid)[key].version < pool.version
            }
            choices = [key for key in up if key in pool.members - stale] or up
            for key in world.rng.sample(choices, len(choices)):
                with suppress(Behind):
                    if reply := world.send(self, key, lambda key=key: run(world.servers[key].replicas[uid])):
                        return key, reply
            self.pause()
        raise self.coordinator.pools.missing(uid)


class World:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.now, self.stats = 1.0, Counter()
        self.uids = [f"e{index}" for index in range(rng.randint(1, 3))]
        self.keys = keys = [f"s{index}" for index in range(rng.randint(1, 4))]
        homes = {uid: rng.sample(keys, rng.randint(max(1, len(keys) - 1), len(keys))) for uid in self.uids}
        self.servers = {key: Server(self, key, [uid for uid in homes if key in homes[uid]]) for key in keys}
        self.truth = dict.fromkeys(self.uids, START)  # what an unbroken local run would hold
        self.trainer, self.records = None, {}
        self._states = {(uid, Version()): START for uid in self.uids}
        self._acknowledged = dict.fromkeys(self.uids, Version())
        self._commits = {}  # where each acknowledged commit or load left every pool
        self._in_doubt = None  # the truth, if the commit that is being applied takes effect
        self._applying, self._dropped = None, set()  # commits that a new trainer went on without
        self._late, self._cuts, self._dead, self._names = [], set(), set(), itertools.count()
        self._faults_left, self._rate = _MAX_FAULTS, rng.choice([0.03, 0.08, 0.2])
        faults = [self._kill, self._freeze, self._cut, self._kill_trainer, self._freeze_trainer]
        self._faults = rng.sample(
            [*faults, "lose request", "lose reply", "delay", "repeat"], rng.randint(2, 6)
        )
        self._loading = self._nested = False
        self.tick(0.0)

    def run(self):
        for _ in range(STEPS):
            self._live(self._load if self.rng.random() < 0.1 else self._step)
            self.tick(self.rng.choice([0.1, 0.1, 2.0]))
        self._faults_left = 0
        while self._late:
            self._deliver_late()
        self._live(self._step)
        return self.stats

    # The job, and what is promised to it.

    def _live(self, act):
        """Does `act` as a supervised script would: restarted if it dies, and resumed after an error."""
        for _ in range(2 * _MAX_FAULTS + 2):
            trainer = self.trainer or Trainer(self, f"job{next(self._names)}")
            try:
                if not self.trainer:
                    self._start_trainer(trainer)
                return self._load() if self._loading else act()
            except Killed:
                continue
            except ExpertsError as error:
                if trainer is not self.trainer:  # it has been replaced, and any error will do
                    self._dead.add(trainer.name)
                    continue
                if isinstance(error, TrainerConflict) and not trainer.leading and "stop that" in str(error):
                    self.trainer = None  # a late message made its predecessor look alive
                    continue
                self._check_error_is_earned(error)
                self._revive()
        raise AssertionError("the job makes no progress")

    def _start_trainer(self, trainer):
        self.trainer = trainer
        trainer.take_over()
        pools = trainer.coordinator.pools
        found = {uid: self._states.get((uid, pool.version)) for uid, pool in pools.items()}
        before, after, self._in_doubt = self.truth, self._in_doubt, None
        if self._loading:
            return
        if not all(pool.members for pool in pools.values()):
            self.stats["pools found to lack a commit"] += 1
            for uid in [uid for uid, pool in pools.items() if not pool.members]:
                assert all(
                    of != uid or s["version"] < pools[uid].version for (of, _), s in trainer.surveyed.items()
                )
            self._loading = True
        elif any(
            pool.version[:2] < self._acknowledged[uid][:2] or pool.version[:2] in self._dropped
            for uid, pool in pools.items()
        ):
            # The two limits: a new trainer cannot know of weights that it cannot reach, nor that an earlier
            # one went on without a commit.
            self.stats["takeovers beyond the guarantee"] += 1
            self._check_loss_is_unknowable(trainer)
            self._loading = True
        else:
            assert found in (before, after), "some experts took a commit, and others did not"
            if after:
                self.stats["commits finished by a successor" if found == after else "commits dropped"] += 1
            self.truth, self._acknowledged = found, {uid: pool.version for uid, pool in pools.items()}
            if after and found == before:
                self._dropped.add(self._applying)

    def _check_loss_is_unknowable(self, trainer):
        pools, reached = (
            trainer.coordinator.pools,
            max(p.version[:2] for p in trainer.coordinator.pools.values()),
        )
        for uid, version in self._commits.get(reached, {}).items():
            assert pools[uid].version[:2] >= version[:2], "experts came back at different commits"
        for (uid, _), version in trainer.told.items():
            assert pools[uid].version[:2] >= version[:2], "a stale replica knew of a later commit"

    def _step(self):
        trainer, after = self.trainer, dict(self.truth)
        carried, trainer.gradients = trainer.gradients, {}
        if not carried or self.rng.random() < 0.6:
            carried = {}
            trainer.zero_grad()
        if not carried and self.rng.random() < 0.2:
            trainer.backward(self.rng.choice(self.uids))
            if self.rng.random() < 0.5:  # as when GradScaler skips a step
                trainer.coordinator.reduce(dict.fromkeys(self.uids, Beyond()), False)
            trainer.zero_grad()
        totals = {}
        for uid in self.uids:
            gradients = [trainer.backward(uid) for _ in range(self.rng.choice([0, 1, 2, 3]))]
            gradients += [carried[uid]] if uid in carried else []
            if gradients:
                totals[uid] = [sum(parts) for parts in zip(*gradients, strict=True)]
                after[uid] = stepped(after[uid], totals[uid])
        wanted = {uid: Beyond(ledger.carry) for uid, ledger in trainer.ledgers.items()}
        reduced = trainer.coordinator.reduce(wanted, False)
        assert not reduced.not_finite
        if reduced.forgotten:  # the script is told to zero its gradients
            self.stats["carried gradients lost"] += 1
            return
        if trainer is self.trainer:
            summed = [pool.summed[:2] for pool in trainer.coordinator.pools.values() if pool.summed]
            self._in_doubt, self._applying = (after, summed[0]) if summed else (None, None)
        trainer.coordinator.apply(_STEP, dict.fromkeys(self.uids, (WeightStep(0, 1.0),)))
        self._settle(trainer, after, "commits with a carried gradient" if carried else "commits")
        for uid in totals:
            trainer.ledgers[uid].stepped(trainer.coordinator.pools[uid].version)
        trainer.gradients = totals

    def _load(self):
        """The model's state and then the optimizer's, or the other way round."""
        trainer, self._loading = self.trainer, True
        saved = self.rng.choice([self.truth, dict.fromkeys(self.uids, START)])
        halves = [
            {uid: {"weights": as_weights(s[0]), "moments": None, "step": None} for uid, s in saved.items()},
            {uid: {"weights": None, "moments": {"m": s[1]}, "step": 0} for uid, s in saved.items()},
        ]
        reset = {uid: {"weights": None, "moments": {}, "step": 0, "first": True} for uid in saved}
        resets = saved is not self.truth and self.rng.random() < 0.5
        for half in [reset] if resets else self.rng.sample(halves, 2):
            trainer.coordinator.load(half)
        self._settle(trainer, saved, "resets" if resets else "loads")

    def _settle(self, trainer, expected, what):
        if trainer is not self.trainer:
            return
        versions = {uid: pool.version for uid, pool in trainer.coordinator.pools.items()}
        found = {uid: self._states[uid, version] for uid, version in versions.items()}
        assert found == expected, "an update was lost or doubled"
        self.truth, self._acknowledged, self._in_doubt, self._loading = expected, versions, None, False
        self.stats[what] += 1
        self._commits.setdefault(max(versions.values())[:2], versions)

    def _check_error_is_earned(self, error):
        def survives(uid, pool):
            wanted = {pool.version, *pool.attempts}
            return any(
                server.up and uid in server.uids and server.replicas[uid].version in wanted
                for server in self.servers.values()
            )

        assert isinstance(error, NoReplicaError), repr(error)
        self.stats["errors"] += 1
        pools = self.trainer.coordinator.pools
        if "could not be summed again" in str(error):
            assert any(ledger.carry for ledger in self.trainer.ledgers.values()), repr(error)
        elif self.trainer.leading:
            assert not all(itertools.starmap(survives, pools.items())), f"a current replica is up: {error}"
        else:
            assert not all(server.up for server in self.servers.values()), f"every server is up: {error}"

    def _revive(self):
        for server in self.servers.values():
            server.back_at = 0.0
        self._loading = True
        if not self.trainer.leading:
            self._dead.add(self.trainer.name)
            self.trainer = None
        self.tick(1.0)

    def witness(self, uid, replica):
        state = replica.train_state.state
        assert self._states.setdefault((uid, replica.version), state) == state, "one version, two states"

    # The network, and the servers' background work.

    def connected(self, client):
        return client not in self._dead

    def send(self, sender, key, deliver):
        """The reply, or None. Between any two messages, anything may go wrong."""
        fault = None
        if self._faults_left > 0 and self.rng.random() < self._rate:
            self._faults_left -= 1
            self.stats["faults"] += 1
            if callable(fault := self.rng.choice(self._faults)):
                fault(sender, key)
        if self._late and self.rng.random() < 0.15:
            self._deliver_late()
        server = self.servers[key]
        if fault in ("delay", "repeat") or (server.frozen and not server.up):
            self._late.append((key, deliver))
        if not server.up or fault in ("lose request", "delay"):
            return None
        reply = deliver()
        return None if fault == "lose reply" else reply

    def serve(self, key, op, common, commands, client):
        server = self.servers[key]
        if any(command.get("wait_s") for command in commands.values()):  # it catches up while the reply waits
            commands = {uid: {**command, "wait_s": 0} for uid, command in commands.items()}
            server.handle(op, common, commands, client)
            self._catch_up(server)
            return server.handle(op, common, {uid: {} for uid in commands}, client)
        return server.handle(op, common, commands, client)

    def all_reduce(self, trainer, common, requests):
        """Every server scatters, then every server gathers. One that is late does both by itself."""
        moved, started, replies = Counter(), {}, {}

        def pull(key, peer, asks):
            def deliver():
                replicas = self.servers[peer].replicas
                return {uid: serve_pull(replicas[uid], ask, wait=False) for uid, ask in asks.items()}

            cut = frozenset((key, peer)) in self._cuts
            if cut or not (pulled := self.send(None, peer, deliver)):
                raise ConnectionLost(peer)
            for uid, sums in pulled.items():
                for way in ((uid, key, "in"), (uid, peer, "out")):
                    moved[way] += sum(part.numel() for part in sums.values())
                    assert moved[way] <= 2 * SIZE, "a round moved over twice the gradient"
            return pulled

        def scatter(key, commands):
            server = self.servers[key]
            boot = server.replicas
            reduction = AllReduce(key, server.accept(common, commands, trainer.name)[1], partial(pull, key))
            reduction.scatter()
            if waiting:
                started[key] = reduction, boot
            return reduction if waiting else reduction.gather()

        waiting = True
        try:
            heard = {
                key: self.send(trainer, key, partial(scatter, key, commands)) for key, commands in requests
            }
        finally:
            waiting = False
        for key, (reduction, boot) in started.items():
            if self.servers[key].replicas is boot:
                reply = reduction.gather()
                replies[key] = self.send(trainer, key, lambda reply=reply: reply) if heard[key] else None
        return replies

    def tick(self, seconds):
        """Time passes: records are renewed, the trainer's heartbeat goes out, and laggards copy."""
        self.now += seconds
        old, self.records = self.records, {uid: {} for uid in self.uids}
        for key, server in self.servers.items():
            for uid, replica in server.replicas.items():
                if server.up:
                    self.records[uid][key] = Published((key, 0), replica.version, 0.0, True)
                elif key in old[uid] and self.now < server.left_at + 12:
                    self.records[uid][key] = old[uid][key]._replace(reachable=False)
        if self.trainer and self.trainer.leading:
            self._beat(self.trainer)
        for server in self.servers.values():
            if server.up:
                self._catch_up(server)
                if self.rng.random() < 0.2:
                    server.save()

    def _beat(self, trainer):
        common, commands = trainer.coordinator.heartbeat()
        for key in self.servers:
            if theirs := {uid: command for (uid, of), command in commands.items() if of == key}:
                with suppress(TrainerConflict):
                    self.send(None, key, partial(self.serve, key, Op.STATUS, common, theirs, trainer.name))

    def _catch_up(self, server):
        for uid, replica in server.replicas.items():
            others = sorted(
                ((one.version, key) for key, one in self.records[uid].items() if key != server.key),
                reverse=True,
            )
            replica.published = others[0][0] if others else Version()
            for source, _ in sources_for(replica, [(key, None) for _, key in others]):
                if source != server.key and self._copy(uid, replica, server.key, source):
                    break

    def _copy(self, uid, replica, key, source):
        ask = {uid: {"floor": replica.goal, "weights": True, "moments": True}}
        if frozenset((key, source)) in self._cuts or not self.servers[source].up:
            return False
        try:
            state = self.servers[source].handle(Op.STATE, {}, ask, key)[uid]
        except Busy:
            return False
        self.stats["copies"] += 1
        self.send(None, key, partial(install, replica, replica.version, state))
        return True

    def _deliver_late(self):
        key, deliver = self._late.pop(self.rng.randrange(len(self._late)))
        if self.servers[key].up:
            self.stats["late messages"] += 1
            with suppress(ExpertsError):
                deliver()

    # Faults.

    def _outage(self, key, frozen):
        server = self.servers[self.rng.choice([key, *self.servers])]
        if not server.up:
            return None
        server.frozen, server.left_at = frozen, self.now
        server.back_at = self.now + self.rng.choice([0.0, 1.0, 4.0, 4.0, _FOR_GOOD_S])
        return server

    def _kill(self, sender, key):
        if server := self._outage(key, frozen=False):
            self._late = [message for message in self._late if message[0] != server.key]
            server.restarted = True
            server.boot(self.rng.choice([{}, server.checkpoint]))

    def _freeze(self, sender, key):
        self._outage(key, frozen=True)

    def _cut(self, sender, key):
        self._cuts ^= {frozenset((key, self.rng.choice(list(self.servers))))}

    def _kill_trainer(self, sender, key):
        if sender and sender is self.trainer:
            self._dead.add(sender.name)
            self.trainer = None
            self.now += 0.01
            raise Killed

    def _freeze_trainer(self, sender, key):
        """It is replaced while it sleeps, and then goes on from where it was."""
        if sender and sender is self.trainer and sender.leading and not self._nested:
            self._nested, self.trainer = True, None
            self.tick(LEASE_S + 1)
            self._live(self._step if self.rng.random() < 0.5 else lambda: None)
            self.stats["trainers thawed"] += 1
