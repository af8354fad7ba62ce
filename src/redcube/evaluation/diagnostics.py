"""Metrics for a report's plots. They read target labels, which adaptation never accesses.

Each metric is computed on a capped number of a split's first images, which bounds its cost.
"""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from redcube.data.store import Question, Split
from redcube.evaluation.metrics import Scores
from redcube.evaluation.predictions import (
    Prediction,
    compute_sampled_accuracy,
    generate_predictions,
    grade_predictions,
)
from redcube.inference.predictor import IndexArray, TorchPredictor, compute_entropy
from redcube.inference.run import Run, get_snapshot_path, load_weights
from redcube.logic import compute_answer

MAX_EVALUATION_IMAGES = 2_000
SNAPSHOT_IMAGES = 400
PROPOSAL_IMAGES = 600
PROPOSALS_PER_IMAGE = 6

# Outcome names, keyed by (the first run is correct, the last run is correct).
OUTCOME_NAMES = {
    (False, True): "fixed",
    (False, False): "still wrong",
    (True, False): "broken",
    (True, True): "still right",
}


def get_gradable_rows(split: Split) -> IndexArray:
    """Return the rows of the questions that have both an image and a label."""
    has_label = split.question_table["answer"].is_valid().to_numpy()
    return np.flatnonzero(has_label & split.has_image[split.example_rows])


@dataclass(frozen=True)
class SplitEvaluation:
    """A model's predictions and scores on the first images of a split."""

    scores: Scores
    predicted: dict[int, Prediction]
    """Keyed by question row, for the questions that have a label."""
    correct: dict[int, bool]
    image_rows: IndexArray
    """The example rows of those questions."""

    @property
    def image_count(self) -> int:
        return len(self.image_rows)

    @classmethod
    def from_predictor(
        cls, predictor: TorchPredictor, split: Split, max_images: int = MAX_EVALUATION_IMAGES
    ) -> Self:
        all_predictions = list(generate_predictions(predictor, split, max_images))
        labels = split.question_table["answer"][: all_predictions[-1].row + 1].to_pylist()
        predicted = {p.row: p for p in all_predictions if labels[p.row] is not None}
        correct = {row: one.answer == labels[row] for row, one in predicted.items()}
        image_rows = np.unique(split.example_rows[list(predicted)])
        return cls(grade_predictions(split, all_predictions), predicted, correct, image_rows)


def group_rows_by_outcome(evaluations: Sequence[SplitEvaluation]) -> dict[str, list[int]]:
    """Group question rows by how correctness changes from the first evaluation to the last.

    The keys are the values of `OUTCOME_NAMES`, or `wrong` and `right` for a single evaluation.
    """
    rows: dict[tuple[bool, bool], list[int]] = defaultdict(list)
    for row, was_correct in evaluations[0].correct.items():
        rows[was_correct, evaluations[-1].correct[row]].append(row)
    if len(evaluations) == 1:
        return {"wrong": rows[False, False], "right": rows[True, True]}
    return {name: rows[transition] for transition, name in OUTCOME_NAMES.items()}


class ProposalPair(NamedTuple):
    row: int
    question: str
    said: str
    truth: str | None


