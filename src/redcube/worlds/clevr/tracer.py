"""A ray tracer for CLEVR scenes, implemented as serial numba kernels.

CLEVR's images are path-traced with 512 samples per pixel. One ray per pixel suffices here, because
each soft effect has a closed form: penumbras use the distance to a solid's silhouette, specular
highlights use the GGX distribution, and indirect light uses constants fitted to real images.

All kernels and the constants that they read must stay in this file, because edits to other files do
not invalidate numba's cache. The kernels allocate no memory; `renderer` passes in these arrays:

    views    VIEW [1]
    solids   SOLID [object_count]
    lights   LIGHT [light_count]
    image    uint8 [height, width, 3], sRGB
    mask     uint8 [height, width]: 0 for the backdrop, else 1 + the index of the solid

A `ray` is a unit direction vector. `self_index` is the index of the solid being shaded, or −1.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from redcube.utils.jit import compile_kernel

Vector = tuple[float, float, float]  # a point, a direction or a linear color
Record = Any  # one SOLID, LIGHT or VIEW
RecordArray = NDArray[Any]
ByteArray = NDArray[np.uint8]

CUBE = 0
SPHERE = 1
CYLINDER = 2

# A solid is a core (a box, a point or a cylinder) dilated by `edge_radius` in every direction.
SOLID = np.dtype(
    [
        ("shape", "i8"),
        ("is_metal", "i8"),
        ("center", "f8", 3),
        ("radius", "f8"),
        ("edge_radius", "f8"),
        ("bounding_radius", "f8"),
        ("cos", "f8"),
        ("sin", "f8"),
        ("albedo", "f8", 3),
        ("floor_radiance", "f8", 3),  # the mean around the solid, set by `render_solids`
    ]
)
LIGHT = np.dtype(
    [("position", "f8", 3), ("direction", "f8", 3), ("power", "f8", 3), ("radius", "f8")]
)
VIEW = np.dtype(
    [
        ("position", "f8", 3),
        ("right", "f8", 3),
        ("up", "f8", 3),
        ("forward", "f8", 3),
        ("focal_length", "f8"),
        ("width", "i8"),
        ("height", "i8"),
        ("filter_width", "f8"),  # the width of the pixel filter, in pixels
        ("backdrop_stride", "i8"),  # pixels between the points where the backdrop is shaded
    ]
)

# The backdrop is a horizontal floor and a vertical wall, joined by a quarter-circle curve.
WALL_DIRECTION_X = -0.9023
WALL_DIRECTION_Y = 0.4311
CURVE_START = 8.4
CURVE_RADIUS = 10.7
WALL_HEIGHT = 20.0
BACKDROP_ALBEDO = 0.8

# Indirect light. Each ambient term is a mean radiance over the hemisphere that a surface faces.
FLOOR_AMBIENT = 0.017
AMBIENT_NEAR_WALL = 0.019
AMBIENT_ON_WALL = 0.026
SOLID_AMBIENT = 0.025
FLOOR_BOUNCE = 1.1
WHITE_SOLID_RADIANCE = 0.2  # the radiance that a white solid emits toward nearby surfaces
FLOOR_PROBE_RADIUS = 2.6  # in solid radii: the ring on which floor radiance is sampled
FLOOR_PROBE_COUNT = 8

# Rubber is diffuse, with a faint gray highlight and a sheen at grazing angles.
RUBBER_DIFFUSE = 0.89
RUBBER_SPECULAR = 0.006
RUBBER_ROUGHNESS = 0.35
RUBBER_SHEEN = 0.065

# Metal is the sum of a mirror lobe and a glossy lobe. The glossy lobe reflects the lights, and
# the floor and the wall with a smooth transition at the horizon.
MIRROR_WEIGHT = 0.6
GLOSSY_WEIGHT = 1 - MIRROR_WEIGHT
GLOSSY_TANGENT_ROUGHNESS = 0.14
GLOSSY_BITANGENT_ROUGHNESS = 0.27
GLOSSY_HORIZON_WIDTH = 0.68
GLOSSY_FLOOR_GAIN = 0.77
GLOSSY_WALL_RADIANCE = 0.04
ROUGHNESS_PER_LIGHT_RADIAN = 0.45  # equivalent roughness per radian of a light's angular radius
MAX_BOUNCES = 3

SURFACE_TOLERANCE = 1e-3
MAX_NEWTON_STEPS = 12
# In 8-bit levels. More samples are taken where neighboring samples differ by more than this.
BACKDROP_CONTRAST_THRESHOLD = 4
EDGE_CONTRAST_THRESHOLD = 10
# Offsets from the pixel center on a rotated grid, so that no two share a row or a column.
SUBPIXEL_OFFSETS = (
    np.array([(1, 3), (-3, 1), (-1, -3), (3, -1), (-2, 4), (-4, -2), (2, -4), (4, 2)]) / 9
)

BLACK = (0.0, 0.0, 0.0)
UP = (0.0, 0.0, 1.0)

_LINEAR_LEVELS = np.linspace(0, 1, 4096)
SRGB_LOOKUP_TABLE = 255 * np.where(
    _LINEAR_LEVELS < 0.0031308, 12.92 * _LINEAR_LEVELS, 1.055 * _LINEAR_LEVELS ** (1 / 2.4) - 0.055
)

# Without numba's runtime, passing an array costs no reference counting.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False}
# Python never calls a helper, and leaving out the wrappers for that shortens compiling.
_UNWRAPPED: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
kernel: Callable[..., Any] = partial(compile_kernel, **_OPTIONS)
helper = numba.njit(forceinline=True, **_OPTIONS, **_UNWRAPPED)


# Vectors


@helper
def _to_vector(field: Any) -> Vector:
    return field[0], field[1], field[2]


@helper
def _dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@helper
def _cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@helper
def _subtract(a: Vector, b: Vector) -> Vector:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@helper
def _multiply(a: Vector, b: Vector) -> Vector:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@helper
def _scale(a: Vector, factor: float) -> Vector:
    return a[0] * factor, a[1] * factor, a[2] * factor


@helper
def _add_scaled(a: Vector, b: Vector, factor: float) -> Vector:
    """Return `a + b * factor`."""
    return a[0] + b[0] * factor, a[1] + b[1] * factor, a[2] + b[2] * factor


@helper
def _make_gray(value: float) -> Vector:
    return value, value, value


@helper
def _normalize(a: Vector) -> Vector:
    return _scale(a, 1 / math.sqrt(_dot(a, a) + 1e-18))


@helper
def _rotate_z(a: Vector, cos: float, sin: float) -> Vector:
    return cos * a[0] - sin * a[1], sin * a[0] + cos * a[1], a[2]


@helper
def _smoothstep(x: float) -> float:
    """Return a cubic step that rises from 0 at x = −1 to 1 at x = 1."""
    x = min(max(x, -1.0), 1.0)
    return 0.5 + x * (0.75 - 0.25 * x * x)


# Geometry


@helper
def _compute_core_offset(solid: Record, point: Vector) -> Vector:
    """Return the vector from the nearest point of the solid's core to `point`."""
    core_half_extent = solid.radius - solid.edge_radius
    offset = _subtract(point, _to_vector(solid.center))
    x, y, z = offset
    if solid.shape == SPHERE:
        return offset
    z -= min(max(z, -core_half_extent), core_half_extent)
    if solid.shape == CYLINDER:
        radial_fraction = max(1 - core_half_extent / math.sqrt(x * x + y * y), 0.0)
        return x * radial_fraction, y * radial_fraction, z
    x, y, _ = _rotate_z(offset, solid.cos, -solid.sin)
    core_offset = (
        x - min(max(x, -core_half_extent), core_half_extent),
        y - min(max(y, -core_half_extent), core_half_extent),
        z,
    )
    return _rotate_z(core_offset, solid.cos, solid.sin)


