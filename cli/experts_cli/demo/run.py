"""The demo's story, from the first server to the verdict."""

import copy
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from experts import BalancedRemoteExpert, local_swarm
from experts.errors import ExpertsError
from experts_cli.demo.display import Display, open_display
from experts_cli.demo.fleet import Fleet
from experts_cli.demo.model import Paced, feed_forward
from experts_cli.demo.text import python_documentation, read_text
from experts_cli.demo.training import SEED, Corpus, TrainingRun, largest_difference

DEFAULT_STEPS = 300  # about half a minute
# Split among them a batch takes 18 ms, against 2 ms of arithmetic, so a busy machine barely changes speeds.
FIRST_ROWS_PER_S = (8_000, 16_000, 32_000)
NEWCOMER_ROWS_PER_S = 24_000
KILL_AT = 0.4  # of the run
NEWCOMER_DUE_AT = 0.7  # training waits here if the newcomer is late, so that any run shows it at work
SAMPLE_CHARACTERS = 300
TOLERANCE = 1e-6  # splitting a call reorders sums, and training amplifies their last bits
LOCAL_STEP_TIMEOUT_S = 60.0  # a step takes milliseconds, so this only ends a hang


def run_demo(text: Path | None = None, steps: int | None = None) -> None:
    """Trains on the file `text`, or on Python's documentation, and prints what happens.

    Raises `UsageError` before starting anything if the file will not do, and `ExpertsError`
    if the run ends with other numbers than the same run done locally.
    """
    steps = DEFAULT_STEPS if steps is None else steps
    corpus = Corpus(python_documentation() if text is None else read_text(text))
    source = "Python's documentation" if text is None else text.name

    torch.set_num_threads(1)  # four processes share the cores
    torch.manual_seed(SEED)
    ffn = feed_forward().double()

    with (
        local_swarm({"ffn.0": ffn}, replicas=0, rowwise=True, train="sync") as swarm,
        BalancedRemoteExpert(dht=swarm.dht, uid_prefix="ffn.") as remote_ffn,
    ):
        fleet = Fleet(remote_ffn, lambda rate: swarm.add_server({"ffn.0": Paced(ffn, rate)}, wait=False))
        replicas = [fleet.start(rate) for rate in FIRST_ROWS_PER_S]
        with open_display(fleet, steps, f"{len(corpus.codes):,} characters of {source}") as display:
            for replica in replicas:
                fleet.wait_for(replica)
                display.progress([])
            # Wrapped like the replicas, so that its weights have their names.
            local_ffn = Paced(copy.deepcopy(ffn), math.inf)
            remote, local = TrainingRun(corpus, remote_ffn, steps), TrainingRun(corpus, local_ffn, steps)
            _train(remote, local, steps, fleet, display)
        display.shares()
        display.sample(remote.write(SAMPLE_CHARACTERS))
        difference = largest_difference(remote, local)

    display.verdict(difference, passed=difference <= TOLERANCE)
    if not difference <= TOLERANCE:  # NaN fails too
        raise ExpertsError(
            f"the run differs from the local one by {difference:.3g}; {TOLERANCE:g} is allowed"
        )


def _train(remote: TrainingRun, local: TrainingRun, steps: int, fleet: Fleet, display: Display) -> None:
    kill_step = math.ceil(steps * KILL_AT)
    due_step = math.ceil(steps * NEWCOMER_DUE_AT)
    awaited = None  # the newcomer, until it first takes work

    # The local run costs no time: it steps while the remote one waits for its replica.
    with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,)) as background:
        for step in range(1, steps + 1):
            local_step = background.submit(local.step)
            loss = remote.forward()
            if step == kill_step:
                victim = fleet.kill_latest_worker()
                awaited = fleet.start(NEWCOMER_ROWS_PER_S)
                display.event(
                    step, f"kill -9 replica {victim.name}, between its forward and its backward", "red"
                )
                display.event(step, f"start replica {awaited.name}", "yellow")
            remote.learn(loss)
            local_step.result(LOCAL_STEP_TIMEOUT_S)

            fleet.count(step)
            display.progress(remote.losses)
            if awaited is not None and awaited.rows:
                display.event(step, f"replica {awaited.name} has joined and is taking work", "green")
                awaited = None
            elif awaited is not None and step == due_step:
                awaited.server.wait_ready()  # the next commit admits it
