"""Select a checkpoint without target labels. The starting model is always a candidate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf, sqrt
from operator import itemgetter

from redcube.training.checkpoints import History
from redcube.utils.errors import RedcubeError

Entry = dict[str, float]
Selector = Callable[[History], Entry]

COMMON_METRICS = ("coverage", "val", "last")
"""The values of `select` that every method supports."""

# A checkpoint's validation accuracy may drop by a noise tolerance plus a fraction of its gain in
# agreement, up to a maximum.
VAL_NOISE_TOLERANCE = 0.005
VAL_DROP_PER_AGREEMENT = 0.1
MAX_VAL_DROP = 0.02
MIN_HOLDOUT_IMAGES = 30  # on fewer images, a difference in agreement may be sampling error
MIN_AGREEMENT_IMAGES = 5  # on fewer images, agreement is ignored
MAX_OVERTURN_RATE = 0.1


@dataclass(frozen=True)
class Selection:
    entry: Entry
    vetoed_count: int | None
    """None if the history has no `overturn_rate`."""
    is_reversed: bool
    """Whether the last checkpoint's `overturn_rate` exceeds `MAX_OVERTURN_RATE`."""


def compute_max_standard_error(*sample_sizes: int) -> float:
    """Return the largest standard error of a proportion, or of a difference of independent ones."""
    return sqrt(sum(0.25 / size for size in sample_sizes))


def select_checkpoint(history: History, selector: Selector, *, veto: bool = True) -> Selection:
    """Apply `selector` to `history`, excluding entries with a high `overturn_rate` if `veto`.

    If the last checkpoint is vetoed, training converged to a reversed shortcut. The earlier ones
    are then partly reversed, and agreement would rank them by how much, so all are vetoed.
    """
    if "overturn_rate" not in history[0]:
        return Selection(selector(history), None, is_reversed=False)
    is_reversed = history[-1]["overturn_rate"] > MAX_OVERTURN_RATE
    if not veto:
        candidates = history
    elif is_reversed:
        candidates = history[:1]
    else:
        candidates = [entry for entry in history if entry["overturn_rate"] <= MAX_OVERTURN_RATE]
    return Selection(selector(candidates), len(history) - len(candidates), is_reversed)


def _get_agreement_tolerance(image_count: int) -> float:
    """Return the difference in agreement that counts as sampling error on `image_count` images."""
    if image_count >= MIN_HOLDOUT_IMAGES:
        return 0.0
    return compute_max_standard_error(image_count) if image_count >= MIN_AGREEMENT_IMAGES else inf


def _select_by_agreement(history: History) -> Entry:
    """Select by agreement, among the checkpoints whose validation accuracy is within tolerance.

    The tolerance is needed because agreement is arbitrary on images that contain no valid scene.

    Checkpoints that a small sample cannot distinguish are tied, and the latest one is selected:
    training with the views reduces the shortcut even without usable unlabeled images.
    """
    start = history[0]
    tolerance = _get_agreement_tolerance(int(start["audited"]))

    def is_eligible(entry: Entry) -> bool:
        gain = entry["agreement"] - start["agreement"]
        gain -= min(max(gain, -tolerance), tolerance)
        max_drop = min(VAL_NOISE_TOLERANCE + VAL_DROP_PER_AGREEMENT * gain, MAX_VAL_DROP)
        return start["val"] - entry["val"] <= max_drop

    candidates = list(filter(is_eligible, history))
    if not tolerance:
        return max(candidates, key=lambda entry: entry["agreement"] + entry["val"])
    min_agreement = max(entry["agreement"] for entry in candidates) - tolerance
    return [entry for entry in candidates if entry["agreement"] >= min_agreement][-1]


# `max` returns the first of equal entries, so the starting model wins a tie.
SELECTORS: dict[str, Selector] = {
    "agreement": _select_by_agreement,
    "coverage": lambda history: max(history, key=lambda entry: entry["coverage"]),
    "val": lambda history: max(history, key=lambda entry: entry["val"]),
    "last": lambda history: history[-1],
}


def get_selector(metric: str, method_name: str, extra_metrics: Sequence[str]) -> Selector:
    """Return the selector for `metric`. One that is not in `SELECTORS` is maximized.

    Args:
        metric: The value of `adapt`'s `select` argument.
        method_name: The name of the adaptation method, for the error message.
        extra_metrics: The method's `EXTRA_METRICS`.
    """
    supported = [*extra_metrics, *COMMON_METRICS]
    if metric not in supported:
        raise RedcubeError(
            f"The method {method_name} cannot select by {metric!r}. "
            f"Choose from: {', '.join(supported)}."
        )
    return SELECTORS.get(metric, lambda history: max(history, key=itemgetter(metric)))
