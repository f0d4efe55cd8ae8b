import math
import pickle
import random

import msgpack
import pytest

from experts.swarm.records import layout
from tests.swarm.helpers import record


def edited(**shared):
    version, fields, columns = msgpack.unpackb(layout.encode([record()]))
    return msgpack.packb([version, {**fields, **shared}, columns])


def test_records_come_back_as_they_were_written():
    records = [record(f"ffn.{i}", capacity=i * 1.5 or None, rowwise=i == 1) for i in range(3)]
    assert layout.decode(layout.encode(records), "ffn.", "a") == (records, None)


def test_a_tombstone_has_no_records_and_no_fault():
    assert layout.decode(layout.encode([]), "ffn.", "a") == ([], None)


def test_what_replicas_share_is_written_once():
    assert len(layout.encode([record(f"ffn.{i}") for i in range(200)])) < 200 * 10


def test_a_record_that_tells_no_model_size_or_memory_is_read():
    version, fields, columns = msgpack.unpackb(layout.encode([record()]))
    for name in ("model_size", "model_layers", "memory_bytes", "memory_used_bytes"):
        del fields[name]
    assert layout.decode(msgpack.packb([version, fields, columns]), "ffn.", "a") == ([record()], None)


def test_unknown_fields_are_ignored():
    assert layout.decode(edited(colour=[1, {"a": 2}]), "ffn.", "a") == ([record()], None)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("capacity", math.nan),
        ("capacity", math.inf),
        ("capacity", -1.0),
        ("capacity", "fast"),
        ("load", None),
        ("protocol", True),
        ("protocol", 1.5),
        ("rowwise", 1),
        ("identity", b"bytes"),
        ("address", ["", 4000]),
        ("address", ["no such/host", 4000]),
        ("address", ["127.0.0.1", 70000]),
        ("address", ["127.0.0.1"]),
    ],
)
def test_a_silly_value_is_refused_by_name(name, value):
    records, fault = layout.decode(edited(**{name: value}), "ffn.", "a")
    assert records == []
    assert name in fault


def test_one_bad_replica_does_not_hide_its_neighbours():
    good, bad, misplaced = record("ffn.0", capacity=1.0), record("ffn.1", capacity=-1.0), record("moe.0")
    assert layout.decode(layout.encode([good, bad, misplaced]), "ffn.", "a") == (
        [good],
        "its capacity is -1.0",
    )


def test_another_version_is_named():
    assert "version 99" in layout.decode(msgpack.packb([99, "anything"]), "ffn.", "a")[1]


@pytest.mark.parametrize("value", [b"", pickle.dumps([record()]), msgpack.packb([1, {}, {"uid": ["ffn.0"]}])])
def test_what_is_not_a_record_is_refused(value):
    records, fault = layout.decode(value, "ffn.", "a")
    assert records == []
    assert fault


def test_damaged_bytes_never_raise():
    rng, sound = random.Random(0), layout.encode([record("ffn.0", capacity=2.0), record("ffn.1")])
    for _ in range(5000):
        damaged = bytearray(sound)
        for _ in range(rng.randint(1, 3)):
            damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        assert len(layout.decode(bytes(damaged), "ffn.", "a")[0]) <= 2
