"""The base class of adaptation methods: hooks, snapshots, coverage and pseudo-labeling helpers."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from redcube.config.training import OptimizationConfig
from redcube.data.store import Question
from redcube.data.unlabeled import UnlabeledImages
from redcube.inference.predictor import IndexArray, compute_entropy
from redcube.inference.run import get_snapshot_path, save_tensors
from redcube.loaders.labeled import LabeledBatch, LabeledSampler
from redcube.training.checkpoints import History
from redcube.training.objectives.supervised import SupervisedObjective, TrainingContext

COVERAGE_IMAGES = 600
COVERAGE_QUESTIONS_PER_IMAGE = 6


class Estimate(NamedTuple):
    """An estimate of the accuracy on the unlabeled images, or the reason why there is none."""

    accuracy: float | None = None
    withheld_reason: str | None = None


@dataclass(frozen=True)
class EmptyConfig:
    """The `Config` of a method without hyperparameters."""


@dataclass(frozen=True, kw_only=True)
class AdaptationContext:
    """The inputs of an adaptation method. They include no target label."""

    training: TrainingContext
    pool: UnlabeledImages
    config: Any
    """An instance of the method's `Config`, with the user's overrides applied."""
    output_directory: Path
    percentile: float
    """The percentile of the starting model's entropies below which an answer is confident."""


