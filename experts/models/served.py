"""Finds a named model in the swarm, and has the client's layers follow the dtype that it is served in."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from experts.client.expert import BalancedRemoteExpert, experts_in
from experts.client.pool.choice import ModelChoice, Served, served_models
from experts.errors import NoReplicaError, SwarmError
from experts.models.stand_ins import StandIn
from experts.models.storage.checkpoint import Checkpoint
from experts.models.storage.loading import empty_model
from experts.swarm.dial import reach
from experts.swarm.dial.hosting import ask_hosted
from experts.swarm.records import ReplicaRecord
from experts.swarm.records.discover import Directory
from experts.swarm.upstream import DHT

_ANSWER_S = 2.0  # for a ping, which waits for no computation


def find_served(dht: DHT, choice: ModelChoice, model_type: str, named: str) -> None:
    """Makes the choice, if the model has a server yet.

    Raises NoReplicaError if it has none, and the swarm serves a model that could be taken for it.
    """
    try:
        records = [record for pool in Directory.of(dht).pools().values() for record in pool]
    except SwarmError:  # calls will wait for the swarm, and say so
        return
    alike = [one for one in records if one.uid in choice.uids or one.model.startswith(f"{model_type}@")]
    if len(choice.offers(alike)) != 1:
        alike = _answering(dht, alike)
    choice.choose(alike)
    own = [record for record in alike if record.uid in choice.uids]
    if not choice.chosen and alike and (own or all(record.model != choice.model for record in alike)):
        why = (
            f"{own[0].uid} has a server, but {choice.misfit(own[0])}"
            if own
            else "its weights or config differ"
        )
        advice = "" if choice.model or own else " If only its routers have changed, give prefix=."
        raise NoReplicaError(f"no server has {named}: {why}.{served_models(records)}{advice}")
    if (
        choice.trained
        and choice.chosen
        and all(one.train == "frozen" or choice.objection(one) for one in own)
    ):
        raise NoReplicaError(
            f"the trained weights of {named} were asked for, but none of its servers has --train"
        )


def _answering(dht: DHT, records: list[ReplicaRecord]) -> list[ReplicaRecord]:
    """A killed server stays listed for some seconds, and may have been restarted with other flags."""
    servers = {record.id: record for record in records}.values()
    answers, _ = ask_hosted([reach(dht, one.id, one.address, one.p2p) for one in servers], _ANSWER_S)
    return [record for record in records if record.id in answers]


def require(module: nn.Module, choice: ModelChoice) -> None:
    for part in experts_in(module):
        part._pool.membership.require(choice)


def follow_dtype(
    model: Any, checkpoint: Checkpoint, choice: ModelChoice, await_choice: Callable[[], object]
) -> None:
    """For a model that was loaded before it had a server: its first call casts its own weights."""
    hook = _FollowDtype(
        model,
        lambda: choice.chosen or (await_choice() and choice.chosen) or None,
        lambda dtype: empty_model(checkpoint, dtype, or_whole=True),
    )
    for first in (model, model.get_input_embeddings()):  # either may be called without the other
        first.register_forward_pre_hook(hook)


def local_modules(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, BalancedRemoteExpert):
        return
    if not isinstance(module, StandIn):
        yield prefix, module
    for name, child in module.named_children():
        yield from local_modules(child, f"{prefix}{name}.")


class _FollowDtype:
    """An object and not a closure, so that a copy of the model casts its own weights.

    `empty` makes the model in a dtype, which tells the weights that transformers keeps in float32.
    """

    def __init__(self, model: Any, chosen: Callable[[], Served | None], empty: Callable[[str], Any]) -> None:
        self._config, self._chosen, self._empty = model.config, chosen, empty
        self._loaded: dict[str, tuple[dict[str, Any], torch.dtype]] = {
            prefix + name: (members, one.dtype)
            for prefix, module in local_modules(model, "")
            for members in (module._parameters, module._buffers)
            for name, one in members.items()
            if one is not None
        }

    def __call__(self, module: nn.Module, args: Any) -> None:
        if self._loaded and (chosen := self._chosen()):
            if getattr(torch, chosen[1]) != self._config.dtype:
                with torch.inference_mode(False), torch.random.fork_rng([]):
                    self._cast_like(self._empty(chosen[1]))
            self._loaded = {}

    def _cast_like(self, twin: Any) -> None:
        for key, due in (twin.state_dict() | dict(twin.named_buffers())).items():
            members, loaded_in = self._loaded.get(key, ({}, None))
            own = members.get(key.rpartition(".")[2])
            if own is not None and own.dtype == loaded_in != due.dtype:  # else the user has cast it since
                own.data = own.data.to(due.dtype) if due.is_meta else due.to(own.device)
        self._config.dtype = twin.config.dtype
