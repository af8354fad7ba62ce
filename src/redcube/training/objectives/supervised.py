"""The cross-entropy objective on labeled questions, which adaptation methods extend."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from redcube.config.training import OptimizationConfig
from redcube.inference.predictor import TorchPredictor
from redcube.loaders.augmentations import View
from redcube.loaders.labeled import LabeledBatch, TrainingData
from redcube.training.checkpoints import History
from redcube.training.optimizers import build_optimizers
from redcube.training.trainer import Objective, Update


@dataclass(frozen=True, kw_only=True)
class TrainingContext:
    """The model, data and hyperparameters of one run."""

    predictor: TorchPredictor
    training_data: TrainingData
    optimization: OptimizationConfig
    views: Sequence[View]
    steps: int
    seed: int


class SupervisedObjective(Objective):
    def __init__(self, training: TrainingContext) -> None:
        model = training.predictor.model
        super().__init__(model, build_optimizers(training.optimization, model), training.steps)
        self.training = training
        self.predictor = training.predictor
        self.labeled = training.training_data.sampler

    def generate_updates(self, step: int, rng: np.random.Generator) -> Iterator[Update]:
        optimization = self.training.optimization
        learning_rate = optimization.get_learning_rate(step, self.steps)
        batch_count = optimization.accumulation_steps
        self.begin_step(step, rng)
        for batch_number in range(1, batch_count + 1):
            loss = self.compute_loss(step, rng)
            yield Update(
                loss / batch_count if batch_count > 1 else loss,
                self.optimizers if batch_number == batch_count else (),
                learning_rate,
                optimization.max_grad_norm,
            )

    def begin_step(self, step: int, rng: np.random.Generator) -> None:
        """Update any state that changes once per step, before the step's batches."""

    def compute_loss(self, step: int, rng: np.random.Generator) -> Tensor:
        """Sample one batch with `rng`, and return its loss."""
        batch = self.sample_labeled_batch(rng, self.training.optimization.batch_size)
        return self.compute_batch_loss(batch)

    def compute_batch_loss(self, batch: LabeledBatch) -> Tensor:
        (logits,), auxiliary_loss = self.forward_concatenated(batch)
        return batch.compute_answer_loss(logits, self.predictor.vocabulary) + auxiliary_loss

    def compute_metrics(self, step: int, history: History) -> dict[str, float]:
        return self.training.training_data.validate(self.predictor)

    def sample_labeled_batch(self, rng: np.random.Generator, image_count: int) -> LabeledBatch:
        """Sample `image_count` augmented images with their questions and answers."""
        max_questions = self.training.optimization.max_questions_per_image
        views = self.training.views
        return self.labeled.sample_batch(self.predictor, rng, image_count, max_questions, views)

    def forward_concatenated(
        self, *batches: LabeledBatch
    ) -> tuple[Sequence[Tensor], Tensor | float]:
        """Return each batch's logits and the model's auxiliary loss, from one forward pass.

        Batch norm then sees the same mixture that its running statistics describe.
        """
        combined = sum(batches[1:], batches[0])
        output = self.predictor.forward(combined.images, combined.image_index, combined.questions)
        logits = output.logits.split([len(batch.questions) for batch in batches])
        return logits, sum(output.losses.values(), 0.0)
