"""Decode image files to arrays. Every model input is read and resized by this module."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from redcube.data.walk import walk_files
from redcube.utils.errors import RedcubeError, require_range

Pixels = NDArray[np.uint8]
Size = tuple[int, int]  # width, height

# Pillow identifies these formats, but decodes them only through other programs.
UNDECODABLE_FORMATS = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")
BACKGROUND_LEVELS = (255, 0, 128)
MIN_CONTRAST = 32
MAX_HIDDEN_FRACTION = 0.1
MIN_SIDE = 16
MAX_SIDE = 2048
PNG_COMPRESSION_LEVEL = 3  # Higher levels are much slower and barely reduce the size.


def parse_size(size: str | Size) -> Size:
    """Parse and validate `size`, given as `144x96` or `(144, 96)`."""
    try:
        width, height = map(
            int, size.lower().replace("×", "x").split("x") if isinstance(size, str) else size
        )
    except ValueError:
        raise RedcubeError(f"A size is WIDTHxHEIGHT, such as 144x96, not {size!r}.") from None
    require_range("The image width", width, MIN_SIDE, MAX_SIDE)
    require_range("The image height", height, MIN_SIDE, MAX_SIDE)
    return width, height


def read_image(file: Path | IO[bytes], size: Size | None = None, name: str = "") -> Pixels:
    """Decode an image to uint8 [height, width, RGB], applying its EXIF orientation.

    Args:
        file: The path or binary stream to read.
        size: The (width, height) to resize to. None keeps the file's size.
        name: Replaces `file` in error messages.
    """
    with _open_image(file, name) as opened:
        image = ImageOps.exif_transpose(opened)
        if image.mode == "I" and opened.format == "PPM":  # Pillow scales PGM to 16 bits
            image = image.convert("I;16")
        if image.mode == "I":
            raise ValueError("its pixels are 32-bit integers, whose range is unknown")
        if image.mode.startswith("I;16"):  # Pillow would clip 16-bit gray instead of scaling it
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.mode == "F":
            levels = np.asarray(image)
            if not 0 <= levels.min() <= levels.max() <= 1:
                raise ValueError("its pixels are floating-point numbers outside 0 to 1")
            image = Image.fromarray((255 * levels).round().astype(np.uint8))
        if image.has_transparency_data:
            image = _composite_on_background(image.convert("RGBA"))
        pixels = np.asarray(image.convert("RGB"))
    return pixels if size is None else resize(pixels, size)


def _composite_on_background(image: Image.Image) -> Image.Image:
    """Composite the RGBA `image` on white, or on black or gray if white would hide its content."""
    if image.getchannel("A").getextrema() == (255, 255):
        return image
    pixels = np.asarray(image)
    alpha = pixels[..., 3]
    channel_min = pixels[..., :3].min(axis=2)
    channel_max = pixels[..., :3].max(axis=2)

    def compute_hidden_fraction(level: int) -> float:
        low = max(level - MIN_CONTRAST, 0)
        high = min(level + MIN_CONTRAST, 255)
        hidden = alpha[(channel_min >= low) & (channel_max <= high)].sum()
        return max(float(hidden / max(alpha.sum(), 1)), MAX_HIDDEN_FRACTION)

    level = min(BACKGROUND_LEVELS, key=compute_hidden_fraction)
    return Image.alpha_composite(Image.new("RGBA", image.size, (level, level, level)), image)


def read_mask(file: Path | IO[bytes], size: Size, name: str = "") -> Pixels:
    """Decode a mask to object labels [height, width]. The arguments are those of `read_image`.

    Resizing uses the nearest neighbor, since interpolated labels would be invalid.
    """
    with _open_image(file, name) as mask:
        if mask.mode not in ("L", "P"):
            raise ValueError(f"a mask must have one 8-bit channel, but its mode is {mask.mode}")
        return np.asarray(mask.resize(size, Image.Resampling.NEAREST))


@contextmanager
def _open_image(file: Path | IO[bytes], name: str) -> Iterator[Image.Image]:
    try:
        with Image.open(file) as image:
            yield image
    except UnidentifiedImageError:
        raise RedcubeError(f"Cannot read the image {name or file}: unknown format.") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise RedcubeError(f"Cannot read the image {name or file}: {error}") from None


def encode_png(pixels: Pixels) -> bytes:
    """Encode `pixels`, [height, width, RGB] or [height, width], as a PNG file."""
    encoded = BytesIO()
    Image.fromarray(pixels).save(encoded, "PNG", compress_level=PNG_COMPRESSION_LEVEL)
    return encoded.getvalue()


def require_pixels(array: NDArray, axes: str) -> None:
    """Require a non-empty uint8 `array` [*axes, RGB], with `axes` such as "height, width"."""
    if array.dtype != np.uint8 or array.shape[axes.count(",") + 1 :] != (3,) or not array.size:
        raise RedcubeError(
            f"Pixels must be uint8 [{axes}, RGB], not {array.dtype} {list(array.shape)}."
        )


def resize(pixels: Pixels, size: Size) -> Pixels:
    """Resize `pixels` to `size`, a (width, height). Return `pixels` itself if it has that size."""
    if pixels.shape[1::-1] == size:
        return pixels
    # A box filter averages over each pixel's area, as the renderer's anti-aliasing does.
    is_downscaling = size[0] <= pixels.shape[1] and size[1] <= pixels.shape[0]
    method = Image.Resampling.BOX if is_downscaling else Image.Resampling.BICUBIC
    return np.asarray(Image.fromarray(pixels).resize(size, method))


@cache
def get_image_suffixes() -> tuple[str, ...]:
    """Return the file extensions of every format that Pillow decodes."""
    return tuple(
        suffix
        for suffix, name in Image.registered_extensions().items()
        if name in (*Image.OPEN, "MPO") and name not in UNDECODABLE_FORMATS
    )


def is_image_file(path: Path) -> bool:
    """Return whether `path` has the extension of a format that Pillow decodes."""
    return path.suffix.lower() in get_image_suffixes()


def find_images(directory: Path) -> list[Path]:
    """Return the sorted image files below `directory`, skipping hidden and non-image files."""
    if not directory.is_dir():
        raise RedcubeError(f"There is no directory of images at {directory}.")
    files = sorted(filter(is_image_file, walk_files(directory)))
    if not files:
        raise RedcubeError(f"{directory} holds no images in a format that Pillow reads.")
    # A directory that is also reachable through a link counts once.
    aliases = {parent.resolve(): parent for parent in dict.fromkeys(file.parent for file in files)}
    directories = set(aliases.values())
    return [file for file in files if file.parent in directories]
