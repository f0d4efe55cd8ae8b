"""Walks among more nodes than a test can start: hivemind's routing tables, with no sockets."""

import asyncio
import random
import time
from types import SimpleNamespace

import pytest
from hivemind.dht.routing import RoutingTable
from hivemind.dht.storage import DHTLocalStorage
from hivemind.dht.validation import CompositeValidator

from experts.swarm.node import lookup
from experts.swarm.upstream import DHTID, MSGPackSerializer

KEYS = [b"key %d" % at for at in range(lookup.KEYS_PER_REQUEST)]


class Network:
    """Also the protocol of a client among its nodes. A node's peer id is its DHT id."""

    client_mode, bucket_size, serializer = True, 20, MSGPackSerializer

    def __init__(self, size):
        self.rng = random.Random(0)
        self.stores = {DHTID(self.rng.getrandbits(160)): DHTLocalStorage() for _ in range(size)}
        self.tables, self.dead = {}, set()
        self.keys_asked = self.values_sent = 0
        self.node = SimpleNamespace(protocol=self, node_id=DHTID(0), num_replicas=5)
        self.storage, self.record_validator = DHTLocalStorage(), CompositeValidator()
        self.routing_table = self.table_of(self.node.node_id)

    def table_of(self, node_id):
        if node_id not in self.tables:
            table = self.tables[node_id] = RoutingTable(node_id, self.bucket_size, 1)
            for other in self.rng.sample(list(self.stores), len(self.stores)):
                table.add_or_update_node(other, other)
        return self.tables[node_id]

    async def call_find(self, peer, keys):
        if peer in self.dead:
            return None
        self.keys_asked += len(keys)
        self.values_sent += sum(key in self.stores[peer] for key in keys)
        nearest = self.table_of(peer).get_nearest_neighbors
        return {key: (self.stores[peer].get(key), dict(nearest(key, self.bucket_size, peer))) for key in keys}

    async def call_store(self, peer, *columns):
        return [self.stores[peer].store(*item) for item in zip(*columns, strict=True)]

    def write(self, subkey):
        lookup._routes.clear()
        writes = [lookup.Write(key, subkey, key, time.time() + 600) for key in KEYS]
        assert len(asyncio.run(lookup.write(None, self.node, writes=writes))) == len(KEYS)

    def read(self, keys):
        found = asyncio.run(lookup.read(None, self.node, keys=keys, patience_s=600))
        return {key: {subkey: entry.value for subkey, entry in own.items()} for key, own in found.items()}

    def holders(self, key):
        return sorted(self.stores, key=DHTID.generate(source=key).xor_distance)[:5]


@pytest.fixture
def network(monkeypatch):
    monkeypatch.setattr(lookup, "_routes", {})  # a DHT that is forked later would inherit ours
    monkeypatch.setattr(lookup, "PATIENCE_S", 600)
    monkeypatch.setattr(lookup, "WALK_TIMEOUT_S", 600)
    network = Network(300)
    network.write("a")
    return network


def test_a_record_goes_to_the_five_nearest_nodes_and_is_read_while_one_lives(network):
    for key in KEYS:
        holding = {node for node, store in network.stores.items() if DHTID.generate(source=key) in store}
        assert holding == set(network.holders(key))
    network.dead = set(network.holders(KEYS[0])[:4])
    assert network.read(KEYS) == {key: {"a": key} for key in KEYS}


def test_announcing_fetches_no_records(network):
    network.write("b")
    assert network.values_sent == 0


def test_keys_cost_no_more_together_than_one_by_one(network):
    network.keys_asked = 0
    for key in KEYS:
        network.read([key])
    alone, network.keys_asked = network.keys_asked, 0
    network.read(KEYS)
    assert network.keys_asked <= 1.2 * alone
