"""The `study` command: run the trials that have no stored result, then summarize all results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from joblib import cpu_count

from redcube.runtime.device import choose_device, resolve_device_name
from redcube.storage.atomic import write_json
from redcube.storage.directories import read_json
from redcube.studies import crosscheck
from redcube.studies.disco import design, summary
from redcube.studies.disco import metrics as measuring
from redcube.studies.shapeworld import design as shapeworld_design
from redcube.studies.shapeworld import runner as shapeworld_running
from redcube.studies.shapeworld import summary as shapeworld_summary
from redcube.studies.shapeworld import time_estimate as shapeworld_pace
from redcube.studies.time_estimate import (
    CostEstimator,
    estimate_clevr_costs,
    estimate_duration_seconds,
)
from redcube.studies.trials import Profile, Trial
from redcube.studies.verdicts import StudySummary
from redcube.utils.errors import RedcubeError, filter_names, get_registered
from redcube.utils.logging import get_logger
from redcube.utils.progress import track_progress
from redcube.utils.types import Json, PathLike
from redcube.utils.workers import LocalExecutor, RayExecutor, create_executor

logger = get_logger(__name__)

PROFILES = {
    "quick": Profile(),
    "paper": Profile(size="paper", image_size="336x224", encoder="microsoft/resnet-101"),
}


class StudySpec(NamedTuple):
    plan_trials: Callable[[Trial], list[Trial]]
    """Derives the study's trials from a template trial."""
    run_trial: Callable[[Trial], Json]
    summarize_results: Callable[[Mapping[Trial, Json | None], Path], Any]
    estimate_costs: CostEstimator = estimate_clevr_costs


STUDIES = {
    "crosscheck": StudySpec(
        crosscheck.plan_trials, crosscheck.run_trial, crosscheck.summarize_results
    ),
    "disco": StudySpec(design.plan_trials, measuring.run_trial, summary.summarize_results),
    "shapeworld": StudySpec(
        shapeworld_design.plan_trials,
        shapeworld_running.run_trial,
        shapeworld_summary.summarize_results,
        shapeworld_pace.estimate_costs,
    ),
}


def study(
    name: str,
    *,
    profile: str | Profile = "quick",
    only: Sequence[str] | None = None,
    encoder: str | None = None,
    out: PathLike = "out/studies",
    workers: int | None = None,
    ray: str | None = None,
    device: str = "auto",
) -> crosscheck.CrosscheckSummary | StudySummary:
    """Run a study, and store one JSON file per cell in `out/name`. A repeated call resumes it.

    Args:
        name: `crosscheck`, `disco` or `shapeworld`.
        profile: `quick`, `paper` or a `Profile`.
        only: Glob patterns for the names of the cells to run. None runs all; an empty list none.
        encoder: A pretrained image encoder that overrides the profile's.
        out: The parent of the study's output directory.
        workers: The number of cells to run in parallel.
        ray: The address of a Ray cluster. Every node must have access to `out`.
        device: The PyTorch device name, or `auto`.
    """
    study_spec = get_registered("study", name, STUDIES)
    directory = Path(out) / name
    profile = get_registered("profile", profile, PROFILES) if isinstance(profile, str) else profile
    profile = replace(profile, encoder=encoder or profile.encoder)
    device = resolve_device_name(device)
    default_worker_count = cpu_count() if ray or choose_device(device).type == "cpu" else 1
    trials = study_spec.plan_trials(
        Trial(profile=profile, directory=directory.absolute(), device=device)
    )
    stored_results = {trial: _load_result(trial) for trial in trials}
    selected_names = filter_names("cell", [trial.name for trial in trials], only)
    if pending_trials := [
        trial for trial in trials if trial.name in selected_names and not stored_results[trial]
    ]:
        with create_executor(
            workers, ray, default_worker_count=default_worker_count, use_gpus=device != "cpu"
        ) as executor:
            _run_trials(study_spec, pending_trials, executor)
    results = {trial: _load_result(trial) for trial in trials}
    if missing_count := sum(result is None for result in results.values()):
        logger.info(f"{missing_count} of {len(trials)} cells have not been run.")
    return study_spec.summarize_results(results, directory)


def _load_result(trial: Trial) -> Json | None:
    """Return the stored result or None. Raise if it was written with different settings."""
    if not trial.result_file.exists():
        return None
    result: Json = read_json(trial.result_file)
    for section, settings in trial.settings.items():
        for name, requested_value in settings.items():
            stored_value = result.get(section, {}).get(name)
            if stored_value != requested_value:
                raise RedcubeError(
                    f"{trial.result_file} was written with another profile: {section}.{name} is "
                    f"{stored_value!r}, but {requested_value!r} was requested. "
                    "Set `out` (--out) to a different directory."
                )
    return result


def _run_trials(
    study_spec: StudySpec, trials: Sequence[Trial], executor: LocalExecutor | RayExecutor
) -> None:
    logger.info(f"Cells to run: {len(trials)}.")
    if isinstance(executor, LocalExecutor):
        seconds = estimate_duration_seconds(
            trials, min(executor.worker_count, len(trials)), study_spec.estimate_costs
        )
        hours, minutes = divmod(round(seconds / 60), 60)
        logger.info(f"Estimated duration: {hours} h {minutes} min.")
    # Schedule base models and GANs first, because other trials depend on them.
    ordered_trials = sorted(trials, key=lambda trial: trial.arm not in ("base", "gan"))
    trials[0].directory.mkdir(parents=True, exist_ok=True)
    with track_progress("Study", len(trials)) as advance:
        for _ in executor.map(partial(_run_trial, study_spec.run_trial), ordered_trials):
            advance(1)


def _run_trial(run_trial: Callable[[Trial], Json], trial: Trial) -> None:
    if not trial.directory.is_dir():
        raise RedcubeError(
            f"The directory {trial.directory} does not exist on a worker. "
            "Set `out` (--out) to a path on a shared file system."
        )
    header = {name: getattr(trial, name) for name in ("task", "bias", "model", "seed", "arm")}
    write_json(trial.result_file, header | trial.settings | run_trial(trial))
