"""Resolve the image cells of a table: paths, ids, bytes and base64."""

import base64
import hashlib
import os
import re
from collections.abc import Collection
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from redcube.data import fields
from redcube.data.formats.context import ImportContext
from redcube.data.formats.image_index import ImageIndex
from redcube.data.formats.sources import EncodedImage
from redcube.data.formats.splits import (
    SPLIT_BY_KEYWORD,
    find_parts_split,
    get_parent_split,
    is_training_split,
)
from redcube.data.formats.table.cells import parse_literal
from redcube.data.walk import walk_files
from redcube.utils.errors import RedcubeError

BASE64_IMAGE = re.compile(r"(?:data:[\w/+.-]*;base64,)?([A-Za-z0-9+/\r\n]{44,}={0,2})")


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path.is_file raises for an overlong name)


class ByteRange(NamedTuple):
    """The position of an embedded image in the spool file."""

    offset: int
    length: int


class ImageReference(NamedTuple):
    location: Path | ByteRange | None
    """None if the image is missing."""
    filename: str | None


class ImageResolver:
    """Embedded images are spooled to disk once each, so that a table need not fit in memory.

    `table_splits` are the splits that the imported files' paths or metadata denote.
    """

    def __init__(self, context: ImportContext, table_splits: Collection[str]) -> None:
        self.context = context
        self.table_splits = table_splits
        self.spool_path = context.scratch_directory / "images.bin"
        self.ranges_by_digest: dict[bytes, ByteRange] = {}
        self.paths: dict[tuple[Path, str, str | None], Path] = {}

    @cached_property
    def index(self) -> ImageIndex:
        root = self.context.root
        if self.context.path.is_dir():
            return ImageIndex(root, self.context.files)
        root = root.resolve()
        sibling = root.parent / "images"
        has_sibling = sibling.is_dir() and sibling != root and not (root / "images").is_dir()
        directories = [root, sibling] if has_sibling else [root]
        return ImageIndex(
            root.parent if has_sibling else root, chain(*map(walk_files, directories))
        )

    @cached_property
    def _image_splits(self) -> set[str]:
        return {get_parent_split(self.index.get_split(path)) for path in self.index.splits}

    @cached_property
    def _has_split_directories(self) -> bool:
        """Whether to search the index, which walks the whole directory around an imported file."""
        root = self.context.root
        directories = chain(root.glob("*/"), root.glob("*/*/"))
        return self.context.path.is_dir() or any(
            find_parts_split([directory.name]) for directory in directories
        )

    def resolve_cell(self, cell: Any, directory: Path, split: str | None) -> ImageReference:
        """Resolve the image `cell` of a table that is in `directory` and belongs to `split`."""
        if isinstance(cell, str) and cell.startswith(("['", '["')):
            cell = parse_literal(cell)
        match cell:
            case [only]:
                return self.resolve_cell(only, directory, split)
            case bytes():
                return ImageReference(self._spool(cell), None)
            case {"bytes": bytes(content)}:
                filename = (
                    fields.parse_text("image path", cell["path"]) if cell.get("path") else None
                )
                return ImageReference(self._spool(content), filename)
            case {"path": str(text)} | str(text):
                if (match := BASE64_IMAGE.fullmatch(text)) and not _is_file(directory / text):
                    try:
                        return ImageReference(self._spool(base64.b64decode(match[1] + "==")), None)
                    except ValueError as error:
                        raise RedcubeError(f"The image is not valid base64: {error}.") from None
                filename = fields.parse_text("image name", text).replace("\\", "/")
                key = (directory, filename, split)
                if key not in self.paths:
                    self.paths[key] = self._find_file(*key)
                return ImageReference(self.paths[key], filename)
            case int():
                return self.resolve_cell(str(cell), directory, split)
            case None:
                raise RedcubeError("The image name is empty.")
        raise RedcubeError(f"Each row needs exactly one image, not {cell!r:.80}.")

    def resolve_id(self, image_id: Any, split: str | None) -> ImageReference:
        """Resolve `image_id` to the file whose stem is that id, or ends in it."""
        name = fields.parse_text("image id", None if image_id is None else str(image_id))
        excluded: Collection[str] = SPLIT_BY_KEYWORD.values() if split else ()
        if split and not is_training_split(split) and split not in self._image_splits:
            excluded = self.table_splits  # a test split may be a subset of the val images
        path = self.index.find_by_id(name, split, excluded)
        return ImageReference(path, path.name if path else name)

    def load(self, location: Path | ByteRange | None) -> EncodedImage | None:
        if not isinstance(location, ByteRange):
            return location
        with self.spool_path.open("rb") as spool:
            spool.seek(location.offset)
            return spool.read(location.length)

    def _spool(self, content: bytes) -> ByteRange:
        digest = hashlib.sha256(content).digest()
        if digest not in self.ranges_by_digest:
            with self.spool_path.open("ab") as spool:
                self.ranges_by_digest[digest] = ByteRange(spool.tell(), len(content))
                spool.write(content)
        return self.ranges_by_digest[digest]

    def _find_file(self, directory: Path, filename: str, split: str | None) -> Path:
        for base in (directory, directory / "images", self.context.root):
            if _is_file(base / filename):
                return self._find_split_file(directory, filename, split) or base / filename
        excluded = {*SPLIT_BY_KEYWORD.values(), *self.table_splits} if split else set()
        path = self.index.find_by_name(filename, split, excluded)
        if not path and not Path(filename).suffix:
            path = self.index.find_by_id(filename, split, excluded)
        if path:
            return path
        message = f"There is no image {filename:.200} in or below {directory}"
        if others := self.index.list_by_name(filename):
            raise RedcubeError(
                f"{message} for the split {split}. {others[0]} belongs to another split: "
                "to use it, put its directory in the image column."
            )
        raise RedcubeError(f"{message}.")

    def _find_split_file(self, directory: Path, filename: str, split: str | None) -> Path | None:
        """Return `filename` in a subdirectory of `directory` that belongs to `split`, or None."""
        if not split or not self._has_split_directories:
            return None
        paths = self.index.list_by_name(filename)
        if len(paths) < 2 or find_parts_split(Path(filename).parent.parts):
            return None
        directory = directory if self.context.path.is_dir() else directory.resolve()
        paths = [path for path in paths if path.is_relative_to(directory)]
        paths = self.index.filter_by_split(paths, split)
        return min(paths, key=lambda path: len(path.parts), default=None)
