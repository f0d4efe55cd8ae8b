from experts.server.compute.graphs import Graph, HeldGraphs
from experts.server.compute.sessions import Sessions
from experts.server.net.connection import Clients


def test_a_client_is_connected_until_its_last_connection_closes_and_each_takes_only_its_own_graphs():
    clients = Clients(graphs := HeldGraphs(4), Sessions(0))
    for request_id, connection in enumerate(["evicted", "first", "first", "second", "second"]):
        clients.add(connection, "a")
        graphs.hold(("a", request_id), Graph([], [], [], 1, (), (), 1, [], owner=connection))
    assert graphs.take(("a", 1))
    for connection, held in [("evicted", 3), ("never added", 3), ("first", 2)]:
        clients.remove(connection)
        assert "a" in clients
        assert len(graphs) == held
    clients.add("second", "b")
    assert ("a" in clients, "b" in clients, len(clients)) == (False, True, 1)
    clients.remove("second")
    assert ("b" in clients, len(clients), graphs.nbytes) == (False, 0, 0)
