"""Whatever a peer sends, a parser gives a valid result or a FrameError."""

from contextlib import suppress

import msgpack
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from experts.errors import FrameError
from tests.wire.parsers import ON_BYTES

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
each_parser = pytest.mark.parametrize("name", ON_BYTES)

GONE = object()
EDGES = [*range(-1, 9), 2**31, 2**61, 2**63, 2**64 - 1, -(2**63), None, True, 1.0, float("nan"), "", "a", b""]
EDGES += ["float32", [], {}, {"a": 1}, [[]], msgpack.ExtType(1, b""), msgpack.Timestamp(1)]
values = st.recursive(
    st.sampled_from(EDGES) | st.floats() | st.text(max_size=4) | st.binary(max_size=4),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=6,
)


def survive(name, data):
    with suppress(FrameError):
        ON_BYTES[name][0](data)


def split(name):
    """The bytes before the msgpack in a sound input, and its value."""
    sound = ON_BYTES[name][1]
    at = sound.index(b"\x92") if name == "frame" else 0
    return sound[:at], msgpack.unpackb(sound[at:])


def variants(value, new):
    """`value` with each of its parts in turn replaced by `new`, or left out."""
    if new is not GONE:
        yield new
    if type(value) in (list, dict):
        for key in range(len(value)) if type(value) is list else value:
            for part in [*variants(value[key], new), *[GONE] * (new is GONE)]:
                copy = value.copy()
                copy[key] = part
                if part is GONE:
                    del copy[key]
                yield copy


@each_parser
def test_the_sound_input_is_accepted(name):
    check, sound = ON_BYTES[name]
    check(sound)


@each_parser
def test_an_edge_value_or_a_gap_in_any_place_is_survived(name):
    start, sound = split(name)
    for new in [GONE, *EDGES]:
        for value in variants(sound, new):
            survive(name, start + msgpack.packb(value))


@each_parser
@seeded
@given(values, st.integers(0, 10_000))
def test_any_value_in_any_place_is_survived(name, new, place):
    start, sound = split(name)
    places = list(variants(sound, new))
    survive(name, start + msgpack.packb(new))
    survive(name, start + msgpack.packb(places[place % len(places)]))


@each_parser
@seeded
@given(st.binary(max_size=30), st.integers(0, 10_000), st.integers(0, 3))
def test_any_bytes_in_any_place_are_survived(name, new, place, dropped):
    sound = ON_BYTES[name][1]
    at = place % len(sound)
    for data in (new, sound[:at], sound[:at] + new[:dropped] + sound[at + dropped :]):
        survive(name, data)
