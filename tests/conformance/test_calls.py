"""On healthy servers, every kind of call gives its local twin's numbers, or its error."""

import copy
from concurrent.futures import wait
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from experts import (
    BalancedRemoteExpert,
    ExpertsError,
    NoReplicaError,
    RemoteExpertError,
    RemoteSequential,
    local_swarm,
)
from experts.wire.link import stuck
from tests.conformance.blocks import DIM, Block, Dropping, Masked, Noisy, Pinned, Script, Shifted, Transparent
from tests.conformance.kinds import (
    CHAIN,
    CHAIN_IN_PARTS,
    EXPERT,
    KINDS,
    MIXTURE,
    PATIENCE_S,
    ROWS,
    SESSION,
    SPLIT,
    WITH_ARGUMENTS,
    WITH_BACKWARD,
    assert_alike,
    each,
    in_thread,
    sample,
    stats_of,
)
from tests.helpers import assert_same, eventually, experts_of, held_graphs, replicas_of, serving, start
from tests.modules import Apply, seeded

GRAPH_BYTES = 4 << 20
DIRECTIONS = ["inputs", "outputs", "output_grads", "input_grads"]
LOSSY = ["fp16", "bf16", "int8"]
ROUTES = {"-alternating": ([0, 2], [1, 3]), "-uneven": ([0], [1, 2, 3])}
NORMED = seeded(lambda: nn.Sequential(nn.Linear(DIM, DIM), nn.BatchNorm1d(DIM).eval()))


class Ballast(nn.Module):
    def forward(self, x):
        return x.exp()

    def example_inputs(self, rows):
        return (torch.zeros(rows, 1),)


class Bare(nn.Module):
    """Has no example inputs, so nothing tells a client which of its arguments have rows."""

    def forward(self, x, attention_mask):
        return (x.new_ones(len(x), x.shape[1], x.shape[1]) * attention_mask) @ x


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    return Script(tmp_path_factory.mktemp("script"))


@pytest.fixture(scope="module")
def swarm(script):
    """The two sides, and a third server that is not `rowwise`."""

    def side(at):
        hosted = {f"ballast.{at}": Ballast()}
        for kind in KINDS:
            blocks = [Block, Dropping, Noisy, Pinned, Transparent] + [Shifted, Masked] * (
                kind in WITH_ARGUMENTS
            )
            for block in blocks:
                hosted |= kind.hosted(script, block, kind.sides[at])
            hosted |= kind.hosted(script, Noisy, range(kind.size), "-everywhere")
            for tag in ("-forward", "-backward", "-both"):  # a replica that was blamed stays out
                hosted |= kind.hosted(script, Block, range(kind.size), tag)
        for tag, sides in ROUTES.items():
            hosted |= CHAIN.hosted(script, Dropping, sides[at], tag)
        return hosted

    with local_swarm({}, replicas=0) as swarm:
        plain = swarm.add_server({"normed.0": NORMED, "bare.0": Bare(), "bare.1": Bare()}, wait=False)
        start(swarm, side(0), side(1), rowwise=True, graph_bytes=GRAPH_BYTES)
        plain.wait_ready()
        yield swarm


