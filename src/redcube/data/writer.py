"""Write a data directory in parts, so that memory use is constant and a killed job can resume.

Lock the directory with `lock_output_directory`. For every split, call `allocate_parts`,
`write_part` (in any order, from any process) and `finish_split`. Then call `finish_dataset`.
"""

import shutil
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from redcube.data.images import Pixels, Size
from redcube.data.integrity import map_array, record_files
from redcube.data.store import (
    EXAMPLE_COLUMNS,
    QUESTION_COLUMNS,
    Example,
    Question,
    map_question_table,
    map_table,
)
from redcube.logic import Combination, Schema
from redcube.storage.atomic import translate_disk_full_error, write_atomically
from redcube.storage.directories import mark_finished
from redcube.storage.records import DamagedFileError
from redcube.utils.types import Json
from redcube.worlds.spec import GENERIC_WORLD

MAX_EXAMPLES_PER_PART = 250
MAX_PIXELS_PER_PART = 40_000_000


@dataclass(frozen=True)
class SplitSize:
    images: int
    questions: int


@dataclass(frozen=True)
class DataSummary:
    data: Path
    splits: dict[str, SplitSize]


@dataclass(kw_only=True)
class SerializedExample:
    """An example whose scene and programs are text, as stored, which takes far less memory."""

    id: int
    filename: str
    image: Pixels | None = None
    mask: Pixels | None = None
    scene: str | None = None
    questions: list[Json] = field(default_factory=list)


def serialize_example(example: Example) -> SerializedExample:
    """Convert the scene and the programs of `example` to their stored text."""
    return SerializedExample(
        id=example.id,
        filename=example.filename,
        image=example.image,
        mask=example.mask,
        scene=example.scene.to_json() if example.scene else None,
        questions=[serialize_question(question) for question in example.questions],
    )


def serialize_question(question: Question) -> Json:
    """Convert `question` to a row of the question table."""
    return question._asdict() | {"program": question.program and str(question.program)}


