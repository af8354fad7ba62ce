"""Run a DisCo trial and compute its stored metrics, the only input of the tables and figures."""

import numpy as np

from redcube.adaptation.selection import SELECTORS
from redcube.data.store import Dataset
from redcube.evaluation.diagnostics import (
    ProposalDiagnostics,
    compute_snapshot_accuracies,
    load_snapshot,
)
from redcube.evaluation.predictions import compute_sampled_accuracy, generate_predictions
from redcube.inference.run import Run
from redcube.studies.disco.design import REF_MAIN, REF_MATCHED, REF_UNBIASED, get_column
from redcube.studies.disco.gan_quality import evaluate_gan
from redcube.studies.treatments import run_treatment
from redcube.studies.trials import Trial
from redcube.utils.types import Json

CURVE_IMAGE_COUNT = 500
GALLERY_IMAGE_COUNT = 40
PERCENTILES = range(5, 101, 5)
EXAMPLE_PERCENTILES = (5, 15, 25, 45, 55, 65, 85, 95)


def run_trial(trial: Trial) -> Json:
    if trial.arm == "gan":
        return evaluate_gan(trial)
    metrics, unseen_scores = run_treatment(trial)
    run = Run(trial.run_directory)
    dataset = Dataset(trial.prepare_dataset())
    column = get_column(trial)
    predictor = run.load_predictor(trial.device)
    test_split = dataset["test"]
    metrics["test"] = compute_sampled_accuracy(predictor, test_split, len(test_split))
    if trial.arm.startswith("disco"):
        for selector_name in ("val", "last"):
            snapshot_predictor = load_snapshot(
                run, int(SELECTORS[selector_name](run.history)["step"]), trial.device
            )
            metrics[f"test_by_{selector_name}"] = compute_sampled_accuracy(
                snapshot_predictor, test_split, len(test_split)
            )
    if "method" in run.config and column in (REF_MAIN, REF_MATCHED):
        curve = {
            key: [record[key] for record in run.history] for key in ("step", "val", "coverage")
        }
        curve["test"] = compute_snapshot_accuracies(
            run, test_split, trial.device, CURVE_IMAGE_COUNT
        )
        metrics["curve"] = {key: np.round(values, 4).tolist() for key, values in curve.items()}
    if trial.arm == "base" and column in (REF_MAIN, REF_MATCHED):
        proposals = ProposalDiagnostics.from_run(predictor, dataset["train"], test_split)
        assert proposals
        metrics |= {
            "filter": _compute_filter_quality(proposals),
            "examples": _select_examples(proposals),
        }
    if trial.arm in ("base", "disco", "disco-g") and column == REF_UNBIASED:
        test_predictions = generate_predictions(predictor, test_split, GALLERY_IMAGE_COUNT)
        metrics["answers"] = " ".join(prediction.answer for prediction in test_predictions)
        metrics["by_object"] = {
            f"{color} {shape}": round(score.accuracy, 4)
            for color, shapes in unseen_scores.by_object.items()
            for shape, score in shapes.items()
        }
    return metrics


def _compute_filter_quality(proposals: ProposalDiagnostics) -> Json:
    """Return the entropy threshold at each of PERCENTILES, and the rates of the accepted pairs."""
    thresholds = np.percentile(proposals.entropies, PERCENTILES)
    rates = vars(proposals.compute_rates(thresholds))
    return {"entropy": thresholds.tolist()} | {
        name: values.round(4).tolist() for name, values in rates.items()
    }


def _select_examples(proposals: ProposalDiagnostics) -> list[Json]:
    """Return the image-question pair at each of EXAMPLE_PERCENTILES of entropy."""
    sorted_indices = np.argsort(proposals.entropies)
    return [
        proposals.pairs[index]._asdict() | {"entropy": proposals.entropies[index]}
        for index in (
            sorted_indices[len(sorted_indices) * percentile // 100]
            for percentile in EXAMPLE_PERCENTILES
        )
    ]
