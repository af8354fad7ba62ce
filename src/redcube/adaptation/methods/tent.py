"""TENT (Wang et al., 2021): minimize entropy on the target, training only normalization layers."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from redcube.adaptation.base import AdaptationContext, AdaptationMethod
from redcube.config.training import OptimizerName, PositiveFloat
from redcube.training.optimizers import build_optimizers
from redcube.utils.errors import RedcubeError

NORMALIZATION_TYPES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm)


@dataclass(frozen=True, kw_only=True)
class TentConfig:
    """The paper's optimizer settings, which replace those that the model was trained with."""

    optimizer: OptimizerName = "adam"
    learning_rate: PositiveFloat = 1e-3
    weight_decay: float = 0
    use_lr_schedule: bool = False


class Tent(AdaptationMethod):
    name = "tent"
    Config = TentConfig

    def __init__(self, context: AdaptationContext) -> None:
        super().__init__(context)
        parameters = nn.ParameterList(
            parameter
            for module in self.module.modules()
            if isinstance(module, NORMALIZATION_TYPES)
            for parameter in module.parameters()
            if parameter.requires_grad
        )
        if not parameters:
            raise RedcubeError(
                "tent needs a model with trainable normalization layers. disco needs none."
            )
        self.optimizers = build_optimizers(self.training.optimization, parameters)

    def compute_loss(self, step: int, rng: np.random.Generator) -> Tensor:
        labeled = self.sample_labeled_batch(rng, self.training.optimization.batch_size)
        (logits,), _ = self.forward_concatenated(self.sample_proposals(labeled, rng))
        log_probs = logits.log_softmax(dim=1)
        return -(log_probs.exp() * log_probs).sum(dim=1).mean()
