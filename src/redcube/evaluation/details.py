"""The `details` file of `score` and `evaluate`: one row for each graded question."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from redcube.data.store import Split
from redcube.evaluation.prediction_files import DetailRow, require_output_path, write_rows
from redcube.utils.types import PathLike


def require_details_path(path: PathLike | None) -> None:
    if path is not None:
        require_output_path(Path(path), DetailRow)


def write_details(
    path: PathLike, split: Split, replies: Sequence[str | None], answers: Sequence[str | None]
) -> None:
    """Write the questions of `split` that have both a label and an entry in `answers`."""
    write_rows(Path(path), DetailRow, _generate_rows(split, replies, answers))


def _generate_rows(
    split: Split, replies: Sequence[str | None], answers: Sequence[str | None]
) -> Iterator[DetailRow]:
    filenames = split.example_table["filename"].to_pylist()
    questions = split.question_table.select(["id", "source_id", "text", "answer"]).to_pylist()
    rows = zip(questions, split.example_rows, replies, answers, strict=True)
    for question, example_row, reply, answer in rows:
        if answer is not None and question["answer"] is not None:
            yield DetailRow(
                question_index=question["id"],
                source_id=question["source_id"],
                image=filenames[example_row],
                question=question["text"],
                reply=reply,
                extracted_answer=answer or None,
                expected_answer=question["answer"],
                correct=answer == question["answer"],
                split=split.name,
            )
