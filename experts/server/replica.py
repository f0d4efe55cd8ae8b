"""One running copy of an expert: its forward and backward, with no sockets or queues in sight."""

import inspect
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from experts.errors import FrameError, NeedsRandomness
from experts.server import identity
from experts.server.capacity import Speed
from experts.server.device import Generators
from experts.server.graphs import Graph, Weigher
from experts.server.training.base import Training
from experts.wire.frames import Header
from experts.wire.messages import Mode
from experts.wire.nested import Tree, flatten, unflatten
from experts.wire.schema import count_rows, write_schema
from experts.wire.tensors import DTYPES

_NOTHING = nullcontext()


class Inputs(NamedTuple):
    """Everything that decides what a forward computes."""

    tree: Tree  # of (args, kwargs)
    tensors: Sequence[torch.Tensor]
    mode: Mode
    wanted: Sequence[int] = ()  # the tensors whose gradients a backward returns
    random_state: bytes | None = None
    trains: bool = False  # a backward may follow for the weights' sake


class Outputs(NamedTuple):
    tree: Tree
    tensors: list[torch.Tensor]  # on the CPU
    differentiable: list[int]
    graph: Graph | None
    random_state: bytes | None
    compute_s: float


class _Enter(torch.autograd.Function):
    """Turns leaves into non-leaves without a copy, so that a module may change its inputs in place."""

    @staticmethod
    def forward(ctx: Any, *leaves: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(leaf.detach() for leaf in leaves)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return grads


_enter: Callable[..., tuple[torch.Tensor, ...]] = _Enter.apply


class Replica:
    """Only the thread whose turn it is on the device may run it."""

    def __init__(self, uid: str, module: nn.Module, device: torch.device, factory: str = "") -> None:
        self.uid = uid
        self.architecture = identity.architecture(module, factory)
        self.identity = identity.identify(module, self.architecture)
        self.module = module.to(device)
        self.device = device
        self._on_cpu = device.type == "cpu"
        self._generators = Generators(device)
        self.speed = Speed()
        self.schemas: tuple[list[Any], list[Any]] | None = None  # of inputs and of outputs
        self.random_modes: set[bool] = set()  # the values of `training` in which it has drawn
        self.rowwise = False
        self.training: Training | None = None
        self.example_inputs: Callable[[int], Any] | None = getattr(module, "example_inputs", None)
        self._resident = {
            weight.untyped_storage().data_ptr()
            for weight in identity.weights(module).values()
            if weight.layout is torch.strided
        }
        self._buffers = [
            (owner, name) for owner in module.modules() for name, _ in owner.named_buffers(recurse=False)
        ]

    def forward(self, inputs: Inputs) -> Outputs:
        """Raises NeedsRandomness, FrameError, or whatever the module does."""
        started = time.perf_counter()
        mode, rows = inputs.mode, count_rows(inputs.tensors)
        tensors = [tensor if self._on_cpu else tensor.to(self.device) for tensor in inputs.tensors]
        leaves = [tensors[index].detach().requires_grad_() for index in inputs.wanted]
        weigher = Weigher(self._resident) if leaves or (inputs.trains and self.training) else None
        if self.module.training != mode.training:
            self.module.train(mode.training)
        if torch.is_grad_enabled() != mode.grad:  # left as it is after: every forward sets it
            torch.set_grad_enabled(mode.grad)
        if leaves:
            for index, entered in zip(inputs.wanted, _enter(*leaves), strict=True):
                tensors[index] = entered
        args, kwargs = _arguments(inputs.tree, tensors)
        if inputs.random_state:
            self._generators.adopt(inputs.random_state)
        before = self._generators.states()
        with (
            torch.autocast(self.device.type, DTYPES[mode.autocast]) if mode.autocast else _NOTHING,
            self._scratch_buffers() if mode.training and self._buffers else _NOTHING as buffers,
            weigher or _NOTHING,
        ):
            tree, outputs = flatten(self.module(*args, **kwargs))
        after = self._generators.states()
        if after != before:
            self.random_modes.add(mode.training)
            if not inputs.random_state:
                raise NeedsRandomness(f"{self.uid} draws random numbers")

        differentiable = [index for index, output in enumerate(outputs) if weigher and output.requires_grad]
        graph = None
        if weigher and differentiable:
            graph = Graph(self.uid, rows, leaves, outputs, weigher.total([*leaves, *outputs]))
            if self.training:
                graph.version = self.training.version
                graph.buffer_changes = self.training.learner.buffer_changes(buffers) if buffers else {}
        sent = outputs if self._on_cpu else [output.detach().cpu() for output in outputs]
        if self.schemas is None:
            self.schemas = (_guess_schema(inputs.tree, tensors, rows), _guess_schema(tree, sent, rows))
        compute_s = time.perf_counter() - started
        self.speed.forward.observe(rows, compute_s)
        return Outputs(tree, sent, differentiable, graph, after[0] if after != before else None, compute_s)

    def backward(
        self, graph: Graph, given: Sequence[int], grads: Sequence[torch.Tensor], credit: Header | None = None
    ) -> Sequence[torch.Tensor | None]:
        """The gradient of each wanted input, from those of the `given` outputs. Uses up the graph.

        With a `credit` that it has not met before, the weights' gradients are added to the replica's sum.
        """
        started = time.perf_counter()
        outputs = [graph.outputs[index] for index in given]
        if not self._on_cpu:
            grads = [grad.to(output.device) for grad, output in zip(grads, outputs, strict=True)]
        training = self.training if credit and self.training and self.training.counts(credit) else None
        sources = [*graph.inputs, *(training.learner.parameters if training else ())]
        # Not `backward`: frozen weights keep requires_grad, which some kernels choose by, and a backward that
        # fails halfway must leave nothing in the sum.
        found = torch.autograd.grad(outputs, sources, grads, allow_unused=True) if sources else ()
        sent = [None if grad is None else grad.to_dense().cpu() for grad in found[: len(graph.inputs)]]
        self.speed.backward.observe(graph.rows, time.perf_counter() - started)
        if training and credit:
            own = enumerate(found[len(graph.inputs) :])
            sums = {slot: grad.to_dense().contiguous() for slot, grad in own if grad is not None}
            training.add(credit, sums | graph.buffer_changes, graph.rows)
        return sent

    def learn_from(self, twin: "Replica") -> None:
        """Shares what is known about a replica of the same architecture."""
        self.speed, self.schemas, self.random_modes = twin.speed, twin.schemas, twin.random_modes
        self.rowwise = twin.rowwise

    def info(self) -> Header:
        inputs, outputs = self.schemas or (None, None)
        positional = len(unflatten(inputs[0], inputs[1])[0]) if inputs else 1
        keyword_names = [
            parameter.name
            for position, parameter in enumerate(inspect.signature(self.module.forward).parameters.values())
            if parameter.kind is parameter.KEYWORD_ONLY
            or (parameter.kind is parameter.POSITIONAL_OR_KEYWORD and position >= positional)
        ]
        return {
            "keyword_names": keyword_names,
            "inputs": inputs,
            "outputs": outputs,
            "random_modes": list(self.random_modes),
            "state_keys": list(self.module.state_dict()) if self.training else [],
        }

    @contextmanager
    def _scratch_buffers(self) -> Iterator[dict[str, torch.Tensor]]:
        """Running statistics are updated in copies: in the real ones they would set replicas apart.

        When the block ends, what it yielded holds the copies by name.
        """
        kept = [getattr(owner, name) for owner, name in self._buffers]
        updated: dict[str, torch.Tensor] = {}
        for (owner, name), buffer in zip(self._buffers, kept, strict=True):
            setattr(owner, name, buffer.clone())
        try:
            yield updated
            updated.update(self.module.named_buffers())
        finally:
            for (owner, name), buffer in zip(self._buffers, kept, strict=True):
                setattr(owner, name, buffer)


def _arguments(tree: Tree, tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    match unflatten(tree, tensors):
        case (tuple(args), dict(kwargs)):
            return args, kwargs
    raise FrameError("a call's inputs should be a tuple of arguments and a dict of keywords")


def _guess_schema(tree: Tree, tensors: Sequence[torch.Tensor], rows: int) -> list[Any]:
    return write_schema(tree, tensors, [tensor.shape[:1] == (rows,) for tensor in tensors])
