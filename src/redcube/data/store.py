"""Read a data directory. Images and tables are memory-mapped, never loaded.

manifest.json             format, config, schema, held-out combinations, split sizes, file digests
<split>/images.npy        uint8 [examples, height, width, RGB]
<split>/masks.npy         uint8 [examples, height, width]: 0, or 1 + the object's index
<split>/examples.arrow    one row per example
<split>/questions.arrow   one row per question, in the order of the examples
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from redcube.data.images import Pixels, Size
from redcube.data.integrity import map_array, translate_read_errors, verify_file
from redcube.logic import Combination, Program, Scene, Schema
from redcube.storage.directories import MANIFEST_FILENAME, read_manifest
from redcube.storage.records import DamagedFileError
from redcube.utils.errors import get_registered
from redcube.utils.types import PathLike

EXAMPLE_COLUMNS = pa.schema(
    {
        "id": pa.int64(),
        "filename": pa.string(),
        "has_image": pa.bool_(),
        "has_mask": pa.bool_(),
        "scene": pa.string(),
        "questions": pa.int32(),
    }
)
QUESTION_COLUMNS = pa.schema(
    {
        "text": pa.string(),
        "answer": pa.string(),
        "program": pa.string(),
        "family": pa.int32(),
        "id": pa.int64(),
        "source_id": pa.string(),
    }
)
OBJECT_JSON_PREFIX = '{"attributes":'  # starts every object in the `scene` column


class Question(NamedTuple):
    text: str
    answer: str | None = None
    program: Program | None = None
    family: int | None = None
    id: int | None = None
    """The key by which other files refer to this question. None is stored as its row index."""
    source_id: str | None = None
    """The id in the imported file, if it is not an integer in the range of `id`."""


@dataclass(frozen=True, kw_only=True)
class Example:
    """One image and its annotations. In imported data, any optional field may be absent."""

    id: int
    filename: str
    image: Pixels | None = None
    mask: Pixels | None = None
    scene: Scene | None = None
    questions: Sequence[Question] = ()


class Split:
    """One split. Examples and questions are indexed by row; their `id`s may have gaps."""

    def __init__(self, data: "Dataset", name: str) -> None:
        self.data = data
        self.name = name
        self.path = data.path / name
        for relative_path, record in data.manifest.get("files", {}).items():
            if relative_path.startswith(f"{name}/"):
                verify_file(data.path / relative_path, record)
        self.example_table = map_table(self.path / "examples.arrow")
        self.question_table = map_question_table(self.path / "questions.arrow")
        self._validate_structure()

    def _validate_structure(self) -> None:
        """Compare the files with the manifest and each other. This needs no recorded digests."""
        examples = self.example_table
        questions = self.question_table
        sizes = self.data.manifest["splits"][self.name]

        def require_equal(filename: str, quantity: str, actual: object, expected: object) -> None:
            if actual != expected:
                cause = f"its {quantity} is {actual}, but {MANIFEST_FILENAME} implies {expected}"
                raise DamagedFileError(self.path / filename, cause)

        require_equal("examples.arrow", "column list", examples.schema.names, EXAMPLE_COLUMNS.names)
        require_equal(
            "questions.arrow", "column list", questions.schema.names, QUESTION_COLUMNS.names
        )
        require_equal("examples.arrow", "image count", self.has_image.sum(), sizes["images"])
        require_equal(
            "examples.arrow", "question count", self.question_starts[-1], sizes["questions"]
        )
        require_equal("questions.arrow", "row count", len(questions), sizes["questions"])
        width, height = self.data.image_size
        shapes: dict[str, tuple[int, ...]] = {"images.npy": (len(self), height, width, 3)}
        if pc.any(examples["has_mask"]).as_py():
            shapes["masks.npy"] = (len(self), height, width)
        for filename, shape in shapes.items():
            array = map_array(self.path / filename)
            require_equal(filename, "shape", array.shape, shape)
            require_equal(filename, "dtype", array.dtype.name, "uint8")
        is_generated = "ids" in self.data.manifest["config"]
        if is_generated and len(self):
            self._validate_generated_content()

    def _validate_generated_content(self) -> None:
        """Detect a swapped table or unwritten pixels, whose shapes are those of intact files."""
        filename = self.example_table["filename"][0].as_py()
        if any(f"_{name}_" in filename for name in self.data.split_names if name != self.name):
            raise DamagedFileError(self.path / "examples.arrow", "it is from another split")
        has_objects = OBJECT_JSON_PREFIX in (self.example_table["scene"][-1].as_py() or "")
        if has_objects and not map_array(self.path / "images.npy")[-1].any():
            raise DamagedFileError(self.path / "images.npy", "its last image is all zeros")

    def __len__(self) -> int:
        return int(self.example_table.num_rows)

    def __str__(self) -> str:
        return f"{self.data.path}:{self.name}"

    @cached_property
    def images(self) -> Pixels:
        """uint8 [examples, height, width, RGB]. A row is zero where `has_image` is false."""
        return map_array(self.path / "images.npy")

    @cached_property
    def masks(self) -> Pixels:
        """uint8 [examples, height, width]: 0 for background, or 1 + the object's index."""
        return map_array(self.path / "masks.npy")

    @cached_property
    def ids(self) -> NDArray[np.int64]:
        return self.example_table["id"].to_numpy()

    @cached_property
    def has_image(self) -> NDArray[np.bool_]:
        return self.example_table["has_image"].to_numpy()

    @cached_property
    def question_starts(self) -> NDArray[np.int64]:
        """Offsets [examples + 1]. Example i has the question rows `starts[i] : starts[i + 1]`."""
        return np.concatenate([[0], self.example_table["questions"].to_numpy().cumsum()])

    @cached_property
    def example_rows(self) -> NDArray[np.int64]:
        """The example row of every question, as [questions]."""
        return np.repeat(np.arange(len(self)), np.diff(self.question_starts))

    @cached_property
    def object_counts(self) -> NDArray[np.int32]:
        """The number of objects in every example's scene, or 0 if it has no scene."""
        return (
            pc.count_substring(self.example_table["scene"], OBJECT_JSON_PREFIX)
            .fill_null(0)
            .to_numpy()
        )

    def image(self, row: int) -> Pixels | None:
        return self.images[row] if self.has_image[row] else None

    def mask(self, row: int) -> Pixels | None:
        return self.masks[row] if self.example_table["has_mask"][row].as_py() else None

    def scene(self, row: int) -> Scene | None:
        stored = self.example_table["scene"][row].as_py()
        return Scene.from_json(stored) if stored else None

    def questions(self, row: int) -> list[Question]:
        start, stop = self.question_starts[row : row + 2]
        return [
            Question(**record | {"program": record["program"] and Program.parse(record["program"])})
            for record in self.question_table.slice(start, stop - start).to_pylist()
        ]

    def __getitem__(self, row: int) -> Example:
        return Example(
            id=self.example_table["id"][row].as_py(),
            filename=self.example_table["filename"][row].as_py(),
            image=self.image(row),
            mask=self.mask(row),
            scene=self.scene(row),
            questions=self.questions(row),
        )

    def __iter__(self) -> Iterator[Example]:
        return (self[row] for row in range(len(self)))


