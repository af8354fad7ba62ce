"""Write a data directory in a format that other tools read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from redcube.data.formats.clevr.writer import write_clevr
from redcube.data.formats.h5 import write_h5
from redcube.data.formats.parquet.writer import write_parquet
from redcube.data.store import Dataset
from redcube.storage.staging import stage_directory
from redcube.utils.errors import get_registered, translate_memory_errors
from redcube.utils.progress import track_progress
from redcube.utils.types import PathLike

WRITERS = {"clevr": write_clevr, "parquet": write_parquet, "h5": write_h5}


@dataclass(frozen=True)
class ExportResult:
    files: list[Path]
    """The written files. A split's images are listed as their directory."""


@translate_memory_errors()
def export(
    data: PathLike, *, format: Literal["clevr", "parquet", "h5"], out: PathLike
) -> ExportResult:
    """Write every split of `data` to the new or empty directory `out`.

    Args:
        data: A data directory.
        format: CLEVR's JSON and PNG files, Hugging Face Parquet, or FiLM's HDF5 files.
        out: The output directory.
    """
    write = get_registered("format", format, WRITERS)
    dataset = Dataset(data)
    out = Path(out)
    with (
        stage_directory(out) as stage,
        track_progress("Exporting", sum(map(len, dataset))) as advance,
    ):
        write(dataset, stage, advance)
    return ExportResult(sorted([*filter(Path.is_file, out.glob("[!.]*")), *out.glob("*/*")]))
