"""Record which images a run was trained and adapted on, and count them in a split."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load

from redcube.data.fingerprints import ImageSet, RowIndices
from redcube.data.images import Pixels, Size
from redcube.data.integrity import translate_read_errors
from redcube.data.store import Dataset, Split
from redcube.data.unlabeled import UnlabeledImages
from redcube.inference.run import Run, save_tensors
from redcube.loaders.labeled import TrainingData
from redcube.storage.directories import get_artifact_type
from redcube.storage.records import DamagedFileError
from redcube.utils.errors import RedcubeError
from redcube.utils.types import Json, PathLike

SEEN_IMAGES_FILENAME = "seen_images.safetensors"
# The fields of `ImageSet` that are stored as int64 tensors [size_count, 2].
SIZE_KEYS = ("image_sizes", "stored_sizes", "stored_sizes_without_scene")
UNKNOWN_IMAGES = ImageSet(is_complete=False)


class SeenImages(NamedTuple):
    training: ImageSet = ImageSet()
    adaptation: ImageSet = ImageSet()


@dataclass(frozen=True)
class SeenImageCounts:
    """How many evaluated images the run has seen. None replaces a 0 that cannot be proved."""

    images_seen_in_training: int | None
    """With their answers, in this run or in one that it started from."""
    images_seen_in_adaptation: int | None
    """Without answers, as the unlabeled images of `adapt` or `pretrain`."""


def record_seen_images(
    output_directory: Path,
    image_size: Size,
    *,
    start: Run | None = None,
    training_data: TrainingData | None = None,
    pool: UnlabeledImages | None = None,
    pool_split: Split | None = None,
    has_trained_detector: bool = False,
) -> None:
    """Write the record of a run into `output_directory`. Every rank may call it.

    Args:
        output_directory: The run's directory.
        image_size: The size at which the model reads images.
        start: The run that supplied the initial weights. Its record is inherited.
        training_data: The labeled data that was trained on.
        pool: The unlabeled images that were trained on.
        pool_split: The split that `pool` was read from, if any. Its scenes are hashed, so that
            they are recognized at another image size.
        has_trained_detector: Whether the run trained a detector on `training_data`.
    """
    parts = list(training_data.components.values()) if training_data else []
    datasets = [part.data for part in parts] + ([] if pool_split is None else [pool_split.data])
    training, adaptation = load_seen_images(start, datasets) if start else SeenImages()
    stored_parts = [part for part in parts if part.is_stored]
    # A stream samples from 2**40 examples. Only a detector trains on its stored sample.
    if training_data and not training_data.is_stored and has_trained_detector:
        stored_parts.append(training_data)
    training = training.union(*(_hash_training_images(part, image_size) for part in stored_parts))
    if pool is not None and pool_split is not None:
        adaptation = adaptation.union(ImageSet.from_split(pool_split, pool.rows, image_size))
    elif pool is not None:
        adaptation = adaptation.union(ImageSet.from_pixels(pool.images, pool.rows, image_size))
    tensors = {}
    for role, images in SeenImages(training, adaptation)._asdict().items():
        tensors[f"{role}/fingerprints"] = torch.from_numpy(images.fingerprints)
        for key in SIZE_KEYS:
            tensors[f"{role}/{key}"] = torch.tensor(sorted(getattr(images, key)), dtype=torch.int64)
        tensors[f"{role}/is_complete"] = torch.tensor(images.is_complete)
    save_tensors(output_directory / SEEN_IMAGES_FILENAME, tensors)


def load_seen_images(run: Run, datasets: Sequence[Dataset] = ()) -> SeenImages:
    """Read the record of `run`.

    A run from before records existed has one derived from its config, which is looked up in
    `datasets` and in the directory that the run was trained on.
    """
    if not (path := run.path / SEEN_IMAGES_FILENAME).exists():
        with suppress(RedcubeError):
            datasets = [*datasets, run.find_labeled_data()]
        return _derive_seen_images(run.config, datasets, tuple(run.manifest["image_size"]))
    with translate_read_errors(path):
        content = path.read_bytes()
    try:
        tensors = load(content)
        return SeenImages._make(_parse_image_set(tensors, role) for role in SeenImages._fields)
    except KeyError as error:
        raise DamagedFileError(path, f"it has no tensor {error}") from None
    except (SafetensorError, TypeError, ValueError) as error:
        raise DamagedFileError(path, f"it is truncated or malformed ({error})") from None


def count_seen_images(seen: SeenImages, split: Split, rows: RowIndices) -> SeenImageCounts:
    """Count the examples `rows` of `split` that are in `seen`. An unproven 0 becomes None."""
    return SeenImageCounts(*(images.count_matches(split, rows) for images in seen))


def find_split(unlabeled: PathLike | Pixels) -> Split | None:
    """Return the split that `unlabeled` names as `DATA:split`, or None for other images."""
    if isinstance(unlabeled, np.ndarray):
        return None
    path, _, name = os.fspath(unlabeled).rpartition(":")
    return Dataset(path)[name] if path and get_artifact_type(Path(path)) == "data" else None


def _parse_image_set(tensors: dict[str, torch.Tensor], role: str) -> ImageSet:
    """Read the tensors of `role`. An absent tensor of stored sizes defaults to `image_sizes`."""
    fingerprints = tensors[f"{role}/fingerprints"]
    if fingerprints.dtype != torch.int64 or fingerprints.ndim != 1:
        raise ValueError(f"{role}/fingerprints is not an int64 vector")
    sizes = {}
    for key in SIZE_KEYS:
        tensor = tensors.get(f"{role}/{key}", tensors[f"{role}/image_sizes"])
        if tensor.dtype != torch.int64 or (tensor < 1).any():
            raise ValueError(f"{role}/{key} does not consist of positive integers")
        sizes[key] = frozenset((width, height) for width, height in tensor.tolist())
    is_complete = tensors[f"{role}/is_complete"].tolist()
    if not isinstance(is_complete, bool):
        raise ValueError(f"{role}/is_complete is not a boolean")
    return ImageSet(fingerprints.numpy().copy(), is_complete=is_complete, **sizes)


def _hash_training_images(training_data: TrainingData, image_size: Size) -> ImageSet:
    return ImageSet.from_split(training_data.split, training_data.train.rows, image_size)


def _derive_seen_images(config: Json, datasets: Sequence[Dataset], image_size: Size) -> SeenImages:
    if "start" in config:  # `adapt` stored only a hash of its starting weights.
        inherited = SeenImages(UNKNOWN_IMAGES, UNKNOWN_IMAGES)
    elif config.get("init"):
        inherited = _derive_seen_images(config["init"], datasets, image_size)
    else:
        inherited = SeenImages()
    training, adaptation = inherited
    parts = [] if "pretraining" in config else config["data"].get("parts", [config["data"]])
    for part in parts:
        matching_datasets = (dataset for dataset in datasets if dataset.manifest["config"] == part)
        if data := next(matching_datasets, None):
            training = training.union(_hash_training_images(TrainingData(data), image_size))
        elif "stream" not in part or config["model"] == "nscl":
            training = replace(training, is_complete=False)
    if "unlabeled" in config and config.get("method") != "control":
        pools = _find_pools(config["unlabeled"], datasets, image_size)
        adaptation = adaptation.union(next(pools, UNKNOWN_IMAGES))
    return SeenImages(training, adaptation)


def _find_pools(
    fingerprint_config: Json, datasets: Sequence[Dataset], size: Size
) -> Iterator[ImageSet]:
    """Yield the images of every split of `datasets` that matches `fingerprint_config`."""
    for split in (split for data in datasets for split in data):
        rows = np.flatnonzero(split.has_image)
        if (
            len(rows) == fingerprint_config["images"]
            and UnlabeledImages(split.images, rows).fingerprint_config == fingerprint_config
        ):
            yield ImageSet.from_split(split, rows, size)
