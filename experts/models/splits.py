"""A model is spread by its experts or by its blocks. This finds out which a swarm serves."""

import time
from contextlib import suppress
from typing import Literal

from experts.errors import SwarmError
from experts.models.mixtures.loading import CheckpointExperts, why_not_by_experts
from experts.models.storage.checkpoint import Checkpoint
from experts.swarm.records.discover import Directory
from experts.swarm.upstream import DHT

Split = Literal["experts", "blocks"]

_LOOK_S = 0.5


def usual_split(checkpoint: Checkpoint) -> Split:
    return "blocks" if why_not_by_experts(checkpoint.config) else "experts"


def served_split(dht: DHT, checkpoint: Checkpoint, prefix: str | None, wait_s: float = 0.0) -> Split:
    """The one that has servers. Of both, the experts, unless some are missing and no block is.

    It waits up to `wait_s` for a first server, and with none it takes the usual one.
    """
    if usual_split(checkpoint) == "blocks":
        return "blocks"
    deadline = time.monotonic() + wait_s
    while not any(found := _served_uids(dht, checkpoint, prefix)) and time.monotonic() < deadline:
        time.sleep(_LOOK_S)
    experts, blocks = found
    if not (experts and blocks):
        return "blocks" if blocks else "experts"
    layers = {uid.rpartition(".")[2] for uid in blocks if ".ends." not in uid}
    if len(layers) < checkpoint.config.get_text_config(decoder=True).num_hidden_layers:
        return "experts"
    return "experts" if experts.issuperset(CheckpointExperts(checkpoint, None, prefix=prefix)) else "blocks"


def _served_uids(dht: DHT, checkpoint: Checkpoint, prefix: str | None) -> tuple[set[str], set[str]]:
    """Of its experts, and of its blocks."""
    experts, blocks = set[str](), set[str]()
    start = f"{prefix.removesuffix('.')}." if prefix else ""
    with suppress(SwarmError):  # calls will wait for the swarm, and say so
        for uid, pool in Directory.of(dht).pools().items():
            for record in pool:
                if record.model == checkpoint.fingerprint and uid.startswith(start):
                    (blocks if record.unit == "tokens" else experts).add(uid)
    return experts, blocks
