"""Export as Hugging Face Parquet: a row for each question, with its image beside it."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from redcube.data.clevr_format import serialize_clevr_scene
from redcube.data.formats.pixel_coords import convert_pixel_coords
from redcube.data.formats.sources import DatasetMetadata
from redcube.data.images import Pixels, encode_png
from redcube.data.integrity import compute_sha256
from redcube.data.store import Dataset, Question, Split
from redcube.utils.threads import map_in_threads
from redcube.utils.types import Json

METADATA_KEY = b"redcube"
GROUP_BYTES = 32_000_000
OTHER_BYTES_PER_ROW = 4_000  # roughly: the scene, the mask and the text

IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
COLUMNS = pa.schema(
    {
        "image": IMAGE,
        "problem": pa.string(),
        "solution": pa.string(),
        "type": pa.string(),
        "program": pa.string(),
        "scene": pa.string(),
        "family": pa.int32(),
        "question_index": pa.int64(),
        "image_index": pa.int64(),
        "image_filename": pa.string(),
        "mask": IMAGE,
    }
)


def write_parquet(data: Dataset, out: Path, advance: Callable[[int], None]) -> None:
    # `datasets` requires the same columns in every split.
    has_source_ids = any(
        split.question_table["source_id"].null_count < len(split.question_table) for split in data
    )
    schema = COLUMNS.append(pa.field("source_id", pa.string())) if has_source_ids else COLUMNS
    for split in data:
        stored = DatasetMetadata.from_dataset(data).to_json() | {"split": split.name}
        metadata = {
            METADATA_KEY: json.dumps(stored),
            b"huggingface": json.dumps(_create_features(schema)),
        }
        columns = schema.with_metadata(metadata)
        # A dictionary as large as a row group holds each image once, however many rows repeat it.
        with pq.ParquetWriter(
            out / f"{split.name}.parquet",
            columns,
            compression="zstd",
            dictionary_pagesize_limit=2 * GROUP_BYTES,
        ) as file:
            examples = map_in_threads(partial(_create_rows, split), range(len(split)))
            for group in _iterate_row_groups(examples):
                file.write_table(pa.Table.from_pylist(list(chain(*group)), columns))
                advance(len(group))
    (out / "README.md").write_text(_build_card(data, out), encoding="utf-8")


def _create_rows(split: Split, row: int) -> list[Json]:
    example = split[row]
    scene = example.scene and convert_pixel_coords(example.scene, split.data.image_size)
    shared = {
        "image": _create_image_cell(example.image),
        "mask": _create_image_cell(example.mask),
        "scene": scene and json.dumps(serialize_clevr_scene(scene)),
        "image_index": example.id,
        "image_filename": example.filename,
    }
    return [shared | _create_question_cells(question) for question in example.questions] or [shared]


def _create_image_cell(pixels: Pixels | None) -> Json | None:
    return None if pixels is None else {"bytes": encode_png(pixels), "path": None}


def _create_question_cells(question: Question) -> Json:
    return {
        "problem": question.text,
        "solution": question.answer,
        "type": question.program and question.program.question_type,
        "program": question.program and str(question.program),
        "family": question.family,
        "question_index": question.id,
        "source_id": question.source_id,
    }


def _iterate_row_groups(examples: Iterable[list[Json]]) -> Iterator[list[list[Json]]]:
    """Yield row groups of about `GROUP_BYTES` that never divide an example."""
    group = []
    size = 0
    for rows in examples:
        group.append(rows)
        image = rows[0]["image"]
        size += len(rows) * (OTHER_BYTES_PER_ROW + (len(image["bytes"]) if image else 0))
        if size >= GROUP_BYTES:
            yield group
            group = []
            size = 0
    if group:
        yield group


def _create_features(schema: pa.Schema) -> Json:
    """Return the column types in the format of `datasets`, so that it decodes the images."""
    features = {
        column.name: {"_type": "Image"}
        if column.type == IMAGE
        else {"_type": "Value", "dtype": str(column.type)}
        for column in schema
    }
    return {"info": {"features": features}}


def _build_card(data: Dataset, output_directory: Path) -> str:
    """Return a dataset card that lists the splits, since `datasets` guesses only the usual names.

    `datasets` keys its cache by the directory's name and the card's `configs`, not by the files,
    so the config holds their digest. It cannot load an empty split.
    """
    filenames = {split.name: f"{split.name}.parquet" for split in data if len(split)}
    digests = "".join(compute_sha256(output_directory / name) for name in filenames.values())
    files = [{"split": name.replace("-", "_"), "path": path} for name, path in filenames.items()]
    description = f"Content digest: {hashlib.sha256(digests.encode()).hexdigest()}"
    config = {"config_name": "default", "description": description, "data_files": files}
    configs = json.dumps([config])
    return f"---\nconfigs: {configs}\n---\n\nQuestions about images, exported by redcube.\n"
