"""Render a scene as ShapeWorld does: a black background, and edges antialiased over one pixel."""

from collections.abc import Sequence

import numpy as np

from redcube.logic import Scene
from redcube.worlds.render_output import RenderOutput
from redcube.worlds.shapeworld.outlines import (
    compute_bounding_boxes,
    encode_outline,
    rasterize_shapes,
)
from redcube.worlds.shapeworld.schema import COLORS


def render_scene(scene: Scene, size: tuple[int, int]) -> RenderOutput:
    """Render the image, object mask and bounding boxes at `size` = (width, height) pixels."""
    palette = {**COLORS, **scene.setting.get("colors", {})}
    colors = [
        _apply_shade(palette[item.attributes["color"]], item.geometry["shade"])
        for item in scene.objects
    ]
    outlines = np.array([encode_outline(item) for item in scene.objects]).reshape(-1, 7)
    image, mask = rasterize_shapes(outlines, np.array(colors).reshape(-1, 3), *size)
    bounding_boxes = compute_bounding_boxes(mask, len(outlines)).round(4).tolist()
    return RenderOutput(
        image, mask, tuple(tuple(box) if box[2] else None for box in bounding_boxes)
    )


def _apply_shade(rgb: Sequence[float], shade: float) -> list[float]:
    """Interpolate `rgb` toward black if `shade` is negative, and toward white otherwise."""
    return [intensity + shade * (intensity if shade < 0 else 255 - intensity) for intensity in rgb]
