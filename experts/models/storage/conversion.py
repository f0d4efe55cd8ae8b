"""Which stored tensors make each of a model's weights, and how. transformers' own conversions decide."""

import copy
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from transformers import core_model_loading as ops
from transformers.conversion_mapping import get_model_conversion_mapping

from experts.errors import UsageError, one_line


class Recipe:
    """Makes the weights `names` from the stored tensors in `sources`, which lists them by pattern."""

    def __init__(self, first: str, converter: Any) -> None:
        self.first, self.converter = first, converter
        self.sources: dict[str | None, list[str]] = {}
        patterns = converter.target_patterns if converter else [first]
        self.names = [first.replace(patterns[0], pattern) for pattern in patterns]

    @property
    def keys(self) -> list[str]:
        return [key for keys in self.sources.values() for key in keys]

    @property
    def stacks(self) -> bool:
        """Whether each source pattern has a tensor for each expert."""
        return bool(self.converter) and isinstance(self.converter.operations[0], ops.MergeModulelist)

    @property
    def keeps_experts_apart(self) -> bool:
        """Whether an index of the first dimension can be made without the others."""
        steps = self.converter.operations if self.converter else []
        if self.stacks and steps[0].dim != 0:
            return False
        return all(map(_spares_first_dimension, steps[self.stacks :]))

    def make(
        self,
        read: Callable[[str], Tensor],
        like: Callable[[str], Tensor],
        config: Any,
        expert: int | None = None,
    ) -> dict[str, Tensor]:
        """`like` gives a weight of the shape that is due. With `expert`, only that one is stacked."""
        if not self.converter:
            return {self.first: read(self.keys[0])}
        converter = copy.deepcopy(self.converter)
        for pattern, keys in self.sources.items():
            for key in keys if expert is None else [keys[expert]]:
                converter.add_tensor(self.first, key, pattern, read(key))
        try:
            made = converter.convert(self.first, model=SimpleNamespace(get_parameter=like), config=config)
        except (RuntimeError, ValueError) as error:
            raise UsageError(
                f"the tensors given for {self.first} do not make it up: {one_line(error)}"
            ) from None
        return {name: one[0] if isinstance(one, list) else one for name, one in made.items()}


def find_recipes(model: Any, keys: Iterable[str], wanted: Mapping[str, Tensor] | None) -> dict[str, Recipe]:
    """By the name of the weight. Keys that make none of the `wanted` weights are left out."""
    mapping = get_model_conversion_mapping(model, add_legacy=wanted is not None)
    return recipes_by(mapping, keys, model.base_model_prefix, wanted)


def recipes_by(
    mapping: list[Any],
    keys: Iterable[str],
    base: str | None = None,
    wanted: Mapping[str, Tensor] | None = None,
) -> dict[str, Recipe]:
    """`mapping` holds transformers' renamings and converters, and `base` is the base model's prefix."""
    renamings = [one for one in mapping if isinstance(one, ops.WeightRenaming)]
    converters = [one for one in mapping if isinstance(one, ops.WeightConverter)]
    by_pattern = {pattern: one for one in converters for pattern in one.source_patterns}
    known: Any = wanted
    recipes: dict[str, Recipe] = {}
    for key in sorted(keys, key=ops.dot_natural_key):
        name, pattern = ops.rename_source_key(key, renamings, converters, base, known)
        if wanted is not None and name not in wanted:
            if key not in wanted:
                continue
            name, pattern = key, None
        if name not in recipes:
            recipes[name] = Recipe(name, None if pattern is None else by_pattern[pattern])
        recipes[name].sources.setdefault(pattern, []).append(key)
    return {name: recipe for recipe in recipes.values() for name in recipe.names}


def _spares_first_dimension(step: Any) -> bool:
    if isinstance(step, ops.Transpose):
        return 0 not in (step.dim0, step.dim1)
    return isinstance(step, (ops.Concatenate, ops.Chunk, ops.Interleave)) and step.dim != 0
