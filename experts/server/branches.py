"""The nodes at which weights branch off the way from a graph's outputs to its inputs.

A pass for the inputs' gradients goes through them all. Given what reached each, a later pass for the weights'
can start there, and need not go the whole way again.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from experts.server.graphs import unpack

_Arrivals = tuple[torch.Tensor | None, ...]


class Branch:
    """Notes what reaches its node in the first pass. `slots` are the weights that nothing else leads to."""

    def __init__(self, node: Node, slots: Sequence[int]) -> None:
        self._node, self.slots = node, slots
        # The node keeps the hook, which must not refer to anything that refers to the node.
        noted: list[tuple[torch.Tensor | None, int]] = []

        def note_or_restore(grads: _Arrivals) -> _Arrivals | None:
            if noted:  # a tensor's hooks have just been applied for the second time
                return tuple(grad for grad, _ in noted)
            noted.extend((grad, 0 if grad is None else grad._version) for grad in grads)
            return None

        self._noted = noted
        self.forget = node.register_prehook(note_or_restore).remove

    @property
    def intact(self) -> bool:
        """A hook further on may have changed a gradient in place that it shared with this node."""
        return all(grad is None or grad._version == version for grad, version in self._noted)

    def gradients(self, weights: Sequence[torch.Tensor]) -> dict[int, torch.Tensor | None]:
        reached = {at: grad.clone() for at, (grad, _) in enumerate(self._noted) if grad is not None}
        if not reached:
            return dict.fromkeys(self.slots)
        edges = [GradientEdge(self._node, at) for at in reached]
        own = [weights[slot] for slot in self.slots]
        found = torch.autograd.grad(edges, own, list(reached.values()), allow_unused=True)
        return dict(zip(self.slots, found, strict=True))


def find(
    outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]
) -> list[Branch]:
    """Empty unless each weight has a branch to itself, and starting there is cheap."""
    roots = [get_gradient_edge(output).node for output in outputs]
    on_the_way = {get_gradient_edge(leaf).node for leaf in inputs}
    beneath = {get_gradient_edge(weight).node: {slot} for slot, weight in enumerate(weights)}
    forks: dict[Node, set[int]] = {}
    for node in children_first(roots):
        children = [child for child, _ in node.next_functions if child]
        slots = beneath.get(node, set()).union(*(beneath.get(child, ()) for child in children))
        if on_the_way.isdisjoint(children):
            beneath[node] = slots
        else:
            on_the_way.add(node)
            if slots:
                forks[node] = slots
    uses = Counter(slot for slots in forks.values() for slot in slots)
    shared = any(count > 1 for count in uses.values()) or any(beneath.get(root) for root in roots)
    if shared or len(set(map(id, weights))) < len(weights) or any(map(_recomputes, forks)):
        return []
    return [Branch(node, sorted(slots)) for node, slots in forks.items()]


def children_first(roots: Sequence[Node]) -> Iterator[Node]:
    seen: set[Node] = set()
    todo = [(root, False) for root in roots]
    while todo:
        node, opened = todo.pop()
        if opened:
            yield node
        elif node not in seen:
            seen.add(node)
            todo += [(node, True), *((child, False) for child, _ in node.next_functions if child)]


def _recomputes(node: Node) -> bool:
    """A checkpointed region would run again for each of its branches."""
    saved = (getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_"))
    return any(getattr(one, "unpack_hook", None) not in (None, unpack) for one in saved)