@dataclass(frozen=True)
class SplitWriter:
    """Writes one split to the directory `path`."""

    path: Path
    example_count: int
    image_size: Size
    has_masks: bool

    def get_part_ranges(self) -> list[range]:
        """Return the example rows of every part."""
        part_size = max(
            1,
            min(
                MAX_EXAMPLES_PER_PART,
                MAX_PIXELS_PER_PART // (self.image_size[0] * self.image_size[1]),
            ),
        )
        rows = range(self.example_count)
        return [rows[start : start + part_size] for start in rows[::part_size]]

    def allocate_parts(self) -> list[range]:
        """Allocate the arrays, and return the parts that are missing or damaged."""
        for name, shape in self._get_array_shapes().items():
            self._allocate_array(name, shape)
        return [rows for rows in self.get_part_ranges() if not self._is_part_intact(rows)]

    def write_part(self, rows: range, examples: Sequence[Example]) -> None:
        """Write `examples` to `rows`, which is one of `get_part_ranges()`."""
        self.write_serialized(rows, [serialize_example(example) for example in examples])

    def write_serialized(self, rows: range, examples: Sequence[SerializedExample]) -> None:
        """Like `write_part`, for `examples` that are already serialized."""
        self._write_array_rows("images.npy", rows, [example.image for example in examples])
        if self.has_masks:
            self._write_array_rows("masks.npy", rows, [example.mask for example in examples])
        questions = [question for example in examples for question in example.questions]
        example_records = [
            {
                "id": example.id,
                "filename": example.filename,
                "has_image": example.image is not None,
                "has_mask": self.has_masks and example.mask is not None,
                "scene": example.scene,
                "questions": len(example.questions),
            }
            for example in examples
        ]
        question_table = pa.Table.from_pylist(questions, QUESTION_COLUMNS)
        _write_tables(
            self._get_table_path("questions", rows), QUESTION_COLUMNS, iter([question_table])
        )
        # The examples table is written last, with a checksum of everything else in the part.
        columns = EXAMPLE_COLUMNS.with_metadata(self._compute_part_checksum(rows))
        example_table = pa.Table.from_pylist(example_records, columns)
        _write_tables(self._get_table_path("examples", rows), columns, iter([example_table]))

    def finish_split(self) -> SplitSize:
        """Merge the parts' tables, and delete the parts."""
        size = self.merge_parts()
        self.delete_parts()
        return size

    def merge_parts(self) -> SplitSize:
        """Write the split's tables. The parts remain, so the job is still resumable."""
        _write_tables(
            self._get_table_path("questions"), QUESTION_COLUMNS, self._iterate_questions_with_ids()
        )
        examples = (
            map_table(self._get_table_path("examples", rows)) for rows in self.get_part_ranges()
        )
        _write_tables(self._get_table_path("examples"), EXAMPLE_COLUMNS, examples)
        table = map_table(self._get_table_path("examples"))
        return SplitSize(*(pc.sum(table[name]).as_py() or 0 for name in ("has_image", "questions")))

    def delete_parts(self) -> None:
        shutil.rmtree(self.path / "parts", ignore_errors=True)

    def _get_array_shapes(self) -> dict[str, tuple[int, ...]]:
        width, height = self.image_size
        shape = (self.example_count, height, width)
        return {"images.npy": (*shape, 3)} | ({"masks.npy": shape} if self.has_masks else {})

    def _compute_part_checksum(self, rows: range) -> dict[bytes, bytes]:
        """Return the CRC-32 of a part's stored questions and pixels, as Arrow metadata."""
        checksum = zlib.crc32(self._get_table_path("questions", rows).read_bytes())
        for name in self._get_array_shapes():
            checksum = zlib.crc32(
                map_array(self.path / name)[rows.start : rows.stop].data, checksum
            )
        return {b"crc32": str(checksum).encode()}

    def _is_part_intact(self, rows: range) -> bool:
        try:
            stored = map_table(self._get_table_path("examples", rows)).schema.metadata
            return stored == self._compute_part_checksum(rows)
        except (DamagedFileError, FileNotFoundError):
            return False

    def _iterate_questions_with_ids(self) -> Iterator[pa.Table]:
        first_row = 0
        for rows in self.get_part_ranges():
            table = map_question_table(self._get_table_path("questions", rows))
            ids = pc.coalesce(table["id"], pa.array(np.arange(first_row, first_row + len(table))))
            yield table.set_column(QUESTION_COLUMNS.get_field_index("id"), "id", ids)
            first_row += len(table)

    def _get_table_path(self, name: str, rows: range | None = None) -> Path:
        return self.path / (f"{name}.arrow" if rows is None else f"parts/{name}-{rows.start}.arrow")

    def _allocate_array(self, name: str, shape: tuple[int, ...]) -> None:
        with suppress(DamagedFileError):
            if map_array(self.path / name).shape == shape:
                return
        with write_atomically(self.path / name) as temporary_path:
            np.lib.format.open_memmap(temporary_path, "w+", np.uint8, shape)

    def _write_array_rows(self, name: str, rows: range, arrays: Sequence[Pixels | None]) -> None:
        # Use file writes: writing through the memory map raises SIGBUS on a full disk.
        stored = map_array(self.path / name)
        with translate_disk_full_error(self.path / name), (self.path / name).open("rb+") as file:
            for row, array in zip(rows, arrays, strict=True):
                if array is not None:
                    assert array.shape == stored.shape[1:] and array.dtype == np.uint8
                    file.seek(stored.offset + row * array.size)
                    file.write(array.tobytes())


def _write_tables(path: Path, columns: pa.Schema, tables: Iterator[pa.Table]) -> None:
    with (
        write_atomically(path) as temporary_path,
        pa.OSFile(str(temporary_path), "wb") as sink,
        pa.ipc.new_file(sink, columns) as file,
    ):
        for table in tables:
            file.write_table(table)


def finish_dataset(
    directory: Path,
    splits: Mapping[str, SplitSize],
    *,
    image_size: Size,
    schema: Schema | None,
    held_out: Sequence[Combination] = (),
    world: str = GENERIC_WORLD,
    **metadata: object,
) -> DataSummary:
    """Record the file digests in the manifest, and mark the dataset as finished.

    Args:
        directory: The data directory, locked by the caller.
        splits: The size of every split, by name.
        image_size: The (width, height) of the stored images.
        schema: The attributes and relations of the scenes, if known.
        held_out: The attribute combinations that are absent from condition A.
        world: The name of the data's world.
        **metadata: Further manifest entries.
    """
    mark_finished(
        directory,
        splits={
            name: {"images": size.images, "questions": size.questions}
            for name, size in splits.items()
        },
        image_size=image_size,
        schema=schema and schema.to_json(),
        held_out=held_out,
        world=world,
        files=record_files(directory, splits),
        **metadata,
    )
    return DataSummary(directory, dict(splits))
