"""Write the rows of `predict` and of `--details` in the format that the file's extension names."""

import csv
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TextIO

from filelock import FileLock, Timeout

from redcube.storage.atomic import write_atomically
from redcube.utils.errors import RedcubeError

MAX_HEADER_BYTES = 100_000
FORMULA_PATTERN = re.compile(r"(?![-+]?\d+(\.\d+)?\Z)\s*[-+=@]")
"""Matches text that a spreadsheet would evaluate. A signed number is not a formula."""


class PredictionRow(NamedTuple):
    question_index: int
    image: str
    question: str
    answer: str
    entropy: float
    split: str


class DetailRow(NamedTuple):
    question_index: int
    source_id: str | None
    image: str
    question: str
    reply: str | None
    extracted_answer: str | None
    expected_answer: str
    correct: bool
    split: str


Row = PredictionRow | DetailRow
RowType = type[PredictionRow] | type[DetailRow]


def require_output_path(path: Path, row_type: RowType) -> None:
    """Raise `RedcubeError` if `path` has an unknown extension, or is not a file of `row_type`."""
    if path.suffix.lower() not in WRITERS:
        raise RedcubeError(
            f"The extension selects the format, and {path} has none of {', '.join(WRITERS)}."
        )
    if path.exists() and not _contains_rows(path, row_type):
        raise RedcubeError(f"{path} already holds something else. Choose another file.")


def write_rows(path: Path, row_type: RowType, rows: Iterable[Row]) -> None:
    """Replace `path` with `rows` atomically, or raise `RedcubeError` if it is being written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock_path = path.with_name(f".{path.name}.lock")
    try:
        with FileLock(lock_path, blocking=False), write_atomically(path) as temporary_path:
            with temporary_path.open("w", encoding="utf-8", errors="replace", newline="") as file:
                WRITERS[path.suffix.lower()](file, rows)
            require_output_path(path, row_type)  # Another file may have been created meanwhile.
    except Timeout:
        raise RedcubeError(f"Another command is writing to {path}.") from None
    finally:
        with suppress(OSError), FileLock(lock_path, blocking=False):
            lock_path.unlink()


def _write_json_lines(file: TextIO, rows: Iterable[Row]) -> None:
    file.writelines(json.dumps(row._asdict()) + "\n" for row in rows)


def _write_json_array(file: TextIO, rows: Iterable[Row]) -> None:
    file.write("[")
    for index, row in enumerate(rows):
        file.write((",\n" if index else "") + json.dumps(row._asdict()))
    file.write("]\n")


def _write_delimited(file: TextIO, rows: Iterable[Row], delimiter: str) -> None:
    writer = csv.writer(file, delimiter=delimiter)
    for index, row in enumerate(rows):
        if not index:
            writer.writerow(row._fields)
        # `./` escapes a file name and leaves it a path to the same file.
        escaped = row._replace(image=_escape_formula(row.image, "./"))
        writer.writerow(
            _escape_formula(cell) if isinstance(cell, str) else cell for cell in escaped
        )


def _escape_formula(text: str, prefix: str = "'") -> str:
    return prefix + text if FORMULA_PATTERN.match(text) else text


def _contains_rows(path: Path, row_type: RowType) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        first_line = file.readline(MAX_HEADER_BYTES).decode(errors="replace")
    is_header = tuple(re.split("[,\t]", first_line.strip())) == row_type._fields
    # Older prediction files lack `split`.
    json_keys = (f'"{name}": ' for name in row_type._fields if name != "split")
    return not first_line or is_header or all(key in first_line for key in json_keys)


WRITERS: dict[str, Callable[[TextIO, Iterable[Row]], None]] = {
    ".jsonl": _write_json_lines,
    ".json": _write_json_array,
    ".csv": partial(_write_delimited, delimiter=","),
    ".tsv": partial(_write_delimited, delimiter="\t"),
}
