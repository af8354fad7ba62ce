"""Unpack zip and tar archives, with limits on their total size and file count."""

import lzma
import tarfile
import zipfile
import zlib
from pathlib import Path

from redcube.utils.errors import RedcubeError

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.lzma", ".tar.xz")
MAX_BYTES = 20 * 10**9
MAX_FILES = 2_000_000


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES) and path.is_file()


def get_stem(archive: Path) -> str:
    """Return the name of `archive` without its whole suffix, such as `.tar.gz`."""
    return next(
        archive.name[: -len(suffix)] for suffix in SUFFIXES if archive.name.lower().endswith(suffix)
    )


class Unpacker:
    """`MAX_BYTES` and `MAX_FILES` apply to the sum of all archives that an instance unpacks."""

    def __init__(self) -> None:
        self.byte_count = 0
        self.file_count = 0

    def unpack(self, archive: Path, directory: Path) -> None:
        """Extract the regular files of `archive` into `directory`."""
        directory.mkdir(parents=True, exist_ok=True)
        try:
            if archive.suffix.lower() == ".zip":
                with zipfile.ZipFile(archive) as zipped:
                    for entry in zipped.infolist():
                        self._count_member(archive, entry.file_size)
                    zipped.extractall(directory)  # which drops any ".." or leading "/"
                return
            with tarfile.open(archive) as tar:
                for member in tar:
                    self._count_member(archive, member.size)
                    if member.isfile():
                        tar.extract(member, directory, filter="data")
        # zipfile raises RuntimeError for a password, and for a compression that it lacks.
        except (
            *(tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error),
            *(EOFError, OSError, RuntimeError),
        ) as error:
            cause = str(error).splitlines()[0].rstrip(":")
            raise RedcubeError(f"Cannot unpack {archive}: {cause}") from None

    def _count_member(self, archive: Path, size: int) -> None:
        self.byte_count += size
        self.file_count += 1
        if self.byte_count > MAX_BYTES or self.file_count > MAX_FILES:
            raise RedcubeError(
                f"With {archive}, the archives hold more than {MAX_BYTES // 10**9} GB or "
                f"{MAX_FILES:,} files, which is the limit. Unpack them yourself."
            )
