"""Atomic file writes."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path

from filelock import FileLock, Timeout

from redcube.utils.errors import RedcubeError


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once the block has succeeded.

    Concurrent writers get different temporary paths. The last to finish determines the content.
    """
    with translate_disk_full_error(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with _reserve_temporary_path(path) as temporary_path:
            yield temporary_path
            with temporary_path.open("rb+") as written:
                os.fsync(written.fileno())
            temporary_path.replace(path)


@contextmanager
def _reserve_temporary_path(path: Path) -> Iterator[Path]:
    """Lock the first free temporary path of `path`, and delete its file afterwards.

    The names are numbered, not random, so a killed writer's files are found without listing the
    directory: this also deletes the unlocked ones that follow its own.
    """
    with ExitStack() as stack:
        candidates = (get_scratch_paths(path, index) for index in count())
        temporary_path = next(
            paths[0] for paths in candidates if stack.enter_context(_try_lock(*paths))
        )
        for paths in takewhile(lambda paths: paths[1].exists(), candidates):
            stack.enter_context(_try_lock(*paths))
        yield temporary_path


@contextmanager
def _try_lock(temporary_path: Path, lock_path: Path) -> Iterator[bool]:
    """Yield whether `lock_path` was acquired. If it was, delete both files afterwards."""
    lock = FileLock(lock_path, blocking=False)
    with suppress(Timeout):
        lock.acquire()
    try:
        yield lock.is_locked
    finally:
        if lock.is_locked:
            with suppress(OSError):  # Windows cannot delete a held lock file; `release` deletes it
                temporary_path.unlink(missing_ok=True)
                lock_path.unlink()
            lock.release()


@contextmanager
def translate_disk_full_error(path: Path) -> Iterator[None]:
    """Convert a disk-full OSError, which names no file, to a RedcubeError that names `path`."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        cause = os.strerror(error.errno)
        raise RedcubeError(f"Cannot write to {path}: {cause}. Saved files are intact.") from None


def get_scratch_paths(path: Path, index: int = 0) -> tuple[Path, Path]:
    """Return the temporary file and the lock file of concurrent writer number `index`."""
    name = f".{path.name}.partial{index or ''}"
    return path.with_name(name), path.with_name(f"{name}.lock")


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_json(path: Path, value: object) -> None:
    """Write `value` to `path` as JSON, atomically. Paths are serialized as strings."""
    write_bytes(path, (json.dumps(value, indent=1, default=os.fspath) + "\n").encode())
