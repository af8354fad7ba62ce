"""Read another system's answer file, and assign its replies to the questions of one split."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from redcube.data.answers.columns import Columns, get_cells, read_answer_table
from redcube.data.answers.matching import find_alignments
from redcube.data.answers.plausibility import Evidence, choose_alignment
from redcube.data.answers.question_index import QuestionIndex
from redcube.data.answers.replies import get_reply_text
from redcube.data.store import Dataset, Split
from redcube.data.tables import ColumnOverrides, Table
from redcube.utils.errors import RedcubeError
from redcube.utils.types import PathLike

DEFAULT_SPLIT = "test"


@dataclass(frozen=True)
class Submission:
    """An answer file's content, with one entry in each list for each question row of `split`."""

    split: Split
    replies: list[str | None]
    """None where the file has no row."""
    answers: list[str | None]
    """The canonical answers. None where there is no reply, or it has no single answer."""
    prediction_column: str
    matched_by: str
    other_split_row_count: int


def read_submission(
    file: PathLike, data: Dataset, split_name: str | None, overrides: ColumnOverrides | None = None
) -> Submission:
    """Match `file` to the split `split_name`, or if that is None, to the one split that it fits."""
    table, columns = read_answer_table(Path(file), overrides)
    row_count = len(table.rows)
    table, split_name = _select_split_rows(table, columns, data, split_name)
    if split_name:
        evidence = choose_alignment(_collect_evidence(table, columns, data[split_name]))
        _require_no_better_split(evidence, data)
    else:
        evidence = choose_alignment(_collect_evidence_in_any_split(table, columns, data))
    evidence.require_matching_types(is_split_inferred=not split_name and len(data.split_names) > 1)
    evidence.require_model_column()
    index = evidence.alignment.index
    replies: list[str | None] = [None] * len(index)
    answers: list[str | None] = [None] * len(index)
    lines: dict[int, str] = {}
    for row, question in zip(table.rows, evidence.alignment.question_rows, strict=True):
        reply = get_reply_text(row.cells.get(columns.prediction))
        answer = index.extract_answer(question, reply)
        if answers[question] is None:  # a failed request may have been retried
            replies[question] = reply
            answers[question] = answer
            lines[question] = row.line
        elif answer not in (None, answers[question]):
            raise RedcubeError(
                f"{table.path}, {row.line}: This answers the same question as {lines[question]}, "
                "but differently. Keep one row for each question."
            )
    return Submission(
        split=index.split,
        replies=replies,
        answers=answers,
        prediction_column=columns.prediction,
        matched_by=evidence.alignment.matched_by,
        other_split_row_count=row_count - len(table.rows),
    )


def _select_split_rows(
    table: Table, columns: Columns, data: Dataset, split_name: str | None
) -> tuple[Table, str | None]:
    """Keep the rows of one split, if the file's split column or its ids assign rows to splits."""
    known_names = {name.lower(): name for name in data.split_names}
    cells = get_cells(table, columns.split)
    if not columns.split and (id_splits := _find_splits_by_id(table, columns, data)):
        cells = id_splits
        split_name = split_name or (DEFAULT_SPLIT if DEFAULT_SPLIT in id_splits else None)
    names = [known_names.get(str(cell or table.metadata.get("split")).lower()) for cell in cells]
    stated_names = sorted(set(filter(None, names)))
    if not stated_names:
        return table, split_name
    if split_name is None and len(stated_names) == 1:
        split_name = stated_names[0]
    if split_name not in stated_names:
        problem = f"not of {split_name}" if split_name else "so choose one with --split"
        raise RedcubeError(
            f"{table.path} has rows of the split {' and '.join(stated_names)}, {problem}."
        )
    rows = [
        row
        for row, cell, name in zip(table.rows, cells, names, strict=True)
        if name == split_name or cell is None
    ]
    return replace(table, rows=rows), split_name


def _find_splits_by_id(table: Table, columns: Columns, data: Dataset) -> list[str]:
    """Return each row's split, if the ids span several splits and each is in exactly one."""
    if not columns.question_id:
        return []
    indices = [QuestionIndex(split) for split in data]
    split_names = []
    for cell in get_cells(table, columns.question_id):
        names = [index.split.name for index in indices if index.has_id(columns.question_id, cell)]
        if len(names) != 1:
            return []
        split_names += names
    return split_names if len(set(split_names)) > 1 else []


def _collect_evidence(table: Table, columns: Columns, split: Split) -> list[Evidence]:
    candidates = []
    errors = []
    for alignment in find_alignments(table, columns, QuestionIndex(split)):
        evidence = Evidence(table, columns, alignment)
        try:
            evidence.require_matching_truths()
            candidates.append(evidence)
        except RedcubeError as error:
            errors.append(error)
    if not candidates:
        raise errors[0]
    return candidates


def _collect_evidence_in_any_split(table: Table, columns: Columns, data: Dataset) -> list[Evidence]:
    candidates: list[Evidence] = []
    errors: dict[str, RedcubeError] = {}
    for split in data:
        try:
            candidates += _collect_evidence(table, columns, split)
        except RedcubeError as error:
            errors[split.name] = error
    if candidates:
        return candidates
    cause = errors.get(DEFAULT_SPLIT) or next(iter(errors.values()))
    raise RedcubeError(f"{cause}{_describe_other_splits(list(errors))}")


def _describe_other_splits(names: Sequence[str]) -> str:
    if len(names) == 1:
        return ""
    return f" No other split fits either ({', '.join(names)}): --split shows the cause for each."


def _require_no_better_split(evidence: Evidence, data: Dataset) -> None:
    """Question ids repeat in every split, so they alone do not show that a split is right."""
    table = evidence.table
    columns = evidence.columns
    split = evidence.alignment.index.split
    if columns.question:
        return
    alternatives: list[Evidence] = []
    for name in data.split_names:
        if name != split.name:
            with suppress(RedcubeError):
                alternatives += _collect_evidence(table, columns, data[name])
    for other in alternatives:
        if other.outperforms(evidence):
            raise RedcubeError(
                f"The replies in {table.path} answer the questions of the split "
                f"{other.alignment.index.split.name}, not those of {split.name}. Check --split."
            )
