"""A control for DisCo: proposals update the batch norm statistics, and get no pseudo-labels."""

import numpy as np
import torch
from torch import Tensor

from redcube.adaptation.base import AdaptationMethod


class BatchNormOnly(AdaptationMethod):
    name = "batchnorm"

    def compute_loss(self, step: int, rng: np.random.Generator) -> Tensor:
        with torch.no_grad():
            labeled = self.sample_labeled_batch(rng, self.training.optimization.batch_size)
            self.forward_concatenated(self.sample_proposals(labeled, rng))
        return self.compute_supervised_loss(rng)
