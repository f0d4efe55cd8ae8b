"""Sorts remote parameters into a RemoteOptimizer's groups."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from experts.errors import UsageError, few
from experts.stepping import KIND

Settings = dict[str, Any]


class Followed(NamedTuple):
    """The local optimizer, for what the servers were not given."""

    kind: str
    groups: Sequence[Settings]
    homes: Mapping[tuple[str, int], int]  # the group in which each expert's slot was; by default the first


class PlannedGroup(NamedTuple):
    settings: Settings
    source: int  # among the followed groups
    followed: list[str]  # the settings that come from there


def plan_groups(
    descriptions: Mapping[str, Mapping[str, Any]],
    wanted: Sequence[Settings],
    defaults: Settings,
    local: Followed | None,
) -> tuple[list[PlannedGroup], dict[str, list[int]]]:
    """The groups, and for each expert the group of each of its parameters.

    A parameter goes to the first of `wanted` with a pattern that matches `name` or `uid.name`. The rest keep
    their server's grouping, or that of `local`. Settings are those of `local`, under what the server was
    given, under `defaults`, under the group's own.
    """
    patterns = [_patterns(group) for group in wanted]
    found: dict[tuple[int, str], PlannedGroup] = {}
    places: dict[str, list[tuple[int, str]]] = {}
    for uid, description in descriptions.items():
        places[uid] = []
        for slot, (name, home) in enumerate(zip(description["names"], description["homes"], strict=True)):
            matches = (i for i, some in enumerate(patterns) if _matches(some, name, f"{uid}.{name}"))
            position, source = next(matches, len(wanted)), local.homes.get((uid, slot), 0) if local else 0
            own = {**defaults, **(wanted[position] if position < len(wanted) else {})}
            own.pop("params", None)
            served, followed = _follow(
                description["groups"][home or 0], description["given"], local, source, own
            )
            if unknown := sorted(defaults.keys() - served.keys()):
                raise UsageError(
                    f"the optimizer of {uid} has no setting {unknown[0]!r}; it has: {', '.join(served)}"
                )
            followed = [key for key in followed if key not in own]
            group = PlannedGroup(served | own, source if followed else 0, followed)
            places[uid].append(place := (position, repr(group)))
            found.setdefault(place, group)
    for position, some in enumerate(patterns):
        if all(place[0] != position for place in found):
            uid, description = next(iter(descriptions.items()))
            names = few([f"{uid}.{name}" for name in description["names"]])
            raise UsageError(f"the group {some} gets no remote parameter; their names are like: {names}")
    order = sorted(found, key=lambda place: place[0])
    # Equal assignments are one object, which travels once.
    shared = {tuple(own): [order.index(place) for place in own] for own in places.values()}
    return [found[place] for place in order], {uid: shared[tuple(own)] for uid, own in places.items()}


def _follow(
    served: Settings, given: Sequence[str], local: Followed | None, source: int, own: Settings
) -> tuple[Settings, list[str]]:
    """The settings, and which of them are the local optimizer's."""
    if not local:
        return served, []
    theirs = local.groups[source]
    # A setting that only the server's optimizer has was meant for that.
    if "optimizer" in given or own.keys() & served.keys() - theirs.keys():
        return (
            (served, []) if "lr" in given or "lr" not in served else (served | {"lr": theirs["lr"]}, ["lr"])
        )
    kept = {"lr": served["lr"]} if "lr" in given else {}
    return theirs | kept | {KIND: local.kind}, [key for key in theirs if key not in kept]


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
