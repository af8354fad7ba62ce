"""Convert data in other formats to a data directory."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from io import BytesIO
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

import numpy as np
import pyarrow as pa

from redcube.data import tables
from redcube.data.formats.clevr.reader import DEFAULT_SIZE, read_clevr
from redcube.data.formats.context import ImportContext, ImportReport
from redcube.data.formats.parquet.reader import read_parquet_export
from redcube.data.formats.pixel_coords import record_source_size
from redcube.data.formats.shapeworld.reader import read_shapeworld
from redcube.data.formats.shards import find_shards, join_shards
from redcube.data.formats.sources import EncodedImage, PendingExample, Source, SourceSplit
from redcube.data.formats.table.columns import COLUMNS_BY_ROLE
from redcube.data.formats.table.reader import read_tables
from redcube.data.images import MAX_SIDE, MIN_SIDE, Size, parse_size, read_image, read_mask, resize
from redcube.data.store import Dataset, map_table
from redcube.data.writer import SerializedExample, SplitSize, SplitWriter, finish_dataset
from redcube.storage.atomic import translate_disk_full_error
from redcube.storage.directories import get_artifact_type, lock_output_directory
from redcube.storage.staging import stage_directory
from redcube.utils.errors import RedcubeError, translate_memory_errors
from redcube.utils.logging import get_logger
from redcube.utils.progress import track_progress
from redcube.utils.threads import map_in_threads
from redcube.utils.types import PathLike

logger = get_logger(__name__)

SIDE_STEP = 8
MAX_LOGGED_FILES = 10

READERS: dict[str, Callable[[ImportContext], Source | None]] = {
    "clevr": read_clevr,
    "parquet export": read_parquet_export,
    "shapeworld": read_shapeworld,
    "table": read_tables,
}
"""Tried in order. A reader returns None for input that is not in its format."""


@dataclass(kw_only=True)
class ImportResult(ImportReport):
    data: Path
    splits: dict[str, SplitSize]
    examples_without_image: int
    questions_without_answer: int


@translate_memory_errors()
def import_data(
    path: PathLike,
    *,
    out: PathLike,
    size: str | Size | None = None,
    columns: tables.ColumnOverrides | None = None,
) -> ImportResult:
    """Import the file or directory `path` into the data directory `out`.

    `path` holds data in CLEVR's or ShapeWorld's format, or tables of images and questions.
    Images are stored at `size`. By default a redcube export and ShapeWorld keep theirs, CLEVR gets
    144x96, and others about as many pixels in the shape of the first image.
    `columns` names a table's columns by role, as in `{"answer": "gt"}`.
    """
    path = Path(path)
    out = Path(out)
    requested_size = None if size is None else parse_size(size)
    overrides = tables.parse_column_overrides(columns, COLUMNS_BY_ROLE)
    if shards := find_shards(path):
        if size is not None:
            raise RedcubeError("Shards keep the size that they were generated at: drop --size.")
        return _create_result(out, join_shards(shards, out).splits, ImportReport())
    config = {"imported_from": path, "size": requested_size}
    with stage_directory(out) as stage, lock_output_directory(stage, "data", config, resume=False):
        with TemporaryDirectory(prefix=".", dir=stage) as scratch, translate_disk_full_error(out):
            context = ImportContext(path, Path(scratch), overrides)
            source = _open_source(context)
            written, stored_size = _write_splits(source, stage, requested_size)
        if not stored_size or not written:
            raise RedcubeError(f"{path} holds no examples.")
        metadata = source.get_metadata()
        finish_dataset(
            stage,
            written,
            image_size=stored_size,
            schema=metadata.schema,
            held_out=metadata.held_out,
            world=metadata.world,
            config=config | {"sha256": _compute_digest(stage)},
        )
    return _create_result(out, written, context.report)


def _create_result(out: Path, splits: dict[str, SplitSize], report: ImportReport) -> ImportResult:
    data = Dataset(out)
    result = ImportResult(
        **vars(report),
        data=out,
        splits=splits,
        examples_without_image=sum(len(split) - splits[split.name].images for split in data),
        questions_without_answer=sum(split.question_table["answer"].null_count for split in data),
    )
    if report.unsupported_programs:
        logger.warning(
            f"{report.unsupported_programs:,} questions were kept without their programs."
        )
    for file in report.ignored_files[:MAX_LOGGED_FILES]:
        logger.warning(f"Ignored {file.ignored_file}: {file.reason}")
    for usage in report.columns if result.questions_without_answer else ():
        if "answer" not in usage.used_columns and usage.ignored_columns:
            names = ", ".join(usage.ignored_columns)
            logger.warning(
                f"If one of the columns {names} holds the answers, pass --columns answer=NAME."
            )
    return result


def _write_splits(
    source: Source, directory: Path, size: Size | None
) -> tuple[dict[str, SplitSize], Size | None]:
    size = size or source.get_metadata().image_size
    written: dict[str, SplitSize] = {}
    for split in source.splits:
        if duplicate := next(
            (name for name in written if name.lower() == split.name.lower()), None
        ):
            raise RedcubeError(
                f"The splits {duplicate} and {split.name} differ only in letter case."
            )
        if not size:
            split, size = _infer_image_size(split)
        written[split.name] = _write_split(split, directory / split.name, size)
        del split  # or it stays in memory while the next one is read
    return written, size


def _compute_digest(directory: Path) -> str:
    """Return a digest of the split files. Runs identify data by config, and paths are reused."""
    digest = hashlib.sha256()
    for path in sorted(directory.glob("*/*")):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _open_source(context: ImportContext) -> Source:
    path = context.path
    if not path.exists():
        raise RedcubeError(f"There is nothing at {path}.")
    if artifact_type := get_artifact_type(path):
        raise RedcubeError(f"{path} is already a redcube {artifact_type} directory.")
    for read_source in READERS.values():
        if source := read_source(context):
            return source
    raise RedcubeError(
        f"Cannot tell what {path} is. Give a directory with CLEVR's question or scene files, "
        "a ShapeWorld directory or archive (with agreement.txt), or tables of image, question and "
        "answer in Parquet, CSV, TSV, xlsx, JSON or JSON Lines."
    )


def _infer_image_size(split: SourceSplit) -> tuple[SourceSplit, Size]:
    """Return an unconsumed `split`, and the default area at its first image's aspect ratio."""
    examples = iter(split.examples)
    consumed = []
    for first in examples:
        consumed.append(first)
        if first.image is not None:
            break
    else:
        raise RedcubeError(f"The split {split.name} has no image to take a size from. Pass --size.")
    height, width, _ = read_image(_open_encoded(first.image), name=first.example.filename).shape
    scale = math.sqrt(math.prod(DEFAULT_SIZE) / (width * height))

    def scale_side(side: int) -> int:
        return min(max(round(side * scale / SIDE_STEP) * SIDE_STEP, MIN_SIDE), MAX_SIDE)

    return replace(split, examples=chain(consumed, examples)), (
        scale_side(width),
        scale_side(height),
    )


