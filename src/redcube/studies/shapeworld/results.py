"""The ShapeWorld study's stored results, indexed by experiment."""

from collections.abc import Mapping
from statistics import mean

import numpy as np

from redcube.studies.results import GroupedResults
from redcube.studies.shapeworld.design import Experiment, create_single_task
from redcube.studies.trials import Trial
from redcube.utils.types import Json


class ShapeWorldResults:
    """In every method, `task` defaults to the last task of the experiment's mixture."""

    def __init__(self, stored_results: Mapping[Trial, Json | None]) -> None:
        self.get_seed_results = GroupedResults(
            stored_results, lambda trial: trial.experiment
        ).get_seed_results

    def get_seed_values(
        self, experiment: Experiment, key: str = "val", task: str = ""
    ) -> list[float]:
        return [
            result["tasks"][task or experiment.tasks[-1]][key]
            for result in self.get_seed_results(experiment)
        ]

    def compute_mean(self, experiment: Experiment, key: str = "val", task: str = "") -> float:
        return mean(self.get_seed_values(experiment, key, task))

    def compute_gain_over_blind(self, experiment: Experiment) -> float:
        """Return the validation accuracy minus that of the blind (caption-only) model."""
        return self.compute_mean(experiment) - self.compute_mean(
            create_single_task(experiment.tasks[-1], "blind")
        )

    def get_steps(self, experiment: Experiment) -> list[int]:
        return self.get_seed_results(experiment)[0]["steps"]

    def compute_mean_curve(self, experiment: Experiment, task: str = "") -> list[float]:
        """Return validation accuracy at step 0 and every 10% of the run, averaged over seeds."""
        return np.mean(self.get_seed_values(experiment, "curve", task), axis=0).tolist()

    def interpolate_accuracy(self, experiment: Experiment, fraction: float) -> float:
        """Return the validation accuracy after `fraction` (0 to 1) of the run's steps."""
        steps = self.get_steps(experiment)
        return float(np.interp(fraction * steps[-1], steps, self.compute_mean_curve(experiment)))