@helper
def _intersect_solid(solid: Record, origin: Vector, ray: Vector) -> float:
    """Return the distance along `ray` to the surface of `solid`, or infinity on a miss."""
    to_center = _subtract(_to_vector(solid.center), origin)
    closest_approach = _dot(to_center, ray)
    half_chord_squared = (
        solid.bounding_radius * solid.bounding_radius
        - _dot(to_center, to_center)
        + closest_approach * closest_approach
    )
    if half_chord_squared <= 0 or closest_approach < -solid.bounding_radius:
        return math.inf
    # The distance to a convex solid is convex along a ray, so Newton's method never overshoots.
    distance = max(closest_approach - math.sqrt(half_chord_squared), 0.0)
    for _ in range(MAX_NEWTON_STEPS):
        core_offset = _compute_core_offset(solid, _add_scaled(origin, ray, distance))
        length = math.sqrt(_dot(core_offset, core_offset))
        if length - solid.edge_radius < SURFACE_TOLERANCE:
            return distance
        approach_rate = -_dot(core_offset, ray)
        if approach_rate <= 0:
            break
        distance += (length - solid.edge_radius) * length / approach_rate
    return math.inf


@helper
def _find_nearest_hit(
    solids: RecordArray, origin: Vector, ray: Vector, excluded_index: int
) -> tuple[int, float]:
    """Return the index of the nearest solid along `ray` and its distance, or (−1, infinity)."""
    hit_index = -1
    hit_distance = math.inf
    for index in range(len(solids)):
        if index != excluded_index:
            distance = _intersect_solid(solids[index], origin, ray)
            if distance < hit_distance:
                hit_index = index
                hit_distance = distance
    return hit_index, hit_distance


