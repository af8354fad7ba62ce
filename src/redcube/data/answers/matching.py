"""List the ways in which the rows of an answer file can be matched to the questions of a split."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from redcube.data import fields
from redcube.data.answers.columns import GENERIC_ID, Columns, get_cells, is_filename
from redcube.data.answers.question_index import QuestionIndex
from redcube.data.tables import Row, Table
from redcube.utils.errors import RedcubeError

ROW_ORDER = "row order"
ROW_NUMBER_COLUMNS = ("doc_id", "index", "idx")
PREFIXED_NUMBER = re.compile(r"(\D*)(\d{1,18})(?:\.0)?")
DIGITS = re.compile(r"(\d{1,18})")
ADD_KEY_HINT = (
    "Add a question_index column or image and question columns, "
    "or name the key with --columns id=NAME."
)


@dataclass(frozen=True)
class Alignment:
    """One assignment of the file's rows to questions."""

    index: QuestionIndex
    question_rows: list[int]
    """For each row of the file, the row of its question in the split."""
    matched_by: str
    is_positional: bool = False
    """Whether it assumes an order or a numbering that redcube did not assign."""

    def __str__(self) -> str:
        return f"{self.index.split.name} by {self.matched_by}"


Strategy = Callable[[], Alignment]


def find_alignments(table: Table, columns: Columns, index: QuestionIndex) -> list[Alignment]:
    """Return the distinct alignments that fit every image and question in `table`.

    Raises:
        RedcubeError: If there is none, with the first row that does not fit.
    """
    matcher = _Matcher(table, columns, index)
    if matcher.has_distinct_texts() and not matcher.has_known_image():
        # Tools such as VLMEvalKit rename the images. The questions still verify each row.
        matcher = _Matcher(table, replace(columns, image=""), index)
    alignments: dict[tuple[int, ...], Alignment] = {}
    errors = []
    for strategy in matcher.generate_strategies():
        try:
            alignment = strategy()
            alignments.setdefault(tuple(alignment.question_rows), alignment)
        except RedcubeError as error:
            errors.append(error)
    if not alignments:
        raise errors[0]
    return list(alignments.values())


