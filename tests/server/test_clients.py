from experts.server.compute.graphs import Graph, HeldGraphs
from experts.server.compute.sessions import Sessions
from experts.server.net.handler import RequestHandler


def test_a_client_is_connected_until_its_last_connection_closes_and_each_takes_only_its_own_graphs():
    service = RequestHandler("server", {}, HeldGraphs(4), Sessions(0), None)
    for request_id, connection in enumerate(["evicted", "first", "first", "second", "second"]):
        service.greet({"server": "server", "client": "a"}, connection)
        service.graphs.hold(("a", request_id), Graph([], [], [], 1, (), (), 1, [], connection))
    assert service.graphs.take(("a", 1))
    for connection, graphs in [("evicted", 3), ("never greeted", 3), ("first", 2)]:
        service.part_with(connection)
        assert service.connected("a")
        assert len(service.graphs) == graphs
    service.greet({"server": "server", "client": "b"}, "second")
    assert (service.connected("a"), service.connected("b"), len(service.clients)) == (False, True, 1)
    service.part_with("second")
    assert (service.connected("b"), len(service.clients), service.graphs.nbytes) == (False, 0, 0)