@helper
def _compute_curve_offset(point: Vector) -> float:
    """Return the signed horizontal distance from the start of the curve, positive at the wall."""
    return point[0] * WALL_DIRECTION_X + point[1] * WALL_DIRECTION_Y - CURVE_START


@helper
def _intersect_backdrop(origin: Vector, ray: Vector) -> tuple[float, Vector]:
    """Return the distance along `ray` to the backdrop (infinity on a miss) and the normal."""
    origin_offset = _compute_curve_offset(origin)
    wall_component = ray[0] * WALL_DIRECTION_X + ray[1] * WALL_DIRECTION_Y
    if ray[2] < 0:
        distance = -origin[2] / ray[2]
        if origin_offset + distance * wall_component <= 0:
            return distance, UP
    if wall_component > 0:
        distance = (CURVE_RADIUS - origin_offset) / wall_component
        height = origin[2] + distance * ray[2]
        if height > WALL_HEIGHT:
            return math.inf, UP
        if height >= CURVE_RADIUS:
            return distance, (-WALL_DIRECTION_X, -WALL_DIRECTION_Y, 0.0)
    elif ray[2] >= 0:
        return math.inf, UP
    origin_height = origin[2] - CURVE_RADIUS
    a = wall_component * wall_component + ray[2] * ray[2]
    b = origin_offset * wall_component + origin_height * ray[2]
    c = origin_offset * origin_offset + origin_height * origin_height - CURVE_RADIUS * CURVE_RADIUS
    distance = (math.sqrt(max(b * b - a * c, 0.0)) - b) / a
    normal_scale = -(origin_offset + distance * wall_component) / CURVE_RADIUS
    return distance, (
        normal_scale * WALL_DIRECTION_X,
        normal_scale * WALL_DIRECTION_Y,
        -(origin_height + distance * ray[2]) / CURVE_RADIUS,
    )


@helper
def _compute_silhouette_distance(solid: Record, to_center: Vector, ray: Vector) -> float:
    """Approximate the signed distance from `ray` to the solid's silhouette, negative inside."""
    moment = _cross(to_center, ray)
    if solid.shape == SPHERE:
        return math.sqrt(_dot(moment, moment)) - solid.radius
    if solid.shape == CYLINDER:
        # Seen along the ray, a cylinder is an ellipse swept along its vertical axis.
        horizontal_norm = math.sqrt(1 - ray[2] * ray[2]) + 1e-9
        axis_ratio = abs(ray[2]) + 1e-3
        lateral_offset = moment[2] / horizontal_norm
        vertical_offset = abs(to_center[2] - ray[2] * _dot(to_center, ray)) / horizontal_norm
        cap_offset = max(vertical_offset - solid.radius * horizontal_norm, 0.0) / axis_ratio
        radius_squared = lateral_offset * lateral_offset + cap_offset * cap_offset + 1e-12
        gradient_norm = math.sqrt(
            (
                lateral_offset * lateral_offset
                + cap_offset * cap_offset / (axis_ratio * axis_ratio)
                + 1e-12
            )
            / radius_squared
        )
        return (math.sqrt(radius_squared) - solid.radius) / gradient_norm
    # A cube's silhouette is a hexagon, with one pair of sides for each of its axes.
    moment = _rotate_z(moment, solid.cos, -solid.sin)
    ray = _rotate_z(ray, solid.cos, -solid.sin)
    x = abs(ray[0])
    y = abs(ray[1])
    z = abs(ray[2])
    core_half_extent = solid.radius - solid.edge_radius
    distance_x = (abs(moment[0]) - core_half_extent * (y + z)) / math.sqrt(y * y + z * z + 1e-12)
    distance_y = (abs(moment[1]) - core_half_extent * (x + z)) / math.sqrt(x * x + z * z + 1e-12)
    distance_z = (abs(moment[2]) - core_half_extent * (x + y)) / math.sqrt(x * x + y * y + 1e-12)
    return max(distance_x, distance_y, distance_z) - solid.edge_radius


