"""Render the steps of a trace as overlays on the input image."""

import math

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from redcube.data.images import Pixels
from redcube.logic.traces import Trace, TraceStep

TILE_SIZE = (288, 192)
MIN_BRIGHTNESS = 0.25  # The brightness factor of pixels with zero attention.
MAX_COLUMNS = 4
CAPTION_HEIGHT = 24
TILE_MARGIN = 6


def render_trace_step(pixels: Pixels, trace: Trace, step: TraceStep) -> Pixels:
    """Return the image dimmed outside the attention or selection of `step`, with numbered boxes."""
    image = ImageOps.contain(Image.fromarray(pixels), TILE_SIZE)
    boxes = [np.multiply(detected.box, image.size * 2).tolist() for detected in trace.objects]
    mask = Image.new("F", image.size, float(step.weights is None))
    if step.attention:
        mask = Image.fromarray(np.array(step.attention, np.float32))
        mask = mask.resize(image.size, Image.Resampling.BILINEAR)
    for weight, box in sorted(zip(step.weights or [], boxes, strict=False)):
        ImageDraw.Draw(mask).rectangle(box, weight)
    masked_pixels = np.asarray(image) * (
        MIN_BRIGHTNESS + (1 - MIN_BRIGHTNESS) * np.asarray(mask)[..., None]
    )
    image = Image.fromarray(masked_pixels.astype(np.uint8))
    draw = ImageDraw.Draw(image)
    for number, box in enumerate(boxes, 1):
        draw.rectangle(box, outline="white")
        draw.text((box[0] + 3, box[1] + 1), str(number), "white", stroke_width=1, stroke_fill=0)
    return np.asarray(image)


def render_trace_grid(pixels: Pixels, trace: Trace) -> Pixels:
    """Return a grid with one tile per step, captioned with the step's token and outcome."""
    tiles = [Image.fromarray(render_trace_step(pixels, trace, step)) for step in trace.steps]
    width = TILE_SIZE[0] + TILE_MARGIN
    height = tiles[0].height + CAPTION_HEIGHT
    column_count = min(MAX_COLUMNS, len(tiles))
    row_count = math.ceil(len(tiles) / MAX_COLUMNS)
    grid = Image.new(
        "RGB", (column_count * width + TILE_MARGIN, row_count * height + TILE_MARGIN), "white"
    )
    for index, (tile, step) in enumerate(zip(tiles, trace.steps, strict=True)):
        left = TILE_MARGIN + index % MAX_COLUMNS * width
        top = TILE_MARGIN + index // MAX_COLUMNS * height
        grid.paste(tile, (left, top))
        caption = ": ".join(filter(None, [step.token, step.outcome]))
        ImageDraw.Draw(grid).text((left, top + tile.height + 3), caption, "black", font_size=13)
    return np.asarray(grid)
