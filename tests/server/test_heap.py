"""A server reuses the memory of large calls, and does not keep it for good."""

import platform
import subprocess
import sys

import pytest

# In a process of its own: the settings are the process's.
SCRIPT = """
from experts.server import heap
heap.unite()
import ctypes, psutil, threading

libc, size, memory = ctypes.CDLL(None), 100 << 20, psutil.Process().memory_info
libc.malloc.restype = ctypes.c_void_p
before = memory().rss

def call(request_bytes):
    heap.expect(request_bytes)
    block = ctypes.c_void_p(libc.malloc(size))
    ctypes.memset(block, 1, size)
    libc.free(block)

def kept():
    heap.give_back()
    print(round((memory().rss - before) / size))

for request_bytes in (heap.LARGE_BYTES - 1, heap.LARGE_BYTES, heap.LARGE_BYTES):
    thread = threading.Thread(target=call, args=[request_bytes])
    thread.start()
    thread.join()
    kept()
heap.KEEP_S = 0
kept()
"""


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or platform.libc_ver()[1] < "2.35", reason="needs glibc 2.35"
)
def test_memory_is_kept_after_a_large_request_then_reused_then_given_back():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=60)
    assert done.stdout.split() == ["0", "1", "1", "0"], done.stderr
