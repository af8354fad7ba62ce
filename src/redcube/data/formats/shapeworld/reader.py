"""Read ShapeWorld's directory layout: one shard, the splits of a dataset, or several datasets."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from redcube.data import fields, tables
from redcube.data.formats import archives
from redcube.data.formats.context import ImportContext, ImportReport
from redcube.data.formats.shapeworld.schema import (
    add_overlap_relations,
    parse_shapeworld_program,
    parse_shapeworld_scene,
)
from redcube.data.formats.sources import (
    DatasetMetadata,
    EncodedImage,
    PendingExample,
    Source,
    SourceSplit,
    parse_question,
    parse_split_name,
    sort_split_names,
)
from redcube.data.formats.splits import find_name_split, parse_split_keyword
from redcube.data.images import Pixels, encode_png, is_image_file, parse_size, read_image
from redcube.data.writer import SerializedExample
from redcube.logic import Schema
from redcube.storage.directories import read_json
from redcube.utils.errors import RedcubeError
from redcube.worlds.shapeworld.schema import SCHEMA, WORLD

LABELS_FILE = "agreement.txt"
CAPTIONS_FILE = "caption.txt"
ANSWERS = {"1": "yes", "1.0": "yes", "true": "yes", "0": "no", "0.0": "no", "false": "no"}
MAX_DEPTH = 10
SHARD_PATTERN = re.compile(r"(shard|part)(\d+)", re.IGNORECASE)


class ShardPaths(NamedTuple):
    directory: Path
    array: Path
    """Where ShapeWorld's `--numpy-format` puts the images: `shard0-world.npy` beside `shard0`."""


def find_shapeworld_shards(path: Path, scratch: Path) -> dict[str, list[ShardPaths]]:
    """Return each split's shards, or {} for other formats. Archives are unpacked in `scratch`."""
    unpacker = archives.Unpacker()
    archive_indices = count()
    shards: dict[tuple[str, ...], ShardPaths] = {}

    def collect_shards(candidate: Path, names: tuple[str, ...]) -> None:
        parent = candidate.absolute().parent
        if archives.is_archive(candidate):
            unpacker.unpack(candidate, directory := scratch / str(next(archive_indices)))
            names = (*names[:-1], archives.get_stem(candidate))
            candidate = directory
        if (candidate / LABELS_FILE).is_file():
            shards[names] = ShardPaths(candidate, parent / f"{names[-1]}-world.npy")
        elif candidate.is_dir() and len(names) < MAX_DEPTH:
            for entry in candidate.glob("[!._]*"):
                is_shard = find_name_split(names[-1]) and SHARD_PATTERN.match(entry.name)
                if entry.is_dir() or (is_shard and archives.is_archive(entry)):
                    collect_shards(entry, (*names, entry.name))

    collect_shards(path, ("", *path.resolve().parts[-2:]))
    return _group_by_split(shards, path)


def _group_by_split(
    shards: dict[tuple[str, ...], ShardPaths], path: Path
) -> dict[str, list[ShardPaths]]:
    groups: dict[tuple[str, ...], list[tuple[int, ShardPaths]]] = defaultdict(list)
    for names, shard in shards.items():
        shard_match = SHARD_PATTERN.fullmatch(names[-1])
        groups[names[:-1] if shard_match else names].append(
            (int(shard_match[2]) if shard_match else 0, shard)
        )
    splits = {}
    for names, numbered_shards in sorted(groups.items()):
        directory_name = names[-1]
        if len(groups) == 1:
            name = find_name_split(directory_name) or "train"
        else:
            name = parse_split_keyword(directory_name) or parse_split_name(directory_name)
        name = "val" if name == "validation" else name
        if name in splits:
            raise RedcubeError(f"{path} holds several data sets with a split {name}. Name one set.")
        splits[name] = [shard for _, shard in sorted(numbered_shards)]
    return {name: splits[name] for name in sort_split_names(splits)}


def read_shapeworld(context: ImportContext) -> Source | None:
    """Return the splits at `context.path`, or None if it is not ShapeWorld's or has a table.

    Images keep their size, and a caption's answer is yes or no.
    """
    table_files = context.select_files(*tables.SUFFIXES, ".parquet")
    if any(file.suffix != ".json" and file.parent == context.root for file in table_files):
        return None
    if not (splits := find_shapeworld_shards(context.path, context.scratch_directory)):
        return None
    for file in table_files:
        if file.name not in ("world_model.json", "caption_model.json"):
            context.report.ignore_file(file, "It is not part of a ShapeWorld shard.")
    colors = dict.fromkeys(SCHEMA.attributes["color"])
    first_image = _Shard(next(iter(splits.values()))[0]).load_image(0)
    height, width, _ = (
        read_image(first_image) if isinstance(first_image, Path) else first_image
    ).shape

    def read_split(name: str) -> SourceSplit:
        example_count = sum(len(_Shard(paths).labels) for paths in splits[name])
        ids = count()
        shards = map(_Shard, splits[name])
        examples = (
            example
            for shard in shards
            for example in shard.iterate_examples(ids, colors.setdefault, context.report)
        )
        return SourceSplit(name, example_count, examples)

    def get_metadata() -> DatasetMetadata:
        schema = Schema({**SCHEMA.attributes, "color": tuple(colors)})
        return DatasetMetadata(image_size=parse_size((width, height)), schema=schema, world=WORLD)

    return Source(map(read_split, splits), get_metadata)


