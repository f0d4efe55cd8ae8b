"""Each parser of a peer's bytes, with what must hold of its result. Shared with tests/fuzz.py.

A check may raise FrameError. Anything else is a finding.
"""

from contextlib import suppress

import msgpack
import torch

from experts.client.stock.signature import Signature
from experts.errors import ExpertsError, FrameError
from experts.server.compute.execution import Program
from experts.server.compute.sessions import StepRequest
from experts.swarm.records import ReplicaRecord, layout
from experts.wire import frames, messages, orders, schema
from experts.wire.frames import Frame, Op, Prefix

TENSORS = [torch.zeros(2, 3, 4), torch.zeros(2, 3, dtype=torch.int64)]
CALL = messages.flatten(((TENSORS[0],), {"mask": TENSORS[1]}))[0]
_ALLOCATED_BYTES = 1 << 16


def frame(data):
    prefix = frames.decode_prefix(data[: frames.PREFIX.size].ljust(frames.PREFIX.size, b"\0"))
    assert prefix.header_bytes <= frames.MAX_HEADER_BYTES
    head = frames.decode_head(prefix, data[frames.PREFIX.size :])
    assert sum(spec.nbytes for spec in head.specs) == prefix.payload_bytes <= frames.MAX_BYTES


def description(value):
    spec = frames.check_description(value)
    assert 0 <= spec.nbytes <= frames.MAX_BYTES
    if spec.nbytes <= _ALLOCATED_BYTES:
        tensor = frames.allocate(spec := frames.decoded(spec))
        assert (list(tensor.shape), tensor.untyped_storage().nbytes()) == (spec.shape, spec.nbytes)


def tree(value):
    rebuilt = messages.unflatten(value, TENSORS)
    again, leaves = messages.flatten(rebuilt)  # a server may pass it on, or return it
    msgpack.packb(again, unicode_errors="surrogatepass")
    assert len(leaves) <= len(TENSORS)
    repr(messages.unflatten(value, range(len(TENSORS))))  # error messages quote it


def described(value):
    schema.read_schema(value)
    for name, shape in value[1] if value else ():
        assert name in frames.DTYPES
        assert all(size is None or (type(size) is int and size >= 0) for size in shape)
    per_row = schema.per_row_inputs(value, CALL, TENSORS)
    assert per_row is None or len(per_row) == len(TENSORS)


def header(value):
    if type(value) is not dict:  # as decode_head makes sure
        return
    with suppress(FrameError):
        assert isinstance(messages.read_error(value), ExpertsError)
    with suppress(FrameError):
        assert messages.read_mode(value).autocast in (None, "float16", "bfloat16")
    with suppress(FrameError):
        assert set(messages.indices(value, "wanted", 2)) <= {0, 1}
    with suppress(FrameError):
        assert 0 <= messages.amounts(value, ["compute_s"])[0] < float("inf")
    with suppress(FrameError):
        assert len(messages.versions(value, 2)) == 2
    with suppress(FrameError):
        assert type(messages.optional(value, "random_state", bytes)) in (bytes, type(None))


def body(value):
    message = Frame(Op.SEAL, 1, {"body": value}, TENSORS)
    with suppress(FrameError):
        assert [type(answer) for answer in orders.read_reply(message, 2)] == [dict, dict]
    common, (order,) = orders.read_request(message, 1)
    messages.version(order, "version")
    messages.field(common, "job", str)


def step(value):
    if type(value) is dict:
        order = StepRequest.read(Frame(Op.STEP, 1, value, TENSORS), Program([]))
        assert 0 <= order.first <= order.rows - len(order.starts)
        assert [type(part) for part in order.handle] == [str, int]
        assert order.arrangement is None or len(order.arrangement[1]) == order.rows


def records(data):
    try:
        found, fault = layout.decode(data, "ffn.", "a")
    except FrameError as error:
        raise AssertionError("a record's fault is returned, never raised") from error
    assert fault is None or type(fault) is str
    assert layout.decode(layout.encode(found), "ffn.", "a") == (found, None)


def stock_info(data):
    said = Signature(data).description
    schema.read_schema(said["inputs"])
    schema.read_schema(said["outputs"])


def as_header(check):
    """Gives `check` only what could have come in a frame."""

    def run(data):
        packed = b"\x92\x81\xa1v" + data + b"\x90"
        check(frames.decode_head(Prefix(Op.OK, 1, len(packed), 0), packed).header.get("v"))

    return run


def _sound_frame():
    return bytes(frames.encode(Frame(Op.FORWARD, 1, {"inputs": CALL}, [TENSORS[0].mT])).buffers[0])


def _sound_info():
    def group(*items):
        return msgpack.ExtType(0x40, msgpack.packb(items))

    row = msgpack.ExtType(0x51, msgpack.packb({"size": group(None, 8), "dtype": "torch.float32"}))
    return {"forward_schema": group(group(row), {"mask": row}), "outputs_schema": [row, {"a": row}]}


_RECORDS = [ReplicaRecord(f"ffn.{i}", "a", ("127.0.0.1", 4000), "f", 1, 1.0, load=i / 2) for i in range(2)]
_VALUES = [TENSORS[0].max(0), schema.TensorSchema(torch.half, torch.Size([2])), {"a": 2**70, 1: None}]
_HEADER = {"kind": "module", "message": "m", "type": "t", "trace": "", "mode": [True, False, "float16"]}
_HEADER |= {"wanted": [1], "compute_s": 0.5, "versions": [None, [1, 2, 3, 4]], "random_state": b"r"}
_STEP = {"client": "c", "session": 1, "rows": 3, "first": 1, "starts": [0, 5], "tail": 1}

# Each check, with a sound input from which to stray.
ON_VALUES = {
    description: ["float32", [2, 3, 4], [1, 8, 2], 0],
    tree: messages.flatten([*_VALUES, type("Out", (tuple,), {"_fields": ("a", "b")})((1.5, b""))])[0],
    described: schema.write_schema(CALL, TENSORS, [True, False]),
    header: _HEADER,
    body: orders.write_request([], {"job": "j"}, [{"version": [1, 2, 3, 2**70]}])[0]["body"],
    step: {
        **_STEP,
        "order": [2, 1, 0],
        "lengths": [4, 0, 2],
        "idle": 1,
        "serial": 1,
        "mode": [False, False, None],
    },
}
ON_BYTES = {
    "frame": (frame, _sound_frame()),
    "records": (records, layout.encode(_RECORDS)),
    "stock_info": (stock_info, msgpack.packb(_sound_info())),
    **{check.__name__: (as_header(check), msgpack.packb(sound)) for check, sound in ON_VALUES.items()},
}
