"""The KV cache that a gateway keeps between requests changes no text, and yields to work that is running."""

import copy
import queue
import random
import time
from contextlib import ExitStack, closing, contextmanager

import peft
import pytest
import torch

from balancer.calls import choose
from experts import RemoteModelForCausalLM
from experts.client.pool.distance import Distances
from experts.gateway import batch
from experts.gateway.adapter import DEFAULT, ServedAdapters
from experts.gateway.decoders import decoder_for
from experts.gateway.engine import Engine
from experts.gateway.job import GenerationJob
from experts.gateway.limits import Limits
from experts.gateway.problems import HungUp, Problem
from experts.gateway.sampling import Sampler, Sampling
from experts.models.blocks.loading import BlockLoader, CheckpointBlocks
from experts.models.mixtures.loading import CheckpointExperts
from experts.models.storage.checkpoint import Checkpoint
from experts.models.tokenizer import Detokenizer
from experts.pipeline import routes
from experts.pipeline.stages import Stages
from experts.server.schedule.capacity import Load
from tests.helpers import eventually, reused_node, swarm_in_this_process
from tests.models import tiny

TOKENIZER = tiny.byte_tokenizer()
TEXT = random.Random(0).choices(range(3, 97), k=13_000)
TOKEN_BYTES = 2 * 2 * 2 * 16 * 4  # of the dense model: blocks, keys and values, heads, features, float32
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 4.0}
ALL = [43, 44, 54, 39, 30]  # of the turns below


def save(folder, kind="llama", **settings):
    tiny.model(kind, **{"num_hidden_layers": 2, **settings}).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return save(tmp_path_factory.mktemp("dense"), max_position_embeddings=16_384)


@pytest.fixture
def swarm(monkeypatch):
    monkeypatch.setattr(batch, "_TEND_S", 0.05)
    with swarm_in_this_process(node=reused_node) as swarm:
        yield swarm


def blocks(folder, indices=None):
    loader = BlockLoader(checkpoint := Checkpoint(folder))
    return dict(CheckpointBlocks(loader, indices or range(checkpoint.config.num_hidden_layers)))


class Served:
    """An engine, whose every answer is held against the local model's."""

    def __init__(self, engine, folder):
        self.engine, self.local, self.tuned = engine, tiny.load(folder), {}

    def submit(self, prompt, count=4, adapter=DEFAULT):
        events, text = queue.Queue(), Detokenizer(TOKENIZER, prompt, [], False)
        job = GenerationJob(prompt, count, Sampler(Sampling(), prompt), text, (), events.put, adapter)
        self.engine.submit(job)
        return job, events, len(prompt), count

    def finish(self, job, events, length, count):
        tokens = []
        for _ in range(count):
            tokens.append(events.get(timeout=60))
            assert not isinstance(tokens[-1], Problem), tokens[-1]
        local, ids = self.tuned.get(job.adapter, self.local), torch.tensor([job.tokens[:length]])
        local = copy.deepcopy(local)  # a dynamic rotary embedding remembers the longest text
        output = local.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=count,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        assert job.tokens == output.sequences[0].tolist()
        expected = [float(logits.log_softmax(1).max()) for logits in output.logits]
        assert [token.logprob for token in tokens] == pytest.approx(expected, abs=1e-4)
        return job

    def ask(self, prompt, count=4, adapter=DEFAULT):
        return self.finish(*self.submit(prompt, count, adapter))

    def ask_at_once(self, prompts, count=4):
        with ExitStack() as stack:
            for one in list(self.engine._batches):  # which take none before all have come
                stack.enter_context(one._changed)
            asked = [self.submit(prompt, count) for prompt in prompts]
        return [self.finish(*one) for one in asked]


@contextmanager
def served(swarm, folder, adapters=None, **limits):
    model = RemoteModelForCausalLM.from_pretrained(folder, dht=swarm.dht, remote={"wait_timeout": 5})
    decoder = decoder_for(model, ServedAdapters(model, adapters or {}))
    eventually(lambda: not decoder.missing())
    with closing(Engine(decoder, Limits(**limits))) as engine:
        yield Served(engine, folder)


