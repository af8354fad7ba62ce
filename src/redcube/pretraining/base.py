"""The base class of the pre-training methods, which train a model's stem with a temporary head."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from redcube.config.training import OptimizationConfig
from redcube.data.unlabeled import UnlabeledImages
from redcube.inference.predictor import TorchPredictor
from redcube.models.layers.resnet import find_resnet
from redcube.runtime.random_state import fork_random_state
from redcube.training.checkpoints import History
from redcube.training.optimizers import build_optimizers
from redcube.training.trainer import Objective, Update


class PretextObjective(Objective):
    """A self-supervised task that trains the stem. A ResNet at the start of the stem is frozen."""

    PAPER_OPTIMIZATION: ClassVar[OptimizationConfig]
    COMPACT_OPTIMIZATION: ClassVar[OptimizationConfig]
    COMPACT_STEPS: ClassVar[int]
    SUPERVISION: ClassVar[str]

    def __init__(
        self,
        predictor: TorchPredictor,
        unlabeled_images: UnlabeledImages,
        optimization: OptimizationConfig,
        steps: int,
        seed: int,
    ) -> None:
        self.predictor = predictor
        self.unlabeled_images = unlabeled_images
        self.optimization = optimization
        self.seed = seed
        stem = predictor.model.eval().stem
        assert isinstance(stem, nn.Sequential)
        self.resnet = find_resnet(stem.requires_grad_(False))
        self.layers = (stem[1:] if self.resnet else stem).requires_grad_()
        with torch.no_grad(), fork_random_state(seed=seed):
            inputs = self.compute_inputs(
                predictor.preprocess_images(unlabeled_images.images[unlabeled_images.rows[:1]])
            )
            self.head = self.build_head(inputs.shape[1:], self.layers(inputs).shape[1:])
        self.head.to(predictor.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        module = nn.ModuleDict({"layers": self.layers, "head": self.head})
        super().__init__(module, build_optimizers(optimization, module), steps)

    @abstractmethod
    def build_head(self, input_shape: torch.Size, feature_shape: torch.Size) -> nn.Module:
        """Build the head from the shapes [channels, height, width] before and after `layers`."""

    @abstractmethod
    def compute_loss(self, images: Tensor, rng: np.random.Generator) -> Tensor: ...

    def compute_inputs(self, images: Tensor) -> Tensor:
        return self.resnet(images) if self.resnet else images

    def generate_updates(self, step: int, rng: np.random.Generator) -> Iterator[Update]:
        yield Update(
            self._compute_batch_loss(rng),
            self.optimizers,
            self.optimization.get_learning_rate(step, self.steps),
        )

    @torch.no_grad()
    def compute_metrics(self, step: int, history: History) -> dict[str, float]:
        self.module.eval()
        return {
            "fixed_loss": self._compute_batch_loss(np.random.default_rng([self.seed, 0, 1])).item()
        }

    def _compute_batch_loss(self, rng: np.random.Generator) -> Tensor:
        # A batch has no duplicates, since SimCLR would treat two copies as a negative pair.
        rows = self.unlabeled_images.sample(
            rng, min(self.optimization.batch_size, len(self.unlabeled_images.rows))
        )
        return self.compute_loss(
            self.predictor.preprocess_images(self.unlabeled_images.images[rows]), rng
        )
