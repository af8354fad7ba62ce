"""A custom adaptation method: self-training, with each pseudo-label weighted by its confidence.

export REDCUBE_PLUGINS=examples/toy_method.py
redcube adapt RUN --unlabeled IMAGES --out OUT --method self-training --config confidence_power=4
"""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta
from torch import Tensor
from torch.nn.functional import cross_entropy

import redcube


@redcube.register_method
class SelfTraining(redcube.AdaptationMethod):
    name = "self-training"

    @dataclass(frozen=True)
    class Config:
        confidence_power: Annotated[float, Meta(ge=0)] = 2.0
        """A pseudo-label's weight is its probability to this power. 0 weights all equally."""

    def compute_loss(self, step: int, rng: np.random.Generator) -> Tensor:
        labeled = self.sample_labeled_batch(rng, self.training.optimization.batch_size // 2)
        unlabeled = self.sample_proposals(labeled, rng)
        confidences, pseudo_labels = self.predict_log_probs(unlabeled).exp().max(dim=1)
        weights = confidences**self.config.confidence_power

        logits, auxiliary_loss = self.forward_concatenated(labeled, unlabeled)
        labeled_loss = labeled.compute_answer_loss(logits[0], self.predictor.vocabulary)
        unlabeled_losses = cross_entropy(logits[1], pseudo_labels, reduction="none")
        return labeled_loss + (weights * unlabeled_losses).mean() + auxiliary_loss