# Shading


@helper
def _evaluate_light(
    solids: RecordArray, light: Record, point: Vector, normal: Vector, self_index: int
) -> tuple[Vector, float, float]:
    """Return the direction to `light`, its angular radius, and irradiance per unit of power."""
    to_light = _subtract(_to_vector(light.position), point)
    inverse_distance = 1 / math.sqrt(_dot(to_light, to_light))
    ray = _scale(to_light, inverse_distance)
    angular_radius = light.radius * inverse_distance
    cos_emission = -_dot(ray, _to_vector(light.direction))
    cos_incidence = _dot(ray, normal)
    if cos_emission <= 0 or cos_incidence <= 0:
        return ray, angular_radius, 0.0
    attenuation = cos_emission * cos_incidence * inverse_distance * inverse_distance
    for index in range(len(solids)):
        solid = solids[index]
        to_center = _subtract(_to_vector(solid.center), point)
        projection = _dot(to_center, ray)
        penumbra = projection * angular_radius
        ray_distance_squared = _dot(to_center, to_center) - projection * projection
        if (
            ray_distance_squared < (solid.bounding_radius + penumbra) ** 2
            and projection > 0
            and index != self_index
        ):
            attenuation *= _smoothstep(
                _compute_silhouette_distance(solid, to_center, ray) / penumbra
            )
    return ray, angular_radius, attenuation


@helper
def _apply_ambient_occlusion(
    solids: RecordArray, ambient: Vector, point: Vector, normal: Vector, self_index: int
) -> Vector:
    """Return `ambient` after ambient occlusion and color bleeding from nearby solids."""
    for index in range(len(solids)):
        solid = solids[index]
        to_center = _subtract(_to_vector(solid.center), point)
        height = _dot(to_center, normal)
        if height > 0 and index != self_index:
            distance_squared = _dot(to_center, to_center)
            occlusion = min(
                solid.radius
                * solid.bounding_radius
                * height
                / (distance_squared * math.sqrt(distance_squared)),
                0.5,
            )
            solid_radiance = _scale(_to_vector(solid.albedo), WHITE_SOLID_RADIANCE)
            ambient = _add_scaled(ambient, _subtract(solid_radiance, ambient), occlusion)
    return ambient


@helper
def _shade_backdrop(
    solids: RecordArray, lights: RecordArray, origin: Vector, ray: Vector
) -> Vector:
    distance, normal = _intersect_backdrop(origin, ray)
    if distance == math.inf:
        return BLACK
    point = _add_scaled(origin, ray, distance)
    wall_proximity = _smoothstep(_compute_curve_offset(point) / (2 * CURVE_RADIUS))
    ambient = FLOOR_AMBIENT + AMBIENT_NEAR_WALL * wall_proximity + AMBIENT_ON_WALL * (1 - normal[2])
    incoming = _apply_ambient_occlusion(solids, _make_gray(ambient), point, normal, -1)
    for index in range(len(lights)):
        _, _, attenuation = _evaluate_light(solids, lights[index], point, normal, -1)
        incoming = _add_scaled(incoming, _to_vector(lights[index].power), attenuation / math.pi)
    return _scale(incoming, BACKDROP_ALBEDO)


@helper
def _compute_floor_radiance(solids: RecordArray, lights: RecordArray, solid: Record) -> Vector:
    """Return the mean radiance of a ring of floor points around `solid`."""
    radiance = BLACK
    center = _to_vector(solid.center)
    for index in range(FLOOR_PROBE_COUNT):
        angle = 2 * math.pi * index / FLOOR_PROBE_COUNT
        ray = _normalize(
            (FLOOR_PROBE_RADIUS * math.cos(angle), FLOOR_PROBE_RADIUS * math.sin(angle), -1.0)
        )
        radiance = _add_scaled(
            radiance, _shade_backdrop(solids, lights, center, ray), 1 / FLOOR_PROBE_COUNT
        )
    return radiance


