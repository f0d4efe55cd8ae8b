"""The names that we use to call hivemind's own servers. Only a client that opts in imports this."""

import experts.swarm.upstream  # noqa: F401  (first, since it undoes what importing hivemind changes)

# isort: split
from hivemind.compression import deserialize_torch_tensor, serialize_torch_tensor
from hivemind.proto import runtime_pb2
from hivemind.utils.streaming import combine_from_streaming, split_for_streaming

__all__ = [
    "combine_from_streaming",
    "deserialize_torch_tensor",
    "runtime_pb2",
    "serialize_torch_tensor",
    "split_for_streaming",
]
