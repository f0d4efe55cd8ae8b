"""`RemoteSequential`: a chain of experts that looks like one `nn.Sequential`."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from balancer.calls.measure import Work
from experts.client import autograd
from experts.client.call.call import Call, describe_call
from experts.client.call.compression import Compression
from experts.client.call.retry import Timeouts
from experts.client.expert import BalancedRemoteExpert, Resettable
from experts.client.pool.choice import ModelChoice
from experts.client.pool.pool import Pool
from experts.closing import Closing
from experts.errors import UsageError
from experts.pipeline.call import plan_chain
from experts.pipeline.config import check_context, context_of, count_blocks, setting
from experts.pipeline.routes import RouteFinder, note_model
from experts.pipeline.session import InferenceSession
from experts.pipeline.stages import Stages
from experts.swarm.upstream import DHT
from experts.wire.messages import TrainingMode


class Chain(Resettable):
    """Any experts, in order. They are its children, and it does not own them. `context` is in tokens."""

    def __init__(
        self, blocks: Sequence[BalancedRemoteExpert], micro_batches: int | None, context: int | None
    ) -> None:
        super().__init__()
        if micro_batches is not None and (not isinstance(micro_batches, int) or micro_batches < 1):
            raise UsageError(f"micro_batches should be at least 1, or None, not {micro_batches!r}")
        self.micro_batches, self.context = micro_batches, context
        self._blocks = list(blocks)
        for index, block in enumerate(blocks):
            self.add_module(str(index), block)
        self._random_modes: set[TrainingMode] = set()  # the modes in which some block draws
        self._random_step_modes: set[TrainingMode] = set()  # the same for sessions, which run other code

    def forward(self, hidden: torch.Tensor, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Passes `hidden` from block to block. Each is also given the other arguments.

        A span that fails is rerouted. Raises RemoteExpertError or NoReplicaError, as an expert does.
        """
        y: torch.Tensor = autograd.uncompiled(self._forward)(hidden, args, kwargs)
        return y

    def inference_session(self, max_length: int | None = None) -> InferenceSession:
        """For decoding. Caches grow with use, so `max_length` is only a guard."""
        return InferenceSession(self.stages(), max_length, self.context)

    def stages(self) -> Stages:
        return Stages(self._pools, *self._settings, self.micro_batches, self._random_step_modes)

    def missing(self) -> list[str]:
        """The blocks that no reachable server has right now."""
        return [pool.uid for pool in self._pools if not pool.membership.await_alive()]

    def _forward(self, hidden: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not isinstance(hidden, torch.Tensor):
            raise UsageError(f"a chain's first argument should be a tensor, not a {type(hidden).__name__}")
        if not (pools := self._pools):
            return hidden
        if any(pool.membership.train is None for pool in pools):  # their unit is not known either
            RouteFinder(pools, self._settings[0]).route(0, len(pools), Work(0))
        if pools[0].membership.unit == "tokens" and hidden.ndim > 1:
            given = kwargs.get("position_ids")
            counted = isinstance(given, torch.Tensor) and given.numel() and int(given.max()) + 1
            check_context(counted or hidden.shape[1], self.context)
        if args or kwargs:  # among which it may stand again, and only this one changes from block to block
            hidden = hidden[...]
        modes = [block._mode for block in self._blocks]
        request, tensors = describe_call(
            (hidden, *args), kwargs, next(filter(None, modes), False), *self._settings
        )
        plan = partial(plan_chain, pools, modes, self.micro_batches)
        return autograd.apply(Call(request, pools, self._random_modes, plan), tensors)

    @property
    def _pools(self) -> list[Pool]:
        return [block._pool for block in self._blocks]

    @property
    def _settings(self) -> tuple[Timeouts, Compression | None]:
        return (
            (self._blocks[0]._timeouts, self._blocks[0]._compression) if self._blocks else (Timeouts(), None)
        )

    def __repr__(self) -> str:
        names = f"{self._blocks[0].uid} to {self._blocks[-1].uid}" if self._blocks else ""
        return f"{type(self).__name__}({names})"


class RemoteSequential(Chain, Closing):
    """The blocks `{prefix}.0` onwards. `config` is a number of them, or has `n_layer` or `num_hidden_layers`.

    A span is tried again after up to `max_retries` of its servers die under it. `micro_batches` is into how
    many parts a batch is cut; by default, as many as pay, if the blocks are served `--rowwise`. `options` are
    BalancedRemoteExpert's. An index or a slice is a RemoteSequential too, which shares this one's blocks.
    With a transformers config it begins in eval mode, as a pretrained model does.
    """

    def __init__(
        self,
        config: Any,
        dht: DHT,
        prefix: str,
        max_retries: int = 3,
        *,
        micro_batches: int | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(prefix, str) or not prefix.strip("."):
            raise UsageError(f"prefix should be a str such as 'llama', not {prefix!r}")
        if not isinstance(max_retries, int) or max_retries < 0:
            raise UsageError(f"max_retries should be a count, not {max_retries!r}")
        prefix, options = prefix.removesuffix("."), {"max_crashes": max_retries + 1, **options}
        blocks = [
            BalancedRemoteExpert(dht=dht, uid_prefix=f"{prefix}.", index=index, **options)
            for index in range(count_blocks(config))
        ]
        super().__init__(blocks, micro_batches, context_of(config))
        self.config, self.prefix, self.max_retries, self._owner = config, prefix, max_retries, True
        choice = ModelChoice(block.uid for block in blocks)  # any checkpoint, but one, and in one dtype
        for pool in self._pools:
            pool.membership.require(choice)
        if setting(config, "model_type"):
            self.eval()
            if name := setting(config, "_name_or_path"):
                note_model(self._pools, ["--model", name, "--prefix", prefix])

    def __len__(self) -> int:
        return len(self._blocks)

    def __iter__(self) -> Iterator["RemoteSequential"]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int | slice) -> "RemoteSequential":
        if not isinstance(index, slice) and not -len(self) <= index < len(self):
            raise IndexError(f"block {index} is not one of these {len(self)}")
        view = RemoteSequential.__new__(RemoteSequential)
        blocks = self._blocks[index] if isinstance(index, slice) else [self._blocks[index]]
        Chain.__init__(view, blocks, self.micro_batches, self.context)
        view.config, view.prefix, view.max_retries = self.config, self.prefix, self.max_retries
        view._owner, view._random_modes = False, self._random_modes
        view.training = any(block.training for block in blocks)
        return view

    def close(self) -> None:
        """Stops watching the blocks. Forgetting the module does the same. On a slice it does nothing."""
        for block in self._blocks if self._owner else ():
            block.close()
