"""A device that computes on the CPU, and is as unforgiving as a GPU that is far behind its caller.

torch takes it for an accelerator, and gives it an autograd thread. A non-blocking copy to the host lands
only when its stream is waited for. To read what another stream has yet to finish is an error.
`install` cannot be undone, so it is for a process of its own.
"""

import threading
import warnings
from contextlib import contextmanager, nullcontext

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

NAME = "standin"
aten = torch.ops.aten
_waits = []
_libraries = []


def stored(tensor):
    """A copy of what is in its memory, without its conjugate or negative bit."""
    tensor = tensor.detach()
    tensor = torch._neg_view(tensor) if tensor.is_neg() else tensor
    return (tensor.conj() if tensor.is_conj() else tensor).clone()


class Stream:
    def __init__(self):
        self.landings, self.written = [], {}

    def synchronize(self):
        _waits.append(self)
        while self.landings:
            place, values = self.landings.pop(0)
            place.data.copy_(values)
        self.written.clear()


class Backend(threading.local):
    """As `torch.cuda`."""

    streams = [Stream()]  # noqa: RUF012
    own = None

    def Stream(self):
        self.streams.append(Stream())
        return self.streams[-1]

    def current_stream(self, device=None):
        if isinstance(threading.current_thread(), threading._DummyThread):
            return self.streams[-1]  # autograd's, which takes the stream of each node's forward
        return self.own or self.streams[0]

    def set_stream(self, stream):
        self.own = stream

    @contextmanager
    def stream(self, stream):
        before, self.own = self.own, stream
        try:
            yield
        finally:
            self.own = before

    def synchronize(self, device=None):
        for stream in self.streams:
            stream.synchronize()

    def reset(self):
        self.synchronize()
        del self.streams[1:]

    device = staticmethod(nullcontext)
    is_available = is_initialized = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    current_device = staticmethod(lambda: 0)
    device_count = staticmethod(lambda: 1)
    manual_seed_all = get_rng_state = set_rng_state = _sleep = staticmethod(lambda *_: None)
    get_amp_supported_dtype = staticmethod(lambda: [torch.bfloat16])


backend = Backend()


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        with torch.inference_mode(values.is_inference()):
            made = cls._make_wrapper_subclass(
                cls, values.shape, dtype=values.dtype, device=f"{NAME}:0", **layout
            )
        torch._C._set_conj(made, values.is_conj())
        torch._C._set_neg(made, values.is_neg())
        made.memory = values
        return made

    def __repr__(self):
        return f"OnDevice({self.memory})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if set(types) - {cls}:
            return NotImplemented
        if (done := func.decompose(*args, **kwargs or {})) is not NotImplemented:
            return done
        with torch._C.DisableTorchFunction():
            return _run(func, args, dict(kwargs or {}))


def _run(func, args, kwargs):
    stream, given = (
        backend.current_stream(),
        [one for one in tree_leaves((args, kwargs)) if torch.is_tensor(one)],
    )
    own = {id(one.memory): one for one in given if isinstance(one, OnDevice)}
    if not func.is_view:
        unfinished = {key for other in backend.streams if other is not stream for key in other.written}
        assert not any(_key(one) in unfinished for one in own.values()), f"{func} races with another stream"
    if func is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
        place = torch.empty_like(args[0].memory, dtype=kwargs.get("dtype"))
        return _copy(place, args[0], kwargs.get("non_blocking", False))
    if func is aten.copy_.default:
        return _copy(*args)
    if func.overloadpacket not in (aten.index, aten.index_put, aten.index_put_):
        assert all(isinstance(one, OnDevice) or not one.ndim for one in given), f"{func} mixes devices"
    if func.overloadpacket in (aten._local_scalar_dense, aten.equal, aten.nonzero):
        stream.synchronize()
    if "device" in kwargs:
        target, kwargs["device"] = kwargs["device"], "cpu"
        if target is not None and target.type != NAME:
            return func(
                *tree_map_only(OnDevice, lambda one: one.memory, args), **{**kwargs, "device": target}
            )
    args, kwargs = tree_map_only(OnDevice, lambda one: one.memory, (args, kwargs))

    def wrap(one):
        if not torch.is_tensor(one):
            return one
        made = own[id(one)] if id(one) in own and not func.is_view else OnDevice(one)
        if not func.is_view:
            stream.written[_key(made)] = made.memory
        return made

    return tree_map(wrap, func(*args, **kwargs))


def _key(tensor):
    return tensor.memory.untyped_storage()._cdata


def _copy(place, source, non_blocking=False):
    stream = backend.current_stream()
    if isinstance(place, OnDevice):
        place.memory.copy_(getattr(source, "memory", source))
        stream.written[_key(place)] = place.memory
    else:
        values = stored(source.memory) if non_blocking else source.memory
        stream.landings.append((place.fill_(77), values))
    if not non_blocking and place.device != source.device:
        stream.synchronize()
    return place


def install():
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME, backend)
    torch.accelerator.synchronize = backend.synchronize
    _libraries.append(library := torch.library.Library("aten", "IMPL"))

    def on_cpu(factory):
        def make(*args, **kwargs):
            with torch._C.DisableTorchFunction():
                return OnDevice(factory(*args, **{**kwargs, "device": "cpu", "pin_memory": False}))

        return make

    for factory in (
        aten.empty.memory_format,
        aten.empty_strided.default,
        aten.arange.default,
        aten.arange.start,
    ):
        library.impl(factory, on_cpu(factory), "PrivateUse1")
    # As between the CPU and CUDA, `.data` may be assigned across, if no memory goes with it.
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        library.impl("_has_compatible_shallow_copy_type", lambda _, new: type(new) is not OnDevice, key)
    library.impl("_copy_from", lambda source, place, *how: _copy(place, source, *how), "PrivateUse1")


@contextmanager
def counting_waits(device):
    """Yields a list, which afterwards has an item for each time that the host waited for the device."""
    waits, before = [], len(_waits)
    if device.type == NAME:
        yield waits
        waits += _waits[before:]
        return
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield waits
    finally:
        torch.cuda.set_sync_debug_mode("default")
    waits += [one for one in caught if "synchronizing CUDA" in str(one.message)]
