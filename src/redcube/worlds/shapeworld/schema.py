"""ShapeWorld's shapes and colors.

`SceneObject.geometry` contains `x` and `y` (the center, with y increasing downward), `width`,
`height` and `area`, all as fractions of the image; `rotation` in turns (1 is 360 degrees); and
`shade`. `Scene.setting` may contain `colors`: the RGB values, from 0 to 255, of custom colors.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from redcube.logic import SceneObject, Schema

WORLD = "shapeworld"


class Shape(NamedTuple):
    height_ratio: float
    """Height divided by width, before any stretching."""
    area_fraction: float
    """The fraction of its bounding box that the shape covers."""
    is_stretched: bool = False


SHAPES = {
    "square": Shape(1, 1),
    "rectangle": Shape(1, 1, is_stretched=True),
    "triangle": Shape(math.sqrt(3) / 2, 0.5),
    "pentagon": Shape(math.cos(math.radians(18)), 0.690983),
    "cross": Shape(1, 5 / 9),
    "circle": Shape(1, math.pi / 4),
    "semicircle": Shape(0.5, math.pi / 4),
    "ellipse": Shape(1, math.pi / 4, is_stretched=True),
}
COLORS: Mapping[str, Sequence[float]] = {
    "red": (255, 0, 0),
    "green": (0, 255, 0),
    "blue": (0, 0, 255),
    "yellow": (255, 255, 0),
    "magenta": (255, 0, 255),
    "cyan": (0, 255, 255),
    "gray": (127.5, 127.5, 127.5),
}
SCHEMA = Schema({"color": tuple(COLORS), "shape": tuple(SHAPES)})


def make_object(color: str, shape: str, **geometry: float) -> SceneObject:
    """Create an object. `geometry` has every geometry key except `area`, which is computed."""
    area = geometry["width"] * geometry["height"] * SHAPES[shape].area_fraction
    return SceneObject({"color": color, "shape": shape}, geometry | {"area": area})
