"""Run one ShapeWorld trial and compute its stored metrics."""

import time
from dataclasses import replace
from pathlib import Path

from redcube.adaptation.adapt import adapt
from redcube.data.generate import generate
from redcube.evaluation.predictions import evaluate
from redcube.inference.run import Run
from redcube.loaders.mixture import Stage
from redcube.studies.shapeworld.design import TASK_VARIANTS, ShapeWorldTrial
from redcube.studies.trials import Trial, lock_directory
from redcube.training.train import train
from redcube.utils.types import Json

QUICK_ENCODER = "microsoft/resnet-50"
EVALUATION_QUESTION_COUNT = 10_000


def prepare_dataset(trial: ShapeWorldTrial, task: str, for_training: bool = True) -> Path:
    """Generate the dataset of `task` if it is missing, and return its directory.

    If `for_training` is False, the train split has only one image.
    """
    budget = trial.resolved_budget
    is_published = trial.experiment.is_published
    variant = replace(TASK_VARIANTS[task], as_published=is_published, questions=budget.questions)
    evaluation_image_count = trial.profile.images or EVALUATION_QUESTION_COUNT // budget.questions
    train_image_count = (budget.images or variant.images["train"]) if for_training else 1
    split_sizes = {
        "train": train_image_count,
        "val": evaluation_image_count,
        "test": evaluation_image_count,
    }
    name = (
        f"{task}-{'published' if is_published else 'default'}-{split_sizes['train']}-{trial.seed}"
    )
    with lock_directory(trial.directory / "work" / "data" / name) as output_directory:
        return generate(
            replace(variant, images=split_sizes), out=output_directory, seed=trial.seed, workers=1
        ).data


def get_run_directory(trial: ShapeWorldTrial) -> Path:
    return trial.directory / "work" / trial.name


def get_model_options(trial: ShapeWorldTrial) -> Json:
    """Return the arguments of `train` that select the model."""
    experiment = trial.experiment
    has_resnet = experiment.stem in ("frozen", "finetuned")
    return {
        "model": experiment.model,
        "size": trial.profile.size,
        "encoder": (trial.profile.encoder or QUICK_ENCODER) if has_resnet else None,
        "finetune": experiment.stem == "finetuned",
    }


def _train_or_adapt(trial: ShapeWorldTrial) -> tuple[Path, int]:
    """Return the run directory and the seconds taken, excluding data generation and the parent."""
    experiment = trial.experiment
    parent_run = (
        _train_or_adapt(replace(trial, experiment=experiment.parent))[0]
        if experiment.parent
        else None
    )
    data = [
        TASK_VARIANTS[task] if experiment.is_streamed else prepare_dataset(trial, task)
        for task in experiment.tasks
    ]
    options = trial.get_training_options(trial.resolved_budget.steps)
    with lock_directory(get_run_directory(trial)) as output_directory:
        start_time = time.monotonic()
        if parent_run and experiment.adaptation_method:
            adapt(
                parent_run,
                unlabeled=f"{data[0]}:test",
                out=output_directory,
                method=experiment.adaptation_method,
                **options,
            )
        else:
            stage = Stage(list(zip(data, experiment.weights or [1] * len(data), strict=True)))
            train(
                [stage],
                out=output_directory,
                init=parent_run,
                **get_model_options(trial),
                **options,
            )
        return output_directory, round(time.monotonic() - start_time)


def run_trial(trial: Trial) -> Json:
    assert isinstance(trial, ShapeWorldTrial)
    is_fresh = not get_run_directory(trial).exists()
    run_directory, seconds = _train_or_adapt(trial)
    run = Run(run_directory)
    tasks = trial.experiment.tasks
    steps = [record["step"] for record in run.history]
    curves = _get_validation_curves(run, len(tasks))
    return {
        "steps": steps,
        "seconds": seconds if is_fresh else None,
        "supervision": run.manifest["supervision"],
        "tasks": {
            task: _compute_accuracies(trial, run, task)
            | {"curve": [round(accuracy, 4) for accuracy in curve]}
            for task, curve in zip(tasks, curves, strict=True)
        },
    }


def _get_validation_curves(run: Run, task_count: int) -> list[list[float]]:
    """Return the validation accuracy at each checkpoint, for each task in mixture order."""
    keys = [key for key in run.history[0] if key.startswith("val: ")] if task_count > 1 else ["val"]
    return [[record[key] for record in run.history] for key in keys]


def _compute_accuracies(trial: ShapeWorldTrial, run: Run, task: str) -> Json:
    # Adaptation used the test images, so an adapted run is evaluated on data from another seed.
    is_adapted = bool(trial.experiment.adaptation_method)
    for_training = not (is_adapted or trial.experiment.is_streamed)
    seed = trial.seed + 1_000 if is_adapted else trial.seed
    data = prepare_dataset(replace(trial, seed=seed), task, for_training)
    val, test = (
        evaluate(run, data=data, split=split, device=trial.device) for split in ("val", "test")
    )
    by_construction = {
        name: round(score.accuracy, 4) for name, score in test.by_construction.items()
    }
    return {"val": val.accuracy, "test": test.accuracy, "by_construction": by_construction}