class Dataset:
    """A finished data directory. `Dataset(path)["train"]` is one of its splits.

    Opening verifies every file's size, shape and sampled digest. `check` verifies every byte.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.manifest = read_manifest(self.path, "data")
        self.split_names: tuple[str, ...] = tuple(self.manifest["splits"])
        self.image_size: Size = tuple(self.manifest["image_size"])
        self.held_out: tuple[Combination, ...] = tuple(self.manifest["held_out"])
        self.world: str = self.manifest["world"]
        """Selects model presets and training defaults."""
        schema = self.manifest["schema"]
        with translate_read_errors(self.path / MANIFEST_FILENAME):
            self.schema = Schema.from_json(schema) if schema else None
        for name in self.split_names:
            Split(self, name)

    def __getitem__(self, name: str) -> Split:
        get_registered(f"split of {self.path}", name, self.manifest["splits"])
        return Split(self, name)

    def __iter__(self) -> Iterator[Split]:
        return (self[name] for name in self.split_names)


def map_table(path: Path) -> pa.Table:
    """Memory-map the Arrow file `path` until the table and its slices are released."""
    with translate_read_errors(path), pa.memory_map(str(path)) as file:
        return pa.ipc.open_file(file).read_all()


def map_question_table(path: Path) -> pa.Table:
    """Memory-map a question table. Format 1 has no `source_id` column, so it is added as null."""
    table = map_table(path)
    if "source_id" in table.column_names:
        return table
    return table.append_column("source_id", pa.nulls(len(table), pa.string()))
