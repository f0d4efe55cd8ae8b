"""Which variables a function reads and changes. From bytecode, since a notebook's has no source."""

import dis
import types
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

Dotted = tuple[str, ...]  # `self.config.eps` is ("self", "config", "eps")

_MUTATORS = frozenset(
    {"__setitem__", "add", "append", "appendleft", "clear", "discard", "extend", "insert"}
    | {"move_to_end", "pop", "popitem", "popleft", "remove", "setdefault", "update"}
)
_MOVES = frozenset({"to", "cuda", "cpu", "type", "type_as", "contiguous"})
_LOOKAHEAD = 40  # instructions, for the key in `cache[key] = value`


class Accesses(NamedTuple):
    """A change in place ends in the method that makes it, as ("self", "log", "append") does."""

    outer: tuple[Dotted, ...]  # what it reads of globals and of enclosing functions' variables
    outer_changed: frozenset[Dotted]
    own_changed: frozenset[Dotted]  # within its first argument, without that argument's name
    names: frozenset[str]  # of every attribute and global that it mentions


def mutates(method: str) -> bool:
    return method in _MUTATORS or (method.endswith("_") and not method.startswith("_"))


@lru_cache(maxsize=4096)
def accesses(code: types.CodeType) -> Accesses:
    outer, changed, names = _scan(code)
    first, roots = code.co_varnames[: min(1, code.co_argcount)], {read[0] for read in outer}
    return Accesses(
        tuple(sorted(outer)),
        frozenset(path for path in changed if path[0] in roots),
        frozenset(path[1:] for path in changed if path[:1] == first and path[1:]),
        frozenset(names),
    )


def _scan(code: types.CodeType) -> tuple[set[Dotted], set[Dotted], set[str]]:
    outer, changed, names = set[Dotted](), set[Dotted](), set(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            reads, changes, mentioned = _scan(inner)
            outer |= {read for read in reads if read[0] not in code.co_cellvars}
            changed |= changes
            names |= mentioned
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    starts, line, moved = dict(dis.findlinestarts(code)), 0, set[tuple[Dotted, int]]()
    path: Dotted
    stored: Dotted
    for at, step in enumerate(steps):
        line = starts.get(step.offset) or line
        is_outer = "GLOBAL" in step.opname or ("DEREF" in step.opname and step.argval in code.co_freevars)
        if is_outer and step.opname.startswith("STORE"):
            path = stored = (step.argval,)
        elif "LOAD_FAST" in step.opname or step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            path, end = (step.argval if isinstance(step.argval, str) else step.argval[-1],), at + 1
            while steps[end].opname in ("LOAD_ATTR", "LOAD_METHOD"):
                path, end = (*path, steps[end].argval), end + 1
            stored = _stored(path, steps[end : end + _LOOKAHEAD])
        else:
            continue
        if is_outer:
            outer.add(path)
        if path[-1] in _MOVES:  # `self.table = self.table.to(device)` leaves it what it was
            moved.add((path[:-1], line))
        if stored and (stored, line) not in moved:
            changed.add(stored)
    return outer, changed, names


def _stored(path: Dotted, after: Sequence[dis.Instruction]) -> Dotted:
    """What the instructions change of the value that has just been loaded, if anything."""
    if len(path) > 1 and mutates(path[-1]):
        return path
    if after[0].opname in ("STORE_ATTR", "DELETE_ATTR"):
        return (*path, after[0].argval)
    if after[0].opname in ("COPY", "DUP_TOP") and after[1].opname == "LOAD_ATTR":  # as in `+=`
        return (*path, after[1].argval)
    above = 0  # how many values lie on top of it
    for at, step in enumerate(after[:-1]):
        copied = 2 if step.opname == "DUP_TOP_TWO" else (step.opname == "COPY" and step.arg) or 0
        augments = copied == above + 1  # `+=` first copies the container and its key or bounds
        if copied > above + 1:  # so this value is the key or a bound
            break
        if above == 1 and (augments or step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR")):
            named = at == 1 and after[0].opname == "LOAD_CONST" and isinstance(after[0].argval, str)
            return (*path, after[0].argval if named else "__setitem__")
        if above == 2 and (augments or step.opname == "STORE_SLICE"):  # since Python 3.12
            return (*path, "__setitem__")
        above += dis.stack_effect(step.opcode, step.arg, jump=False)
        indexes = step.opname in ("BINARY_SUBSCR", "BINARY_SLICE") or step.argrepr == "[]"
        if above < 0 or (above == 0 and not indexes):
            break
    return ()
