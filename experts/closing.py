"""The `with` block of everything that has a `close`."""

from collections.abc import Callable
from typing import TypeVar

Self = TypeVar("Self")


class Closing:
    close: Callable[..., None]

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