def evict_graphs(swarm):
    """Two graphs that do not fit together push out all that are older."""
    for index in range(2):
        with BalancedRemoteExpert(dht=swarm.dht, uid_prefix="ballast.", index=index) as ballast:
            x = torch.zeros(1, GRAPH_BYTES // 12, requires_grad=True)
            assert all(y.requires_grad for y in [ballast(x), ballast(x)])


def rows_of(passes, uid, stage="forward"):
    return [one.rows for one in passes if (one.uid, one.stage) == (uid, stage)]


def no_graph_is_left(module):
    return eventually(lambda: not any(held_graphs(module).values()))


# Numbers


@each(KINDS)
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
def test_the_numbers_are_the_local_ones(swarm, script, kind, autocast):
    remote = kind.remote(swarm)
    with script.watch() as passes:
        actual = kind.run(remote, autocast=autocast)
    expected = kind.run(kind.local(), autocast=autocast)
    kind.check(actual, expected, autocast)
    assert len({one.pid for one in passes}) == (1 if kind is EXPERT else 2)
    no_graph_is_left(remote)


@pytest.mark.parametrize(("kind", "parts"), [(SPLIT, 2), (CHAIN_IN_PARTS, 3)], ids=["split", "parts"])
def test_the_kinds_that_cut_rows_do_cut_them(swarm, script, kind, parts):
    remote = kind.remote(swarm)
    with script.watch() as passes:
        kind.run(remote)
    for stage in ("forward", "backward"):
        rows = rows_of(passes, experts_of(remote)[0].uid, stage)
        assert (len(rows), sum(rows)) == (parts, ROWS)


@each(WITH_BACKWARD)
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_no_graph_is_held_without_gradients(swarm, kind, context):
    remote, x = kind.remote(swarm), sample().requires_grad_()
    with context():
        y = remote(x)
        kind.check(y, kind.local()(x))
    assert not y.requires_grad
    no_graph_is_left(remote)


@each(KINDS)
def test_a_deep_copy_works_after_the_original_is_closed(swarm, kind):
    with kind.remote(swarm) as remote:
        twin = copy.deepcopy(remote)
    kind.check(kind.run(twin), kind.run(kind.local()))
    with pytest.raises(ExpertsError, match="closed"):
        kind.run(remote)


def test_a_session_refuses_a_step_under_another_autocast_and_goes_on(swarm):
    x, local = sample(), SESSION.local().inference_session()
    with SESSION.remote(swarm).inference_session() as session:
        assert_alike(session.step(x[:, :2]), local.step(x[:, :2]))
        with torch.autocast("cpu", torch.bfloat16), pytest.raises(ValueError, match="autocast"):
            session.step(x[:, 2:])
        assert_alike(session.step(x[:, 2:]), local.step(x[:, 2:]))


# Graphs


@each(WITH_BACKWARD)
@pytest.mark.parametrize("block", [Block, Dropping])
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
def test_an_evicted_graph_is_replayed_and_nobody_is_blamed(swarm, script, kind, block, autocast):
    remote = kind.remote(swarm, block)
    torch.manual_seed(1)
    expected = kind.run(kind.reference(remote, block), autocast=autocast)
    torch.manual_seed(1)
    call = kind.passes(remote, autocast=autocast)
    next(call)
    evict_graphs(swarm)
    stream = torch.get_rng_state()
    with script.watch() as passes:
        kind.check(next(call), expected, autocast)
    assert all(rows_of(passes, expert.uid) for expert in experts_of(remote))
    assert_same(torch.get_rng_state(), stream)
    assert not any(stats.failures for stats in stats_of(remote))


@each(WITH_BACKWARD)
def test_a_backward_on_a_held_graph_runs_no_forward(swarm, script, kind):
    call = kind.passes(kind.remote(swarm))
    next(call)
    with script.watch() as passes:
        next(call)
    assert {one.stage for one in passes} == {"backward"}


@each(WITH_BACKWARD)
@pytest.mark.parametrize("block", [Block, Dropping])
def test_retain_graph_allows_a_second_backward_and_only_then(swarm, kind, block):
    x = sample().requires_grad_()
    remote = kind.remote(swarm, block)
    loss = remote(x).square().sum()
    kind.check(torch.autograd.grad(loss, x, retain_graph=True), torch.autograd.grad(loss, x))
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    no_graph_is_left(remote)


@each(KINDS)
@pytest.mark.parametrize("block", [Block, Noisy])
def test_several_calls_may_be_open_at_once(swarm, kind, block):
    def run(module):
        torch.manual_seed(1)
        calls = [kind.passes(module, seed=seed) for seed in range(3)]
        for call in calls:
            next(call)
        return [next(call) for call in reversed(calls)]

    remote = kind.remote(swarm, block)
    kind.check(run(remote), run(kind.reference(remote, block)))


@each(WITH_BACKWARD)
def test_a_dropped_output_releases_its_graphs(swarm, kind):
    remote = kind.remote(swarm)
    y = remote(sample().requires_grad_())
    assert all(held_graphs(remote).values())
    del y
    no_graph_is_left(remote)


# Randomness


@each(KINDS)
def test_a_seed_fixes_the_masks_and_where_the_stream_is_left(swarm, kind):
    block = Noisy if kind is SESSION else Dropping
    remote = kind.remote(swarm, block)
    first = kind.seeded_run(remote)  # in which the client learns that the blocks draw
    kind.check(first, kind.seeded_run(kind.reference(remote, block)))
    kind.check(kind.seeded_run(remote), first)
    assert not torch.allclose(kind.run(remote)["output"], first["output"])


@pytest.mark.parametrize("micro_batches", [1, 4, None])
@pytest.mark.parametrize("route", ["", *ROUTES], ids=["-halves", *ROUTES])
def test_a_chains_masks_are_the_local_ones_on_any_route_and_with_any_count(swarm, route, micro_batches):
    chain = CHAIN.remote(swarm, Dropping, route, micro_batches=micro_batches)
    assert_alike(CHAIN.seeded_run(chain), CHAIN.seeded_run(CHAIN.local(Dropping)))


@each([SPLIT, CHAIN, CHAIN_IN_PARTS])
def test_a_call_that_draws_is_never_cut_by_rows(swarm, script, kind):
    remote = kind.remote(swarm, Dropping)
    kind.run(remote)
    with script.watch() as passes:
        kind.run(remote)
    assert {one.rows for one in passes} == {ROWS}


@each(KINDS)
def test_a_call_in_which_nothing_draws_leaves_the_stream_alone(swarm, kind):
    plain, dropping = kind.remote(swarm), kind.remote(swarm, Dropping)
    kind.run(dropping)
    kind.check(kind.seeded_run(plain), kind.seeded_run(kind.local()))
    kind.check(kind.seeded_run(dropping.eval()), kind.seeded_run(kind.local(Dropping).eval()))


def test_a_mixture_leaves_the_stream_alone_unless_a_chosen_expert_draws(swarm):
    def choose_by_first_feature(tokens):
        return tokens[:, :1].long(), torch.ones(len(tokens), 1)

    moe = MIXTURE.remote(swarm, Dropping, router=Apply(choose_by_first_feature))
    moe.experts[0].eval()
    moe(torch.ones(8, DIM))
    stream = torch.get_rng_state()
    assert_alike(moe(torch.zeros(8, DIM)), MIXTURE.local(Dropping).eval().experts[0](torch.zeros(8, DIM)))
    assert_same(torch.get_rng_state(), stream)


@each(WITH_BACKWARD)
@pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
@pytest.mark.parametrize("block", [Block, Dropping])
def test_checkpointing_recomputes_the_same_masks_here_and_there(swarm, kind, block, reentrant):
    def region(module, x):
        return nn.functional.dropout(module(x.sin()), 0.5).square()

    remote = kind.remote(swarm, block)
    actual = kind.seeded_run(partial(checkpoint, region, remote, use_reentrant=reentrant))
    kind.check(actual, kind.seeded_run(partial(region, kind.reference(remote, block))))
    no_graph_is_left(remote)


@each(WITH_BACKWARD)
def test_a_checkpointed_call_may_run_backward_twice(swarm, kind):
    def run(module):
        x = sample().requires_grad_()
        y = checkpoint(lambda x: module(x.sin()), x, use_reentrant=False)
        y.sum().backward(retain_graph=True)
        y.square().sum().backward()
        return x.grad

    remote = kind.remote(swarm)
    kind.check(run(remote), run(kind.local()))
    no_graph_is_left(remote)


# Modes


@each(KINDS)
def test_a_factorys_eval_survives_another_clients_eval(swarm, kind):
    first, expected = kind.remote(swarm, Pinned), kind.run(kind.local(Pinned))
    kind.check(kind.run(first), expected)
    kind.check(kind.run(kind.remote(swarm, Pinned).eval()), expected)
    kind.check(kind.run(first), expected)


def test_a_frozen_batch_norm_stays_frozen_after_an_eval_call_and_a_session(swarm):
    x, expert = sample(shape=(8, DIM)), BalancedRemoteExpert(dht=swarm.dht, uid_prefix="normed.")
    with RemoteSequential(1, swarm.dht, "normed").eval() as other:
        other(x)
        assert_same(expert(x), NORMED(x))
        other.inference_session().step(sample(shape=(2, DIM, DIM)))
        assert_same(expert(x), NORMED(x))


@each(WITH_BACKWARD)
def test_clients_in_different_modes_share_servers(swarm, kind):
    training, evaluating = kind.remote(swarm, Dropping), kind.remote(swarm, Dropping).eval()
    expected = kind.run(kind.local(Dropping).eval())
    for _ in range(2):
        assert not torch.allclose(kind.run(training)["output"], expected["output"], atol=0.01)
        kind.check(kind.run(evaluating), expected)


@each([CHAIN, CHAIN_IN_PARTS])
@pytest.mark.parametrize("index", [0, 3, slice(1, 3), slice(None)], ids=str)
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_each_block_of_a_chain_follows_its_own_mode_also_in_a_replay(swarm, kind, index, training):
    def run(chain):
        chain.train(not training)[index].train(training)
        torch.manual_seed(1)
        x = sample().requires_grad_()
        y = chain(x)
        chain.train(training)  # too late for this call
        return y, [torch.autograd.grad(y, x, sample(1), retain_graph=True) for _ in range(2)], torch.rand(4)

    kind.check(run(kind.remote(swarm, Dropping)), run(kind.local(Dropping)))


def test_each_expert_of_a_mixture_follows_its_own_mode_also_in_a_replay(swarm):
    moe, local = MIXTURE.remote(swarm, Dropping), MIXTURE.local(Dropping).eval()
    for index in range(3):
        moe.experts[index].eval()
    x = sample().requires_grad_()
    spared = (local.router(x).topk(2).indices != 3).all(-1)
    y, expected = moe(x), local(x)
    assert_alike(y[spared], expected[spared])
    assert not torch.allclose(y[~spared], expected[~spared], atol=0.01)
    for _ in range(2):
        grads = [torch.autograd.grad(one[spared].sum(), x, retain_graph=True) for one in (y, expected)]
        assert_alike(*grads)


# Codecs


def altered(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0.05, atol=0.05)
    return not torch.allclose(actual, expected, rtol=1e-5, atol=1e-5)


# Each kind meets every direction and every lossy codec, and a lone expert meets every pair of them.
CODED = [
    (kind, direction, codec)
    for at, kind in enumerate(KINDS)
    for way, direction in enumerate(DIRECTIONS)
    for codec in (["none", *LOSSY] if kind is EXPERT else [LOSSY[(at + way) % 3]])
]


@pytest.mark.parametrize(("kind", "direction", "codec"), CODED, ids=str)
def test_a_codec_alters_only_the_direction_that_it_is_named_for(swarm, kind, direction, codec):
    actual = kind.run(kind.remote(swarm, Transparent, compression={direction: codec}))
    expected = kind.run(kind.local(Transparent))
    assert altered(actual["output"], expected["output"]) == (codec != "none" and direction in DIRECTIONS[:2])
    # A router's gradient depends on the experts' outputs.
    if kind is not SESSION and not (kind is MIXTURE and direction in DIRECTIONS[:2]):
        lossy = codec != "none" and direction in DIRECTIONS[2:]
        assert altered(actual["gradient"], expected["gradient"]) == lossy


@each(WITH_ARGUMENTS)
@pytest.mark.parametrize(
    ("direction", "codecs", "victim"),
    [
        ("inputs", ["bf16", "none"], "output"),
        ("inputs", ["none", "bf16"], "second gradient"),
        ("outputs", ["bf16", "none"], "output"),
        ("outputs", ["none", "bf16"], None),
        ("output_grads", ["bf16", "none"], "first gradient"),
        ("output_grads", ["none", "bf16"], None),
        ("input_grads", ["bf16", "none"], "first gradient"),
        ("input_grads", ["none", "bf16"], "second gradient"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, list) else value,
)
@pytest.mark.parametrize("replayed", [False, True], ids=["held", "replayed"])
def test_a_tensor_marked_none_travels_as_it_is(swarm, kind, direction, codecs, victim, replayed):
    def gradient(module, index, grad):
        """Only one input needs it, so its place among the gradients is not that among the inputs."""
        inputs = [sample(2), sample(3)]
        leaf = inputs[index].requires_grad_()
        y = module(*inputs)
        for _ in range(1 + replayed):
            found = torch.autograd.grad(y, leaf, grad, retain_graph=True)[0]
        return found

    def run(module):
        return {
            "output": module(sample(2), sample(3)),
            "first gradient": gradient(module, 0, sample(4)),
            # No codec alters this output gradient, which in a chain passes from span to span.
            "second gradient": gradient(module, 1, sample(4).bfloat16().float()),
        }

    actual = run(kind.remote(swarm, Transparent, compression={direction: codecs}))
    expected = run(kind.local(Transparent))
    assert [name for name in expected if altered(actual[name], expected[name])] == [victim] * bool(victim)


# Shared arguments


@each(WITH_ARGUMENTS)
@pytest.mark.parametrize("rows", [DIM, ROWS], ids=["as long as the batch", "shorter"])
def test_a_shared_tensor_is_copied_and_its_gradients_are_summed(swarm, script, kind, rows):
    def run(module):
        inputs = [sample(0, (rows, 3, DIM)), sample(1, (DIM,)), sample(2, (rows, 1, 1))]
        y = module(*(tensor.requires_grad_() for tensor in inputs))
        return y, [torch.autograd.grad(y.square().sum(), inputs, retain_graph=True) for _ in range(2)]

    remote = kind.remote(swarm, Shifted)
    with script.watch() as passes:
        kind.check(run(remote), run(kind.local(Shifted)))
    if kind in (SPLIT, CHAIN_IN_PARTS):
        assert min(one.rows for one in passes) < rows


@each(WITH_ARGUMENTS)
def test_a_square_mask_is_not_cut_when_the_batch_is_as_long_as_its_side(swarm, kind):
    x, mask = sample(shape=(3, 3, DIM)), torch.ones(3, 3).tril()
    kind.check(*(one(x, attention_mask=mask) for one in (kind.remote(swarm, Masked), kind.local(Masked))))


@pytest.mark.parametrize("shape", [(4, 4), (4, 4, 4)], ids=["shared", "one for each row"])
def test_a_mask_is_right_in_a_chain_whose_blocks_have_no_examples(swarm, shape):
    x, mask = sample(shape=(4, 4, DIM)), sample(1, shape).tril()
    with RemoteSequential(2, swarm.dht, "bare", micro_batches=4) as chain:
        for _ in range(2):  # the first call gives the server a guess at the schema
            assert_alike(chain(x, attention_mask=mask), Bare()(Bare()(x, mask), mask))


# Errors and timeouts


@pytest.mark.parametrize(
    ("kind", "stage"),
    [(kind, "forward") for kind in KINDS] + [(kind, "backward") for kind in WITH_BACKWARD],
    ids=str,
)
def test_a_modules_error_is_raised_once_with_no_retry_and_no_penalty(swarm, script, kind, stage):
    remote = kind.remote(swarm)
    uid = experts_of(remote)[-1].uid
    with script.watch() as healthy:
        next(kind.passes(remote))
    with (
        script.watch() as passes,
        script.order("raise", uid, stage),
        pytest.raises(RemoteExpertError, match=f"scripted failure in the {stage}") as raised,
    ):
        kind.run(remote)
    assert raised.value.remote_type == "ArithmeticError"
    assert "blocks.py" in raised.value.remote_traceback
    assert sum(rows_of(passes, uid, stage)) <= (ROWS if kind is SESSION else sum(rows_of(healthy, uid)))
    assert {(stats.state, stats.failures) for stats in stats_of(remote)} == {("serving", 0)}
    kind.check(kind.run(remote), kind.run(kind.local()))


@each(KINDS)
def test_a_missing_expert_is_waited_for_and_named(swarm, kind):
    with pytest.raises(NoReplicaError, match=r"no replica of nobody\.\d.*within 0\.2 s"):
        kind.run(kind.connect(swarm.dht, "nobody", wait_timeout=0.2))


@each(KINDS)
def test_a_forward_that_hangs_past_its_timeout_goes_elsewhere_with_the_same_masks(swarm, script, kind):
    expected = kind.seeded_run(kind.reference(kind.remote(swarm, Noisy, "-everywhere"), Noisy))
    remote = kind.remote(swarm, Noisy, "-everywhere", forward_timeout=2)
    eventually(lambda: all(len(serving(expert)) == 2 for expert in experts_of(remote)))
    kind.run(remote)  # or the hang may catch a part of the attempt that finds out that the blocks draw

    def fails_over():
        """False if the hang caught only the copy of a request that was late for another reason."""
        eventually(lambda: stuck.isdisjoint(replica.id for replica in replicas_of(remote)))
        with script.order("hang-once", experts_of(remote)[-1].uid, "forward"):
            kind.check(kind.seeded_run(remote), expected)
        return any(stats.failures for stats in stats_of(remote))

    assert fails_over() or fails_over()


def test_only_a_clients_first_session_spends_a_pass_to_find_that_its_blocks_draw(swarm, script):
    remote, passes = SESSION.remote(swarm, Noisy), []  # it has no spares, so nothing is done twice
    for _ in range(2):
        with script.watch() as seen:
            SESSION.run(remote)
        passes.append(sum(rows_of(seen, experts_of(remote)[0].uid)) / ROWS)
    assert passes[0] > passes[1] == 4


@pytest.fixture(scope="module")
def timed_out(swarm, script):
    """What came of each kind's passes while both sides hung."""
    calls = {}
    for kind in KINDS:
        for second in (False, True):
            timeout = "backward_timeout" if second and kind is not SESSION else "forward_timeout"
            calls[kind, second] = kind.passes(kind.remote(swarm, **{timeout: 2}))
            if second:
                next(calls[kind, second])
    with script.order("hang", swarm.servers[1].pid), script.order("hang", swarm.servers[2].pid):
        ends = {key: in_thread(next, call) for key, call in calls.items()}
        wait(ends.values(), PATIENCE_S / 4)
    return ends


@each(KINDS)
@pytest.mark.parametrize("second", [False, True], ids=["first pass", "second pass"])
def test_a_call_that_runs_past_its_timeout_on_every_replica_says_so(timed_out, kind, second):
    with pytest.raises(NoReplicaError, match="every replica ran past the timeout"):
        timed_out[kind, second].result(0)


def on_both_sides(swarm, kind, tag):
    remote = kind.remote(swarm, Block, tag)
    eventually(lambda: all(len(serving(expert)) == 2 for expert in experts_of(remote)))
    return remote


@pytest.mark.parametrize(
    ("kind", "stage"), [(k, "forward") for k in KINDS] + [(k, "backward") for k in WITH_BACKWARD], ids=str
)
def test_a_replica_that_alone_gives_nan_is_left_out_and_changes_no_number(swarm, script, kind, stage):
    remote = on_both_sides(swarm, kind, f"-{stage}")
    last = experts_of(remote)[-1]
    with script.order("nan-once", last.uid, stage):
        kind.check(kind.run(remote), kind.run(kind.local()))
    eventually(lambda: len(last.expert_balancer.stats()) == 1)  # its server has told everyone


@each(KINDS)
def test_nan_that_every_replica_gives_is_the_result_and_nobodys_fault(swarm, script, kind):
    remote = on_both_sides(swarm, kind, "-both")
    with script.order("nan", experts_of(remote)[-1].uid, "forward"):
        assert kind.run(remote)["output"].isnan().any()
    assert not any(stats.failures for stats in stats_of(remote))
