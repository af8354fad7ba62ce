"""Distance functions of the shapes, and the rasterization and overlap kernels that use them.

An outline is a vector of 7 numbers: the shape's index in `SHAPES`, center x, center y, half-width,
half-height, and the cosine and sine of the rotation. In a shape's local frame, (u, v) is a point,
`a` is the half-width and `b` is the half-height. `resolution` is the number of pixels per side.

The kernels are in one file because numba does not invalidate its cache when a callee in another
file changes.
"""

import math

import numpy as np
from numpy.typing import NDArray

from redcube.logic import SceneObject
from redcube.utils.jit import compile_kernel
from redcube.worlds.shapeworld.schema import SHAPES

FloatArray = NDArray[np.float64]

_SHAPE_INDICES = {name: index for index, name in enumerate(SHAPES)}
TRIANGLE = _SHAPE_INDICES["triangle"]
PENTAGON = _SHAPE_INDICES["pentagon"]
CROSS = _SHAPE_INDICES["cross"]
CIRCLE = _SHAPE_INDICES["circle"]
SEMICIRCLE = _SHAPE_INDICES["semicircle"]
ELLIPSE = _SHAPE_INDICES["ellipse"]
INVERSE_GOLDEN_RATIO = 0.618034
OVERLAP_OPACITY_THRESHOLD = 0.95
BORDER_PIXELS = 2  # The image extends this far beyond the coordinate range [0, 1].


def encode_outline(item: SceneObject) -> tuple[float, ...]:
    geometry = item.geometry
    angle = math.tau * geometry["rotation"]
    box = geometry["x"], geometry["y"], geometry["width"] / 2, geometry["height"] / 2
    return _SHAPE_INDICES[item.attributes["shape"]], *box, math.cos(angle), math.sin(angle)


@compile_kernel
def _compute_box_distance(u: float, v: float, a: float, b: float) -> float:
    return math.sqrt(max(abs(u) - a, 0) ** 2 + max(abs(v) - b, 0) ** 2)


@compile_kernel
def _compute_edge_distance(u: float, v: float, u0: float, v0: float, u1: float, v1: float) -> float:
    """Return the distance to the edge from (u0, v0) to (u1, v1), or infinity on its inner side.

    The edge belongs to a convex polygon whose vertices are in counterclockwise order.
    """
    du = u1 - u0
    dv = v1 - v0
    u = u - u0
    v = v - v0
    if u * dv <= v * du:
        return math.inf
    projection = min(max((u * du + v * dv) / (du * du + dv * dv), 0), 1)
    return math.sqrt((u - projection * du) ** 2 + (v - projection * dv) ** 2)


@compile_kernel
def _compute_ellipse_distance(u: float, v: float, a: float, b: float) -> float:
    """Solve for the t that puts the nearest point (a²u / (t + a²), b²v / (t + b²)) on the curve."""
    t = 0.0
    for _ in range(3):  # Newton's method, on a nearly linear function of t.
        p = (a * u / (t + a * a)) ** 2
        q = (b * v / (t + b * b)) ** 2
        if p + q <= 1:
            break
        t += (math.sqrt(p + q) - 1) * (p + q) / (p / (t + a * a) + q / (t + b * b))
    return t * math.sqrt((u / (t + a * a)) ** 2 + (v / (t + b * b)) ** 2)


@compile_kernel
def compute_distance(shape: FloatArray, x: float, y: float) -> float:
    """Return the distance from (x, y) to the outline `shape`, or 0 if the point is inside it."""
    shape_index = shape[0]
    a = shape[3]
    b = shape[4]
    cos = shape[5]
    sin = shape[6]
    dx = x - shape[1]
    dy = y - shape[2]
    u = abs(dx * cos + dy * sin)  # Every shape is symmetric in u.
    v = dy * cos - dx * sin
    if shape_index in (CIRCLE, ELLIPSE):
        return _compute_ellipse_distance(u, v, a, b)
    if shape_index == SEMICIRCLE:
        if v > -b:
            return _compute_ellipse_distance(u, v + b, a, a)
        return _compute_box_distance(u, v + b, a, 0)
    if shape_index == CROSS:
        return min(_compute_box_distance(u, v, a, b / 3), _compute_box_distance(u, v, a / 3, b))
    if shape_index == TRIANGLE:
        min_distance = min(
            _compute_edge_distance(u, v, 0, -b, a, -b), _compute_edge_distance(u, v, a, -b, 0, b)
        )
    elif shape_index == PENTAGON:
        base_vertex_u = INVERSE_GOLDEN_RATIO * a
        side_vertex_v = (2 * INVERSE_GOLDEN_RATIO - 1) * b
        min_distance = min(
            _compute_edge_distance(u, v, 0, -b, base_vertex_u, -b),
            _compute_edge_distance(u, v, base_vertex_u, -b, a, side_vertex_v),
            _compute_edge_distance(u, v, a, side_vertex_v, 0, b),
        )
    else:
        return _compute_box_distance(u, v, a, b)
    return min_distance if min_distance < math.inf else 0


@compile_kernel
def _compute_opacity(shape: FloatArray, x: float, y: float, resolution: int) -> float:
    return max(0.0, 1 - resolution * compute_distance(shape, x, y))


