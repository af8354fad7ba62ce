"""Sample scenes by CLEVR's placement rules."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from redcube.logic import Combination, Scene, SceneObject
from redcube.utils.errors import RedcubeError
from redcube.worlds.clevr.camera import compute_pixel_coords, sample_setting
from redcube.worlds.clevr.renderer import all_visible
from redcube.worlds.clevr.schema import DIRECTIONS, RADII, SCHEMA
from redcube.worlds.clevr.task import ClevrTask

MAX_COORDINATE = 3.0  # the maximum absolute x and y of an object's center
MIN_OBJECT_DISTANCE = 0.25  # between the bounding circles of two objects
MIN_RELATION_MARGIN = 0.4  # between two centers along each axis, so that relations are unambiguous
MAX_POSITION_ATTEMPTS = 50
MAX_LAYOUT_ATTEMPTS = 20_000
MAX_VALIDATION_ATTEMPTS = 1_000
# CoGenT samples the shape and then one of its colors, so that shapes are uniformly distributed.
ATTRIBUTE_SAMPLING_ORDER = ("shape", "size", "material", "color")

Point = tuple[float, float, float]  # an object's center, whose z equals the object's radius


def sample_scene(
    task: ClevrTask, rng: np.random.Generator, condition_b_probability: float = 0.0
) -> Scene:
    """Sample a scene whose objects are separated and all visible.

    Args:
        task: Defines the range of the object count and the objects of conditions A and B.
        rng: The source of all random choices.
        condition_b_probability: The probability that an object follows condition B rather than A.
    """
    object_count = int(rng.integers(task.objects[0], task.objects[1] + 1))
    return _sample_layout(task, object_count, condition_b_probability, rng, MAX_LAYOUT_ATTEMPTS)


def validate_capacity(task: ClevrTask) -> None:
    """Raise `RedcubeError` if layouts with the task's maximum object count almost always fail."""
    for condition_b_probability in (0.0, 1.0):
        _sample_layout(
            task,
            task.objects[1],
            condition_b_probability,
            np.random.default_rng(0),
            MAX_VALIDATION_ATTEMPTS,
        )


def _sample_layout(
    task: ClevrTask,
    object_count: int,
    condition_b_probability: float,
    rng: np.random.Generator,
    max_attempts: int,
) -> Scene:
    setting: dict[str, Any] = sample_setting(rng) | ({"colors": task.colors} if task.colors else {})
    for _ in range(max_attempts):
        objects: list[SceneObject] = []
        centers: list[Point] = []
        while len(objects) < object_count:
            condition = "B" if rng.random() < condition_b_probability else "A"
            attributes = _sample_attributes(task.combinations_by_condition[condition], rng)
            center = _sample_position(RADII[attributes["size"]], centers, rng)
            if center is None:
                break
            geometry = {
                "3d_coords": list(center),
                "rotation": 360 * rng.random(),
                "pixel_coords": compute_pixel_coords(setting["camera"], center),
            }
            objects.append(SceneObject(attributes, geometry))
            centers.append(center)
        else:
            scene = Scene(tuple(objects), _compute_relations(centers), setting)
            if all_visible(scene):
                return scene
    raise RedcubeError(
        f"{object_count} objects do not fit on the ground plane, separated and all visible: "
        f"{max_attempts:,} layout attempts failed with objects={list(task.objects)}. "
        "Lower the maximum object count, or allow small objects."
    )


def _sample_attributes(
    combinations: Sequence[Combination], rng: np.random.Generator
) -> Combination:
    for attribute, uniform_sample in zip(
        ATTRIBUTE_SAMPLING_ORDER, rng.random(len(ATTRIBUTE_SAMPLING_ORDER)), strict=True
    ):
        values = list(dict.fromkeys([combination[attribute] for combination in combinations]))
        value = values[int(uniform_sample * len(values))]
        combinations = [
            combination for combination in combinations if combination[attribute] == value
        ]
    return combinations[0]


def _sample_position(
    radius: float, other_centers: Sequence[Point], rng: np.random.Generator
) -> Point | None:
    for x, y in rng.uniform(-MAX_COORDINATE, MAX_COORDINATE, (MAX_POSITION_ATTEMPTS, 2)).tolist():
        if all(_is_separated((x, y, radius), other) for other in other_centers):
            return x, y, radius
    return None


def _is_separated(center: Point, other: Point) -> bool:
    return (
        math.dist(center[:2], other[:2]) - center[2] - other[2] >= MIN_OBJECT_DISTANCE
        and abs(_compute_signed_offset(center, other, "right")) >= MIN_RELATION_MARGIN
        and abs(_compute_signed_offset(center, other, "behind")) >= MIN_RELATION_MARGIN
    )


def _compute_signed_offset(center: Point, other: Point, relation: str) -> float:
    """Return the component of `center - other` along the direction of `relation`."""
    x, y, _ = DIRECTIONS[relation]
    return (center[0] - other[0]) * x + (center[1] - other[1]) * y


def _compute_relations(centers: Sequence[Point]) -> dict[str, tuple[int, ...]]:
    return {
        relation: tuple(
            sum(
                1 << index
                for index, center in enumerate(centers)
                if _compute_signed_offset(center, anchor, relation) > 0
            )
            for anchor in centers
        )
        for relation in SCHEMA.relations
    }
