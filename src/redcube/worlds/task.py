"""The base class of tasks: attribute values and held-out combinations."""

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Any, ClassVar

from redcube.logic import Combination, Schema
from redcube.utils.errors import (
    RedcubeError,
    get_registered,
    make_unknown_name_error,
    require_range,
)

SPLITS = ("train", "val", "test", "unseen")
MAX_OBJECTS = 20
MAX_QUESTIONS = 100
MAX_COLORS = 32


def combinations(**values: str | Sequence[str]) -> tuple[Combination, ...]:
    """Return the Cartesian product: `combinations(color=["red", "blue"], shape="cube")`."""
    choices = ([value] if isinstance(value, str) else value for value in values.values())
    return tuple(dict(zip(values, selection, strict=True)) for selection in product(*choices))


@dataclass(frozen=True, kw_only=True)
class Task:
    """The settings of a data set. Each world subclasses it."""

    WORLD: ClassVar[str]
    SCHEMA: ClassVar[Schema]
    """The world's attributes and relations, before a task adds colors."""

    name: str = "custom"
    version: int = 1
    """Incremented whenever the same seed would give different data."""
    questions: int = 10
    """Questions per image."""
    held_out: Sequence[Combination] = ()
    """Combinations that condition A never shows."""
    colors: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Colors to add, as RGB from 0 to 255."""
    only: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Limits an attribute to some of its values."""
    images: Mapping[str, int]
    """The default number of images in each split."""

    @cached_property
    def schema(self) -> Schema:
        if not self.colors:
            return self.SCHEMA
        added = {"color": (*self.SCHEMA.attributes.get("color", ()), *self.colors)}
        return Schema({**self.SCHEMA.attributes, **added}, self.SCHEMA.axes)

    @cached_property
    def allowed(self) -> Mapping[str, Sequence[str]]:
        return {**self.schema.attributes, **self.only}

    def __post_init__(self) -> None:
        self._validate_attributes(self.SCHEMA.values)

    def complete_file_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Return the `settings` of a task file with any others that they imply."""
        return settings

    def is_held_out(self, attributes: Combination) -> bool:
        return any(combination.items() <= attributes.items() for combination in self.held_out)

    def _validate_attributes(self, reserved_words: Container[str]) -> None:
        """`reserved_words` already have a meaning in this world's language."""
        require_range("The number of questions per image", self.questions, 1, MAX_QUESTIONS)
        self._validate_colors(reserved_words)
        self._validate_values()

    def _validate_colors(self, reserved_words: Container[str]) -> None:
        require_range("The number of added colors", len(self.colors), 0, MAX_COLORS)
        for name, rgb in self.colors.items():
            if not re.fullmatch("[a-z]+", name):
                raise RedcubeError(f"A color's name is one lower-case word, not {name!r}.")
            if name in reserved_words:
                raise RedcubeError(f"{name!r} already has a meaning. Choose another color name.")
            if len(rgb) != 3 or not all(0 <= channel <= 255 for channel in rgb):
                raise RedcubeError(f"The color {name} needs three numbers from 0 to 255.")

    def _validate_values(self) -> None:
        allowed = self.allowed
        for attribute, values in self.only.items():
            valid_values = get_registered("attribute", attribute, self.schema.attributes)
            for value in values or [""]:
                if value not in valid_values:
                    raise make_unknown_name_error(attribute, value, valid_values)
        for combination in self.held_out:
            if len(combination) < 2:
                raise RedcubeError(f"A combination needs two attributes or more: {combination}.")
            for attribute, value in combination.items():
                if value not in get_registered("attribute", attribute, allowed):
                    raise make_unknown_name_error(attribute, value, allowed[attribute])
        training_objects = [
            attributes for attributes in combinations(**allowed) if not self.is_held_out(attributes)
        ]
        for attribute in reversed(list(allowed)):
            training_values = {attributes[attribute] for attributes in training_objects}
            if missing := [value for value in allowed[attribute] if value not in training_values]:
                raise RedcubeError(
                    f"Every object of {attribute} {missing[0]} is held out, so training would "
                    "never show one. Leave it at least one combination."
                )