def rows_on(server):
    return [
        length for one in list(server.sessions._sessions.values()) for length in one.cache.lengths if length
    ]


@pytest.mark.parametrize(
    ("kind", "settings", "cached"),
    [
        ("llama", {}, ALL),
        ("mistral", {}, ALL),  # its window has 8 tokens
        ("mixtral", {}, ALL),  # by experts
        ("qwen3_next", tiny.HYBRID | {"num_hidden_layers": 4}, [43, 0, 0, 0, 0]),
        ("llama", {"is_causal": False}, [0] * 5),
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 48}, [43, 0, 54, 39, 30]),
        ("llama", {"rope_parameters": DYNAMIC_ROPE, "max_position_embeddings": 41}, [0, 0, 0, 39, 30]),
    ],
    ids=["dense", "window", "experts", "states", "not-causal", "longrope", "dynamic"],
)
def test_later_turns_reuse_just_the_keys_that_they_would_make(swarm, tmp_path, kind, settings, cached):
    folder = save(tmp_path, kind, **settings)
    swarm.add_server(
        dict(CheckpointExperts(Checkpoint(folder), None)) if kind == "mixtral" else blocks(folder)
    )
    with served(swarm, folder) as gateway:
        first = gateway.ask(TEXT[:40])
        prompts = [*(first.tokens + [1] * more for more in (0, 10, 11)), TEXT[:40], [*TEXT[:30], 1]]
        assert [gateway.ask(prompt).cached_tokens for prompt in prompts] == cached


def test_requests_that_come_together_read_their_system_prompt_once(swarm, dense):
    server = swarm.add_server(blocks(dense))
    with served(swarm, dense) as gateway:
        prompts = [[*TEXT[:600], 1], [*TEXT[:600], 2, 2], [*TEXT[:600], 1], *([at] for at in range(3, 19))]
        assert [job.cached_tokens for job in gateway.ask_at_once(prompts, 8)][:4] == [0, 600, 600, 0]
        assert server.sessions.nbytes < 0.5 * len(prompts) * 600 * TOKEN_BYTES


def test_an_adapter_or_a_tuned_prompt_shares_a_prefix_only_with_itself(swarm, dense, tmp_path):
    swarm.add_server(blocks(dense))
    configs = {
        "lora": peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False),
        "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
    }
    tuned = {name: peft.get_peft_model(tiny.load(dense), config).eval() for name, config in configs.items()}
    for name, model in tuned.items():
        model.save_pretrained(tmp_path / name)
    with served(swarm, dense, {name: tmp_path / name for name in tuned}) as gateway:
        gateway.tuned, names = tuned, [DEFAULT, *tuned] * 2
        assert [gateway.ask(TEXT[:40], 4, name).cached_tokens for name in names] == [0] * 3 + [39] * 3


@pytest.mark.parametrize(("train", "limit"), [("async", 1 << 30), ("frozen", 0), ("frozen", 5000)])
def test_nothing_is_kept_of_weights_in_training_or_over_the_gateways_limit(swarm, dense, train, limit):
    server = swarm.add_server(blocks(dense), train=train)
    with served(swarm, dense, prefix_cache_bytes=limit) as gateway:
        assert [gateway.ask(TEXT[:40]).cached_tokens for _ in range(2)] == [0, 0]
        eventually(lambda: not server.sessions.nbytes)


def test_an_idle_prefix_expires(swarm, dense, monkeypatch):
    server = swarm.add_server(blocks(dense))
    with served(swarm, dense) as gateway:
        gateway.ask(TEXT[:40])
        eventually(lambda: server.sessions.nbytes and not server.sessions.needed_bytes())
        monkeypatch.setattr(batch, "_KEEP_S", 0.0)
        eventually(lambda: not server.sessions.nbytes)


def test_a_full_server_evicts_the_oldest_prefixes_and_gives_way_to_another_client(swarm, dense):
    server = swarm.add_server(blocks(dense), cache_bytes=1500 * TOKEN_BYTES)
    prompts = [[at, *TEXT[:200]] for at in range(3, 11)]
    with served(swarm, dense) as gateway:
        for prompt in prompts:
            gateway.ask(prompt)
        assert [gateway.ask(prompts[at]).cached_tokens for at in (-2, 0)] == [200, 0]
        eventually(lambda: not server.sessions.needed_bytes())
        other = RemoteModelForCausalLM.from_pretrained(dense, dht=swarm.dht, remote={"wait_timeout": 0})
        other.generate(torch.tensor([TEXT[:1000]]), max_new_tokens=2)
        eventually(lambda: not gateway.engine._batches[0]._rows)
        assert gateway.ask(prompts[0]).cached_tokens == 0


