"""Read Parquet: the files of `export`, and the rows of any other file."""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from redcube.data import fields, tables
from redcube.data.clevr_format import parse_clevr_scene, read_image_keys
from redcube.data.formats.context import ImportContext
from redcube.data.formats.parquet.writer import METADATA_KEY
from redcube.data.formats.sources import (
    DatasetMetadata,
    PendingExample,
    Source,
    SourceSplit,
    parse_question,
    parse_split_name,
)
from redcube.data.writer import SerializedExample
from redcube.logic import Program
from redcube.utils.errors import RedcubeError
from redcube.utils.types import Json

BATCH_ROWS = 64
BUFFER_BYTES = 1 << 20

LocatedRow = tuple[str, Json]
"""The location of a row for error messages, and the row."""


def read_parquet_export(context: ImportContext) -> Source | None:
    """Return the splits at `context.path`, or None if `export` did not write its Parquet files."""
    files = context.select_files(".parquet")
    origins = [_read_export_metadata(file) for file in files]
    if context.column_overrides or not (first := next(filter(None, origins), None)):
        return None
    metadata = first[1]
    splits: dict[str, list[Path]] = {}
    for file, origin in zip(files, origins, strict=True):
        if origin is None or origin[1] != metadata:
            raise RedcubeError(
                f"{files[origins.index(first)]} and {file} are not from one export. "
                "Import them one at a time."
            )
        splits.setdefault(origin[0], []).append(file)
    for path in context.select_files(*tables.SUFFIXES):
        context.report.ignore_file(path, "It is not part of the Parquet export.")
    context.report_unsupported_files()
    for name in metadata.splits if context.path.is_dir() else ():
        if name not in splits:
            context.report.ignore_file(
                context.path / f"{name}.parquet",
                f"It is missing, so the export's split {name} was not imported.",
            )
    names = [name for name in metadata.splits if name in splits]
    return Source((_read_exported_split(name, splits[name]) for name in names), lambda: metadata)


@contextmanager
def _open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, buffer_size=BUFFER_BYTES, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError, ValueError) as error:
        raise RedcubeError(f"Cannot read the Parquet file {path}: {error}") from None


def _read_export_metadata(path: Path) -> tuple[str, DatasetMetadata] | None:
    """Return the split and the metadata of a file that `export` wrote."""
    with _open_parquet(path) as file:
        stored = (file.schema_arrow.metadata or {}).get(METADATA_KEY)
    if not stored:
        return None
    with fields.locate_errors(str(path)):
        metadata = json.loads(stored)
        return parse_split_name(metadata["split"]), DatasetMetadata.from_json(metadata)


def _iterate_rows(path: Path, columns: Sequence[str] | None = None) -> Iterator[LocatedRow]:
    with _open_parquet(path) as file:
        batches = file.iter_batches(BATCH_ROWS, columns=columns, use_threads=False)
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            yield f"{path}, row {number}", row


def _read_exported_split(name: str, files: Sequence[Path]) -> SourceSplit:
    def iterate_examples(columns: Sequence[str] | None = None) -> Iterator[list[LocatedRow]]:
        rows = (row for file in files for row in _iterate_rows(file, columns))
        return (list(group) for _, group in groupby(rows, lambda row: row[1].get("image_index")))

    masks = any(row.get("mask") for file in files for _, row in _iterate_rows(file, ["mask"]))
    count = sum(1 for _ in iterate_examples(["image_index"]))
    return SourceSplit(name, count, map(_read_exported_example, iterate_examples()), masks)


def _read_exported_example(rows: list[LocatedRow]) -> PendingExample:
    location, first = rows[0]
    with fields.locate_errors(location):
        index, filename = read_image_keys(first)
        scene = first["scene"] and parse_clevr_scene(json.loads(first["scene"])).to_json()
        image, mask = (first[key] and bytes(first[key]["bytes"]) for key in ("image", "mask"))
    example = SerializedExample(id=index, filename=filename, scene=scene)
    for location, row in rows:
        with fields.locate_errors(location):
            if row["problem"] is not None:
                program = Program.parse(row["program"]) if row["program"] else None
                example.questions.append(
                    parse_question(
                        row["problem"],
                        row["solution"],
                        program,
                        row["family"],
                        row["question_index"],
                        row.get("source_id"),
                    )
                )
    return PendingExample(example, image, mask)


def read_column_names(path: Path) -> dict[str, str]:
    """Return the header of each column of `path`, by its normalized name."""
    with _open_parquet(path) as file:
        headers = file.schema_arrow.names
    names = tables.create_row(path, "header", dict.fromkeys(headers)).cells  # refuses duplicates
    return {
        name: header
        for header in headers
        if (name := tables.normalize_column_name(header)) in names
    }


def iterate_plain_rows(path: Path, columns: Collection[str]) -> Iterator[tables.Row]:
    """Stream the `columns` of `path`. A `ClassLabel` of `datasets` is replaced by its name."""
    headers = [header for name, header in read_column_names(path).items() if name in columns]
    with _open_parquet(path) as file:
        stored = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    with fields.locate_errors(str(path)):
        class_names = {
            header: dict(enumerate(feature["names"]))
            for header, feature in stored.get("info", {}).get("features", {}).items()
            if header in headers and isinstance(feature, dict) and "names" in feature
        }
    for number, (_, record) in enumerate(_iterate_rows(path, headers), 1):
        record |= {header: names.get(record[header]) for header, names in class_names.items()}
        yield tables.create_row(path, f"row {number}", record)