@dataclass(frozen=True)
class _Matcher:
    table: Table
    columns: Columns
    index: QuestionIndex

    def generate_strategies(self) -> Iterator[Strategy]:
        """Yield the strategies for the most specific key that the file has."""
        columns = self.columns
        if columns.question_id:
            yield partial(self.match_by_id, columns.question_id)
            if columns.question_id != "question_index":
                yield from self.generate_numbered_strategies(columns.question_id)
        elif columns.image and columns.question:
            yield self.match_by_content
        elif columns.question and self.has_unique_texts():
            yield self.match_by_text
        elif columns.image and len(self.index) == len(set(self.index.split.example_rows)):
            yield self.match_by_image
        else:
            for column in columns.generic_ids:
                yield partial(self.match_by_id, column)
                yield from self.generate_numbered_strategies(column)
            has_texts = self.has_distinct_texts()
            if has_texts or not columns.generic_ids:
                yield partial(self.match_by_order, has_texts)

    def generate_numbered_strategies(self, column: str) -> Iterator[Strategy]:
        """Read keys such as `7` or `request-7` as question ids and as row numbers."""
        cells = list(map(str, get_cells(self.table, column)))
        if all(cell in self.index.rows_by_source_id for cell in cells):
            return
        numbers, affixes = _parse_numbered_keys(cells)
        split = self.index.split
        named_splits = set(re.findall(r"[^\W_]+", affixes)).intersection(split.data.split_names)
        if not numbers or named_splits - {split.name}:
            return
        if affixes and not self.index.rows_by_source_id:
            rows = iter(numbers)
            yield lambda: self.align(lambda _: self.index.find_by_id(column, next(rows)), column)
        first = min(numbers)
        count = len(self.index)
        is_complete = sorted(numbers) == list(range(first, first + count))
        if column in ROW_NUMBER_COLUMNS or (is_complete and first == 0 and column in GENERIC_ID):
            yield partial(self.match_by_position, numbers, f"{column} as a row number")
        if first == 1 and column != "doc_id" and (is_complete or self.index.ids[:1] == [0]):
            positions = [number - 1 for number in numbers]
            yield partial(self.match_by_position, positions, f"{column} as a row number from 1")

    def has_distinct_texts(self) -> bool:
        return len(set(map(str, get_cells(self.table, self.columns.question)))) > 1

    def has_known_image(self) -> bool:
        return any(map(self.index.has_image_named, get_cells(self.table, self.columns.image)))

    def has_unique_texts(self) -> bool:
        texts = get_cells(self.table, self.columns.question)
        return all(len(self.index.find_by_text(text)) == 1 for text in texts)

    def match_by_id(self, column: str) -> Alignment:
        return self.align(lambda row: self.index.find_by_id(column, row.cells.get(column)), column)

    def match_by_text(self) -> Alignment:
        column = self.columns.question
        return self.align(lambda row: self.index.find_by_text(row.cells[column])[0], column)

    def match_by_image(self) -> Alignment:
        def find_question(row: Row) -> int:
            image = row.cells.get(self.columns.image)
            if not (questions := self.index.find_by_image(image)):
                raise RedcubeError(f"{self.index.split} has no question about {image}.")
            return questions[0]

        return self.align(find_question, self.columns.image)

    def match_by_content(self) -> Alignment:
        image = self.columns.image
        question = self.columns.question
        use_counts: Counter[int] = Counter()

        def find_question(row: Row) -> int:
            prompt = fields.parse_normalized_text("question", row.cells.get(question))
            rows = self.index.find_by_content(row.cells.get(image), prompt)
            # A question that is asked twice about one image takes its answers in turn.
            use_counts[rows[0]] += 1
            return rows[min(use_counts[rows[0]], len(rows)) - 1]

        return self.align(find_question, f"{image} and {question}")

    def match_by_order(self, has_texts: bool) -> Alignment:
        row_count = len(self.table.rows)
        ids = self.index.ids
        positions = sorted(range(len(ids)), key=ids.__getitem__)
        if row_count != len(ids):
            problem = f"it has {row_count:,} rows for {len(ids):,} questions"
        elif column := self.find_reordered_key(positions):
            problem = f"its column {column} shows that the rows are in another order"
        else:
            return self.match_by_position(positions if has_texts else range(row_count), ROW_ORDER)
        raise RedcubeError(
            f"Cannot match {self.table.path} to {self.index.split} by order: {problem}. "
            + ADD_KEY_HINT
        )

    def match_by_position(self, positions: Sequence[int], matched_by: str) -> Alignment:
        index = self.index
        if max(positions) >= len(index):
            problem = f"it has only {len(index):,} questions"
        elif not self.columns.question and index.ids != sorted(index.ids):
            problem = "the split stores its questions in another order than they were imported in"
        else:
            rows = iter(positions)
            return self.align(lambda _: next(rows), matched_by)
        raise RedcubeError(
            f"Cannot match {self.table.path} to {index.split} by {matched_by}: {problem}. "
            + ADD_KEY_HINT
        )

    def find_reordered_key(self, positions: Sequence[int]) -> str:
        """Return a column of any name whose cells identify the questions, in another order."""
        index = self.index
        filenames = [index.filenames[example] for example in index.split.example_rows]
        keys: list[Sequence[Any]] = [index.ids, index.source_ids, index.texts, filenames]
        keys = [[key[position] for position in positions] for key in keys]
        keys += [range(len(index)), range(1, len(index) + 1)]
        expected_keys = [list(map(_normalize_key, key)) for key in keys]
        for column in self.table.columns:
            if column == self.columns.prediction or column in self.columns.truths:
                continue
            cells = list(map(_normalize_key, get_cells(self.table, column)))
            if cells not in expected_keys and Counter(cells) in map(Counter, expected_keys):
                return column
        return ""

    def align(self, find_question: Callable[[Row], int], matched_by: str) -> Alignment:
        question_rows = []
        for row in self.table.rows:
            with fields.locate_errors(f"{self.table.path}, {row.line}"):
                question_rows.append(find_question(row))
                self.verify_row(row, question_rows[-1])
        columns = self.columns
        has_exact_key = (
            columns.question
            or matched_by in ("question_index", columns.image)
            or "id" in columns.overridden_roles
        )
        return Alignment(self.index, question_rows, matched_by, is_positional=not has_exact_key)

    def verify_row(self, row: Row, question: int) -> None:
        prompt = row.cells.get(self.columns.question)
        image = row.cells.get(self.columns.image)
        if prompt is not None and not self.index.is_asked_by(question, _get_text(prompt)):
            column = self.columns.question
        elif is_filename(image) and not self.index.is_about(question, image):
            column = self.columns.image
        else:
            return
        raise RedcubeError(
            f"The column {column} does not fit {self.index.describe(question)}. "
            "Check the split, the ids and the order."
        )


def _get_text(prompt: Any) -> str:
    """A prompt may be a list of messages, whose representation includes the question."""
    return fields.parse_normalized_text(
        "question", prompt if isinstance(prompt, str) else str(prompt)
    )


def _normalize_key(cell: Any) -> str:
    match = PREFIXED_NUMBER.fullmatch(str(cell))
    return str(int(match[2])) if match else str(cell)


def _parse_numbered_keys(keys: Sequence[str]) -> tuple[list[int], str]:
    """Return the one number that varies in keys like `gpt4-7-run1`, and the text around it."""
    parts = [DIGITS.split(key.removesuffix(".0")) for key in keys]
    if len(set(map(len, parts))) > 1 or len(parts[0]) == 1:
        return [], ""
    columns = list(zip(*parts, strict=True))
    varying = [index for index, column in enumerate(columns) if len(set(column)) > 1]
    index = varying[0] if varying else len(columns) - 2
    if len(varying) > 1 or index % 2 == 0:
        return [], ""
    return list(map(int, columns[index])), "".join(parts[0][:index] + parts[0][index + 1 :])
