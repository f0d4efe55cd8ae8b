"""Sorts remote parameters into the optimizer's groups."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from experts.errors import UsageError, few

Settings = dict[str, Any]


def plan_groups(
    descriptions: Mapping[str, Mapping[str, Any]], wanted: Sequence[Settings], defaults: Settings
) -> tuple[list[Settings], dict[str, list[int]]]:
    """The groups' settings, and for each expert the group of each of its parameters.

    A parameter goes to the first of `wanted` with a pattern that matches `name` or `uid.name`. The rest keep
    their server's grouping. Settings are the server's, under `defaults`, under the group's own.
    """
    patterns = [_patterns(group) for group in wanted]
    found: dict[tuple[int, str], Settings] = {}
    places: dict[str, list[tuple[int, str]]] = {}
    for uid, description in descriptions.items():
        places[uid] = []
        for name, home in zip(description["names"], description["homes"], strict=True):
            matches = (i for i, some in enumerate(patterns) if _matches(some, name, f"{uid}.{name}"))
            position, served = next(matches, len(wanted)), description["groups"][home or 0]
            if unknown := sorted(defaults.keys() - served.keys()):
                raise UsageError(
                    f"the optimizer of {uid} has no setting {unknown[0]!r}; it has: {', '.join(served)}"
                )
            settings = {**served, **defaults, **(wanted[position] if position < len(wanted) else {})}
            settings.pop("params", None)
            places[uid].append(place := (position, repr(settings)))
            found.setdefault(place, settings)
    for position, some in enumerate(patterns):
        if all(place[0] != position for place in found):
            uid, description = next(iter(descriptions.items()))
            names = few([f"{uid}.{name}" for name in description["names"]])
            raise UsageError(f"the group {some} gets no remote parameter; their names are like: {names}")
    order = sorted(found, key=lambda place: place[0])
    # Equal assignments are one object, which travels once.
    shared = {tuple(own): [order.index(place) for place in own] for own in places.values()}
    return [found[place] for place in order], {uid: shared[tuple(own)] for uid, own in places.items()}


def _patterns(group: Settings) -> list[str]:
    given = group.get("params") if isinstance(group, Mapping) else None
    patterns = [given] if isinstance(given, str) else given
    if not isinstance(patterns, list | tuple) or not all(isinstance(pattern, str) for pattern in patterns):
        raise UsageError(
            f"a group should be like {{'params': '*.bias', 'weight_decay': 0}}, not {group!r:.100}"
        )
    return list(patterns)


def _matches(patterns: Sequence[str], *names: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns for name in names)