class _Shard:
    def __init__(self, paths: ShardPaths) -> None:
        self.directory, self.array_path = paths
        self.labels = [re.findall(r"[^;\s]+", line) for line in self._read_lines(LABELS_FILE)]
        if not self.labels:
            raise RedcubeError(f"{self.directory / LABELS_FILE} is empty.")

    def iterate_examples(
        self, ids: Iterator[int], register_color: Callable[[str], object], report: ImportReport
    ) -> Iterator[PendingExample]:
        texts = iter(
            self._require_entry_count(
                CAPTIONS_FILE, self._read_lines(CAPTIONS_FILE), sum(map(len, self.labels))
            )
        )
        worlds, trees = (
            self._read_model_file(f"{name}_model.json") for name in ("world", "caption")
        )
        for row, (labels, world, tree) in enumerate(zip(self.labels, worlds, trees, strict=True)):
            with fields.locate_errors(f"{self.directory}, scene {row}"):
                group = tree if isinstance(tree, list) else [tree] * len(labels)
                programs = [node and parse_shapeworld_program(node) for node in group]
                report.unsupported_programs += sum(map(bool, group)) - sum(map(bool, programs))
                questions = [
                    parse_question(next(texts), _parse_label(label), program)
                    for label, program in zip(labels, programs, strict=True)
                ]
                scene = world and parse_shapeworld_scene(world)
                if scene and any(n.op == "lies" for p in programs if p for n in p.iterate_nodes()):
                    scene = add_overlap_relations(scene)
            for color in scene.setting.get("colors", ()) if scene else ():
                register_color(color)
            index = next(ids)
            image = self.load_image(row)
            encoded: EncodedImage = image if isinstance(image, Path) else encode_png(image)
            serialized = SerializedExample(
                id=index,
                filename=f"world-{index}.png",
                scene=scene.to_json() if scene else None,
                questions=questions,
            )
            yield PendingExample(serialized, encoded)

    def load_image(self, row: int) -> Path | Pixels:
        if file := self._image_files.get(f"world-{row}"):
            return file
        if row >= len(self._packed_images):
            raise RedcubeError(f"{self.directory} has no image world-{row}.")
        image = self._packed_images[row]
        return image if image.dtype == np.uint8 else (255 * image.clip(0, 1)).astype(np.uint8)

    @cached_property
    def _packed_images(self) -> Any:
        """The images of a shard that stores them in one array, or tiled in one file."""
        for array in filter(Path.is_file, (self.directory / "world.npy", self.array_path)):
            with fields.locate_errors(str(array)):
                images = np.load(array, mmap_mode="r")
                return images.reshape(len(self.labels), *images.shape[-3:-1], 3)
        if not (file := self._image_files.get("world")):
            return []
        tiled_image = read_image(file)
        column_count = math.ceil(math.sqrt(len(self.labels)))
        with fields.locate_errors(str(file)):
            rows = np.split(tiled_image, math.ceil(len(self.labels) / column_count))
            return [tile for row in rows for tile in np.split(row, column_count, axis=1)]

    @cached_property
    def _image_files(self) -> dict[str, Path]:
        return {
            file.stem: file for file in sorted(self.directory.glob("world*")) if is_image_file(file)
        }

    def _read_lines(self, name: str) -> list[str]:
        if not (file := self.directory / name).is_file():
            raise RedcubeError(f"{self.directory} has no {name}.")
        with fields.locate_errors(str(file)):
            return list(filter(str.strip, file.read_text(encoding="utf-8-sig").splitlines()))

    def _read_model_file(self, name: str) -> Sequence[Any]:
        if not (file := self.directory / name).is_file():
            return [None] * len(self.labels)
        return self._require_entry_count(name, read_json(file), len(self.labels))

    def _require_entry_count(self, name: str, entries: Any, expected_count: int) -> Sequence[Any]:
        actual_count = len(entries) if isinstance(entries, list) else 0
        if actual_count != expected_count:
            raise RedcubeError(
                f"{self.directory / name} has {actual_count:,} entries, "
                f"but {LABELS_FILE} needs {expected_count:,}."
            )
        return entries


def _parse_label(label: str) -> str:
    if label.lower() not in ANSWERS:
        raise RedcubeError(f"A label in {LABELS_FILE} is 1.0 or 0.0, not {label!r:.80}.")
    return ANSWERS[label.lower()]
