"""Use the replies themselves to detect a wrong split, a wrong order or a wrong column.

These checks only choose among alignments or refuse a file. They never change a grade.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from redcube.data import tables
from redcube.data.answers.columns import KNOWN_NAMES, MODEL_OUTPUT, PREDICTION, PROMPT, Columns
from redcube.data.answers.extraction import extract_from_space
from redcube.data.answers.matching import ADD_KEY_HINT, ROW_ORDER, Alignment
from redcube.data.answers.normalize import normalize_spelling
from redcube.data.answers.replies import get_reply_text
from redcube.data.tables import Table
from redcube.utils.errors import RedcubeError

SAMPLE_ROW_COUNT = 1_000
STRONG_EVIDENCE_Z_SCORE = 3.5
WEAK_EVIDENCE_Z_SCORE = 1.0
MIN_TYPED_ROW_COUNT = 5
MIN_PERFECT_MATCH_ROW_COUNT = 12
MAX_TRUTH_MISMATCH_FRACTION = 0.05
MAX_WRONG_TYPE_FRACTION = 0.2
MIN_TRUTH_ACCURACY = 0.99
"""A column that scores this well may be the truth."""
METADATA_COLUMNS = (
    *PROMPT,
    *("correct", "is_correct", "exact_match", "score", "hit", "family", "entropy", "type"),
    *("program", "scene", "split", "extracted_answer", "unnamed_0"),
)
MIN_PROSE_WORDS = 3


@dataclass
class Evidence:
    """How well a sample of the file's rows fits the questions that `alignment` gives them."""

    table: Table
    columns: Columns
    alignment: Alignment

    @cached_property
    def sample(self) -> list[tuple[tables.Row, int]]:
        """Random pairs of a row and its question, the same rows for every alignment."""
        rows = self.table.rows
        questions = self.alignment.question_rows
        positions = np.random.default_rng(0).permutation(len(rows))[:SAMPLE_ROW_COUNT]
        return [(rows[position], questions[position]) for position in positions]

    @cached_property
    def labels(self) -> list[str | None]:
        return [self.alignment.index.labels[question] for _, question in self.sample]

    @cached_property
    def predictions(self) -> list[str | None]:
        return self.extract_column(self.columns.prediction)

    @cached_property
    def gains(self) -> NDArray[np.int64]:
        """For each reply, how much better it fits its question than a random other question.

        A reply has one point for an answer of the right type, and another for the right answer.
        """
        index = self.alignment.index
        questions = [question for _, question in self.sample]
        other_questions = questions[1:] + questions[:1]
        replies = self.get_texts(self.columns.prediction)
        other_answers = list(map(index.extract_answer, other_questions, replies))
        points = [
            [(answer is not None) * (1 + (answer == index.labels[row])) for answer, row in pairs]
            for pairs in (
                zip(self.predictions, questions, strict=True),
                zip(other_answers, other_questions, strict=True),
            )
        ]
        return np.subtract(points[0], points[1])

    def get_texts(self, column: str) -> list[str]:
        return [get_reply_text(row.cells.get(column)) for row, _ in self.sample]

    def extract_column(self, column: str) -> list[str | None]:
        questions = (question for _, question in self.sample)
        return list(map(self.alignment.index.extract_answer, questions, self.get_texts(column)))

    def outperforms(self, other: "Evidence", z_score: float = STRONG_EVIDENCE_Z_SCORE) -> bool:
        """Whether the replies fit this alignment better than both chance and `other`."""
        if self._fits_every_type() and other.predictions.count(None) > len(self.sample) / 2:
            return True
        # A few rows cannot reach a high z-score, but chance does not get them all right.
        if (
            len(self.sample) >= MIN_PERFECT_MATCH_ROW_COUNT
            and self.matches_all_labels
            and not other.matches_all_labels
        ):
            z_score = min(z_score, WEAK_EVIDENCE_Z_SCORE)
        return min(map(_compute_z_score, [self.gains, self.gains - other.gains])) > z_score

    def require_matching_truths(self) -> None:
        """The file's own true answers must be those of the split."""
        index = self.alignment.index
        for column in self.columns.truths:
            has_word_labels = not all(label.isdecimal() for label in self.labels if label)
            if has_word_labels and all(map(str.isdecimal, self.get_texts(column))):
                continue  # class indices
            answers = self.extract_column(column)
            # These two names are also used for the answer that was extracted from the reply.
            may_be_derived = column in ("answer", "label")
            mismatches = [
                (row, question, text)
                for (row, question), text, answer, label, prediction in zip(
                    self.sample,
                    self.get_texts(column),
                    answers,
                    self.labels,
                    self.predictions,
                    strict=True,
                )
                if label not in (None, answer)
                and (answer or normalize_spelling(text) in index.spaces.labels)
                and not (may_be_derived and answer == prediction)
            ]
            if len(mismatches) > MAX_TRUTH_MISMATCH_FRACTION * len(self.sample):
                row, question, text = mismatches[0]
                raise RedcubeError(
                    f"{self.table.path}, {row.line}: The column {column} has {text!r:.80}, but the "
                    f"true answer to {index.describe(question)} is {index.labels[question]!r}. "
                    "Check the split, the ids and the order, or choose the model's column with "
                    "--columns prediction=NAME."
                )

    def require_matching_types(self, is_split_inferred: bool) -> None:
        """Rows in another order give many replies that answer another type of question."""
        is_unverified_split = is_split_inferred and not self.columns.question
        if not (self.alignment.is_positional or is_unverified_split):
            return
        has_key = self.alignment.matched_by != ROW_ORDER
        if has_key and _compute_z_score(self.gains) > STRONG_EVIDENCE_Z_SCORE:
            return
        spaces = self.alignment.index.spaces.spaces
        reply_types = [
            tuple(extract_from_space(reply, space, "") is not None for space in spaces)
            for reply in self.get_texts(self.columns.prediction)
        ]
        wrong_type_count = sum(
            any(types) and answer is None and label is not None
            for types, answer, label in zip(reply_types, self.predictions, self.labels, strict=True)
        )
        is_constant_type = len(set(filter(any, reply_types))) < 2
        if not is_constant_type and wrong_type_count > MAX_WRONG_TYPE_FRACTION * len(self.sample):
            raise RedcubeError(
                f"Matched to {self.alignment}, {wrong_type_count:,} of {len(self.sample):,} "
                f"sampled replies in {self.table.path} answer another type of question. "
                "The split, the numbering or the order seems wrong. If it is right, give --split "
                "and a question_index column."
            )

    def require_model_column(self) -> None:
        """A 100% accurate column is probably the labels if another one could be predictions."""
        column = self.columns.prediction
        if column in MODEL_OUTPUT or "prediction" in self.columns.overridden_roles:
            return
        if not self.matches_all_labels:
            return
        for other in self.table.columns:
            if other != column and other not in METADATA_COLUMNS and self._may_hold_replies(other):
                raise RedcubeError(
                    f"In {self.table.path}, the column {column} equals the truth, and the column "
                    f"{other} may hold the model's replies. "
                    "Choose the one to grade with --columns prediction=NAME."
                )

    @cached_property
    def matches_all_labels(self) -> bool:
        """Whether the prediction column equals the labels wherever it is not blank."""
        rows = zip(
            self.get_texts(self.columns.prediction), self.predictions, self.labels, strict=True
        )
        correct = [answer == label for text, answer, label in rows if label and text]
        return sum(correct) >= MIN_TRUTH_ACCURACY * len(correct) > 0

    def _fits_every_type(self) -> bool:
        is_varied = len(set(self.predictions)) > 2 and len(self.sample) >= MIN_TYPED_ROW_COUNT
        return is_varied and None not in self.predictions

    def _may_hold_replies(self, column: str) -> bool:
        if column in KNOWN_NAMES and column not in (*tables.TRUTH, *PREDICTION):
            return False
        if column in (self.columns.question_id, self.columns.question, self.columns.image):
            return False
        answers = self.extract_column(column)
        texts = self.get_texts(column)
        if answers == self.predictions:
            return False
        index = self.alignment.index
        prose = (
            len(text.split()) >= MIN_PROSE_WORDS and not index.is_asked_by(question, text)
            for text, (_, question) in zip(texts, self.sample, strict=True)
        )
        is_failed_run = column == "error" and any(texts)
        is_unreadable = not any(texts) or any(not t.isascii() or t in list("ABCDE") for t in texts)
        if is_failed_run or (is_unreadable and column != "error"):
            return True
        is_numeric = all(text.replace(".", "", 1).isdecimal() for text in texts if text)
        # Token counts and latencies are numbers too, but rarely the right ones.
        if is_numeric:
            return any(a and a == label for a, label in zip(answers, self.labels, strict=True))
        return any(answers) or any(prose)


