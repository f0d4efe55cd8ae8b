"""LoRA on the experts of a quantized MoE, under TRL's SFTTrainer, beside local peft.

    python benchmarks/adapters.py tune    # through kills: losses, held-out loss, the saved adapter, memory
    python benchmarks/adapters.py speed   # tokens a second and bytes a step, by blocks and by experts
    python benchmarks/adapters.py kills   # what a kill each minute costs, with paced spare servers

The text is the prose of Python's documentation. Servers have `--quantize int4`, and local peft has the values
that they unpack. Exits 1 if a target is missed.
"""

import argparse
import math
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psutil
import transformers
from tuning.fleet import Swarm
from tuning.job import Settings, continuation, job, unpacked_model

from experts_cli.demo.text import python_documentation

SPEED_TARGETS = {"blocks": 0.85, "experts": 0.70}
LOSS_TOLERANCE = 0.01  # a step's loss moves by twenty times that from batch to batch
PACED_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_hidden_layers": 6,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
Checks = dict[str, bool]


def settings_of(options: argparse.Namespace, split: str, **changes: Any) -> Settings:
    given = {name: getattr(options, name, None) for name in ("model", "dtype", "rank", "batch", "length")}
    return Settings(**given | {"split": split} | changes)


def serving(settings: Settings, parts: int) -> tuple[list[str], list[list[str]]]:
    """The flags of all servers, and those of each part's."""
    config = transformers.AutoConfig.from_pretrained(settings.model)
    count = config.num_hidden_layers if settings.split == "blocks" else config.num_local_experts
    common = ["--model", settings.model, "--dtype", settings.dtype, "--quantize", "int4"]
    spans = [f"{count * at // parts}:{count * (at + 1) // parts}" for at in range(parts)]
    return common, [[f"--{settings.split}", span] for span in spans]


def tune(options: argparse.Namespace, split: str, folder: Path) -> Checks:
    import peft

    settings = settings_of(options, split, steps=options.steps, output=str(folder / "local"))

    def run_locally() -> list[dict[str, Any]]:
        theirs.ready()
        return [theirs.advance() for _ in range(options.steps + 1)]

    with ThreadPoolExecutor(1) as threads, ExitStack() as stack:  # nothing is timed, so both run at once
        theirs = stack.enter_context(job(settings))
        running_locally = threads.submit(run_locally)
        swarm = Swarm(stack, *serving(settings, options.servers))
        ours = stack.enter_context(job(settings._replace(peers=swarm.peers, output=str(folder / "remote"))))
        ours.ready()
        with swarm.killing(options.every):
            remote = [ours.advance() for _ in range(options.steps)]
        end = ours.advance()
        *local, local_end = running_locally.result()
    model = unpacked_model(settings)
    third, untuned = 2 * model.num_parameters() / 3, continuation(model, options.model)
    plain = continuation(peft.PeftModel.from_pretrained(model, folder / "remote"), options.model)

    print(f"\n| loss | by {split} | local peft |\n| --- | ---: | ---: |")
    for step, (one, other) in enumerate(zip(remote, local, strict=True), 1):
        print(f"| step {step} | {one['loss']:.4f} | {other['loss']:.4f} |")
    for when in ("before", "after"):
        print(f"| held out, {when} | {end[when]:.4f} | {local_end[when]:.4f} |")
    apart = max(abs(one["loss"] - other["loss"]) for one, other in zip(remote, local, strict=True))
    server, client = max(host.resident_bytes for host in swarm.hosts), end["weight_bytes"]
    print(f"\nUntuned: {untuned!r}\nThrough the swarm: {end['text']!r}\nIn plain peft: {plain!r}\n")
    restarts = ", ".join(f"{seconds:.0f}" for seconds in swarm.restarts_s)
    return {
        f"{len(swarm.restarts_s)} servers were killed, and back after {restarts} s": bool(restarts),
        f"losses are within {apart:.1e} of local peft's": apart < LOSS_TOLERANCE,
        "the held-out loss falls": end["after"] < end["before"],
        "the saved adapter gives the same text in plain peft, and not the base's": (
            end["text"] == plain != untuned
        ),
        f"the client's weights take {client / 1e6:.0f} MB, of {third / 1e6:.0f} allowed": client <= third,
        f"a whole server takes {server / 1e6:.0f} MB once it is ready": server <= third,
    }


def expected_bytes(settings: Settings, servers: int, adapter_bytes: int) -> float:
    """Of one step, both ways, as docs/adapters.md works them out."""
    config = transformers.AutoConfig.from_pretrained(settings.model)
    value = 4 if settings.dtype == "float32" else 2
    row, adapter = config.hidden_size * value, adapter_bytes / 4 * value  # peft keeps it in float32
    if settings.split == "blocks":
        token = 4 * servers * row
    else:
        reached = servers * (1 - (1 - 1 / servers) ** config.num_experts_per_tok)
        token = 6 * config.num_hidden_layers * reached * row
    return settings.batch * settings.length * token + 2 * adapter  # on one host, batches travel whole


