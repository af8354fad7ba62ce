"""Decide whether agreement with pseudo-labels is a valid estimate of accuracy.

An error that the model shares with its pseudo-labels counts as agreement. So there is an estimate
only with evidence that the labels are independent of the shortcut, and that they are a
representative sample of the unlabeled images.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from math import sqrt
from statistics import mean, stdev

from redcube.adaptation.base import Estimate
from redcube.adaptation.crosscheck.correlations import CorrelatedPair, get_destroyed_concepts
from redcube.adaptation.selection import MIN_HOLDOUT_IMAGES
from redcube.loaders.augmentations import VIEWS, View

MIN_LABELED_FRACTION = 0.5
MIN_START_GAP = 0.05
# The probes are predicted under the destroying views, so validation accuracy under those views
# bounds the pseudo-label accuracy. Agreement may exceed it by at most this much.
MAX_AUGMENTED_GAP = 0.05
# Pseudo-labels omit the questions on which the teacher is uncertain, so agreement understates the
# error rate. The absolute bias is small only when the error rate is.
MIN_AGREEMENT = 0.95
MAX_SAMPLING_MARGIN = 0.03


@dataclass(frozen=True, kw_only=True)
class EstimateEvidence:
    """Measurements of one adaptation run. None of them uses a target label."""

    correlated_pairs: Set[CorrelatedPair]
    views: Sequence[View]
    holdout_count: int
    """Unlabeled images that were not trained on."""
    image_agreements: Sequence[float]
    """The selected checkpoint's agreement on each of those images that got labels."""
    is_trained_on_final_labels: bool
    """Whether the selected checkpoint comes after the last relabeling."""
    start_gap: float
    """The starting model's validation accuracy minus its agreement."""
    augmented_accuracy: tuple[float, str] | None
    """The selected checkpoint's lowest validation accuracy under a destroying view, and the name
    of that question group. None if no group has enough questions."""


def estimate_accuracy(evidence: EstimateEvidence) -> Estimate:
    """Return the mean agreement in `evidence`, or the first reason why it is not an estimate."""
    reason = (
        _check_view_coverage(evidence.correlated_pairs, evidence.views)
        or _check_sample(evidence.image_agreements, evidence.holdout_count)
        or _check_label_independence(evidence)
        or _check_precision(evidence.image_agreements)
    )
    return Estimate(None, reason) if reason else Estimate(mean(evidence.image_agreements))


def _check_view_coverage(
    correlated_pairs: Set[CorrelatedPair], views: Sequence[View]
) -> str | None:
    """Each pair needs one attribute that a view removes, and one that no view can change."""
    if not correlated_pairs:
        return (
            "No correlated attributes were found in the training data, so the pseudo-labels "
            "repeat the model's own answers."
        )
    removed = get_destroyed_concepts(view for view in views if view.chance)
    removable = get_destroyed_concepts([*views, *VIEWS.values()])
    for pair in sorted(correlated_pairs, key=sorted):
        names = " and ".join(sorted(pair))
        if not pair & removed:
            return (
                f"The training data correlates {names}, and no applied view destroys either, so "
                "the pseudo-labels inherit the shortcut."
            )
        if pair <= removable:
            return (
                f"The training data correlates {names}, and each needs a view to be predicted "
                "without the other, so neither can be verified against the starting model."
            )
    return None


def _check_sample(image_agreements: Sequence[float], holdout_count: int) -> str | None:
    if holdout_count < MIN_HOLDOUT_IMAGES:
        return (
            f"The number of held-out unlabeled images is {holdout_count}, and an estimate needs "
            f"{MIN_HOLDOUT_IMAGES}. Provide more unlabeled images."
        )
    required_count = max(MIN_HOLDOUT_IMAGES, round(MIN_LABELED_FRACTION * holdout_count))
    if len(image_agreements) < required_count:
        return (
            f"Only {len(image_agreements)} of {holdout_count} held-out images got pseudo-labels, "
            f"and a representative sample needs {required_count}."
        )
    return None


def _check_label_independence(evidence: EstimateEvidence) -> str | None:
    if evidence.augmented_accuracy is None:
        return "There are too few validation questions to measure accuracy under the views."
    accuracy, group_name = evidence.augmented_accuracy
    if accuracy < max(mean(evidence.image_agreements), MIN_AGREEMENT) - MAX_AUGMENTED_GAP:
        return (
            f"The model gets only {accuracy:.0%} of {group_name}, so it may still depend on a "
            "shortcut. Increase `steps` or `rate`."
        )
    if evidence.start_gap < MIN_START_GAP:
        return (
            "The pseudo-labels confirm the starting model's answers: either they inherit its "
            "shortcut, or the unlabeled images show no new combination."
        )
    if not evidence.is_trained_on_final_labels:
        return (
            "The selected checkpoint precedes the last relabeling, and agreement overstates the "
            "accuracy of a partly adapted model."
        )
    return None


def _check_precision(image_agreements: Sequence[float]) -> str | None:
    if (agreement := mean(image_agreements)) < MIN_AGREEMENT:
        return (
            f"Agreement is {agreement:.3f}. Below {MIN_AGREEMENT} it is biased, because "
            "pseudo-labels omit the hardest questions."
        )
    # Labels of one image are correlated, so the image is the sampling unit. The pseudo-observation
    # 0.5 keeps the margin positive when a small sample happens to contain no disagreement.
    margin = 1.96 * stdev([*image_agreements, 0.5]) / sqrt(len(image_agreements))
    if margin > MAX_SAMPLING_MARGIN:
        return (
            f"The 95% sampling margin on {len(image_agreements)} held-out images is {margin:.3f}, "
            f"above {MAX_SAMPLING_MARGIN}. Provide more unlabeled images."
        )
    return None
