"""Identify images by content, so that a copy is recognized under any path, split or file name."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from redcube.data.images import Pixels, Size, resize
from redcube.data.store import Split

Fingerprints = NDArray[np.int64]
RowIndices = NDArray[np.int64]

# The keys of an object's geometry that depend on neither the image size nor the file format.
POSE_KEYS = ("3d_coords", "x", "y", "rotation")


@dataclass(frozen=True)
class ImageSet:
    """A set of images, stored as 64-bit hashes of their pixels and of their scenes."""

    fingerprints: Fingerprints = field(default_factory=lambda: np.empty(0, np.int64))
    image_sizes: frozenset[Size] = frozenset()
    """The sizes at which the pixels were hashed."""
    stored_sizes: frozenset[Size] = frozenset()
    """The sizes at which the images were stored, before any resizing for a model."""
    stored_sizes_without_scene: frozenset[Size] = frozenset()
    """The `stored_sizes` of the images that have no scene hash."""
    is_complete: bool = True
    """False if the set has further members whose content is unknown."""

    @classmethod
    def from_pixels(cls, images: Pixels, rows: RowIndices, model_size: Size) -> "ImageSet":
        """Hash `images[rows]` at their stored size and at `model_size`."""
        stored_sizes = frozenset({(images.shape[2], images.shape[1])})
        sizes = stored_sizes | {model_size}
        hashes = [hash_images(images, rows, size) for size in sizes]
        return cls(np.unique(np.concatenate(hashes)), sizes, stored_sizes, stored_sizes)

    @classmethod
    def from_split(cls, split: Split, rows: RowIndices, model_size: Size) -> "ImageSet":
        """Hash the examples `rows` of `split`: their pixels as `from_pixels`, and their scenes."""
        scene_hashes = _hash_scenes(split, rows)
        image_set = cls.from_pixels(split.images, rows, model_size)
        if scene_hashes.keys() >= set(rows.tolist()):
            image_set = replace(image_set, stored_sizes_without_scene=frozenset())
        return image_set.union(cls(np.fromiter(scene_hashes.values(), np.int64)))

    def union(self, *others: "ImageSet") -> "ImageSet":
        """Return the set of the images that are in this set or in any of `others`."""
        sets = (self, *others)
        return ImageSet(
            np.unique(np.concatenate([image_set.fingerprints for image_set in sets])),
            self.image_sizes.union(*(other.image_sizes for other in others)),
            self.stored_sizes.union(*(other.stored_sizes for other in others)),
            self.stored_sizes_without_scene.union(
                *(other.stored_sizes_without_scene for other in others)
            ),
            all(image_set.is_complete for image_set in sets),
        )

    def match_rows(self, split: Split, rows: RowIndices) -> NDArray[np.bool_]:
        """Return whether each of the examples `rows` of `split` is in this set.

        An example matches if its scene does, or its pixels do at any of `image_sizes`.
        """
        if not len(self.fingerprints):
            return np.zeros(len(rows), bool)
        scene_hashes = _hash_scenes(split, rows)
        has_known_scene = np.isin(list(scene_hashes.values()), self.fingerprints)
        matches = np.isin(rows, np.array(list(scene_hashes))[has_known_scene])
        for size in self.image_sizes | {split.data.image_size}:
            hashes = hash_images(split.images, rows[~matches], size)
            matches[~matches] = np.isin(hashes, self.fingerprints)
        return matches

    def count_matches(self, split: Split, rows: RowIndices) -> int | None:
        """Count the examples `rows` of `split` that are in this set. An unproven 0 becomes None.

        Resizing twice gives other pixels than resizing once. Two images are therefore proven
        distinct only if they were stored at the same size, or if both have a scene hash.
        """
        if match_count := int(self.match_rows(split, rows).sum()):
            return match_count
        split_sizes = {split.data.image_size}
        is_decidable = self.stored_sizes <= split_sizes or (
            self.stored_sizes_without_scene <= split_sizes
            and _hash_scenes(split, rows).keys() >= set(rows.tolist())
        )
        return 0 if self.is_complete and is_decidable else None


def hash_images(images: Pixels, rows: RowIndices, size: Size) -> Fingerprints:
    """Return one hash for each of `images[rows]`, resized to `size`, reading one at a time."""
    array = np.asarray(images)  # An ndarray view is indexed faster than a `np.memmap`.
    hashes = (_hash_bytes(resize(array[row], size).tobytes()) for row in rows.tolist())
    return np.fromiter(hashes, np.int64, len(rows))


def _hash_scenes(split: Split, rows: Iterable[int]) -> dict[int, int]:
    """Map each of `rows` to the hash of its scene, if the scene identifies the image.

    It does if an object has a randomly sampled, and hence fractional, `rotation`. Scenes that list
    only attributes or grid positions are shared by distinct images.
    """
    hashes = {}
    column = split.example_table["scene"]
    for row in map(int, rows):
        objects = json.loads(text)["objects"] if (text := column[row].as_py()) else []
        rotations = (item["geometry"].get("rotation") for item in objects)
        if any(isinstance(rotation, float) and rotation % 1 for rotation in rotations):
            content = [
                [item["attributes"], *map(item["geometry"].get, POSE_KEYS)] for item in objects
            ]
            hashes[row] = _hash_bytes(json.dumps(content, sort_keys=True).encode())
    return hashes


def _hash_bytes(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)
