"""Find CLEVR's question and scene files by their content, and assign them to splits."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from redcube.data import tables
from redcube.data.clevr_format import (
    find_string_values,
    peek_list,
    read_entries,
    read_values,
    require_valid_json,
)
from redcube.data.formats.context import ImportContext
from redcube.data.formats.image_index import ImageIndex, parse_image_number
from redcube.data.formats.splits import (
    TRAINING_SPLITS,
    create_file_split,
    create_split_name,
    find_file_split,
    find_image_name_split,
    find_metadata_split,
    find_name_split,
    is_training_split,
    name_separate_splits,
    normalize_split,
    parse_declared_split,
    select_split,
)
from redcube.data.walk import walk_files
from redcube.utils.errors import RedcubeError
from redcube.utils.types import Json

METADATA_FILE = "redcube.json"
# The public generator writes CLEVR_scenes.json, with no split, beside its directory of images.
LIST_FILE = re.compile(r"CLEVR_(?:(?P<split>.+)_)?(?P<list_key>questions|scenes|examples)\.json")
# Super-CLEVR has one list of 30,000 images, which its authors divide at these indices.
SUPER_CLEVR_FIRST_INDICES = {"test": 25_000, "val": 20_000, "train": 0}
DECLARATION_KEYS = ("split", "dataset_type", "data_subtype")
OVERRIDABLE_ROLES = frozenset(("question", "answer", "id", "program"))
"""The roles of `--columns` that may name a key of CLEVR's questions."""


@dataclass(frozen=True)
class ListFile:
    path: Path
    list_key: str
    split: str | None
    """What the path or the file's `info` denotes."""
    is_mixed: bool
    """Whether each entry decides its own split."""
    declared_splits: frozenset[str] = frozenset()
    """The splits that the file's entries or its `info` name."""


@dataclass
class SplitFiles:
    source_split: str
    """The split of the entries and images. Several question files may share one."""
    questions: list[ListFile] = field(default_factory=list)
    scenes: list[ListFile] = field(default_factory=list)
    examples: list[ListFile] = field(default_factory=list)
    """Written by `export` alone: the order of the examples, and their own file names."""
    questions_only: bool = False
    """Whether to omit the scenes and images that no question is about."""


@dataclass
class Layout:
    context: ImportContext
    root: Path
    """The directory that holds the images and scenes."""
    files: list[ListFile]
    image_files: Iterable[Path]
    directory_splits: dict[Path, str] = field(default_factory=dict)
    """The directories that are splits under their own names, such as `ood`."""

    @cached_property
    def is_export(self) -> bool:
        return self.root == self.context.path and (self.root / METADATA_FILE).exists()

    @cached_property
    def is_shapeworld(self) -> bool:
        """Whether this is the output of ShapeWorld's `--clevr-format`."""
        has_captions = any(file.path.name == "captions.json" for file in self.files)
        return has_captions and any(name.startswith("world_") for name in self.images.paths_by_name)

    @cached_property
    def images(self) -> ImageIndex:
        return ImageIndex(self.root, self.image_files, self.directory_splits)

    @cached_property
    def _splits_by_filename(self) -> dict[str, str]:
        """The split that the questions or scenes declare for each image, held-out ones first."""
        splits: dict[str, str] = {}
        for file in self.files:
            if not file.split and not file.declared_splits:
                continue
            for entry in read_entries(file.path, file.list_key, dict):
                filename = str(entry.get("image_filename"))
                split = _find_declared_split(file, entry)
                if "image_filename" in entry and split:
                    splits[filename] = select_split([splits.get(filename), split]) or split
        return splits

    def find_entry_split(self, file: ListFile, entry: Json) -> str:
        """Return the split of one `entry` of `file`."""
        if split := _find_declared_split(file, entry):
            return split
        enclosing = self.context.enclosing_split
        filename = str(entry.get("image_filename"))
        if filename.startswith("superCLEVR_new_") and not enclosing:
            index = parse_image_number(filename) or 0
            return next(name for name, first in SUPER_CLEVR_FIRST_INDICES.items() if index >= first)
        image = self.images.find_by_name(filename, None, ())
        directory_split = self.images.splits[image] if image else None
        # `images/NAME` is a split if NAME is a keyword, or if another such directory is.
        if not self._has_keyword_directories:
            directory_split = None
        splits = [
            find_file_split(Path(filename)) or find_image_name_split(filename),
            directory_split,
            self._splits_by_filename.get(filename),
        ]
        return select_split(splits) or enclosing or "train"

    @cached_property
    def _has_keyword_directories(self) -> bool:
        return any(find_name_split(split or "") for split in set(self.images.splits.values()))

    def group_by_split(self) -> dict[str, SplitFiles]:
        """Return the files of each split. Question files that compete for one get their own."""
        groups = self._group_files()
        enclosing = self.context.enclosing_split
        if (
            list(groups) == ["train"]
            and enclosing
            and not any(file.split for file in self.files)
            and "train" not in self.images.splits.values()
        ):
            self.files = [replace(file, split=enclosing, is_mixed=False) for file in self.files]
            groups = self._group_files()
        _separate_question_files(groups)
        return groups

    def _group_files(self) -> dict[str, SplitFiles]:
        groups: dict[str, SplitFiles] = {}
        has_own_images = self.root == self.context.path
        for file in self.files:
            if self.is_shapeworld and file.path.name == "captions1.json":
                self.context.report.ignore_file(file.path, "It repeats captions.json.")
                continue
            for name in self._list_splits(file):
                group = groups.setdefault(name, SplitFiles(name, questions_only=not has_own_images))
                getattr(group, file.list_key).append(file)
        return groups

    def _list_splits(self, file: ListFile) -> set[str]:
        if not file.is_mixed:
            return {self.find_entry_split(file, {})}
        return set(
            read_entries(file.path, file.list_key, lambda entry: self.find_entry_split(file, entry))
        )


