"""Derive split names from paths and column values, with the keywords of `datasets`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path, PurePath
from typing import Any

from redcube.data.formats.sources import parse_split_name

SPLIT_BY_KEYWORD = {
    **{name: name for name in ("testdev", "testmini")},
    **dict.fromkeys(("test", "testing", "testset", "eval", "evaluation"), "test"),
    **{name: name for name in ("validation", "minival", "trainval")},
    **dict.fromkeys(("val", "valid", "dev", "valset", "devset"), "val"),
    **dict.fromkeys(("train", "training", "trainset"), "train"),
}
"""In order of precedence: a name with several keywords is never a training split."""
TRAINING_SPLITS = ("train", "trainA", "trainB")
PARENT_SPLITS = {"validation": "val", "minival": "val", "testdev": "test", "testmini": "test"}
"""The split whose image directory these splits may use."""
GENERIC_WORDS = (
    *("data", "set", "split", "images", "questions", "scenes", "annotations"),
    *("metadata", "part", "shard", "v"),
)
PLACEHOLDER_SPLITS = ("new", "all", "full", "default", "none", "unknown")
"""Values of a `split` key that denote no split. CLEVR's generator writes `new`."""
SPLIT_KEYS = (
    *("split", "split_name", "data_split", "dataset_split", "set", "subset", "partition"),
    *("fold", "phase", "usage", "mode", "dataset", "dataset_type", "data_subtype"),
)
"""The usual names of a column or a JSON key that holds a split."""
HELD_OUT_NAME = re.compile(r"(?i)(?<![a-z])(?:h[oe]ld[-_ ]?out|ood|unseen|tests)(?![a-z])")
"""Words that denote held-out data, but no standard split."""
SHARD_NUMBER = re.compile(
    r"-\d+-of-\d+.*|[-_]?[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}.*|[-_. ]*\d+$"
)
DIGITS = re.compile(r"(?i)(?<!fold)(?<!split)(?<!fold[-_])(?<!split[-_])[-_]?\d+")
"""Numbers that distinguish shards, and not splits."""
NUMBERED_IMAGE = re.compile(r"(?:.*[-_])?([A-Za-z]+)(?:\d{4})?[-_]?\d+")
WORD = re.compile(r"[A-Z]?[a-z]+(?:[AB](?![A-Za-z]))?|[A-Z]+(?![a-z])")
SHARD_NAME = re.compile(r"(.+?)-\d+-of-\d+.*")


def _match_keyword(word: str) -> tuple[str, str]:
    """Return the keyword that `word` is, or "", and its CoGenT condition: A, B or ""."""
    if word.lower() in SPLIT_BY_KEYWORD:
        return word.lower(), ""
    if word[:-1].lower() in ("train", "val", "test") and word[-1] in "ABab":
        return word[:-1].lower(), word[-1].upper()
    return "", ""


@lru_cache(maxsize=1 << 10)
def find_name_split(name: str) -> str | None:
    """Return the split that a keyword in `name` denotes, as `val` for `v2_mscoco_val2014`."""
    conditions = dict(map(_match_keyword, WORD.findall(name.replace("test-dev", "testdev"))))
    for keyword, split in SPLIT_BY_KEYWORD.items():
        if keyword in conditions:
            return split + conditions[keyword]
    return None


@lru_cache(maxsize=1 << 10)
def parse_split_keyword(name: str) -> str | None:
    """Return the standard split if all of `name` is a keyword: `Train`, `valid`, `val2014`."""
    # Only a year is removed: `test1` and `test2` are distinct splits.
    keyword, condition = _match_keyword(re.sub(r"\d{4}$|[-_ ](?i:set|data|split)$", "", name))
    return SPLIT_BY_KEYWORD[keyword] + condition if keyword else None


def normalize_split(value: object) -> str:
    """Return the standard name if `value` is a keyword, and otherwise `value` as a split name."""
    return parse_split_keyword(str(value).strip()) or parse_split_name(value)


def select_split(splits: Iterable[str | None]) -> str | None:
    """Return the first held-out split in `splits`, else the first training split, else None."""
    return min(filter(None, splits), key=is_training_split, default=None)


def is_training_split(split: str) -> bool:
    """Return whether `split` has a training keyword and no held-out word."""
    return find_name_split(split) in TRAINING_SPLITS and not HELD_OUT_NAME.search(split)


def get_parent_split(split: str) -> str:
    """Return `val` for `validation` or `val_hard`, and likewise for the other keywords."""
    keyword = find_name_split(split) or split
    return PARENT_SPLITS.get(keyword, keyword)


def find_parts_split(names: Iterable[str]) -> str | None:
    """Return the first evaluation split in the path components `names`, else any training split."""
    return select_split(map(find_name_split, names))


def find_image_name_split(filename: str) -> str | None:
    """Return the split in a name such as `CLEVR_val_000007.png`, but not in `eye_test.png`."""
    match = NUMBERED_IMAGE.fullmatch(filename.rpartition(".")[0] or filename)
    if not match:
        return None
    return match[1] if HELD_OUT_NAME.fullmatch(match[1]) else parse_split_keyword(match[1])