def speed(options: argparse.Namespace) -> Checks:
    def loopback_bytes() -> int:
        return psutil.net_io_counters(pernic=True)["lo"].bytes_sent

    os.environ["EXPERTS_SHARED_MEMORY"] = "0"  # as between hosts, and so that every byte is counted
    settings = {split: settings_of(options, split, steps=options.steps + 1) for split in options.split}
    with ExitStack() as stack:
        jobs = {"local": stack.enter_context(job(settings[options.split[0]], env=os.environ))}
        for split, own in settings.items():
            swarm = Swarm(stack, *serving(own, options.servers))
            jobs[split] = stack.enter_context(job(own._replace(peers=swarm.peers)))
        for one in jobs.values():
            one.ready()
        steps: dict[str, list[dict[str, Any]]] = {name: [] for name in jobs}
        for _ in range(options.steps + 1):  # the first warms up
            for name, one in jobs.items():
                before = loopback_bytes()
                steps[name].append(one.advance() | {"bytes": loopback_bytes() - before})
        adapter_bytes = jobs["local"].advance()["adapter_bytes"]

    rates = {
        name: statistics.median(one["tokens"] / one["seconds"] for one in own[1:])
        for name, own in steps.items()
    }
    print("\n| | tokens/s | MB a step, on the loopback | worked out |\n| --- | ---: | ---: | ---: |")
    print(f"| local peft | {rates['local']:.1f} | | |")
    for split, own in settings.items():
        moved = statistics.median(one["bytes"] for one in steps[split][1:])
        rate = f"{rates[split]:.1f} ({rates[split] / rates['local']:.0%})"
        due = expected_bytes(own, options.servers, adapter_bytes)
        print(f"| by {split} | {rate} | {moved / 1e6:.0f} | {due / 1e6:.0f} |")
    print(f"\nThe adapter has {adapter_bytes / 1e6:.0f} MB.\n")
    return {
        f"by {split}, a step has {target:.0%} of local peft's speed": rates[split] >= target * rates["local"]
        for split, target in SPEED_TARGETS.items()
        if split in rates
    }


def kills(options: argparse.Namespace, split: str, folder: Path) -> Checks:
    # A small vocabulary, or the client's head would take most of a step and hide the servers' time.
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer = tokenizer.train_new_from_iterator([python_documentation()], 1024)
    config = transformers.AutoConfig.from_pretrained(options.model, vocab_size=len(tokenizer), **PACED_SHAPE)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    settings = settings_of(options, split, model=str(folder), steps=10**6)
    paced = [sys.executable, str(Path(__file__).with_name("tuning") / "paced.py"), str(options.pace)]
    with ExitStack() as stack:
        common, parts = serving(settings, 2)
        # In turns, each times itself alone, as on a host of its own. An idle spare would hide a kill's cost.
        swarm = Swarm(stack, common, parts * 2, paced, in_turns=True)
        ours = stack.enter_context(job(settings._replace(peers=swarm.peers)))
        ours.ready()

        def step_s(for_s: float) -> float:
            until, seconds = time.monotonic() + for_s, []
            while time.monotonic() < until:
                seconds.append(ours.advance()["seconds"])
            return statistics.mean(seconds)

        step_s(options.calm / 2)  # warms up
        calm_s = step_s(options.calm)
        with swarm.killing(options.every):
            killed_s = step_s(options.every * options.kills)
    cost, count = 1 - calm_s / killed_s, len(swarm.restarts_s)
    print("\n| | a step, s | with kills, s | kills | a restart, s | cost |\n| --- |" + " ---: |" * 5)
    restart_s = statistics.mean(swarm.restarts_s or [math.nan])
    print(f"| by {split} | {calm_s:.2f} | {killed_s:.2f} | {count} | {restart_s:.1f} | {cost:.1%} |\n")
    return {f"a kill every {options.every:g} s costs under 10%": cost < 0.1 and count > 0}


def main(options: argparse.Namespace) -> None:
    checks = speed(options) if options.what == "speed" else {}
    for split in options.split if options.what != "speed" else ():
        with tempfile.TemporaryDirectory() as folder:
            found = {"tune": tune, "kills": kills}[options.what](options, split, Path(folder))
        checks |= {f"by {split}, {name}": met for name, met in found.items()}
    for name, met in checks.items():
        print("met   " if met else "MISSED", name)
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["tune", "speed", "kills"])
    parser.add_argument("--split", nargs="+", choices=SPEED_TARGETS, default=list(SPEED_TARGETS))
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="bfloat16")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=256, help="tokens in each text")
    parser.add_argument("--steps", type=int, default=12, help="tune, speed")
    parser.add_argument("--servers", type=int, default=3, help="tune, speed: each has a part of the model")
    parser.add_argument("--every", type=float, default=60.0, metavar="SECONDS", help="between kills")
    parser.add_argument("--kills", type=int, default=2, help="kills: how many intervals are timed")
    parser.add_argument("--calm", type=float, default=20.0, metavar="SECONDS", help="kills: timed with none")
    parser.add_argument("--pace", type=float, default=3000.0, help="kills: rows a second of each server")
    main(parser.parse_args())
