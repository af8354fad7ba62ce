"""The result of `adapt`, and the warnings in it."""

from dataclasses import dataclass
from pathlib import Path

from redcube.adaptation.base import AdaptationMethod, Estimate
from redcube.adaptation.selection import MAX_OVERTURN_RATE, Selection
from redcube.training.checkpoints import History
from redcube.utils.types import Json


@dataclass(frozen=True)
class AdaptResult:
    run: Path
    method: str
    selected_step: int
    """0 if the starting model was kept."""
    steps: int
    coverage: float
    val: float
    estimated_accuracy: float | None
    """The method's estimate of the accuracy on the unlabeled images.

    None if the method makes no estimate, or if `estimate_withheld` gives a reason.
    """
    estimate_withheld: str | None = None
    """Why a method that makes estimates gives no `estimated_accuracy`."""
    vetoed_checkpoints: int | None = None
    """How many overturned the starting model's reliable answers. None if that was not measured."""
    warning: str | None = None
    """Why adaptation did not succeed: a reversed shortcut, or no better checkpoint."""


def build_stored_result(
    method: AdaptationMethod, history: History, selection: Selection, select: str, *, uses_gan: bool
) -> Json:
    """Return the manifest's `result`, which has the fields of `AdaptResult` except `run`.

    Args:
        method: The finished method, whose model holds the selected weights.
        history: The metrics of every checkpoint.
        selection: The selected checkpoint.
        select: The name of the selection metric.
        uses_gan: Whether the method trained on generated images.
    """
    estimate = _estimate_accuracy(method, history, selection, uses_gan)
    return {
        "method": method.name,
        "selected_step": selection.entry["step"],
        "steps": method.steps,
        "coverage": selection.entry["coverage"],
        "val": selection.entry["val"],
        "estimated_accuracy": estimate.accuracy,
        "estimate_withheld": estimate.withheld_reason,
        "vetoed_checkpoints": selection.vetoed_count,
        "warning": _format_warning(history, selection, select),
    }


def _estimate_accuracy(
    method: AdaptationMethod, history: History, selection: Selection, uses_gan: bool
) -> Estimate:
    estimate = method.estimate_accuracy(history, int(selection.entry["step"]))
    if estimate == Estimate():
        return estimate
    if uses_gan:
        return Estimate(
            None, "Agreement on a GAN's images does not estimate accuracy on real ones."
        )
    if selection.is_reversed:
        return Estimate(None, "The pseudo-labels come from a model with overturned answers.")
    return estimate


def _format_warning(history: History, selection: Selection, select: str) -> str | None:
    if selection.is_reversed:
        outcome = "The starting model is kept" if selection.vetoed_count else "The veto is off"
        return (
            "Adaptation failed: it overturned the starting model's answers to reliable questions "
            f"on the unlabeled images (overturn_rate {history[-1]['overturn_rate']:.2f}, limit "
            f"{MAX_OVERTURN_RATE}), which indicates a reversed shortcut. {outcome}."
        )
    if not selection.entry["step"]:
        return f"No checkpoint beat the starting model on {select}, so it is kept."
    return None
