"""How many experts each prefix should have, as records tell. So what was never seen can be missed."""

import re
from collections.abc import Iterable, Mapping

from experts.swarm.records import ReplicaRecord, prefix_of

MAX_EXPECTED = 1 << 17  # experts in all, since a record may hold any number: five of the largest models

_LAYER = re.compile(r"(?<=\.)[0-9]+\.\Z")


def family_of(prefix: str) -> str:
    """`model.*.` for `model.3.`: the layers of a mixture of experts belong together."""
    return _LAYER.sub("*.", prefix)


def model_sizes(
    records: Iterable[ReplicaRecord], before: Mapping[str, int], uids: Iterable[str]
) -> dict[str, int]:
    """By prefix. A size that was told `before` holds for as long as one of `uids` is of that model."""
    told: dict[str, int] = {}
    layered: dict[tuple[str, tuple[int, ...]], int] = {}
    for prefix, size, layers in {(prefix_of(r.uid), r.model_size, r.model_layers) for r in records}:
        if size:
            told[prefix] = max(size, told.get(prefix, 0))
            if layers and _LAYER.search(prefix):
                model = (_LAYER.sub("", prefix), layers)
                layered[model] = min(size, layered.get(model, size))
    implied = {f"{name}{layer}.": size for (name, layers), size in layered.items() for layer in layers}
    families = set(map(family_of, set(map(prefix_of, uids))))
    kept = {prefix: size for prefix, size in before.items() if family_of(prefix) in families}
    sizes, left = {}, MAX_EXPECTED
    for prefix, size in sorted((kept | implied | told).items(), key=lambda item: item[::-1]):
        if (left := left - size) >= 0:
            sizes[prefix] = size
    return sizes
