"""Moves micro-batches along a chain together, on the calling thread, so that all its servers work at once."""

from collections import deque
from collections.abc import Generator, Sequence
from typing import Any, TypeVar

from experts.client.flight import Flight, poll_any

T = TypeVar("T")

# Yields one flight at a time, and is resumed when that has ended.
Journey = Generator[Flight[Any], None, T]


def travel(journeys: Sequence[Journey[T]], stages: int) -> list[T]:
    """What each returns. If one raises, the flights of the others are cancelled."""
    window = 2 * stages + 1  # one at work and one waiting at each server
    waiting, results = deque(range(len(journeys))), {}
    flying: dict[Flight[Any], int] = {}

    def advance(index: int) -> None:
        try:
            flight = next(journeys[index])
        except StopIteration as end:
            results[index] = end.value
            return
        others, flying[flight] = list(flying), index
        # Threads that each waited for a connection while holding others could all wait for ever.
        while (others := [one for one in others if not one.done]) and flight.lease.replica.link.full:
            poll_any(others)
        flight.launch()

    try:
        while waiting or flying:
            if landed := next((flight for flight in flying if flight.done), None):
                advance(flying.pop(landed))
            elif waiting and len(flying) < window:
                advance(waiting.popleft())
            else:
                poll_any(list(flying))
    finally:
        for flight in flying:
            flight.cancel()
    return [results[index] for index in range(len(journeys))]
