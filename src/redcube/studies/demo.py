"""The `demo` command: train on condition A, then compare DisCo and cross-check on condition B."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from redcube.adaptation.adapt import adapt
from redcube.data.generate import generate
from redcube.data.store import Dataset
from redcube.evaluation.diagnostics import MAX_EVALUATION_IMAGES
from redcube.evaluation.predictions import compute_sampled_accuracy
from redcube.inference.run import Run
from redcube.reporting.page import report
from redcube.runtime.device import choose_device
from redcube.training.train import train
from redcube.utils.logging import get_logger
from redcube.utils.types import PathLike

logger = get_logger(__name__)

# Adaptation uses fewer steps to save time. `study crosscheck` compares the methods at equal steps.
STEP_COUNTS = {"train": None, "disco": 400, "crosscheck": 1_500}


@dataclass(frozen=True)
class Accuracies:
    val: float
    """The accuracy on condition A."""
    test: float
    """The accuracy on condition B images that were not used for adaptation."""


@dataclass(frozen=True)
class DemoResult:
    base: Accuracies
    disco: Accuracies
    adapted: Accuracies
    """After adaptation with cross-check."""
    report: Path


def demo(*, out: PathLike = "out/demo", seed: int = 0, device: str = "auto") -> DemoResult:
    """Generate, train, adapt, evaluate and report. A repeated call resumes.

    Args:
        out: The output directory.
        seed: The random seed of the data and of training.
        device: The PyTorch device name, or `auto`.
    """
    choose_device(device)
    data, base, disco, crosscheck = (
        Path(out) / name for name in ("data", "base", "disco", "crosscheck")
    )
    logger.info("1/5 Generating images. In A no cube is red; in B some are.")
    generate("clevr-ref", out=data, seed=seed)
    logger.info("2/5 Training FiLM on A.")
    train(data, out=base, steps=STEP_COUNTS["train"], resume=True, seed=seed, device=device)
    for stage, run in ((3, disco), (4, crosscheck)):
        logger.info(f"{stage}/5 Adapting to unlabeled B images with {run.name}.")
        options: dict[str, Any] = {
            "method": run.name,
            "steps": STEP_COUNTS[run.name],
            "seed": seed,
            "device": device,
        }
        adapt(base, unlabeled=f"{data}:test", out=run, resume=True, **options)
    logger.info("5/5 Evaluating. Below, val is A, test is B, and adapted is cross-check.")
    page = report(base, disco, crosscheck, out=Path(out) / "report.html", device=device)
    return DemoResult(
        base=_compute_accuracies(base, data, device),
        disco=_compute_accuracies(disco, data, device),
        adapted=_compute_accuracies(crosscheck, data, device),
        report=page.report,
    )


def _compute_accuracies(run: Path, data: Path, device: str) -> Accuracies:
    predictor = Run(run).load_predictor(device)
    dataset = Dataset(data)
    return Accuracies(
        *(
            compute_sampled_accuracy(predictor, dataset[name], MAX_EVALUATION_IMAGES)
            for name in ("val", "unseen")
        )
    )
