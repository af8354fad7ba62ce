"""The `score` command."""

from dataclasses import dataclass, replace

from redcube.data.answers.reading import read_submission
from redcube.data.store import Dataset
from redcube.data.tables import ColumnOverrides
from redcube.evaluation.details import require_details_path, write_details
from redcube.evaluation.metrics import Scores, compute_scores, require_answers
from redcube.utils.types import PathLike


@dataclass(frozen=True)
class ScoreResult(Scores):
    prediction_column: str
    matched_by: str
    """The columns that identified each row's question, or `row order`."""
    missing: int
    """Questions that the file has no row for."""
    rows_of_other_splits: int
    """Rows that were not graded because they belong to another split."""


def score(
    file: PathLike,
    *,
    data: PathLike,
    split: str | None = None,
    columns: ColumnOverrides | None = None,
    only_submitted: bool = False,
    details: PathLike | None = None,
) -> ScoreResult:
    """Grade another system's replies, which may be free text.

    Args:
        file: A CSV, TSV, xlsx, Parquet, JSON or JSON Lines file with one row for each reply.
        data: The data directory that holds the questions.
        split: The split that the file answers. By default, the one split that it fits.
        columns: Column names by role, such as `{"prediction": "llava"}`. The roles are
            `prediction`, `id`, `image`, `question`, `truth` and `split`.
        only_submitted: Grade only the questions that the file has. By default the others count
            as wrong, so that leaving out a hard question cannot raise the score.
        details: A CSV, TSV, JSON or JSON Lines file to write each question's reply, extracted
            answer and expected answer to.
    """
    require_details_path(details)
    dataset = Dataset(data)
    if split is not None:
        require_answers(dataset[split])
    submission = read_submission(file, dataset, split, columns)
    scored_split = submission.split
    require_answers(scored_split)
    has_label = scored_split.question_table["answer"].is_valid().to_numpy()
    is_answerable = scored_split.has_image[scored_split.example_rows] & has_label
    answers = [
        None if reply is None else answer or ""
        for reply, answer in zip(submission.replies, submission.answers, strict=True)
    ]
    missing_rows = [
        row for row, answer in enumerate(answers) if answer is None and is_answerable[row]
    ]
    for row in () if only_submitted else missing_rows:
        answers[row] = ""
    scores = compute_scores(scored_split, answers)
    if details is not None:
        write_details(details, scored_split, submission.replies, answers)
    if only_submitted:
        scores = replace(scores, skipped=scores.skipped - len(missing_rows))
    return ScoreResult(
        **vars(scores),
        prediction_column=submission.prediction_column,
        matched_by=submission.matched_by,
        missing=len(missing_rows),
        rows_of_other_splits=submission.other_split_row_count,
    )
