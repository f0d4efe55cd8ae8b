"""An expert's name is a prefix and an index."""

import re


def prefix_of(uid: str) -> str:
    return uid.rstrip("0123456789")


def natural(name: str) -> list[tuple[int, str]]:
    """A sort key that puts 9 before 10."""
    return [(len(part) if i % 2 else 0, part) for i, part in enumerate(re.split(r"([0-9]+)", name))]
