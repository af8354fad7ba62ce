"""The two interchangeable stages of cross-check: scene estimation and pseudo-labeling."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from redcube.data.images import Pixels
from redcube.data.store import Question
from redcube.inference.predictor import IndexArray, TorchPredictor

PseudoLabels = NDArray[np.int32]
"""[images, labels, 2], encoded by a `PseudoLabeler`. An absent label starts with `ILL_POSED`."""


class SceneEstimator(Protocol):
    """Infers the scenes of unlabeled images from a model's reliable predictions."""

    @property
    def probe_count(self) -> int:
        """The number of questions that the model answers for each image."""

    def predict_probes(
        self,
        predictor: TorchPredictor,
        images: Pixels,
        indices: IndexArray,
        rng: np.random.Generator,
    ) -> Tensor:
        """Return probabilities [len(indices), ...], which may be averaged over predictors.

        Args:
            predictor: The model to query.
            images: All unlabeled images.
            indices: The images to predict on.
            rng: The source of the random augmentations.
        """

    def sample_scenes(self, probabilities: Tensor, rng: np.random.Generator) -> Sequence[Any]:
        """Return one scene estimate per image, given the `probabilities` of `predict_probes`."""


class PseudoLabeler(Protocol):
    """Converts scene estimates into answered questions."""

    def generate_labels(self, scenes: Sequence[Any], rng: np.random.Generator) -> PseudoLabels:
        """Return the pseudo-labels of `scenes`, which come from the matching `SceneEstimator`."""

    def decode_labels(self, labels: NDArray[np.int32]) -> list[Question]:
        """Return the answered questions that one image's `labels` [labels, 2] encode."""