def _find_declared_split(file: ListFile, entry: Json) -> str | None:
    """Return the split that `file` or its `entry` names. A held-out one has precedence."""
    if not file.is_mixed:
        return file.split
    return select_split([file.split, parse_declared_split(entry.get("split"))])


def _separate_question_files(groups: dict[str, SplitFiles]) -> None:
    """Move question files that compete for one of the `groups` into groups of their own."""
    for name, group in list(groups.items()):
        variants = defaultdict(list)
        for file in group.questions:
            variants[create_file_split(file.path)].append(file)
        if len(variants) < 2:
            continue
        group.questions = []
        for variant, files in variants.items():
            path = files[0].path
            if LIST_FILE.fullmatch(path.name) or _has_generic_name(path) or variant == name:
                group.questions += files
                continue
            if variant in groups or find_name_split(variant) != find_name_split(name):
                variant = f"{variant[:50]}_{name}"
            groups[variant] = SplitFiles(name, files, group.scenes, questions_only=True)


def _has_generic_name(path: Path) -> bool:
    return not create_split_name([path.stem])


def find_layout(context: ImportContext) -> Layout | None:
    """Return the layout of `context.path`, or None if it is not in CLEVR's format."""
    root = context.root
    overrides = context.column_overrides
    is_export = (context.path / METADATA_FILE).exists()
    if not OVERRIDABLE_ROLES.issuperset(overrides) or (overrides and is_export):
        return None
    paths = context.select_files(*tables.JSON_SUFFIXES)
    files = _classify_files(paths, root, is_export, overrides.get("question", "question"))
    if overrides and not any(_has_keys(file, overrides.values()) for file in files):
        return None
    has_questions = any(file.list_key == "questions" for file in files)
    if not has_questions and not any(LIST_FILE.fullmatch(file.path.name) for file in files):
        used = {file.path for file in files}
        table_files = context.select_files(*tables.SUFFIXES, ".parquet")
        if not files or any(path.suffix != ".json" for path in set(table_files) - used):
            return None
    # A damaged file is not recognized by its content, and must not be skipped.
    for path in sorted(set(paths) - {file.path for file in files}):
        if re.search("question|scene", path.stem.lower()) or find_name_split(path.stem):
            require_valid_json(path)
    files, directory_splits = (files, {}) if is_export else _assign_separate_splits(files, root)
    if context.path.is_dir():
        layout = Layout(context, root, files, context.files, directory_splits)
        if is_export or layout.images.splits or any(file.list_key == "scenes" for file in files):
            return layout
    elif not has_questions:
        raise RedcubeError(f"{context.path} holds only scenes. Import the whole directory.")
    parent = root.resolve().parent
    for release in (root, root / "CLEVR_v1.0", parent, parent / "CLEVR_v1.0"):
        if (release / "images").is_dir():
            paths = [*release.glob("*scenes*.json"), *release.glob("scenes/*.json")]
            scenes = [file for file in _classify_files(paths, release) if file.list_key == "scenes"]
            files += [file for file in scenes if file not in files]
            return Layout(context, release, files, walk_files(release / "images"))
    if any(file.path.name.startswith("CLEVR-Humans") for file in files):
        raise RedcubeError(
            f"CLEVR-Humans asks about CLEVR's images, and there are none near {root}. "
            "Put its directory inside CLEVR_v1.0, or beside it."
        )
    return Layout(context, root, files, walk_files(root))


