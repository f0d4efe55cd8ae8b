"""What torch sees of a remote expert: once it is known to be `sync`, the served module's handles."""

import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from experts.client.call.retry import Timeouts, train_modes
from experts.client.pool.pool import Pool
from experts.client.weights import skeleton
from experts.client.weights.ddp import watch_ddp
from experts.client.weights.optimizers import watch_optimizers
from experts.client.weights.remote import RemoteWeights
from experts.client.weights.reset import applying

MAX_CONVERSIONS = 8  # later ones override the earlier


class HandleModule(nn.Module):
    """Its members, `state_dict`, conversions and copies are those of a stand-in for the served module."""

    _timeouts: Timeouts
    _served: skeleton.Submodule | None = None  # stands for a `sync` expert's module, once it is known
    _is_known = True  # whether it is `sync`. torch's own constructor must not wait to find out

    @property
    def _pool(self) -> Pool:
        raise NotImplementedError

    def _await_handles(self) -> None:
        """Ends the constructor."""
        self._siblings: list[Pool] = []  # if all that are seen are frozen, so it is taken to be
        self._conversions: list[Any] = []  # by `to` and the like, until it is known
        self._shared_mode = [True]
        self._stand_in: Callable[..., skeleton.Submodule] = skeleton.build  # a model may show only a part
        self._is_known = False
        self._pool.make_handles = weakref.WeakMethod(self._learn)

    def _show_mode(self) -> None:
        self._shared_mode[0] = self.training
        if self._served is not None:
            self._served.train(self.training)
        for child in self._own_children():
            child.train(self.training)

    def _own_children(self) -> list[nn.Module]:
        """Those that are here: a subclass's, or an adapter's."""
        children = vars(self)["_modules"].values()
        return [one for one in children if one is not None and not isinstance(one, skeleton.Submodule)]

    def apply(self, fn: Callable[[nn.Module], None]) -> Any:
        with applying() as initialised:
            if (served := self._learn(wait=True)) is not None:
                at_first = self._writes
                for child in served.children():
                    child.apply(fn)
                before = self._writes
                fn(served)
                if self._writes != at_first:
                    initialised.add(self._pool)
                if self._writes != before:  # this has the same weights, which must not be written twice
                    return self
            else:
                for child in self._own_children():
                    child.apply(fn)
            fn(self)
        return self

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        self._learn(wait=True)
        return super().named_modules(*args, **kwargs)

    @property
    def _writes(self) -> int | None:
        return self._pool.carried.writes if self._pool.carried else None

    @property
    def _weights(self) -> RemoteWeights | None:
        """Of a `sync` expert."""
        return None if (served := self._learn(wait=True)) is None else served._weights

    def _learn(self, wait: bool) -> skeleton.Submodule | None:
        """Only a replica can tell whether an expert is `sync`. It may `wait` for one, as a call does."""
        if self._is_known:
            return self._served
        membership = self._pool.membership
        if membership.train is None and not membership.closed:
            membership.await_alive()
            if wait and not _are_frozen(self._siblings):
                train_modes([self._pool], self._timeouts)
        if membership.train == "sync":
            watch_optimizers()
            watch_ddp()
            self._shared_mode[0] = self.training
            served = self._stand_in(
                RemoteWeights(self._pool, self._timeouts), torch.device("cpu"), self._shared_mode
            )
            for conversion in self._conversions:
                skeleton.convert(served, conversion)
            self._show(served)
        if membership.train:
            self._is_known, self._conversions = True, []
        return self._served

    def _show(self, served: skeleton.Submodule) -> None:
        for kind in skeleton.MEMBERS:
            for name, own in vars(self)[kind].items():  # added before it was known, as by a subclass
                vars(served)[kind][name] = own
        vars(self).update({kind: vars(served)[kind] for kind in skeleton.MEMBERS}, _served=served)

    # torch reads these three of every module. A list of parameters that lacked the handles would be wrong.

    @property
    def _parameters(self) -> Any:
        if (served := self._learn(wait=True)) is not None:
            served._weights.ledger.asked = True
        return vars(self)["_parameters"]

    @_parameters.setter
    def _parameters(self, members: Any) -> None:
        vars(self)["_parameters"] = members

    @property
    def _buffers(self) -> Any:
        self._learn(wait=False)
        return vars(self)["_buffers"]

    @_buffers.setter
    def _buffers(self, members: Any) -> None:
        vars(self)["_buffers"] = members

    @property
    def _modules(self) -> Any:
        self._learn(wait=False)
        return vars(self)["_modules"]

    @_modules.setter
    def _modules(self, members: Any) -> None:
        vars(self)["_modules"] = members

    def __getattr__(self, name: str) -> Any:
        """The served module's weights, submodules and plain attributes."""
        if name[0] != "_" and (served := self._learn(wait=False)) is not None and name in served._settings:
            return served._settings[name]
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        served = self._learn(wait=False) if name[0] != "_" and name != "training" else None
        if served is not None and served.has(name):
            setattr(served, name, value)
        elif isinstance(value, nn.Module) and not self._is_known:  # torch's way would wait for a replica
            vars(self)["_modules"][name] = value
        else:
            super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        self._learn(wait=True)
        memo[id(self)] = twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        for child in self._own_children() if recurse else ():
            child._apply(fn)
        if self._served is not None:
            skeleton.convert(self._served, fn)
        elif not self._is_known:
            self._conversions = [*self._conversions[-MAX_CONVERSIONS:], fn]
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """A `sync` expert's weights stand under the local module's own keys. Raises if they are gone."""
        if (served := self._learn(wait=True)) is not None:
            served._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, *others)
        given = [key for key in state_dict if key.startswith(prefix)]
        if (served := self._learn(wait=bool(given))) is not None:
            served._load_from_state_dict(state_dict, prefix, *others)
        else:
            _, _, _, unexpected_keys, _ = others
            own = tuple(f"{prefix}{name}." for name in self._modules)
            unexpected_keys += [key for key in given if not key.startswith(own)]


def _are_frozen(pools: list[Pool]) -> bool:
    for pool in pools:
        pool.membership.await_alive()
    return {pool.membership.train for pool in pools} - {None} == {"frozen"}
