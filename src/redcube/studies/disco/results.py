"""The DisCo study's stored results, indexed by column and treatment."""

from collections.abc import Mapping
from statistics import mean

from redcube.studies.disco.design import Column, get_column
from redcube.studies.results import GroupedResults
from redcube.studies.trials import Trial
from redcube.utils.types import Json


class DiscoResults:
    def __init__(self, stored_results: Mapping[Trial, Json | None]) -> None:
        self._groups = GroupedResults(stored_results, lambda trial: (get_column(trial), trial.arm))

    def get_first_trial(self, column: Column, treatment: str) -> Trial:
        return self._groups.trials[column, treatment][0]

    def get_first_result(self, column: Column, treatment: str) -> Json:
        """Return the result for the first seed."""
        return self._groups.get_result(self.get_first_trial(column, treatment))

    def get_seed_results(self, column: Column, treatment: str) -> list[Json]:
        return self._groups.get_seed_results((column, treatment))

    def compute_mean(self, column: Column, treatment: str, key: str = "test") -> float:
        """Return the mean over seeds of the result field `key`."""
        return mean(result[key] for result in self.get_seed_results(column, treatment))
