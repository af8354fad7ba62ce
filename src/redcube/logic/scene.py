"""The scene type of all worlds. An object set is an int bitmask: bit i represents object i."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from redcube.logic.rules import CORRECTED_RULES, Rules
from redcube.logic.schema import Combination


def get_mask_indices(mask: int) -> list[int]:
    """Return the object indices in `mask`, in ascending order."""
    return [index for index in range(mask.bit_length()) if mask >> index & 1]


@dataclass(frozen=True)
class SceneObject:
    attributes: Mapping[str, str]
    geometry: Mapping[str, Any] = field(default_factory=dict)
    """World-specific rendering parameters, as JSON values."""
    box: tuple[float, ...] | None = None
    """Left, top, right and bottom of the visible part, as fractions of the image."""

    def has_combination(self, combination: Combination) -> bool:
        return combination.items() <= self.attributes.items()


@dataclass(frozen=True)
class Scene:
    objects: tuple[SceneObject, ...]
    relations: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """`relations["left"][i]` is the bitmask of the objects to the left of object i."""
    setting: Mapping[str, Any] = field(default_factory=dict)
    """Scene-level rendering parameters, such as the camera and lights, as JSON values."""
    rules: Rules = CORRECTED_RULES
    """The conventions for evaluating captions. `to_json` does not serialize them."""

    @property
    def all_objects_mask(self) -> int:
        return (1 << len(self.objects)) - 1

    @cached_property
    def masks_by_attribute_value(self) -> Mapping[tuple[str, str], int]:
        """The object bitmask of each (attribute, value) pair that occurs in the scene."""
        masks: dict[tuple[str, str], int] = {}
        for index, item in enumerate(self.objects):
            for pair in item.attributes.items():
                masks[pair] = masks.get(pair, 0) | 1 << index
        return masks

    def to_json(self) -> str:
        # `Split.object_counts` relies on `attributes` being the first key of each object.
        objects = [
            {"attributes": item.attributes, "geometry": item.geometry, "box": item.box}
            for item in self.objects
        ]
        data = {"objects": objects, "relations": self.relations, "setting": self.setting}
        return json.dumps(data, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Self:
        data = json.loads(text)
        objects = tuple(
            SceneObject(item["attributes"], item["geometry"], item["box"] and tuple(item["box"]))
            for item in data["objects"]
        )
        relations = {name: tuple(masks) for name, masks in data["relations"].items()}
        return cls(objects, relations, data["setting"])
