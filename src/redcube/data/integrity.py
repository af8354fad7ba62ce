"""Record the sizes and digests of a data directory's files, and verify them."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError

import numpy as np
import pyarrow as pa

from redcube.storage.directories import MANIFEST_FILENAME
from redcube.storage.records import DamagedFileError
from redcube.utils.errors import RedcubeError, is_out_of_memory
from redcube.utils.threads import map_in_threads
from redcube.utils.types import Json

STORE_FILENAMES = ("examples.arrow", "images.npy", "masks.npy", "questions.arrow")
# Stored digests depend on both values.
SAMPLE_BLOCK_COUNT = 64
SAMPLE_BLOCK_BYTES = 16_384


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Raise `DamagedFileError` if the block cannot open or parse `path`.

    A failed allocation or memory mapping raises `MemoryError`, since the file may be intact.
    """
    try:
        yield
    except FileNotFoundError:
        raise DamagedFileError(path, "it does not exist") from None
    except (OSError, ValueError, TypeError, AttributeError, TokenError, pa.ArrowException) as error:
        if is_out_of_memory(error):
            raise MemoryError(f"Cannot load {path}: {error}") from error
        raise DamagedFileError(path, f"it is truncated or unreadable ({error})") from None


def map_array(path: Path) -> np.memmap:
    """Memory-map the `.npy` file `path`, read-only."""
    with translate_read_errors(path):
        return np.lib.format.open_memmap(path, "r")


def compute_sha256(path: Path) -> str:
    """Return the hexadecimal digest of the whole file `path`."""
    with translate_read_errors(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def record_files(directory: Path, split_names: Iterable[str]) -> dict[str, Json]:
    """Return the size and digests of each store file, by its path relative to `directory`."""
    paths = _list_store_files(directory, split_names)
    relative_paths = (path.relative_to(directory).as_posix() for path in paths)
    return dict(zip(relative_paths, map_in_threads(record_file, paths), strict=True))


def record_file(path: Path) -> Json:
    """Return the size and digests of `path`."""
    return _sample_file(path) | {"sha256": compute_sha256(path)}


def verify_file(path: Path, record: Json) -> None:
    """Compare `path` with its `record` from `record_files`, reading at most 1 MiB."""
    actual = _sample_file(path)
    if actual["bytes"] != record["bytes"]:
        cause = (
            f"it has {actual['bytes']:,} bytes, but {MANIFEST_FILENAME} records {record['bytes']:,}"
        )
        raise DamagedFileError(path, cause)
    _require_digest(path, actual["sample_sha256"], record["sample_sha256"])


def verify_contents(directory: Path, manifest: Json) -> None:
    """Compare every byte of the store files in `directory` with the digests in `manifest`."""
    if "files" in manifest:
        for relative_path, record in manifest["files"].items():
            path = directory / relative_path
            _require_digest(path, compute_sha256(path), record["sha256"])
    elif expected := manifest["config"].get("sha256"):
        # An import without `files` has one digest, of its files' digests.
        digests = map(compute_sha256, _list_store_files(directory, manifest["splits"]))
        if hashlib.sha256(bytes.fromhex("".join(digests))).hexdigest() != expected:
            raise RedcubeError(
                f"A file in {directory} changed after the import: the files do not match "
                f"config.sha256 in {MANIFEST_FILENAME}. Import the data again."
            )


def _list_store_files(directory: Path, split_names: Iterable[str]) -> list[Path]:
    paths = (directory / name / filename for name in split_names for filename in STORE_FILENAMES)
    return sorted(filter(Path.exists, paths))


def _sample_file(path: Path) -> Json:
    """Return the size, and a digest of evenly spaced blocks that include the first and the last."""
    digest = hashlib.sha256()
    with translate_read_errors(path), path.open("rb") as file:
        size = path.stat().st_size
        if size <= SAMPLE_BLOCK_COUNT * SAMPLE_BLOCK_BYTES:
            digest.update(file.read())
        else:
            for index in range(SAMPLE_BLOCK_COUNT):
                file.seek((size - SAMPLE_BLOCK_BYTES) * index // (SAMPLE_BLOCK_COUNT - 1))
                digest.update(file.read(SAMPLE_BLOCK_BYTES))
    return {"bytes": size, "sample_sha256": digest.hexdigest()}


def _require_digest(path: Path, actual: str, expected: str) -> None:
    if actual != expected:
        cause = (
            f"its digest differs from that in {MANIFEST_FILENAME}, so it was modified or replaced"
        )
        raise DamagedFileError(path, cause)
