"""Follows peft as it adds an adapter: shows it the skeletons, and refuses what servers cannot do."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from functools import partial
from typing import Any, NoReturn

from peft import PeftModel
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from experts.client.expert import BalancedRemoteExpert
from experts.client.weights.skeleton import Submodule
from experts.errors import UsageError
from experts.models.adapters.layers import RemoteLora, adopt
from experts.models.adapters.skeleton import AbsentWeight, Skeleton, skeleton_of
from experts.models.stand_ins import EndPart

_BLIND_INITS = (True, False, "gaussian", "orthogonal", "nora")  # they need no base weight or activation
_Owners = dict[nn.Module, tuple[Skeleton, str]]  # of each remote module, with its path there


def meet(parent: nn.Module, child: nn.Module) -> None:
    """One of peft's modules is being given a `child`."""
    if isinstance(parent, AuxiliaryTrainingWrapper):
        _check_copied(child)
    elif isinstance(parent, BaseTuner | PeftModel) and _show(child) and isinstance(parent, BaseTuner):
        if isinstance(child, BaseTuner):  # it would replace the forward of the other's layers
            raise UsageError(f"{type(parent).__name__} cannot adapt a model with remote weights: use LoRA")
        vars(parent)["inject_adapter"] = partial(_inject, parent)


def _show(model: nn.Module) -> list[Skeleton]:
    found = {path: one for path, module in model.named_modules() if (one := skeleton_of(module))}
    for path, skeleton in found.items():
        skeleton.show(path.removeprefix("model.") if isinstance(model, BaseTuner) else path, model)
    return list(found.values())


def _inject(tuner: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    """If it raises, the model has the layers that it had."""
    config, skeletons = tuner.peft_config[adapter_name], _show(model)
    owners = {module: (one, path) for one in skeletons for path, module in one.modules.items()}
    if getattr(config, "layer_replication", None):
        _refuse("layer_replication", "the model's layers")
    biases = [weight for one in skeletons for (_, name), weight in one.weights.items() if name == "bias"]
    if biases and getattr(config, "bias", None) == "all":
        _refuse('bias="all"', biases[0].label)
    with ExitStack() as stack:
        stack.enter_context(_undone_on_error(model))
        for skeleton in skeletons:
            stack.enter_context(skeleton.as_parameters())
        stack.enter_context(_overridden(tuner, "_create_and_replace", partial(_replace, tuner, owners)))
        if getattr(model, "is_thin", False):  # peft asks which they are, as "all-linear" leaves out the head
            for side, end in ("input", "embedding.tokens"), ("output", "head.linear"):
                stack.enter_context(_overridden(model, f"get_{side}_embeddings", partial(model._end, end)))
        type(tuner).inject_adapter(tuner, model, adapter_name, *args, **kwargs)
        added = [
            (path, layer)
            for path, layer in model.named_modules()
            if isinstance(layer, BaseTunerLayer)
            and not isinstance(layer, RemoteLora)
            and layer.get_base_layer() in owners
        ]
        for path, layer in added:
            if type(layer) not in (lora.Linear, lora.ParamWrapper):
                _refuse(f"the layer {type(layer).__name__}", path)
    for _, layer in added:
        skeleton, path = owners[layer.get_base_layer()]
        adopt(layer, skeleton.terms, path)
        skeleton.terms.carry_to(skeleton.experts)


def _replace(
    tuner: Any, owners: _Owners, config: Any, adapter_name: str, target: Any, *args: Any, **kwargs: Any
) -> None:
    """peft is about to adapt the `target`."""
    base = target.get_base_layer() if isinstance(target, BaseTunerLayer) else target
    key, is_parameter = kwargs["current_key"], kwargs.get("parameter_name") is not None
    if isinstance(base, EndPart):
        raise UsageError(f"{key} of a thin model cannot be adapted: load the model without thin=True")
    experts = owners[base][0].experts if base in owners else []
    if isinstance(base, Submodule) or any(one._pool.membership.train in ("sync", "async") for one in experts):
        raise UsageError(f"{key} is on servers with --train, and only frozen ones take an adapter")
    if experts and (what := _objection(config, base, is_parameter)):
        _refuse(what, key)
    type(tuner)._create_and_replace(tuner, config, adapter_name, target, *args, **kwargs)


def _objection(config: Any, base: nn.Module, is_parameter: bool) -> str | None:
    if (kind := config.peft_type.value) != "LORA":
        return str(kind)
    for field in fields(config):
        if field.metadata.get("is_lora_variant") and getattr(config, field.name):
            return field.name
    if config.init_lora_weights not in _BLIND_INITS:
        return f"init_lora_weights={config.init_lora_weights!r}"
    if config.bias != "none" and getattr(base, "bias", None) is not None:
        return f'bias="{config.bias}"'
    if isinstance(base, BalancedRemoteExpert) or not (is_parameter or isinstance(base, nn.Linear | Conv1D)):
        return f"LoRA for a {type(base).__name__}"
    return None


def _check_copied(module: nn.Module) -> None:
    for part in module.modules():
        remote = [one.label for one in vars(part).values() if isinstance(one, AbsentWeight)]
        if remote or isinstance(part, EndPart):
            name = remote[0] if remote else "a thin model's embedding or head"
            _refuse("modules_to_save or trainable_token_indices", name)


def _refuse(what: str, where: str) -> NoReturn:
    raise UsageError(
        f"{what} cannot work on {where}: servers hold those weights, and can add only plain LoRA to a "
        "linear layer or a parameter. Use that there, or target only what the client holds"
    )


@contextmanager
def _overridden(owner: object, name: str, method: Any) -> Iterator[None]:
    vars(owner)[name] = method
    try:
        yield
    finally:
        del vars(owner)[name]


@contextmanager
def _undone_on_error(model: nn.Module) -> Iterator[None]:
    children = [(module._modules, dict(module._modules)) for module in model.modules()]
    trained = [(weight, weight.requires_grad) for weight in model.parameters()]
    try:
        yield
    except Exception:
        for now, before in children:
            if now != before:
                now.clear()
                now.update(before)
        for weight, requires_grad in trained:
            weight.requires_grad = requires_grad
        raise
