"""What a server says about each of its replicas, and their names: a prefix and an index."""

import re
from dataclasses import dataclass
from typing import NamedTuple

LEFT_OUT = "left out"  # the state of a replica that gave NaN or inf where another did not

_INDEX = re.compile(r"0|[1-9][0-9]{0,8}")


@dataclass(frozen=True)
class ReplicaRecord:
    """One replica, as its server last published it."""

    uid: str  # the expert, such as "ffn.0"
    id: str  # the server's id, new at each start; a server has at most one replica of an expert
    address: tuple[str, int]  # of the direct carrier; ("", 0) if the server takes no inbound connection
    identity: str  # equal on replicas that give the same numbers
    protocol: int  # the frame version that the server speaks
    started: float  # wall-clock time, only ever compared with other servers'
    state: str = "serving"  # only "serving" takes new calls
    train: str = "frozen"
    device: str = "cpu"  # the device's type
    capacity: float | None = None  # forward rows per busy second; None until measured
    unit: str = "rows"  # or "tokens", for the blocks of a language model
    backward_capacity: float | None = None
    fixed_s: float = 0.0  # what a forward costs before its first row
    load: float = 0.0  # the share of recent time that the device was busy
    cpu_share: float = 0.0  # of its host's cores, that it uses while it computes
    rowwise: bool = False
    version: tuple[int, int, int, int] = (0, 0, 0, 0)  # of a trained expert's weights; the last is the step
    note: str = ""  # why it is not serving
    demand: float = 0.0  # forward rows per second that it has lately served
    hostname: str = ""  # for people to read, and to tell which servers share their cores
    metrics_port: int = 0  # on the address's host, if the server has --metrics-port
    p2p: tuple[str, ...] = ()  # its own libp2p address, and then its relays'
    model: str = ""  # this and the next six are its Origin, if it is part of a checkpoint
    source: str = ""
    dtype: str = ""
    packing: str = ""
    digests: tuple[str, ...] = ()
    model_size: int = 0
    model_layers: tuple[int, ...] = ()
    batch_norm: bool = False  # so not even a mixture may divide its rows
    memory_bytes: int = 0  # that its server's device has
    memory_used_bytes: int | None = None  # of those, by its server


class Origin(NamedTuple):
    """The checkpoint that a hosted module is part of. The module has it as its attribute `origin`."""

    model: str = ""  # the checkpoint's fingerprint
    source: str = ""  # its name or folder, for people to read
    dtype: str = ""  # that it is served in
    packing: str = ""  # the format in which its weights are quantized, if they are
    digests: tuple[str, ...] = ()  # of an expert's weights, for a client that has them in memory
    model_size: int = 0  # how many experts the whole model has under this one's prefix; 0 if unknown
    model_layers: tuple[int, ...] = ()  # of a mixture: all layers that have experts, each under `NAME.LAYER.`


def origin_of(module: object) -> Origin:
    origin = getattr(module, "origin", None)
    return origin if isinstance(origin, Origin) else Origin()


def prefix_of(uid: str) -> str:
    return uid.rstrip("0123456789")


def index_of(uid: str) -> int | None:
    """None for a name that no client would ask for, such as `ffn.07`."""
    digits = uid[len(prefix_of(uid)) :]
    return int(digits) if _INDEX.fullmatch(digits) else None


def natural(name: str) -> list[tuple[int, str]]:
    """A sort key that puts 9 before 10."""
    return [(len(part) if i % 2 else 0, part) for i, part in enumerate(re.split(r"([0-9]+)", name))]
