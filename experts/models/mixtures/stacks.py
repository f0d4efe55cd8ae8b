"""transformers' experts interface: finds a model's stacks of experts, and runs one expert of a stack.

A *stack* is a module of a class under `use_experts_implementation`. It holds a layer's experts, and its flags
say how. Shapes: an expert takes D features to I and back; T tokens choose K experts each.
"""

import copy
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations.moe import use_experts_implementation

from experts.errors import UsageError, few, one_line
from experts.models.kernels.linear import linears, prepare_for
from experts.server.parallel.plan import Cut, ShardPlan

_PLAIN = {"has_gate": True, "has_bias": False, "is_transposed": False, "is_concatenated": True}
_USUAL_GATE = vars(use_experts_implementation(type("Usual", (nn.Module,), {})))["_apply_gate"]


class Stack(NamedTuple):
    path: str
    module: Any
    block: nn.Module  # its parent, which has the router


class GatedExpert(nn.Module):
    """One slice of `stack`, under the same parameter names. A norm after the experts is the client's."""

    def __init__(self, stack: Any, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name, weight in weights.items():
            self.register_parameter(name, nn.Parameter(weight, type(weight) is Tensor))  # not if packed
        if isinstance(activation := getattr(stack, "act_fn", None), nn.Module):
            self.act_fn = activation
        prepare_for(weights["down_proj"])
        self._up = "gate_up_proj" if stack.has_gate else "up_proj"
        self._stack: Any
        vars(self)["_stack"] = _without_weights(stack)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_together([self], [x])

    @staticmethod
    def forward_together(experts: Sequence["GatedExpert"], xs: Sequence[Tensor], servers: int = 1) -> Tensor:
        """Like experts, each on its rows, with one gate for all. So many `servers` share this host."""
        first = experts[0]
        stack, dtype = first._stack, first._weight("down_proj").dtype

        def project(name: str, x: Tensor) -> Tensor:
            weights, bias = [one._weight(name) for one in experts], f"{name}_bias"
            weights = [one.t() for one in weights] if stack.is_transposed else weights
            return linears(x, counts, weights, [one._parameters.get(bias) for one in experts], servers)

        counts, x = [x.shape[0] for x in xs], torch.cat(list(xs)) if xs[1:] else xs[0]
        inner = project(first._up, x if x.dtype is dtype else x.to(dtype))
        return project("down_proj", stack._apply_gate(inner) if stack.has_gate else stack.act_fn(inner))

    def _weight(self, name: str) -> Tensor:
        weight = self._parameters.get(name)
        return getattr(self, name) if weight is None else weight  # a hook may have put a tensor in its place

    def extra_repr(self) -> str:
        return _peculiarities(self._stack)

    def prepare_shard(self, rank: int, size: int) -> ShardPlan:
        stack, outputs = self._stack, int(self._stack.is_transposed)
        # Interleaved pairs stay whole, since the features of down_proj must divide too.
        fused = 2 if stack.has_gate and stack.is_concatenated else 1
        cuts = {self._up: Cut(outputs, fused), "down_proj": Cut(1 - outputs)}
        cuts |= {f"{self._up}_bias": Cut(0, fused)} if stack.has_bias else {}
        return ShardPlan(cuts, enter=[""], leave=[""], once=["down_proj_bias"])

    def example_inputs(self, rows: int) -> tuple[Tensor]:
        down = self.get_parameter("down_proj")
        return (torch.randn(rows, down.shape[self._stack.is_transposed], dtype=down.dtype),)


def find_stacks(model: Any) -> dict[int, Stack]:
    """Those of the text model, by layer. Raises UsageError unless `GatedExpert` gives their numbers."""
    config = getattr(model, "config", None)
    kind = getattr(config, "model_type", type(model).__name__)
    found = [
        Stack(path, module, model.get_submodule(path.rpartition(".")[0]))
        for path, module in model.named_modules()
        if config
        and vars(module).keys() >= _PLAIN.keys()
        and type(module.config) is type(config.get_text_config())
    ]
    if not found:
        raise UsageError(
            f"the architecture {kind} cannot be served by its experts: no layer of this model uses "
            "transformers' experts interface"
        )
    for stack in {(describe(one.module), one.path.endswith("base_layer")): one for one in found}.values():
        if why := _objection(stack):
            raise UsageError(f"the architecture {kind} cannot be served by its experts: {stack.path} {why}")
    layers = {int(at[1]): one for one in found if (at := re.search(r"\.(\d+)\.", one.path))}
    return layers if len(layers) == len(found) else dict(enumerate(found))


def weight_names(stack: Any) -> list[str]:
    """What servers hold a slice of."""
    return [name for name, _ in stack.named_parameters(recurse=False)]


def norms_of(stack: Any) -> dict[str, nn.Module]:
    """What follows each expert. Its weights may be common to them all, so they stay with the client."""
    return {
        name: one for name, one in stack.named_children() if stack.has_post_expert_norm and name != "act_fn"
    }


def routers_of(stack: Stack) -> list[str]:
    """The keys of the matrices that choose among its experts."""
    start = stack.path.rpartition(".")[0]
    weights = stack.block.named_parameters()
    return [
        f"{start}.{key}" for key, one in weights if key.startswith(("router.", "gate.")) and one.ndim == 2
    ]


def describe(stack: Any) -> str:
    """All that decides an expert's numbers, besides its weights."""
    return f"{weight_names(stack)} {getattr(stack, 'act_fn', '')!r} {_peculiarities(stack)}"


def _peculiarities(stack: Any) -> str:
    """Nothing for the usual layout and gate: servers' checkpoints know those experts so."""
    if type(stack)._apply_gate is _USUAL_GATE and vars(stack).items() >= _PLAIN.items():
        return ""
    parts = [stack, *(stack.act_fn.modules() if "act_fn" in stack._modules else ())]
    settings = [
        f"{name}={value}"
        for part in parts
        for name, value in sorted(vars(part).items())
        if name[0] != "_" and name != "training" and isinstance(value, int | float | str)
    ]
    return ", ".join([type(stack).__name__, *settings])


def _without_weights(stack: Any) -> Any:
    """Enough of it for its gate."""
    bare = copy.copy(stack)
    bare._parameters, bare._modules = (
        {},
        {name: one for name, one in stack.named_children() if name == "act_fn"},
    )
    return bare


def _objection(stack: Stack) -> str | None:
    module = stack.module
    if stack.path.endswith("base_layer"):
        return "has adapters: merge them, or load the model again"
    projections = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    known = {*projections, *(f"{name}_bias" for name in projections if module.has_bias)}
    norms = norms_of(module)
    if other := known ^ {key for key in module.state_dict() if key.partition(".")[0] not in norms}:
        return f"differs from the interface's weights in {few(sorted(other))}"
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
            torch.testing.assert_close(*_both_ways(module), rtol=1e-3, atol=1e-2)
    except Exception as error:  # its forward may raise anything
        return f"does not compute what the interface says: {one_line(error):.200}"
    return None


def _both_ways(stack: Any) -> tuple[Tensor, Tensor]:
    """Our sum of two narrow, random experts, and that of the class's own forward."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    small, width, inner = _without_weights(stack), stack.down_proj.shape[1 + stack.is_transposed], 4
    for name in weight_names(stack):
        shape = [width, inner] if name.startswith("down") else [inner * (1 + stack.has_gate), width]
        weight = draw(2, shape[0]) if name.endswith("bias") else draw(2, *shape) * 8 / shape[1] ** 0.5
        weight = weight.mT if stack.is_transposed and weight.ndim == 3 else weight
        small.register_parameter(name, nn.Parameter(weight))  # large enough to reach a gate's limits
    small._apply_post_expert_norm = lambda rows, experts: rows.tanh()  # only its place is in question
    after: Callable[[Tensor], Tensor] = torch.tanh if stack.has_post_expert_norm else torch.positive
    x, chosen, gates = draw(8, width), torch.tensor([[0, 1]] * 8), draw(8, 2)
    experts = [GatedExpert(small, {k: w.data[at] for k, w in small._parameters.items()}) for at in (0, 1)]
    ours = after(experts[0](x)) * gates[:, :1] + after(experts[1](x)) * gates[:, 1:]
    return ours, inspect.unwrap(type(stack).forward)(small, x, chosen, gates)