def choose_alignment(candidates: Sequence[Evidence]) -> Evidence:
    """Return the candidate that the replies identify, or else the only one that is complete."""

    def get_competitors(candidate: Evidence) -> list[Evidence]:
        return [other for other in candidates if other is not candidate]

    for candidate in candidates:
        if all(map(candidate.outperforms, get_competitors(candidate))):
            return candidate
    complete = [
        candidate
        for candidate in candidates
        if len(set(candidate.alignment.question_rows)) == len(candidate.alignment.index)
    ]
    if len(complete) == 1 and not any(
        competitor.outperforms(complete[0], WEAK_EVIDENCE_Z_SCORE)
        for competitor in get_competitors(complete[0])
    ):
        return complete[0]
    split_names = {candidate.alignment.index.split.name for candidate in candidates}
    options = "; ".join(str(candidate.alignment) for candidate in candidates)
    raise RedcubeError(
        f"{candidates[0].table.path} can be matched in several ways: {options}. "
        + ("Name its split with --split." if len(split_names) > 1 else ADD_KEY_HINT)
    )


def _compute_z_score(differences: NDArray[np.int64]) -> float:
    """The statistic of a sign-flip test that the mean of `differences` is 0."""
    return float(differences.sum() / max(1.0, np.sqrt((differences**2).sum())))
