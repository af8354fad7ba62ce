"""The treatments that a trial can apply to its data and base model, and their common metrics."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from redcube.adaptation.adapt import get_adaptation_steps
from redcube.adaptation.crosscheck.method import Crosscheck
from redcube.data.store import Dataset
from redcube.evaluation.metrics import Scores
from redcube.evaluation.predictions import evaluate
from redcube.inference.run import Run
from redcube.loaders.augmentations import MIRROR, RECOLOR, SHIFT
from redcube.loaders.labeled import TrainingData
from redcube.pretraining.pretrain import pretrain
from redcube.studies.trials import Trial
from redcube.training.train import train
from redcube.utils.types import Json

PRETRAINING_TREATMENTS = ("vae", "simclr")
ABLATION_PERCENTILES = (20, 35, 40, 45, 90)


def _run_pretraining(trial: Trial) -> None:
    pretrained = pretrain(
        trial.prepare_dataset(),
        unlabeled=trial.prepare_unlabeled_images(),
        out=trial.get_work_directory(f"{trial.arm}-stem"),
        method=trial.arm,
        **trial.model_options,
        **trial.get_training_options(),
    )
    trial.train_model(trial.run_directory, init=pretrained.run)


def _run_views_only(trial: Trial) -> None:
    learning_rate = (
        Run(trial.prepare_base_run()).config["recipe"]["rate"] * Crosscheck.LR_MULTIPLIER
    )
    trial.adapt_base_model(
        method="control", views=[SHIFT, MIRROR, RECOLOR], rate=learning_rate, veto=False
    )


def _run_oracle(trial: Trial) -> None:
    """Fine-tune the base model with labels for B, for as many steps as the other treatments."""
    data = replace(trial, bias=0.5).prepare_dataset()
    steps = trial.budget.adapting or get_adaptation_steps(
        TrainingData(data), trial.model, trial.profile.size
    )
    train(
        data,
        out=trial.run_directory,
        init=trial.prepare_base_run(),
        **trial.get_training_options(steps),
    )


def _adapt_to_condition_a(trial: Trial) -> None:
    """Adapt to new condition A images, as many as the test split has."""
    image_count = len(Dataset(trial.prepare_dataset())["test"])
    other_data = trial.generate_dataset(
        trial.get_work_directory("other-data"), images=image_count, seed=trial.seed + 1_000
    )
    trial.adapt_base_model(unlabeled=f"{other_data}:train")


def _adapt_to_noise(trial: Trial) -> None:
    shape = Dataset(trial.prepare_dataset())["test"].images.shape
    trial.adapt_base_model(
        unlabeled=np.random.default_rng(trial.seed).integers(256, size=shape, dtype=np.uint8)
    )


TREATMENTS: dict[str, Callable[[Trial], object]] = {
    "base": Trial.prepare_base_run,
    **dict.fromkeys(PRETRAINING_TREATMENTS, _run_pretraining),
    **{
        method: partial(Trial.adapt_base_model, method=method)
        for method in ("crosscheck", "disco", "tent", "control", "batchnorm")
    },
    # As published. The other baselines use no destroying view, so the veto never applies to them.
    "fixmatch": partial(Trial.adapt_base_model, method="fixmatch", veto=False),
    "disco-g": lambda trial: trial.adapt_base_model(
        method="disco", proposals="gan", gan=trial.prepare_gan()
    ),
    "disco-unfiltered": partial(Trial.adapt_base_model, method="disco-unfiltered"),
    **{
        f"disco-{percentile}": partial(
            Trial.adapt_base_model, method="disco", percentile=percentile
        )
        for percentile in ABLATION_PERCENTILES
    },
    "views-alone": _run_views_only,
    # RECOLOR is never applied, but declaring it still determines which questions are reliable.
    "labels-alone": partial(
        Trial.adapt_base_model, views=[SHIFT, MIRROR, replace(RECOLOR, chance=0)]
    ),
    "ceiling": _run_oracle,
    "pool-of-a": _adapt_to_condition_a,
    "pool-of-noise": _adapt_to_noise,
}


def run_treatment(trial: Trial) -> tuple[Json, Scores]:
    """Apply the treatment `trial.arm`. Return the run's metrics and its scores on `unseen`."""
    data = trial.prepare_dataset()
    is_new_run = not trial.run_directory.exists()
    if trial.arm != "base":
        trial.prepare_base_run()
    start_time = time.monotonic()
    TREATMENTS[trial.arm](trial)
    seconds = round(time.monotonic() - start_time)
    run = Run(trial.run_directory)
    scores_a, scores_b = (
        evaluate(run, data=data, split=name, device=trial.device) for name in ("val", "unseen")
    )
    metrics = {
        "A": scores_a.accuracy,
        "B": scores_b.accuracy,
        "B_held_out": scores_b.held_out and scores_b.held_out.accuracy,
        "seconds": seconds if is_new_run else None,
        "supervision": run.manifest["supervision"],
    }
    return metrics | run.manifest["result"], scores_b
