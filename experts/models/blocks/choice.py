"""`--blocks auto`: a server takes as many blocks as fit, where the swarm is weakest."""

import logging
import statistics
from collections import Counter, defaultdict

from balancer.route import weakest_span
from experts.errors import UsageError
from experts.models.blocks.loading import BlockLoader
from experts.swarm.records.claims import SpanClaim
from experts.swarm.records.discover import Directory
from experts.swarm.upstream import DHT

logger = logging.getLogger(__name__)


def choose_blocks(
    dht: DHT, loader: BlockLoader, prefix: str, budget_bytes: int, ends: bool, server_id: str
) -> range:
    """It counts on the servers that are still loading theirs. Raises UsageError or SwarmError."""
    reserved, sizes = loader.ends_bytes if ends else 0, loader.sizes()
    if budget_bytes - reserved < min(sizes):
        raise UsageError(
            f"--memory is {budget_bytes:,} bytes, but one block takes {min(sizes):,}"
            + f", and the embedding and head {reserved:,}" * ends
        )
    origin, prefix = loader.checkpoint.origin(loader.dtype), prefix.removesuffix(".")
    kind = (origin.model, origin.dtype, origin.packing)

    def choose(claimed: dict[str, range]) -> range:
        listed = Directory.of(dht).pools()
        rates = {
            (record.id, index): record.capacity or 0.0
            for index in range(len(sizes))
            for record in listed.get(f"{prefix}.{index}", ())
            if record.state == "serving" and (record.model, record.dtype, record.packing) == kind
        }
        usual = statistics.mean(rates.values()) if rates else 1.0
        rates = {(server, index): usual for server, span in claimed.items() for index in span} | rates
        # A token passes all of a server's blocks, so each gets a share of its device.
        hosted, capacities = Counter(server for server, _ in rates), defaultdict[int, float](float)
        for (server, index), rate in rates.items():
            capacities[index] += rate / hosted[server]
        return weakest_span(
            [capacities[index] for index in range(len(sizes))], sizes, budget_bytes - reserved
        )

    span = SpanClaim(dht, " ".join([prefix, *kind]), server_id, choose).span
    logger.warning("taking blocks %d:%d of %d", span.start, span.stop, len(sizes))
    return span
