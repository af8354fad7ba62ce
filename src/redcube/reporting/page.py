"""The `report` command: one HTML page that needs no network and no scripts."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from jinja2 import Environment, PackageLoader, StrictUndefined

from redcube.data.store import Dataset
from redcube.reporting.blocks import Chapter
from redcube.reporting.data_chapter import build_data_chapter
from redcube.reporting.formatting import get_display_names
from redcube.storage.atomic import write_bytes
from redcube.storage.directories import get_artifact_type
from redcube.utils.errors import RedcubeError, translate_memory_errors
from redcube.utils.types import PathLike

if TYPE_CHECKING:
    from redcube.inference.run import Run

# The first bytes of every report. Only a file that starts with them may be overwritten.
SIGNATURE = b"<!doctype html>\n<!-- redcube report -->\n"


@dataclass(frozen=True)
class ReportResult:
    report: Path


@translate_memory_errors()
def report(
    *sources: "PathLike | Run",
    out: PathLike | None = None,
    data: PathLike | None = None,
    split: str | None = None,
    device: str = "auto",
) -> ReportResult:
    """Write one HTML page that compares runs side by side and summarizes data directories.

    Args:
        sources: Run directories, opened runs, or data directories.
        out: The output file. By default, `report.html` in the last run's directory, or else in the
            first data directory.
        data: The data directory to evaluate the runs on. By default, each run's training data. Its
            validation split is condition A.
        split: The split that is condition B. By default, `unseen` or `test`.
        device: The torch device, or `auto`.
    """
    if not sources:
        raise RedcubeError("report requires at least one run or data directory.")
    sources_by_directory = {_get_source_directory(source).resolve(): source for source in sources}
    runs = [
        source
        for directory, source in sources_by_directory.items()
        if get_artifact_type(directory) == "run"
    ]
    datasets = [
        Dataset(directory)
        for directory in sources_by_directory
        if get_artifact_type(directory) == "data"
    ]
    if not runs and (data is not None or split is not None):
        raise RedcubeError(
            f"data (--data) and split (--split) apply only to runs, but no run is named: "
            f"got data={data}, split={split}."
        )
    out = (
        _get_source_directory(runs[-1] if runs else sources[0]) / "report.html"
        if out is None
        else Path(out)
    )
    if out.exists() and not _is_report(out):
        raise RedcubeError(f"{out} already holds something else. Pass another path as out (--out).")

    chapters = []
    if runs:
        from redcube.reporting.run_chapters import build_run_chapters  # Imports torch.

        chapters += build_run_chapters(runs, data, split, device)
    names = get_display_names([dataset.path for dataset in datasets])
    chapters += map(build_data_chapter, datasets, names)
    write_page(chapters, out)
    return ReportResult(out)


def write_page(chapters: Sequence[Chapter], output_path: Path) -> None:
    page = _render_page(chapters)
    try:
        write_bytes(output_path, page)
    except OSError as error:
        raise RedcubeError(
            f"Cannot write {output_path}: {error.strerror}. Pass another path as out (--out)."
        ) from None


def _get_source_directory(source: "PathLike | Run") -> Path:
    directory = Path(source) if isinstance(source, str | os.PathLike) else source.path
    if not directory.exists():
        raise RedcubeError(f"There is no run or data directory at {directory}.")
    if get_artifact_type(directory) is None:
        raise RedcubeError(f"{directory} is neither a redcube run nor a redcube data directory.")
    return directory


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(SIGNATURE)) == SIGNATURE


def _render_page(chapters: Sequence[Chapter]) -> bytes:
    environment = Environment(
        loader=PackageLoader("redcube.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["class_name"] = lambda block: type(block).__name__
    page = environment.get_template("page.html").render(
        chapters=chapters, version=version("redcube")
    )
    # A directory name may contain surrogates, which UTF-8 cannot encode.
    return SIGNATURE + page.encode(errors="replace")
