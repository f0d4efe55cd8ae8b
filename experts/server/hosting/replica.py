"""One running copy of an expert, and what is known about it."""

import copy
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from experts.errors import UsageError
from experts.kv_cache import Step
from experts.packed import PackedWeight
from experts.server.compute.device import Clock, Generators, traits
from experts.server.hosting import identity
from experts.server.hosting.attributes import Memo
from experts.server.hosting.files import FilesRead
from experts.server.hosting.layout import describe_layout
from experts.server.hosting.token_ids import guard_lookups
from experts.server.schedule.capacity import Speed
from experts.server.training.state import TrainedReplica
from experts.swarm.records import origin_of
from experts.wire.frames import Header
from experts.wire.messages import INITIAL, TrainingMode, count_rows, count_tokens, unflatten

# By module and not by replica: one module may be tried, sharded, dropped and hosted again.
_left_in_eval: "weakref.WeakKeyDictionary[nn.Module, set[str]]" = weakref.WeakKeyDictionary()

_serials = itertools.count(1)


def set_mode(module: nn.Module, mode: TrainingMode) -> None:
    """The only way in which a server switches a module between modes.

    In the initial one, the submodules that came in eval mode under a training root are so again, such as a
    frozen BatchNorm. A module that came in eval mode says nothing of its submodules.
    """
    if hasattr(module, "stands_for"):  # a sharded one passes the mode on to its other ranks
        vars(module).update(training=bool(mode), mode=mode)
        module = module.get_submodule("shard")
    if (kept := _left_in_eval.get(module)) is None:
        in_eval = {name for name, part in module.named_modules() if not part.training}
        kept = _left_in_eval[module] = in_eval if module.training else set()
    module.train(bool(mode))
    if mode == INITIAL:  # parents come first, and `train` also switches their children
        for part, own in [
            (part, part.training and name not in kept) for name, part in module.named_modules()
        ]:
            if part.training != own:
                part.train(own)


class HostedReplica:
    """Only the thread whose turn it is on the device may run it."""

    serial = 0  # of a copy that has a client's weights

    def __init__(
        self, uid: str, module: nn.Module, device: torch.device, factory: str = "", memo: Memo | None = None
    ) -> None:
        self.uid, self.origin = uid, origin_of(module)
        stands_for: identity.Identified | None = getattr(module, "stands_for", None)
        found = stands_for or identity.examine(module, factory, memo=memo)
        self.architecture, self.identity, self.former_identity, self.aspects = found
        for name, weight in () if traits(device).has_float64 else identity.weights(module).items():
            if weight.dtype in (torch.float64, torch.complex128):
                raise UsageError(
                    f"{name} of {uid} is {weight.dtype}, which {device.type} lacks: give --device cpu"
                )
        self.module = module.to(device)
        guard_lookups(module, device)
        self.switch_to(INITIAL)
        self.device = device
        self.on_cpu = device.type == "cpu"
        self.generators = Generators(device)
        self.clock = Clock(device)
        self.speed = Speed()
        self.rows = self.backward_rows = 0  # of all its forwards and backwards, since its trials
        self.rows_at: dict[TrainingMode, int] = {}  # `rows` after its last forward in each mode
        self.schemas: tuple[list[Any], list[Any]] | None = None  # of inputs and of outputs
        self.schemas_from_examples = False  # and not guessed from a call
        self.random_modes: set[TrainingMode] = set()  # those in which it has drawn
        self.rowwise = False
        self.batch_norm = any(isinstance(part, _BatchNorm) for part in module.modules())
        self.files: FilesRead | None = None  # if its calls may reach anything outside the module
        self.calls_to_sample = 0  # that may yet be looked at for one that rechecks can repeat
        self.training: TrainedReplica | None = None
        self.example_inputs: Callable[[int], Any] | None = getattr(module, "example_inputs", None)
        self.token_bytes: int = getattr(module, "token_bytes", 0)
        self.row_bytes: int = getattr(module, "row_bytes", 0)
        self._look_into_module()

    def with_weights(self, weights: Mapping[str, Any]) -> "HostedReplica":
        """A frozen copy that has a client's `state_dict`."""
        twin = copy.copy(self)
        twin.module, twin.training, twin.calls_to_sample, twin.rows_at = (
            copy.deepcopy(self.module),
            None,
            0,
            {},
        )
        twin.serial = next(_serials)
        twin.module.load_state_dict(weights)
        _left_in_eval[twin.module] = _left_in_eval[self.module]
        twin._look_into_module()
        twin.resident = set()  # a held graph may be all that keeps its weights, so they count as the graph's
        return twin

    def _look_into_module(self) -> None:
        module = self.module
        # A block of a language model has this and `token_bytes`. docs/pipeline.md says what they must do.
        self.forward_cached: Callable[[torch.Tensor, Step], torch.Tensor] | None
        self.forward_cached = getattr(module, "forward_cached", None)
        # From several experts of its class and the rows of each, their outputs in one tensor.
        self.forward_together: Callable[..., torch.Tensor] | None
        self.forward_together = vars(type(module)).get("forward_together")  # a subclass may compute otherwise
        self.size_of = count_tokens if self.forward_cached else count_rows
        self.resident = {  # where its weights lie
            weight.untyped_storage().data_ptr()
            for weight in identity.weights(module).values()
            if weight.layout is torch.strided and not isinstance(weight, PackedWeight)
        }
        self.buffers = [
            (owner, name) for owner in module.modules() for name, _ in owner.named_buffers(recurse=False)
        ]

    def switch_to(self, mode: TrainingMode) -> None:
        set_mode(self.module, mode)
        self.mode = mode

    def learn_from(self, twin: "HostedReplica") -> None:
        """Shares what is known about a replica of the same architecture."""
        self.speed, self.schemas, self.random_modes = twin.speed, twin.schemas, twin.random_modes
        self.rowwise, self.schemas_from_examples = twin.rowwise, twin.schemas_from_examples

    def info(self) -> Header:
        inputs, outputs = self.schemas or (None, None)
        positional = len(unflatten(inputs[0], inputs[1])[0]) if inputs else 1
        called = self.module.shard if hasattr(self.module, "stands_for") else self.module
        assert isinstance(called, nn.Module)
        keyword_names = [
            parameter.name
            for position, parameter in enumerate(inspect.signature(called.forward).parameters.values())
            if parameter.kind is parameter.KEYWORD_ONLY
            or (parameter.kind is parameter.POSITIONAL_OR_KEYWORD and position >= positional)
        ]
        return {
            "keyword_names": keyword_names,
            "inputs": inputs,
            "outputs": outputs,
            "examples": self.schemas_from_examples,
            "random_modes": list(self.random_modes),
            "layout": self.training and describe_layout(self.module, self.training.train_state.parameters),
        }

    @contextmanager
    def scratch_buffers(self, given: Mapping[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
        """Running statistics are updated in copies: in the real ones they would set replicas apart.

        Those that are `given` start from there. When the block ends, what it yielded has the copies by name.
        """
        kept = [getattr(owner, name) for owner, name in self.buffers]
        updated: dict[str, torch.Tensor] = {}
        starts = {id(self.module.get_buffer(name)): value.to(self.device) for name, value in given.items()}
        for (owner, name), buffer in zip(self.buffers, kept, strict=True):
            setattr(owner, name, starts.get(id(buffer), buffer).clone())
        try:
            yield updated
            updated.update(self.module.named_buffers())
        finally:
            for (owner, name), buffer in zip(self.buffers, kept, strict=True):
                setattr(owner, name, buffer)
