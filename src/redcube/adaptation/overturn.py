"""Measure how often a checkpoint overturns the starting model's reliable answers.

Training with a view that destroys an attribute can reverse a shortcut: the model stops inferring
shape from color, and starts inferring color from shape. Validation accuracy does not detect that,
since the correlation holds there, and neither does agreement, since the teacher reverses too.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from redcube.adaptation.crosscheck.correlations import CorrelatedPair, get_destroyed_concepts
from redcube.adaptation.selection import compute_max_standard_error
from redcube.data.store import Question
from redcube.data.unlabeled import UnlabeledImages
from redcube.inference.predictor import TorchPredictor
from redcube.inference.run import get_snapshot_path, load_weights
from redcube.loaders.augmentations import View, get_concepts
from redcube.loaders.labeled import LabeledSampler
from redcube.training.checkpoints import History
from redcube.training.objectives.supervised import TrainingContext

QUESTION_SAMPLE_IMAGES = 1_000
MAX_QUESTIONS = 32
MAX_IMAGES = 150
MIN_CONFIDENCE = 0.9


def select_reliable_questions(
    questions: Iterable[Question], correlations: Iterable[CorrelatedPair], views: Sequence[View]
) -> list[Question]:
    """Return the most frequent `questions` whose answers adaptation has no reason to change.

    They involve a concept that one of `views` destroys, which the starting model is assumed to
    predict directly, and no attribute that `correlations` pairs with a destroyed one.
    """
    destroyed = get_destroyed_concepts(views)
    correlates = {
        other for pair in correlations for concept in pair & destroyed for other in pair - {concept}
    }
    reliable = [
        question
        for question in questions
        if question.program
        and get_concepts(question.program) & destroyed
        and not get_concepts(question.program) & correlates
    ]
    texts = {question.program: question.text for question in reliable}
    counts = Counter(question.program for question in reliable)
    return [
        Question(texts[program], program=program)
        for program, _ in counts.most_common(MAX_QUESTIONS)
    ]


class AnswerBaseline:
    """The confident answers of `start` to each of `questions` on a sample of `images`."""

    def __init__(
        self,
        start: TorchPredictor,
        images: UnlabeledImages | LabeledSampler,
        questions: list[Question],
        seed: int,
    ) -> None:
        self.images = images.images
        self.questions = questions
        self.rows = np.random.default_rng([seed, 0, 4]).permutation(images.rows)[:MAX_IMAGES]
        probabilities = self._predict(start)
        self.answer_ids = probabilities.argmax(axis=2)
        is_confident = probabilities.max(axis=2) >= MIN_CONFIDENCE
        # Most yes/no questions are false of a random image, so each polarity is its own group.
        is_yes = (np.array(start.vocabulary.answers) == "yes")[self.answer_ids]
        functions = np.array([q.program.function for q in questions if q.program])
        self.group_masks = {
            (function, polarity): is_confident & (functions == function) & (is_yes == polarity)
            for function in functions.tolist()
            for polarity in (False, True)
        }

    def compare(self, checkpoint: TorchPredictor) -> dict[tuple[str, bool], tuple[float, int]]:
        """Return each non-empty group's fraction of changed answers, and its image count."""
        is_changed = self._predict(checkpoint).argmax(axis=2) != self.answer_ids
        return {
            group: (float(is_changed[mask].mean()), int(mask.any(axis=1).sum()))
            for group, mask in self.group_masks.items()
            if mask.any()
        }

    def _predict(self, predictor: TorchPredictor) -> NDArray[np.float32]:
        """Return probabilities of shape [images, questions, answers]."""
        log_probs = predictor.predict_log_probs(
            self.images, self.rows.repeat(len(self.questions)), self.questions * len(self.rows)
        )
        return log_probs.exp().view(len(self.rows), len(self.questions), -1).numpy()


def compute_overturn_rate(
    checkpoint: TorchPredictor, target: AnswerBaseline, control: AnswerBaseline
) -> float:
    """Return the largest excess, over the question groups, of changed answers on `target`.

    A question is often ill-posed on an arbitrary image, and its answer then changes freely. The
    rate on `control`, the validation images, is subtracted for that, and so is one standard error.
    """
    on_target = target.compare(checkpoint)
    on_control = control.compare(checkpoint)
    rates = [0.0]
    for group, (rate, image_count) in on_target.items():
        control_rate, control_count = on_control.get(group, (0.0, image_count))
        rates.append(rate - control_rate - compute_max_standard_error(image_count, control_count))
    return max(rates)


def add_overturn_rates(
    history: History,
    training: TrainingContext,
    pool: UnlabeledImages,
    correlations: Iterable[CorrelatedPair],
    run_directory: Path,
) -> History:
    """Return `history` with each snapshot's `overturn_rate` on `pool`, if a question is reliable.

    The snapshots in `run_directory` replace the weights of the model of `training`.
    """
    train = training.training_data.train
    predictor = training.predictor
    rows = train.rows[:QUESTION_SAMPLE_IMAGES].tolist()
    training_questions = (question for row in rows for question in train.get_questions(row))
    questions = select_reliable_questions(training_questions, correlations, training.views)
    if not questions:
        return history
    load_weights(predictor.model, get_snapshot_path(run_directory, 0))
    target = AnswerBaseline(predictor, pool, questions, training.seed)
    control = AnswerBaseline(predictor, training.training_data.val, questions, training.seed)
    entries = [history[0] | {"overturn_rate": 0.0}]
    for entry in history[1:]:
        load_weights(predictor.model, get_snapshot_path(run_directory, int(entry["step"])))
        entries.append(entry | {"overturn_rate": compute_overturn_rate(predictor, target, control)})
    return entries
