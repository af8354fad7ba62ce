"""The one reader of users' tables: CSV, TSV, Excel, Parquet, JSON and JSON Lines."""

import csv
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from redcube.utils.errors import RedcubeError, make_unknown_name_error
from redcube.utils.types import Json

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (".csv", ".tsv", ".xlsx", *JSON_SUFFIXES)
SEPARATORS = ",;\t|"
HEADER_SEARCH_LINES = 30
MAX_HEADER_CHARACTERS = 10_000
MAX_CELL_CHARACTERS = 2**31 - 1  # a cell may hold a base64 image
KEY_COLUMN = "id"
"""Receives the keys of a JSON object that maps ids to rows."""

# The names that other tools give to a column, the most specific first.
IMAGE = ("image", "image_filename", "image_path", "image_file", "file_name", "filename", "img")
QUESTION = ("question", "problem")
QUESTION_ID = ("question_index", "question_id", "qid")
TRUTH = (
    *("solution", "label", "target", "truth", "ground_truth", "gt", "gold", "reference"),
    *("true_answer", "correct_answer", "gt_answer", "gold_answer", "expected", "expected_answer"),
)

ColumnOverrides = Mapping[str, str] | Sequence[str]
"""The `columns` option: `{"answer": "gt"}`, or `["answer=gt"]` as on the command line."""


@dataclass(frozen=True)
class Row:
    line: str
    """Such as `line 7`, for messages."""
    cells: Json
    """By `normalize_column_name`. A blank cell is None."""


@dataclass(frozen=True)
class Table:
    path: Path
    columns: list[str]
    rows: list[Row]
    metadata: Json = field(default_factory=dict)
    """The other keys of the JSON object that wraps the rows, if there is one."""
    name: str = ""
    """The title of the worksheet, or the JSON key of the list of rows."""

    def find(self, names: Sequence[str]) -> str:
        return find_column(names, self.columns)

    def require(self, names: Sequence[str]) -> str:
        return require_column(self.path, names, self.columns)


def find_column(names: Sequence[str], columns: Collection[str]) -> str:
    """The first of `names` that is a column, or else "", under which no row has a cell."""
    return next((name for name in names if name in columns), "")


def require_column(path: Path, names: Sequence[str], columns: Collection[str]) -> str:
    if name := find_column(names, columns):
        return name
    raise RedcubeError(
        f"{path} needs a column named {' or '.join(names[:2])}. It has: {', '.join(columns):.200}."
    )


