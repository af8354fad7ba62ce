"""DisCo (Hsu, Mao and Wu): self-training on low-entropy predictions.

One difference: the paper trains on neither half of a rejected pair, so a model whose entropy
rises above the threshold gets no more updates. Here the labeled half is always trained.
"""

import numpy as np
import torch
from torch import Tensor

from redcube.adaptation.base import AdaptationMethod
from redcube.inference.predictor import compute_entropy


class Disco(AdaptationMethod):
    name = "disco"
    SELECTION_METRIC = "coverage"

    def compute_loss(self, step: int, rng: np.random.Generator) -> Tensor:
        labeled = self.sample_labeled_batch(rng, self.training.optimization.batch_size // 2)
        proposals = self.sample_proposals(labeled, rng)
        log_probs = self.predict_log_probs(proposals)
        is_accepted = self.compute_acceptance_mask(log_probs)
        return self.compute_combined_loss(
            labeled, self.select_pseudo_labels(proposals, log_probs, is_accepted)
        )

    def compute_acceptance_mask(self, log_probs: Tensor) -> Tensor:
        """Return which rows of `log_probs`, of shape [questions, answers], become pseudo-labels."""
        return self.is_confident(compute_entropy(log_probs))


class UnfilteredDisco(Disco):
    """The paper's ablation: every pseudo-label is accepted."""

    name = "disco-unfiltered"

    def compute_acceptance_mask(self, log_probs: Tensor) -> Tensor:
        return torch.ones(len(log_probs), dtype=torch.bool)
