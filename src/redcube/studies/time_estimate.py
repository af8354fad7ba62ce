"""Estimate a study's duration by timing a few steps of each model type on this machine."""

import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from redcube.data.images import parse_size
from redcube.data.unlabeled import UnlabeledImages
from redcube.gan.train import GAN_DEFAULTS, GanObjective, build_gan_config
from redcube.loaders.labeled import TrainingData
from redcube.models.registry import get_training_defaults
from redcube.pretraining.pretrain import get_default_schedule
from redcube.runtime.device import choose_device, configure_malloc, limit_threads
from redcube.runtime.random_state import fork_random_state, get_module_device
from redcube.storage.directories import is_finished
from redcube.studies.treatments import PRETRAINING_TREATMENTS
from redcube.studies.trials import STUDY_TASKS, Trial
from redcube.training.context import create_training_context
from redcube.training.defaults import get_preset_steps
from redcube.training.model_setup import set_up_model
from redcube.training.objectives.supervised import SupervisedObjective
from redcube.training.trainer import Objective, train_step
from redcube.utils.types import Json

SAMPLE_IMAGE_COUNT = 40
OVERHEAD_FACTOR = 1.5  # covers generation, detector training, pseudo-labeling and evaluation


CostEstimator = Callable[[Sequence[Trial], Path], dict[Path, float]]
"""Maps trials and a temporary directory to training seconds per unfinished output directory."""


def estimate_duration_seconds(
    trials: Sequence[Trial], worker_count: int, estimate_costs: CostEstimator
) -> float:
    """Estimate the wall-clock time of `trials` on `worker_count` parallel workers."""
    with (
        limit_threads(max(1, torch.get_num_threads() // worker_count)),
        tempfile.TemporaryDirectory() as temporary_directory,
    ):
        costs = estimate_costs(trials, Path(temporary_directory)).values()
    return OVERHEAD_FACTOR * max([sum(costs) / worker_count, *costs])


def time_training_step(training_data: TrainingData, architecture: Json, device: str) -> float:
    """Return the seconds per training step. `architecture` holds the model arguments of `train`."""
    model_setup = set_up_model(training_data, seed=0, **architecture)
    return time_objective_step(
        SupervisedObjective(
            create_training_context(
                model_setup.create_predictor(training_data, device),
                training_data,
                model_setup.defaults.optimization,
                steps=99,
                views=(),
            )
        )
    )


def time_objective_step(objective: Objective, step_count: int = 4) -> float:
    """Return the minimum duration in seconds of `step_count` steps. Updates the weights."""
    durations = []
    configure_malloc()
    with fork_random_state(get_module_device(objective.module)):
        for step in range(1, step_count + 1):
            start_time = time.perf_counter()
            train_step(objective, 0, step).item()
            durations.append(time.perf_counter() - start_time)
    return min(durations)


def estimate_clevr_costs(trials: Sequence[Trial], temporary_directory: Path) -> dict[Path, float]:
    """The `CostEstimator` of the studies on CLEVR tasks."""
    costs = {}
    timer = _StepTimer(temporary_directory)
    for trial in trials:
        if trial.arm in ("gan", "disco-g"):
            steps = trial.profile.steps or GAN_DEFAULTS[trial.profile.size].steps
            costs[trial.gan_directory] = steps * timer.time_gan_step(
                timer.create_sample_trial(trial)
            )
        if trial.arm == "gan":
            continue
        step_seconds, default_steps = timer.time_model_step(timer.create_sample_trial(trial))
        training_steps = trial.profile.steps or trial.budget.training or default_steps
        default_adaptation_steps = get_training_defaults(
            trial.model, trial.profile.size
        ).get_adaptation_steps(default_steps)
        adaptation_steps = trial.profile.steps or trial.budget.adapting or default_adaptation_steps
        costs[trial.run_directory] = step_seconds * adaptation_steps
        if (
            trial.arm in PRETRAINING_TREATMENTS
        ):  # assumes that pretraining and training steps cost the same
            image_count = STUDY_TASKS[trial.task].images["test"]
            pretraining_steps = (
                trial.profile.steps
                or get_default_schedule(trial.arm, trial.profile.size, image_count)[1]
            )
            costs[trial.run_directory] = step_seconds * (pretraining_steps + training_steps)
        costs[trial.get_work_directory("base")] = step_seconds * training_steps
    return {directory: cost for directory, cost in costs.items() if not is_finished(directory)}


class _StepTimer:
    def __init__(self, temporary_directory: Path) -> None:
        self.temporary_directory = temporary_directory
        self.time_model_step = cache(self._time_model_step)
        self.time_gan_step = cache(self._time_gan_step)

    def create_sample_trial(self, trial: Trial) -> Trial:
        """Return a trial with SAMPLE_IMAGE_COUNT images and the same time per step as `trial`."""
        profile = replace(trial.profile, images=SAMPLE_IMAGE_COUNT)
        return replace(
            trial, bias=0.0, seed=0, arm="base", profile=profile, directory=self.temporary_directory
        )

    def _time_model_step(self, trial: Trial) -> tuple[float, int]:
        """Return the seconds per step, and the default step count for the full dataset."""
        training_data = TrainingData(trial.prepare_dataset())
        step_seconds = time_training_step(training_data, trial.model_options, trial.device)
        defaults = get_training_defaults(trial.model, trial.profile.size)
        return step_seconds, get_preset_steps(training_data, defaults)

    def _time_gan_step(self, trial: Trial) -> float:
        image_size = parse_size(trial.profile.image_size)
        unlabeled = UnlabeledImages.open(trial.prepare_unlabeled_images(), image_size)
        config = build_gan_config(unlabeled, image_size, trial.profile.size, None, seed=0)
        return time_objective_step(
            GanObjective(unlabeled, config, self.temporary_directory, choose_device(trial.device))
        )
