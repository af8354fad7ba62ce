"""Stage the files of an output directory, so that a failed or killed job never blocks a retry."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from redcube.storage.directories import LOCK_FILENAME, MANIFEST_FILENAME
from redcube.utils.errors import RedcubeError, is_out_of_memory

STAGING_NAME = ".partial"


@contextmanager
def stage_directory(directory: Path) -> Iterator[Path]:
    """Yield a staging directory whose contents move to the new or empty `directory` on success."""
    staging_directory = directory / STAGING_NAME
    is_new = not directory.exists()
    try:
        _require_empty(directory)
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / LOCK_FILENAME, blocking=False):
            try:
                _require_empty(directory)  # Another command may have written before the lock.
                shutil.rmtree(staging_directory, ignore_errors=True)
                staging_directory.mkdir()
                yield staging_directory
                _move_to_parent(staging_directory)
            finally:
                shutil.rmtree(staging_directory, ignore_errors=True)
                with suppress(OSError):  # Windows cannot remove a lock that is held
                    (directory / LOCK_FILENAME).unlink()
    except Timeout:
        raise RedcubeError(f"Another command is writing to {directory}.") from None
    except OSError as error:
        if is_out_of_memory(error):
            raise MemoryError(str(error)) from error
        raise RedcubeError(f"Cannot create {directory}: {error}") from None
    finally:
        if is_new:
            with suppress(OSError):
                directory.rmdir()  # This fails unless the directory is empty.


def _require_empty(directory: Path) -> None:
    if directory.exists() and (
        not directory.is_dir()
        or any(entry.name not in (LOCK_FILENAME, STAGING_NAME) for entry in directory.iterdir())
    ):
        raise RedcubeError(f"{directory} already holds other files. Choose another --out.")


def _move_to_parent(staging_directory: Path) -> None:
    # The manifest is moved last, since its presence marks the directory as complete.
    for entry in sorted(
        staging_directory.iterdir(), key=lambda entry: entry.name == MANIFEST_FILENAME
    ):
        if entry.name != LOCK_FILENAME:
            entry.rename(staging_directory.parent / entry.name)
