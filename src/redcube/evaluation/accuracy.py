"""Accuracy with a confidence interval."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

Z_95 = 1.959964


@dataclass(frozen=True)
class Accuracy:
    accuracy: float
    questions: int
    interval: tuple[float, float]
    """The lower and upper bounds of the 95% confidence interval."""

    @classmethod
    def from_outcomes(cls, correct: NDArray[np.bool_], image_indices: NDArray[np.int64]) -> Self:
        """Compute accuracy with a Wilson interval that is widened for clustering by image.

        Errors on one image are correlated, so the sample size is divided by the design effect.

        Args:
            correct: [questions], whether each answer is correct.
            image_indices: [questions], the index of each question's image.
        """
        question_count = len(correct)
        accuracy = float(correct.mean())
        image_residuals = np.bincount(image_indices, weights=correct - accuracy)
        binomial_variance = question_count * accuracy * (1 - accuracy)
        design_effect = (
            max(1.0, (image_residuals**2).sum() / binomial_variance) if binomial_variance else 1.0
        )
        correction = Z_95**2 * float(design_effect) / question_count
        center = (accuracy + correction / 2) / (1 + correction)
        half_width = math.sqrt(correction * accuracy * (1 - accuracy) + correction**2 / 4) / (
            1 + correction
        )
        return cls(
            accuracy, question_count, (max(0.0, center - half_width), min(1.0, center + half_width))
        )