@helper
def _evaluate_ggx(scaled_sine_squared: float, cosine: float, alpha_squared: float) -> float:
    """Evaluate the GGX normal distribution function.

    Args:
        scaled_sine_squared: The squared sine of the half vector's angle to the normal, divided by
            the squared roughness (per tangent axis, if anisotropic).
        cosine: The cosine of that angle.
        alpha_squared: The product of the roughness values along the two tangent axes.
    """
    return 1 / (math.pi * alpha_squared * (scaled_sine_squared + cosine * cosine) ** 2)


@helper
def _evaluate_isotropic_ggx(cosine: float, roughness: float) -> float:
    alpha_squared = roughness * roughness
    return _evaluate_ggx((1 - cosine * cosine) / alpha_squared, cosine, alpha_squared)


@helper
def _shade_rubber(
    solids: RecordArray,
    lights: RecordArray,
    self_index: int,
    point: Vector,
    normal: Vector,
    ray: Vector,
) -> Vector:
    solid = solids[self_index]
    floor_weight = (1 - normal[2]) / 2
    ambient = _scale(_to_vector(solid.floor_radiance), FLOOR_BOUNCE * floor_weight)
    ambient = _add_scaled(ambient, _make_gray(SOLID_AMBIENT), 1 - floor_weight)
    diffuse = _apply_ambient_occlusion(solids, ambient, point, normal, self_index)
    specular = BLACK
    for index in range(len(lights)):
        to_light, _, attenuation = _evaluate_light(solids, lights[index], point, normal, self_index)
        if attenuation > 0:
            power = _to_vector(lights[index].power)
            half_vector = _normalize(_subtract(to_light, ray))
            diffuse = _add_scaled(diffuse, power, attenuation / math.pi)
            highlight = _evaluate_isotropic_ggx(_dot(half_vector, normal), RUBBER_ROUGHNESS)
            specular = _add_scaled(specular, power, attenuation * highlight)
    sheen = RUBBER_SHEEN * (1 + _dot(ray, normal)) ** 2
    albedo = _add_scaled(_make_gray(sheen), _to_vector(solid.albedo), RUBBER_DIFFUSE)
    return _add_scaled(_multiply(albedo, diffuse), specular, RUBBER_SPECULAR)


@helper
def _shade_metal(
    solids: RecordArray,
    lights: RecordArray,
    self_index: int,
    point: Vector,
    normal: Vector,
    ray: Vector,
) -> Vector:
    """Return the reflection of the lights and the blurred environment, without the mirror ray."""
    solid = solids[self_index]
    cos_view = max(-_dot(ray, normal), 0.0)
    reflected_ray = _add_scaled(ray, normal, 2 * cos_view)
    floor_weight = _smoothstep(-reflected_ray[2] / GLOSSY_HORIZON_WIDTH)
    wall_weight = _smoothstep(
        reflected_ray[0] * WALL_DIRECTION_X + reflected_ray[1] * WALL_DIRECTION_Y
    )
    environment = _scale(_to_vector(solid.floor_radiance), GLOSSY_FLOOR_GAIN * floor_weight)
    environment = _add_scaled(
        environment, _make_gray(GLOSSY_WALL_RADIANCE), wall_weight * (1 - floor_weight)
    )
    radiance = _scale(
        _apply_ambient_occlusion(solids, environment, point, reflected_ray, self_index),
        GLOSSY_WEIGHT,
    )
    # Anisotropy: the metal is brushed around the vertical axis, which elongates highlights.
    bitangent = _normalize(_cross(normal, _cross(UP, _subtract(point, _to_vector(solid.center)))))
    tangent = _cross(bitangent, normal)
    for index in range(len(lights)):
        to_light, angular_radius, attenuation = _evaluate_light(
            solids, lights[index], point, normal, self_index
        )
        if attenuation > 0:
            half_vector = _normalize(_subtract(to_light, ray))
            cosine = _dot(half_vector, normal)
            scaled_sine_squared = (_dot(half_vector, tangent) / GLOSSY_TANGENT_ROUGHNESS) ** 2
            scaled_sine_squared += (_dot(half_vector, bitangent) / GLOSSY_BITANGENT_ROUGHNESS) ** 2
            glossy_lobe = _evaluate_ggx(
                scaled_sine_squared, cosine, GLOSSY_TANGENT_ROUGHNESS * GLOSSY_BITANGENT_ROUGHNESS
            )
            mirror_lobe = _evaluate_isotropic_ggx(
                cosine, ROUGHNESS_PER_LIGHT_RADIAN * angular_radius
            )
            # Clamping at 0.1 approximates the masking term, which bounds grazing reflections.
            denominator = 4 * max(cos_view, 0.1) * max(_dot(to_light, normal), 0.1)
            brdf = (GLOSSY_WEIGHT * glossy_lobe + MIRROR_WEIGHT * mirror_lobe) / denominator
            radiance = _add_scaled(radiance, _to_vector(lights[index].power), attenuation * brdf)
    return radiance


