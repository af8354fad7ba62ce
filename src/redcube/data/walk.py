"""List the files below a directory."""

import os
from collections.abc import Iterator
from pathlib import Path

from redcube.utils.errors import RedcubeError


def walk_files(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the non-hidden files below `directory` in sorted order, following symbolic links.

    `ancestors` holds the resolved directories of the recursion, so that a link cycle ends.
    """
    if (resolved := directory.resolve()) in ancestors:
        return
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if entry.is_dir():
                yield from walk_files(directory / entry.name, ancestors | {resolved})
            else:
                yield directory / entry.name
    except OSError as error:
        raise RedcubeError(f"Cannot list {directory}: {error.strerror}.") from None
