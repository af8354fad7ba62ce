"""The output of a world's renderer."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class RenderOutput:
    image: NDArray[np.uint8]
    """[height, width, RGB]"""
    mask: NDArray[np.uint8]
    """[height, width]: 0 for the background, or 1 + the index of the object at a pixel's center."""
    boxes: tuple[tuple[float, ...] | None, ...]
    """Left, top, right and bottom of each object's visible part, as fractions of the image."""
