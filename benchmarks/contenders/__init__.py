"""The contenders of calls.py. Each is a module whose `connect()` starts a server and yields a client."""

from dataclasses import dataclass

OURS = "balanced-experts"
CONTENDERS = {
    OURS: "ours",
    "torch-rpc": "torch_rpc",
    f"{OURS}-tcp": "ours_tcp",
    "torch-rpc-tcp": "torch_rpc_tcp",
    "hivemind": "hivemind_expert",
    "socket": "raw_socket",
    "local": "local",
    f"{OURS}-tls": "ours_tls",
    "tls": "raw_tls",
    f"{OURS}-libp2p": "ours_libp2p",
    "libp2p": "raw_libp2p",
}
# A shared machine's speed drifts by more than these differ, so each pair takes turns.
PAIRS = {f"{OURS}-tcp": OURS, f"{OURS}-tls": "tls", f"{OURS}-libp2p": "libp2p"}

WIDTH = 1024
ROW_BYTES = WIDTH * 4
START_TIMEOUT_S = 120.0  # importing torch on a busy machine


@dataclass(frozen=True)
class Cell:
    contender: str
    operation: str
    payload_bytes: int
    median_ms: float
    calls: int
