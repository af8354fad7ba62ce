"""Runs evaluated on the same questions, for side-by-side display."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from redcube.data.store import Dataset, Split
from redcube.evaluation.diagnostics import SplitEvaluation, get_gradable_rows
from redcube.evaluation.seen_images import SeenImageCounts, count_seen_images, load_seen_images
from redcube.inference.run import Run
from redcube.inference.world_matching import require_matching_world
from redcube.loaders.labeled import VAL_SPLITS
from redcube.utils.errors import RedcubeError

TARGET_SPLITS = ("unseen", "test", "valB", "testB")


@dataclass(frozen=True)
class EvaluatedRun:
    name: str
    run: Run
    evaluations: dict[str, SplitEvaluation]
    """Keyed by condition."""
    seen_counts: dict[str, SeenImageCounts]
    """Keyed by condition: how many of the evaluated images the run has seen."""

    @property
    def method(self) -> str | None:
        """The adaptation method, or None if the run is not adapted."""
        return self.run.config.get("method")

    @property
    def selected_step(self) -> int:
        return int(self.run.manifest["result"]["selected_step"])


@dataclass(frozen=True)
class Comparison:
    data: Dataset
    splits: dict[str, Split]
    """Keyed by condition: A, then B. A condition without a gradable split is absent."""
    evaluated_runs: Sequence[EvaluatedRun]
    device: str

    @classmethod
    def from_runs(
        cls, runs: dict[str, Run], data: Dataset, target_split: str | None, device: str
    ) -> Self:
        for run in runs.values():
            require_matching_world(run, data)
        if target_split is not None and not len(get_gradable_rows(data[target_split])):
            raise RedcubeError(
                f"{data[target_split]} has no question with both an image and an answer. "
                f"Pass a split (--split) other than {target_split!r}."
            )
        candidates = {
            "A": VAL_SPLITS,
            "B": TARGET_SPLITS if target_split is None else [target_split],
        }
        splits = {
            condition: split
            for condition, names in candidates.items()
            if (split := find_gradable_split(data, names)) is not None
        }
        evaluated_runs = []
        for name, run in runs.items():
            predictor = run.load_predictor(device)
            evaluations = {
                condition: SplitEvaluation.from_predictor(predictor, split)
                for condition, split in splits.items()
            }
            seen_images = load_seen_images(run, [data])
            seen_counts = {
                condition: count_seen_images(seen_images, split, evaluations[condition].image_rows)
                for condition, split in splits.items()
            }
            evaluated_runs.append(EvaluatedRun(name, run, evaluations, seen_counts))
        return cls(data, splits, evaluated_runs, device)

    @property
    def primary_condition(self) -> str:
        """The condition that breakdowns are shown for: B if there is one."""
        return "B" if "B" in self.splits else "A"

    def format_label(self, condition: str) -> str:
        return f"{condition} ({self.splits[condition].name})"


def find_gradable_split(data: Dataset, names: Sequence[str]) -> Split | None:
    existing_splits = (data[name] for name in names if name in data.split_names)
    return next((split for split in existing_splits if len(get_gradable_rows(split))), None)