class AdaptationMethod(SupervisedObjective):
    """An objective that trains on labeled data and unlabeled images.

    A subclass sets `name` and overrides `compute_loss`. Checkpoints hold `module`, `optimizers`
    and the tensors in `extra_state`, so any state that changes in training belongs in those.
    """

    name: ClassVar[str]
    """The value of `adapt`'s `method` argument."""
    Config: ClassVar[type] = EmptyConfig
    """A frozen dataclass of hyperparameters with defaults. `self.config` is its instance.

    A field with the name of an `OptimizationConfig` field is the method's default for that one.
    The manifest stores the others, under the keys of `STORED_KEYS` or else under their names.
    """
    SELECTION_METRIC: ClassVar[str] = "last"
    """The default of `adapt`'s `select` argument."""
    EXTRA_METRICS: ClassVar[tuple[str, ...]] = ()
    """The method's own history keys that `select` may name. Higher values are better."""
    LR_MULTIPLIER: ClassVar[float] = 1 / 3
    """Scales the learning rate that the model was trained with. DisCo's code uses 1/3."""
    DESTROYING_VIEWS: ClassVar[bool] = False
    """Whether the default views include those that destroy a concept."""
    USES_UNLABELED_IMAGES: ClassVar[bool] = True
    """Whether the run records the unlabeled images as supervision and as seen images."""

    def __init__(self, context: AdaptationContext) -> None:
        super().__init__(context.training)
        self.context = context
        self.config = context.config
        self.pool = context.pool
        self._coverage_pairs = sample_coverage_pairs(
            self.training.training_data.train, self.pool, self.training.seed
        )

    @classmethod
    def get_optimization_config(cls, trained_with: OptimizationConfig) -> OptimizationConfig:
        """Return the method's defaults for a model that was trained with `trained_with`."""
        return replace(trained_with, learning_rate=trained_with.learning_rate * cls.LR_MULTIPLIER)

    @abstractmethod
    def compute_loss(self, step: int, rng: np.random.Generator) -> Tensor:
        """Sample one batch with `rng`, and return its scalar loss."""

    def compute_metrics(self, step: int, history: History) -> dict[str, float]:
        """Save the snapshot of `step`, and return its validation metrics and coverage."""
        save_tensors(
            get_snapshot_path(self.context.output_directory, step),
            self.predictor.model.state_dict(),
        )
        entropies = compute_entropy(
            self.predictor.predict_log_probs(self.pool.images, *self._coverage_pairs)
        )
        if step == 0:  # A threshold that was recomputed would keep the coverage constant.
            self.extra_state["threshold"] = entropies.quantile(self.context.percentile / 100)
        coverage = self.is_confident(entropies).float().mean().item()
        return super().compute_metrics(step, history) | {"coverage": coverage}

    def add_final_metrics(self, history: History) -> History:
        """Return `history` with any metrics that can be computed only after training."""
        return history

    def estimate_accuracy(self, history: History, step: int) -> Estimate:
        """Estimate the accuracy of the selected checkpoint on the unlabeled images.

        Args:
            history: The result of `add_final_metrics`.
            step: The step of the selected checkpoint, whose weights the model holds.
        """
        return Estimate()

    def get_metadata(self) -> dict[str, object]:
        """Return the keys that the method adds to the manifest."""
        return {"threshold": self.extra_state["threshold"].item()}

    def is_confident(self, entropies: Tensor) -> Tensor:
        """Return the mask of `entropies` that are within the starting model's percentile."""
        return entropies <= self.extra_state["threshold"]

    def sample_proposals(self, labeled: LabeledBatch, rng: np.random.Generator) -> LabeledBatch:
        """Pair the questions of `labeled`, without answers, with random unlabeled images.

        A question may be ill-posed on its image.
        """
        images = self.predictor.preprocess_images(
            self.pool.images[self.pool.sample(rng, len(labeled.images))]
        )
        return LabeledBatch(images, labeled.image_index, remove_answers(labeled.questions))

    @torch.no_grad()
    def predict_log_probs(self, batch: LabeledBatch) -> Tensor:
        """Return [questions, answers] log-probabilities in evaluation mode, without gradients."""
        self.module.eval()
        logits = self.predictor.forward(batch.images, batch.image_index, batch.questions).logits
        self.module.train()
        return logits.log_softmax(dim=1)

    def select_pseudo_labels(
        self, batch: LabeledBatch, log_probs: Tensor, is_accepted: Tensor
    ) -> LabeledBatch:
        """Return the accepted questions of `batch`, each with its most probable answer.

        Args:
            batch: Unlabeled images with questions.
            log_probs: Shape [questions, answers].
            is_accepted: A boolean mask of shape [questions].
        """
        indices = is_accepted.nonzero().flatten().tolist()
        answer_ids = log_probs.argmax(dim=1).tolist()
        answers = self.predictor.vocabulary.answers
        questions = [batch.questions[i]._replace(answer=answers[answer_ids[i]]) for i in indices]
        return LabeledBatch(batch.images, batch.image_index[indices], questions)

    def compute_supervised_loss(self, rng: np.random.Generator) -> Tensor:
        """Sample a full labeled batch with `rng`, and return its loss."""
        batch = self.sample_labeled_batch(rng, self.training.optimization.batch_size)
        return self.compute_batch_loss(batch)

    def compute_combined_loss(self, labeled: LabeledBatch, pseudo_labeled: LabeledBatch) -> Tensor:
        """Return the average of both mean losses. An empty `pseudo_labeled` contributes zero."""
        batches = (labeled, pseudo_labeled) if pseudo_labeled.questions else (labeled,)
        logits_by_batch, auxiliary_loss = self.forward_concatenated(*batches)
        losses = [
            batch.compute_answer_loss(logits, self.predictor.vocabulary)
            for batch, logits in zip(batches, logits_by_batch, strict=True)
        ]
        return torch.stack(losses).sum() / 2 + auxiliary_loss


def sample_coverage_pairs(
    labeled: LabeledSampler, pool: UnlabeledImages, seed: int
) -> tuple[IndexArray, list[Question]]:
    """Return a fixed sample of training questions, and a row of `pool` for each one."""
    rng = np.random.default_rng([seed, 0, 1])
    groups = [
        labeled.get_questions(row)[:COVERAGE_QUESTIONS_PER_IMAGE]
        for row in rng.choice(labeled.rows, COVERAGE_IMAGES).tolist()
    ]
    rows = np.repeat(pool.sample(rng, COVERAGE_IMAGES), [len(group) for group in groups])
    return rows, remove_answers([question for group in groups for question in group])


def remove_answers(questions: Sequence[Question]) -> list[Question]:
    return [Question(question.text, program=question.program) for question in questions]