def test_requests_that_do_not_fit_together_take_turns(swarm, dense):
    swarm.add_server(blocks(dense), cache_bytes=1000 * TOKEN_BYTES)
    with served(swarm, dense) as gateway:
        jobs = gateway.ask_at_once([[3], [4], TEXT[:400], TEXT[1:402]], 12)
        assert [job.preempted for job in jobs] == [False, False, False, True]


def test_an_idle_prefix_of_12000_tokens_is_rebuilt_on_two_servers_before_it_is_needed(swarm, dense):
    lost = swarm.add_server(blocks(dense))
    with served(swarm, dense) as gateway:
        first, short = gateway.ask(TEXT[:12_000], 2), gateway.ask(TEXT[5:50], 2)
        lost.close()
        spares = [swarm.add_server(blocks(dense, [at])) for at in range(2)]
        eventually(lambda: [rows_on(spare) for spare in spares] == [[46, 12_001]] * 2, 60)
        eventually(lambda: gateway.engine._decoder.ready(1) == 12_001)
        assert gateway.ask([*short.tokens, 5]).cached_tokens == 46
        assert gateway.ask([*first.tokens, 5], 2).cached_tokens == 12_001


@pytest.mark.parametrize(("whole_host", "counts"), [(2.0, [3, 3]), (1.0, [0, 6])])
def test_replicas_with_cores_of_their_own_share_the_requests(swarm, dense, monkeypatch, whole_host, counts):
    monkeypatch.setattr(routes, "_WHOLE_HOST", whole_host)
    monkeypatch.setattr(Stages, "step_s", lambda _: 0.01)  # or a busy machine would decide
    monkeypatch.setattr(Load, "_share_since_mark", lambda *_: 1.0)
    servers = [swarm.add_server(blocks(dense)) for _ in range(2)]
    with served(swarm, dense) as gateway:
        eventually(lambda: all(len(pool.membership.members) == 2 for pool in gateway.engine._decoder._pools))
        jobs = gateway.ask_at_once([[at, *TEXT[:300]] for at in range(3, 9)], 30)
        assert sorted(len(rows_on(server)) for server in servers) == counts
        assert [gateway.ask([*job.tokens, 5]).cached_tokens for job in jobs[:2]] == [330, 330]


def test_a_batch_that_lost_its_server_keeps_its_prefixes_and_moves_to_the_next_one(swarm, dense, monkeypatch):
    monkeypatch.setattr(routes, "_WHOLE_HOST", 2.0)
    monkeypatch.setattr(Stages, "step_s", lambda _: None)
    lost, other = (swarm.add_server(blocks(dense)) for _ in range(2))
    with served(swarm, dense) as gateway:
        eventually(lambda: gateway.engine._decoder.count_routes() == 2)
        jobs = gateway.ask_at_once([TEXT[:600], TEXT[1:601]])
        lost.close()
        eventually(lambda: rows_on(other) == [603, 603])
        monkeypatch.setattr(Distances, "measure", lambda *_: time.sleep(0.1))  # its blocks hear of it in turn
        new = swarm.add_server(blocks(dense))
        eventually(lambda: rows_on(other) == rows_on(new) == [603], 30)
        eventually(lambda: all(one._decoder.ready(0) == 603 for one in gateway.engine._batches))
        assert [gateway.ask([*job.tokens, 5]).cached_tokens for job in jobs] == [603, 603]


