"""The input of every reader, and its record of what was left unused."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from redcube.data.formats.splits import find_enclosing_split
from redcube.data.walk import walk_files
from redcube.storage.directories import get_artifact_type

UNSUPPORTED_SUFFIXES = (
    *(".gz", ".bz2", ".xz", ".zst", ".zip", ".tar", ".tgz", ".7z", ".txt", ".tab", ".xml"),
    *(".arrow", ".feather", ".pq", ".xls", ".xlsm", ".ods", ".h5", ".hdf5", ".npy", ".npz"),
    *(".pkl", ".pickle", ".tfrecord", ".db", ".sqlite"),
)
"""Data files that may hold questions, in formats that `import` does not read."""
DOCUMENTATION_NAME = re.compile(r"(?i)readme|licen[cs]e|copyright|requirements")


@dataclass(frozen=True)
class IgnoredFile:
    ignored_file: Path
    reason: str


@dataclass(frozen=True)
class ColumnUsage:
    used_columns: dict[str, str]
    """The column name for each role."""
    ignored_columns: list[str]


@dataclass
class ImportReport:
    unsupported_programs: int = 0
    """Questions that were imported without their program."""
    invalid_metadata: int = 0
    """Optional values (families, coordinates, relationships, scenes) that were omitted."""
    ignored_images: int = 0
    """Images in a CLEVR directory that belong to no example."""
    ignored_annotations: int = 0
    """Rows of an annotation file whose question id is in no question file."""
    ignored_files: list[IgnoredFile] = field(default_factory=list)
    columns: list[ColumnUsage] = field(default_factory=list)
    """One entry for each distinct table header."""

    def ignore_file(self, path: Path, reason: str) -> None:
        self.ignored_files.append(IgnoredFile(path, reason))


@dataclass(frozen=True)
class ImportContext:
    path: Path
    """The imported file or directory."""
    scratch_directory: Path
    column_overrides: dict[str, str]
    report: ImportReport = field(default_factory=ImportReport)

    @cached_property
    def root(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    @cached_property
    def enclosing_split(self) -> str | None:
        return find_enclosing_split(self.path)

    @cached_property
    def files(self) -> list[Path]:
        """The files at `path`, except those in directories that redcube's commands created."""
        if not self.path.is_dir():
            return [self.path]
        files = list(walk_files(self.path))
        manifests = (file for file in files if file.name == "manifest.json")
        excluded = {file.parent for file in manifests if get_artifact_type(file.parent)}
        return [file for file in files if not excluded or excluded.isdisjoint(file.parents)]

    def select_files(self, *suffixes: str) -> list[Path]:
        return [file for file in self.files if file.suffix.lower() in suffixes]

    def report_unsupported_files(self) -> None:
        """Add the data files in unsupported formats to `report.ignored_files`."""
        for path in self.select_files(*UNSUPPORTED_SUFFIXES):
            if not DOCUMENTATION_NAME.match(path.name):
                self.report.ignore_file(
                    path,
                    f"Files ending in {path.suffix} are not read. If it holds questions, "
                    "decompress it or convert it to CSV, JSON or Parquet.",
                )
