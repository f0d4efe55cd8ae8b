"""Made-up swarms."""

from tests.swarm.helpers import record

GIB = 1 << 30


def listing(*records):
    pools = {}
    for one in records:
        pools.setdefault(one.uid, []).append(one)
    return pools


def mixture(layers=range(48)):
    """48 layers of 128 experts. Server `s3`, on `node-3`, has experts 48 to 63 of each."""
    model = {"model_size": 128, "model_layers": tuple(range(48)), "device": "cuda"}
    return [
        record(
            f"moe.{layer}.{expert}",
            f"s{expert // 16}",
            hostname=f"node-{expert // 16}",
            address=("127.0.0.1", 4000 + expert // 16),
            capacity=9000.0,
            demand=2.0,
            load=0.5,
            memory_bytes=80 * GIB,
            memory_used_bytes=20 * GIB,
            **model,
        )
        for layer in layers
        for expert in range(128)
    ]
