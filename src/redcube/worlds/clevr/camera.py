"""CLEVR's camera and light positions, and the projection from world to pixel coordinates."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from redcube.logic import Scene
from redcube.utils.types import Json

Point = Sequence[float]

# The size of CLEVR's images, in pixels.
REFERENCE_WIDTH = 480
REFERENCE_HEIGHT = 320
FOCAL_LENGTH = 35 / 32 * REFERENCE_WIDTH  # in pixels: a 35 mm lens on a 32 mm sensor

DEFAULT_CAMERA_POSITION = (7.48113, -6.50764, 5.34367)
DEFAULT_LIGHT_POSITIONS = (
    (6.447, -2.905, 4.258),  # key light
    (-1.169, 2.646, 5.816),  # back light
    (-4.671, -4.014, 3.011),  # fill light
)
CAMERA_JITTER = 0.5
LIGHT_JITTER = 1.0

# Weights of (column, row, depth). Scene files round the first two, but store depth almost exactly.
RESIDUAL_WEIGHTS = (1.0, 1.0, 1000.0)
MAX_RESIDUAL = 2.0  # in pixels for a column or a row, in world units for a depth or a position


def sample_setting(rng: np.random.Generator) -> Json:
    """Sample jittered positions of the camera and of the key, back and fill lights."""
    camera = DEFAULT_CAMERA_POSITION + rng.uniform(-CAMERA_JITTER, CAMERA_JITTER, 3)
    lights = DEFAULT_LIGHT_POSITIONS + rng.uniform(
        -LIGHT_JITTER, LIGHT_JITTER, (len(DEFAULT_LIGHT_POSITIONS), 3)
    )
    return {"camera": camera.tolist(), "lights": lights.tolist()}


def compute_camera_axes(camera: Point) -> tuple[Point, Point, Point]:
    """Return the right, up and forward unit vectors of a camera aimed at the origin, roll 0."""
    distance = math.hypot(*camera)
    x, y, z = (-value / distance for value in camera)
    horizontal_norm = math.hypot(x, y)
    return (
        (y / horizontal_norm, -x / horizontal_norm, 0.0),
        (-x * z / horizontal_norm, -y * z / horizontal_norm, horizontal_norm),
        (x, y, z),
    )


def compute_pixel_coords(camera: Point, point: Point) -> list[float]:
    """Return [rounded column, rounded row, depth] of `point` at 480×320, as in CLEVR's files."""
    column, row, depth = _project_point(camera, point)
    return [round(column), round(row), depth]


def estimate_camera_position(scene: Scene) -> list[float]:
    """Fit the camera position by least squares to the objects that have `pixel_coords`.

    Return `DEFAULT_CAMERA_POSITION` if a residual exceeds `MAX_RESIDUAL`, for example because
    `3d_coords` were edited without updating `pixel_coords`.
    """
    geometries = [
        scene_object.geometry
        for scene_object in scene.objects
        if scene_object.geometry.get("pixel_coords")
    ]
    # The default position is an extra observation that regularizes the fit for one or two objects.
    # Its weight is 1: the jitter has the same variance in world units as rounding has in pixels.
    observed = np.ravel(
        [*(geometry["pixel_coords"] for geometry in geometries), DEFAULT_CAMERA_POSITION]
    )
    weights = np.ravel([RESIDUAL_WEIGHTS] * len(geometries) + [(1.0, 1.0, 1.0)])

    def compute_residuals(camera: NDArray[np.float64]) -> NDArray[np.float64]:
        position = camera.tolist()
        projected = [_project_point(position, geometry["3d_coords"]) for geometry in geometries]
        return np.ravel([*projected, position]) - observed

    camera = least_squares(
        lambda camera: compute_residuals(camera) * weights, DEFAULT_CAMERA_POSITION, method="lm"
    ).x
    if np.abs(compute_residuals(camera)).max() <= MAX_RESIDUAL:
        return camera.tolist()
    return list(DEFAULT_CAMERA_POSITION)


def _project_point(camera: Point, point: Point) -> tuple[float, float, float]:
    x, y, z = (float(end - start) for start, end in zip(camera, point, strict=True))
    right, up, depth = (
        x * axis[0] + y * axis[1] + z * axis[2] for axis in compute_camera_axes(camera)
    )
    column = REFERENCE_WIDTH / 2 + FOCAL_LENGTH * right / depth
    row = REFERENCE_HEIGHT / 2 - FOCAL_LENGTH * up / depth
    return column, row, depth
