"""Derive the split of each row of a table from its columns, or from the path of its image."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

from redcube.data.answers.normalize import normalize_spelling
from redcube.data.formats.context import ImportContext
from redcube.data.formats.splits import (
    HELD_OUT_NAME,
    SPLIT_KEYS,
    create_split_name,
    find_image_name_split,
    find_name_split,
    find_parts_split,
    is_training_split,
    normalize_split,
    parse_split_keyword,
    select_split,
)
from redcube.data.formats.table.files import TableFile
from redcube.data.formats.table.images import ImageReference
from redcube.utils.errors import RedcubeError
from redcube.utils.types import Json

MAX_SPLIT_COUNT = 32
"""A column with more distinct values is not a split column, unless it is named `split`."""
SPLIT_VALUE = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}(?<![-_]\d)(?<![-_]\d\d)(?<!\d{5})")
"""Excludes sentences, file names and numbered ids such as `train_7`."""
BOOLEANS = {"1": True, "yes": True, "0": False, "no": False}


@dataclass(frozen=True)
class SplitColumn:
    name: str
    key: str | None = None
    """The key that holds the split if the cells are objects, as in verl's `extra_info`."""

    def read_value(self, cells: Json) -> str | None:
        """Return this column's value in `cells`. A flag such as `is_test` gives a split name."""
        cell = cells.get(self.name)
        if self.key:
            cell = cell.get(self.key) if isinstance(cell, dict) else None
        if cell is None:
            return None
        if self.name.startswith("is_") and (split := parse_split_keyword(self.name[3:])):
            flag = BOOLEANS.get(normalize_spelling(str(cell)))
            if flag is not None:
                return split if flag else "test" if is_training_split(split) else "train"
        return str(cell) if isinstance(cell, str | int | float) else type(cell).__name__

    def read_split(self, cells: Json) -> str:
        """Return the split of the row `cells`."""
        value = self.read_value(cells)
        if value is None:
            raise RedcubeError(
                f"The split is empty. Give one in every row, or remove the column {self.name}."
            )
        return normalize_split(value)


def find_split_column(
    file: TableFile, files: Collection[TableFile], context: ImportContext
) -> SplitColumn | None:
    """Return the column that gives the splits of `file`, which is one of the imported `files`."""
    if "split" in context.column_overrides:
        return SplitColumn(file.roles["split"]) if "split" in file.roles else None
    values = _collect_values(file)
    # A constant `train` is an exporter's default, and gives no information.
    columns = [
        column
        for column, group in values.items()
        if _is_split_column(column, group)
        and not all(value and is_training_split(value) for value in group)
    ]
    named = SplitColumn("split")
    split = file.separate_split or file.split
    is_held_out = bool(split and not is_training_split(split))
    has_keyword = any(find_name_split(value or "") for value in values[named])
    has_held_out_word = any(HELD_OUT_NAME.search(value or "") for value in values[named])
    if split and len(files) > 1 and not has_keyword and not has_held_out_word:
        columns = [column for column in columns if column != named]  # it holds categories
    if is_held_out and _is_split_file(file, files, context.root):
        if named in columns and any(is_training_split(value or "") for value in values[named]):
            raise RedcubeError(
                f"{file.path} is the split {split}, but its split column marks rows for training. "
                "Remove the column, or pass --columns split=split to use it."
            )
        return named if named in columns else None
    if named in columns or (has_keyword and not columns and not is_held_out):
        return named
    return _select_column(file, [c for c in columns if c.name in SPLIT_KEYS] or columns)


def _is_split_file(file: TableFile, files: Collection[TableFile], root: Path) -> bool:
    """Return whether the path of `file` clearly denotes a split, unlike a lone `vqa_eval.csv`."""
    names = file.path.relative_to(root).with_suffix("").parts
    has_keyword = any(parse_split_keyword(create_split_name([name])) for name in names)
    return has_keyword or any(other.split and other.split != file.split for other in files)