@compile_kernel
def _compute_grid_range(
    shape: FloatArray, axis: int, resolution: int, origin: float, step: float
) -> tuple[int, int]:
    """Return the half-open range of grid indices that may be within one pixel of `shape`.

    Grid index i has the coordinate `origin + i * step` on `axis` (0 for x, 1 for y).
    """
    cos = abs(shape[5])
    sin = abs(shape[6])
    half_extent = shape[3 + axis] * cos + shape[4 - axis] * sin + 1 / resolution
    center = shape[1 + axis] - origin
    return math.ceil((center - half_extent) / step), math.floor((center + half_extent) / step) + 1


@compile_kernel
def rasterize_shapes(
    shapes: FloatArray, colors: FloatArray, width: int, height: int
) -> tuple[NDArray, NDArray]:
    """Composite the shapes in order, so that later shapes are on top.

    Args:
        shapes: Outlines, (N, 7).
        colors: RGB values from 0 to 255, (N, 3).

    Returns:
        The uint8 image (height, width, 3), and the mask (height, width) of 1-based object indices.
    """
    canvas = np.zeros((height, width, 3), np.float32)
    mask = np.zeros((height, width), np.uint8)
    resolution = min(width, height)
    x0 = -BORDER_PIXELS / width
    y0 = -BORDER_PIXELS / height
    dx = (1 - 2 * x0) / (width - 1)
    dy = (1 - 2 * y0) / (height - 1)
    for index, shape in enumerate(shapes):
        left, right = _compute_grid_range(shape, 0, resolution, x0, dx)
        top, bottom = _compute_grid_range(shape, 1, resolution, y0, dy)
        for row in range(max(top, 0), min(bottom, height)):
            for column in range(max(left, 0), min(right, width)):
                opacity = _compute_opacity(shape, x0 + column * dx, y0 + row * dy, resolution)
                for channel in range(3):
                    background = canvas[row, column, channel]
                    canvas[row, column, channel] += opacity * (colors[index, channel] - background)
                if opacity > 0.5:
                    mask[row, column] = index + 1
    return canvas.astype(np.uint8), mask


@compile_kernel
def compute_bounding_boxes(mask: NDArray, object_count: int) -> FloatArray:
    """Return (object_count, 4) boxes: left, top, right and bottom, as fractions of the image.

    The box of an object with no pixels in `mask` is all zeros.
    """
    boxes = np.zeros((object_count, 4))
    height, width = mask.shape
    for row, column in np.argwhere(mask):
        box = boxes[mask[row, column] - 1]
        if box[2] == 0:
            box[0] = 1
            box[1] = row / height
        box[0] = min(box[0], column / width)
        box[2] = max(box[2], (column + 1) / width)
        box[3] = (row + 1) / height
    return boxes


@compile_kernel
def compute_out_of_bounds_fraction(shape: FloatArray, resolution: int) -> float:
    """Return the fraction of the area of `shape` that is outside the unit square."""
    step = 1 / (resolution - 1)
    pixel_count = 0
    out_of_bounds_count = 0
    left, right = _compute_grid_range(shape, 0, resolution, 0, step)
    top, bottom = _compute_grid_range(shape, 1, resolution, 0, step)
    if min(left, top) >= 0 and max(right, bottom) <= resolution:
        return 0
    for row in range(top, bottom):
        for column in range(left, right):
            if compute_distance(shape, column * step, row * step) == 0:
                pixel_count += 1
                out_of_bounds_count += min(row, column) < 0 or max(row, column) >= resolution
    return out_of_bounds_count / max(pixel_count, 1)


@compile_kernel
def _compute_overlap_area(
    shape: FloatArray, other: FloatArray, resolution: int, opacity_threshold: float, max_area: float
) -> float:
    """Return the area within one pixel of both shapes, weighted by their mean opacity.

    Args:
        opacity_threshold: Only pixels whose mean opacity exceeds this are counted.
        max_area: Return early, with a partial sum, once the area exceeds this.
    """
    step = 1 / (resolution - 1)
    area = 0.0
    left, right = _compute_grid_range(shape, 0, resolution, 0, step)
    top, bottom = _compute_grid_range(shape, 1, resolution, 0, step)
    other_left, other_right = _compute_grid_range(other, 0, resolution, 0, step)
    other_top, other_bottom = _compute_grid_range(other, 1, resolution, 0, step)
    for row in range(max(top, other_top, 0), min(bottom, other_bottom, resolution)):
        for column in range(max(left, other_left, 0), min(right, other_right, resolution)):
            x = column * step
            y = row * step
            opacity = _compute_opacity(shape, x, y, resolution)
            other_opacity = _compute_opacity(other, x, y, resolution) if opacity else 0.0
            if other_opacity and (opacity + other_opacity) / 2 > opacity_threshold:
                area += (opacity + other_opacity) / 2 / resolution**2
        if area > max_area:
            break
    return area


@compile_kernel
def has_collision(shape: FloatArray, others: FloatArray, resolution: int) -> bool:
    """Return whether a grid point is within one pixel of both `shape` and one of `others`."""
    for other in others:  # noqa: SIM110 (numba has no `any` over a generator)
        if _compute_overlap_area(shape, other, resolution, 0.0, 0.0):
            return True
    return False


@compile_kernel
def compute_overlap_areas(shape: FloatArray, others: FloatArray, resolution: int) -> FloatArray:
    """Return the (N,) overlap areas of `shape` with `others` (N, 7), as fractions of the image."""
    return np.array(
        [
            _compute_overlap_area(shape, other, resolution, OVERLAP_OPACITY_THRESHOLD, math.inf)
            for other in others
        ]
    )
