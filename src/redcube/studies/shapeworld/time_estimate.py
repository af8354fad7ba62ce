"""Estimate the ShapeWorld trials' cost by timing a few steps of each model type."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from redcube.loaders.labeled import TrainingData
from redcube.models.registry import get_training_defaults
from redcube.storage.directories import is_finished
from redcube.studies.shapeworld.design import ShapeWorldTrial
from redcube.studies.shapeworld.runner import get_model_options, get_run_directory, prepare_dataset
from redcube.studies.time_estimate import SAMPLE_IMAGE_COUNT, time_training_step
from redcube.studies.trials import Trial
from redcube.training.defaults import get_preset_steps
from redcube.worlds.shapeworld.schema import WORLD


def estimate_costs(trials: Sequence[Trial], temporary_directory: Path) -> dict[Path, float]:
    """Return the estimated training seconds for each unfinished run directory."""
    step_seconds: dict[tuple[str, str], float] = {}
    costs: dict[Path, float] = {}

    def add_cost(trial: ShapeWorldTrial) -> None:
        experiment = trial.experiment
        profile = replace(trial.profile, images=SAMPLE_IMAGE_COUNT)
        sample_trial = replace(trial, profile=profile, directory=temporary_directory, seed=0)
        task_data = [TrainingData(prepare_dataset(sample_trial, task)) for task in experiment.tasks]
        model_key = (experiment.model, experiment.stem)
        if model_key not in step_seconds:
            step_seconds[model_key] = time_training_step(
                task_data[-1], get_model_options(trial), trial.device
            )
        defaults = get_training_defaults(experiment.model, profile.size, WORLD)
        default_steps = defaults.get_mixture_steps(
            get_preset_steps(training_data, defaults) for training_data in task_data
        )
        costs[get_run_directory(trial)] = step_seconds[model_key] * (
            trial.resolved_budget.steps or default_steps
        )
        if experiment.parent:
            add_cost(replace(trial, experiment=experiment.parent))

    for trial in trials:
        assert isinstance(trial, ShapeWorldTrial)
        add_cost(trial)
    return {directory: cost for directory, cost in costs.items() if not is_finished(directory)}