def _collect_values(file: TableFile) -> dict[SplitColumn, set[str | None]]:
    """Return the distinct values of each column without a role, up to `MAX_SPLIT_COUNT` + 1."""
    used = {name for role, name in file.roles.items() if role != "split"}
    names = [name for name in file.columns if name not in used]
    columns = [SplitColumn(name, key) for name in names for key in (None, "split")]
    values: dict[SplitColumn, set[str | None]] = defaultdict(set)
    for row in file.iterate_rows(names) if names else ():
        for column in columns:
            if len(values[column]) <= MAX_SPLIT_COUNT:
                value = column.read_value(row.cells)
                values[column].add(value and value[:80])
    return values


def _is_split_column(column: SplitColumn, values: Collection[str | None]) -> bool:
    names = list(filter(None, values))
    if column == SplitColumn("split"):
        return True
    if sorted(map(str.lower, names)) == ["seen", "unseen"]:
        return True
    if len(names) > MAX_SPLIT_COUNT or not any(map(find_name_split, names)):
        return False
    if (column.key or column.name) in SPLIT_KEYS and any(map(parse_split_keyword, names)):
        return True
    return (None not in values or len(names) > 1) and all(
        SPLIT_VALUE.fullmatch(name) and (find_name_split(name) or HELD_OUT_NAME.search(name))
        for name in names
    )


def _select_column(file: TableFile, columns: list[SplitColumn]) -> SplitColumn | None:
    """Return the first of `columns`. They must agree on which rows are for training."""
    rows = file.iterate_rows([column.name for column in columns]) if len(columns) > 1 else ()
    for row in rows:
        if len({is_training_split(column.read_value(row.cells) or "") for column in columns}) > 1:
            raise RedcubeError(
                f"{file.path}, {row.line}: The columns {', '.join(c.name for c in columns)} "
                "give different splits. Choose one with --columns split=NAME."
            )
    return columns[0] if columns else None


def find_image_splits(
    images: Collection[ImageReference], context: ImportContext
) -> dict[ImageReference, str]:
    """Return the split of each of `images`, whose rows have no other evidence of a split."""
    roots = (context.root, context.root.resolve())
    paths = {image: _get_relative_path(image, roots) for image in images}
    splits = {
        image: select_split([find_parts_split(path.parent.parts), find_image_name_split(path.name)])
        for image, path in paths.items()
    }
    # The siblings of a directory `train` are splits too.
    directories = {path.parent for path in paths.values()}
    split_parents = {
        directory.parent
        for leaf in directories
        for directory in (leaf, *leaf.parents)
        if is_training_split(directory.name)
    }
    names = {leaf: next(_iterate_sibling_names(leaf, split_parents), None) for leaf in directories}
    for image, path in paths.items():
        splits[image] = select_split([splits[image], names[path.parent]])
    enclosing = context.enclosing_split
    if enclosing and not is_training_split(enclosing) and len(set(splits.values()) - {None}) < 2:
        return dict.fromkeys(images, enclosing)
    return {image: split or enclosing or "train" for image, split in splits.items()}


def _iterate_sibling_names(leaf: PurePath, split_parents: Collection[PurePath]) -> Iterator[str]:
    for directory in (leaf, *leaf.parents):
        is_split = directory.parent in split_parents or HELD_OUT_NAME.search(directory.name)
        if is_split and not find_name_split(directory.name):
            yield from filter(None, [create_split_name([directory.name])])


def _get_relative_path(image: ImageReference, roots: Collection[Path]) -> PurePath:
    """Return the path of `image` below one of `roots`, or else the end of its name."""
    if isinstance(image.location, Path):
        for root in roots:
            if image.location.is_relative_to(root):
                return image.location.relative_to(root)
    path = PurePath(image.filename or "")
    if not path.is_absolute():
        return path
    directories = [name for name in path.parent.parts if create_split_name([name])]
    return PurePath(*filter(parse_split_keyword, directories[-1:]), path.name)
