"""Read the splits that a Hugging Face dataset card declares."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from redcube.data import fields
from redcube.data.formats.splits import normalize_split
from redcube.utils.errors import RedcubeError

FRONT_MATTER = re.compile(r"\s*---\n(.*?)\n---", re.DOTALL)


def read_card_splits(root: Path, paths: Sequence[Path]) -> dict[Path, str]:
    """Return the split of those `paths` that `configs: data_files` in `root`/README.md lists.

    A split name that several configs use for different files is prefixed with the config's name.
    """
    card = root / "README.md"
    text = card.read_text(encoding="utf-8-sig", errors="replace") if card.is_file() else ""
    match = FRONT_MATTER.match(text)
    if not match or "data_files" not in match[1]:
        return {}
    import yaml  # only dataset cards need it

    declared: dict[Path, tuple[str, str]] = {}
    configs_by_split = defaultdict(set)
    with fields.locate_errors(str(card)):
        try:
            configs = yaml.safe_load(match[1]).get("configs") or []
        except yaml.YAMLError as error:
            raise RedcubeError(f"The YAML header is invalid: {error}") from None
        for config in configs:
            name = str(config.get("config_name", "default"))
            directory = root / config.get("data_dir", "")
            for split, pattern in _iterate_patterns(config.get("data_files")):
                for path in paths:
                    is_replaceable = path not in declared or declared[path][1] == "train"
                    is_match = fnmatchcase(path.as_posix(), (directory / pattern).as_posix())
                    if is_match and is_replaceable:
                        declared[path] = (name, split)
        for name, split in declared.values():
            configs_by_split[split].add(name)
    return {
        path: split if len(configs_by_split[split]) == 1 else re.sub(r"\W", "_", f"{name}_{split}")
        for path, (name, split) in declared.items()
    }


def _iterate_patterns(data_files: Any) -> Iterator[tuple[str, str]]:
    """Yield (split, glob pattern) for the entries of `data_files` that name a split."""
    if isinstance(data_files, dict):
        data_files = [{"split": split, "path": path} for split, path in data_files.items()]
    for entry in data_files if isinstance(data_files, list) else ():
        if isinstance(entry, dict):
            for pattern in entry["path"] if isinstance(entry["path"], list) else [entry["path"]]:
                yield normalize_split(entry["split"]), pattern.replace("**/", "*")
