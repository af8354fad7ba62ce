"""The supervised control: the same number of steps, on labeled data only."""

import numpy as np
from torch import Tensor

from redcube.adaptation.base import AdaptationMethod


class SupervisedControl(AdaptationMethod):
    name = "control"
    USES_UNLABELED_IMAGES = False

    def compute_loss(self, step: int, rng: np.random.Generator) -> Tensor:
        return self.compute_supervised_loss(rng)
