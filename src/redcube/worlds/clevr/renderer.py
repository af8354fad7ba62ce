"""Render a CLEVR scene: pack it into the tracer's arrays, and compute image, mask and boxes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from redcube.logic import Scene, SceneObject
from redcube.utils.errors import RedcubeError, get_registered, require_range
from redcube.worlds.clevr import tracer
from redcube.worlds.clevr.camera import (
    DEFAULT_CAMERA_POSITION,
    DEFAULT_LIGHT_POSITIONS,
    FOCAL_LENGTH,
    REFERENCE_HEIGHT,
    REFERENCE_WIDTH,
    Point,
    compute_camera_axes,
    estimate_camera_position,
)
from redcube.worlds.clevr.schema import COLORS, RADII
from redcube.worlds.render_output import RenderOutput

MIN_VISIBLE_PIXELS = 200
MAX_OBJECTS = 255  # the largest label of a uint8 mask
MAX_MAGNITUDE = 10_000  # the largest absolute value of a number in a scene file

# Per shape: the tracer's shape code, edge radius / object radius, and core diagonal / core side.
SHAPE_PARAMETERS = {
    "cube": (tracer.CUBE, 0.2, math.sqrt(3)),
    "sphere": (tracer.SPHERE, 1.0, 0.0),
    "cylinder": (tracer.CYLINDER, 0.05, math.sqrt(2)),
}
IS_METAL = {"rubber": False, "metal": True}

# Strength, side length and color of the square key, back and fill lights.
AREA_LIGHTS = (
    (100.0, 0.5, (1.0, 0.932, 0.817)),
    (50.0, 1.0, (1.0, 1.0, 1.0)),
    (30.0, 0.5, (0.762, 0.818, 1.0)),
)
SUN_DIRECTION = (-0.4145, 0.1946, -0.8890)
SUN_STRENGTH = 0.45
SUN_ANGULAR_RADIUS = 0.1
SUN_DISTANCE = 1e4  # the sun is modeled as an area light so distant that its rays are parallel

FILTER_WIDTH = 1.5  # the width of CLEVR's pixel filter, in pixels
BACKDROP_STRIDE = 4  # pixels between backdrop samples at 480×320
MIN_BACKDROP_STRIDE = 3  # the lower bound for smaller images


def draw(scene: Scene, size: tuple[int, int]) -> RenderOutput:
    """Render `scene` to an image, an instance mask and normalized bounding boxes.

    Args:
        scene: A CLEVR scene. Check one from an external source with `validate_scene` first.
        size: The (width, height) in pixels. An aspect ratio other than 3:2 extends CLEVR's field
            of view instead of cropping it.
    """
    width, height = size
    solids = _pack_solids(scene)
    view = _pack_view(scene, size)
    lights = _pack_lights(scene.setting.get("lights", DEFAULT_LIGHT_POSITIONS))
    padding = 2 * int(view["backdrop_stride"][0])
    backdrop = np.empty((height + padding, width + padding, 3), np.uint8)
    tracer.render_backdrop(view, solids, lights, backdrop)
    aliased_image = backdrop[:height, :width].copy()
    mask = np.zeros((height, width), np.uint8)
    tracer.render_solids(view, solids, lights, aliased_image, mask)
    image = aliased_image.copy()
    tracer.antialias_edges(view, solids, lights, aliased_image, mask, image)
    boxes = np.full((len(solids), 4), (width, height, 0, 0), np.int64)
    tracer.compute_boxes(view, solids, mask, boxes)
    normalized_boxes = (boxes / (width, height, width, height)).tolist()
    return RenderOutput(
        image, mask, tuple(tuple(box) if box[2] else None for box in normalized_boxes)
    )


def all_visible(scene: Scene) -> bool:
    """Return whether every object has at least 200 visible pixels at 480×320, as in CLEVR."""
    return tracer.are_all_visible(
        _pack_view(scene, (REFERENCE_WIDTH, REFERENCE_HEIGHT)),
        _pack_solids(scene),
        MIN_VISIBLE_PIXELS,
    )


def validate_scene(scene: Scene) -> None:
    """Raise `RedcubeError` if `scene` cannot be rendered. For speed, `draw` omits these checks."""
    for index, scene_object in enumerate(scene.objects):
        if "shade" in scene_object.geometry:
            raise RedcubeError(
                f"Object {index} has the key 'shade', so this is a ShapeWorld scene. "
                "`render` supports only CLEVR scenes."
            )
        _validate_numbers(
            f"3d_coords of object {index}", scene_object.geometry.get("3d_coords"), (3,)
        )
        _validate_numbers(
            f"rotation of object {index}", scene_object.geometry.get("rotation", 0), ()
        )
    for name, shape in (("camera", (3,)), ("lights", (len(DEFAULT_LIGHT_POSITIONS), 3))):
        if name in scene.setting:
            positions = _validate_numbers(name, scene.setting[name], shape).reshape(-1, 3)
            if not (positions[:, 2] > 0).all():
                raise RedcubeError(
                    f"The {name} must be above the floor (z > 0), not at {scene.setting[name]!r}."
                )
    camera = scene.setting.get("camera", DEFAULT_CAMERA_POSITION)
    if not any(camera[:2]):
        raise RedcubeError(
            f"The camera at {camera!r} points straight down. Its x or y must be nonzero."
        )
    colors = scene.setting.get("colors", {})
    if not isinstance(colors, Mapping):
        raise RedcubeError(f"The colors must map names to RGB values; got {colors!r}.")
    for name, color in colors.items():
        for value in _validate_numbers(f"color {name!r}", color, (3,)):
            require_range(f"Each channel of the color {name!r}", value, 0, 255)
    _pack_solids(scene)


def _validate_numbers(name: str, values: Any, shape: tuple[int, ...]) -> NDArray[np.float64]:
    array = np.array(values, object)
    if array.shape != shape or not all(
        isinstance(element, int | float) and abs(element) <= MAX_MAGNITUDE for element in array.flat
    ):
        expected = "×".join(map(str, shape)) + " numbers" if shape else "a number"
        raise RedcubeError(
            f"The {name} must be {expected} within ±{MAX_MAGNITUDE:,}, not {values!r}."
        )
    return array.astype(float)


def _pack_view(scene: Scene, size: tuple[int, int]) -> tracer.RecordArray:
    camera = scene.setting.get("camera") or estimate_camera_position(scene)
    scale = min(size[0] / REFERENCE_WIDTH, size[1] / REFERENCE_HEIGHT)
    filter_width = max(1.0, FILTER_WIDTH * min(scale, 1.0))
    backdrop_stride = max(MIN_BACKDROP_STRIDE, round(BACKDROP_STRIDE * scale))
    view = (
        camera,
        *compute_camera_axes(camera),
        FOCAL_LENGTH * scale,
        *size,
        filter_width,
        backdrop_stride,
    )
    return np.array([view], tracer.VIEW)


def _pack_solids(scene: Scene) -> tracer.RecordArray:
    require_range("The number of objects in a scene", len(scene.objects), 0, MAX_OBJECTS)
    colors = COLORS | scene.setting.get("colors", {})
    return np.array(
        [_pack_solid(scene_object, colors) for scene_object in scene.objects], tracer.SOLID
    )


def _pack_solid(
    scene_object: SceneObject, colors: Mapping[str, Sequence[int]]
) -> tuple[object, ...]:
    """Return the field values of one `tracer.SOLID` record."""
    shape, rounding, core_diagonal_ratio = get_registered(
        "shape", scene_object.attributes["shape"], SHAPE_PARAMETERS
    )
    is_metal = get_registered("material", scene_object.attributes["material"], IS_METAL)
    radius = get_registered("size", scene_object.attributes["size"], RADII)
    albedo = [
        value / 255 for value in get_registered("color", scene_object.attributes["color"], colors)
    ]
    center = scene_object.geometry["3d_coords"]
    # CLEVR's public generator, unlike its release, scales cubes by 1/√2. Detect that from z.
    if shape == tracer.CUBE and math.isclose(center[2], radius / math.sqrt(2), rel_tol=1e-3):
        radius = center[2]
    # CLEVR samples the angle in degrees, but applies it as radians.
    angle = scene_object.geometry.get("rotation", 0.0) if shape == tracer.CUBE else 0.0
    bounding_radius = radius * (rounding + (1 - rounding) * core_diagonal_ratio)
    return (
        shape,
        is_metal,
        center,
        radius,
        rounding * radius,
        bounding_radius,
        math.cos(angle),
        math.sin(angle),
        albedo,
        tracer.BLACK,
    )


def _pack_lights(positions: Sequence[Point]) -> tracer.RecordArray:
    lights = [
        # The radius is that of a disk with the square's area.
        _pack_light(
            position,
            [strength / 4 * component for component in color],
            side_length / math.sqrt(math.pi),
        )
        for position, (strength, side_length, color) in zip(positions, AREA_LIGHTS, strict=True)
    ]
    sun = _pack_light(
        [-SUN_DISTANCE * component for component in SUN_DIRECTION],
        [SUN_STRENGTH * SUN_DISTANCE**2] * 3,
        SUN_ANGULAR_RADIUS * SUN_DISTANCE,
    )
    return np.array([*lights, sun], tracer.LIGHT)


def _pack_light(position: Point, power: Sequence[float], radius: float) -> tuple[object, ...]:
    distance = math.hypot(*position)
    return position, [-component / distance for component in position], power, radius