def parse_declared_split(value: Any) -> str | None:
    """Return the split that the `value` of a JSON key `split` denotes, or None."""
    if not isinstance(value, str) or value.strip().lower() in ("", *PLACEHOLDER_SPLITS):
        return None
    return normalize_split(_sanitize_name(value) or "other")


def find_metadata_split(metadata: Mapping[str, Any]) -> str | None:
    """Return the split that a JSON file declares in its top-level keys `metadata`, or in `info`."""
    nested = [metadata.get(key) for key in ("info", "meta", "metadata")]
    return select_split(
        find_name_split(value) or (parse_declared_split(value) if key == "split" else None)
        for mapping in (metadata, *nested)
        if isinstance(mapping, Mapping)
        for key in SPLIT_KEYS
        if isinstance(value := mapping.get(key), str)
    )


def find_file_split(relative_path: PurePath) -> str | None:
    """Return the split that the directories and the name of `relative_path` denote."""
    split = find_parts_split([*relative_path.parent.parts, relative_path.stem])
    if shard := SHARD_NAME.fullmatch(relative_path.stem):
        is_hub_layout = relative_path.parent.name == "data" and split == find_name_split(shard[1])
        if is_hub_layout or not split:
            return normalize_split(shard[1])
    return split


def find_enclosing_split(path: Path) -> str | None:
    """Return the split that the imported directory `path`, or a directory around it, denotes.

    The nearest ancestor with a specific name counts if that name ends in a keyword. A more distant
    one must be a keyword, and either be part of the relative `path` or have a sibling `train`.
    """
    absolute = path.resolve() if path.name == "" or ".." in path.parts else path.absolute()
    root = absolute if absolute.is_dir() else absolute.parent
    typed_directories = (
        [] if path.is_absolute() else [path.absolute() for path in path.parents][:-1]
    )
    splits = []
    is_nearest = True
    for directory in (root, *root.parents):
        if directory == Path.home():
            break
        words = [word for word in WORD.findall(directory.name) if word.lower() not in GENERIC_WORDS]
        keyword = parse_split_keyword(directory.name)
        if directory == absolute:
            splits.append(find_name_split(directory.name))
            if HELD_OUT_NAME.fullmatch(directory.name) and directory.name != "tests":
                splits.append(_sanitize_name(directory.name))
        elif keyword and (directory.parent / "train").is_dir():
            splits.append(keyword)
        elif directory.name.lower() == "dev" and (
            directory != root or directory.parent == Path.home()
        ):
            pass  # a directory of source code, such as ~/dev
        elif is_nearest and words:
            splits.append(find_name_split(words[-1]))
        elif directory in typed_directories:
            splits.append(keyword)
        is_nearest = is_nearest and not words
    return select_split(splits)


def remove_shard_number(name: str) -> str:
    """Return the path component `name` without its shard number. `fold1` is not a shard."""
    if re.search(r"(?i)(?:fold|split)[-_ ]?\d+$", name):
        return name
    return SHARD_NUMBER.sub("", SHARD_NUMBER.sub("", name))


def create_split_name(components: Iterable[str]) -> str:
    """Join the path `components` without shard numbers and generic words. The result may be ""."""
    words = [word for name in components for word in re.split(r"[_. ]+", remove_shard_number(name))]
    return _sanitize_name("_".join(word for word in words if word.lower() not in GENERIC_WORDS))


def create_file_split(path: PurePath) -> str:
    """Return the name of a split that holds only `path` and its numbered shards."""
    return create_split_name([path.stem]) or create_split_name([path.parent.name]) or "other"


def name_separate_splits(splits: Mapping[Path, str | None], root: Path) -> dict[Path, str]:
    """Return a split name for each file that must not be merged with the others.

    These are the files without a split beside other files, and those whose paths qualify one
    keyword differently (`test_easy`, `test_hard`). Numbered shards get the same name.

    Args:
        splits: The split that is known for each file, or None.
        root: The imported directory, which contains the files.
    """
    components = {
        path: list(map(remove_shard_number, path.relative_to(root).with_suffix("").parts))
        for path in splits
    }
    common = set.intersection(*map(set, components.values())) if splits else set()
    names_by_split: dict[str | None, dict[Path, str]] = defaultdict(dict)
    for path, names in components.items():
        while splits[path] and names and not _is_split_component(names[-1], splits[path]):
            names.pop()
        names_by_split[splits[path]][path] = create_split_name(
            name
            for name in names
            if name not in common or find_name_split(name) or HELD_OUT_NAME.search(name)
        )
    separate = {}
    for split, group in names_by_split.items():
        series = {DIGITS.sub("", name) for name in group.values()}
        is_ambiguous = len(series) > 1 or (not split and len(names_by_split) > 1)
        for path, name in group.items():
            is_held_out = HELD_OUT_NAME.search(name) and split in (None, *TRAINING_SPLITS)
            if is_ambiguous or is_held_out:
                separate[path] = name or split or _sanitize_name(components[path][-1]) or "other"
    return separate


def _is_split_component(name: str, split: str | None) -> bool:
    """Return whether the path component `name` can be part of the name of `split`."""
    return bool(find_name_split(name) or (split in TRAINING_SPLITS and HELD_OUT_NAME.search(name)))


def _sanitize_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", text)[-64:].strip("_-")
