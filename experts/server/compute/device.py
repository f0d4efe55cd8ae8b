"""The one device that a server computes on: choosing it, its memory, its clock and its random generator."""

import time
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch

from experts.errors import UsageError
from experts.limits import HOST_MEMORY_BYTES
from experts.wire.frames import to_bytes


class Traits(NamedTuple):
    """Where kinds of device differ. The defaults are for a kind that we do not know."""

    checks_indices: bool = False  # a bad one raises, and does no harm
    thread_safe: bool = False  # another thread may copy to and from it during a turn
    has_float64: bool = True
    exact_float32: bool = False  # its kernels do not round to TF32 inside
    has_cuda_graphs: bool = False


TRAITS = {
    "cpu": Traits(checks_indices=True, thread_safe=True, exact_float32=True),
    "cuda": Traits(thread_safe=True, has_cuda_graphs=True),
    "mps": Traits(has_float64=False, exact_float32=True),
}


def traits(device: torch.device) -> Traits:
    return TRAITS.get(device.type) or Traits()


def choose_device(name: str) -> torch.device:
    """Call it after the DHT has started: hivemind forks, and CUDA does not survive a fork."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"--device {name} cannot be used: {str(error).splitlines()[0]:.200}") from None
    return probe.device


def memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return HOST_MEMORY_BYTES


def prepare_thread(device: torch.device) -> None:
    """On each thread, before it first computes."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if traits(device).has_cuda_graphs:
        _compile_without_cuda_graphs()


def _compile_without_cuda_graphs() -> None:
    """They belong to the thread that captured them, and each run overwrites the outputs of the last, which a
    reply or another client's held graph may still need. torch keeps these settings for each thread.
    """
    from torch._inductor import config, cudagraph_utils

    if hasattr(config, "cudagraph_policy"):

        class Never(cudagraph_utils.CUDAGraphPolicy):
            def should_wrap(self, compiled_graph: object) -> bool:
                return False

        config.cudagraph_policy = Never()
    elif hasattr(config.triton, "cudagraph_capture_sizes"):
        config.triton.cudagraph_capture_sizes = cast(Any, ())


def hand_over(result: torch.Tensor) -> torch.Tensor:
    """What a turn leaves for its reply. A GPU's results are fetched after the turn, and others now."""
    return result.detach() if result.is_cuda else result.detach().cpu()


class Clock:
    """On CUDA it times what is queued on the device's current stream."""

    def __init__(self, device: torch.device) -> None:
        self._gpu = device if device.type == "cuda" else None

    def start(self) -> Any:
        if self._gpu is None:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._gpu))
        return event

    def stop(self, started: Any) -> float:
        """The seconds since. What has been handed over is complete when it returns."""
        if self._gpu is None:
            return float(time.perf_counter() - started)
        ended = self.start()
        ended.synchronize()
        return float(started.elapsed_time(ended)) / 1000

    def wait(self) -> None:
        """Until what is queued has run. Raises if a kernel has failed."""
        self.stop(self.start())


class Generators:
    """The process's random generators, as one device uses them."""

    def __init__(self, device: torch.device) -> None:
        self.on_cpu, self._device = device.type == "cpu", device
        self._accelerator: Any = None if self.on_cpu else torch.get_device_module(device)
        # One seed gives other numbers on another kind. A GPU's depend on how many threads it runs.
        self.kind = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type

    def seed_accelerator(self, seed: int) -> None:
        if self._accelerator:
            state = torch.Generator(self._device).manual_seed(seed).get_state()
            self._accelerator.set_rng_state(state, self._device)

    def restore(self, states: tuple[bytes, bytes]) -> None:
        torch.set_rng_state(_as_tensor(states[0]))
        if self._accelerator:
            self._accelerator.set_rng_state(_as_tensor(states[1]), self._device)

    def states(self) -> tuple[bytes, bytes]:
        """Of the CPU's generator, and of the accelerator's."""
        own = to_bytes(self._accelerator.get_rng_state(self._device)) if self._accelerator else b""
        return to_bytes(torch.default_generator.get_state()), own


class RandomStream:
    """The caller's CPU generator, from which a request's parts take all their random numbers.

    What a part draws does not depend on which other parts share its request, so a replay may group them anew.
    """

    def __init__(self, generators: Generators, state: bytes, mixed: bool) -> None:
        torch.set_rng_state(_as_tensor(state))
        self._generators, self._drawn = generators, False
        # A mixture's experts have no order, so each gets a seed of its own from one draw.
        self._base = _draw_seed() if mixed else None
        self._after_base = generators.states()[0] if mixed else None

    def run(self, uid: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs one part. On a CPU, one that is not mixed draws just what it would locally."""
        untouched = None
        if self._base is not None:
            seed = self._base + zlib.crc32(uid.encode())
            torch.default_generator.manual_seed(seed)
            self._generators.seed_accelerator(seed)
        elif not self._generators.on_cpu:
            untouched = torch.get_rng_state()
            self._generators.seed_accelerator(_draw_seed())
        before = self._generators.states()
        result = function(*args, **kwargs)
        if self._generators.states() != before:
            self._drawn = True
        elif untouched is not None:
            torch.set_rng_state(untouched)
        return result

    def state(self) -> bytes | None:
        """Where the caller's generator stands now. None if no part has drawn."""
        return (self._after_base or self._generators.states()[0]) if self._drawn else None


def _draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
