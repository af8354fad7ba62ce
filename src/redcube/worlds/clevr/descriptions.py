"""Index the descriptions (conjunctions of attribute values) that match a scene's objects.

A set of objects is a bitmask in which bit `i` represents object `i`.
"""

import random
from collections import defaultdict
from collections.abc import Hashable
from functools import cache
from itertools import combinations

from redcube.logic import Scene, Schema
from redcube.worlds.clevr.families import ATTRIBUTES

AttributeNames = tuple[str, ...]
Values = tuple[str, ...]
Description = tuple[Values, int]
"""Attribute values, and the bitmask of the objects that have all of them."""


class DescriptionIndex:
    """Cached lookups of the descriptions of one scene.

    Args:
        scene: The scene whose objects are described.
        schema: The attributes and their possible values.
        one_word: Restrict each description to exactly one attribute value.
    """

    def __init__(self, scene: Scene, schema: Schema, one_word: bool) -> None:
        self.scene = scene
        self.schema = schema
        self.one_word = one_word
        self.attribute_by_value = {
            value: name for name, values in schema.attributes.items() for value in values
        }
        self.by_attributes = _enumerate_descriptions(scene)
        self._matching_cache: dict[Hashable, list[Description]] = {}
        self._unique_cache: dict[Hashable, dict[int, list[Values]]] = {}

    def list_attribute_subsets(
        self, excluded_attributes: AttributeNames
    ) -> tuple[AttributeNames, ...]:
        """Return the attribute subsets that a description may use, shortest first."""
        return _list_attribute_subsets(self.one_word, excluded_attributes)

    def find_matching(
        self, excluded_attributes: AttributeNames, min_count: int = 1
    ) -> list[Description]:
        """Return descriptions of at least `min_count` objects that omit `excluded_attributes`."""
        key = excluded_attributes, min_count
        if key not in self._matching_cache:
            self._matching_cache[key] = [
                description
                for attributes in self.list_attribute_subsets(excluded_attributes)
                for description in self.by_attributes[attributes]
                if description[1].bit_count() >= min_count
            ]
        return self._matching_cache[key]

    def find_unique(
        self,
        candidate_mask: int,
        distractor_masks: tuple[int, ...],
        excluded_attributes: AttributeNames,
    ) -> dict[int, list[Values]]:
        """Map object indices to the descriptions that match no other candidate.

        Args:
            candidate_mask: The objects among which a description must match exactly one.
            distractor_masks: A description must also match an object in each of these bitmasks.
            excluded_attributes: The attributes that a description must not use.
        """
        key = candidate_mask, distractor_masks, excluded_attributes
        if key not in self._unique_cache:
            values_by_object = self._unique_cache[key] = {}
            min_count = 1 + len(distractor_masks)
            matching = self.find_matching(excluded_attributes, min_count) if candidate_mask else []
            for values, mask in filter_intersecting(distractor_masks, matching):
                matched_mask = mask & candidate_mask
                if matched_mask.bit_count() == 1:
                    values_by_object.setdefault(matched_mask.bit_length() - 1, []).append(values)
        return self._unique_cache[key]

    def sample_nonmatching(
        self, attributes: AttributeNames, rng: random.Random
    ) -> list[Description]:
        """Sample descriptions over `attributes` that match no object.

        The result is at most as long as the list of matching descriptions over `attributes`.
        """
        matching = dict(self.by_attributes[attributes])
        columns = [
            rng.choices(self.schema.attributes[name], k=len(matching)) for name in attributes
        ]
        return [(values, 0) for values in zip(*columns, strict=True) if values not in matching]


def filter_intersecting(
    masks: tuple[int, ...], descriptions: list[Description]
) -> list[Description]:
    """Return the `descriptions` that match at least one object in every bitmask of `masks`."""
    for mask in masks:
        descriptions = [description for description in descriptions if description[1] & mask]
    return descriptions


def _enumerate_descriptions(scene: Scene) -> dict[AttributeNames, list[Description]]:
    """Return every description that matches an object, grouped by the attributes that it uses."""
    value_masks: dict[str, list[tuple[str, int]]] = defaultdict(list)
    for (name, value), value_mask in scene.masks_by_attribute_value.items():
        value_masks[name].append((value, value_mask))
    by_attributes: dict[AttributeNames, list[Description]] = {(): [((), scene.all_objects_mask)]}
    for attributes in _list_attribute_subsets(False, ())[1:]:
        by_attributes[attributes] = [
            ((*prefix, value), intersection)
            for prefix, prefix_mask in by_attributes[attributes[:-1]]
            for value, value_mask in value_masks[attributes[-1]]
            if (intersection := prefix_mask & value_mask)
        ]
    return by_attributes


@cache
def _list_attribute_subsets(
    one_word: bool, excluded_attributes: AttributeNames
) -> tuple[AttributeNames, ...]:
    """Return the subsets without `excluded_attributes`, shortest first."""
    allowed = [name for name in ATTRIBUTES if name not in excluded_attributes]
    lengths = [1] if one_word else range(len(allowed) + 1)
    return tuple(subset for length in lengths for subset in combinations(allowed, length))
