"""FixMatch (Sohn et al., 2020): confident predictions label the augmented views of an image."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
from msgspec import Meta
from torch import Tensor

from redcube.adaptation.base import AdaptationMethod
from redcube.loaders.labeled import augment_batch


@dataclass(frozen=True, kw_only=True)
class FixMatchConfig:
    STORED_KEYS: ClassVar[Mapping[str, str]] = {"confidence_threshold": "confidence_threshold"}

    confidence_threshold: Annotated[float, Meta(ge=0, le=1)] = 0.95
    """The minimum probability of a prediction that becomes a pseudo-label."""


class FixMatch(AdaptationMethod):
    name = "fixmatch"
    Config = FixMatchConfig
    DESTROYING_VIEWS = True

    config: FixMatchConfig

    def compute_loss(self, step: int, rng: np.random.Generator) -> Tensor:
        image_count = self.training.optimization.batch_size // 2
        max_questions = self.training.optimization.max_questions_per_image
        unaugmented = self.training.training_data.train.sample_batch(
            self.predictor, rng, image_count, max_questions
        )
        proposals = self.sample_proposals(unaugmented, rng)
        log_probs = self.predict_log_probs(proposals)
        is_accepted = log_probs.amax(dim=1).exp() >= self.config.confidence_threshold
        accepted = self.select_pseudo_labels(proposals, log_probs, is_accepted)
        augmented = augment_batch(
            accepted.images,
            accepted.group_questions_by_image(),
            self.training.views,
            max_questions,
            rng,
        )
        return self.compute_combined_loss(self.sample_labeled_batch(rng, image_count), augmented)