@dataclass(frozen=True)
class ProposalDiagnostics:
    """Training questions paired with target images, valid or not (DisCo's Figure 3)."""

    entropies: NDArray[np.float64]
    valid: NDArray[np.bool_]
    """Whether the question is well posed on the image's scene."""
    correct: NDArray[np.bool_]
    """Whether it is well posed and the model's answer is the executor's."""
    pairs: Sequence[ProposalPair]

    @classmethod
    def from_run(cls, predictor: TorchPredictor, training: Split, target: Split) -> Self | None:
        """Evaluate `predictor` on questions of `training` paired with images of `target`.

        Return None unless `training` has programs and `target` has scenes with their concepts.
        """
        rows, questions = _sample_proposals(training, target)
        if not questions or _get_concepts(training) - _get_concepts(target):
            return None
        log_probs = predictor.predict_log_probs(target.images, rows, questions)
        predicted_answers = [
            predictor.vocabulary.answers[answer_id]
            for answer_id in log_probs.argmax(dim=1).tolist()
        ]
        scenes = {row: target.scene(row) for row in np.unique(rows).tolist()}
        labels = [
            compute_answer(question.program, scene)
            if question.program and (scene := scenes[row])
            else None
            for row, question in zip(rows.tolist(), questions, strict=True)
        ]
        texts = [question.text for question in questions]
        pairs = list(map(ProposalPair, rows.tolist(), texts, predicted_answers, labels))
        return cls(
            compute_entropy(log_probs).double().numpy(),
            np.array([pair.truth is not None for pair in pairs]),
            np.array([pair.said == pair.truth for pair in pairs]),
            pairs,
        )

    def compute_rates(self, cutoffs: NDArray[np.float64]) -> "ProposalRates":
        accepted = self.entropies <= cutoffs[:, None]
        counts = accepted.sum(axis=1)
        denominators = np.where(counts > 0, counts, np.nan)
        return ProposalRates(
            accepted=counts / len(self.entropies),
            valid=(accepted & self.valid).sum(axis=1) / denominators,
            correct=(accepted & self.correct).sum(axis=1) / denominators,
        )


@dataclass(frozen=True)
class ProposalRates:
    """Per entropy cutoff: the fraction of pairs accepted, and of those, valid and correct.

    `valid` and `correct` are NaN where no pair is accepted.
    """

    accepted: NDArray[np.float64]
    valid: NDArray[np.float64]
    correct: NDArray[np.float64]


def _get_concepts(split: Split) -> set[str]:
    schema = split.data.schema
    return {*schema.attributes, *schema.relations} if schema else set()


def _sample_proposals(training: Split, target: Split) -> tuple[IndexArray, list[Question]]:
    has_image_and_scene = target.has_image & target.example_table["scene"].is_valid().to_numpy()
    has_program = training.question_table["program"].is_valid().to_numpy()
    source_rows = np.unique(training.example_rows[has_program])
    rows: list[int] = []
    questions: list[Question] = []
    if len(source_rows):
        rng = np.random.default_rng(0)
        for row in np.flatnonzero(has_image_and_scene)[:PROPOSAL_IMAGES].tolist():
            candidates = [q for q in training.questions(rng.choice(source_rows)) if q.program]
            questions += candidates[:PROPOSALS_PER_IMAGE]
            rows += [row] * (len(questions) - len(rows))
    return np.array(rows, np.int64), questions


def has_snapshots(run: Run) -> bool:
    return all(get_snapshot_path(run.path, int(entry["step"])).is_file() for entry in run.history)


def load_snapshot(run: Run, step: int, device: str) -> TorchPredictor:
    """Load the weights at `step` into a copy of an adapted run's model.

    The copy leaves the selected weights in a user-supplied module unchanged.
    """
    selected_predictor = run.load_predictor(device)
    model = deepcopy(selected_predictor.model)
    load_weights(model, get_snapshot_path(run.path, step))
    return replace(selected_predictor, model=model)


def compute_snapshot_accuracies(
    run: Run, target: Split, device: str, max_images: int = SNAPSHOT_IMAGES
) -> list[float]:
    """Return accuracy on `target` at each entry of an adapted run's history (DisCo's Figure 4)."""
    predictors = (load_snapshot(run, int(entry["step"]), device) for entry in run.history)
    return [compute_sampled_accuracy(predictor, target, max_images) for predictor in predictors]


def compute_pearson_correlation(xs: Sequence[float], ys: Sequence[float]) -> float | None:
    """Return Pearson's r, or None for fewer than three points or a constant series."""
    if len(xs) < 3 or len(set(xs)) == 1 or len(set(ys)) == 1:
        return None
    return statistics.correlation(xs, ys)
