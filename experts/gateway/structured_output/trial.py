"""A script that compiles the grammar on its standard input, and exits 0 unless that is too much work.

llguidance's own limits leave gaps: a long chain of `$ref`s overflows its stack, which ends the process, and
thousands of optional properties take many seconds, in which a thread cannot be stopped.
"""

import resource
import sys
import threading
from contextlib import suppress

import llguidance

_LIMITS = {resource.RLIMIT_CPU: 2, resource.RLIMIT_AS: 2 << 30, resource.RLIMIT_CORE: 0}  # seconds, bytes
_STACK_BYTES = 1 << 20  # less than a gateway's thread has, so that what passes here is safe there

if __name__ == "__main__":
    for kind, most in _LIMITS.items():
        with suppress(ValueError, OSError):  # it is lower already, or the system has no such limit
            resource.setrlimit(kind, (most, most))
    threading.stack_size(_STACK_BYTES)
    grammar = sys.stdin.buffer.read().decode()
    threading.Thread(target=llguidance.LLMatcher.validate_grammar, args=[grammar]).start()