@helper
def _shade_solid(
    solids: RecordArray, lights: RecordArray, index: int, point: Vector, ray: Vector
) -> Vector:
    """Return the radiance from `point` on solid `index` along `-ray`, with mirror reflections."""
    radiance = BLACK
    throughput = _make_gray(1.0)
    for _ in range(MAX_BOUNCES):
        solid = solids[index]
        normal = _normalize(_compute_core_offset(solid, point))
        if not solid.is_metal:
            contribution = _shade_rubber(solids, lights, index, point, normal, ray)
            return _add_scaled(radiance, _multiply(throughput, contribution), 1.0)
        throughput = _multiply(throughput, _to_vector(solid.albedo))
        contribution = _shade_metal(solids, lights, index, point, normal, ray)
        radiance = _add_scaled(radiance, _multiply(throughput, contribution), 1.0)
        throughput = _scale(throughput, MIRROR_WEIGHT)
        ray = _add_scaled(ray, normal, -2 * _dot(ray, normal))
        index, distance = _find_nearest_hit(solids, point, ray, index)
        if index < 0:
            contribution = _shade_backdrop(solids, lights, point, ray)
            return _add_scaled(radiance, _multiply(throughput, contribution), 1.0)
        point = _add_scaled(point, ray, distance)
    return radiance


# Pixels


@helper
def _compute_camera_ray(view: Record, x: float, y: float) -> Vector:
    ray = _scale(_to_vector(view.forward), view.focal_length)
    ray = _add_scaled(ray, _to_vector(view.right), x - view.width / 2)
    return _normalize(_add_scaled(ray, _to_vector(view.up), view.height / 2 - y))


@helper
def _compute_pixel_bounds(view: Record, solid: Record) -> tuple[int, int, int, int]:
    """Return pixel bounds (left, top, right, bottom) of `solid`, padded by one pixel."""
    left = float(view.width)
    top = float(view.height)
    right = 0.0
    bottom = 0.0
    center = _subtract(_to_vector(solid.center), _to_vector(view.position))
    for corner in range(8):
        signs = (corner & 1) - 0.5, (corner >> 1 & 1) - 0.5, (corner >> 2) - 0.5
        point = _add_scaled(center, _rotate_z(signs, solid.cos, solid.sin), 2 * solid.radius)
        depth = _dot(point, _to_vector(view.forward))
        if depth <= 0:
            return 0, 0, view.width, view.height
        x = view.width / 2 + view.focal_length * _dot(point, _to_vector(view.right)) / depth
        y = view.height / 2 - view.focal_length * _dot(point, _to_vector(view.up)) / depth
        left = min(left, x - 1)
        top = min(top, y - 1)
        right = max(right, x + 2)
        bottom = max(bottom, y + 2)
    right = min(right, view.width)
    bottom = min(bottom, view.height)
    return int(max(left, 0.0)), int(max(top, 0.0)), int(right), int(bottom)


@helper
def _encode_srgb_channel(linear: float) -> float:
    return (
        SRGB_LOOKUP_TABLE[int(min(linear, 1.0) * (len(SRGB_LOOKUP_TABLE) - 1) + 0.5)]
        if linear > 0
        else 0.0
    )


@helper
def _encode_srgb(radiance: Vector) -> Vector:
    return (
        _encode_srgb_channel(radiance[0]),
        _encode_srgb_channel(radiance[1]),
        _encode_srgb_channel(radiance[2]),
    )


@helper
def _load_pixel(image: ByteArray, row: int, column: int) -> Vector:
    return 1.0 * image[row, column, 0], 1.0 * image[row, column, 1], 1.0 * image[row, column, 2]


