"""The report chapters for runs: one chapter per evaluation dataset."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from redcube.data.store import Dataset
from redcube.inference.run import Run, open_run
from redcube.reporting.accuracy_sections import build_accuracy_sections, build_examples_section
from redcube.reporting.blocks import Chapter
from redcube.reporting.comparison import Comparison
from redcube.reporting.formatting import get_display_names
from redcube.reporting.trace_section import build_trace_sections
from redcube.reporting.training_sections import build_training_sections
from redcube.utils.types import PathLike


def build_run_chapters(
    sources: Sequence[PathLike | Run], data: PathLike | None, split: str | None, device: str
) -> list[Chapter]:
    runs = [open_run(source) for source in sources]
    runs_by_data: dict[Path, dict[str, Run]] = defaultdict(dict)
    for name, run in zip(get_display_names([run.path for run in runs]), runs, strict=True):
        runs_by_data[run.find_labeled_data().path if data is None else Path(data)][name] = run
    chapters = []
    for name, (data_directory, group) in zip(
        get_display_names(list(runs_by_data)), runs_by_data.items(), strict=True
    ):
        comparison = Comparison.from_runs(group, Dataset(data_directory), split, device)
        sections = [*build_accuracy_sections(comparison), *build_training_sections(comparison)]
        if comparison.splits:
            sections += [build_examples_section(comparison), *build_trace_sections(comparison)]
        chapters.append(Chapter(f"Results on “{name}”", sections))
    return chapters