def _has_keys(file: ListFile, names: Iterable[str]) -> bool:
    """Return whether the first question of `file` has all the normalized key `names`."""
    entry = peek_list(file.path, "questions") or peek_list(file.path, "")
    return set(map(tables.normalize_column_name, entry)).issuperset(names)


def _assign_separate_splits(
    files: list[ListFile], root: Path
) -> tuple[list[ListFile], dict[Path, str]]:
    """Make `ood/questions.json` or `holdout_questions.json` a split under its own name.

    Return the updated `files`, and the directories that are such splits.
    """
    questions = [file for file in files if file.list_key == "questions"]
    names = name_separate_splits({file.path: file.split for file in questions}, root)
    splits_by_prefix = {}
    directory_splits = {}
    for file in questions:
        name = names.get(file.path)
        directory = file.path.parent
        is_directory = _has_generic_name(file.path) and all(
            names.get(other.path) == name for other in questions if directory in other.path.parents
        )
        # The entries' `train` may be a default, but their other splits are deliberate.
        is_declared = not all(map(is_training_split, file.declared_splits))
        if not name or name == file.split or (is_declared and len(file.declared_splits) > 1):
            continue
        if is_directory and directory != root:
            directory_splits[directory] = name
        elif not file.split and not is_declared and not _has_generic_name(file.path):
            splits_by_prefix[create_file_split(file.path)] = name

    def assign_split(file: ListFile) -> ListFile:
        split = next(filter(None, map(directory_splits.get, file.path.parents)), None)
        split = split or (
            None if file.split else splits_by_prefix.get(create_file_split(file.path))
        )
        return replace(file, split=split, is_mixed=False) if split else file

    return list(map(assign_split, files)), directory_splits


def _classify_files(
    paths: list[Path], root: Path, is_export: bool = False, question_key: str = "question"
) -> list[ListFile]:
    """Return the question, scene and example lists among `paths`, the preferred ones first."""
    files = []
    other_paths = []
    for path in paths:
        split = find_file_split(path.relative_to(root))
        if match := LIST_FILE.fullmatch(path.name):
            if match["split"] and (match["split"] != "new" or not split):
                split = match["split"] if is_export else normalize_split(match["split"])
            if is_export:
                files.append(ListFile(path, match["list_key"], split, is_mixed=not split))
            else:
                files.append(_create_list_file(path, match["list_key"], split))
        elif not is_export:
            list_keys = _detect_list_keys(path, question_key)
            files += [_create_list_file(path, list_key, split) for list_key in list_keys]
            if not list_keys:
                other_paths.append(path)
    # Without scenes, a top-level list or JSON Lines is a table.
    for path in other_paths if any(file.list_key == "scenes" for file in files) else ():
        if _is_question(peek_list(path, ""), question_key):
            split = find_file_split(path.relative_to(root))
            files.append(_create_list_file(path, "questions", split))
    # NS-CL's scenes.json is scenes-raw.json with masks added.
    return sorted(files, key=lambda file: ("scenes" not in file.path.stem, "raw" in file.path.stem))


def _create_list_file(path: Path, list_key: str, split: str | None) -> ListFile:
    """Combine the `split` that `path` denotes with the splits that the file declares."""
    if split not in (None, *TRAINING_SPLITS):
        return ListFile(path, list_key, split, is_mixed=False)
    values = find_string_values(path, DECLARATION_KEYS)
    declared = frozenset(filter(None, map(parse_declared_split, values)))
    has_held_out = not all(map(is_training_split, declared))
    if has_held_out:
        split = select_split([split, _find_header_split(path, list_key)])
    return ListFile(path, list_key, split, not split or has_held_out, declared)


def _find_header_split(path: Path, list_key: str) -> str | None:
    """Return the split in the file's `info`, unless its entries name held-out splits themselves."""
    splits = read_entries(path, list_key, lambda entry: parse_declared_split(entry.get("split")))
    if all(is_training_split(split or "train") for split in splits):
        return find_metadata_split(read_values(path, ("info", *DECLARATION_KEYS)))
    return None


def _detect_list_keys(path: Path, question_key: str) -> list[str]:
    list_keys: list[str] = []
    if path.suffix.lower() != ".json":
        return list_keys
    if _is_question(peek_list(path, "questions"), question_key):
        list_keys.append("questions")
    if "objects" in peek_list(path, "scenes") or "shape" in peek_list(path, "objects"):
        list_keys.append("scenes")
    return list_keys


def _is_question(entry: Json, question_key: str) -> bool:
    has_program = "program" in entry and "image_filename" in entry
    # CLEVR's `image` is a stem. With an extension it is the image column of a table.
    is_table = "image_filename" not in entry and "." in str(entry.get("image"))
    has_text = question_key in map(tables.normalize_column_name, entry)
    return has_text and ("image_index" in entry or has_program) and not is_table
