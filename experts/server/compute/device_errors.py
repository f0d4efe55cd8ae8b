"""What an error says of the device. Few have a type of their own: most have just their library's words."""

import errno
import re

import torch

_OUT_OF_MEMORY = re.compile(
    r"(CUDA|HIP)( driver)? error: out of memory|\[CUDA\]: out of memory|MPS backend out of memory"
    r"|CU[A-Z]+_[A-Z_]*ALLOC(ATION)?_FAILED"
    r"|CU(BLAS|DNN)_STATUS_NOT_INITIALIZED"  # a new thread's handle found no room
    r"|DefaultCPUAllocator: |std::bad_alloc"
)
# cuDNN also says these when it finds no room for its kernels or their workspace.
_DEVICE = re.compile(
    r"(CUDA|HIP)( driver)? error: (?!CUBLAS_STATUS_(NOT_SUPPORTED|INVALID_VALUE))"
    r"|CU[A-Z]+_[A-Z_]*(INTERNAL_ERROR|EXECUTION_FAILED)|unable to find an engine|valid cuDNN algorithm"
)
_BAD_KERNEL = re.compile("device-side assert|illegal memory access|misaligned address")
_DEVICE_TYPES = getattr(torch, "AcceleratorError", ())  # from torch 2.8 on


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))


def is_device_error(error: BaseException) -> bool:
    """Whether another device may well get past it."""
    if isinstance(error, _DEVICE_TYPES):
        return True
    return isinstance(error, RuntimeError) and bool(_DEVICE.search(str(error)))


def is_inputs_doing(fault: str) -> bool:
    """Whether a device died of what a kernel was given, as any other would, and not of its hardware."""
    return bool(_BAD_KERNEL.search(fault))
