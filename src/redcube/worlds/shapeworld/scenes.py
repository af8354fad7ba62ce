"""Sample scene layouts. As in the original, a rejected object is resampled entirely."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from redcube.logic import Combination, Scene, SceneObject
from redcube.worlds.shapeworld.outlines import (
    compute_out_of_bounds_fraction,
    compute_overlap_areas,
    encode_outline,
    has_collision,
)
from redcube.worlds.shapeworld.schema import SHAPES, make_object
from redcube.worlds.shapeworld.task import ShapeWorldTask

COLLISION_GRID_SIZE = 64  # Fixed, so that scenes do not depend on the image size.
ATTEMPTS_PER_OBJECT = 10
MIN_WIDTH = 0.1
MAX_WIDTH = 0.25
MAX_SHADE = 0.4
MAX_ADJACENCY_PROBABILITY = 0.33
MIN_OVERLAP_SHADE_DIFFERENCE = 0.5  # Between overlapping objects of the same color.
GEOMETRY_DECIMALS = 6  # Limits the size of serialized scenes.


@dataclass
class SceneSampler:
    """Samples objects, using distribution parameters that are sampled once per scene.

    Args:
        is_test: Whether to use the test distribution, with held-out combinations and counts.
        bias: The probability that a training object has a held-out combination.
    """

    task: ShapeWorldTask
    rng: random.Random
    is_test: bool = False
    bias: float = 0.0

    def __post_init__(self) -> None:
        self.reinforcement = self.rng.choice(self.task.reinforcement)
        self.adjacency_probability = self.rng.uniform(0, MAX_ADJACENCY_PROBABILITY)
        self.held_out_probability = self.rng.random() if self.is_test and self.task.held_out else 0

    def sample_object_count(self) -> int:
        use_held_out = self.is_test and self.task.held_out_counts and self.rng.random() < 0.5
        return self.rng.choice(self.task.held_out_counts if use_held_out else self.task.counts)

    def sample_scene(
        self, object_count: int, initial_objects: Sequence[SceneObject] = ()
    ) -> Scene | None:
        """Add objects to `initial_objects` up to `object_count`. Return None if they do not fit."""
        objects = list(initial_objects)
        outlines = np.empty((object_count, 7))
        for index, item in enumerate(objects):
            outlines[index] = encode_outline(item)
        for _ in range(ATTEMPTS_PER_OBJECT * object_count):
            item = self._sample_object(objects)
            index = len(objects)
            outlines[index] = encode_outline(item)
            if self._is_valid_placement(item, objects, outlines[index], outlines[:index]):
                geometry = {
                    name: round(value, GEOMETRY_DECIMALS) for name, value in item.geometry.items()
                }
                objects.append(SceneObject(item.attributes, geometry))
            if len(objects) == object_count:
                if self.task.overlap:
                    objects.sort(key=lambda item: -item.geometry["area"])
                colors = self.task.colors
                return Scene(tuple(objects), setting={"colors": colors} if colors else {})
        return None

    def _sample_attributes(self, objects: Sequence[SceneObject]) -> Combination:
        task = self.task
        if self.held_out_probability:
            random_value = self.rng.random()
            if random_value < self.held_out_probability / 2 or not any(
                task.is_held_out(item.attributes) for item in objects
            ):
                return self.rng.choice(task.held_out)
            if random_value < self.held_out_probability:
                return {name: self.rng.choice(task.held_out)[name] for name in task.allowed}
        elif self.bias and self.rng.random() < self.bias:
            return self.rng.choice(task.held_out)
        while True:
            attributes = {name: self._sample_value(name, objects) for name in task.allowed}
            if self.is_test or not task.is_held_out(attributes):
                return attributes

    def _sample_value(self, attribute: str, objects: Sequence[SceneObject]) -> str:
        """Sample a value with weight `1 + reinforcement * (number of objects that have it)`."""
        values = self.task.allowed[attribute]
        index = int(self.rng.random() * (len(values) + self.reinforcement * len(objects)))
        if index < len(values):
            return values[index]
        return objects[(index - len(values)) // self.reinforcement].attributes[attribute]

    def _sample_object(self, objects: Sequence[SceneObject]) -> SceneObject:
        attributes = self._sample_attributes(objects)
        shape = SHAPES[attributes["shape"]]
        stretch_factor = self.rng.uniform(2, 3) if shape.is_stretched else 1
        min_width = MIN_WIDTH + 0.075 * max(0, stretch_factor - 2)
        width = math.sqrt(self.rng.uniform(min_width**2, MAX_WIDTH**2))
        x, y = self._sample_center(objects)
        return make_object(
            attributes["color"],
            attributes["shape"],
            x=x,
            y=y,
            width=width,
            height=width * shape.height_ratio / stretch_factor,
            rotation=self.rng.random(),
            shade=self.rng.uniform(-MAX_SHADE, MAX_SHADE),
        )

    def _sample_center(self, objects: Sequence[SceneObject]) -> tuple[float, float]:
        """Sample (x, y) near one of `objects` with `adjacency_probability`, else uniformly."""
        if not objects or self.rng.random() >= self.adjacency_probability:
            return self.rng.random(), self.rng.random()
        neighbor = self.rng.choice(objects).geometry
        angle = self.rng.uniform(0, math.tau)
        relative_distance = self.rng.uniform(0.75, 1.75) / 2
        return (
            neighbor["x"] + relative_distance * neighbor["width"] * math.cos(angle),
            neighbor["y"] + relative_distance * neighbor["height"] * math.sin(angle),
        )

    def _is_valid_placement(
        self,
        item: SceneObject,
        objects: Sequence[SceneObject],
        item_outline: np.ndarray,
        object_outlines: np.ndarray,
    ) -> bool:
        tolerance = self.task.overlap
        if compute_out_of_bounds_fraction(item_outline, COLLISION_GRID_SIZE) > tolerance:
            return False
        if not tolerance:
            return not has_collision(item_outline, object_outlines, COLLISION_GRID_SIZE)
        overlap_areas = compute_overlap_areas(
            item_outline, object_outlines, COLLISION_GRID_SIZE
        ).tolist()
        return sum(overlap_areas) <= tolerance * item.geometry["area"] and not any(
            area
            and other.attributes["color"] == item.attributes["color"]
            and abs(other.geometry["shade"] - item.geometry["shade"]) < MIN_OVERLAP_SHADE_DIFFERENCE
            for other, area in zip(objects, overlap_areas, strict=True)
        )