@helper
def _store_pixel(image: ByteArray, row: int, column: int, color: Vector) -> None:
    image[row, column, 0] = int(color[0] + 0.5)
    image[row, column, 1] = int(color[1] + 0.5)
    image[row, column, 2] = int(color[2] + 0.5)


@helper
def _compute_contrast(a: Vector, b: Vector) -> float:
    return max(abs(a[0] - b[0]), abs(a[1] - b[1]), abs(a[2] - b[2]))


@helper
def _shade_backdrop_pixel(
    view: Record, solids: RecordArray, lights: RecordArray, row: int, column: int
) -> Vector:
    ray = _compute_camera_ray(view, column + 0.5, row + 0.5)
    return _encode_srgb(_shade_backdrop(solids, lights, _to_vector(view.position), ray))


@helper
def _find_edge_label(image: ByteArray, mask: ByteArray, row: int, column: int) -> int:
    """Return the mask label of one solid that has an edge at this pixel, or 0 if none has."""
    height, width = mask.shape
    label = mask[row, column]
    color = _load_pixel(image, row, column)
    for row_offset, column_offset in ((-1, 0), (1, 0), (0, -1), (0, 1)):
        y = min(max(row + row_offset, 0), height - 1)
        x = min(max(column + column_offset, 0), width - 1)
        if mask[y, x] != label or (
            label and _compute_contrast(color, _load_pixel(image, y, x)) > EDGE_CONTRAST_THRESHOLD
        ):
            return label or mask[y, x]
    return 0


@helper
def _render_pixel_centers(
    view: Record,
    solids: RecordArray,
    lights: RecordArray,
    image: ByteArray,
    mask: ByteArray,
    index: int,
) -> None:
    """Shade one sample in each pixel whose center ray hits solid `index` first."""
    left, top, right, bottom = _compute_pixel_bounds(view, solids[index])
    origin = _to_vector(view.position)
    for row in range(top, bottom):
        for column in range(left, right):
            ray = _compute_camera_ray(view, column + 0.5, row + 0.5)
            hit_index, distance = _find_nearest_hit(solids, origin, ray, -1)
            if hit_index == index:
                radiance = _shade_solid(
                    solids, lights, index, _add_scaled(origin, ray, distance), ray
                )
                _store_pixel(image, row, column, _encode_srgb(radiance))
                mask[row, column] = index + 1


@helper
def _supersample_pixel(
    view: Record,
    solids: RecordArray,
    lights: RecordArray,
    row: int,
    column: int,
    center_color: Vector,
) -> Vector:
    """Return a pixel's mean color. Samples are averaged in sRGB, as in image downsampling."""
    origin = _to_vector(view.position)
    total = center_color
    miss_count = 0
    miss_direction_sum = BLACK
    for index in range(len(SUBPIXEL_OFFSETS)):
        x = column + 0.5 + SUBPIXEL_OFFSETS[index, 0] * view.filter_width
        y = row + 0.5 + SUBPIXEL_OFFSETS[index, 1] * view.filter_width
        ray = _compute_camera_ray(view, x, y)
        hit_index, distance = _find_nearest_hit(solids, origin, ray, -1)
        if hit_index < 0:
            miss_count = miss_count + 1
            miss_direction_sum = _add_scaled(miss_direction_sum, ray, 1.0)
        else:
            radiance = _shade_solid(
                solids, lights, hit_index, _add_scaled(origin, ray, distance), ray
            )
            total = _add_scaled(total, _encode_srgb(radiance), 1.0)
    if miss_count:  # the backdrop is smooth, so shade only the mean direction of the misses
        radiance = _shade_backdrop(solids, lights, origin, _normalize(miss_direction_sum))
        total = _add_scaled(total, _encode_srgb(radiance), float(miss_count))
    return _scale(total, 1 / (len(SUBPIXEL_OFFSETS) + 1))


