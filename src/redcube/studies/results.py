"""A study's stored results, grouped by trials that differ only in their seed."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from redcube.studies.trials import Trial
from redcube.studies.verdicts import NotRunError
from redcube.utils.types import Json


class GroupedResults:
    def __init__(
        self, stored_results: Mapping[Trial, Json | None], key: Callable[[Any], Hashable]
    ) -> None:
        """Group the trials.

        Args:
            stored_results: Each trial's result, or None if the trial has not been run.
            key: Maps a trial to its group's key.
        """
        self._stored_results = stored_results
        self.trials: dict[Hashable, list[Trial]] = defaultdict(list)
        for trial in stored_results:
            self.trials[key(trial)].append(trial)

    def get_result(self, trial: Trial) -> Json:
        """Return the result of `trial`, or raise NotRunError if it has none."""
        if (result := self._stored_results[trial]) is None:
            raise NotRunError(trial.name)
        return result

    def get_seed_results(self, key: Hashable) -> list[Json]:
        """Return one result per seed for the group `key`.

        Raises NotRunError if any seed is missing, so that means always cover the same seeds.
        """
        return list(map(self.get_result, self.trials[key]))
