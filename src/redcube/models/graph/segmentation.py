"""Segment an image of flat shapes on black into single-color regions, without learned weights."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from redcube.utils.jit import compile_kernel

MAX_REGIONS = 24
COLOR_TOLERANCE = 0.02  # per channel, for values in [0, 1]
MIN_BRIGHTNESS = 0.1
SILHOUETTE_SIZE = 20  # height and width in pixels
CROP_RADIUS_SCALE = 1.15  # a silhouette crop's half-width divided by sqrt(region area)

FloatArray = NDArray[np.float32]


class Regions(NamedTuple):
    present: Tensor
    """Bool [images, slots]. The other fields have one row per True element."""
    silhouettes: Tensor
    """[regions, 1, SILHOUETTE_SIZE, SILHOUETTE_SIZE]: masks, normalized for scale."""
    properties: Tensor
    """[regions, 6]: red, green, blue, then x, y and sqrt(area) as fractions of the image size."""


def find_regions(images: Tensor) -> Regions:
    """Find up to `MAX_REGIONS` connected regions in each of `images` [images, 3, height, width]."""
    pixels = images.detach().permute(0, 2, 3, 1).float().contiguous().cpu().numpy()
    region_counts, silhouettes, properties = _segment_images(pixels)
    region_counts = np.maximum(region_counts, 1)  # an empty image has one empty region
    present = np.arange(MAX_REGIONS) < region_counts[:, None]
    arrays = present[:, : region_counts.max()], silhouettes[present][:, None], properties[present]
    return Regions(*(torch.from_numpy(array).to(images.device) for array in arrays))


@compile_kernel
def _segment_images(images: FloatArray) -> tuple[NDArray, FloatArray, FloatArray]:
    image_count, height, width, _ = images.shape
    region_counts = np.zeros(image_count, np.int64)
    silhouettes = np.zeros((image_count, MAX_REGIONS, SILHOUETTE_SIZE, SILHOUETTE_SIZE), np.float32)
    properties = np.zeros((image_count, MAX_REGIONS, 6), np.float32)
    queue = np.empty((height * width, 2), np.int64)
    for index, image in enumerate(images):
        visited = np.zeros((height, width), np.bool_)
        for y, x in np.ndindex(height - 1, width - 1):
            if (
                visited[y, x]
                or region_counts[index] == MAX_REGIONS
                or not _is_seed_pixel(image, y, x)
            ):
                continue
            slot = region_counts[index]
            alpha = np.zeros((height, width), np.float32)
            pixels = queue[: _flood_fill(image, y, x, visited, alpha, queue)]
            center_y = pixels[:, 0].mean()
            center_x = pixels[:, 1].mean()
            sqrt_area = alpha.sum() ** 0.5
            _resample_silhouette(
                alpha, center_y, center_x, CROP_RADIUS_SCALE * sqrt_area, silhouettes[index, slot]
            )
            properties[index, slot, :3] = image[y, x]
            properties[index, slot, 3:] = center_x / width, center_y / height, sqrt_area / width
            region_counts[index] += 1
    return region_counts, silhouettes, properties


@compile_kernel
def _get_brightness(image: FloatArray, y: int, x: int) -> float:
    return max(image[y, x, 0], image[y, x, 1], image[y, x, 2])


@compile_kernel
def _matches_color(
    image: FloatArray, y: int, x: int, other_y: int, other_x: int, intensity: float
) -> bool:
    """Return whether pixel (other_y, other_x) equals `intensity` times pixel (y, x)."""
    for channel in range(3):
        if (
            abs(intensity * image[y, x, channel] - image[other_y, other_x, channel])
            > COLOR_TOLERANCE
        ):
            return False
    return True


@compile_kernel
def _is_seed_pixel(image: FloatArray, y: int, x: int) -> bool:
    """Return whether (y, x) starts a bright, uniform 2×2 block. Antialiased edges never do."""
    return (
        _get_brightness(image, y, x) > MIN_BRIGHTNESS
        and _matches_color(image, y, x, y, x + 1, 1)
        and _matches_color(image, y, x, y + 1, x, 1)
        and _matches_color(image, y, x, y + 1, x + 1, 1)
    )


@compile_kernel
def _flood_fill(
    image: FloatArray, y: int, x: int, visited: NDArray, alpha: FloatArray, queue: NDArray
) -> int:
    """Flood-fill the region from (y, x), write its pixels to `queue` and return their count.

    The pixels are marked in `visited`. `alpha` is set to 1 inside the region, and to the relative
    brightness on its antialiased edge.
    """
    height, width = visited.shape
    queue[0] = (y, x)
    visited[y, x] = True
    alpha[y, x] = 1
    head = 0
    tail = 1
    while head < tail:
        current_y, current_x = queue[head, 0], queue[head, 1]
        for row in range(max(current_y - 1, 0), min(current_y + 2, height)):
            for column in range(max(current_x - 1, 0), min(current_x + 2, width)):
                if visited[row, column]:
                    continue
                intensity = min(
                    1.0, _get_brightness(image, row, column) / _get_brightness(image, y, x)
                )
                if _matches_color(image, y, x, row, column, 1):
                    queue[tail] = (row, column)
                    visited[row, column] = True
                    alpha[row, column] = 1
                    tail += 1
                elif _matches_color(image, y, x, row, column, intensity):
                    alpha[row, column] = intensity
        head += 1
    return tail


@compile_kernel
def _resample_silhouette(
    alpha: FloatArray, center_y: float, center_x: float, radius: float, out: FloatArray
) -> None:
    """Resample bilinearly into `out` the square of `alpha` with the given center and `radius`."""
    height, width = alpha.shape
    for row, column in np.ndindex(SILHOUETTE_SIZE, SILHOUETTE_SIZE):
        y = center_y + radius * (2 * row + 1 - SILHOUETTE_SIZE) / SILHOUETTE_SIZE
        x = center_x + radius * (2 * column + 1 - SILHOUETTE_SIZE) / SILHOUETTE_SIZE
        if 0 <= y < height - 1 and 0 <= x < width - 1:
            top = int(y)
            left = int(x)
            y_fraction = y % 1
            x_fraction = x % 1
            upper = alpha[top, left] * (1 - x_fraction) + alpha[top, left + 1] * x_fraction
            lower = alpha[top + 1, left] * (1 - x_fraction) + alpha[top + 1, left + 1] * x_fraction
            out[row, column] = upper * (1 - y_fraction) + lower * y_fraction