def test_two_batches_on_one_server_leave_no_other_server_idle(swarm, dense, monkeypatch):
    """As when one of three servers has died, and the third batch is the one that is still alone."""
    monkeypatch.setattr(routes, "_WHOLE_HOST", 2.0)
    for name in ("spread", "step_s"):
        monkeypatch.setattr(Stages, name, lambda _: None)
    servers = [swarm.add_server(blocks(dense))]
    with served(swarm, dense) as gateway:
        engine = gateway.engine
        for at in range(3):
            if at:
                engine._add_batch(engine._decoder.another())
            if at == 2:
                servers.append(swarm.add_server(blocks(dense)))
                eventually(lambda: all(len(pool.membership.members) == 2 for pool in engine._decoder._pools))
            with monkeypatch.context() as patch:
                patch.setattr(engine, "_choose", lambda *_: engine._batches[-1])
                gateway.ask([at, *TEXT[:20]], 1)
        assert [rows_on(server) for server in servers] == [[21, 21], [21]]
        gateway.ask_at_once([[at, *TEXT[:40]] for at in range(3, 7)], 4)
        assert [rows_on(server).count(44) for server in servers] == [2, 2]


def test_a_slow_batch_gets_no_request_until_its_speed_is_old_news(swarm, dense, monkeypatch):
    monkeypatch.setattr(routes, "_WHOLE_HOST", 2.0)
    monkeypatch.setattr(batch, "_TEND_S", 0.0)
    monkeypatch.setattr(Stages, "step_s", lambda one: 100.0 ** one.rivals.index(one) if one.route else None)
    for _ in range(2):
        swarm.add_server(blocks(dense))
    with served(swarm, dense, prefix_cache_bytes=0) as gateway:
        engine = gateway.engine
        eventually(lambda: engine._decoder.count_routes() == 2)

        def loads():
            with engine._batches[0]._changed, engine._batches[1]._changed:
                asked = [gateway.submit([at]) for at in (3, 4)]
                waiting = [one.load()[1] for one in engine._batches]
            for one in asked:
                gateway.finish(*one)
            return waiting

        gateway.ask_at_once([[3], [4]])
        assert loads() == [2, 0]
        monkeypatch.setattr(batch, "_TRUST_S", 0.0)
        assert loads() == [1, 1]


def test_idle_prefixes_move_to_a_far_faster_server_that_comes_later(swarm, dense, monkeypatch):
    slow, quote = swarm.add_server(blocks(dense), id="slow"), choose.quote
    monkeypatch.setattr(
        choose, "quote", lambda one, *rest: quote(one, *rest)._replace(fixed_s=10.0 * (one.id == "slow"))
    )
    with served(swarm, dense) as gateway:
        first = gateway.ask(TEXT[:40], 2)
        fast = swarm.add_server(blocks(dense))
        eventually(lambda: (rows_on(slow), rows_on(fast)) == ([], [41]))
        eventually(lambda: gateway.engine._decoder.ready(0) == 41)
        assert gateway.ask([*first.tokens, 5], 2).cached_tokens == 41


@pytest.mark.parametrize(("steps", "cached"), [(1, 512), (3, 599)], ids=["in-the-prompt", "in-the-answer"])
def test_a_hang_up_frees_its_room_and_spoils_no_prefix(swarm, dense, steps, cached):
    server = swarm.add_server(blocks(dense))
    with served(swarm, dense) as gateway:
        engine, made = gateway.engine, []
        step = engine._decoder.step

        def hang_up_during(*args):
            made.append(step(*args))
            if len(made) == steps:
                job.fail(HungUp("the client hung up"))
            return made[-1]

        engine._decoder.step = hang_up_during
        with engine._batches[0]._changed:
            job = gateway.submit(TEXT[:600], 10_000)[0]
        eventually(lambda: job.over and server.sessions.nbytes and not server.sessions.needed_bytes())
        assert (len(made), engine.load()) == (steps, (0, 0))
        assert gateway.ask(TEXT[:600]).cached_tokens == cached


def test_requests_take_turns_in_a_gateway_whose_own_cache_is_full(swarm, tmp_path):
    folder = save(tmp_path, "mixtral")
    swarm.add_server(dict(CheckpointExperts(Checkpoint(folder), None)))
    with served(swarm, folder) as gateway:
        gateway.engine._decoder._budget_bytes = 250 * TOKEN_BYTES
        jobs = gateway.ask_at_once([[3], TEXT[:100], TEXT[1:150]], 12)
        assert [job.preempted for job in jobs] == [False, False, True]