def _write_split(split: SourceSplit, directory: Path, size: Size) -> SplitSize:
    writer = SplitWriter(directory, split.count, size, split.masks)
    examples = map_in_threads(partial(_decode_example, size), split.examples)
    with track_progress(f"Importing {split.name}", split.count) as advance:
        for rows in writer.allocate_parts():
            writer.write_serialized(rows, list(islice(examples, len(rows))))
            advance(len(rows))
    written = writer.finish_split()
    _require_distinct(map_table(directory / "examples.arrow"), "image_index", split.name)
    questions = map_table(directory / "questions.arrow")
    _require_distinct(questions, "question_index", split.name)
    if missing := split.count - written.images:
        logger.warning(f"{split.name}: {missing:,} of {split.count:,} examples have no image.")
    if missing := questions["answer"].null_count:
        logger.warning(
            f"{split.name}: {missing:,} of {written.questions:,} questions have no answer."
        )
    return written


def _decode_example(size: Size, pending: PendingExample) -> SerializedExample:
    example = pending.example
    image = pending.image
    mask = pending.mask
    name = "" if isinstance(image, Path) else example.filename
    pixels = None if image is None else read_image(_open_encoded(image), name=name)
    file_size = None if pixels is None else (pixels.shape[1], pixels.shape[0])
    return replace(
        example,
        image=None if pixels is None else resize(pixels, size),
        scene=example.scene and record_source_size(example.scene, file_size, size),
        mask=None if mask is None else read_mask(_open_encoded(mask), size, name),
    )


def _open_encoded(encoded: EncodedImage) -> Path | IO[bytes]:
    return encoded if isinstance(encoded, Path) else BytesIO(encoded)


def _require_distinct(table: pa.Table, name: str, split: str) -> None:
    ids, counts = np.unique(table["id"].to_numpy(), return_counts=True)
    if len(ids) < len(table):
        raise RedcubeError(f"In the split {split}, the {name} {ids[counts > 1][0]} is used twice.")
