"""Find the image file that an annotation names."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path, PurePosixPath

from redcube.data.formats.splits import (
    create_split_name,
    find_image_name_split,
    find_name_split,
    find_parts_split,
    get_parent_split,
    normalize_split,
)
from redcube.data.images import is_image_file
from redcube.utils.errors import RedcubeError


def parse_image_number(filename: str) -> int | None:
    """Return the number that ends the stem of `filename`, as 7 for `CLEVR_val_000007.png`."""
    match = re.search(r"(?:^|[-_/])(\d{1,18})(?:\.\w+)?$", filename)
    return int(match[1]) if match else None


class ImageIndex:
    """The images among `files`, which are below `root`. Files in `masks` are not images.

    `directory_splits` gives the split of directories whose names do not denote it.
    """

    def __init__(
        self, root: Path, files: Iterable[Path], directory_splits: Mapping[Path, str] | None = None
    ) -> None:
        self.root = root
        self.paths_by_name: dict[str, list[Path]] = defaultdict(list)
        self.splits: dict[Path, str | None] = {}
        """The split that each image's directory denotes."""
        root_depth = len(root.parts)
        for file in filter(is_image_file, files):
            directories = file.parts[root_depth:-1]
            if "masks" not in directories[:2]:
                self.paths_by_name[file.name].append(file)
                self.splits[file] = _find_directory_split(directories)
                for directory, split in (directory_splits or {}).items():
                    if file.is_relative_to(directory):
                        self.splits[file] = split

    @cached_property
    def _paths_by_id(self) -> dict[str, list[Path]]:
        paths = defaultdict(list)
        for path in self.splits:
            for key in {path.stem, path.name, str(parse_image_number(path.name))}:
                paths[key].append(path)
        return paths

    def find_by_name(
        self, filename: str, split: str | None, excluded: Collection[str]
    ) -> Path | None:
        """Return the image whose path ends in `filename`, or None.

        The directories of `split` have precedence, then those of the split in `filename`. Those of
        the `excluded` splits are not used otherwise: the same name there is another image.
        """
        return self._select(self.list_by_name(filename), filename, split, excluded)

    def list_by_name(self, filename: str) -> list[Path]:
        """Return every image whose path ends in `filename`."""
        parts = PurePosixPath(filename.replace("\\", "/")).parts or ("",)
        paths = self.paths_by_name.get(parts[-1], [])
        return [path for path in paths if path.parts[-len(parts) :] == parts]

    def find_by_id(
        self, image_id: str, split: str | None, excluded: Collection[str] = ()
    ) -> Path | None:
        """Return the image whose stem is `image_id` or ends in it. See `find_by_name`."""
        number = (image_id.lstrip("0") or "0") if image_id.isdecimal() else image_id
        paths = self._paths_by_id.get(number) or self._paths_by_id.get(image_id, [])
        paths = self.filter_by_split(paths, split) or paths
        exact = [path for path in paths if path.stem == image_id]
        return self._select(exact or paths, image_id, split, excluded)

    def get_split(self, path: Path) -> str:
        """Return the split that the directory or the name of the image `path` denotes, or ""."""
        return self.splits[path] or find_image_name_split(path.name) or ""

    def filter_by_split(self, paths: list[Path], split: str | None) -> list[Path]:
        """Return the `paths` that belong to `split`, else to a split with the same keyword."""
        if not split:
            return [path for path in paths if not self.splits[path]]
        parent = get_parent_split(split)
        depth = len(self.root.parts)
        return (
            [path for path in paths if self.splits[path] == split]
            or [
                path
                for path in paths
                if any(create_split_name([name]) == split for name in path.parts[depth:-1])
            ]
            or [path for path in paths if get_parent_split(self.get_split(path)) == parent]
        )

    def _select(
        self, paths: list[Path], name: str, split: str | None, excluded: Collection[str]
    ) -> Path | None:
        name_split = find_name_split(name)
        paths = (
            self.filter_by_split(paths, split)
            or (self.filter_by_split(paths, name_split) if name_split else [])
            or [
                path
                for path in paths
                if self.get_split(path) not in excluded
                and find_name_split(self.get_split(path)) not in excluded
            ]
        )
        if len(paths) > 1:
            paths = [
                path for path in paths if "images" in path.relative_to(self.root).parts
            ] or paths
            if len({path.resolve() for path in paths}) > 1:
                raise RedcubeError(f"The image {name} is ambiguous: {paths[0]} or {paths[1]}.")
        return paths[0] if paths else None


def _find_directory_split(directories: tuple[str, ...]) -> str | None:
    """`images/NAME` is the split NAME, as in CLEVR. Other directories need a keyword."""
    match directories:
        case ("images", name) if re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name):
            return normalize_split(name)
    return find_parts_split(directories)
