"""Lets rank 0 decide, and ask the other ranks of a torch.distributed job what it needs to know."""

import zlib
from collections.abc import Callable
from typing import Any

import msgpack
import safetensors.torch
import torch
import torch.distributed as dist

from experts import errors
from experts.client import transfer
from experts.errors import ExpertsError, UsageError
from experts.wire.messages import flatten, unflatten


class TrainerRanks:
    """Without torch.distributed there is one rank, and nothing is sent."""

    def __init__(
        self, group: "dist.ProcessGroup | None", answer: Callable[[Any], Any], alone: bool = False
    ) -> None:
        self._answer, self._group = answer, group
        distributed = not alone and dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank(group) if distributed else 0
        self.size = dist.get_world_size(group) if distributed else 1
        self._device = _device_of(group) if distributed else transfer.CPU

    def lead(self, task: str, decide: Callable[[], Any]) -> Any:
        """Once every rank has come for the same `task`, rank 0 runs `decide`. All get its result or error."""
        if self.size == 1:
            return decide()
        self.agree(task)
        if self.rank:
            while (message := self._share(None)[0])[0] == "ask":
                self._share(_outcome(lambda: self._answer(message[1])))
            return _unwrap(message)
        try:
            result = decide()
        except Exception as error:
            self._share(_failure(error))
            raise
        self._share(("result", result))
        return result

    def agree(self, task: str) -> None:
        """Raises UsageError unless every rank has come for the same `task`."""
        self.gather(None, task)

    def digest(self, value: Any) -> str:
        """Tells apart what the ranks were given. With one rank it reads nothing."""
        if self.size == 1:
            return ""
        tree, tensors = flatten(value)
        crc = zlib.crc32(msgpack.packb(tree))
        for tensor in transfer.to_host(tensors):
            flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
            crc = zlib.crc32(flat.view(torch.uint8).numpy().data, crc)
        return f"{crc:08x}"

    def gather(self, value: Any, task: str = "comparing weights") -> list[Any]:
        """Every rank's value."""
        if self.size == 1:
            return [value]
        shared = self._share((task, value))
        for rank, (other, _) in enumerate(shared):
            if other != shared[0][0]:
                raise UsageError(
                    f"rank 0 is {shared[0][0]}, but rank {rank} is {other}. The ranks of a job do the same "
                    "together: give those with other experts a process_group of their own"
                )
        return [theirs for _, theirs in shared]

    def ask(self, question: Any) -> list[Any]:
        """From within `decide`: every rank's answer, ours included."""
        if self.size == 1:
            return [self._answer(question)]
        self._share(("ask", question))
        return [_unwrap(outcome) for outcome in self._share(_outcome(lambda: self._answer(question)))]

    def _share(self, value: Any) -> list[Any]:
        """An all-gather of msgpack, since torch's own for objects unpickles."""
        tree, tensors = flatten(value)
        copies = {
            str(at): tensor.clone(memory_format=torch.contiguous_format) for at, tensor in enumerate(tensors)
        }
        data = bytearray(msgpack.packb([tree, safetensors.torch.save(copies) if copies else None]))
        sizes = self._gather(torch.tensor([len(data)], device=transfer.CPU))
        data += bytes(int(max(sizes)) - len(data))
        gathered = self._gather(torch.frombuffer(data, dtype=torch.uint8))
        pairs = zip(gathered, sizes, strict=True)
        return [_unpack(part[: int(size)].numpy().tobytes()) for part, size in pairs]

    def _gather(self, tensor: torch.Tensor) -> list[Any]:
        tensor = tensor.to(self._device)
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(parts, tensor, self._group)
        return transfer.to_host(parts)


def _device_of(group: "dist.ProcessGroup | None") -> torch.device:
    """One whose tensors the group can gather. Its backend's name may be "undefined", or a list of several."""
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if "cpu" in kinds:
        return transfer.CPU
    return getattr(group or dist.group.WORLD, "bound_device_id", None) or torch.device(kinds[0])


def _unpack(data: bytes) -> Any:
    tree, saved = msgpack.unpackb(data)
    tensors = safetensors.torch.load(saved) if saved else {}
    return unflatten(tree, [tensors[str(at)] for at in range(len(tensors))])


def _outcome(run: Callable[[], Any]) -> tuple[Any, ...]:
    try:
        return "result", run()
    except Exception as error:
        return _failure(error)


def _failure(error: Exception) -> tuple[str, str, str]:
    return "error", type(error).__name__, str(error)


def _unwrap(outcome: tuple[Any, ...]) -> Any:
    if outcome[0] == "result":
        return outcome[1]
    kind = getattr(errors, outcome[1], None)
    raise (kind if isinstance(kind, type) and issubclass(kind, ExpertsError) else ExpertsError)(outcome[2])