@lru_cache(maxsize=1 << 10)
def normalize_column_name(header: str) -> str:
    """`Question Index`, `questionIndex` and `question-index` are all `question_index`."""
    return "_".join(re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", header))).lower()


def parse_column_overrides(
    overrides: ColumnOverrides | None, roles: Collection[str]
) -> dict[str, str]:
    """Return the normalized column name for each role in `overrides`."""
    if isinstance(overrides, Mapping):
        overrides = [f"{role}={name}" for role, name in overrides.items()]
    names: dict[str, str] = {}
    for item in [overrides] if isinstance(overrides, str) else overrides or ():
        role, _, name = map(normalize_column_name, item.partition("="))
        if not name or role in names:
            raise RedcubeError(f"--columns takes one ROLE=NAME for each role, not {item!r}.")
        if role not in roles:
            raise make_unknown_name_error("column role", role, roles)
        names[role] = name
    return names


def read_table(path: Path, expected: Collection[str]) -> Table:
    """Read a table whose header holds some of the `expected` names. Empty rows are omitted."""
    suffix = path.suffix.lower()
    metadata: Json = {}
    title = ""
    try:
        if suffix == ".xlsx":
            rows, title = _read_xlsx_rows(path, expected)
        elif suffix == ".parquet":
            rows = _read_parquet_rows(path)
        else:
            with path.open(encoding="utf-8-sig", newline="") as file:
                if suffix in JSON_SUFFIXES:
                    rows, metadata, title = _read_json_rows(path, file.read(), expected)
                else:
                    rows = list(_read_csv_rows(path, file, expected))
    except OSError as error:
        raise RedcubeError(f"Cannot read {path}: {error.strerror or error}.") from None
    except UnicodeDecodeError:
        raise RedcubeError(f"{path} is not UTF-8 text. Save it with the encoding UTF-8.") from None
    if not rows:
        raise RedcubeError(f"{path} has no rows.")
    columns = list(dict.fromkeys(name for row in rows for name in row.cells))
    return Table(path, columns, rows, metadata, title)


def create_row(path: Path, location: str, record: Any) -> Row:
    """Normalize the column names and the blank cells of one record of the file `path`."""
    if not isinstance(record, dict):
        raise RedcubeError(f"{path}, {location}: A row is a JSON object, not {record!r:.80}.")
    return Row(location, _create_cells(_normalize_header(path, tuple(record)), record.values()))


def _read_json_rows(
    path: Path, text: str, expected: Collection[str]
) -> tuple[list[Row], Json, str]:
    """Return the rows, and `Table.metadata` and `Table.name`."""
    records = list(_decode_json_values(path, text))
    unwrapped = _unwrap_json_document(path, records[0][1], expected) if len(records) == 1 else None
    records, metadata, key = unwrapped or (records, {}, "")
    rows = [create_row(path, location, record) for location, record in records if record != {}]
    return rows, metadata, key


def _decode_json_values(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Yield each top-level value with its line: one for JSON, and many for JSON Lines."""
    decoder = json.JSONDecoder()
    value_start = re.compile(r"\S")
    line_number = 1
    start = 0
    end = 0
    while match := value_start.search(text, end):
        line_number += text.count("\n", start, match.start())
        start = match.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise RedcubeError(
                f"{path}, line {line_number}: This is not valid JSON ({error}). "
                "Write one object on each line, or one list of objects."
            ) from None
        yield f"line {line_number}", value


def _unwrap_json_document(
    path: Path, document: Any, expected: Collection[str]
) -> tuple[list[tuple[str, Any]], Json, str] | None:
    """Return the records, metadata and list key of `document`, or None if it is one record."""

    def has_expected_key(value: Any) -> bool:
        return isinstance(value, dict) and any(
            normalize_column_name(key) in expected for key in value
        )

    def is_record_list(value: Any) -> bool:
        first = value[0] if isinstance(value, list) and value else None
        return has_expected_key(first) and not {"role", "from", "message"} & set(first or ())

    if isinstance(document, list):
        return [(f"entry {number}", record) for number, record in enumerate(document, 1)], {}, ""
    if not isinstance(document, dict) or (
        path.suffix.lower() != ".json" and has_expected_key(document)
    ):
        return None
    list_keys = [key for key, value in document.items() if is_record_list(value)]
    if len(list_keys) > 1:
        raise RedcubeError(
            f"{path} holds several lists of rows ({', '.join(list_keys):.200}). Keep one."
        )
    if list_keys:
        key = list_keys[0]
        records = enumerate(document.pop(key), 1)
        return [(f"{key} entry {number}", record) for number, record in records], document, key
    if has_expected_key(document):
        return None
    rows = (
        (key, value if isinstance(value, dict) else {"answer": value})
        for key, value in document.items()
    )
    return [(f"key {key!r:.80}", {KEY_COLUMN: key} | record) for key, record in rows], {}, ""


def _read_parquet_rows(path: Path) -> list[Row]:
    """Read every column except those that hold images or other binary data."""
    try:
        file = pq.ParquetFile(path)
        columns = [column.name for column in file.schema_arrow if "binary" not in str(column.type)]
        records = file.read(columns).to_pylist()
    except pa.ArrowException as error:
        raise RedcubeError(f"{path} is not a readable Parquet file: {error}") from None
    return [create_row(path, f"row {number}", record) for number, record in enumerate(records, 1)]


def _read_xlsx_rows(path: Path, expected: Collection[str]) -> tuple[list[Row], str]:
    """Return the rows and the title of the only worksheet that has a table."""
    import openpyxl  # imported lazily, since the import takes 0.1 s

    with path.open("rb") as file:
        try:
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = {}
            for sheet in workbook.worksheets:
                sheet.reset_dimensions()  # some writers declare a wrong size
                sheets[sheet.title] = list(sheet.values)
        except Exception as error:  # openpyxl passes on the errors of zipfile and its XML parser
            raise RedcubeError(f"{path} is not a readable xlsx workbook: {error}") from None
    scores = {
        title: [_count_expected_names(cells, expected) for cells in values[:HEADER_SEARCH_LINES]]
        for title, values in sheets.items()
    }
    titles = [title for title in sheets if any(scores[title])]
    if not titles:
        raise _make_missing_header_error(path)
    if len(titles) > 1:
        raise RedcubeError(f"{path} has tables on several sheets ({', '.join(titles)}). Keep one.")
    header_index = scores[titles[0]].index(max(scores[titles[0]]))
    header, *body = sheets[titles[0]][header_index:]
    names = _normalize_header(path, tuple("" if cell is None else str(cell) for cell in header))
    rows = (
        Row(f"row {number}", _create_cells(names, [*cells, *[None] * len(names)]))
        for number, cells in enumerate(body, header_index + 2)
        if cells != header
    )
    return [row for row in rows if any(cell is not None for cell in row.cells.values())], titles[0]


def _read_csv_rows(path: Path, file: TextIO, expected: Collection[str]) -> Iterator[Row]:
    skipped, separator = _find_header(path, list(islice(file, HEADER_SEARCH_LINES)), expected)
    file.seek(0)
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    lines = islice(file, skipped, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    number = skipped + 1
    try:
        header = next(reader)
        names = _normalize_header(path, tuple(header))
        number += reader.line_num
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise RedcubeError(
                    f"{path}, line {number}: There are {len(cells)} cells under {len(names)} "
                    f"headers. Put quotes around text that holds {separator!r}."
                )
            if "".join(cells).strip() and cells != header:  # joined tables repeat the header
                yield Row(f"line {number}", _create_cells(names, cells + [""] * len(names)))
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise RedcubeError(f"{path}, line {number}: Check the quotes ({error}).") from None


def _find_header(path: Path, lines: list[str], expected: Collection[str]) -> tuple[int, str]:
    """Return the line index and the separator that give the most `expected` names."""
    scores = {
        (index, separator): _count_expected_names(
            line[:MAX_HEADER_CHARACTERS].split(separator), expected
        )
        for index, line in enumerate(lines)
        for separator in SEPARATORS
    }
    if any(scores.values()):
        return max(scores, key=scores.__getitem__)
    if "\0" in "".join(lines):
        raise RedcubeError(f"{path} is not UTF-8 text. Save it as CSV with the encoding UTF-8.")
    raise _make_missing_header_error(path)


def _count_expected_names(cells: Iterable[Any], expected: Collection[str]) -> int:
    return len(
        {normalize_column_name(cell) for cell in cells if isinstance(cell, str)} & set(expected)
    )


def _make_missing_header_error(path: Path) -> RedcubeError:
    return RedcubeError(
        f"{path} has no header row that names its columns, such as image,question,answer. "
        "Give other names with --columns ROLE=NAME."
    )


@lru_cache(maxsize=1 << 6)
def _normalize_header(path: Path, header: tuple[str, ...]) -> tuple[str, ...]:
    """A first column without a name is the index that pandas writes, and gets pandas' name."""
    names = [normalize_column_name(name) for name in header]
    names[:1] = [name or "unnamed_0" for name in names[:1]]
    seen: set[str] = set()
    for name in filter(None, names):
        if name in seen:
            raise RedcubeError(f"{path} has two columns named {name}. Rename or remove one.")
        seen.add(name)
    return tuple(names)


def _create_cells(names: Sequence[str], values: Iterable[Any]) -> Json:
    return {
        name: (value.strip() or None) if isinstance(value, str) else value
        for name, value in zip(names, values, strict=False)
        if name
    }
