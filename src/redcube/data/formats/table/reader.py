"""Import tables of image, question and answer. All file types use this reader."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from redcube.data import fields
from redcube.data.clevr_format import read_optional_program
from redcube.data.formats.context import ColumnUsage, ImportContext
from redcube.data.formats.sources import (
    PendingExample,
    Source,
    SourceSplit,
    assign_question_ids,
    parse_integer_id,
    parse_question,
    sort_split_names,
)
from redcube.data.formats.splits import SHARD_NAME
from redcube.data.formats.table.cells import read_options, read_turns
from redcube.data.formats.table.columns import ROW_ID_COLUMNS
from redcube.data.formats.table.files import (
    TableFile,
    assign_card_splits,
    assign_separate_splits,
    open_tables,
)
from redcube.data.formats.table.images import BASE64_IMAGE, ImageReference, ImageResolver
from redcube.data.formats.table.options import create_answer_decoder
from redcube.data.formats.table.row_splits import SplitColumn, find_image_splits, find_split_column
from redcube.data.writer import SerializedExample
from redcube.utils.errors import RedcubeError
from redcube.utils.types import Json


@dataclass(slots=True)
class _Record:
    """One question of a table."""

    image: ImageReference
    image_id: Any
    question: Json
    question_ids: dict[str, Any]
    """The value in each column that may hold the question's id."""
    file: TableFile


def read_tables(context: ImportContext) -> Source | None:
    """Return the splits of the tables at `context.path`, or None if there is no table."""
    files = open_tables(context)
    return Source(_Reader(context, files).read_splits()) if files else None


class _Reader:
    def __init__(self, context: ImportContext, files: list[TableFile]) -> None:
        self.context = context
        self.files = [file for file in files if not file.is_annotation_file]
        assign_card_splits(self.files, context)
        self.split_columns: dict[TableFile, SplitColumn] = {}
        for file in self.files:
            if column := find_split_column(file, self.files, context):
                self.split_columns[file] = column
                file.roles["split"] = column.name
            else:
                file.roles.pop("split", None)
        assign_separate_splits(self.files, context)
        splits = {split for file in self.files for split in (file.split, file.separate_split)}
        self.images = ImageResolver(context, set(filter(None, splits)))
        self.annotations = {
            (file.split, str(row.cells.get(file.roles["id"]))): row.cells.get(file.roles["answer"])
            for file in files
            if file.is_annotation_file
            for row in file.iterate_rows(file.roles.values())
        }

    def read_splits(self) -> Iterator[SourceSplit]:
        records = self._group_records()
        self.context.report.ignored_annotations = len(self.annotations)
        if not any(record.image.location for group in records.values() for record in group):
            raise RedcubeError(f"No image of {self.files[0].path} is below {self.context.root}.")
        for name in sort_split_names(records):
            with fields.locate_errors(f"{self.context.path}, split {name}"):
                self._assign_ids(records[name])
            yield self._create_split(name, records.pop(name))
        for file in self.files:
            ignored = [name for name in file.columns if name not in file.roles.values()]
            if (usage := ColumnUsage(file.roles, ignored)) not in self.context.report.columns:
                self.context.report.columns.append(usage)

    def _group_records(self) -> dict[str, list[_Record]]:
        """Return the records of all files, by split."""
        pairs = [pair for file in self.files for pair in self._read_file(file)]
        if self._has_default_split_column(pairs):
            pairs = [(None, record) for _, record in pairs]
        images = {record.image for split, record in pairs if not split}
        image_splits = find_image_splits(images, self.context)
        records: dict[str, list[_Record]] = defaultdict(list)
        for split, record in pairs:
            records[split or image_splits[record.image]].append(record)
        # A Hugging Face repository such as `clevr_val` names its only split `train` by default.
        is_default = all(
            not file.split or (self.context.path.is_dir() and SHARD_NAME.fullmatch(file.path.stem))
            for file in self.files
        )
        if list(records) == ["train"] and is_default and self.context.enclosing_split:
            return {self.context.enclosing_split: records["train"]}
        return records

    def _has_default_split_column(self, pairs: list[tuple[str | None, _Record]]) -> bool:
        """Return whether a column marks every row `train` although the images show more splits."""
        if "split" in self.context.column_overrides or any(
            split != "train" or record.file.split for split, record in pairs
        ):
            return False
        splits = find_image_splits({record.image for _, record in pairs}, self.context)
        return len(set(splits.values())) > 1

    def _list_id_columns(self, file: TableFile) -> list[str]:
        """Return the columns that may hold the question ids of `file`, the preferred one first."""
        if self._has_required_ids(file):
            return [file.roles["id"]]
        used = {name for role, name in file.roles.items() if role != "id"}
        return [name for name in ROW_ID_COLUMNS if name in file.columns and name not in used]

    def _has_required_ids(self, file: TableFile) -> bool:
        """Return False for a column such as `id`, which may number images or restart per file."""
        is_overridden = "id" in self.context.column_overrides
        return "id" in file.roles and (is_overridden or file.roles["id"] not in ROW_ID_COLUMNS)

    def _assign_ids(self, records: list[_Record]) -> None:
        """Assign the ids of one split's `records` from the first column whose values are unique."""
        questions = [record.question for record in records]
        files = {record.file for record in records}
        optional_files = [file for file in files if not self._has_required_ids(file)]
        for column in ROW_ID_COLUMNS:
            names = {file: column if file in optional_files else file.roles["id"] for file in files}
            ids = [record.question_ids.get(names[record.file]) for record in records]
            is_unique = None not in ids and len(set(map(str, ids))) == len(ids)
            if is_unique or not any(map(self._list_id_columns, optional_files)):
                assign_question_ids(questions, ids)
                for file in optional_files if is_unique else ():
                    file.roles["id"] = column
                return
        assign_question_ids(questions, None)
        for file in files:
            file.roles.pop("id", None)

    def _read_file(self, file: TableFile) -> Iterator[tuple[str | None, _Record]]:
        """Yield each question of `file` with its split, or with None if its image must decide."""
        decode_answer = create_answer_decoder(file, "answer" in self.context.column_overrides)
        roles = file.roles
        id_columns = self._list_id_columns(file)
        split_column = self.split_columns.get(file)
        split = file.separate_split or file.split
        shared_images = _read_shared_images(file)
        for row in file.iterate_rows([*roles.values(), *id_columns]):
            cells = {role: row.cells.get(name) for role, name in roles.items()}
            with fields.locate_errors(f"{file.path}, {row.line}"):
                split = split_column.read_split(row.cells) if split_column else split
                if isinstance(cells.get("image"), str | int):
                    cells["image"] = shared_images.get(str(cells["image"]), cells["image"])
                image = self._resolve_image(cells, file.path.parent, split)
                options = read_options(row.cells, roles) or {}
                if "answer" in cells:
                    cells["answer"] = decode_answer(cells["answer"], bool(options))
                else:
                    key = (file.split, str(cells.get("id")))
                    key = key if key in self.annotations else (None, key[1])
                    cells["answer"] = self.annotations.pop(key, None)
                questions = self._create_questions(cells, options)
            for number, question in enumerate(questions, 1):
                ids = {
                    name: f"{value}#{number}" if len(questions) > 1 else value
                    for name in id_columns
                    if (value := row.cells.get(name)) is not None
                }
                yield split, _Record(image, cells.get("image_id"), question, ids, file)

    def _resolve_image(self, cells: Json, directory: Path, split: str | None) -> ImageReference:
        if "image" not in cells:
            return self.images.resolve_id(cells["image_id"], split)
        if cells["image"] is None and isinstance(cells["question"], list):
            return ImageReference(None, None)  # LLaVA's mixtures include text-only conversations
        return self.images.resolve_cell(cells["image"], directory, split)

    def _create_questions(self, cells: Json, options: dict[str, str]) -> list[Json]:
        turns = read_turns(cells["question"], cells["answer"])
        program = read_optional_program(cells.get("program"), self.context.report)
        lines = [f"{letter}. {option}" for letter, option in options.items()]
        source_id = cells.get("source_id")
        questions = []
        for text, answer in turns:
            if not all(line in fields.parse_text("question", text) for line in lines):
                text = "\n".join([text, *lines])
            questions.append(parse_question(text, answer, program, source_id=source_id))
        return questions

    def _create_split(self, name: str, records: list[_Record]) -> SourceSplit:
        groups: dict[tuple[Any, ...], list[_Record]] = defaultdict(list)
        for record in records:
            location, filename = record.image
            key = location if isinstance(location, Path) else (location, filename)
            groups[key, str(record.image_id)].append(record)
        ids = [parse_integer_id(group[0].image_id) for group in groups.values()]
        has_ids = None not in ids and len(set(ids)) == len(ids)

        def create_examples() -> Iterator[PendingExample]:
            for index, (image_id, group) in enumerate(zip(ids, groups.values(), strict=True)):
                location, filename = group[0].image
                example = SerializedExample(
                    id=image_id if has_ids and image_id is not None else index,
                    filename=filename or f"{name}_{index:06d}.png",
                    questions=[record.question for record in group],
                )
                yield PendingExample(example, self.images.load(location))

        return SourceSplit(name, len(groups), create_examples())


def _read_shared_images(file: TableFile) -> dict[str, str]:
    """Return the base64 images by `index`, which VLMEvalKit puts in other rows' image cells."""
    if "index" not in file.columns or "image" not in file.roles:
        return {}
    rows = file.iterate_rows(["index", file.roles["image"]])
    return {
        str(row.cells.get("index")): cell
        for row in rows
        if isinstance(cell := row.cells.get(file.roles["image"]), str)
        and BASE64_IMAGE.fullmatch(cell.strip("[]'\""))
    }
