"""The gateway's throughput for one request at a time and for 16 at once, beside `transformers serve`.

    python benchmarks/gateway.py [--model NAME_OR_PATH] [--skip-peer] [--skip-faults] [--alone COUNT]

The gateway has two block servers and a spare for each, all on this machine's cores. Then the server in use is
killed under load, and 500 requests are sent at once. Exits 1 if a request fails. Memory figures need Linux.
"""

import argparse
import asyncio
import json
import os
import random
import socket
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import psutil
import transformers
from commands import EXPERTS, START_TIMEOUT_S, await_ready, running, swarm

TOPICS = ["the sea", "a city", "bread", "trains", "the moon", "chess", "bees", "rain"]
SETTINGS = [{"temperature": 0}, {"temperature": 0.7}, {"temperature": 0.8, "top_p": 0.9}, {"temperature": 1}]


def mixed_requests(model: str) -> list[dict[str, Any]]:
    rng, requests = random.Random(0), []
    for index in range(16):
        prompt = f"Write a long essay about {TOPICS[index % 8]}." + " Give many details." * rng.randint(0, 5)
        own = {"max_tokens": rng.choice([64, 96, 128]), "seed": index, **SETTINGS[index % 4]}
        requests.append({"model": model, "messages": [{"role": "user", "content": prompt}], **own})
    return requests


async def send(url: str, requests: list[dict[str, Any]], at_once: int) -> list[tuple[httpx.Response, float]]:
    """Each response, and how long it took."""
    turns, limits = (
        asyncio.Semaphore(at_once),
        httpx.Limits(max_connections=None, max_keepalive_connections=0),
    )
    async with httpx.AsyncClient(base_url=url, timeout=1800, limits=limits, trust_env=False) as client:

        async def one(request: dict[str, Any]) -> tuple[httpx.Response, float]:
            async with turns:
                started = time.perf_counter()
                return await client.post("/v1/chat/completions", json=request), time.perf_counter() - started

        return await asyncio.gather(*map(one, requests))


async def timed(url: str, requests: list[dict[str, Any]], at_once: int) -> tuple[float, list[str]]:
    """New tokens a second, and the texts."""
    started = time.perf_counter()
    answers = [response.raise_for_status().json() for response, _ in await send(url, requests, at_once)]
    rate = sum(answer["usage"]["completion_tokens"] for answer in answers) / (time.perf_counter() - started)
    return rate, [answer["choices"][0]["message"]["content"] for answer in answers]


async def compare(name: str, url: str, requests: list[dict[str, Any]], count: int) -> list[str]:
    """Only the first `count` requests are sent alone too."""
    await send(url, [{**requests[0], "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}], 1)
    together, texts = await timed(url, requests, 16)  # first, so that no cache has their prompts
    alone, expected = await timed(url, requests[:count], 1)
    same = sum(map(str.__eq__, texts, expected))
    print(
        f"| {name} | {alone:.1f} | {together:.1f} ({together / alone:.1f}x) | {same} of {count} |", flush=True
    )
    return expected


async def ours(options: argparse.Namespace, requests: list[dict[str, Any]]) -> list[str]:
    count = transformers.AutoConfig.from_pretrained(options.model).num_hidden_layers
    common = ["--model", options.model, "--dtype", options.dtype]
    halves = [["--blocks", span] for span in (f"0:{count // 2}", f"{count // 2}:{count}")]
    with (
        swarm(common, *halves, *halves) as (peers, servers),
        running(*EXPERTS, "gateway", *common, "--peers", peers, "--port", "0") as gateway,
    ):
        url, process = await_ready(gateway)["http"], psutil.Process(gateway.pid)
        expected = await compare("experts gateway", url, requests, options.alone)
        if options.skip_faults:
            return []

        load, watched = (
            asyncio.create_task(timed(url, requests, 16)),
            [psutil.Process(s.pid) for s in servers],
        )
        for pause_s in (2, 2):  # the second reading covers the second pause
            await asyncio.sleep(pause_s)
            busy = [one.cpu_percent() for one in watched]
        assert not load.done(), "the load ended before the kill"
        servers[busy.index(max(busy))].kill()
        same = sum(map(str.__eq__, (await load)[1], expected))

        held = f"{same} of {len(expected)} texts held"
        notes = [f"With the busiest server killed under load, no request failed, and {held}."]
        for _ in range(3):
            results = await send(url, [{**requests[0], "max_tokens": 8}] * 500, 500)
            statuses = Counter(response.status_code for response, _ in results)
            slowest = max(took for response, took in results if response.status_code == 503)
            memory = process.memory_info().rss / 1e6
            notes.append(
                f"500 at once: {json.dumps(statuses)}, each 503 within {slowest:.1f} s; {memory:.0f} MB."
            )
            if statuses.keys() - {200, 503}:
                sys.exit(notes[-1])
        return notes


async def peer(options: argparse.Namespace, requests: list[dict[str, Any]], *flags: str) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [str(Path(sys.executable).with_name("transformers")), "serve", options.model, *flags]
    command += ["--host", "127.0.0.1", "--port", str(port), "--dtype", options.dtype, "--device", "cpu"]
    name, url = " ".join(["transformers serve", *flags[:1]]), f"http://127.0.0.1:{port}"
    with running(*command, "--log-level", "error", env=os.environ) as server:
        deadline = time.monotonic() + START_TIMEOUT_S
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                httpx.get(f"{url}/health", trust_env=False)
                break
            await asyncio.sleep(0.5)
        try:
            await compare(name, url, requests, options.alone)
        except httpx.HTTPError as error:
            print(f"| {name} | failed: {error!r:.80} | | |")


async def main(options: argparse.Namespace) -> None:
    requests = mixed_requests(options.model)
    print("| tokens/s | one at a time | 16 at once | same text as alone |\n| --- | ---: | ---: | ---: |")
    notes = await ours(options, requests)
    if not options.skip_peer:
        await peer(options, requests, "--continuous-batching")
    print("", *notes, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--skip-peer", action="store_true")
    parser.add_argument("--skip-faults", action="store_true", help="no kill, and no bursts")
    parser.add_argument(
        "--alone", type=int, choices=range(1, 17), default=16, metavar="COUNT", help="to send one at a time"
    )
    asyncio.run(main(parser.parse_args()))
