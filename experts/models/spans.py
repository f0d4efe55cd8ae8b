"""`--blocks auto`: which blocks of a model a new server should take."""

import logging
from collections import Counter

from balancer.route import weakest_span
from experts.errors import UsageError
from experts.models.block_loading import BlockLoader
from experts.swarm.records.discover import Directory
from experts.swarm.upstream import DHT

logger = logging.getLogger(__name__)


def choose_blocks(dht: DHT, loader: BlockLoader, prefix: str, budget_bytes: int, ends: bool) -> range:
    """As many as fit, where the swarm is weakest. Raises UsageError if none fits, or SwarmError."""
    reserved = loader.ends_bytes if ends else 0
    if (length := (budget_bytes - reserved) // loader.block_bytes) < 1:
        raise UsageError(
            f"--memory is {budget_bytes:,} bytes, but one block takes {loader.block_bytes:,}"
            + f", and the embedding and head {reserved:,}" * ends
        )
    listed, count = Directory.of(dht).pools(), loader.config.num_hidden_layers
    pools = [
        [
            record
            for record in listed.get(f"{prefix.removesuffix('.')}.{index}", ())
            if record.state == "serving"
        ]
        for index in range(count)
    ]
    # A token passes all of a server's blocks, so each gets a share of its device.
    hosted = Counter(record.id for pool in pools for record in pool)
    span = weakest_span([sum((r.capacity or 0.0) / hosted[r.id] for r in pool) for pool in pools], length)
    logger.warning("taking blocks %d:%d of %d", span.start, span.stop, count)
    return span
