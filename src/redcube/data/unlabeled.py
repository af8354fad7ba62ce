"""Images without annotations. Adaptation reads its target as this type, so no label can leak."""

import hashlib
import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from redcube.data.fingerprints import RowIndices
from redcube.data.images import Pixels, Size, find_images, read_image, require_pixels, resize
from redcube.data.store import Dataset
from redcube.storage.atomic import translate_disk_full_error
from redcube.storage.directories import get_artifact_type
from redcube.utils.errors import RedcubeError
from redcube.utils.progress import track_progress
from redcube.utils.threads import map_in_threads
from redcube.utils.types import Json, PathLike

UNLABELED_SUPERVISION = "unlabelled images"  # stored in a run's `supervision`


@dataclass(frozen=True)
class UnlabeledImages:
    images: Pixels
    """uint8 [n, height, width, RGB]"""
    rows: RowIndices
    """The rows of `images` to use."""

    @classmethod
    def open(cls, location: PathLike | Pixels, size: Size) -> Self:
        """Open unlabeled images.

        Args:
            location: A directory of image files, `DATA:split`, or an array like `images`.
            size: The (width, height) that image files are resized to. A split or an array
                keeps its size.
        """
        if isinstance(location, np.ndarray):
            require_pixels(location, "n, height, width")
            return cls(location, np.arange(len(location)))
        data, _, name = os.fspath(location).rpartition(":")
        if data and get_artifact_type(Path(data)) == "data":
            split = Dataset(data)[name]
            if not split.has_image.any():
                raise RedcubeError(f"{split} holds no images.")
            return cls(split.images, np.flatnonzero(split.has_image))
        if get_artifact_type(Path(location)) == "data":
            choices = ", ".join(f"{location}:{name}" for name in Dataset(location).split_names)
            raise RedcubeError(f"Name one split of {location}: {choices}.")
        if get_artifact_type(Path(location)) == "gan":
            raise RedcubeError(f"{location} holds a GAN, not images. Pass it as --gan.")
        if all(Path(location, name).is_dir() for name in ("images", "masks")):
            raise RedcubeError(
                f"{location} also contains masks. "
                f"Pass a subdirectory of {Path(location, 'images')}."
            )
        return cls.open(_read_image_directory(Path(location), size), size)

    def compute_fingerprint(self) -> str:
        """Return the SHA-256 digest of the pixels of `rows`, in order."""
        digest = hashlib.sha256()
        for row in self.rows:
            digest.update(self.images[row].tobytes())
        return digest.hexdigest()

    @cached_property
    def fingerprint_config(self) -> Json:
        """The image count and digest, as stored in a run's config."""
        return {"images": len(self.rows), "sha256": self.compute_fingerprint()}

    def sample(self, rng: np.random.Generator, count: int) -> RowIndices:
        """Sample `count` of `rows`, with replacement only if there are fewer than `count`."""
        return rng.choice(self.rows, count, replace=count > len(self.rows))


def write_temporary_memmap(images: Iterable[Pixels], count: int, size: Size, label: str) -> Pixels:
    """Write `images` to a temporary file, and memory-map it as [count, height, width, RGB].

    Args:
        images: The images, which need not fit in memory together.
        count: The number of items in `images`.
        size: The (width, height) that every image is resized to.
        label: The label of the progress bar.
    """
    with (
        translate_disk_full_error(Path(tempfile.gettempdir())),
        tempfile.TemporaryFile() as temporary_file,
        track_progress(label, count) as advance,
    ):
        for pixels in images:
            temporary_file.write(resize(pixels, size).tobytes())
            advance(1)
        temporary_file.flush()
        return np.memmap(temporary_file, np.uint8, "r", shape=(count, size[1], size[0], 3))


def _read_image_directory(directory: Path, size: Size) -> Pixels:
    files = find_images(directory)
    images = map_in_threads(lambda file: read_image(file, size), files)
    return write_temporary_memmap(images, len(files), size, "Reading images")