@kernel
def render_backdrop(
    views: RecordArray, solids: RecordArray, lights: RecordArray, backdrop: ByteArray
) -> None:
    """Shade a coarse grid, and interpolate each cell unless it contains a shadow edge.

    `backdrop` is uint8 [height + 2 * stride, width + 2 * stride, 3], where `stride` is the view's
    `backdrop_stride`. The padding holds the corners of the last cells.
    """
    view = views[0]
    stride = view.backdrop_stride
    for row in range(0, view.height + stride, stride):
        for column in range(0, view.width + stride, stride):
            _store_pixel(
                backdrop, row, column, _shade_backdrop_pixel(view, solids, lights, row, column)
            )
    for top in range(0, view.height, stride):
        for left in range(0, view.width, stride):
            top_left = _load_pixel(backdrop, top, left)
            top_right = _load_pixel(backdrop, top, left + stride)
            bottom_left = _load_pixel(backdrop, top + stride, left)
            bottom_right = _load_pixel(backdrop, top + stride, left + stride)
            is_smooth = (
                max(
                    _compute_contrast(top_left, bottom_right),
                    _compute_contrast(top_right, bottom_left),
                )
                <= BACKDROP_CONTRAST_THRESHOLD
            )
            for row_offset in range(stride):
                start_color = _add_scaled(
                    top_left, _subtract(bottom_left, top_left), row_offset / stride
                )
                slope = _scale(
                    _subtract(
                        _add_scaled(
                            top_right, _subtract(bottom_right, top_right), row_offset / stride
                        ),
                        start_color,
                    ),
                    1 / stride,
                )
                for column_offset in range(0 if row_offset else 1, stride):
                    if is_smooth:
                        color = _add_scaled(start_color, slope, float(column_offset))
                    else:
                        color = _shade_backdrop_pixel(
                            view, solids, lights, top + row_offset, left + column_offset
                        )
                    _store_pixel(backdrop, top + row_offset, left + column_offset, color)


@kernel
def render_solids(
    views: RecordArray, solids: RecordArray, lights: RecordArray, image: ByteArray, mask: ByteArray
) -> None:
    """Render the solids over the backdrop in `image`, one sample per pixel, and fill `mask`."""
    for solid in solids:
        radiance = solid.floor_radiance
        radiance[0], radiance[1], radiance[2] = _compute_floor_radiance(solids, lights, solid)
    for index in range(len(solids)):
        _render_pixel_centers(views[0], solids, lights, image, mask, index)


@kernel
def antialias_edges(
    views: RecordArray,
    solids: RecordArray,
    lights: RecordArray,
    aliased_image: ByteArray,
    mask: ByteArray,
    image: ByteArray,
) -> None:
    """Supersample silhouettes, creases and highlights in `image`, a copy of `aliased_image`."""
    view = views[0]
    for index in range(len(solids)):
        left, top, right, bottom = _compute_pixel_bounds(view, solids[index])
        for row in range(top, bottom):
            for column in range(left, right):
                if _find_edge_label(aliased_image, mask, row, column) == index + 1:
                    color = _supersample_pixel(
                        view, solids, lights, row, column, _load_pixel(aliased_image, row, column)
                    )
                    _store_pixel(image, row, column, color)


@kernel
def compute_boxes(
    views: RecordArray, solids: RecordArray, mask: ByteArray, boxes: NDArray[np.int64]
) -> None:
    """Expand each row of `boxes` to contain that solid's pixels in `mask`.

    `boxes` is [object_count, 4]: left, top, right and bottom in pixels, the last two exclusive.
    """
    for index in range(len(solids)):
        box = boxes[index]
        left, top, right, bottom = _compute_pixel_bounds(views[0], solids[index])
        for row in range(top, bottom):
            for column in range(left, right):
                if mask[row, column] == index + 1:
                    box[0] = min(box[0], column)
                    box[1] = min(box[1], row)
                    box[2] = max(box[2], column + 1)
                    box[3] = max(box[3], row + 1)


@helper
def _is_visible(view: Record, solids: RecordArray, index: int, min_pixel_count: int) -> bool:
    left, top, right, bottom = _compute_pixel_bounds(view, solids[index])
    origin = _to_vector(view.position)
    # For an early exit, start a quarter of the way down, where the solid is wide, and wrap around.
    for row_offset in range(bottom - top):
        row = top + (row_offset + (bottom - top) // 4) % (bottom - top)
        for column in range(left, right):
            ray = _compute_camera_ray(view, column + 0.5, row + 0.5)
            if _find_nearest_hit(solids, origin, ray, -1)[0] == index:
                min_pixel_count -= 1
                if min_pixel_count == 0:
                    return True
    return False


@kernel
def are_all_visible(views: RecordArray, solids: RecordArray, min_pixel_count: int) -> bool:
    """Return whether every solid is the nearest hit in at least `min_pixel_count` pixels."""
    index = 0
    while index < len(solids) and _is_visible(views[0], solids, index, min_pixel_count):
        index += 1
    return index == len(solids)
