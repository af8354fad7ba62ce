"""The cross-check study: FiLM on three tasks, baseline adaptation methods, and other models."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean, stdev

from redcube.data.store import Dataset
from redcube.evaluation.diagnostics import compute_snapshot_accuracies
from redcube.inference.run import Run
from redcube.studies.treatments import run_treatment
from redcube.studies.trials import Budget, Trial
from redcube.utils.types import Json

SNAPSHOT_IMAGE_COUNT = 1_500
# Each task skips the seeds whose errors were inspected during the method's development.
SEED_OFFSETS = {"ref": 0, "ref-material": 1, "onehop": 2}
MAIN_TREATMENTS = ("base", "crosscheck")
OTHER_MODELS = (
    ("ref", "tbd", Budget()),
    ("ref", "nscl", Budget()),
    ("cogent", "nscl", Budget(images=10_000)),
)
COMPARISON_TREATMENTS = (
    *("views-alone", "labels-alone", "disco", "fixmatch", "tent", "control", "ceiling"),
    *("pool-of-a", "pool-of-noise"),
)


@dataclass(frozen=True)
class TreatmentStatistics:
    """Means and standard deviations over the data seeds."""

    seeds: int
    a: float
    a_spread: float | None
    b: float
    b_spread: float | None
    gap_closed: float | None
    """The fraction of the base model's accuracy drop from A to B that the treatment recovers."""
    lost_by_choice: float | None
    """The selection regret: the best checkpoint's accuracy on B minus the selected one's."""


@dataclass(frozen=True)
class CrosscheckSummary:
    rows: dict[str, TreatmentStatistics]
    results: Path


def plan_trials(template: Trial) -> list[Trial]:
    """Return the study's trials, which take their profile, directory and device from `template`."""
    seeds = template.profile.seeds
    main_trials = [
        replace(template, task=task, seed=seed + seed_offset, arm=treatment)
        for task, seed_offset in SEED_OFFSETS.items()
        for treatment in MAIN_TREATMENTS
        for seed in seeds
    ]
    other_model_trials = [
        replace(template, task=task, model=model, budget=budget, seed=seeds[0], arm=treatment)
        for task, model, budget in OTHER_MODELS
        for treatment in MAIN_TREATMENTS
    ]
    return [
        *main_trials,
        *(replace(template, seed=seeds[0], arm=treatment) for treatment in COMPARISON_TREATMENTS),
        *other_model_trials,
    ]


def run_trial(trial: Trial) -> Json:
    """Run `trial` and return its metrics. Cross-check adds each checkpoint's accuracy on B."""
    metrics, _ = run_treatment(trial)
    if trial.arm == "crosscheck":
        run = Run(trial.run_directory)
        unseen = Dataset(trial.prepare_dataset())["unseen"]
        accuracies = compute_snapshot_accuracies(run, unseen, trial.device, SNAPSHOT_IMAGE_COUNT)
        steps = (str(entry["step"]) for entry in run.history)
        metrics |= {
            "ties": run.manifest["ties"],
            "B_by_step": dict(zip(steps, accuracies, strict=True)),
        }
    return metrics


def summarize_results(results: Mapping[Trial, Json | None], directory: Path) -> CrosscheckSummary:
    """Aggregate `results` over seeds. A trial counts only if its base trial has a result too."""
    groups: dict[str, list[tuple[Json, Json]]] = defaultdict(list)
    for trial, result in results.items():
        if result and (base := results[replace(trial, arm="base")]):
            groups[f"{trial.task} {trial.model} {trial.arm}"].append((result, base))
    return CrosscheckSummary(
        {name: _compute_statistics(*zip(*pairs, strict=True)) for name, pairs in groups.items()},
        directory,
    )


def _compute_statistics(
    results: Sequence[Json], base_results: Sequence[Json]
) -> TreatmentStatistics:
    a, b = ([result[key] for result in results] for key in "AB")
    base_a, base_b = (mean(base[key] for base in base_results) for key in "AB")
    regrets = [
        max(accuracy_by_step.values()) - accuracy_by_step[str(result["selected_step"])]
        for result in results
        if (accuracy_by_step := result.get("B_by_step"))
    ]
    return TreatmentStatistics(
        seeds=len(results),
        a=mean(a),
        a_spread=stdev(a) if len(a) > 1 else None,
        b=mean(b),
        b_spread=stdev(b) if len(b) > 1 else None,
        gap_closed=(mean(b) - base_b) / (base_a - base_b) if base_a > base_b else None,
        lost_by_choice=mean(regrets) if regrets else None,
    )
