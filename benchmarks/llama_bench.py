"""llama.cpp for decode.py: its own llama-bench, alone and over two of its RPC servers on loopback."""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

TIMEOUT_S = 1800
FORMATS = {16: "bf16", 8: "q8_0", 4: "q4_0"}
# By default, a server's idle threads spin for milliseconds, on cores that the other server needs.
SHORT_SPIN = {"GOMP_SPINCOUNT": "10000"}

Rates = tuple[float, float]  # tokens a second, of decoding and of a prompt


def measure(
    options: argparse.Namespace, bits: int, prompt: int
) -> Iterator[tuple[str, tuple[float, float, str]]]:
    programs, cores = options.llama / "build" / "bin", os.cpu_count() or 1
    command = [programs / "llama-bench", "-m", converted(options.llama, options.model, bits), "-o", "json"]
    command += ["-p", str(prompt), "-n", str(options.tokens), "-r", str(options.rounds)]

    def bench(*flags: str, env: Mapping[str, str] = os.environ) -> Rates:
        tests = json.loads(run(*command, *flags, env=env))
        reading, decoding = (statistics.median(test["samples_ts"]) for test in tests)
        return decoding, reading

    yield "llama.cpp, one process", (*bench("-t", str(cores)), f"-t {cores}")
    for threads, variables in [(max(1, cores // 2), {}), (cores, {}), (cores, SHORT_SPIN)]:
        with ExitStack() as stack:
            env = os.environ | variables
            addresses = [serve(stack, programs, threads, env) for _ in range(2)]
            rates = bench("-t", "1", "-ngl", "999", "--rpc", ",".join(addresses), env=env)
        setting = " ".join([f"-t {threads}", *map("=".join, variables.items())])
        yield "llama.cpp, two RPC servers", (*rates, setting)


def converted(folder: Path, model: str, bits: int) -> Path:
    if not (file := folder / f"{Path(model).name}-{FORMATS[bits]}.gguf").exists():
        partial = file.with_suffix(".partial")
        if bits == 16:
            source = model if Path(model).is_dir() else downloaded(model)
            run(
                sys.executable,
                folder / "convert_hf_to_gguf.py",
                source,
                "--outtype",
                "bf16",
                "--outfile",
                partial,
            )
        else:
            run(
                folder / "build" / "bin" / "llama-quantize",
                converted(folder, model, 16),
                partial,
                FORMATS[bits],
            )
        partial.rename(file)
    return file


def downloaded(model: str) -> str:
    from huggingface_hub import snapshot_download

    return snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.model"])


def serve(stack: ExitStack, programs: Path, threads: int, env: Mapping[str, str]) -> str:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [programs / "ggml-rpc-server", "-H", "127.0.0.1", "-p", str(port), "-t", str(threads)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    stack.callback(stack.enter_context(subprocess.Popen(command, env=env, **quiet)).kill)
    for _ in range(200):
        with socket.socket() as probe:
            if not probe.connect_ex(("127.0.0.1", port)):
                return f"127.0.0.1:{port}"
        time.sleep(0.05)
    sys.exit("llama.cpp's RPC server did not start")


def run(*command: object, env: Mapping[str, str] = os.environ) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=env, timeout=TIMEOUT_S)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout
