"""Import data in CLEVR's JSON: the release, its derivatives, and the output of `export`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from redcube.data import fields, tables
from redcube.data.clevr_format import (
    format_release_filename,
    read_entries,
    read_image_keys,
    read_optional_program,
    read_scene_example,
)
from redcube.data.formats.clevr.layout import (
    METADATA_FILE,
    Layout,
    ListFile,
    SplitFiles,
    find_layout,
)
from redcube.data.formats.context import ColumnUsage, ImportContext
from redcube.data.formats.image_index import parse_image_number
from redcube.data.formats.sources import (
    ANSWER_COLUMNS,
    DatasetMetadata,
    PendingExample,
    Source,
    SourceSplit,
    assign_question_ids,
    parse_family,
    parse_question,
    sort_split_names,
)
from redcube.data.formats.splits import find_name_split
from redcube.data.images import parse_size, read_image
from redcube.data.store import Example
from redcube.data.writer import SerializedExample
from redcube.logic import Program, Schema
from redcube.storage.directories import read_json
from redcube.utils.errors import RedcubeError
from redcube.utils.logging import get_logger
from redcube.utils.types import Json
from redcube.worlds.clevr.families import release_index
from redcube.worlds.clevr.schema import SCHEMA
from redcube.worlds.clevr.task import COGENT
from redcube.worlds.shapeworld import schema as shapeworld

logger = get_logger(__name__)

__all__ = ["DEFAULT_SIZE", "LIST_FILES_KEY", "METADATA_FILE", "read_clevr"]

T = TypeVar("T")

LIST_FILES_KEY = "list_files"
"""The key of `METADATA_FILE` that lists the exported JSON files."""
DEFAULT_SIZE = (144, 96)
COGENT_SPLITS = {"trainA", "valA", "valB", "testA", "testB"}
STANDARD_KEYS = frozenset(
    (
        *("split", "image", "image_index", "image_filename", "question_family_index"),
        *("template_filename", "source_id", "id"),
    )
)
"""The keys of a question that are read without a role in `ColumnUsage`."""


def read_clevr(context: ImportContext) -> Source | None:
    """Return the splits at `context.path`, or None if it is not in CLEVR's format."""
    if not (layout := find_layout(context)):
        return None
    reader = _Reader(layout)
    return Source(reader.read_splits(), reader.get_metadata)


class _Reader:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.report = layout.context.report
        self.groups = layout.group_by_split()
        self.annotated_splits = {group.source_split for group in self.groups.values()}
        self.attribute_values = {
            name: dict.fromkeys(values) for name, values in SCHEMA.attributes.items()
        }
        self.missing_attributes: set[str] = set()
        self.used_files: set[Path] = set()
        self.roles_by_keys: dict[tuple[str, ...], dict[str, str]] = {}
        self.images_by_split: dict[str | None, list[Path]] = {}
        for path, split in layout.images.splits.items():
            self.images_by_split.setdefault(split, []).append(path)
        self.metadata = self._read_metadata()

    def _read_metadata(self) -> DatasetMetadata:
        if self.layout.is_export:
            stored = read_json(self.layout.root / METADATA_FILE)
            with fields.locate_errors(str(self.layout.root / METADATA_FILE)):
                return DatasetMetadata.from_json(stored)
        if self.layout.is_shapeworld:
            height, width, _ = read_image(next(iter(self.layout.images.splits))).shape
            size = parse_size((width, height))
            return DatasetMetadata(
                image_size=size, schema=shapeworld.SCHEMA, world=shapeworld.WORLD
            )
        return DatasetMetadata(image_size=DEFAULT_SIZE, world="clevr")

    def get_metadata(self) -> DatasetMetadata:
        if self.layout.is_export or self.layout.is_shapeworld:
            return self.metadata
        attributes = {name: tuple(values) for name, values in self.attribute_values.items()}
        is_cogent = COGENT_SPLITS & {*self.annotated_splits, *self.images_by_split}
        schema = Schema(attributes, SCHEMA.axes)
        return replace(self.metadata, schema=schema, held_out=COGENT if is_cogent else ())

    def read_splits(self) -> Iterator[SourceSplit]:
        context = self.layout.context
        has_own_images = self.layout.root == context.path
        image_splits = filter(None, self.images_by_split if has_own_images else ())
        for name in self.metadata.splits or sort_split_names({*self.groups, *image_splits}):
            split = self._read_split(name, self.groups.get(name, SplitFiles(name)))
            if split.count or self.layout.is_export:
                yield split
            del split  # so that only one split is in memory
        if has_own_images:
            self.report.ignored_images = len(self.layout.images.splits.keys() - self.used_files)
        self._report_unused_files()
        if self.layout.is_export:
            self._report_missing_files()

    def _report_unused_files(self) -> None:
        context = self.layout.context
        self.used_files.add(context.root / METADATA_FILE)
        self.used_files.update(file.ignored_file for file in self.report.ignored_files)
        list_paths = {file.path for file in self.layout.files}
        for path in context.select_files(*tables.SUFFIXES, ".parquet"):
            if path in self.used_files:
                continue
            if path in list_paths:
                reason = "Its scenes repeat another file's, or belong to no imported question."
            else:
                reason = (
                    "It is not a JSON list of scenes, or of questions with an image_index. "
                    "If it is a table of questions, import it separately."
                )
            self.report.ignore_file(path, reason)
        context.report_unsupported_files()

    def _report_missing_files(self) -> None:
        """Report the export's missing list files. Without a stored list, expect all questions."""
        root = self.layout.root
        default = [f"questions/CLEVR_{name}_questions.json" for name in self.metadata.splits]
        with fields.locate_errors(str(root / METADATA_FILE)):
            for name in read_json(root / METADATA_FILE).get(LIST_FILES_KEY, default):
                if not (root / name).exists():
                    self.report.ignore_file(root / name, "It is missing from the export.")

    def _read_entries(
        self, files: list[ListFile], split: str, convert: Callable[[Json], T]
    ) -> Iterator[tuple[Path, T]]:
        """Yield the converted entries of `files` that belong to `split`, each with its file."""

        def convert_selected(file: ListFile, entry: Json) -> T | None:
            return convert(entry) if self.layout.find_entry_split(file, entry) == split else None

        for file in files:
            for item in read_entries(file.path, file.list_key, partial(convert_selected, file)):
                if item is not None:
                    yield file.path, item

    def _read_split(self, name: str, group: SplitFiles) -> SourceSplit:
        """Join the questions, scenes and images of `group` on `image_index`."""
        if not group.questions and group.questions_only:
            return SourceSplit(name, 0, ())
        logger.info(f"Reading the split {name}")
        split = group.source_split
        examples = _Examples(name)
        questions = []
        for path, item in self._read_entries(group.questions, split, self._read_question):
            index, filename, question = item
            examples.get_or_create(index, filename).questions.append(question)
            questions.append(question)
            self.used_files.add(path)
        self._add_scenes(examples, group)
        if not self.layout.is_export:
            self._assign_ids(questions, name)
            self._remove_uncovered_programs(examples)

        own_names = {}
        for path, (index, filename, own_name) in self._read_entries(
            group.examples, split, _read_example_name
        ):
            own_names[examples.get_or_create(index, filename).id] = own_name
            self.used_files.add(path)
        # Entries that declare another split than their file's path may use the path's images.
        path_splits = {file.split for file in group.questions if file.split} - {split}
        images = {
            index: self._find_image(example, split, path_splits)
            for index, example in examples.items()
        }
        self.used_files.update(filter(None, images.values()))
        if not group.questions_only:
            for path in self.images_by_split.get(split, ()):
                number = parse_image_number(path.name)
                if path not in self.used_files and number is not None and number not in examples:
                    examples.get_or_create(number, path.name)
                    images[number] = path
                    self.used_files.add(path)

        masks = {path.name: path for path in (self.layout.root / "masks" / name).glob("[!.]*")}
        pending = []
        for index in [*own_names, *sorted(examples.keys() - own_names.keys())]:
            filename = examples[index].filename
            packed = replace(examples[index], filename=own_names.get(index, filename))
            pending.append(PendingExample(packed, images[index], masks.get(filename)))
        return SourceSplit(name, len(pending), pending, masks=bool(masks))

    def _find_image(
        self, example: SerializedExample, split: str, path_splits: set[str]
    ) -> Path | None:
        """Return the image of `example`, and set its `filename` if the entries gave none."""
        images = self.layout.images
        if not example.filename:
            image = images.find_by_id(str(example.id), split)
            if image and images.splits[image] in (split, None):
                example.filename = image.name
                return image
            example.filename = format_release_filename(split, example.id)
        if self.layout.is_export:
            path = self.layout.root / "images" / split / example.filename
            return path if path in images.splits else None
        return images.find_by_name(example.filename, split, self.annotated_splits - path_splits)

    def _add_scenes(self, examples: "_Examples", group: SplitFiles) -> None:
        split = group.source_split
        convert = partial(read_scene_example, report=self.report)
        scene_paths: dict[int, Path] = {}

        def add_scene(path: Path, item: Example) -> None:
            example = examples.get_or_create(item.id, item.filename)
            if scene_paths.get(item.id) == path:
                raise RedcubeError(f"{path} has two scenes with image_index {item.id}.")
            if scene_paths.setdefault(item.id, path) == path:
                self.used_files.add(path)
                example.scene = item.scene.to_json() if item.scene else None
                if item.scene and item.scene.objects:
                    self.missing_attributes |= {*SCHEMA.attributes} - {
                        *item.scene.objects[0].attributes
                    }
                for attribute, value in item.scene.masks_by_attribute_value if item.scene else ():
                    self.attribute_values.setdefault(attribute, {}).setdefault(value)

        for path, item in self._read_entries(group.scenes, split, convert):
            if item.id in examples or not group.questions_only:
                add_scene(path, item)
        # CLOSURE's test questions are about the images of CLEVR's val split.
        filenames = {example.filename for example in examples.values() if not example.scene} - {""}
        splits = {None, *map(find_name_split, filenames), *(file.split for file in group.questions)}

        def convert_missing(entry: Json) -> Example | None:
            return convert(entry) if entry.get("image_filename") in filenames else None

        for file in self.layout.files if filenames else ():
            if (
                file.list_key == "scenes"
                and file.split in splits
                and (file.is_mixed or file.split != split)
            ):
                for scene in read_entries(file.path, file.list_key, convert_missing):
                    if scene and scene.id in examples and scene.id not in scene_paths:
                        add_scene(file.path, scene)

    def _resolve_roles(self, entry: Json) -> dict[str, str]:
        """Return the key of each role in a question `entry`, and report the unused keys."""
        keys = tuple(entry)
        if keys not in self.roles_by_keys:
            keys_by_name = {tables.normalize_column_name(key): key for key in keys}
            overrides = self.layout.context.column_overrides
            names = {
                "question": "question",
                "answer": tables.find_column(("answer", *ANSWER_COLUMNS), keys_by_name),
                "id": tables.find_column(tables.QUESTION_ID, keys_by_name),
                "program": "program",
            } | overrides
            names = {role: name for role, name in names.items() if name in keys_by_name}
            ignored = [
                name for name in keys_by_name if name not in {*STANDARD_KEYS, *names.values()}
            ]
            usage = ColumnUsage(names, ignored)
            if (ignored or overrides) and usage not in self.report.columns:
                self.report.columns.append(usage)
            self.roles_by_keys[keys] = {role: keys_by_name[name] for role, name in names.items()}
        return self.roles_by_keys[keys]

    def _read_question(self, entry: Json) -> tuple[int, str, Json]:
        family = entry.get("question_family_index")
        try:
            if family is not None and "template_filename" in entry:
                family = release_index(entry["template_filename"], family)
            family = parse_family(family)
        except (RedcubeError, TypeError):
            family = None
            self.report.invalid_metadata += 1
        cells = {role: entry[key] for role, key in self._resolve_roles(entry).items()}
        question = parse_question(
            cells["question"],
            cells.get("answer"),
            read_optional_program(cells.get("program"), self.report),
            None if self.layout.is_shapeworld else family,
            source_id=entry.get("source_id"),
        )
        question["id"] = cells.get("id")
        if self.layout.is_export:
            question["id"] = fields.parse_index("question_index", question["id"])
        elif question["id"] is None:
            question["optional_id"] = entry.get("id")
        return *read_image_keys(entry), question

    def _assign_ids(self, questions: list[Json], name: str) -> None:
        ids = [question["id"] for question in questions]
        optional_ids = [question.pop("optional_id", None) for question in questions]
        if None not in optional_ids and len(set(map(str, optional_ids))) == len(ids):
            ids = optional_ids
        # ShapeWorld writes the question_index 0 for every question.
        is_constant = len(ids) > 1 and ids.count(ids[0]) == len(ids) and not ids[0]
        with fields.locate_errors(f"The split {name}"):
            assign_question_ids(questions, None if is_constant else ids)

    def _remove_uncovered_programs(self, examples: "_Examples") -> None:
        """A program that names a part or a category that no scene records cannot be executed."""
        names = self.attribute_values.keys() - self.missing_attributes
        schema = Schema({name: tuple(self.attribute_values[name]) for name in names})
        known_tokens: set[str] = set()
        for example in examples.values():
            for question in example.questions if example.scene else ():
                text = question["program"]
                if text and not known_tokens.issuperset(text.split()):
                    nodes = Program.parse(text).iterate_nodes()
                    if all(
                        schema.supports_program(node._replace(inputs=()))
                        for node in nodes
                        if node.attribute
                    ):
                        known_tokens.update(text.split())
                    else:
                        question["program"] = None
                        self.report.unsupported_programs += 1


class _Examples(dict[int, SerializedExample]):
    """The examples of one split, by `image_index`."""

    def __init__(self, split: str) -> None:
        self.split = split

    def get_or_create(self, index: int, filename: str) -> SerializedExample:
        example = self.setdefault(index, SerializedExample(id=index, filename=filename))
        example.filename = example.filename or filename
        if filename and example.filename != filename:
            raise RedcubeError(
                f"In the split {self.split}, image_index {index} is both "
                f"{example.filename} and {filename}."
            )
        return example


def _read_example_name(entry: Json) -> tuple[int, str, str]:
    return *read_image_keys(entry), fields.parse_text("filename", entry["filename"])
