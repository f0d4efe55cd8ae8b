"""What we use of hivemind and the standard library beyond their documented interfaces is still there."""

import inspect
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from experts import scratch
from experts.swarm import upstream
from experts.swarm.node.channel import DhtChannel

ROOT = Path(__file__).parents[2]


async def look_into(dht, node):
    protocol = node.protocol
    for method in (
        node.p2p._client.connect,
        node.p2p._client.disconnect,
        protocol.call_find,
        protocol.call_store,
    ):
        assert inspect.iscoroutinefunction(method)
    node.blacklist.register_success(node.peer_id)
    assert protocol.serializer is upstream.SafeMsgpack and "serializer" in dir(type(protocol))
    return protocol.routing_table.peer_id_to_uid, protocol.routing_table.uid_to_peer_id


def test_hiveminds_private_names_exist(nodes):
    used = re.findall(r'[."](_[A-Za-z]\w*)', Path(upstream.__file__).read_text("utf-8"))
    assert set(used) == {"_update_lock", "_inner_pipe", "_client", "_UNIX_SOCKET_PREFIX"}, "test the new one"
    dht = nodes.full()
    with upstream.MPFuture._update_lock:
        assert dht._inner_pipe.fileno() > 2
    assert DhtChannel.of(dht).call(look_into, 10) == ({}, {})
    assert Path(DhtChannel.of(dht).daemon_socket()).is_relative_to(scratch.folder())


def test_multiprocessing_keeps_its_sockets_in_our_folder():
    code = (
        "from experts.scratch import folder, multiprocessing as m; assert folder() == m.util.get_temp_dir()"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


def test_hivemind_is_capped_below_its_next_minor_version():
    major, minor = map(int, version("hivemind").split(".")[:2])
    assert re.search(
        rf'"hivemind>=[\d.]+,<{major}\.{minor + 1}"', (ROOT / "pyproject.toml").read_text("utf-8")
    )
