"""The objective of `train`: it follows a curriculum, and saves the best weights so far."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from redcube.data.store import Question
from redcube.inference.run import WEIGHTS_FILENAME, save_tensors
from redcube.loaders.curriculum import Curriculum
from redcube.loaders.labeled import augment_batch
from redcube.loaders.prefetch import RawBatch
from redcube.training.checkpoints import History
from redcube.training.objectives.supervised import SupervisedObjective, TrainingContext
from redcube.training.trainer import create_step_rng

PREFETCH_STEPS = 16
MIN_MIXTURE_WEIGHT = 0.01
"""Added to each component's validation error, so that a solved component is not forgotten."""
MIXTURE_WEIGHTS_KEY = "emphasis"
"""In checkpoints."""

FetchedBatch = tuple[Tensor, Sequence[Sequence[Question]], np.random.Generator]
PendingBatches = tuple[list[Callable[[], RawBatch]], np.random.Generator]
"""The requested batches of one step, and the step's generator after sampling them."""


class CurriculumObjective(SupervisedObjective):
    def __init__(
        self,
        training: TrainingContext,
        curriculum: Curriculum,
        output_directory: Path,
        reweight_by_error: bool,
    ) -> None:
        super().__init__(training)
        self.curriculum = curriculum
        self.output_directory = output_directory
        self.reweight_by_error = reweight_by_error
        self._pending: dict[int, PendingBatches] = {}

    def compute_loss(self, step: int, rng: np.random.Generator) -> Tensor:
        images, questions, rng = self.fetch(step)
        max_questions = self.training.optimization.max_questions_per_image
        batch = augment_batch(images, questions, self.training.views, max_questions, rng)
        return self.compute_batch_loss(batch)

    def fetch(self, step: int) -> FetchedBatch:
        """Return the next images of `step`, their questions, and the generator to augment with."""
        for future_step in range(step, min(step + PREFETCH_STEPS, self.steps)):
            if future_step not in self._pending:
                self._pending[future_step] = self._request_batches(future_step)
        requests, rng = self._pending[step]
        pixels, questions = requests.pop(0)()
        if not requests:
            del self._pending[step]
        return self.predictor.preprocess_images(pixels), questions, rng

    def compute_metrics(self, step: int, history: History) -> dict[str, float]:
        metrics = super().compute_metrics(step, history)
        if step and select_best_checkpoint([*history, metrics]) is metrics:
            save_tensors(self.output_directory / WEIGHTS_FILENAME, self.module.state_dict())
        if step and self.reweight_by_error:
            names = self.training.training_data.components
            errors = torch.tensor([1 - metrics[f"val: {name}"] for name in names])
            self.extra_state[MIXTURE_WEIGHTS_KEY] = errors + MIN_MIXTURE_WEIGHT
            self._pending.clear()
        return metrics

    def _request_batches(self, step: int) -> PendingBatches:
        rng, _ = create_step_rng(self.training.seed, step)
        weights = self.extra_state.get(MIXTURE_WEIGHTS_KEY)
        sampler = self.curriculum.get_sampler(step, [1] if weights is None else weights.tolist())
        optimization = self.training.optimization
        batch_numbers = range(optimization.accumulation_steps)
        return [sampler.request_batch(rng, optimization.batch_size) for _ in batch_numbers], rng


def select_best_checkpoint(history: History) -> dict[str, float]:
    """Return the latest trained entry of `history` with the highest validation accuracy."""
    return max(reversed(history[1:]), key=lambda entry: entry["val"])
