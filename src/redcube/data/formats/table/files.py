"""Select the tables to import, and the split of each one."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from redcube.data import tables
from redcube.data.formats.context import ImportContext
from redcube.data.formats.parquet.reader import iterate_plain_rows, read_column_names
from redcube.data.formats.splits import (
    HELD_OUT_NAME,
    create_split_name,
    find_file_split,
    find_metadata_split,
    find_name_split,
    name_separate_splits,
    select_split,
)
from redcube.data.formats.table.card import read_card_splits
from redcube.data.formats.table.columns import KNOWN_COLUMNS, require_roles, resolve_columns
from redcube.utils.errors import RedcubeError


@dataclass(eq=False)
class TableFile:
    path: Path
    columns: list[str]
    roles: dict[str, str]
    """The column name for each role."""
    iterate_rows: Callable[[Collection[str]], Iterable[tables.Row]]
    """Yields rows that have at least the given columns."""
    split: str | None
    """What the path or the file's metadata denotes."""
    separate_split: str | None = None
    """Replaces `split` as the name of the imported split, as `test_hard` does for `test`."""

    @property
    def is_annotation_file(self) -> bool:
        """Whether it holds the answers to another file's questions, as in VQA v2."""
        is_named = "annotation" in self.path.stem or "multiple_choice_answer" in self.columns
        return is_named and "question" not in self.roles and {"id", "answer"} <= self.roles.keys()


def open_tables(context: ImportContext) -> list[TableFile]:
    """Return the question and annotation tables at `context.path`, and report the other files."""
    paths = [*context.select_files(".parquet"), *context.select_files(*tables.SUFFIXES)]
    files: dict[Path, TableFile] = {}
    errors: dict[Path, RedcubeError] = {}
    unreadable_paths = []
    for path in paths:
        file = None
        try:
            file = _open_table(path, context)
            if not file.is_annotation_file:
                require_roles(path, file.columns, file.roles)
            if (first := files.setdefault(path.with_suffix(""), file)) is not file:
                context.report.ignore_file(path, f"{first.path.name} has the same name.")
        except RedcubeError as error:
            errors[path] = error
            if file is None or "question" in file.roles:
                unreadable_paths.append(path)
    selected = list(files.values())
    if all(file.is_annotation_file for file in selected):
        if any(path.with_name("state.json").exists() for path in context.select_files(".arrow")):
            raise RedcubeError(
                f"{context.path} was written by save_to_disk, whose Arrow files are not read. "
                "Save each split with to_parquet, and import those files."
            )
        if errors:
            raise errors[(unreadable_paths or list(errors))[0]]
        if selected:
            raise RedcubeError(f"{selected[0].path} has no questions. Import its directory.")
        return []
    used_names = {file.path.name for file in selected}
    for path in unreadable_paths:
        is_shard = path.suffix.lower() == ".parquet" or find_name_split(path.stem) == path.stem
        if is_shard or path.name in used_names:
            raise errors[path]
    for path, reason in errors.items():
        context.report.ignore_file(path, str(reason))
    context.report_unsupported_files()
    if context.path.is_file() and "answer" not in selected[0].roles:
        selected += _open_sibling_annotations(selected[0], context)
    for role, name in context.column_overrides.items():
        if not any(role in file.roles for file in selected):
            tables.require_column(selected[0].path, [name], selected[0].columns)
    return selected


def _open_table(path: Path, context: ImportContext) -> TableFile:
    overrides = context.column_overrides
    split = find_file_split(path.relative_to(context.root))
    if path.suffix.lower() == ".parquet":
        columns = list(read_column_names(path))
        roles = resolve_columns(columns, overrides)
        return TableFile(path, columns, roles, lambda names: iterate_plain_rows(path, names), split)
    table = tables.read_table(path, {*KNOWN_COLUMNS, *overrides.values()})
    roles = resolve_columns(table.columns, overrides)
    title_split = create_split_name([table.name]) if HELD_OUT_NAME.search(table.name) else None
    declared = [find_metadata_split(table.metadata), find_name_split(table.name) or title_split]
    split = select_split([split, *declared])
    return TableFile(path, table.columns, roles, lambda _: table.rows, split)


def _open_sibling_annotations(questions: TableFile, context: ImportContext) -> list[TableFile]:
    paths = sorted(context.root.glob("[!.]*annotations*.json")) or context.root.glob(
        "annotations.json"
    )
    split = find_name_split(questions.path.stem)
    paths = [path for path in paths if find_name_split(path.stem) == split]
    files = [_open_table(path, context) for path in paths if "id" in questions.roles]
    return [file for file in files if file.is_annotation_file]


def assign_card_splits(files: list[TableFile], context: ImportContext) -> None:
    """Set the splits of `files` that the dataset card declares, unless it says train for test."""
    declared = read_card_splits(context.root, [file.path for file in files])
    for file in files:
        split = declared.get(file.path)
        if split and select_split([split, file.split]) == split:
            file.separate_split = split
            file.split = file.split or split


def assign_separate_splits(files: list[TableFile], context: ImportContext) -> None:
    """Set `separate_split` of the `files` that must not be merged. See `name_separate_splits`."""
    splits = {file.path: file.split for file in files}
    for file in files:
        if "split" in file.roles or file.separate_split:
            splits[file.path] = "declared"
    text_names = {
        re.sub(r"\d+", "", str(path)) for path in splits if path.suffix.lower() != ".parquet"
    }
    if len(text_names) > 1 and not any(splits.values()):
        listing = ", ".join(str(file.path.relative_to(context.root)) for file in files)
        raise RedcubeError(
            f"{context.path} holds several tables ({listing:.200}) and no split names. "
            "Import one, put train, val or test in their names, or add a split column."
        )
    names = name_separate_splits(splits, context.root)
    for file in files:
        if splits[file.path] != "declared":
            file.separate_split = names.get(file.path)
