"""Convert `pixel_coords` between a scene's own coordinates and those of the stored image.

A stored scene keeps its original values, from which the renderer recovers the camera. An export
holds converted values, with the originals under `source_pixel_coords` for an import to restore.
"""

import math
from dataclasses import replace
from typing import Any

from redcube.data.images import Size
from redcube.logic import Scene, SceneObject
from redcube.utils.types import Json
from redcube.worlds.clevr.camera import REFERENCE_HEIGHT, REFERENCE_WIDTH

CLEVR_SIZE = (REFERENCE_WIDTH, REFERENCE_HEIGHT)
SOURCE_COORDS_KEY = "source_pixel_coords"
SOURCE_SIZE_KEY = "source_image_size"
"""In `Scene.setting`: the size of the image before an import resized it."""


def convert_pixel_coords(scene: Scene, image_size: Size) -> Scene:
    """Return `scene` with `pixel_coords` that index its stored image, of `image_size`."""
    if not any(map(_has_pixel_coords, scene.objects)):
        return scene
    is_generated = "camera" in scene.setting
    source_size = scene.setting.get(SOURCE_SIZE_KEY, image_size if is_generated else CLEVR_SIZE)
    # The renderer centers CLEVR's frame in the image, whereas an import stretches the image.
    frame_size = CLEVR_SIZE if is_generated else source_size
    scale = min(source_size[0] / frame_size[0], source_size[1] / frame_size[1])

    def convert_axis(value: float, axis: int) -> int:
        in_source = (value - frame_size[axis] / 2) * scale + source_size[axis] / 2
        index = math.floor(in_source * image_size[axis] / source_size[axis])
        return min(max(index, 0), image_size[axis] - 1)

    def convert_object(item: SceneObject) -> SceneObject:
        if not _has_pixel_coords(item):
            return item
        original = item.geometry["pixel_coords"]
        converted = [convert_axis(original[0], 0), convert_axis(original[1], 1), *original[2:]]
        geometry = {**item.geometry, "pixel_coords": converted, SOURCE_COORDS_KEY: original}
        return replace(item, geometry=geometry)

    setting = scene.setting if is_generated else {**scene.setting, SOURCE_SIZE_KEY: source_size}
    return replace(scene, objects=tuple(map(convert_object, scene.objects)), setting=setting)


def restore_pixel_coords(entry: Json) -> Json:
    """Return the exported object `entry` with its original `pixel_coords`."""
    restored = dict(entry)
    if SOURCE_COORDS_KEY in restored:
        restored["pixel_coords"] = restored.pop(SOURCE_COORDS_KEY)
    return restored


def record_source_size(scene_json: str, file_size: Size | None, image_size: Size) -> str:
    """Return the stored scene `scene_json`, with `source_image_size` unless it is the default.

    `file_size` is that of the imported image file, if any, and `image_size` is the stored size.
    """
    scene = Scene.from_json(scene_json)
    points = [item.geometry["pixel_coords"] for item in scene.objects if _has_pixel_coords(item)]
    if not points:
        return scene_json
    setting = dict(scene.setting)
    width, height = setting.pop(SOURCE_SIZE_KEY, file_size or image_size)
    if "camera" in setting:
        is_default = width * image_size[1] == height * image_size[0]
    elif SOURCE_SIZE_KEY in scene.setting:
        is_default = (width, height) == CLEVR_SIZE
    else:
        # Points far outside the file mean that it was downscaled and its scene was not.
        is_downscaled = any(x > 1.1 * width or y > 1.1 * height for x, y, *_ in points)
        is_default = file_size in (None, CLEVR_SIZE) or is_downscaled
    if not is_default:
        setting[SOURCE_SIZE_KEY] = [width, height]
    return replace(scene, setting=setting).to_json()


def _has_pixel_coords(item: SceneObject) -> bool:
    values: Any = item.geometry.get("pixel_coords")
    match values:
        case [int() | float() as x, int() | float() as y, *_]:
            return math.isfinite(x + y)
    return False
