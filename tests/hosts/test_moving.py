"""A server follows its machine's address, but onto no network that its operator did not choose."""

import pytest

from experts import hosts


@pytest.mark.parametrize(
    ("host", "announce", "now", "expected"),
    [
        ("127.0.0.1", None, "10.0.0.9", ("127.0.0.1", "")),
        ("0.0.0.0", None, "10.5.0.9", ("0.0.0.0", "10.5.0.9")),
        ("0.0.0.0", "nat.test", "10.5.0.9", ("0.0.0.0", "nat.test")),
        ("10.0.0.2", None, "10.0.0.9", ("10.0.0.9", "10.0.0.9")),
        ("10.0.0.2", "nat.test", "10.0.0.9", ("10.0.0.9", "nat.test")),
        ("10.0.0.2", None, "10.5.0.9", ("10.0.0.2", "")),
        ("laptop.test", None, "10.5.0.9", ("10.5.0.9", "laptop.test")),
        ("laptop.test", None, "127.0.1.1", ("10.0.0.2", "laptop.test")),
    ],
)
def test_where_it_listens_and_what_it_publishes_there_and_back(monkeypatch, host, announce, now, expected):
    own, peers = "10.0.0.2", ["10.0.0.1"]
    monkeypatch.setattr(hosts, "own_address", lambda *_: own)
    monkeypatch.setattr(hosts, "is_own", lambda ip: ip == own)
    monkeypatch.setattr(hosts, "resolve", lambda name, _: own if name.endswith(".test") else name)
    first = hosts.locate(host, announce, peers)
    own = now
    moved = hosts.relocate(first, first, peers)
    assert (moved.ip, moved.public) == expected
    own = "10.0.0.2"
    assert hosts.relocate(first, moved, peers) == first
