"""CLEVR task settings: objects, object counts, question families and held-out combinations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from redcube.logic import Combination
from redcube.utils.errors import RedcubeError, require_range
from redcube.worlds.clevr.families import FAMILIES
from redcube.worlds.clevr.grammar import build_grammar_vocabulary
from redcube.worlds.clevr.schema import SCHEMA
from redcube.worlds.task import MAX_OBJECTS, Task, combinations

COGENT = (
    *combinations(color=["red", "green", "purple", "cyan"], shape="cube"),
    *combinations(color=["gray", "blue", "brown", "yellow"], shape="cylinder"),
)


@dataclass(frozen=True, kw_only=True)
class ClevrTask(Task):
    """The settings of a CLEVR data set."""

    WORLD = "clevr"
    SCHEMA = SCHEMA

    objects: tuple[int, int] = (3, 10)
    """The minimum and maximum number of objects in a scene."""
    families: Sequence[int] = tuple(range(len(FAMILIES)))
    one_word: bool = False
    """Name each object by a single attribute value, with no synonyms."""
    images: Mapping[str, int] = field(
        default_factory=lambda: {"train": 70_000, "val": 15_000, "test": 15_000, "unseen": 15_000}
    )

    def __post_init__(self) -> None:
        self._validate_counts()
        self._validate_attributes(build_grammar_vocabulary(SCHEMA))

    def complete_file_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        return {"one_word": False} | settings if "families" in settings else settings

    @cached_property
    def combinations_by_condition(self) -> dict[str, list[Combination]]:
        """The objects allowed under condition `A` and under condition `B`.

        B has the held-out objects, and those that the hold-out does not affect: in CoGenT no
        held-out pair names a sphere, so spheres keep every color.
        """
        all_combinations = combinations(**self.allowed)
        held_out_values = {pair for combination in self.held_out for pair in combination.items()}
        held_out_attributes = {attribute for attribute, _ in held_out_values}

        def is_unaffected(attributes: Combination) -> bool:
            return not held_out_values or any(
                (name, attributes[name]) not in held_out_values for name in held_out_attributes
            )

        return {
            "A": [
                attributes for attributes in all_combinations if not self.is_held_out(attributes)
            ],
            "B": [
                attributes
                for attributes in all_combinations
                if self.is_held_out(attributes) or is_unaffected(attributes)
            ],
        }

    def _validate_counts(self) -> None:
        min_count, max_count = self.objects
        require_range("The most objects that fit on the floor", max_count, 1, MAX_OBJECTS)
        require_range("The minimum object count", min_count, 1, max_count)
        if not self.families:
            raise RedcubeError("A task needs at least one question family.")
        for family in self.families:
            require_range("A question family", family, 0, len(FAMILIES) - 1)


REF = ClevrTask(
    name="clevr-ref",
    objects=(2, 3),
    families=(86, 87, 88, 89),
    questions=6,
    one_word=True,
    held_out=COGENT,
    images={"train": 8_000, "val": 2_000, "test": 2_000, "unseen": 8_000},
)
TASKS = {
    task.name: task
    for task in (
        REF,
        replace(
            REF, name="clevr-onehop", families=tuple(range(72, 78)), questions=10, one_word=False
        ),
        ClevrTask(name="clevr-cogent", held_out=COGENT),
        ClevrTask(name="clevr-full"),
    )
}
